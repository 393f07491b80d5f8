"""The CPU clock, fresh single-threaded processes, and Markdown tables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def cpu_time() -> float:
    """User and system time of this process and of its finished children (compilers)."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def in_subprocess(module: str, request: object, env: Mapping[str, str] | None = None) -> Any:
    """Run a module with `--worker REQUEST` and return the last line it prints, both as JSON."""
    done = subprocess.run(
        [sys.executable, "-m", module, "--worker", json.dumps(request)],
        cwd=Path(__file__).resolve().parent.parent,
        env={**os.environ, **ONE_THREAD, **(env or {})},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{module} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def figure(value: float, counts: bool = True, unit: str = "") -> str:
    text = f"{value:,.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"
    return text if counts else f"({text})"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))

"""Run the R script of a peer: bayesm, JAGS or NIMBLE."""

import json
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import ONE_THREAD
from benchmarks.peers.job import WARM_UP, Job, Sampled, Skipped

HERE = Path(__file__).resolve().parent


def _to_r(x: object) -> str:
    if isinstance(x, dict):
        return f"list({', '.join(f'{key} = {_to_r(value)}' for key, value in x.items())})"
    if isinstance(x, list):
        return f"list({', '.join(map(_to_r, x))})"
    if isinstance(x, str):
        return json.dumps(x)
    array = np.asarray(x)
    values = f"c({', '.join(map(repr, array.ravel('F').tolist()))})"
    return f"array({values}, c{array.shape})" if array.ndim > 1 else values


def sample_r(package: str, job: Job, variant: str = "") -> Sampled:
    rscript = shutil.which(os.environ.get(f"{package.upper()}_RSCRIPT", "Rscript"))
    if rscript is None:
        raise Skipped("Rscript was not found")
    path = os.pathsep.join([str(Path(rscript).parent), os.environ.get("PATH", "")])
    env = os.environ | ONE_THREAD | {"PATH": path}  # a conda R finds its compiler on PATH
    call = partial(subprocess.run, cwd=HERE, env=env, capture_output=True, text=True)
    if call([rscript, "-e", f"library({package})"]).returncode:
        raise Skipped(f"the R package {package} is not installed")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        settings = {"name": job.name, "variant": variant, "seconds": job.seconds, "seed": job.seed}
        inputs = {"warm_up": WARM_UP, "data": job.workload.data, "starts": job.starts}
        (out / "job.R").write_text(_to_r(settings | inputs))
        done = call([rscript, f"{package}.R", folder])
        if done.returncode:
            raise RuntimeError(f"{package} failed on {job.name}:\n{done.stderr[-2000:]}")
        draws = {
            v: np.stack([np.fromfile(f).reshape((-1, *x.shape), order="F") for f in sorted(files)])
            for v, x in job.starts[0].items()
            if (files := list(out.glob(f"{v}.*.bin")))
        }
        cpu, setup, iterations = np.loadtxt(out / "timing.txt")
    return Sampled(draws, cpu, setup, int(iterations))

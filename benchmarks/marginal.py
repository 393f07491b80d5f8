"""`auto_steps()` against nutpie with the labels summed out by hand: bulk ESS per CPU second."""

import argparse
import inspect
import json
import logging
from dataclasses import asdict
from pathlib import Path

import pymc_allocations as pa
from benchmarks import ours, peers
from benchmarks.measure import figure, print_header, print_row
from benchmarks.scoring import MAX_GAP, Result, gap
from benchmarks.untuned import UNTUNED
from benchmarks.workloads import WORKLOADS

ALL = WORKLOADS | UNTUNED
# Each workload with its multiple of the default rows, and the target for the ratio.
CASES = {
    "student": ("student", 1, 4),
    **{name: (name, 1, 2) for name in UNTUNED},
    **{f"{name}_x20": (name, 20, 2) for name in UNTUNED},
    "gauss": ("gauss", 1, 10),
    "latent_class": ("latent_class", 1, 10),
}


def peer_result(name: str, rows: int, seconds: float, seed: int, store: Path | None) -> Result:
    key = f"{name} n={rows} seed={seed} seconds={seconds:g}"
    stored = json.loads(store.read_text()) if store and store.exists() else {}
    if key not in stored:
        stored[key] = asdict(peers.run("nutpie", name, seconds, seed, n=rows))
        if store:
            store.write_text(json.dumps(stored, indent=1))
    return Result(**stored[key])


def compare(case: str, seconds: float, seed: int, store: Path | None) -> list[str]:
    name, multiple, target = CASES[case]
    rows = multiple * inspect.signature(ALL[name]).parameters["n"].default
    workload = ALL[name](n=rows, seed=seed)
    [step] = pa.auto_steps(workload.model)
    result = ours.run(workload, lambda model: pa.auto_steps(model)[0], seconds, seed)
    peer = peer_result(name, rows, seconds, seed, store)
    distance, ratio = gap(result, peer), result.rate / peer.rate
    counts = result.reliable and peer.reliable and not result.constant and distance <= MAX_GAP
    verdict = "does not count" if not counts else "met" if ratio >= target else "MISSED"
    return [
        case,
        f"{rows:,}",
        type(step).__name__,
        figure(result.rate, result.reliable),
        figure(result.ess / (result.cpu_seconds + result.setup_seconds), result.reliable),
        figure(peer.rate, peer.reliable),
        figure(ratio, counts, "x"),
        f"{target}x: {verdict}",
        f"{distance:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.marginal", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0, help="sets the data and the chains")
    parser.add_argument("--seconds", type=float, default=3, help="CPU seconds per chain")
    parser.add_argument("--store", type=Path, help="keep nutpie's results in this file, and reuse")
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)

    print_header(
        *("case", "rows", "step", "our ESS/s", "with set-up", "nutpie ESS/s", "ratio", "target"),
        "gap of means / MCSE",
    )
    for case in args.cases:
        print_row(*compare(case, args.seconds, args.seed, args.store))


if __name__ == "__main__":
    main()

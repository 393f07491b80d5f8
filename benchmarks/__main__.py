"""Compare our steps with its peers: smallest bulk ESS per CPU second."""

import argparse
import json
import logging
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks import ours, peers
from benchmarks.measure import figure, print_header, print_row
from benchmarks.peers.job import Skipped
from benchmarks.scoring import MAX_GAP, Result, gap, reference
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Case:
    workload: str
    peer: str
    target: float  # our ESS/s over the peer's
    also: tuple[str, ...] = ()  # peers shown without a target
    sizes: dict[str, int] = field(default_factory=dict)
    step: str = "AllocationSamplerStep"


CASES = {
    "gauss": Case("gauss", "nutpie", 5, also=("bayesm", "pymc"), sizes={"n": 1000}),
    "gauss_20000": Case("gauss", "nutpie", 8, sizes={"n": 20_000}),
    "latent_class": Case("latent_class", "nutpie", 3),
    "student": Case("student", "jags", 15, also=("nutpie",)),
    "dirichlet_process": Case("dirichlet_process", "nimble", 100),
    "potts": Case("potts", "jags", 50, step="GibbsStep"),
}


@dataclass(frozen=True)
class Comparison:
    case: str
    ours: Result
    peers: dict[str, Result]
    cold_seconds: float
    warm_seconds: float


def compare(name: str, seconds: float, seed: int) -> Comparison:
    case = CASES[name]
    workload = WORKLOADS[case.workload](seed=seed, **case.sizes)
    result = ours.run(workload, ours.step_on_z(case.step), seconds, seed)
    others = {}
    for peer in (case.peer, *case.also):
        try:
            others[peer] = peers.run(peer, case.workload, seconds, seed, **case.sizes)
        except Skipped as reason:
            print(f"{name}: skipped {peer}: {reason}", file=sys.stderr)
    return Comparison(
        name, result, others, *ours.setup_seconds(case.workload, case.step, seed, **case.sizes)
    )


def cells(comparison: Comparison) -> list[str]:
    case, result, others = CASES[comparison.case], comparison.ours, comparison.peers
    sound = result.reliable and not result.constant
    agrees, agreement = False, "no reference"
    if best := reference(others.values()):
        distance = gap(result, best)
        agrees = distance <= MAX_GAP
        agreement = f"{'yes' if agrees else 'NO'} ({distance:.1f}, {best.peer})"
    ratio, verdict = "", "does not count"
    if (peer := others.get(case.peer)) and peer.ess:
        counts = sound and agrees and peer.reliable
        ratio = figure(result.rate / peer.rate, counts, "x")
        if counts:
            verdict = "met" if result.rate >= case.target * peer.rate else "MISSED"
    shown = {name: f"{name} {figure(r.rate, r.reliable)}" for name, r in others.items()}
    return [
        comparison.case,
        figure(result.rate, sound),
        figure(result.ess / (result.cpu_seconds + result.setup_seconds), sound),
        shown.pop(case.peer, f"{case.peer} skipped"),
        ratio,
        f"{case.target:g}x: {verdict}",
        agreement,
        f"{comparison.cold_seconds:.1f} / {comparison.warm_seconds:.1f}",
        ", ".join(shown.values()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0, help="sets the data and the chains")
    parser.add_argument("--seconds", type=float, default=12, help="CPU seconds per chain")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)

    print_header(
        *("case", "our ESS/s", "whole call", "peer ESS/s", "ratio", "target"),
        *("means agree (gap/MCSE)", "set-up s, cold / warm", "other peers"),
    )
    comparisons = []
    for name in args.cases:
        comparisons.append(compare(name, args.seconds, args.seed))
        print_row(*cells(comparisons[-1]))
        if args.json:
            args.json.write_text(json.dumps([asdict(c) for c in comparisons], indent=1))


if __name__ == "__main__":
    main()

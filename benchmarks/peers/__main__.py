"""Score the peers alone, on any workload."""

import argparse
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.peers import PEERS, run
from benchmarks.peers.job import Skipped
from benchmarks.scoring import Result, gap, reference
from benchmarks.workloads import WORKLOADS


def _agreement(result: Result, others: Sequence[Result]) -> str:
    best = reference(others)
    if best is None or best is result:
        return "reference" if best else "no reference"
    return f"{gap(result, best):.2g}"


HEADER = (
    "| workload | peer | ESS/s | ESS | CPU s | ms/iter | set-up s | r_hat | gap/MCSE | note |\n"
    + "|---" * 10
    + "|"
)


def rows(results: Sequence[Result]) -> Iterator[str]:
    """Table rows for the results of one workload at one size."""
    for r in results:
        notes = ["not converged: ESS is no estimate"] * (not r.reliable)
        notes += [f"{r.constant} never moved"] * (r.constant > 0)
        rate = f"{r.rate:.3g}"
        cells = [
            " ".join([r.workload, *(f"{key}={value}" for key, value in r.sizes.items())]),
            r.peer,
            rate if r.reliable else f"({rate})",
            f"{r.ess:.0f}",
            f"{r.cpu_seconds:.1f}",
            f"{1000 * r.cpu_seconds / r.iterations:.3g}",
            f"{r.setup_seconds:.1f}",
            "inf" if r.r_hat is None else f"{r.r_hat:#.3g}",
            _agreement(r, results),
            "; ".join(notes),
        ]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--sizes", nargs="+", default=[], metavar="NAME=INT")
    parser.add_argument("--seconds", type=float, default=12, help="CPU seconds per chain")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    sizes = {key: int(value) for key, value in (size.split("=") for size in args.sizes)}
    logging.getLogger("pymc").setLevel(logging.ERROR)

    print(HEADER, flush=True)
    results: list[Result] = []
    for name in args.workloads:
        for peer in (p for p in args.peers if name in PEERS[p][1]):
            try:
                results.append(run(peer, name, args.seconds, args.seed, **sizes))
            except Skipped as reason:
                print(f"| {name} | {peer} |{' |' * 7} skipped: {reason} |")
            if args.json:
                args.json.write_text(json.dumps([asdict(r) for r in results], indent=1))
        for row in rows([r for r in results if r.workload == name]):
            print(row, flush=True)


if __name__ == "__main__":
    main()

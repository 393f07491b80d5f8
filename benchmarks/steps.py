"""Every step on every workload: smallest bulk ESS per CPU second."""

import argparse
import logging

from benchmarks import ours
from benchmarks.measure import figure, print_header, print_row
from benchmarks.workloads import WORKLOADS

STEPS = (
    "auto_steps",
    "GibbsStep",
    "AllocationSamplerStep",
    "HammingBallStep",
    "LocallyBalancedStep",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--seconds", type=float, default=2, help="CPU seconds per chain")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.CRITICAL)

    print_header("workload", *args.steps)
    for name in args.workloads:
        workload = WORKLOADS[name](seed=args.seed)
        results = [
            ours.run(workload, ours.step_on_z(step), args.seconds, args.seed) for step in args.steps
        ]
        print_row(name, *(figure(result.rate, result.reliable) for result in results))


if __name__ == "__main__":
    main()

"""Workloads on which single-site samplers stick: effective draws in one stock PyMC iteration."""

import argparse
import logging

import numpy as np

from benchmarks import ours, peers, references
from benchmarks.measure import figure, print_header, print_row
from benchmarks.scoring import MAX_GAP
from benchmarks.workloads import WORKLOADS

TARGET = 10
# By workload, the steps to try and the error of the reference itself.
CASES = {
    "selection": (("HammingBallStep", "LocallyBalancedStep"), 0.005),
    "factorial_hmm": (("HammingBallStep",), 0.0),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coupled", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=4, help="CPU seconds per chain")
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)

    print_header(
        *("workload", "step", "ESS/s", "stock ms/iteration"),
        *(f"ESS per stock iteration (target {TARGET})", "means agree (gap/MCSE)"),
    )
    for name in args.workloads:
        workload, (steps, reference_error) = WORKLOADS[name](seed=args.seed), CASES[name]
        truth = getattr(references, name)(workload.data)
        stock = peers.run("pymc", name, 1.0, args.seed)
        iteration = stock.cpu_seconds / stock.iterations
        for step in steps:
            result = ours.run(workload, ours.step_on_z(step), args.seconds, args.seed)
            # A quantity that never moved may still differ, by less than one draw's worth.
            error = np.hypot(result.mcse, reference_error).clip(1 / result.iterations)
            gap = np.max(abs(result.mean - truth) / error)
            counts = result.reliable and gap <= MAX_GAP
            print_row(
                *(name, step, figure(result.rate, counts), figure(1e3 * iteration)),
                figure(result.rate * iteration, counts),
                f"{'yes' if gap <= MAX_GAP else 'NO'} ({gap:.1f})",
            )


if __name__ == "__main__":
    main()

"""Set the rates of moves from what warm-up has counted of their work and their effect."""

from collections.abc import Sequence

import numpy as np

from pymc_allocations.moves.move import GAIN, SAMPLING, TUNING, WORK, Runner, Schedule

# Of the reference move's work. Even a move that gained nothing may be the way out of a mode.
_LEAST_SHARE, _MOST_SHARE = 0.02, 1.0
_INTERVAL = 50


class Pacer:
    """Counts over warm-up, but for its start, when a chain is still finding its mode."""

    def __init__(self, runners: Sequence[Runner], overhead: float) -> None:
        """`overhead` is the work that each sweep bears apart from its moves."""
        self._overhead = overhead
        self._runners, self._draws, self._attempts = runners, 0, np.zeros(len(runners))

    def count(self, schedule: Schedule) -> None:
        """Take note of a draw of warm-up."""
        self._draws += 1
        self._attempts += schedule.attempts
        if self._draws == _INTERVAL:
            self._attempts[:] = 0
            for runner in self._runners:
                if runner.ledger is not None:
                    runner.ledger[:] = 0
        elif self._draws % _INTERVAL == 0:
            rates = _paced(schedule.rates[SAMPLING], self._runners, self._attempts, self._overhead)
            schedule.rates[[SAMPLING, TUNING]] = rates


def _paced(
    rates: np.ndarray, runners: Sequence[Runner], attempts: np.ndarray, overhead: float
) -> np.ndarray:
    """Rates at which each move's work is in proportion to its gain for that work.

    Only moves that keep a ledger change. The last of them is the reference, and keeps its rate.
    """
    ledgers = {i: x.ledger for i, x in enumerate(runners) if x.ledger is not None and attempts[i]}
    if not ledgers:
        return rates
    rates, (last, reference) = rates.copy(), ledgers.popitem()
    work, gain = rates[last] * reference / attempts[last] + [overhead, 1e-300]
    for i, ledger in ledgers.items():
        worth = ledger[GAIN] / ledger[WORK] * work / gain
        share = min(max(0.5 * worth, _LEAST_SHARE), _MOST_SHARE)
        rates[i] = share * work * attempts[i] / ledger[WORK]
    return rates

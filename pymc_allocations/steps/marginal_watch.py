"""Tell the user when the moves on a marginal density are failing."""

import numpy as np

from pymc_allocations.moves.no_u_turn import MAX_DEPTH
from pymc_allocations.steps.marginal_chain import Report
from pymc_allocations.structure.sites import quoted
from pymc_allocations.targets.marginal import Marginal

_PATIENCE = 50  # Draws


class Watch:
    """PyMC has no hook for the end of a run, so trouble is told when it is first seen."""

    def __init__(self, marginal: Marginal) -> None:
        self._marginal, self._labels = marginal, marginal.sites.codings[0].rv.name
        self._parameters = quoted(marginal.parameters)
        self._earlier = np.full(marginal.size, np.nan)
        self._draws = self._divergences = self._longest = self._refused = 0
        self._told: set[str] = set()

    def _is_news(self, topic: str, holds: bool) -> bool:
        is_news = holds and topic not in self._told
        if is_news:
            self._told.add(topic)
        return is_news

    def _still(self) -> str:
        """The variables with an entry that is as it was at the last look."""
        marginal = self._marginal
        same = marginal.state.tape.inputs == self._earlier
        self._earlier[:] = marginal.state.tape.inputs
        pairs = zip(marginal.parameters, marginal.parts, strict=True)
        return quoted([rv for rv, (_, span, _) in pairs if same[span].any()])

    def trouble(self, report: Report) -> str | None:
        """Call it with every draw after tuning."""
        self._draws += 1
        self._divergences += report.diverging
        self._longest += report.nuts_steps == 2**MAX_DEPTH - 1
        # Only while jumps stand in for trajectories is the chain the worse for their failure.
        if report.independence_accept > 0:
            self._refused = 0
        elif not report.nuts_steps:
            self._refused += 1

        if self._draws % _PATIENCE == 1 and self._is_news("still", bool(still := self._still())):
            return (
                f"{still} did not move in {_PATIENCE} draws, so the draws do not represent the "
                "posterior. Look for a density that is unbounded or has no gradient."
            )
        if report.diverging and self._divergences in (1, 10, 100, 1000):
            return (
                f"{self._divergences} of a chain's first {self._draws} draws of {self._parameters} "
                "diverged, so they may be biased. Reparameterise, tighten the priors, or pass "
                f"pa.MarginalStep(model['{self._labels}'], target_accept=0.99) as the step."
            )
        if self._is_news("refused", self._refused >= _PATIENCE):
            return (
                f"The fit to {self._parameters} from warm-up no longer holds: the chain has found "
                "another mode or labelling, and mixes slowly there. Tune for longer."
            )
        if self._is_news("longest", self._longest >= max(10, 0.05 * self._draws)):
            return (
                f"Trajectories of {self._parameters} often end at {2**MAX_DEPTH - 1} steps, before "
                "they turn, so the chain mixes slowly. Reparameterise, or tune for longer."
            )
        return None

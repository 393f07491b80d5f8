"""The evidence and the diagnostics of some runs, and the signs that a population has collapsed."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr
from scipy import special

from pymc_allocations.samplers.smc.split import SplitModel
from pymc_allocations.samplers.smc.tempering import Run
from pymc_allocations.structure.sites import Sites

_FEW_FOUNDERS = 20
_STUCK = 0.9  # A memory at which the moves have all but failed.
_MAX_GAP = 0.5  # Between two runs' probabilities of one label.
_MAX_SPREAD = 1.0  # Of the runs' log evidence.
_MAX_LOST = 0.01  # The share of the prior that may be out of reach without a word.
_NEAR_OVERFLOW = 25.0  # On a transformed scale. Log odds overflow from 37.


def sample_stats(runs: Sequence[Run], collapsed: bool) -> xr.Dataset:
    """Runs with fewer stages than others are padded with NaN."""
    names = dict.fromkeys(name for run in runs for stage in run.stages for name in stage)
    shape = (len(runs), max(len(run.stages) for run in runs))
    by_stage = {name: np.full(shape, np.nan) for name in names}
    for chain, run in enumerate(runs):
        for position, stage in enumerate(run.stages):
            for name, value in stage.items():
                by_stage[name][chain, position] = value
    estimates = np.array([run.log_evidence for run in runs])
    densities = [run.particles.log_prior + run.particles.log_likelihood for run in runs]
    return xr.Dataset(
        {
            # The evidence is unbiased, and its logarithm is not: so average the evidence.
            "log_evidence": special.logsumexp(estimates) - math.log(len(runs)),
            "log_evidence_error": _spread(runs) / math.sqrt(len(runs)),
            "log_marginal_likelihood": ("chain", estimates),
            "collapsed": collapsed,
            "log_density": (("chain", "draw"), np.array(densities)),
            **{name: (("chain", "stage"), values) for name, values in by_stage.items()},
        }
    )


def _spread(runs: Sequence[Run]) -> float:
    return np.std([run.log_evidence for run in runs], ddof=1).item() if runs[1:] else math.nan


def lost_prior(runs: Sequence[Run], split: SplitModel) -> Iterator[str]:
    """Warnings about parts of the prior that no particle can reach."""
    tried = sum(run.census.tried for run in runs)
    if (capped := sum(run.census.capped for run in runs) / tried) > _MAX_LOST:
        yield (
            f"{capped:.0%} of the draws from the prior of {split.sites.names} need more than "
            "max_components. The posterior and the evidence leave them out; raise it to see "
            "whether that matters."
        )
    overflows = np.sum([run.census.overflows for run in runs], axis=0) > _MAX_LOST * tried
    # Overflows do no harm if the data keep the posterior away from them.
    extreme = np.max([np.abs(run.particles.numbers).max(0) for run in runs], axis=0)
    for name in split.owners(overflows & (extreme > _NEAR_OVERFLOW)):
        yield (
            f"Draws from the prior of '{name}' round to the edge of its support, and the data do "
            "not rule such values out. They are lost, so the evidence is too low and the draws "
            "are biased. Give it a prior with less weight at the edge."
        )


def signs_of_collapse(runs: Sequence[Run], sites: Sites, particles: int) -> Iterator[str]:
    """Low diversity alone is none, since the posterior may be that concentrated."""
    if (fewest := min(run.census.possible for run in runs)) < min(_FEW_FOUNDERS, particles):
        yield f"only {fewest} draws from the prior were possible"
    for chain, run in enumerate(runs):
        stuck = [x["temperature"] for x in run.stages if x["memory"] > _STUCK]
        # Among few distinct states, one stage can look stuck by chance.
        if len(stuck) > 1:
            yield f"the moves hardly changed chain {chain} from temperature {stuck[0]:.3g}"
            break
    if len(runs) == 1:
        if len(labels := runs[0].particles.labels) > 1 and (labels == labels[0]).all():
            yield "all particles have the same labels, which one chain cannot confirm"
        return
    counts = np.array(
        [
            [np.bincount(x, minlength=sites.label_count) for x in run.particles.labels.T]
            for run in runs
        ]
    )
    draws = len(runs[0].particles)
    gaps = np.ptp(counts, axis=0).max(-1) / draws
    if gaps.max() > max(_MAX_GAP, 4 / math.sqrt(draws)):
        site = sites.describe(int(gaps.argmax()))
        yield f"the chains differ by {gaps.max():.2f} in the probability of a value of {site}"
    if (spread := _spread(runs)) > _MAX_SPREAD:
        yield f"the chains' log evidence has a standard deviation of {spread:.3g}"

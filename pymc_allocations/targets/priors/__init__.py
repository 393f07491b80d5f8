"""The priors on labels under which the number of clusters is open, one to a file."""

from pymc_allocations.targets.priors.finite import FiniteMixture, SymmetricDirichlet
from pymc_allocations.targets.priors.prior import LabelPrior
from pymc_allocations.targets.priors.restaurant import Restaurant
from pymc_allocations.targets.priors.sticks import BetaSticks, StickBreaking

__all__ = ["PRIORS", "LabelPrior", "SymmetricDirichlet"]

PRIORS: tuple[type[LabelPrior], ...] = (
    Restaurant,
    FiniteMixture,
    SymmetricDirichlet,
    StickBreaking,
    BetaSticks,
)

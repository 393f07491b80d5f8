"""Exact, fast PyMC step methods for categorical allocation variables."""

from pymc_allocations import moves
from pymc_allocations.analysis.occupancy import n_occupied
from pymc_allocations.distributions import (
    ChineseRestaurant,
    DirichletCategorical,
    InverseWishart,
    Matching,
    Permutation,
)
from pymc_allocations.steps.allocation import AllocationSamplerStep
from pymc_allocations.steps.auto import auto_steps
from pymc_allocations.steps.gibbs import GibbsStep
from pymc_allocations.steps.hamming_ball import HammingBallStep
from pymc_allocations.steps.locally_balanced import LocallyBalancedStep

__all__ = [
    "AllocationSamplerStep",
    "ChineseRestaurant",
    "DirichletCategorical",
    "GibbsStep",
    "HammingBallStep",
    "InverseWishart",
    "LocallyBalancedStep",
    "Matching",
    "Permutation",
    "auto_steps",
    "moves",
    "n_occupied",
]

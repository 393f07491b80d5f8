"""Exact, fast PyMC step methods for categorical allocation variables."""

from pymc_allocations import moves
from pymc_allocations.analysis.conversions import (
    labels_to_partition,
    labels_to_selection,
    partition_to_labels,
    selection_to_labels,
)
from pymc_allocations.analysis.estimate import point_partition
from pymc_allocations.analysis.likelihood import compute_log_likelihood
from pymc_allocations.analysis.occupancy import n_occupied
from pymc_allocations.analysis.plots import (
    plot_allocations,
    plot_density,
    plot_inclusion,
    plot_membership,
    plot_n_components,
    plot_similarity,
)
from pymc_allocations.analysis.prediction import predict
from pymc_allocations.analysis.probabilities import membership, similarity
from pymc_allocations.analysis.relabelling import relabel
from pymc_allocations.analysis.table import summary
from pymc_allocations.distributions import (
    ChineseRestaurant,
    DirichletCategorical,
    InverseWishart,
    Matching,
    Permutation,
)
from pymc_allocations.samplers.sharded.sample import sample_sharded
from pymc_allocations.samplers.smc.sample import sample_smc
from pymc_allocations.steps.allocation import AllocationSamplerStep
from pymc_allocations.steps.auto import auto_steps
from pymc_allocations.steps.gibbs import GibbsStep
from pymc_allocations.steps.hamming_ball import HammingBallStep
from pymc_allocations.steps.locally_balanced import LocallyBalancedStep
from pymc_allocations.steps.marginal import MarginalStep

__all__ = [
    "AllocationSamplerStep",
    "ChineseRestaurant",
    "DirichletCategorical",
    "GibbsStep",
    "HammingBallStep",
    "InverseWishart",
    "LocallyBalancedStep",
    "MarginalStep",
    "Matching",
    "Permutation",
    "auto_steps",
    "compute_log_likelihood",
    "labels_to_partition",
    "labels_to_selection",
    "membership",
    "moves",
    "n_occupied",
    "partition_to_labels",
    "plot_allocations",
    "plot_density",
    "plot_inclusion",
    "plot_membership",
    "plot_n_components",
    "plot_similarity",
    "point_partition",
    "predict",
    "relabel",
    "sample_sharded",
    "sample_smc",
    "selection_to_labels",
    "similarity",
    "summary",
]

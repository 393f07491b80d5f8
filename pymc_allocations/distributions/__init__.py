"""Distributions that PyMC lacks."""

from pymc_allocations.distributions.inverse_wishart import InverseWishart
from pymc_allocations.distributions.pairings import Matching, Permutation
from pymc_allocations.distributions.partitions import ChineseRestaurant, DirichletCategorical

__all__ = ["ChineseRestaurant", "DirichletCategorical", "InverseWishart", "Matching", "Permutation"]

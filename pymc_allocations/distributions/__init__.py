"""Distributions that PyMC lacks."""

from pymc_allocations.distributions.inverse_wishart import InverseWishart
from pymc_allocations.distributions.pairings import Matching, Permutation

__all__ = ["InverseWishart", "Matching", "Permutation"]

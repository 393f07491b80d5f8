"""Distributions that PyMC lacks."""

from pymc_allocations.distributions.inverse_wishart import InverseWishart

__all__ = ["InverseWishart"]

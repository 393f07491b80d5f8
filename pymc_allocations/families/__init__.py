"""Conjugate families, one to a file."""

from pymc_allocations.families.beta_binomial import BetaBinomial
from pymc_allocations.families.dirichlet_multinomial import DirichletMultinomial
from pymc_allocations.families.family import Family
from pymc_allocations.families.gamma_rate import GammaRate
from pymc_allocations.families.mvnormal_mean import MvNormalMean
from pymc_allocations.families.normal import NormalInverseGamma, NormalMean, NormalVariance
from pymc_allocations.families.normal_inverse_wishart import NormalInverseWishart
from pymc_allocations.families.weights import Weights

# In order of preference: the first that fits a variable gets it.
FAMILIES: tuple[type[Family], ...] = (
    Weights,
    NormalInverseGamma,
    NormalMean,
    NormalVariance,
    NormalInverseWishart,
    MvNormalMean,
    GammaRate,
    BetaBinomial,
    DirichletMultinomial,
)

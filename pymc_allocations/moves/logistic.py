"""Independence proposals from logistic conditionals (Schäfer and Chopin 2013).

Each site in turn is asked whether it has label 1, if not then whether it has label 2, and so on;
what is left is label 0. A question is a logistic regression on the labels of earlier sites.
"""

import math

import numpy as np
from scipy import special

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import copy_into, log_uniform, possible
from pymc_allocations.kernels.state import Floats, Generator, Ints, Ints2, State
from pymc_allocations.targets.tempered import Sides, raised, rebuild

_SETTLED = 0.02  # A label that is rarer than this, or as near to certain, gets no predictors.
_MIN_CORRELATION = 0.075
_MAX_INDICATORS, _MAX_PREDICTORS = 1024, 32
_RIDGE = 0.1  # Against separation; in units of one particle.
_NEWTON_STEPS, _TOLERANCE = 8, 0.2


class Logistic(State):
    intercepts: Floats  # by question
    first: Ints  # by question, into the next two
    predictors: Ints2  # a site and a label
    slopes: Floats
    floor: float  # of every probability, so that any state can be reached and left
    kept: Ints  # the current labels


class Indicators:
    """Whether a site has a label above 0, for those in doubt in a weighted population.

    Attributes
    ----------
    shares
        The weight of each label at each site.
    sites, labels, values, correlations
        Of the indicators, in the order of their sites; `values` has a row for each.
    """

    def __init__(self, population: np.ndarray, weights: np.ndarray, label_count: int) -> None:
        self.population, self.weights = population, weights
        self.shares = np.array([np.bincount(x, weights, label_count) for x in population.T])
        doubt = np.minimum(self.shares, 1 - self.shares)[:, 1:].ravel()
        chosen = np.sort(np.argsort(-doubt, kind="stable")[:_MAX_INDICATORS])
        chosen = chosen[doubt[chosen] > _SETTLED]
        self.sites, below = np.divmod(chosen, max(label_count - 1, 1))
        self.labels = below + 1
        self.values = (population.T[self.sites] == self.labels[:, None]).astype(float)
        means = self.shares[self.sites, self.labels][:, None]
        standard = (self.values - means) * np.sqrt(weights / (means * (1 - means)))
        self.correlations = standard @ standard.T


def fit(indicators: Indicators) -> Logistic:
    """The conditionals of a population."""
    shares, sites, labels = indicators.shares, indicators.sites, indicators.labels
    asked = shares[:, :1] + shares[:, :0:-1].cumsum(1)[:, ::-1]
    floor = 0.1 / (asked.size + 10)
    intercepts = special.logit(np.clip(shares[:, 1:] / np.maximum(asked, 1e-300), floor, 1 - floor))
    effective = 1 / np.square(indicators.weights).sum()
    # In a small population, weaker correlations are noise.
    least = max(_MIN_CORRELATION, 2.5 / math.sqrt(effective))
    counts, predictors, slopes = np.zeros(asked.shape, int), [np.zeros(0, int)], [np.zeros(0)]
    for i, (site, label) in enumerate(zip(sites, labels, strict=True)):
        strength = np.abs(indicators.correlations[i]) * (sites < site)
        chosen = np.argsort(-strength, kind="stable")[:_MAX_PREDICTORS]
        if (chosen := chosen[strength[chosen] > least]).size:
            own = indicators.population[:, site]
            weights = effective * indicators.weights * ((own == 0) | (own >= label))
            fitted = _regress(indicators.values[chosen], indicators.values[i], weights)
            intercepts[site, label - 1], counts[site, label - 1] = fitted[0], len(chosen)
            predictors.append(chosen)
            slopes.append(fitted[1:])
    return Logistic(
        intercepts.ravel(),
        np.append(0, counts.cumsum()),
        np.column_stack([sites, labels])[np.concatenate(predictors)],
        np.concatenate(slopes),
        floor,
        np.zeros(len(shares), np.int64),
    )


def _regress(predictors: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Newton's method. A rough fit costs acceptance, never exactness."""
    design = np.vstack([np.ones(len(outcomes)), predictors])
    fitted, ridge = np.zeros(len(design)), _RIDGE * np.eye(len(design))
    for _ in range(_NEWTON_STEPS):
        chances = special.expit(fitted @ design)
        scaled = design * np.sqrt(weights * chances * (1 - chances))
        gradient = design @ (weights * (outcomes - chances)) - _RIDGE * fitted
        fitted += (step := np.linalg.solve(scaled @ scaled.T + ridge, gradient))
        if np.abs(step).max() < _TOLERANCE:
            break
    return fitted


@helper
def _ask(state: Logistic, z: Ints, rng: Generator, draw: bool) -> float:
    """The log probability of `z`, which with `draw` is drawn on the way."""
    questions, predictors, slopes = len(state.intercepts) // len(z), state.predictors, state.slopes
    log_probability, product = 0.0, 1.0
    for site in range(len(z)):
        answer = 0
        for label in range(1, questions + 1):
            question = site * questions + label - 1
            log_odds = state.intercepts[question]
            for j in range(state.first[question], state.first[question + 1]):
                log_odds += slopes[j] * (z[predictors[j, 0]] == predictors[j, 1])
            chance = min(max(1 / (1 + math.exp(-log_odds)), state.floor), 1 - state.floor)
            yes = rng.random() < chance if draw else z[site] == label
            product *= chance if yes else 1 - chance
            if product < 1e-200:
                log_probability, product = log_probability + math.log(product), 1.0
            if yes:
                answer = label
                break
        z[site] = answer
    return log_probability + math.log(product)


@kernel
def propose_afresh(state: Logistic, sides: Sides, attempts: int) -> int:
    """Make Metropolis-Hastings steps from weighed labels, and count those accepted.

    It keeps `weighed` up to date, but not the terms: weigh again before any other move.
    """
    z, rng, weighed, accepted = sides.prior.z, sides.prior.rng, sides.weighed, 0
    copy_into(state.kept, z)
    current = weighed[0] + raised(sides, weighed[1]) - _ask(state, z, rng, False)
    for _ in range(attempts):
        log_proposal, prior = _ask(state, z, rng, True), rebuild(sides.prior)
        if not possible(prior):
            continue
        likelihood = rebuild(sides.likelihood)
        proposed = prior + raised(sides, likelihood) - log_proposal
        if possible(proposed) and log_uniform(rng) <= proposed - current:
            copy_into(state.kept, z)
            current, weighed[0], weighed[1], accepted = proposed, prior, likelihood, accepted + 1
    copy_into(z, state.kept)
    return accepted

"""A target whose likelihood is raised to a power. Moves that use `changes` run on it unchanged."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE, fill, possible
from pymc_allocations.kernels.state import Floats, Ints, State
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.sites import Sites
from pymc_allocations.targets import interface as ops
from pymc_allocations.targets.changes import clear, coupling, join, score
from pymc_allocations.targets.interface import Target, Term, each, total

# The operations that return no log weight, and so need no power.
_BOOKKEEPING = (ops.JOIN, ops.LEAVE, ops.CLEAR, ops.SAVE, ops.RESTORE, ops.RELABEL, ops.RESET)


class Sides(State):
    """The terms of the prior and those of the likelihood, on the same labels."""

    prior: Target
    likelihood: Target
    power: Floats  # one entry
    weighed: Floats  # the log weight of each side, as `weigh` or a move last found it

    @classmethod
    def of(cls, prior: Sequence[Term], likelihood: Sequence[Term], whole: Target) -> "Sides":
        """They share the labels and the generator of `whole`. The terms must outlive them."""
        first, second = (
            replace(Target.of(terms, len(whole.z), whole.label_count, whole.rng), z=whole.z)
            for terms in (prior, likelihood)
        )
        return cls(first, second, np.ones(1), np.zeros(2))


@inlined
def raised(sides: Sides, log_weight: float) -> float:
    """A constraint holds at every power."""
    return sides.power[0] * log_weight if possible(log_weight) else IMPOSSIBLE


@helper
def rebuild(target: Target) -> float:
    """Rebuild all statistics from `z`, and return its log weight."""
    z, log_weight = target.z, 0.0
    for label in range(target.label_count):
        clear(target, label)
    for site in range(len(z)):
        log_weight += score(target, site, z[site])
        join(target, site, z[site])
        target.sites[site] = site
    each(target, ops.RESET, (z,))
    return log_weight + coupling(target, target.sites)


@kernel
def weigh(sides: Sides) -> None:
    sides.weighed[0], sides.weighed[1] = rebuild(sides.prior), rebuild(sides.likelihood)


@kernel
def _score(sides: Sides, site: int, label: int) -> float:
    return raised(sides, score(sides.likelihood, site, label))


@kernel
def _coupling(sides: Sides, z: Ints, sites: Ints) -> float:
    return raised(sides, total(sides.likelihood, ops.COUPLING, (z, sites)))


@kernel
def _alternatives(sides: Sides, z: Ints, site: int, weights: Floats) -> None:
    own = sides.likelihood.weights
    fill(own, 0.0)
    each(sides.likelihood, ops.ALTERNATIVES, (z, site, own))
    for label in range(len(weights)):
        weights[label] += raised(sides, own[label])


class _RaisedTerm(Term):
    kind = "tempered"

    def __init__(self, sides: Sides, is_coupled: bool) -> None:
        coupled = {ops.COUPLING: _coupling, ops.ALTERNATIVES: _alternatives}
        self.state, self.kernels = sides, {ops.SCORE: _score} | (coupled if is_coupled else {})

    def refresh(self, point: Point) -> None:
        """The terms that it raises are refreshed themselves."""


def tempered(
    sites: Sites, prior: Sequence[Term], likelihood: Sequence[Term], rng: np.random.Generator
) -> tuple[Target, Sides]:
    """The target prior x likelihood ** power, and its sides, which must outlive it."""
    plain = Target.of([], sites.count, sites.label_count, rng)
    sides, silent = Sides.of(prior, likelihood, plain), list(map(copy.copy, likelihood))
    for term in silent:
        term.kernels = {op: term.kernels[op] for op in _BOOKKEEPING if op in term.kernels}
    raising = _RaisedTerm(sides, any(ops.COUPLING in term.kernels for term in likelihood))
    target = Target.of([*prior, *silent, raising], sites.count, sites.label_count, rng)
    return replace(target, z=plain.z), sides

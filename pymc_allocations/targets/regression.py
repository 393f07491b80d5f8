"""A Gaussian regression with its coefficients integrated out.

The state is the Cholesky factor of the posterior precision of the coefficients that are on, in
the order in which they came on. Switching one on appends a row; switching one off rotates the
rows below it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from pymc_allocations.families.additive import add_multiple, dot
from pymc_allocations.families.regression import Regression
from pymc_allocations.kernels.compile import helper, inlined, kernel, view
from pymc_allocations.kernels.numerics import IMPOSSIBLE, copy_into
from pymc_allocations.kernels.state import Floats, Floats2, Generator, Ints, Ints2, State
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.sites import Sites
from pymc_allocations.targets.compiled import Hoisted
from pymc_allocations.targets.interface import (
    ALTERNATIVES,
    COUPLING,
    DRAW_COUPLED,
    RELABEL,
    RESET,
    Term,
)

MAX_ACTIVE = 8192
_MAX_GRAM = 2048  # Coefficients whose products are kept.


class _Factorisation(State):
    design: Floats2  # by coefficient and row
    first_coefficient: Ints  # by site, into the next
    coefficients: Ints
    is_on: Ints2  # by coefficient and label
    residuals: Floats
    scales: Floats
    prior_means: Floats
    prior_scales: Floats
    precisions: Floats  # of the rows
    pulling: Floats  # `residuals` times `precisions`
    weighted: Floats  # one covariate times `precisions`
    gram: Floats2  # products of the covariates; 0 until needed
    uses_gram: int  # whether `gram` has room, and the rows have one precision
    diagonal: Floats  # by coefficient, of the posterior precision; NaN until needed
    pulls: Floats  # by coefficient, the posterior precision times the posterior mean
    count: int  # of the coefficients that are on
    active: Ints
    root: Floats  # the lower triangle, row after row
    solved: Floats  # `pulls` divided by `root`
    # Running totals of the log density's terms, by row of `root`.
    determinants: Floats
    exponents: Floats
    constant: Floats  # one entry: what the log density leaves out, but for the rows' scales
    is_offset: int  # whether the data are so far from zero that `exponents` would cancel
    fitted: Floats  # by row of `root`
    overflow: Ints  # one entry: whether more than `active` can hold have been on
    drawn: Floats


@view
def _row(state: _Factorisation, i: int) -> Floats:
    return state.root[i * (i + 1) // 2 : (i + 1) * (i + 2) // 2]


@helper
def _solve_row(state: _Factorisation, i: int) -> None:
    row, j = _row(state, i), state.active[i]
    state.solved[i] = (state.pulls[j] - dot(row[:i], state.solved)) / row[i]
    exponent = state.solved[i] ** 2 - (state.prior_means[j] / state.prior_scales[j]) ** 2
    state.exponents[i + 1] = state.exponents[i] + exponent
    state.determinants[i + 1] = state.determinants[i] + math.log(row[i] * state.prior_scales[j])


@inlined
def _product(state: _Factorisation, j: int, k: int) -> float:
    """Of two covariates, under the rows' precisions. Without `gram`, `weighted` holds the first."""
    if not state.uses_gram:
        return dot(state.weighted, state.design[k])
    if state.gram[j, k] == 0:
        state.gram[j, k] = dot(state.design[j], state.design[k])
    return state.precisions[0] * state.gram[j, k]


@helper
def _switch_on(state: _Factorisation, j: int) -> None:
    i, covariate, weighted = state.count, state.design[j], state.weighted
    if i == len(state.active):
        state.overflow[0] = 1
        return
    precisions, prior_precision = state.precisions, state.prior_scales[j] ** -2
    for r in range(0 if state.uses_gram else len(covariate)):
        weighted[r] = covariate[r] * precisions[r]
    if math.isnan(state.diagonal[j]):
        state.diagonal[j] = _product(state, j, j) + prior_precision
        state.pulls[j] = dot(covariate, state.pulling) + prior_precision * state.prior_means[j]
    row, rest = _row(state, i), state.diagonal[j]
    for k in range(i):
        above, entry = _row(state, k), _product(state, j, state.active[k])
        for m in range(k):
            entry -= above[m] * row[m]
        row[k] = entry / above[k]
        rest -= row[k] * row[k]
    row[i] = math.sqrt(max(rest, prior_precision))  # No less, but for rounding.
    state.active[i], state.count = j, i + 1
    _solve_row(state, i)


@helper
def _switch_off(state: _Factorisation, j: int) -> None:
    first = state.count - 1
    while first >= 0 and state.active[first] != j:
        first -= 1
    if first < 0:
        return
    state.count -= 1
    for i in range(first, state.count):
        # The row below has one entry too many to move up: rotate two columns to remove it.
        below = _row(state, i + 1)
        length = math.hypot(below[i], below[i + 1])
        cosine, sine = below[i] / length, below[i + 1] / length
        for k in range(i + 1, state.count + 1):
            row = _row(state, k)
            row[i], row[i + 1] = (
                cosine * row[i] + sine * row[i + 1],
                cosine * row[i + 1] - sine * row[i],
            )
        row = _row(state, i)
        for k in range(i + 1):
            row[k] = below[k]
        state.active[i] = state.active[i + 1]
        _solve_row(state, i)


@helper
def _change(state: _Factorisation, site: int, old: int, new: int) -> None:
    """An `old` of -1 stands for a site with all its coefficients off."""
    for j in state.coefficients[state.first_coefficient[site] : state.first_coefficient[site + 1]]:
        was_on = old >= 0 and state.is_on[j, old] > 0
        if was_on and not state.is_on[j, new]:
            _switch_off(state, j)
        elif state.is_on[j, new] and not was_on:
            _switch_on(state, j)


@helper
def _back_solve(state: _Factorisation) -> None:
    """Divide `fitted` by the transpose of `root`."""
    fitted = state.fitted
    for i in range(state.count - 1, -1, -1):
        row = _row(state, i)
        fitted[i] /= row[i]
        add_multiple(fitted, -fitted[i], row[:i])


@helper
def _misfit(state: _Factorisation) -> float:
    """The exponent less a constant, from the residuals of the posterior mean."""
    fitted, residuals, squares = state.fitted, state.weighted, 0.0
    copy_into(fitted, state.solved[: state.count])
    _back_solve(state)
    copy_into(residuals, state.residuals)
    for i in range(state.count):
        j = state.active[i]
        add_multiple(residuals, -fitted[i], state.design[j])
        squares += ((fitted[i] - state.prior_means[j]) / state.prior_scales[j]) ** 2
    for r in range(len(residuals)):
        squares += state.precisions[r] * residuals[r] ** 2
    return -squares


@helper
def _log_density(state: _Factorisation) -> float:
    if state.overflow[0]:
        return IMPOSSIBLE
    exponent = _misfit(state) if state.is_offset else state.exponents[state.count]
    return 0.5 * exponent - state.determinants[state.count]


@kernel
def _reset(state: _Factorisation, z: Ints) -> None:
    scales, precisions, pulling, is_even = state.scales, state.precisions, state.pulling, True
    for r in range(len(scales)):
        precisions[r] = 1 / (scales[r] * scales[r])
        pulling[r] = precisions[r] * state.residuals[r]
        is_even &= scales[r] == scales[0]
    state.count, squares = 0, dot(pulling, state.residuals)
    state.uses_gram, constant = is_even and len(state.gram) > 0, -0.5 * squares
    for j in range(len(state.diagonal)):
        state.diagonal[j] = math.nan
        squares += (state.prior_means[j] / state.prior_scales[j]) ** 2
    state.is_offset = squares > 1e8
    state.constant[0] = 0.0 if state.is_offset else constant
    for site in range(len(z)):
        _change(state, site, -1, z[site])


@kernel
def _relabel(state: _Factorisation, z: Ints, site: int, label: int) -> None:
    _change(state, site, z[site], label)


@kernel
def _coupling(state: _Factorisation, z: Ints, sites: Ints) -> float:
    return _log_density(state)


@kernel
def _alternatives(state: _Factorisation, z: Ints, site: int, weights: Floats) -> None:
    label = z[site]
    for _ in range(len(weights)):  # The last label of the round is the current one.
        previous, label = label, label + 1 if label + 1 < len(weights) else 0
        _change(state, site, previous, label)
        weights[label] += _log_density(state)


@kernel
def _draw(state: _Factorisation, rng: Generator) -> None:
    drawn, active = state.drawn, state.active
    for j in range(len(drawn)):
        drawn[j] = state.prior_means[j] + state.prior_scales[j] * rng.standard_normal()
    for i in range(state.count):
        state.fitted[i] = state.solved[i] + rng.standard_normal()
    _back_solve(state)
    for i in range(state.count):
        drawn[active[i]] = state.fitted[i]


class RegressionTerm(Term):
    kind = "linear"
    state: _Factorisation

    def __init__(self, sites: Sites, model: Regression, compile_kwargs: Mapping[str, Any]) -> None:
        self.origins, self.collapsed = [model.observed], [model.coefficients]
        self.kernels = {
            RESET: _reset,
            RELABEL: _relabel,
            COUPLING: _coupling,
            ALTERNATIVES: _alternatives,
            DRAW_COUPLED: _draw,
        }
        self._sites, self._hoisted = sites, Hoisted(sites, model.tensors, compile_kwargs)
        (count, rows), order = model.design.shape, np.argsort(model.owners, kind="stable")
        room = min(count, MAX_ACTIVE)
        residuals, scales, prior_means, prior_scales, self._gains = np.split(
            self._hoisted.values, self._hoisted.ends[1:-1]
        )
        self.state = _Factorisation(
            design=model.design,
            first_coefficient=np.searchsorted(model.owners[order], np.arange(sites.count + 1)),
            coefficients=order,
            is_on=model.is_on,
            residuals=residuals,
            scales=scales,
            prior_means=prior_means,
            prior_scales=prior_scales,
            precisions=np.zeros(rows),
            pulling=np.zeros(rows),
            weighted=np.zeros(rows),
            gram=np.zeros((count if count <= _MAX_GRAM else 0, count)),
            uses_gram=0,
            diagonal=np.zeros(count),
            pulls=np.zeros(count),
            count=0,
            active=np.zeros(room, np.int64),
            root=np.zeros(room * (room + 1) // 2),  # Memory is taken only as rows are used.
            solved=np.zeros(room),
            determinants=np.zeros(room + 1),
            exponents=np.zeros(room + 1),
            constant=np.zeros(1),
            is_offset=0,
            fitted=np.zeros(room),
            overflow=np.zeros(1, np.int64),
            drawn=np.zeros(count),
        )
        self._owners, self._input = model.owners, sites.graph.inputs[model.coefficients]
        self.cost = 50.0 + 0.5 * rows

    def refresh(self, point: Point) -> None:
        self._hoisted.refresh(point)
        self.state.overflow[0] = 0
        if not (self.state.scales.min() > 0 and self.state.prior_scales.min() > 0):
            names = f"'{self.origins[0].name}' or '{self.collapsed[0].name}'"
            raise ValueError(f"The scale of {names} is not positive.")

    def omitted(self) -> float:
        """What the coupling has left out of the log marginal likelihood since the last reset."""
        scales = self.state.scales
        normalisation = np.log(scales).sum() + len(scales) * 0.5 * math.log(2 * math.pi)
        return self.state.constant[0] - normalisation

    def record(self, point: dict[str, np.ndarray]) -> None:
        if self.state.overflow[0]:
            raise ValueError(
                f"{self._sites.names} switched on more than {MAX_ACTIVE} of "
                f"'{self.collapsed[0].name}'. Use a sparser prior, or collapse=False."
            )
        shape = self._sites.facts.dimensions(self._input)
        point[self._input.name] = (
            (self.state.drawn / self._gains).reshape(shape).astype(self._input.dtype)
        )

    def describe(self) -> str:
        return f"{super().describe()}, with '{self.collapsed[0].name}' integrated out (regression)"

    def design(self) -> sparse.csr_array:
        owned = np.flatnonzero(self._owners >= 0)
        shape = (self._sites.count, len(self._owners))
        picking = sparse.csr_array((np.ones(len(owned)), (self._owners[owned], owned)), shape=shape)
        return sparse.csr_array(picking @ self.state.design)

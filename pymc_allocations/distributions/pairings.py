"""Uniform distributions on permutations and on partial matchings."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Discrete, SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.utils import normalize_size_param


class PairingRV(SymbolicRandomVariable):
    """Gives each row a column of its own. The last input is the number of columns."""

    lowest: int

    def update(self, node: Apply) -> dict[Variable, Variable]:
        return {node.inputs[0]: node.outputs[0]}


def _batch(size: TensorVariable) -> tuple[Any, ...]:
    return () if rv_size_is_none(size) else tuple(size)


def _as_count(count: TensorLike, name: str) -> TensorVariable:
    tensor = pt.as_tensor_variable(count)
    if tensor.ndim or (isinstance(tensor, Constant) and (tensor.data < 1 or tensor.data % 1)):
        raise ValueError(f"{name} must be a positive integer, not {count!r}.")
    if isinstance(tensor, Constant):
        return pt.constant(tensor.data, dtype="int64")
    return tensor.astype("int64")


def _is_pairing(value: TensorVariable, rows: Variable, columns: Variable, lowest: int) -> Variable:
    """By counting, which is cheaper than sorting in each of NUTS's evaluations."""
    flat = value.reshape((-1, value.shape[-1]))
    slots = pt.clip(flat.astype("int64") + 1, 0, columns)
    slots += (columns + 1) * pt.arange(flat.shape[0])[:, None]
    uses = pt.zeros((flat.shape[0] * (columns + 1),), "int64")[slots.ravel()].inc(1)
    distinct = pt.all(uses.reshape((-1, columns + 1))[:, 1:] <= 1, -1)
    in_range = pt.all((value >= lowest) & (value < columns), -1)
    return distinct.reshape(tuple(value.shape)[:-1]) & in_range & pt.eq(value.shape[-1], rows)


def _log_counts(rows: Variable, columns: Variable) -> TensorVariable:
    """How many matchings have 0, 1, 2, ... links."""
    links = pt.arange(pt.minimum(rows, columns) + 1)
    ways = pt.gammaln(rows + 1) - pt.gammaln(rows - links + 1) - pt.gammaln(links + 1)
    return ways + pt.gammaln(columns + 1) - pt.gammaln(columns - links + 1)


class PermutationRV(PairingRV):
    name = "permutation"
    extended_signature = "[rng],[size],()->[rng],(n)"
    _print_name = ("Permutation", "\\operatorname{Permutation}")
    lowest = 0

    @classmethod
    def rv_op(cls, n: TensorVariable, *, size: Any = None, rng: Any = None) -> TensorVariable:
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        shape = (*_batch(size), n)
        next_rng, keys = pm.Uniform.dist(size=shape, rng=rng).owner.outputs
        draws = pt.specify_shape(pt.argsort(keys, -1), shape)
        return cls(inputs=[rng, size, n], outputs=[next_rng, draws])(rng, size, n)


class Permutation(Discrete):
    """The uniform distribution on the orderings of ``0, ..., n - 1``.

    Weigh it with a Potential, or with an observed variable that it indexes, and sample it with
    `LocallyBalancedStep`. The support point is the identity.

    Parameters
    ----------
    n : int
        The length.

    Examples
    --------
    >>> with pm.Model():
    ...     rho = pa.Permutation("rho", n)
    ...     pm.Normal("y", pt.as_tensor(x)[rho], pm.HalfNormal("sigma"), observed=y)
    ...     idata = pm.sample(step=pa.LocallyBalancedStep(rho))
    """

    rv_type = PermutationRV
    rv_op = PermutationRV.rv_op

    @classmethod
    def dist(cls, n: TensorLike, **kwargs: Any) -> TensorVariable:
        return super().dist([_as_count(n, "The n of a Permutation")], **kwargs)

    def support_point(rv: TensorVariable, size: TensorVariable, n: Variable) -> TensorVariable:
        return pt.full((*_batch(size), n), pt.arange(n))

    def logp(value: TensorVariable, n: TensorVariable) -> TensorVariable:
        return pt.switch(_is_pairing(value, n, n, 0), -pt.gammaln(n + 1), -np.inf)


class MatchingRV(PairingRV):
    name = "matching"
    extended_signature = "[rng],[size],(),()->[rng],(n)"
    _print_name = ("Matching", "\\operatorname{Matching}")
    lowest = -1

    @classmethod
    def rv_op(
        cls, rows: TensorVariable, columns: TensorVariable, *, size: Any = None, rng: Any = None
    ) -> TensorVariable:
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        batch, log_counts = _batch(size), _log_counts(rows, columns)
        length = rows + columns + pt.minimum(rows, columns) + 1
        next_rng, keys = pm.Uniform.dist(size=(*batch, length), rng=rng).owner.outputs
        # The number of links by the Gumbel-max trick; then that many rows meet that many columns.
        links = pt.argmax(log_counts - pt.log(-pt.log(keys[..., rows + columns :])), -1)
        ranks = pt.argsort(keys[..., :rows], -1)
        order = pt.argsort(keys[..., rows : rows + columns], -1)
        partners = pt.take_along_axis(order, pt.minimum(ranks, columns - 1), -1)
        draws = pt.specify_shape(pt.switch(ranks < links[..., None], partners, -1), (*batch, rows))
        inputs = [rng, size, rows, columns]
        return cls(inputs=inputs, outputs=[next_rng, draws])(*inputs)


class Matching(Discrete):
    """The uniform distribution on the partial matchings between two files of records.

    Entry ``i`` is the record of the second file to which record ``i`` of the first is linked, or
    -1 if there is none. No record has two links. Most matchings are nearly complete, so a model
    usually adds a weight for each link. The support point has no links.

    Parameters
    ----------
    n_rows, n_columns : int
        The records in the first file, which is the variable's length, and in the second.

    Examples
    --------
    >>> with pm.Model():
    ...     m = pa.Matching("m", *log_w.shape)
    ...     weights = pt.as_tensor(log_w)[np.arange(len(log_w)), m]
    ...     pm.Potential("links", pt.switch(m >= 0, weights, 0).sum())
    ...     idata = pm.sample(step=pa.LocallyBalancedStep(m))
    """

    rv_type = MatchingRV
    rv_op = MatchingRV.rv_op

    @classmethod
    def dist(cls, n_rows: TensorLike, n_columns: TensorLike, **kwargs: Any) -> TensorVariable:
        rows = _as_count(n_rows, "The n_rows of a Matching")
        columns = _as_count(n_columns, "The n_columns of a Matching")
        # An Op's inputs must be distinct variables.
        return super().dist([rows, columns.copy() if columns is rows else columns], **kwargs)

    def support_point(
        rv: TensorVariable, size: TensorVariable, rows: Variable, columns: Variable
    ) -> TensorVariable:
        return pt.full((*_batch(size), rows), -1, dtype="int64")

    def logp(value: TensorVariable, rows: Variable, columns: Variable) -> TensorVariable:
        log_counts = _log_counts(rows, columns)
        log_total = log_counts.max() + pt.log(pt.exp(log_counts - log_counts.max()).sum())
        return pt.switch(_is_pairing(value, rows, columns, -1), -log_total, -np.inf)

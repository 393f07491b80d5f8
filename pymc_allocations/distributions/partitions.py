"""Priors on labels whose weights are integrated out, and whose number of clusters is open."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Discrete
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.op import RandomVariable


class PartitionRV(RandomVariable):
    """Labels that are exchangeable but not independent. The last parameter is the cap on them.

    All elements, whatever their shape, share one partition.
    """

    signature = "(),(),()->()"
    dtype = "int64"


def _scalar(value: TensorLike, name: str) -> TensorVariable:
    tensor = pt.as_tensor_variable(value)
    if tensor.ndim:
        raise ValueError(f"{name} must be a scalar, not an array with {tensor.ndim} axes.")
    if isinstance(tensor, Constant):
        return pt.constant(tensor.data, dtype="float64")
    return tensor.astype("float64")


def _cap(max_components: Any) -> TensorVariable:
    if isinstance(max_components, Variable) or not (
        np.ndim(max_components) == 0 and max_components >= 1 and max_components % 1 == 0
    ):
        raise ValueError(f"max_components must be a positive integer, not {max_components!r}.")
    return pt.constant(int(max_components), dtype="int64")


def _known(parameter: TensorVariable, otherwise: float) -> float:
    return float(parameter.data) if isinstance(parameter, Constant) else otherwise


def _one(parameter: TensorVariable) -> TensorVariable:
    """A parameter without the axes that broadcasting gave it."""
    return parameter.reshape(())


def _one_cluster(size: TensorVariable) -> TensorVariable:
    return pt.zeros(() if rv_size_is_none(size) else size, "int64")


def _sizes(value: TensorVariable, cap: TensorVariable) -> TensorVariable:
    return pt.zeros((cap,), "float64")[pt.clip(value.astype("int64").ravel(), 0, cap - 1)].inc(1.0)


def _spread(total: TensorVariable, value: TensorVariable, bound: TensorVariable) -> TensorVariable:
    """PyMC wants a density for each element, so each gets an equal share."""
    return pt.switch((value >= 0) & (value < bound), total / value.size, -np.inf)


class PastTheCapError(ValueError):
    """A prior draw has more components than there are labels."""


def _past_the_cap(needed: int, cap: int) -> PastTheCapError:
    return PastTheCapError(
        f"A prior draw needs {needed} components, and max_components is {cap}. "
        "Raise it, or give the prior less weight on so many."
    )


class DirichletCategoricalRV(PartitionRV):
    name = "dirichlet_categorical"
    _print_name = ("DirichletCategorical", "\\operatorname{DirichletCategorical}")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        *parameters, size = arguments
        count, concentration, cap = (np.asarray(x).item() for x in parameters)
        if count < 1:
            raise ValueError(f"A prior draw has n_components={count:g}; it must be at least 1.")
        if count > cap:
            raise _past_the_cap(int(count), cap)
        return rng.choice(int(count), size, p=rng.dirichlet(np.full(int(count), concentration)))


class DirichletCategorical(Discrete):
    """Labels from a mixture of `n_components`, with symmetric Dirichlet weights integrated out.

    The labels lie in ``0, ..., n_components - 1``, and some may go unused. All elements share one
    set of weights.

    Parameters
    ----------
    n_components : int or scalar random variable
        The number of components, empty ones included. Above `max_components` the density is zero,
        and a prior draw is an error.
    concentration : float or scalar tensor, default 1
        The Dirichlet parameter of each component. It may depend on `n_components`.
    max_components : int
        The length of the arrays that the labels index.

    Examples
    --------
    >>> with pm.Model():
    ...     K = pm.DiscreteUniform("K", 1, 30)
    ...     z = pa.DirichletCategorical("z", K, 1.0, max_components=30, shape=len(y))
    ...     mu = pm.Normal("mu", 0, 5, shape=30)
    ...     pm.Normal("y", mu[z], 1, observed=y)
    ...     idata = pm.sample(step=pa.auto_steps())
    """

    rv_op = DirichletCategoricalRV()

    @classmethod
    def dist(
        cls,
        n_components: TensorLike,
        concentration: TensorLike = 1.0,
        *,
        max_components: int,
        **kwargs: Any,
    ) -> TensorVariable:
        count, cap = _scalar(n_components, "n_components"), _cap(max_components)
        weight = _scalar(concentration, "concentration")
        op = count.owner and count.owner.op
        is_continuous = count is n_components and isinstance(op, RandomVariable)
        if not 1 <= _known(count, 1) <= cap.data or _known(count, 1) % 1 or is_continuous:
            raise ValueError(
                f"n_components must be an integer from 1 to max_components ({cap.data}), "
                f"not {n_components}."
            )
        if not 0 < _known(weight, 1) < np.inf:
            raise ValueError(f"concentration must be positive, not {concentration}.")
        return super().dist([count, weight, cap], **kwargs)

    def support_point(rv: TensorVariable, size: TensorVariable, *_: Variable) -> TensorVariable:
        return _one_cluster(size)

    def logp(value: TensorVariable, *parameters: TensorVariable) -> TensorVariable:
        count, weight, cap = map(_one, parameters)
        total = pt.gammaln(count * weight) - pt.gammaln(count * weight + value.size)
        total += (pt.gammaln(_sizes(value, cap) + weight) - pt.gammaln(weight)).sum()
        total = pt.switch((count >= 1) & (count <= cap) & pt.eq(count % 1, 0), total, -np.inf)
        return check_parameters(_spread(total, value, count), weight > 0, msg="concentration > 0")


class ChineseRestaurantRV(PartitionRV):
    name = "chinese_restaurant"
    _print_name = ("ChineseRestaurant", "\\operatorname{ChineseRestaurant}")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        *parameters, size = arguments
        concentration, discount, cap = (np.asarray(x).item() for x in parameters)
        # In order of appearance, each cluster takes a beta-binomial share of the rows that remain.
        left = int(np.prod(() if size is None else size))
        sizes: list[int] = []
        while left:
            share = rng.beta(1 - discount, concentration + discount * (len(sizes) + 1))
            sizes.append(1 + rng.binomial(left - 1, share))
            left -= sizes[-1]
        if len(sizes) > cap:
            raise _past_the_cap(len(sizes), cap)
        labels = np.repeat(rng.choice(cap, len(sizes), replace=False), sizes)
        return rng.permutation(labels).reshape(() if size is None else size)


class ChineseRestaurant(Discrete):
    """Labels from a Dirichlet process or, with a discount, a Pitman-Yor process.

    A partition into ``t`` clusters shares its probability equally among the ways to give them
    ``t`` of the `max_components` labels. Partitions with more clusters have density zero, the rest
    is not renormalised, and a prior draw of one is an error. All elements share one partition.

    Parameters
    ----------
    concentration : float or scalar tensor
        Greater than ``-discount``.
    discount : float or scalar tensor, default 0
        At least 0 and less than 1.
    max_components : int
        The length of the arrays that the labels index.

    Examples
    --------
    >>> with pm.Model():
    ...     alpha = pm.Gamma("alpha", 2, 2)
    ...     z = pa.ChineseRestaurant("z", alpha, max_components=50, shape=len(y))
    ...     mu = pm.Normal("mu", 0, 5, shape=50)
    ...     pm.Normal("y", mu[z], 1, observed=y)
    ...     idata = pm.sample(step=pa.auto_steps())
    """

    rv_op = ChineseRestaurantRV()

    @classmethod
    def dist(
        cls,
        concentration: TensorLike,
        discount: TensorLike = 0.0,
        *,
        max_components: int,
        **kwargs: Any,
    ) -> TensorVariable:
        alpha, d = _scalar(concentration, "concentration"), _scalar(discount, "discount")
        if not 0 <= _known(d, 0) < 1:
            raise ValueError(f"discount must be at least 0 and less than 1, not {discount}.")
        if not -_known(d, 1) < _known(alpha, 1) < np.inf:
            raise ValueError(f"concentration must exceed -discount, not be {concentration}.")
        return super().dist([alpha, d, _cap(max_components)], **kwargs)

    def support_point(rv: TensorVariable, size: TensorVariable, *_: Variable) -> TensorVariable:
        return _one_cluster(size)

    def logp(value: TensorVariable, *parameters: TensorVariable) -> TensorVariable:
        alpha, d, cap = map(_one, parameters)
        sizes, earlier = _sizes(value, cap), pt.arange(cap).astype("float64")
        opening = pt.switch(earlier > 0, alpha + d * earlier, 1.0) / (cap - earlier)
        total = pt.switch(earlier < (sizes > 0).sum(), pt.log(opening), 0.0).sum()
        total += (pt.gammaln(pt.maximum(sizes, 1) - d) - pt.gammaln(1 - d)).sum()
        total += pt.gammaln(alpha + 1) - pt.gammaln(alpha + value.size)
        return check_parameters(
            _spread(total, value, cap),
            d >= 0,
            d < 1,
            alpha > -d,
            msg="0 <= discount < 1, concentration > -discount",
        )

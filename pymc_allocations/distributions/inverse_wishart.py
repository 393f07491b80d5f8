"""The inverse Wishart distribution and the transform under which NUTS samples it."""

import math
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import Transform
from pymc.pytensorf import floatX, normalize_rng_param
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

_CONDITIONS = "nu > d - 1, scale is symmetric and positive definite"


def _side(matrix: TensorVariable) -> int | TensorVariable:
    """The side of a square matrix, as an int where the graph knows it."""
    return matrix.type.shape[-1] or matrix.shape[-1]


def _diagonal(matrix: TensorVariable) -> TensorVariable:
    return pt.diagonal(matrix, axis1=-2, axis2=-1)


def _cholesky(matrix: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
    """The lower factor of each matrix (the identity if it has none), and whether it has one."""
    root = pt.linalg.cholesky(matrix)
    unit = _diagonal(root)[..., :, None] * _diagonal(root)[..., None, :]
    symmetric = abs(matrix - matrix.mT) <= 1e-5 * (unit + abs(matrix))  # False for NaN
    valid = pt.all(symmetric & ~pt.isinf(root), axis=(-2, -1))
    return pt.switch(valid[..., None, None], root, pt.eye(_side(matrix))), valid


class LogCholeskyTransform(Transform):
    """Map covariance matrices, shaped (..., d, d), to real vectors shaped (..., d(d+1)/2).

    The vector holds the lower Cholesky factor in the order of ``np.tril_indices(d)``, with the
    logarithm of the diagonal entries.
    """

    name = "logcholesky"
    ndim_supp = 2

    @staticmethod
    def _layout(d: int | TensorVariable) -> tuple[Any, Any, Any]:
        """The row and the column of each packed entry, and the positions of the diagonal."""
        lib = np if isinstance(d, int) else pt
        rows, columns = lib.tril_indices(d)
        return rows, columns, lib.arange(1, d + 1).cumsum() - 1

    @staticmethod
    def _unpacked_side(value: TensorVariable) -> int | TensorVariable:
        if (length := value.type.shape[-1]) is not None:
            return math.isqrt(2 * length)
        return pt.sqrt(2 * value.shape[-1]).astype("int64")

    def forward(self, value: TensorLike, *inputs: Variable) -> TensorVariable:
        value = pt.as_tensor_variable(value)
        rows, columns, diagonal = self._layout(_side(value))
        packed = pt.linalg.cholesky(value)[..., rows, columns]
        return packed[..., diagonal].set(pt.log(packed[..., diagonal]))

    def backward(self, value: TensorLike, *inputs: Variable) -> TensorVariable:
        value = pt.as_tensor_variable(value)
        d = self._unpacked_side(value)
        rows, columns, diagonal = self._layout(d)
        packed = value[..., diagonal].set(pt.exp(value[..., diagonal]))
        root = pt.zeros((*tuple(value.shape)[:-1], d, d), dtype=value.dtype)
        root = root[..., rows, columns].set(packed)
        return pt.specify_shape(root @ root.mT, (*value.type.shape[:-1], d, d))

    def log_jac_det(self, value: TensorLike, *inputs: Variable) -> TensorVariable:
        value = pt.as_tensor_variable(value)
        d = self._unpacked_side(value)
        _, _, diagonal = self._layout(d)
        # L -> L L' has Jacobian 2^d prod_i L_ii^(d - i), from i = 0; exp adds one more power.
        powers = pt.arange(d + 1, 1, -1).astype(value.dtype)
        return (math.log(2) + powers * value[..., diagonal]).sum(-1)


class InverseWishartRV(SymbolicRandomVariable):
    """Draws by Bartlett's decomposition, written as a graph so that every backend compiles it."""

    name = "inverse_wishart"
    extended_signature = "[rng],[size],(),(d,d)->[rng],(d,d)"
    _print_name = ("InverseWishart", "\\operatorname{InverseWishart}")

    def update(self, node: Apply) -> dict[Variable, Variable]:
        return {node.inputs[0]: node.outputs[0]}

    @classmethod
    def rv_op(
        cls, nu: TensorLike, scale: TensorLike, *, size: Any = None, rng: Any = None
    ) -> TensorVariable:
        nu, scale = pt.as_tensor_variable(nu), pt.as_tensor_variable(scale)
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        implied = implicit_size_from_params(nu, scale, ndims_params=[0, 2])
        batch, d = tuple(implied if rv_size_is_none(size) else size), _side(scale)

        root, valid = _cholesky(scale)
        check = CheckAndRaise(ValueError, f"InverseWishart needs {_CONDITIONS}")
        freedom = check(nu, pt.all(nu > d - 1), pt.all(valid))[..., None] - pt.arange(d)[::-1]
        next_rng, chi2 = pm.Gamma.dist(freedom / 2, 0.5, size=(*batch, d), rng=rng).owner.outputs
        next_rng, noise = pm.Normal.dist(size=(*batch, d, d), rng=next_rng).owner.outputs
        # With the degrees of freedom rising down the diagonal, A' A is Wishart(nu, I).
        bartlett = noise * pt.tri(d, k=-1) + pt.sqrt(chi2)[..., None] * pt.eye(d)
        factor = pt.linalg.solve_triangular(bartlett.mT, root.mT, lower=False, b_ndim=2)
        draws = pt.specify_shape(factor.mT @ factor, (*batch, d, d))

        op = cls(inputs=[rng, size, nu, scale], outputs=[next_rng, draws])
        return op(rng, size, nu, scale)


class InverseWishart(Continuous):
    r"""Inverse Wishart distribution, the conjugate prior of a covariance matrix.

    .. math::

        f(X \mid \nu, \Psi) = \frac{|\Psi|^{\nu/2}}{2^{\nu d/2} \Gamma_d(\nu/2)}
            |X|^{-(\nu+d+1)/2} \exp\left(-\tfrac12 \operatorname{tr}(\Psi X^{-1})\right)

    This is ``scipy.stats.invwishart(df=nu, scale=scale)``. The mean is
    :math:`\Psi / (\nu - d - 1)` where :math:`\nu > d + 1`. Chains start at the mode,
    :math:`\Psi / (\nu + d + 1)`, and NUTS samples the log-Cholesky factor.

    Parameters
    ----------
    nu : tensor_like of float
        Degrees of freedom, greater than ``d - 1``. Its axes are batch axes.
    scale : tensor_like of float
        Symmetric positive definite matrices, shaped ``(..., d, d)``.

    Examples
    --------
    A mixture of three bivariate Gaussians under the Normal-inverse-Wishart prior:

    .. code-block:: python

        with pm.Model():
            w = pm.Dirichlet("w", np.ones(3))
            cov = pa.InverseWishart("cov", nu=4, scale=np.eye(2), shape=(3, 2, 2))
            mu = pm.MvNormal("mu", np.zeros(2), cov / 0.05, shape=(3, 2))
            z = pm.Categorical("z", w, shape=len(y))
            pm.MvNormal("y", mu[z], cov[z], observed=y)
    """

    rv_type = InverseWishartRV
    rv_op = InverseWishartRV.rv_op

    @classmethod
    def dist(cls, nu: TensorLike, scale: TensorLike, **kwargs: Any) -> TensorVariable:
        nu, scale = _as_float(nu), _as_float(scale)
        if scale.ndim < 2 or len(set(scale.type.shape[-2:]) - {None}) > 1:
            raise ValueError(
                f"InverseWishart needs a scale shaped (..., d, d), not {scale.type.shape}"
            )
        return super().dist([nu, scale], **kwargs)

    def support_point(
        rv: TensorVariable, size: TensorVariable, nu: TensorVariable, scale: TensorVariable
    ) -> TensorVariable:
        d = _side(scale)
        mode = scale / (nu[..., None, None] + d + 1)
        return mode if rv_size_is_none(size) else pt.full((*tuple(size), d, d), mode)

    def logp(value: TensorVariable, nu: TensorVariable, scale: TensorVariable) -> TensorVariable:
        d = _side(scale)
        root, in_support = _cholesky(value)
        scale_root, valid = _cholesky(scale)
        ratio = pt.linalg.solve_triangular(root, scale_root, lower=True, b_ndim=2)
        log_gamma = pt.gammaln((nu[..., None] - pt.arange(d)) / 2).sum(-1)
        density = (
            nu * pt.log(_diagonal(scale_root)).sum(-1)
            - (nu + d + 1) * pt.log(_diagonal(root)).sum(-1)
            - (ratio**2).sum((-2, -1)) / 2
            - nu * d * math.log(2) / 2
            - d * (d - 1) * math.log(math.pi) / 4
            - log_gamma
        )
        density = pt.switch(in_support, density, -np.inf)
        return check_parameters(density, nu > d - 1, valid, msg=_CONDITIONS)


def _as_float(x: TensorLike) -> TensorVariable:
    """Cast to floatX, keeping a constant a constant."""
    x = pt.as_tensor_variable(x)
    return pt.constant(floatX(x.data)) if isinstance(x, Constant) else floatX(x)


@_default_transform.register(InverseWishartRV)
def _inverse_wishart_transform(op: InverseWishartRV, rv: TensorVariable) -> Transform:
    return LogCholeskyTransform()

"""Products, factors and solutions of small matrices, written out entry by entry."""

import numpy as np

from pymc_allocations.circuits.circuit import ONE, ZERO, Circuit, Nodes
from pymc_allocations.kernels import tape
from pymc_allocations.structure.indexing import compact
from pymc_allocations.structure.monomial import Unreadable

# Beyond these, BLAS and LAPACK under NUTS are quicker.
_MAX_ORDER, _MAX_INNER, _MAX_LONG_PRODUCT = 24, 64, 200_000


def _check_order(matrix: Nodes) -> None:
    if matrix.shape[-1] > _MAX_ORDER:
        raise Unreadable(f"it factors a matrix of more than {_MAX_ORDER} rows")


def product(c: Circuit, a: Nodes, b: Nodes) -> Nodes:
    """Of two stacks of matrices."""
    left, right = np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :]
    work = np.prod(np.broadcast_shapes(compact(left).shape, compact(right).shape))
    if len(left) > _MAX_INNER and work > _MAX_LONG_PRODUCT:
        raise Unreadable("it multiplies large matrices")
    return c.sum(c.multiply(left, right))


def cholesky(c: Circuit, matrix: Nodes) -> Nodes:
    """The lower factor, which holds a NaN unless the matrix is positive definite."""
    _check_order(matrix)
    factor = np.full(matrix.shape, ZERO)
    for j in range(matrix.shape[-1]):
        known = product(c, factor[..., j:, :j], factor[..., j, :j, None])[..., 0]
        column = c.subtract(matrix[..., j:, j], known)
        factor[..., j, j] = c.apply(tape.POWER, column[..., 0], c.constant(0.5))
        factor[..., j + 1 :, j] = c.divide(column[..., 1:], factor[..., j, j, None])
    return factor


def inverse(c: Circuit, matrix: Nodes) -> Nodes:
    """By Gauss and Jordan without pivoting, which is stable for covariances and precisions."""
    _check_order(matrix)
    order = matrix.shape[-1]
    identity = np.broadcast_to(np.where(np.eye(order), ONE, ZERO), matrix.shape)
    both = np.concatenate([matrix, identity], axis=-1)
    for j in range(order):
        if np.any(both[..., j, j] == ZERO):
            raise Unreadable("it inverts a matrix with a zero on its diagonal")
        row = c.divide(both[..., j, :], both[..., j, j, None])
        both = c.subtract(both, c.multiply(both[..., j, None], row[..., None, :])).copy()
        both[..., j, :] = row
    return both[..., order:]


def solve_triangular(c: Circuit, matrix: Nodes, b: Nodes, lower: bool, unit: bool) -> Nodes:
    """For a stack of matrices `b`."""
    _check_order(matrix)
    if not lower:
        flipped = solve_triangular(c, matrix[..., ::-1, ::-1], b[..., ::-1, :], True, unit)
        return flipped[..., ::-1, :]
    rows: list[Nodes] = []
    negated = c.subtract(ZERO, matrix)  # Sums of products fuse, and differences do not.
    for i in range(matrix.shape[-1]):
        row = b[..., i, :]
        for j in range(i):
            row = c.add(row, c.multiply(negated[..., i, j, None], rows[j]))
        rows.append(row if unit else c.divide(row, matrix[..., i, i, None]))
    return np.stack(np.broadcast_arrays(*rows, matrix[..., 0, :1])[:-1], axis=-2)

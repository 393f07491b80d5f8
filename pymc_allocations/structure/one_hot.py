"""Read the ways of selecting with one-hot rows as the indexing that they are."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Argmax, Sum

from pymc_allocations import compat
from pymc_allocations.structure import ops
from pymc_allocations.structure.facts import Facts


def as_indexing(variable: Variable, facts: Facts) -> Variable | None:
    """`S @ mu`, `mu @ S.T` and `(S * mu).sum(1)` become `mu[z]`, and `S.argmax(1)` becomes `z`."""
    op = ops.op_of(variable)
    if op is None or facts.fixed(variable):
        return None
    operands, found = variable.owner.inputs, None
    if ops.is_product(op) and max(x.ndim for x in operands) <= 2:
        left, right = operands
        if (labels := _labels_of(left, facts)) is not None:
            found = right[labels]
        elif (
            _is_transposed(right)
            and (labels := _labels_of(right.owner.inputs[0], facts)) is not None
        ):
            found = left[..., labels]
    elif _is_transposed(variable) and _is_transposed(operands[0]):
        found = operands[0].owner.inputs[0]
    elif isinstance(op, Argmax | Sum) and operands[0].ndim == 2 and op.axis in ((1,), (-1,)):
        if isinstance(op, Sum):
            found = _selected(operands[0], facts)
        elif (labels := _labels_of(operands[0], facts)) is not None:
            found = labels % facts.dimensions(operands[0])[1]
    elif isinstance(op, ops.SCATTERING) and op.set_instead_of_inc:
        found = _set_ones(variable, facts)
    return None if found is None else found.astype(variable.dtype)


def _is_transposed(matrix: Variable) -> bool:
    op = ops.op_of(matrix)
    return isinstance(op, DimShuffle) and tuple(op.new_order) == (1, 0) and op.is_transpose


def _labels_of(matrix: Variable, facts: Facts) -> Variable | None:
    """The vector `z`, if `matrix` is `eye[z]`."""
    matrix = ops.bare(matrix)
    if not (isinstance(ops.op_of(matrix), ops.INDEXING) and len(matrix.owner.inputs) == 2):
        return None
    table, labels = matrix.owner.inputs
    if not (facts.fixed(table) and matrix.ndim == 2 and getattr(labels, "ndim", 0) == 1):
        return None
    by_row = compat.numpy_index(matrix.owner.op, [labels])[0] is labels and "int" in labels.dtype
    return labels if by_row and np.array_equal(x := facts.value(table), np.eye(len(x))) else None


def _selected(product: Variable, facts: Facts) -> Variable | None:
    """The row sums of one-hot rows times a row vector."""
    if isinstance(ops.scalar_op(product), scalar.Mul) and len(factors := product.owner.inputs) == 2:
        for matrix, row in (factors, factors[::-1]):
            labels, shape = _labels_of(matrix, facts), facts.shape(matrix)
            if labels is not None and shape and facts.shape(row) == (1, shape[1]):
                return row[0][labels]
    return None


def _set_ones(matrix: Variable, facts: Facts) -> Variable | None:
    """`zeros[arange(n), z].set(1)`, which is how `to_one_hot` is built, as `eye[z]`."""
    base, value, *operands = matrix.owner.inputs
    if (
        len(operands) != 2
        or matrix.ndim != 2
        or not all(map(facts.fixed, (base, value, operands[0])))
    ):
        return None
    (count, width), (rows, labels) = facts.dimensions(base), operands
    is_one_hot = (
        len(compat.numpy_index(matrix.owner.op, operands)) == 2
        and facts.shape(labels) == (count,)
        and "int" in labels.dtype
        and np.array_equal(facts.value(rows), np.arange(count))
        and not np.any(facts.value(base))
        and np.all(facts.value(value) == 1)
    )
    return pt.as_tensor(np.eye(width, dtype=matrix.dtype))[labels] if is_one_hot else None

"""Recognise a Gaussian regression whose Gaussian coefficients the labels switch on and off."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.random.basic import NormalRV
from scipy import sparse

from pymc_allocations.families.conjugacy import used_elsewhere
from pymc_allocations.families.reading import Reading, require
from pymc_allocations.structure.monomial import Monomial, Unreadable, align
from pymc_allocations.structure.ops import scalar_op
from pymc_allocations.structure.sums import MAX_ENTRIES, SumReader, Total


@dataclass(frozen=True, eq=False)
class Regression:
    """The mean of `observed` is an offset plus the `design` rows of the coefficients that are on.

    Coefficient `j` is on when site `owners[j]` has a label that `is_on[j]`; -1 means never.
    `tensors` are the data less the offset, their scale, the mean and scale of the prior of the
    coefficients times their multipliers, and those multipliers, all flat.
    """

    observed: Variable
    coefficients: Variable
    design: np.ndarray
    owners: np.ndarray
    is_on: np.ndarray
    tensors: list[Variable]


def read_regression(reading: Reading, sums: SumReader, rv: Variable) -> Regression:
    """Raises `Unreadable` unless `rv` is such a regression, and its coefficients' only use."""
    sites, (mu, sigma), y = reading.sites, reading.parameters(rv, NormalRV), reading.observed(rv)
    total, positions, offset = _split_mean(sums, pt.broadcast_to(mu, y.shape), np.arange(y.size))
    members, shape = reading.read(total.members), sites.facts.dimensions(total.members)
    # A Normal multiplier that all coefficients share is not one of them.
    size = sites.facts.size
    largest = max(
        (size(x.source) or 0 for x in members.factors if x.source in reading.variables), default=0
    )
    reading = Reading(sites, [x for x in reading.available if size(sites.values[x]) == largest])
    coefficients, factor, others = reading.pick(members, NormalRV)
    scale, switch = reading.split_known(others)
    gain, switch = switch.partition(lambda x: not x.by_label)
    require(factor.power == 1 and not factor.by_label and switch.factors)
    require(all(sites.facts.fixed(x.source) for x in switch.factors))
    if members.site is None:
        raise Unreadable
    column, [switch] = align([Monomial(switch.factors)])
    states = reading.constant(reading.tabulate(switch))
    require(np.isin(states, (0, 1)).all() and states.shape[1] == sites.label_count)

    count, used = int(np.prod(reading.shape(coefficients))), factor.entries(shape).ravel()
    require(count * y.size <= 4 * MAX_ENTRIES)
    site, column, scale = (np.broadcast_to(x, shape).ravel() for x in (members.site, column, scale))
    owners, columns = np.full(count, -1), np.zeros(count, int)
    owners[used], columns[used] = site, column
    require(np.array_equal(owners[used], site) and np.array_equal(columns[used], column))
    # Random multipliers, as in a non-centred prior, become part of the coefficients.
    member = np.zeros(count, int)
    member[used] = np.arange(len(used))
    require(
        all(np.array_equal(x := f.entries(shape).ravel(), x[member[used]]) for f in gain.factors)
    )
    gains = pt.broadcast_to(reading.monomial_at(gain, shape, member[:, None])[:, 0], (count,))
    picking = sparse.csr_array((scale, (np.arange(len(used)), used)), shape=(len(used), count))
    design = (total.matrix[positions] @ picking).T.toarray(order="C")

    centre, spread = [
        reading.at_cells(coefficients, x, np.arange(count))
        for x in reading.parameters(coefficients, NormalRV)
    ]
    tensors = [
        y.ravel() - offset,
        pt.broadcast_to(sigma, y.shape).ravel(),
        centre * gains,
        spread * abs(gains),
        gains,
    ]
    own = {sites.labels, sites.graph.inputs[coefficients]}
    require(not any(own & sites.facts.inputs(x) for x in tensors) and np.isfinite(design).all())
    require(not used_elsewhere(sites, [coefficients], [rv]))
    return Regression(rv, coefficients, design, owners, states[columns].astype(np.int64), tensors)


def _split_mean(
    sums: SumReader, mean: Variable, positions: np.ndarray
) -> tuple[Total, np.ndarray, Variable]:
    """The one addend that the labels touch, its position for each row, and the other addends."""
    offset = pt.zeros(len(positions), "float64")
    while True:
        mean, positions = sums.source(mean, positions)
        if total := sums.total(mean):
            require(total.adds_up)
            return total, positions, offset
        op, operands = scalar_op(mean), sums.sites.facts.operands(mean)
        touched = [x for x in operands if sums.sites.touches(x)]
        adds = isinstance(op, scalar.Add) or (
            isinstance(op, scalar.Sub) and touched[:1] == operands[:1]
        )
        require(len(touched) == 1 and (adds or (len(operands) == 1 and op == scalar.second)))
        for operand in operands:
            if operand is not touched[0]:
                addend = operand.ravel()[sums.broadcast(operand, mean, positions)]
                offset = offset + addend if isinstance(op, scalar.Add) else offset - addend
        mean, positions = touched[0], sums.broadcast(touched[0], mean, positions)

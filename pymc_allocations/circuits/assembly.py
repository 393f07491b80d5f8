"""Lay a circuit out as the instructions of a tape."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pymc_allocations.circuits.circuit import Circuit, Nodes, digest
from pymc_allocations.kernels import tape
from pymc_allocations.kernels.state import aligned_zeros

_LONG_RUN = 24  # A shorter run is not worth an instruction of its own.
_LINE = 8  # Numbers in a cache line.


def _uses(circuit: Circuit) -> np.ndarray:
    """How often each node is read on the way to the last block."""
    uses = np.zeros(circuit.size, np.int64)
    uses[circuit.blocks[-1]] = 1
    for block in reversed(circuit.blocks):
        np.add.at(uses, circuit.operands[block][uses[block] > 0], 1)
    return uses


def _fuse(circuit: Circuit, uses: np.ndarray) -> None:
    """Merge products into the sums that alone read them."""
    operations, operands = circuit.operations, circuit.operands
    for block, side in itertools.product(circuit.blocks, (1, 0)):
        nodes = block.start + np.flatnonzero(uses[block])
        if len(nodes) and operations[nodes[0]] == tape.ADD:
            products, others = operands[nodes, side], operands[nodes, 1 - side]
            if np.all((operations[products] == tape.MULTIPLY) & (uses[products] == 1)):
                operations[nodes], uses[products] = tape.MULTIPLY_ADD, 0
                operands[nodes] = np.column_stack([operands[products, :2], others])


def _chunks(places: np.ndarray) -> Iterator[slice]:
    """Cut so that long stretches read each operand as a run or as a single value."""
    steps = np.diff(places, axis=0)
    breaks = np.flatnonzero(((steps != 0) & (steps != 1)).any(1)) + 1
    turns = np.flatnonzero((steps[1:] != steps[:-1]).any(1)) + 2
    ends = np.unique([0, *breaks, *np.setdiff1d(turns, breaks + 1), len(places)])
    long = np.flatnonzero(np.diff(ends) >= _LONG_RUN)
    for start, stop in itertools.pairwise(np.unique([0, *ends[long], *ends[long + 1], ends[-1]])):
        for first in range(start, stop, tape.CHUNK):
            yield slice(first, min(first + tape.CHUNK, stop))


class _Memory:
    """Where nodes, copies of constants and lists of places lie."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit, self.size = circuit, tape.FIRST_INPUT
        self.places = np.full(circuit.size, -1)
        self.places[circuit.inputs] = self.reserve(len(circuit.inputs))
        self.constants: dict[Any, tuple[np.ndarray, np.ndarray]] = {}
        self.indices: list[int] = []

    def reserve(self, count: int) -> np.ndarray:
        self.size += count + (-self.size % _LINE if count >= _LONG_RUN else 0)
        return np.arange(self.size - count, self.size)

    def _store(self, numbers: np.ndarray) -> np.ndarray:
        if (key := digest(numbers)) not in self.constants:
            self.constants[key] = self.reserve(len(numbers)), numbers
        return self.constants[key][0]

    def operand(self, nodes: Nodes) -> tuple[int, int, bool]:
        """The fields of an instruction that read these nodes."""
        places = self.places[nodes]
        fixed = places < 0
        if fixed.any():
            # Even one constant is spread out: that is done once, and is then read as a run.
            places[fixed] = self._store(self._circuit.numbers[nodes[fixed]])
        steps = np.diff(places)
        if (steps == 1).all() or not steps.any():
            return tape.RUN if steps.all() else tape.SINGLE, places[0], not fixed.all()
        self.indices += places.tolist()
        return tape.SCATTERED, len(self.indices) - len(places), True


def assemble(circuit: Circuit, outputs: Nodes) -> tape.Tape:
    """The tape that computes a vector of nodes. The circuit cannot be extended afterwards."""
    circuit.block(tape.COPY, [outputs])
    uses = _uses(circuit)
    _fuse(circuit, uses)
    memory, instructions = _Memory(circuit), []
    for block in circuit.blocks:
        nodes = block.start + np.flatnonzero(uses[block])
        if len(nodes) == 0:
            continue
        operation, operands = circuit.operations[nodes[0]], circuit.operands[nodes]
        memory.places[nodes] = results = memory.reserve(len(nodes))
        has_slope = [operation not in (tape.LESS, tape.EQUAL)] * 3
        has_slope[0] &= operation != tape.SELECT
        for chunk in _chunks(memory.places[operands]):
            fields = [operation, len(results[chunk]), results[chunk.start]]
            for column, counts in zip(operands[chunk].T, has_slope, strict=True):
                mode, start, varies = memory.operand(column)
                fields += [mode, start, varies and counts]
            instructions.append(fields)

    values, adjoints = aligned_zeros(memory.size), aligned_zeros(memory.size)
    for places, numbers in memory.constants.values():
        values[places] = numbers
    inputs = slice(tape.FIRST_INPUT, tape.FIRST_INPUT + len(circuit.inputs))
    last = slice(results[0], results[-1] + 1)
    return tape.Tape(
        instructions=np.array(instructions, np.int64),
        indices=np.array(memory.indices, np.int64),
        values=values,
        adjoints=adjoints,
        slopes=aligned_zeros(tape.CHUNK),
        inputs=values[inputs],
        outputs=values[last],
        gradient=adjoints[inputs],
        seeds=adjoints[last],
    )

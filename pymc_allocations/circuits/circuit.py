"""Arithmetic on single numbers, recorded a whole array at a time.

A tensor is an array of node numbers, so indexing and reshaping cost nothing later. Equal nodes
are made once: `log(sigma[z])` is one logarithm, and rows with equal data share all their work.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import special

from pymc_allocations.kernels import tape
from pymc_allocations.structure.indexing import classify, compact
from pymc_allocations.structure.monomial import Unreadable

Nodes = np.ndarray

CONSTANT, INPUT = -1, -2
ZERO, ONE = np.array(0), np.array(1)
MAX_NODES = 2 * 10**7

_ON_CONSTANTS: dict[int, Callable[..., Any]] = {
    tape.ADD: np.add,
    tape.SUBTRACT: np.subtract,
    tape.MULTIPLY: np.multiply,
    tape.DIVIDE: np.divide,
    tape.SELECT: np.where,
    tape.LESS: np.less,
    tape.EQUAL: np.equal,
    tape.EXP: np.exp,
    tape.LOG: np.log,
    tape.LOG1P: np.log1p,
    tape.POWER: np.power,
    tape.EXPM1: np.expm1,
    tape.LOG_GAMMA: special.gammaln,
    tape.ERF: special.erf,
    tape.ERFC: special.erfc,
    tape.SIN: np.sin,
    tape.COS: np.cos,
    tape.ARCTAN: np.arctan,
}


def digest(array: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    return array.shape, hashlib.sha256(array.tobytes()).digest()


def distinct(columns: list[Nodes]) -> tuple[Nodes, Nodes]:
    """The first of each set of equal rows, in order, and each row's place among those.

    A few repeats are left alone, as they would break up runs of neighbouring nodes.
    """
    count = len(columns[0])
    if count < 2 or any((np.diff(x) > 0).all() for x in columns):
        return np.arange(count), np.arange(count)
    classes = classify(columns)[0]
    first = np.unique(classes, return_index=True)[1]
    if count > 64 and len(first) > 0.6 * count:
        return np.arange(count), np.arange(count)
    order = np.argsort(first)
    return first[order], np.argsort(order)[classes]


class Circuit:
    """Nodes, each made after its operands.

    Attributes
    ----------
    operations, operands, numbers
        By node. Unused operands are `ZERO`, and only constants have a number.
    blocks
        The runs of nodes that apply one operation and do not depend on each other.
    """

    def __init__(self, input_count: int) -> None:
        self.size = 0
        self.operations = np.zeros(0, np.int8)
        self.operands, self.numbers = np.zeros((0, 3), np.int32), np.zeros(0)
        self.blocks: list[slice] = []
        self._made: dict[Any, Nodes] = {}
        self._append(CONSTANT, 2)
        self.numbers[ONE] = 1
        self.inputs = self._append(INPUT, input_count)

    def _append(self, operation: int, count: int) -> Nodes:
        start, self.size = self.size, self.size + count
        check_size(self.size)
        if self.size > len(self.numbers):
            self.operations = np.pad(self.operations, (0, self.size))
            self.numbers = np.pad(self.numbers, (0, self.size))
            self.operands = np.pad(self.operands, [(0, self.size), (0, 0)])
        self.operations[start : self.size] = operation
        return np.arange(start, self.size)

    def block(self, operation: int, operands: list[Nodes]) -> Nodes:
        """New nodes, side by side, with no attempt to avoid them."""
        nodes = self._append(operation, len(operands[0]))
        self.blocks.append(slice(self.size - len(nodes), self.size))
        self.operands[self.blocks[-1], : len(operands)] = np.transpose(operands)
        return nodes

    def constant(self, value: Any) -> Nodes:
        numbers = compact(np.asarray(value)).astype(float)
        if (key := digest(numbers)) not in self._made:
            unique, places = np.unique(numbers, return_inverse=True)
            nodes = self._append(CONSTANT, len(unique))
            self.numbers[nodes] = unique
            nodes[unique == 0], nodes[unique == 1] = ZERO, ONE
            self._made[key] = nodes[places].reshape(numbers.shape)
        return np.broadcast_to(self._made[key], np.shape(value))

    def is_constant(self, nodes: Nodes) -> np.ndarray:
        return self.operations[nodes] == CONSTANT

    def apply(self, operation: int, *operands: Nodes) -> Nodes:
        """An operation of the tape, element by element."""
        shape = np.broadcast_shapes(*(np.shape(x) for x in operands))
        operands = tuple(compact(np.asarray(x)) for x in operands)
        if (key := (operation, *map(digest, operands))) not in self._made:
            check_size(math.prod(np.broadcast_shapes(*(x.shape for x in operands))))
            spread = np.broadcast_arrays(*operands)
            axes = np.argsort(spread[0].shape, kind="stable")  # The longest makes the runs.
            columns = [x.transpose(axes).ravel() for x in spread]
            first, places = distinct(columns)
            nodes = self._simplified(operation, [x[first] for x in columns])[places]
            turned = nodes.reshape(spread[0].transpose(axes).shape)
            self._made[key] = turned.transpose(np.argsort(axes))
        return np.broadcast_to(self._made[key], shape)

    def _simplified(self, operation: int, columns: list[Nodes]) -> Nodes:
        nodes = np.full(len(columns[0]), -1)
        if (known := np.all([self.is_constant(x) for x in columns], axis=0)).any():
            with np.errstate(all="ignore"):
                numbers = _ON_CONSTANTS[operation](*(self.numbers[x[known]] for x in columns))
            nodes[known] = self.constant(numbers)
        for applies, result in self._identities(operation, *columns):
            nodes = np.where(applies & (nodes < 0), result, nodes)
        if (new := nodes < 0).any():
            nodes[new] = self.block(operation, [x[new] for x in columns])
        return nodes

    def _identities(
        self, operation: int, a: Nodes, b: Nodes = ZERO, c: Nodes = ZERO
    ) -> Iterator[tuple[np.ndarray, Nodes]]:
        """Where the result is a node that exists, and that node."""
        if operation == tape.ADD:
            yield from ((a == ZERO, b), (b == ZERO, a))
        elif operation == tape.SUBTRACT:
            yield b == ZERO, a
        elif operation == tape.MULTIPLY:
            yield from (((a == ZERO) | (b == ZERO), ZERO), (a == ONE, b), (b == ONE, a))
        elif operation == tape.DIVIDE:
            yield b == ONE, a
        elif operation == tape.POWER:
            yield from ((b == ZERO, ONE), (b == ONE, a))
        elif operation == tape.SELECT:
            yield from ((b == c, b), (self.is_constant(a), np.where(a == ZERO, c, b)))
        elif operation == tape.LOG:
            yield self.operations[a] == tape.EXP, self.operands[a, 0]
        elif operation == tape.LESS:  # An exponential is not negative.
            yield (self.operations[a] == tape.EXP) & (b == ZERO), ZERO

    def reduce(self, combine: Callable[[Nodes, Nodes], Nodes], nodes: Nodes, empty: Nodes) -> Nodes:
        """Combine along the first axis."""
        if len(nodes) == 0:
            return np.broadcast_to(empty, nodes.shape[1:])
        # In turn, a sum of products fuses. By halves, it takes few instructions.
        while len(nodes) > 1 and nodes[0].size < 64:
            half = len(nodes) // 2
            nodes = np.concatenate(
                [combine(nodes[:half], nodes[half : 2 * half]), nodes[2 * half :]]
            )
        result = nodes[0]
        for part in nodes[1:]:
            result = combine(result, part)
        return np.asarray(result)

    def add(self, a: Nodes, b: Nodes) -> Nodes:
        return self.apply(tape.ADD, a, b)

    def subtract(self, a: Nodes, b: Nodes) -> Nodes:
        return self.apply(tape.SUBTRACT, a, b)

    def multiply(self, a: Nodes, b: Nodes) -> Nodes:
        return self.apply(tape.MULTIPLY, a, b)

    def divide(self, a: Nodes, b: Nodes) -> Nodes:
        if compact(np.asarray(a)).size > 8 * compact(np.asarray(b)).size:
            return self.multiply(a, self.apply(tape.DIVIDE, ONE, b))
        return self.apply(tape.DIVIDE, a, b)

    def select(self, condition: Nodes, a: Nodes, b: Nodes) -> Nodes:
        return self.apply(tape.SELECT, condition, a, b)

    def sum(self, nodes: Nodes) -> Nodes:
        """Along the first axis."""
        return self.reduce(self.add, nodes, ZERO)

    def sum_by(self, nodes: Nodes, bins: np.ndarray, count: int) -> Nodes:
        """The sum of a vector's elements in each of `count` bins."""
        kept = np.flatnonzero(nodes != ZERO)
        if len(kept) == 0:
            return np.full(count, ZERO)
        # Sorted by node, equal sums are made of equal parts, and repeats become one product.
        keys, repeats = np.unique(bins[kept] * self.size + nodes[kept], return_counts=True)
        bins, nodes = np.divmod(keys, self.size)
        nodes = self.multiply(nodes, self.constant(repeats)).copy()
        while True:
            lengths = np.bincount(bins)[bins]
            ranks, half = np.arange(len(bins)) - np.searchsorted(bins, bins), (lengths + 1) // 2
            late = np.flatnonzero(ranks >= half)
            if len(late) == 0:
                break
            late = late[np.argsort(ranks[late] - half[late], kind="stable")]
            nodes[late - half[late]] = self.add(nodes[late - half[late]], nodes[late])
            bins, nodes = bins[ranks < half], nodes[ranks < half]
        totals = np.full(count, ZERO)
        totals[bins] = nodes
        return totals


def check_size(count: int) -> None:
    if count > MAX_NODES:
        raise Unreadable(f"it takes more than {MAX_NODES:,} operations")

"""Metropolis on continuous variables, with the labels summed out over their Hamming balls.

With the centres held, the summed density at some parameters is the joint density at any labels
over the probability of drawing those labels. So two passes and two evaluations give the ratio.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.moves.ball_paths import Paths, draw_balls, draw_path
from pymc_allocations.moves.move import SAMPLING, Move, Point, Runner
from pymc_allocations.structure.sites import quoted
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.layout import Rows

_TARGET_ACCEPTANCE = 0.25


class _RandomWalk:
    """Steps of all coordinates, shaped by their covariance in warm-up, or of one alone.

    Step lengths vary over two decades, which serves narrow modes and the ridges between them.
    """

    def __init__(self, size: int) -> None:
        self._log_scales = np.full(size + 1, math.log(0.1))  # The last is for all coordinates.
        self._steps = np.zeros(size + 1)
        self._root, self._history, self._window = np.eye(size), list[np.ndarray](), 50 * size
        self._kind = 0

    def propose(self, rng: np.random.Generator) -> np.ndarray:
        size = len(self._root)
        self._kind = min(int(2 * size * rng.random()), size)
        length = math.exp(self._log_scales[self._kind]) * 10 ** rng.uniform(-1, 1)
        if self._kind == size:
            return length * self._root @ rng.standard_normal(size)
        return length * rng.standard_normal() * (np.arange(size) == self._kind)

    def adapt(self, position: np.ndarray, accepted: bool) -> None:
        self._steps[self._kind] += 1
        gain = self._steps[self._kind] ** -0.6
        self._log_scales[self._kind] += gain * (accepted - _TARGET_ACCEPTANCE)
        self._history.append(position)
        if len(self._history) == self._window:
            covariance = np.atleast_2d(np.cov(self._history, rowvar=False))
            ridge = 0.05 * np.diag(covariance) + 0.01 * np.exp(2 * self._log_scales[:-1])
            self._root = np.linalg.cholesky(covariance + np.diag(ridge))
            self._log_scales[-1], self._steps[-1] = -0.5 * math.log(len(position)), 0
            self._history, self._window = [], 2 * self._window


@dataclass
class JointBall(Move):
    """`rows` is None if the sites have no such arrangement; one random block is then summed out."""

    variables: Sequence[Variable]
    rows: Rows | None
    block_size: int
    radii: range
    name = "joint"

    def start(self, conditional: Conditional) -> Runner:
        sites, density = conditional.sites, conditional.joint_density
        rows = self.rows or Rows(np.arange(sites.count)[None], is_chain=False, is_joined=True)
        paths = Paths.of(conditional, rows, self.block_size, self.radii)
        assert draw_balls.address and draw_path.address
        inputs = [sites.graph.inputs[rv] for rv in self.variables]
        ends = np.cumsum([math.prod(sites.facts.dimensions(x)) for x in inputs])
        walk, attempts = _RandomWalk(ends[-1]), self._attempts(int(ends[-1]))

        def summed_density(point: Point, target: Target) -> float:
            """Redraw the labels of `point`, which `target` is conditioned on."""
            log_probability = draw_path(paths, target, 1)
            sites.decode(target.z, point)
            return density(point) - log_probability

        def update(point: Point, target: Target, phase: int) -> float:
            accepted = 0
            for _ in range(attempts):
                draw_balls(paths, target, 0)
                current, proposal = summed_density(point, target), dict(point)
                position = np.concatenate([point[x.name] for x in inputs], axis=None, dtype=float)
                moved = position + walk.propose(target.rng)
                for x, part in zip(inputs, np.split(moved, ends[:-1]), strict=True):
                    proposal[x.name] = part.reshape(point[x.name].shape).astype(x.dtype)
                conditional.enter(proposal, target)
                keep = -target.rng.exponential() < summed_density(proposal, target) - current
                point.update(proposal if keep else {})
                conditional.enter(point, target)
                accepted += keep
                if phase != SAMPLING:
                    walk.adapt(moved if keep else position, keep)
            return accepted / attempts

        return Runner(on_point=update)

    def _attempts(self, size: int) -> int:
        return math.ceil(self.weight * min(2 * size, 20))

    def describe(self, conditional: Conditional) -> str:
        names = quoted(self.variables)
        return f"Metropolis on {names} with the balls summed out"

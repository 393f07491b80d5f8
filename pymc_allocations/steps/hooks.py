"""What PyMC requires of any step, in both of its major versions."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning
from pymc.step_methods.compound import BlockedStep
from pymc.util import get_random_generator
from pytensor.graph.basic import Variable

from pymc_allocations.structure.graph import Point


class Step(BlockedStep):
    """Subclasses extend `set_rng` to forget the last chain."""

    tune: bool
    _model: pm.Model
    _default_point: dict[str, np.ndarray]

    @abstractmethod
    def explain(self) -> str:
        """A few lines on the structure found and the moves."""

    def _declare_stats(self, names: Sequence[str], flags: Sequence[str] = ()) -> None:
        kinds = dict.fromkeys(names, np.float64) | dict.fromkeys(flags, bool)
        self.stats_dtypes_shapes: dict[str, Any] = {name: (x, []) for name, x in kinds.items()}
        self.stats_dtypes_shapes["warning"] = (SamplerWarning, None)
        self.stats_dtypes = [{name: kind for name, (kind, _) in self.stats_dtypes_shapes.items()}]

    def _is_default(self, rv: Variable, point: Point) -> bool:
        if self._model.rvs_to_initial_values[rv] is not None:
            return False
        name = self._model.rvs_to_values[rv].name
        return np.array_equal(point[name], self._default_point[name])

    def set_rng(self, rng: Any) -> None:
        """Begin a chain. PyMC 5 calls this."""
        self.rng, self.tune = get_random_generator(rng, copy=False), True

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Begin a chain. PyMC 6 calls this."""
        self.set_rng(rng)

    @staticmethod
    def _make_progressbar_update_functions() -> tuple[Callable[[Any], dict[str, Any]]]:
        return (lambda _: {},)

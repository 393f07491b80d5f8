"""A model's graphs over the values that a trace holds, which have no transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.pytensorf import collect_default_updates, reseed_rngs
from pymc.vartypes import discrete_types
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.blockwise import Blockwise

from pymc_allocations.structure.bounds import ANYTHING, Interval
from pymc_allocations.structure.graph import ModelGraph
from pymc_allocations.structure.ops import op_of
from pymc_allocations.structure.traversal import substitute

# Rough seconds: to compile, and for NumPy to apply an Op, to an element, and to a small matrix.
_COMPILING, _PER_OP, _PER_ELEMENT, _PER_BLOCK = 1.5, 1e-5, 3e-9, 1e-5


def _without_transforms(model: pm.Model) -> pm.Model:
    """A view of the model. PyMC's own copies refuse initial values."""
    view = object.__new__(type(model))
    vars(view).update(vars(model))
    view.rvs_to_transforms = dict.fromkeys(model.rvs_to_transforms)
    view.rvs_to_values = {**model.rvs_to_values, **{rv: rv.type(rv.name) for rv in model.free_RVs}}
    return view


def _current_shape(rv: Variable) -> tuple[int, ...]:
    """The shape of a random variable under today's data."""
    if None not in rv.type.shape:
        return rv.type.shape
    lengths = pt.stack(list(rv.shape))
    # Rewriting finds the shape without a draw.
    return tuple(pytensor.function([], lengths, mode=Mode("py", "fast_compile"))().tolist())


class TraceGraph(ModelGraph):
    """A `ModelGraph` whose points are draws of the posterior, by the variables' own names."""

    def __init__(self, model: pm.Model, posterior: xr.Dataset) -> None:
        self._posterior = posterior
        hollow = {rv.name: np.broadcast_to(0, _current_shape(rv)) for rv in model.free_RVs}
        super().__init__(_without_transforms(model), hollow)

    def _bounds_of_input(self, variable: Variable) -> Interval:
        """The draws show that a scale is positive, as its transform did, so no check is needed."""
        if variable.name not in self._posterior or variable.dtype in discrete_types:
            return super()._bounds_of_input(variable)
        values = self._posterior[variable.name].values
        return (
            (values.min(), values.max()) if values.size and np.isfinite(values).all() else ANYTHING
        )

    def expressions(self, variables: Sequence[Variable]) -> list[Variable]:
        """The graphs of expressions in the model's random variables, such as Deterministics."""
        return self._lower(self.model.replace_rvs_by_values(variables)) if variables else []

    def needs(self, outputs: Sequence[Variable]) -> list[str]:
        """The free variables on whose values `outputs` depend."""
        used = frozenset().union(*map(self.facts.inputs, outputs))
        return [x.name for x in self.inputs.values() if x in used]

    def folded(self, outputs: Sequence[Variable]) -> list[Variable]:
        """`outputs` with all that is fixed worked out, so that no input is there for its shape."""
        fixed = {}
        for variable in ancestors(outputs):
            for parent in variable.owner.inputs if variable.owner else ():
                if self._is_foldable(parent) and not self._is_foldable(variable):
                    fixed[parent] = self._constant(parent)
        fixed |= {x: self._constant(x) for x in outputs if self._is_foldable(x)}
        return substitute(outputs, fixed)

    def _is_foldable(self, variable: Variable) -> bool:
        return isinstance(variable.type, pt.TensorType) and self.facts.fixed(variable)

    def _constant(self, variable: Variable) -> Variable:
        if variable.owner is None:
            return variable
        return pt.constant(np.array(self.facts.value(variable)), dtype=variable.dtype)

    def mode(self, outputs: Sequence[Variable], calls: int) -> Mode | None:
        """NumPy where that is done before a compiler would be, and else PyTensor's default."""
        seconds = 0.0
        for variable in ancestors(outputs):
            if (op := op_of(variable)) is not None:
                rate = _PER_BLOCK if isinstance(op, Blockwise) else _PER_ELEMENT
                seconds += _PER_OP + rate * (self.facts.size(variable) or 1)
        return Mode(linker="py", optimizer=None) if calls * seconds < _COMPILING else None

    def evaluator(
        self,
        outputs: Sequence[Variable],
        calls: int,
        leading: Sequence[Variable] = (),
        rng: np.random.Generator | None = None,
    ) -> Callable[..., list[np.ndarray]]:
        """`outputs` as a function of a draw, then of `leading`, to be called `calls` times.

        Outputs that are random need an `rng`.
        """
        outputs = self.folded(outputs)
        options: dict[str, Any] = {"mode": self.mode(outputs, calls)}
        if rng is not None:
            options["updates"] = collect_default_updates(outputs)
            reseed_rngs(list(options["updates"]), int(rng.integers(2**62)))
        function = self.function(outputs, options, leading)
        # `zeros_like(z)` holds z, but not its values, which the draw may lack.
        needed, present = self.needs(outputs), set(graph_inputs(outputs))
        blanks = {
            x.name: np.zeros(self.facts.dimensions(x), x.dtype)
            for x in self.inputs.values()
            if x in present and x.name not in needed
        }

        def evaluate(point: dict[str, np.ndarray], *values: np.ndarray) -> list[np.ndarray]:
            with np.errstate(all="ignore"):
                return function(blanks | point, *values)

        return evaluate

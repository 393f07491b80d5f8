"""Turn points into what `pm.sample` returns: InferenceData on PyMC 5, a DataTree on PyMC 6."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, dict_to_dataset
from pymc.util import get_default_varnames
from pytensor.graph.traversal import graph_inputs

from pymc_allocations.memory import check_memory, half_of_memory
from pymc_allocations.structure.graph import Point


def check_counts(least: int = 1, **counts: object) -> None:
    kind = "a positive integer" if least == 1 else f"an integer of at least {least}"
    for name, count in counts.items():
        if not (isinstance(count, numbers.Integral) and int(count) >= least):
            raise ValueError(f"{name} must be {kind}, not {count!r}.")


class Results:
    """Room for the draws of a run. Make it first: it refuses unknown names and too large a size.

    Attributes
    ----------
    needs
        The entries of a point that `record` reads.
    """

    def __init__(
        self,
        model: pm.Model,
        point: Point,
        chains: int,
        draws: int,
        var_names: str | Sequence[str] | None = None,
        compile_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._model = model
        variables = {x.name: x for x in model.unobserved_value_vars}
        names = get_default_varnames(list(variables), include_transformed=False)
        if var_names is not None:
            chosen = [var_names] if isinstance(var_names, str) else list(var_names)
            for name in (name for name in chosen if name not in names):
                raise ValueError(
                    f"var_names holds {name!r}, which is neither a free variable of the model "
                    "nor a Deterministic."
                )
            names = [name for name in names if name in chosen]
        # A variable without a transform is its entry in the point, and needs no function.
        self._copied = [name for name in names if variables[name] in model.value_vars]
        self._computed = [name for name in names if name not in self._copied]
        outputs = [variables[name] for name in self._computed]
        inputs = [x for x in graph_inputs(outputs) if x in model.value_vars]
        self._inputs = [x.name for x in inputs]
        self.needs = frozenset(self._copied + self._inputs)
        if outputs:
            self._compute = model.compile_fn(
                outputs, inputs=inputs, point_fn=False, random_seed=0, **(compile_kwargs or {})
            )

        first = self._values(point)
        if sizes := {name: chains * draws * value.nbytes for name, value in first.items()}:
            check_memory(
                sum(sizes.values()),
                f"{chains * draws:,} draws",
                f"Take fewer, or leave '{max(sizes, key=sizes.__getitem__)}' out with var_names.",
                half_of_memory(),
            )
        self._draws = {
            name: np.empty((chains, draws, *first[name].shape), first[name].dtype) for name in names
        }

    def _values(self, point: Point) -> dict[str, np.ndarray]:
        values = {name: np.asarray(point[name]) for name in self._copied}
        if self._computed:
            computed = self._compute(*(point[name] for name in self._inputs))
            values.update(zip(self._computed, map(np.asarray, computed), strict=True))
        return values

    def record(self, chain: int, draw: int, point: Point) -> None:
        """Store one draw, given as the values of the model's value variables."""
        for name, value in self._values(point).items():
            self._draws[name][chain, draw] = value

    def finish(self, sample_stats: xr.Dataset, attrs: Mapping[str, Any]) -> Any:
        """The posterior and `sample_stats`, both marked with `attrs`, and the model's data."""
        coords, dims = coords_and_dims_for_inferencedata(self._model)
        attrs = {"inference_library": "pymc_allocations", **attrs}
        posterior = dict_to_dataset(self._draws, coords=coords, dims=dims).assign_attrs(attrs)
        indexes = {x: np.arange(n) for x, n in sample_stats.sizes.items() if x not in sample_stats}
        sample_stats = sample_stats.assign_coords(indexes).assign_attrs(posterior.attrs)
        groups = {"posterior": posterior, "sample_stats": sample_stats}
        # PyMC converts the data only beside some draws, here none.
        data = pm.to_inference_data(prior={}, model=self._model)
        present = data.children if isinstance(data, xr.DataTree) else data.groups()
        groups |= {
            name: data[name] for name in ("observed_data", "constant_data") if name in present
        }
        if isinstance(data, xr.DataTree):
            return xr.DataTree.from_dict(groups)
        return type(data)(**groups)

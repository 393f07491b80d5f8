"""A result and its model, read together: the label variable, its draws and its dimensions."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Variable

from pymc_allocations.analysis.graph import TraceGraph
from pymc_allocations.analysis.progress import tracked
from pymc_allocations.analysis.results import Result, groups_of
from pymc_allocations.memory import check_memory
from pymc_allocations.structure.sites import Coding, Sites, read_codings

Item = TypeVar("Item")
SAMPLE_DIMS = ("chain", "draw")


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in dict.fromkeys(names))


class Fit:
    """The draws of one label variable, numbered along the chains, with every `thin`-th in use.

    Rows are the elements of the variable in flat order, and labels run from 0 to
    `label_count` - 1, whatever values the variable takes.
    """

    def __init__(
        self,
        idata: Result,
        var_name: str | None,
        model: pm.Model | None,
        thin: int = 1,
        progressbar: bool = True,
    ) -> None:
        if not (isinstance(thin, int | np.integer) and thin >= 1):
            raise ValueError(f"thin must be a positive integer, not {thin!r}.")
        self.groups, self.thin, self.progressbar = groups_of(idata), int(thin), progressbar
        self.posterior = self.groups["posterior"].transpose(*SAMPLE_DIMS, ...)
        self.model = pm.modelcontext(model)
        self.graph = TraceGraph(self.model, self.posterior)
        self._check_shapes()
        self.coding = self._find_labels(getattr(var_name, "name", var_name))
        self.name: str = self.coding.rv.name
        self.row_count, self.label_count = self.coding.size, len(self.coding.values)
        self.has_labels = self.name in self.posterior
        self.chain_count, length = (self.posterior.sizes[dim] for dim in SAMPLE_DIMS)
        self.total = self.chain_count * length
        by_chain = np.arange(self.total).reshape(self.chain_count, length)
        self.kept: list[int] = by_chain[:, ::thin].ravel().tolist()
        self._arrays: dict[str, np.ndarray] = {}

    def _check_shapes(self) -> None:
        for rv, tensor in self.graph.inputs.items():
            shape = self.graph.facts.shape(tensor)
            if rv.name in self.posterior and self.posterior[rv.name].shape[2:] != shape:
                raise ValueError(
                    f"'{rv.name}' has shape {self.posterior[rv.name].shape[2:]} in the result and "
                    f"{shape} in the model. Pass the model with the data that it was sampled on."
                )

    def _find_labels(self, name: str | None) -> Coding:
        discrete = {rv.name: rv for rv in self.model.free_RVs if rv.dtype in discrete_types}
        if name is not None:
            if name not in discrete:
                raise ValueError(
                    f"'{name}' is not a free discrete variable of the model, which has "
                    f"{quoted(discrete) or 'none'}."
                )
            return self._coding(discrete[name])
        found = []
        for rv in discrete.values():
            with contextlib.suppress(ValueError):  # A count, whose values cannot be listed.
                found.append(self._coding(rv))
        # Neither a number of components nor imputed data are what a user means by labels.
        found = [x for x in found if x.size > 1] or found
        found = [x for x in found if not x.rv.name.endswith("_unobserved")] or found
        if not found:
            raise ValueError("The model has no free discrete variable with bounded values.")
        if len(found) > 1:
            names = [x.rv.name for x in found]
            raise ValueError(
                f"The model has several label variables: {quoted(names)}. "
                f"Choose one, as in var_name='{names[0]}'."
            )
        return found[0]

    def _coding(self, rv: Variable) -> Coding:
        try:
            return read_codings(self.graph, [rv], None)[0]
        except ValueError:
            is_custom = isinstance(rv.owner.op, CustomDistRV | CustomSymbolicDistRV)
            if not (is_custom and rv.name in self.posterior):
                raise
        # A CustomDist shows its values only in the trace.
        return read_codings(self.graph, [rv], np.unique(self.posterior[rv.name]).tolist())[0]

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.graph, [self.coding])

    def values(self, name: str) -> np.ndarray:
        """A variable by draw. It may be the user's own array, so never write to it."""
        if name not in self._arrays:
            if name not in self.posterior:
                raise ValueError(
                    f"This needs the draws of '{name}', which the result lacks. "
                    "Include it in var_names when sampling."
                )
            array = self.posterior[name].values
            self._arrays[name] = array.reshape(self.total, *array.shape[2:])
        return self._arrays[name]

    def point(self, draw: int, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Some free variables in one draw."""
        return {x: np.array(self.values(x)[draw], self.model[x].dtype, order="C") for x in names}

    def stored_labels(self, draw: int) -> np.ndarray:
        """The labels that the trace holds for one draw."""
        labels = self.coding.encode(self.values(self.name)[draw]).astype(np.int64, copy=False)
        if labels.view(np.uint64).max() >= self.label_count:  # Negative ones wrap.
            raise ValueError(f"The result holds values of '{self.name}' that the model rules out.")
        return labels

    def spread(self, count: int) -> list[int]:
        """At most `count` draws, evenly spaced."""
        return evenly(self.total, count).tolist()

    def some_rows(self, count: int) -> np.ndarray:
        """At most `count` rows. They are random, as data may repeat with a period, but fixed."""
        return np.sort(np.random.default_rng(0).permutation(self.row_count)[:count])

    def track(self, items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
        return tracked(items, total, description, self.progressbar)

    def check_draws_fit(self, bytes_per_draw: int, what: str) -> None:
        """Raise if so many bytes for each kept draw are too many."""
        size = len(self.kept) * bytes_per_draw
        thin = math.ceil(self.thin * size / 2**29)
        check_memory(
            size, f"{what} in {len(self.kept):,} draws", f"Use fewer draws, as with thin={thin}."
        )

    def thinned_groups(self) -> dict[str, xr.Dataset]:
        """The groups of the result, with those that follow the posterior's draws thinned."""

        def follows(name: str, group: xr.Dataset) -> bool:
            is_apart = name.startswith(("warmup", "prior")) or name == "sample_stats_prior"
            return not is_apart and group.sizes.get("draw") == self.posterior.sizes["draw"]

        return {
            name: group.isel(draw=slice(None, None, self.thin)) if follows(name, group) else group
            for name, group in self.groups.items()
        }

    def dims_of(self, name: str, ndim: int) -> list[str]:
        """The names of the first axes of a variable, as the result has or would have them."""
        for group in ("posterior", "observed_data"):
            if name in self.groups.get(group, ()):
                dims = self.groups[group][name].dims
                return [str(dim) for dim in dims if dim not in SAMPLE_DIMS][:ndim]
        named = [*self.model.named_vars_to_dims.get(name, ()), *[None] * ndim][:ndim]
        return [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(named)]

    @cached_property
    def row_dims(self) -> list[str]:
        return self.dims_of(self.name, len(self.coding.shape))

    def labelled(self, array: np.ndarray, dims: Sequence[str], name: str) -> xr.DataArray:
        """An array with the user's coordinates."""
        coords: dict[str, Any] = {}
        for dim, length in zip(dims, array.shape, strict=True):
            sources = [x for x in (self.posterior, *self.groups.values()) if dim in x.indexes]
            known = sources[0].indexes[dim] if sources else self.model.coords.get(dim)
            if dim == "draw" and known is not None:
                known = known[:: self.thin]
            if known is None or len(known) != length:
                known = np.arange(length)
            coords[dim] = pd.Index(known, tupleize_cols=False).to_numpy()
        return xr.DataArray(array, coords, dims, name)

    def row_names(self) -> np.ndarray:
        """The coordinates of a vector of labels, and else positions in flat order."""
        if len(self.row_dims) != 1:
            return np.arange(self.row_count)
        [dim] = self.row_dims
        return self.labelled(np.empty(self.row_count), [dim], dim)[dim].values

    def by_draw(self, array: np.ndarray, dims: Sequence[str], name: str) -> xr.DataArray:
        """The same, for an array whose first axis runs over the kept draws."""
        by_chain = array.reshape(self.chain_count, -1, *array.shape[1:])
        return self.labelled(by_chain, [*SAMPLE_DIMS, *dims], name)


def evenly(total: int, count: int) -> np.ndarray:
    """At most `count` of the positions below `total`, from the first to the last."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int)

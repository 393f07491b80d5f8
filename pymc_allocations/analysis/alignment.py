"""The draws of a fit with label switching undone."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_allocations.analysis.carriers import Arrays, Axis, Carrier, moved, moved_point
from pymc_allocations.analysis.fit import quoted
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.permutations import METHODS
from pymc_allocations.analysis.symmetry import NotExchangeable, find_symmetry
from pymc_allocations.analysis.urn import Urn
from pymc_allocations.structure.components import find_components
from pymc_allocations.structure.support import is_pairing, is_partition

RELABELLED = "relabelled"  # The attribute of a posterior that lists such variables.


@dataclass
class Alignment:
    """`order[s, j]` is the label of draw `s` that becomes `j`, and `carriers` follow it.

    `refusal` says why labels stay as they were sampled, if they do.
    """

    labels: Labels
    carriers: list[Carrier]
    order: np.ndarray
    refusal: str = ""

    @property
    def axes(self) -> dict[str, int]:
        """The first axis of each free variable that runs over the components."""
        return {x.name: x.axis for x in reversed(self.carriers) if isinstance(x, Axis)}

    def components(self) -> xr.DataArray:
        """The user's coordinate for the components, or else the values of the labels."""
        fit = self.labels.fit
        for name, axis in self.axes.items():
            dim = [*fit.model.named_vars_to_dims.get(name, ()), *[None] * (axis + 1)][axis]
            if dim and dim not in fit.row_dims:
                return fit.labelled(fit.coding.values, [dim], dim)[dim]
        values = fit.coding.values + (0 if fit.coding.low.ndim else fit.coding.low)
        return xr.DataArray(values, {"component": values}, name="component")

    def arrays(self, names: Iterable[str]) -> Arrays:
        """Variables of the posterior by draw. Those that need not change are not copied."""
        fit, names = self.labels.fit, set(names)
        if (self.order == np.arange(fit.label_count)).all():
            return {name: fit.values(name) for name in names}
        if foreign := sorted(names - set(fit.model.named_vars)):
            warnings.warn(
                f"The model does not define {quoted(foreign)}, whose draws keep the labels as they "
                "were sampled. Compute such variables from the result of pa.relabel.",
                UserWarning,
                stacklevel=3,
            )
        partners = {name for x in self.carriers if names & set(x.names) for name in x.names}
        arrays = moved(self.carriers, {x: fit.values(x) for x in names | partners}, self.order)
        return arrays | self._deterministics(names)

    def _deterministics(self, names: set[str]) -> Arrays:
        """Compute them again, which is right however they use the labels."""
        fit, moving = self.labels.fit, {name for x in self.carriers for name in x.names}
        variables = [x for x in fit.model.deterministics if x.name in names]
        graphs = dict(
            zip((x.name for x in variables), fit.graph.expressions(variables), strict=True)
        )
        graphs = {name: x for name, x in graphs.items() if moving & set(fit.graph.needs([x]))}
        if not fit.has_labels:
            for name in [name for name, x in graphs.items() if fit.name in fit.graph.needs([x])]:
                self._check_invariant(name, graphs.pop(name))
        if not graphs:
            return {}
        draws = np.flatnonzero((self.order != np.arange(fit.label_count)).any(1)).tolist()
        needs = set(fit.graph.needs([*graphs.values()]))
        needs |= {name for x in self.carriers if needs & set(x.names) for name in x.names}
        evaluate = fit.graph.evaluator([*graphs.values()], len(draws))
        arrays = {name: fit.values(name).copy() for name in graphs}
        for draw in fit.track(draws, len(draws), "Computing Deterministics"):
            point = moved_point(self.carriers, fit.point(draw, needs), self.order[draw])
            for array, value in zip(arrays.values(), evaluate(point), strict=True):
                array[draw] = value
        return arrays

    def _check_invariant(self, name: str, graph: Variable) -> None:
        fit = self.labels.fit
        draws = fit.spread(8)
        evaluate = fit.graph.evaluator([graph], 2 * len(draws))
        cycle = np.roll(np.arange(fit.label_count), 1)
        for draw in draws:
            point = self.labels.point(draw, [rv.name for rv in fit.model.free_RVs])
            before = evaluate(point)[0].copy()
            if not np.allclose(before, evaluate(moved_point(self.carriers, point, cycle))[0]):
                raise ValueError(
                    f"'{name}' changes with the labels, so relabelling it needs the draws of "
                    f"'{fit.name}'. List both in var_names when sampling, or neither."
                )


def align(labels: Labels, method: str | None = None) -> Alignment:
    """Find the permutations, or raise `NotExchangeable`."""
    fit, varies = labels.fit, is_partition(labels.fit.coding.rv)
    if method is not None and method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}.")
    if is_pairing(fit.coding.rv) or fit.row_count == 1:
        raise NotExchangeable(f"The values of '{fit.name}' do not label clusters of rows.")
    available = Urn(fit).available if varies else lambda _: fit.label_count
    carriers = find_symmetry(labels, available)

    method = method or ("nobile_fearnside" if varies else "ecr" if fit.has_labels else "stephens")
    counts = {fit.label_count}
    if method != "nobile_fearnside":
        counts = set(map(available, range(fit.total)))
    if len(counts) > 1:
        raise ValueError(
            f"The number of components of '{fit.name}' varies, and method='{method}' needs it "
            "fixed. Use method='nobile_fearnside'."
        )
    order, count = _unchanged(labels).copy(), counts.pop()
    order[:, :count] = METHODS[method](labels, count)
    return Alignment(labels, carriers, order)


def align_if_needed(labels: Labels) -> Alignment:
    """Leave labels as they are where the model identifies them, or `relabel` has been there."""
    fit, refusal = labels.fit, ""
    if fit.name not in str(fit.posterior.attrs.get(RELABELLED, "")).split(","):
        try:
            return align(labels)
        except NotExchangeable as error:
            refusal = str(error)
    axes = find_components(fit.sites).axes
    carriers: list[Carrier] = [Axis(rv.name, axis) for rv, axis in axes.items()]
    return Alignment(labels, carriers, _unchanged(labels), refusal)


def _unchanged(labels: Labels) -> np.ndarray:
    return np.broadcast_to(
        np.arange(labels.fit.label_count), (labels.fit.total, labels.fit.label_count)
    )

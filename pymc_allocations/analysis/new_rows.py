"""The part of a model that one row sees, built again for other rows.

The user's model cannot simply be resized, since most hold their data as plain arrays.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.truncated import TruncatedRV
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pymc_allocations.analysis.fit import Fit, quoted
from pymc_allocations.analysis.graph import TraceGraph
from pymc_allocations.analysis.rows import RowTerms
from pymc_allocations.structure.indexing import compact
from pymc_allocations.structure.ops import INDEXING, bare, op_of
from pymc_allocations.structure.sites import Sites, read_codings
from pymc_allocations.structure.support import is_partition
from pymc_allocations.structure.traversal import fold, parents, substitute


def outcomes(fit: Fit, terms: RowTerms) -> list[Variable]:
    """The observed variables of a row, if they and its label are all that a row has."""
    if len(fit.coding.shape) != 1:
        raise ValueError(f"New rows need '{fit.name}' to be a vector, with one label per row.")
    terms.check_independent("So a new row has no distribution of its own.")
    if others := [x.origin.name for x in terms.prior if x.origin is not fit.coding.rv]:
        raise ValueError(
            f"{quoted(others)} depends on '{fit.name}' and is not observed, so its value for a new "
            "row is unknown."
        )
    if not terms.likelihood:
        raise ValueError(f"No observed variable depends on '{fit.name}'.")
    return list(dict.fromkeys(x.origin for x in terms.likelihood))


def _resized(op: Any, parameters: list[Variable], size: tuple[int, ...]) -> Variable:
    if isinstance(op, RandomVariable):
        return op.make_node(pytensor.shared(np.random.default_rng()), size, *parameters).outputs[-1]
    if isinstance(op, TruncatedRV):
        *inner, lower, upper = parameters
        return pm.Truncated.dist(_resized(op.base_rv_op, inner, size), lower, upper, size=size)
    return op.rebuild_rv(*parameters, size=size)


class NewRows:
    """A model of new rows, in which the parameters are free variables without a prior.

    Attributes
    ----------
    terms
        Of the new labels. A partition's prior is left flat.
    seen
        For each new observed variable, which elements of its density have data.
    """

    def __init__(
        self, fit: Fit, observed: list[Variable], data: Mapping[str, Any], count: int | None
    ) -> None:
        self._fit, self._observed, facts = fit, observed, fit.graph.facts
        self._old = {rv.name: np.asarray(facts.value(fit.graph.values[rv])) for rv in observed}
        rvs = observed if is_partition(fit.coding.rv) else [fit.coding.rv, *observed]
        self._parameters = {rv: self._parameters_of(rv) for rv in rvs}
        graphs = [x for xs in self._parameters.values() for x in xs]
        self._positions = self._row_positions(graphs)
        self._leaves = [
            x for x in graph_inputs(graphs, self._positions) if x not in self._positions
        ]
        self._new = self._checked(data)
        self._lengths = self._new_lengths(count)
        self.count = self._lengths[fit.row_count]
        self._check_nothing_is_stale()
        self._check_rows_stay_apart(graphs)
        self.seen: dict[Variable, np.ndarray] = {}
        try:
            with pm.Model(model=None) as model:
                labels = self._build(model)
            graph = TraceGraph(model, fit.posterior)
            self.terms = RowTerms(graph, Sites(graph, read_codings(graph, [labels], None)))
        except (AssertionError, IndexError, NotImplementedError, TypeError, ValueError) as error:
            raise ValueError(
                f"The model of {quoted(self._old)} does not extend to {self.count:,} new rows with "
                f"these data: {error}"
            ) from error

    def row_axis(self, name: str) -> int | None:
        """The axis of some data that runs over the rows; a long table has none."""
        shape, rows = self._old[name].shape, self._fit.row_count
        return shape.index(rows) if rows in shape else None

    def _parameters_of(self, rv: Variable) -> list[Variable]:
        node = bare(self._fit.graph.draws[rv]).owner
        if isinstance(node.op, TruncatedRV) and isinstance(node.op.base_rv_op, RandomVariable):
            parameters = node.inputs[2:]  # Those of the base, and then the bounds.
        elif isinstance(node.op, RandomVariable) or getattr(node.op, "extended_signature", None):
            parameters = node.op.dist_params(node)
        else:
            raise ValueError(f"The distribution of '{rv.name}' cannot be given other rows.")

        def unsized(x: Variable) -> Variable | None:
            return x.owner.inputs[0] if isinstance(op_of(x), SpecifyShape) else None

        return substitute(parameters, {}, unsized)

    def _row_positions(self, graphs: list[Variable]) -> list[Variable]:
        """Each `arange(n)` that only serves to index, as in `means[arange(n), z]`."""
        facts, rows = self._fit.graph.facts, self._fit.row_count
        indexes, others = set[Variable](), set(graphs)
        for variable in ancestors(graphs):
            operands = parents(variable)
            first_index = 1 if isinstance(op_of(variable), INDEXING) else len(operands)
            others.update(operands[:first_index])
            # Into anything but an array by row, it would be a covariate.
            is_by_row = operands and (facts.shape(operands[0]) or ())[:1] == (rows,)
            (indexes if is_by_row else others).update(operands[first_index:])
        return [
            x
            for x in indexes - others
            if rows != self._fit.label_count
            and isinstance(x.type, pt.TensorType)
            and facts.fixed(x)
            and not any(map(self._is_data, graph_inputs([x])))
            and np.array_equal(facts.value(x), np.arange(rows))
        ]

    def _in_fitted_order(self, name: str, value: Any) -> Any:
        """A table's columns are matched by name, if the model has the same names."""
        dims = self._fit.model.named_vars_to_dims.get(name, ())
        if not (isinstance(value, pd.DataFrame) and len(dims) == 2):
            return value
        columns = list(self._fit.model.coords.get(dims[1]) or ())
        is_same = value.columns.is_unique and set(columns) == set(value.columns)
        return value[columns] if is_same else value

    def _checked(self, data: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The new arrays by name; that of an observed variable also under its container's name."""
        model, aliases = self._fit.model, {}
        for rv in self._observed:
            sources = list(graph_inputs([self._fit.graph.values[rv]]))
            if len(sources) == 1 and sources[0].name in model.named_vars:
                aliases[sources[0].name] = rv.name
        self._old |= {x.name: x.data for x in self._leaves if self._is_data(x)}
        self._old |= {alias: self._old[name] for alias, name in aliases.items()}
        new = {}
        for name, value in data.items():
            if name not in self._old:
                raise ValueError(
                    f"'{name}' is not among the data of a row, which are {quoted(self._old)}."
                )
            new[name] = np.ma.filled(
                np.ma.asarray(self._in_fitted_order(name, value)).astype(float), np.nan
            )
            if new[name].ndim != self._old[name].ndim or not new[name].size:
                raise ValueError(
                    f"The new '{name}' has shape {new[name].shape}, which does not go with the "
                    f"fitted shape {self._old[name].shape}."
                )
            known = new[name][~np.isnan(new[name])]
            if self._old[name].dtype.kind != "f" and (known % 1).any():
                raise ValueError(f"The new '{name}' must hold integers, as the fitted one does.")
        for alias, name in aliases.items():
            if alias in new or name in new:
                new[alias] = new[name] = new[name if name in new else alias]
        return new

    def _is_data(self, leaf: Variable) -> bool:
        return isinstance(leaf, Constant) and leaf.name in self._fit.model.named_vars

    def _new_lengths(self, count: int | None) -> dict[int, int]:
        """What becomes of the number of rows, and of the length of any long table."""
        rows = self._fit.row_count
        lengths = {} if count is None else {rows: count}
        for name, new in self._new.items():
            if new.ndim:
                axis = self.row_axis(name) or 0
                lengths.setdefault(self._old[name].shape[axis], new.shape[axis])
        if rows not in lengths:
            raise ValueError(
                f"The data do not show how many new rows '{self._fit.name}' has. Pass rows=."
            )
        return lengths

    def _leaves_beside_lookups(self) -> set[Variable]:
        """Those whose axes are not labels', even if there are as many labels as rows."""
        facts, labels = self._fit.graph.facts, self._fit.coding.input
        graphs = [x for rv in self._observed for x in self._parameters[rv]]
        lookups = [
            x
            for x in ancestors(graphs)
            if isinstance(op_of(x), INDEXING)
            and labels in facts.inputs(x) - facts.inputs(parents(x)[0])
        ]
        return set(graph_inputs(graphs, lookups))

    def _check_nothing_is_stale(self) -> None:
        """Anything that varies along the fitted rows would be wrong for the new ones."""
        fit, by_row = self._fit, self._leaves_beside_lookups()
        for leaf in self._leaves:
            if isinstance(leaf, Constant) and isinstance(leaf.type, pt.TensorType):
                shape = () if leaf.name in self._new else compact(leaf.data).shape
            else:
                shape = fit.graph.facts.shape(leaf) or ()
            harmless = {1} if leaf in by_row else {1, fit.label_count}
            if leaf is fit.coding.input or not set(shape) & set(self._lengths) - harmless:
                continue
            if self._is_data(leaf):
                cause = f"'{leaf.name}' has a value for each fitted row. Pass its new values too."
            elif isinstance(leaf, Constant):
                cause = (
                    f"an array of shape {leaf.data.shape} has a value for each fitted row. Put it "
                    "in pm.Data, and pass its new values by that name."
                )
            else:
                cause = f"the variable '{leaf.name}' has values only for the fitted rows."
            raise ValueError(f"New rows of '{fit.name}' cannot be predicted: {cause}")

    def _check_rows_stay_apart(self, graphs: list[Variable]) -> None:
        """A statistic such as `x.mean()` would be taken over the new rows instead."""
        facts, known = self._fit.graph.facts, dict[Variable, set[str]]()

        def is_by_row(variable: Variable) -> bool:
            return bool(set(facts.shape(variable) or ()) & set(self._lengths) - {1})

        def sources(variable: Variable) -> set[str]:
            if self._is_data(variable):
                return {variable.name} & self._new.keys()
            if isinstance(op_of(variable), Shape | Shape_i):
                return set()
            names = set[str]().union(*(known[x] for x in parents(variable)))
            reduces = isinstance(op_of(variable), CAReduce) and variable.dtype != "bool"
            if names and reduces and is_by_row(parents(variable)[0]) and not is_by_row(variable):
                raise ValueError(
                    f"New rows of '{self._fit.name}' cannot be predicted: the model takes a "
                    f"statistic of {quoted(sorted(names))} over all rows, such as its mean. "
                    "Compute that outside the model, so that it stays that of the fitted rows."
                )
            return names

        for graph in graphs:
            fold(graph, known, sources)

    def _build(self, model: pm.Model) -> Variable:
        fit = self._fit
        replacements = {
            x: pt.constant(np.arange(self.count), dtype=x.dtype) for x in self._positions
        }
        for leaf in self._leaves:
            if self._is_data(leaf) and leaf.name in self._new:
                if np.isnan(self._new[leaf.name]).any():
                    raise ValueError(f"'{leaf.name}' has missing values")
                replacements[leaf] = pt.constant(self._new[leaf.name].astype(leaf.dtype))
            elif isinstance(leaf, Constant) and leaf.name == fit.row_dims[0]:
                replacements[leaf] = pt.constant(self.count, dtype=leaf.dtype)
            elif isinstance(leaf, Constant) and fit.row_count in np.shape(leaf.data):
                if fit.row_count != fit.label_count:
                    replacements[leaf] = pt.constant(compact(leaf.data))
            elif leaf in fit.graph.inputs.values() and leaf is not fit.coding.input:
                shape = fit.graph.facts.dimensions(leaf)
                if leaf.dtype in discrete_types:
                    replacements[leaf] = pm.DiscreteUniform(leaf.name, -(2**31), 2**31, shape=shape)
                else:
                    replacements[leaf] = pm.Flat(leaf.name, shape=shape)

        if is_partition(fit.coding.rv):
            labels = pm.DiscreteUniform(fit.name, 0, fit.label_count - 1, shape=self.count)
        else:
            prior = self._rebuilt(fit.coding.rv, replacements, (self.count,))
            labels = model.register_rv(prior, fit.name)
        replacements[fit.coding.input] = labels
        for rv in self._observed:
            values, seen = self._values(rv)
            draw = self._rebuilt(rv, replacements, seen.shape)
            self.seen[model.register_rv(draw, rv.name, observed=values)] = seen
        return labels

    def _rebuilt(
        self, rv: Variable, replacements: dict[Variable, Variable], size: tuple[int, ...]
    ) -> Variable:
        op = op_of(bare(self._fit.graph.draws[rv]))
        return _resized(op, substitute(self._parameters[rv], replacements), size)

    def _values(self, rv: Variable) -> tuple[np.ndarray, np.ndarray]:
        """The new data with valid stand-ins for what is missing, and which points are not."""
        old, core = self._old[rv.name], op_of(bare(self._fit.graph.draws[rv])).ndim_supp
        new = self._new.get(rv.name)
        if new is None:
            shape = list(old.shape)
            axis = next((i for i, length in enumerate(shape) if length in self._lengths), None)
            if axis is not None:
                shape[axis] = self._lengths[shape[axis]]
            new = np.full(shape, np.nan)
        missing, axes = np.isnan(new), tuple(range(old.ndim - core, old.ndim))
        if (missing.any(axes) != missing.all(axes)).any():
            raise ValueError(f"a multivariate value of '{rv.name}' is only partly missing")
        stand_in = old[(0,) * (old.ndim - core)]
        return np.where(missing, stand_in, new).astype(old.dtype), ~missing.any(axes)

"""Errors in a model or its data, told in the names of the user's variables."""

from collections.abc import Iterator, Sequence

import numpy as np
import pymc as pm
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.indexing import read_indexing
from pymc_allocations.structure.ops import INDEXING, op_of
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.traversal import fold


def free_variables(variables: Variable | Sequence[Variable], model: pm.Model) -> list[Variable]:
    """The model's free variables, given as themselves or as their value variables."""
    found = []
    for variable in variables if isinstance(variables, list | tuple) else [variables]:
        if not isinstance(variable, Variable):
            raise TypeError(f"A step takes the model's variables, not {variable!r}.")
        rv = model.values_to_rvs.get(variable, variable)
        if rv in model.observed_RVs:
            raise ValueError(f"'{rv.name}' is observed, so there is nothing to sample.")
        if rv not in model.free_RVs:
            if model.named_vars.get(rv.name) is not rv:
                cause = "belongs to another model, or to none"
            elif f"{rv.name}_unobserved" in model.named_vars:
                cause = f"is partly observed; pass model['{rv.name}_unobserved']"
            else:
                cause = "is not a random variable"
            raise ValueError(f"'{rv.name or rv}' {cause}.")
        found.append(rv)
    return list(dict.fromkeys(found))


def require_discrete(rv: Variable) -> None:
    if rv.dtype not in discrete_types:
        raise ValueError(
            f"'{rv.name}' is continuous, and this step samples discrete variables. "
            "Leave it out, and pm.sample gives it to NUTS."
        )


def _non_finite_data(sites: Sites, origin: Variable) -> Iterator[str]:
    """Descriptions of the arrays behind a density that hold NaN or infinities."""
    observed = origin in sites.values and sites.facts.fixed(sites.values[origin])
    if observed and not np.isfinite(sites.facts.value(sites.values[origin])).all():
        yield f"The observed data of '{origin.name}'"
    for leaf in graph_inputs([sites.densities[origin]]):
        data = leaf.data if isinstance(leaf, Constant) else None
        if isinstance(data, np.ndarray) and data.size > 1 and not np.all(data < np.inf):
            yield f"The data {f'{leaf.name!r} ' if leaf.name else ''}that '{origin.name}' uses"


def is_finite(sites: Sites, origin: Variable, point: Point, labels: np.ndarray) -> bool:
    values = sites.graph.interpreter_inputs(point) | {sites.labels: labels}
    return bool(np.isfinite(sites.facts.evaluate(sites.densities[origin], values)).all())


def check_model(sites: Sites, point: Point) -> None:
    """Refuse densities that are random, that index out of range, or that bad data spoil."""
    facts, dependences = sites.facts, Dependences(sites)
    for origin, density in sites.densities.items():
        if not sites.touches(density):
            continue
        if any(isinstance(x.type, RandomType) for x in facts.inputs(density)):
            raise ValueError(
                f"The log density of '{origin.name}' is itself random (a Minibatch or a "
                f"Simulator), so {sites.names} has no exact conditional."
            )
        _check_indices(sites, dependences, origin)
        # A model may mask such entries itself, and then its density is finite.
        spoilt = next(_non_finite_data(sites, origin), None)
        if spoilt and not any(
            is_finite(sites, origin, point, np.full(sites.count, label))
            for label in {0, sites.label_count - 1}
        ):
            raise ValueError(f"{spoilt} hold NaN or infinite values. Drop or mask those rows.")


def _check_indices(sites: Sites, dependences: Dependences, origin: Variable) -> None:
    """Catch a label that can run past the end of an array that it indexes directly."""
    facts = sites.facts

    def check(variable: Variable) -> None:
        if not (isinstance(op_of(variable), INDEXING) and sites.touches(variable)):
            return
        if (indexing := read_indexing(variable.owner, facts)) is None:
            return
        for position, axis in indexing.axes.items():
            index, length = indexing.entries[position], indexing.shape[axis]
            if facts.inputs(index) == {sites.labels} and dependences(index).widest <= 1:
                for label in (0, sites.label_count - 1):
                    labels = {sites.labels: np.full(sites.count, label)}
                    reached = np.asarray(facts.evaluate(index, labels))
                    if np.any((reached >= length) | (reached < -length)):
                        raise ValueError(
                            f"In '{origin.name}', {sites.names} indexes an axis of length {length} "
                            f"and can reach {reached.flat[np.abs(reached).argmax()]}."
                        )

    fold(sites.densities[origin], {}, check)


def no_feasible_state(sites: Sites, point: Point, labels: np.ndarray) -> ValueError:
    culprits = [
        f"'{origin.name}'"
        for origin, density in sites.densities.items()
        if sites.touches(density) and not is_finite(sites, origin, point, labels)
    ]
    return ValueError(
        f"Found no feasible state of {sites.names}: the log density of "
        f"{' and '.join(culprits) or 'the model'} stays -inf or NaN. Check the data and the "
        "constraints, or give a feasible start through initvals."
    )

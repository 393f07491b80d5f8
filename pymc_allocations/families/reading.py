"""The tools with which a family recognises itself in a model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import ExponentialRV, GammaRV, InvGammaRV

from pymc_allocations.structure.monomial import (
    Factor,
    Monomial,
    MonomialReader,
    Unreadable,
    align,
    common_site,
)
from pymc_allocations.structure.ops import bare, op_of
from pymc_allocations.structure.sites import Sites

GAMMA_PRIORS = (GammaRV, ExponentialRV, InvGammaRV)
# The families draw in the space of each prior's default transform. Any other changes the prior.
_DEFAULT_TRANSFORMS = {
    "beta": "LogOddsTransform",
    "dirichlet": "SimplexTransform",
    "exponential": "LogTransform",
    "gamma": "LogTransform",
    "inverse_wishart": "LogCholeskyTransform",
    "invgamma": "LogTransform",
    "stick_breaking_weights": "SimplexTransform",
}


def require(condition: object) -> None:
    if not condition:
        raise Unreadable


def are_counts(values: np.ndarray) -> bool:
    return bool(np.all((values >= 0) & (values % 1 == 0)))


@dataclass(frozen=True, eq=False)
class Use:
    """How observations use conjugate parameters.

    Observation `e` belongs to site `site[e]`. Under label `k`, it is drawn with entry
    `cells[column[e], k]` of the first of the `parameters`. The `given` tensors hold the other
    parameters by column and label; columns with equal `keys` have equal ones.
    """

    parameters: tuple[Variable, ...]
    site: np.ndarray
    column: np.ndarray
    data: Sequence[np.ndarray]
    cells: np.ndarray
    given: Sequence[Variable] = ()
    keys: Sequence[object] = ()

    def is_table(self, site_count: int) -> bool:
        """Whether the observations are a full table of sites by columns, as they mostly are."""
        shape = site_count, len(self.cells)
        return bool(
            len(self.site) == shape[0] * shape[1]
            and (self.column.reshape(shape) == np.arange(shape[1])).all()
            and (self.site.reshape(shape) == np.arange(site_count)[:, None]).all()
        )

    def total(self, values: np.ndarray | float, site_count: int) -> np.ndarray:
        """Sum one number per observation into an array of columns by sites."""
        if self.is_table(site_count):
            values = np.broadcast_to(np.asarray(values, float), self.site.shape)
            return values.reshape(site_count, -1).T
        slots, shape = self.column * site_count + self.site, (len(self.cells), site_count)
        values = np.broadcast_to(values, slots.shape)
        return np.bincount(slots, values, shape[0] * shape[1]).reshape(shape)


class Reading(MonomialReader):
    """A model in which the variables in `available` may be integrated out."""

    def __init__(self, sites: Sites, available: Collection[Variable]) -> None:
        super().__init__(sites)
        self.available = set(available)

    def op(self, rv: Variable) -> object:
        return op_of(bare(self.sites.draws[rv]))

    def parameters(self, rv: Variable, kinds: type | tuple[type, ...]) -> Sequence[Variable]:
        """The parameters of `rv`, which must follow one of `kinds` of distribution."""
        require(isinstance(self.op(rv), kinds))
        node = bare(self.sites.draws[rv]).owner
        return node.op.dist_params(node)

    def shape(self, rv: Variable) -> tuple[int, ...]:
        return self._batch(self.sites.values[rv], 0)

    def observed(self, rv: Variable) -> np.ndarray:
        return self.constant(self.sites.values[rv])

    def constant(self, variable: Variable) -> np.ndarray:
        require(self._facts.fixed(variable))
        value = np.asarray(self._facts.value(variable), float)
        require(np.isfinite(value).all())
        return value

    def pick(
        self, monomial: Monomial, priors: type | tuple[type, ...]
    ) -> tuple[Variable, Factor, Monomial]:
        """Take out the one factor that is an available variable with one of `priors`."""

        def fits(factor: Factor) -> bool:
            rv = self.variables.get(factor.source)
            if rv not in self.available or not isinstance(op := self.op(rv), priors):
                return False
            # By class name, since `pymc.dims` has classes of its own for the same transforms.
            transform = type(self.sites.graph.model.rvs_to_transforms[rv])
            return transform.__name__ == _DEFAULT_TRANSFORMS.get(
                getattr(op, "name", ""), "NoneType"
            )

        picked, others = monomial.partition(fits)
        require(len(picked.factors) == 1)
        return self.variables[picked.factors[0].source], picked.factors[0], others

    def only(
        self, variable: Variable, priors: type | tuple[type, ...], core: int = 0
    ) -> tuple[Variable, Monomial]:
        """Read a parameter that is a lookup of one variable and nothing else."""
        monomial = self.read(variable, core)
        rv, factor, others = self.pick(monomial, priors)
        require(factor.power == 1 and not others.factors)
        return rv, monomial

    def split_known(self, monomial: Monomial) -> tuple[np.ndarray, Monomial]:
        """The product of the factors that are data, element by element, and the other factors."""
        known, others = monomial.partition(lambda x: self._facts.fixed(x.source) and not x.by_label)
        product = np.ones(())
        for factor in known.factors:
            values = self.constant(factor.source).ravel()[factor.table[factor.column, 0]]
            with np.errstate(all="ignore"):
                product = product * values**factor.power
        require(np.isfinite(product).all())
        return product, others

    def use(
        self,
        parameters: tuple[Variable, ...],
        shape: tuple[int, ...],
        lookup: Monomial,
        data: Sequence[np.ndarray],
        given: Sequence[Monomial] = (),
        core: int = 0,
    ) -> Use:
        """Describe observations of `shape` that look up the first of `parameters`.

        `data` broadcast against `shape`, after which they may have further axes.
        """
        site = common_site([lookup, *given])
        if site is None:
            raise Unreadable
        column, (lookup, *given) = align([lookup, *given])
        factors = [factor for monomial in given for factor in monomial.factors]
        cells = lookup.factors[0].table
        cells = np.broadcast_to(cells, (len(cells), self.sites.label_count))
        require(np.broadcast_shapes(site.shape, column.shape, shape) == shape)
        count = int(np.prod(shape))

        def flat(array: np.ndarray) -> np.ndarray:
            extra = array.shape[len(shape) :]
            return np.broadcast_to(array, shape + extra).reshape(count, *extra)

        def source_key(x: Factor) -> object:
            fixed = self._facts.fixed(x.source)
            return np.asarray(self._facts.value(x.source)).tobytes() if fixed else x.source

        sources = tuple((source_key(x), x.power) for x in factors)
        require(len(np.unique(cells)) == cells.size)
        keys = [(sources, *(x.table[c].tobytes() for x in factors)) for c in range(len(cells))]
        tables = [self.tabulate(monomial, core) for monomial in given]
        tables = [pt.broadcast_to(x, cells.shape + self._facts.dimensions(x)[2:]) for x in tables]
        return Use(parameters, flat(site), flat(column), list(map(flat, data)), cells, tables, keys)

    def at_cells(
        self, rv: Variable, parameter: Variable, cells: np.ndarray, core: int = 0
    ) -> Variable:
        """A parameter of the prior of `rv` by column and label. Each cell has `core` axes."""
        shape = self.shape(rv)
        inner = shape[len(shape) - core :]
        return pt.broadcast_to(parameter.astype("float64"), shape).reshape((-1, *inner))[cells]

    def gamma_prior(self, rv: Variable, cells: np.ndarray) -> list[Variable]:
        """The shape and rate of a Gamma prior on `rv`, or on its reciprocal."""
        *shape, scale = self.parameters(rv, GAMMA_PRIORS)
        rate = scale if isinstance(self.op(rv), InvGammaRV) else 1 / scale.astype("float64")
        return [self.at_cells(rv, x, cells) for x in (shape[0] if shape else pt.ones(()), rate)]

    def require_paired(
        self, in_prior: np.ndarray, count: int, means: Monomial, used: Factor
    ) -> None:
        """Check that each mean has a scale of its own, in its prior and in its data alike.

        `in_prior` is the entry, among `count` scales, in each mean's prior. The data look up
        `means`, and the scales through the factor `used`.
        """
        require(np.array_equal(np.sort(in_prior), np.arange(count)))
        _, (means, scales) = align([means, Monomial((used,))])
        require(np.all(in_prior[means.factors[0].table] == scales.factors[0].table))

    def monomial_at(
        self, monomial: Monomial, batch: tuple[int, ...], cells: np.ndarray, core: int = 0
    ) -> Variable:
        """A monomial over the entries of a variable, by column and label."""
        factors = (replace(x, table=x.entries(batch).ravel()[cells]) for x in monomial.factors)
        return self.tabulate(Monomial(tuple(factors)), core)

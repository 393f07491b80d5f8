"""The step that draws exact full conditionals."""

from pymc_allocations.moves.gibbs import Gibbs, sweep_cost
from pymc_allocations.moves.move import Point
from pymc_allocations.steps.base import LabelStep
from pymc_allocations.steps.chain import Plan
from pymc_allocations.steps.clusters import cluster_plan
from pymc_allocations.structure.sites import Sites
from pymc_allocations.targets.clusters import Clusters, is_open, read_clusters, read_label_prior
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.priors import LabelPrior

PATIENCE = 5e6  # The most nanoseconds that a draw should take for the sake of a run of sweeps.
_LONG_RUN = 8


class GibbsStep(LabelStep):
    """Draw bounded discrete variables from their exact full conditionals, on any model.

    Parameters
    ----------
    vars : variable or list of variables
        Free discrete variables of the model, of any shape.
    sweeps : int, optional
        Passes over all sites in each draw. By default it is chosen from the model.
    collapse : bool, default True
        Also take over the parameters that can be integrated out, and redraw them in every draw.
        If False, the step changes only `vars`.
    support : sequence of int, or dict, optional
        The values of variables whose distribution does not show them, such as a ``CustomDist``.
        A dict gives them by variable or by name.
    disperse : bool, default True
        Start from random labels, unless the variable has been given initial values.
    model, rng, initial_point, compile_kwargs
        As for PyMC's own steps.

    Examples
    --------
    >>> with pm.Model():
    ...     year = pm.DiscreteUniform("year", 0, len(counts) - 1)
    ...     rates = pm.Exponential("rates", 1.0, shape=2)
    ...     rate = pm.math.switch(np.arange(len(counts)) < year, rates[0], rates[1])
    ...     pm.Poisson("counts", rate, observed=counts)
    ...     idata = pm.sample(step=pa.GibbsStep(year))
    """

    name = "allocation_gibbs"

    def _condition(
        self, sites: Sites, point: Point, kind: type[Conditional] = Conditional
    ) -> Conditional:
        prior = read_label_prior(sites, self._available, self._collapse)
        if prior and self._opens_clusters(prior):
            options = (self._available, self._compile_kwargs, self._collapse)
            if clusters := read_clusters(prior, point, *options):
                return clusters
        return super()._condition(sites, point, kind)

    def _opens_clusters(self, prior: LabelPrior) -> bool:
        """Whether to sample partitions, as against labels."""
        return is_open(prior, self._default_point)

    def _plan(self, conditional: Conditional) -> Plan:
        sweeps = self._sweeps_of_gibbs(conditional)
        if isinstance(conditional, Clusters):
            return cluster_plan(conditional, [Gibbs()], sweeps)
        is_alone = conditional.is_coupled and not (self._sweeps or self._others(conditional))
        if is_alone and _LONG_RUN * sweep_cost(conditional) < PATIENCE:
            # Coupled labels mix slowly. With long draws, a short warm-up is still many sweeps.
            return Plan(conditional, [Gibbs()], max(sweeps, _LONG_RUN), settles_quickly=True)
        return Plan(conditional, [Gibbs()], sweeps)

    def _sweeps_of_gibbs(self, conditional: Conditional) -> int:
        if not (
            conditional.is_coupled or conditional.collapsed or isinstance(conditional, Clusters)
        ):
            return self._sweeps or 1  # One sweep is an independent draw.
        return self._sweep_count(conditional, sweep_cost(conditional))

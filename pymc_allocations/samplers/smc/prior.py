"""Draws from the prior, as entries of a point."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.distribution import PartialObservedRV
from pymc.pytensorf import compile as compile_random
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_allocations.distributions.partitions import PastTheCapError
from pymc_allocations.structure.graph import Point

# Each particle is drawn once, so compiling would cost more than it saves.
_INTERPRETED: Mapping[str, Any] = {"mode": Mode(linker="py", optimizer="fast_compile")}


class Prior:
    """Draws `rvs`, given the data of the observed variables that they depend on."""

    def __init__(self, model: pm.Model, rvs: Sequence[Variable]) -> None:
        for rv in (x for x in rvs if isinstance(x.owner.op, PartialObservedRV)):
            raise ValueError(
                f"sample_smc starts from the prior, and '{rv.name}' has none of its own: PyMC "
                "scores it together with the observed entries. Give the model only those, with "
                "their marginal distribution."
            )
        self._names = [model.rvs_to_values[rv].name for rv in rvs]
        data = {rv: model.rvs_to_values[rv].astype(rv.dtype) for rv in model.observed_RVs}

        def transformed(variables: Sequence[Variable]) -> list[Variable]:
            transforms = [(rv, model.rvs_to_transforms[rv]) for rv in variables]
            outputs = [x.forward(rv, *rv.owner.inputs) if x else rv for rv, x in transforms]
            return clone_replace(outputs, data, rebuild_strict=False)

        outputs = transformed(rvs)
        self._rngs, self._draw = (
            find_rng_nodes(outputs),
            compile_random([], outputs, **_INTERPRETED),
        )
        try:
            next(self.draws(np.random.default_rng(0)))
        except NotImplementedError:
            for rv in model.free_RVs:  # Parents come first, so the first that fails is the cause.
                try:
                    compile_random([], transformed([rv]), **_INTERPRETED)()
                except NotImplementedError:
                    raise ValueError(
                        f"sample_smc starts from the prior, and '{rv.name}' cannot be drawn from "
                        "its prior. Give it a proper one, or a `random` function."
                    ) from None
            raise

    def draws(self, rng: np.random.Generator) -> Iterator[Point | None]:
        """Without end. A value that its transform cannot reach, such as out of order, is NaN.

        A partition that needs more than its `max_components` gives None.
        """
        reseed_rngs(self._rngs, int(rng.integers(2**62)))
        while True:
            try:
                with np.errstate(all="ignore"):
                    values = self._draw()
            except PastTheCapError:
                # A call that fails does not advance its generators.
                reseed_rngs(self._rngs, int(rng.integers(2**62)))
                yield None
            else:
                yield dict(zip(self._names, map(np.asarray, values), strict=True))

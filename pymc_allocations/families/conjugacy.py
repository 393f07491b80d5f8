"""Decide which parameters can be integrated out together, and under which families."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_allocations.families import FAMILIES
from pymc_allocations.families.family import Family
from pymc_allocations.families.reading import Reading, Use, require
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites

Built = TypeVar("Built")
# Features are stored for every site in every column; past this, the data are too sparse for that.
_FEATURES_PER_DATUM, _SPARE_FEATURES = 32, 10**7


def collapse(
    sites: Sites, available: Collection[Variable], build: Callable[[Family, list[Variable]], Built]
) -> list[Built]:
    """Integrate out as many of the `available` variables as the graph allows.

    `build` gets each family with the variables that use it, and may refuse it as `Unreadable`.
    """
    reading = Reading(sites, available)
    while True:
        groups: dict[tuple[type[Family], tuple[Variable, ...]], dict[Variable, Use]]
        groups = defaultdict(dict)
        for rv in sites.draws:
            if sites.touches(sites.densities[rv]) and (found := _first_reading(reading, rv)):
                groups[found[0], found[1].parameters][rv] = found[1]
        built = []
        for (kind, parameters), uses in groups.items():
            shared = used_elsewhere(sites, parameters, uses)
            try:
                require(not shared)
                built.append(build(_family(reading, kind, list(uses.values())), list(uses)))
            except Unreadable:
                # Giving up the last parameter first leaves the means, given the scales.
                reading.available -= set(shared or parameters[-1:])
                break
        else:
            return built


def _first_reading(reading: Reading, rv: Variable) -> tuple[type[Family], Use] | None:
    for kind in FAMILIES:
        try:
            return kind, kind.read(reading, rv)
        except Unreadable:
            continue
    return None


def used_elsewhere(
    sites: Sites, parameters: Sequence[Variable], users: Collection[Variable]
) -> list[Variable]:
    """The parameters that enter a term other than their priors and the recognised likelihoods."""
    others = [x for rv, x in sites.densities.items() if rv not in users and rv not in parameters]
    used = frozenset().union(*map(sites.facts.inputs, others))
    return [rv for rv in parameters if sites.graph.inputs[rv] in used]


def _family(reading: Reading, kind: type[Family], uses: list[Use]) -> Family:
    use = _pooled(uses, kind.cell_count(reading, uses[0].parameters[0]))
    family, sites = kind(reading, use), reading.sites
    data_size = max(x.size for x in (use.site, *use.data))
    stored = family.work * sites.count
    require(len(use.cells) == 1 or stored <= _FEATURES_PER_DATUM * data_size + _SPARE_FEATURES)
    own = {sites.labels, *(sites.graph.inputs[rv] for rv in use.parameters)}
    require(not any(own & sites.facts.inputs(x) for x in family.hyperparameters()))
    return family


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Without a copy where there is one part, which may have many millions of entries."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _pooled(uses: list[Use], cell_count: int) -> Use:
    """All uses of some parameters as one, in which every cell belongs to exactly one column."""
    cells = np.concatenate([use.cells for use in uses])
    keys = [key for use in uses for key in use.keys]
    cells, kept, merged = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    merged = merged.ravel()
    require(len(np.unique(cells)) == cells.size)
    require(all(key == keys[kept[column]] for key, column in zip(keys, merged, strict=True)))
    starts = np.cumsum([0, *(len(use.cells) for use in uses)])
    column = _joined([merged[n:][use.column] for use, n in zip(uses, starts, strict=False)])

    # Cells that nothing uses follow their prior, in columns without data.
    unused, labels = np.setdiff1d(np.arange(cell_count), cells), cells.shape[1]
    spare = np.resize(unused, (-(-len(unused) // labels), labels))
    kept = np.append(kept, np.zeros(len(spare), int))
    return Use(
        uses[0].parameters,
        _joined([use.site for use in uses]),
        column,
        [_joined(parts) for parts in zip(*(use.data for use in uses), strict=True)],
        np.concatenate([cells, spare]),
        [pt.concatenate(parts)[kept] for parts in zip(*(use.given for use in uses), strict=True)],
    )

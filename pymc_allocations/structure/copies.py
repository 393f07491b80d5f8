"""Give each use of the labels in a tensor a copy of its own.

In `B[z[:, None], z[None, :]]` every site meets every other. With a copy for each index, sites
of the first meet only those of the second, and one label for each copy sets every pair at once.
"""

from copy import copy

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.traversal import fold, parents, substitute


def with_copies(sites: Sites, dependences: Dependences, tensor: Variable) -> tuple[Sites, Variable]:
    """New sites, of which site `i` stands for `i % sites.count`, and the tensor over them."""

    def is_use(variable: Variable) -> bool:
        return sites.touches(variable) and dependences(variable).widest <= 1

    found: dict[Variable, bool] = {}
    fold(tensor, found, is_use, lambda x: parents(x) if sites.touches(x) and not is_use(x) else ())
    uses = [variable for variable, is_one in found.items() if is_one]
    copies = copy(sites)
    copies.count = len(uses) * sites.count
    copies.labels = pt.tensor("copies", dtype="int64", shape=(copies.count,))
    sites.facts.declare(copies.labels, (copies.count,))
    parts = copies.labels.reshape((len(uses), sites.count))
    own = {use: substitute([use], {sites.labels: parts[j]})[0] for j, use in enumerate(uses)}
    # What is left of the labels is asked only for its shape.
    return copies, substitute([tensor], {sites.labels: parts[0]} | own)[0]

"""The moves, one to a file. Pass their names, or these objects, as ``moves=``."""

from pymc_allocations.moves.eject_absorb import EjectAbsorb
from pymc_allocations.moves.gibbs import Gibbs
from pymc_allocations.moves.labels import Labels
from pymc_allocations.moves.m1 import M1
from pymc_allocations.moves.m2 import M2
from pymc_allocations.moves.m3 import M3
from pymc_allocations.moves.merge_and_split import MergeAndSplit
from pymc_allocations.moves.move import Move
from pymc_allocations.moves.nonreversible import NonReversible
from pymc_allocations.moves.pruned import Pruned
from pymc_allocations.moves.split_merge import SequentialSplitMerge, SplitMerge
from pymc_allocations.moves.sticky import Sticky
from pymc_allocations.moves.telescoping import Telescoping

__all__ = [
    "M1",
    "M2",
    "M3",
    "EjectAbsorb",
    "Gibbs",
    "Labels",
    "MergeAndSplit",
    "Move",
    "NonReversible",
    "Pruned",
    "SequentialSplitMerge",
    "SplitMerge",
    "Sticky",
    "Telescoping",
]

MOVES: dict[str, type[Move]] = {
    move.name: move
    for move in (
        Gibbs,
        M1,
        M2,
        M3,
        MergeAndSplit,
        Labels,
        Sticky,
        NonReversible,
        EjectAbsorb,
        SplitMerge,
        SequentialSplitMerge,
        Pruned,
        Telescoping,
    )
}

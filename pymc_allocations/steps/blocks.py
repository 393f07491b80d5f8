"""Choose the blocks and the radius of a Hamming ball step, or check the user's."""

import numbers
from collections.abc import Sequence

import numpy as np

from pymc_allocations.moves.balls import ball_size
from pymc_allocations.moves.hamming_ball import HammingBall, Pools
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.layout import Rows, along, as_rows, cliques, find_rows, pair_term

Radius = int | tuple[int, int] | range
Blocks = int | str | Sequence[Sequence[int]]

MAX_BALL = 10**6
_MAX_CHAINED_BALL, _MAX_FORWARD_ENTRIES = 4096, 5 * 10**8
# The states that a default may enumerate: in a whole row, in part of a row, in a random block.
_WHOLE_ROW, _PART_OF_ROW, _RANDOM_BLOCK = 256, 64, 8
_AFFORDABLE_BALL = 1024
_PAPERS_BLOCK = 10  # For a radius that the user chose.


def as_radii(radius: Radius | None) -> range | None:
    if radius is None:
        return None
    ends: object = [radius] * 2 if isinstance(radius, numbers.Integral) else radius
    if isinstance(radius, range):
        ends = [radius.start, radius.stop - 1] if radius.step == 1 else []
    pair = list(ends) if isinstance(ends, Sequence) else []
    if (
        len(pair) != 2
        or not all(isinstance(x, numbers.Integral) for x in pair)
        or pair[0] > pair[1]
    ):
        raise ValueError(
            f"radius must be an integer, a range or a (least, most) pair, not {radius!r}."
        )
    if pair[0] < 1:
        raise ValueError(f"A radius of {pair[0]} could change nothing. Use a radius of at least 1.")
    return range(int(pair[0]), int(pair[1]) + 1)


def plan_balls(
    conditional: Conditional, radii: range | None, block_size: int | None, blocks: Blocks | None
) -> tuple[HammingBall, Rows | None]:
    """The move, and the arrangement of all sites in rows that it uses, if any."""
    sites, labels = conditional.sites, max(conditional.sites.label_count, 2)

    def sites_within(states: int) -> int:
        return max(1, int(np.log(states + 0.5) / np.log(labels)))

    groups: list[np.ndarray] | np.ndarray | None
    if blocks is None:
        rows = find_rows(conditional)
        needed = max(block_size or 1, radii[-1] if radii else 1)
        rows = rows if rows and rows.sites.shape[1] >= needed else None
        groups, origin = rows.sites if rows else None, "from the model" if rows else "drawn afresh"
    else:
        groups, origin = _users_blocks(conditional, blocks), "as given"
        is_partition = isinstance(groups, np.ndarray) and groups.size == sites.count
        rows = as_rows(conditional, np.asarray(groups)) if is_partition else None

    longest = sites.count if groups is None else max(map(len, groups))
    if block_size is None and groups is None:
        block_size = max(_PAPERS_BLOCK, radii[-1]) if radii else max(2, sites_within(_RANDOM_BLOCK))
        largest_clique = block_size if radii else max(block_size, sites_within(_PART_OF_ROW))
    else:
        if (
            block_size is None
            and not radii
            and blocks is None
            and longest > sites_within(_WHOLE_ROW)
        ):
            only_pairs = conditional.coupled == [pair_term(conditional)]
            block_size = 1 if only_pairs else sites_within(_PART_OF_ROW)
        largest_clique = block_size = block_size or longest
    block_size = min(block_size, longest)

    pools = _pools(conditional, groups, largest_clique)
    widest = max(block_size, int(np.diff(pools.first_site).max()))
    if radii is None:
        radius = 1
        while radius < widest and ball_size(widest, radius + 1, labels) <= _AFFORDABLE_BALL:
            radius += 1
        radii = range(radius, radius + 1)
    size = _checked_size(conditional, widest, radii[-1])
    if rows and (size > _MAX_CHAINED_BALL or size * len(rows.sites) > _MAX_FORWARD_ENTRIES):
        rows = None
    return HammingBall(rows if rows and rows.is_chain else pools, block_size, radii, origin), rows


def _checked_size(conditional: Conditional, block_size: int, radius: int) -> int:
    names, labels = conditional.sites.names, conditional.sites.label_count
    if radius > block_size:
        raise ValueError(
            f"A radius of {radius} is above the block size of {names}, which is {block_size}. "
            f"Use a radius of at most {block_size}, or larger blocks."
        )
    size = ball_size(block_size, radius, labels)
    if size > MAX_BALL or size * block_size**2 > 500 * MAX_BALL:
        count = f"{size:,}" if size < 10**15 else f"about 1e{len(str(size)) - 1}"
        raise ValueError(
            f"A ball of radius {radius} on {block_size} sites of {names}, with {labels} values "
            f"each, holds {count} states: too many to enumerate. Lower radius or block_size."
        )
    return size


def _pools(
    conditional: Conditional, groups: Sequence[np.ndarray] | np.ndarray | None, largest: int
) -> Pools:
    if groups is not None:
        sites = np.concatenate(groups)
        return Pools(sites, np.arange(len(sites) + 1), np.cumsum([0, *map(len, groups)]))
    units = cliques(conditional, largest)
    first_site = np.cumsum([0, *np.bincount(units)])
    return Pools(np.argsort(units, kind="stable"), first_site, np.array([0, len(first_site) - 1]))


def _users_blocks(conditional: Conditional, blocks: Blocks) -> list[np.ndarray] | np.ndarray:
    """The blocks' sites: a matrix if all blocks are of one size."""
    sites = conditional.sites
    if isinstance(blocks, str | numbers.Integral):
        dims = list(sites.graph.model.named_vars_to_dims.get(sites.codings[0].rv.name, ()))
        axis = dims.index(blocks) if blocks in dims else blocks
        matrix = None if isinstance(axis, str) else along(conditional, int(axis))
        if matrix is None:
            raise ValueError(
                f"blocks={blocks!r} is not an axis or a dim of the labels of {sites.names}."
            )
        return matrix
    assert not isinstance(blocks, int)
    groups = [np.ravel(block) for block in blocks]
    for number, group in enumerate(groups):
        valid = group.dtype.kind in "iu" and len(np.unique(group)) == len(group) > 0
        if not (valid and group.min() >= 0 and group.max() < sites.count):
            raise ValueError(
                f"Block {number} must name distinct sites of {sites.names}, as flat indices from 0 "
                f"to {sites.count - 1}, but it is {group}."
            )
    groups = [group.astype(np.int64) for group in groups]
    missed = np.setdiff1d(np.arange(sites.count), np.concatenate([[], *groups]))
    if missed.size:
        raise ValueError(
            f"The blocks miss {missed.size} of the {sites.count} sites, such as "
            f"{sites.describe(missed[0])}, which would never move. Add them to a block."
        )
    return np.array(groups) if len(set(map(len, groups))) == 1 else groups

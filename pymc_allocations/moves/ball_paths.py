"""Draw a whole chain of blocks, each within its ball, by forward filtering and backward sampling.

A pass takes some columns of `Rows`; the other sites stay as they are. It reads the pair factors
straight from their tables, scores the other coupled terms row by row, and takes the separable
ones given a draw of their parameters.
"""

import math

import numpy as np

from pymc_allocations.families.additive import dot
from pymc_allocations.kernels.compile import call, helper, inlined, kernel, run
from pymc_allocations.kernels.numerics import (
    IMPOSSIBLE,
    choose,
    copy_into,
    exp_below_one,
    exponentiate,
    fill,
    largest,
    shuffle_front,
)
from pymc_allocations.kernels.state import Floats, Floats2, Floats3, Ints, Ints2, State
from pymc_allocations.moves.balls import Balls, ball_size, draw_ball, label_in
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.changes import recount, relabel
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.factors import Factors
from pymc_allocations.targets.interface import (
    CANDIDATES,
    COUPLING,
    DRAW,
    RELABEL,
    TILE,
    Target,
    each,
    is_coupled,
    total,
)
from pymc_allocations.targets.layout import Rows, pair_term
from pymc_allocations.targets.tiles import score_run

# A link's entry is table[START + own label * STRIDE + other label * OTHER_STRIDE].
START, STRIDE, OTHER_STRIDE, PLACE, OTHER_PLACE = range(5)
_UNDERFLOW = 1e-200
_NEGLIGIBLE = 45.0  # A share of exp(-45) is lost in rounding the total, and is never drawn.


class Paths(State):
    balls: Balls
    pairs: Factors
    others: Target  # only for its calls: the coupled terms to score one candidate at a time
    rows: Ints2
    columns: Ints  # in the order of this sweep
    block_size: int
    width: int  # of this pass
    blocks: Ints2  # by step, the sites of this pass
    centres: Ints2
    tables: Ints2  # by step, the first row and the size of its ball's table, and how many are kept
    where: Ints2  # by site, its step (-1 if not in this pass) and its place in the block
    scores: Floats2  # by site and label, of the separable terms
    kept: Ints2  # by step, the rows of the balls' table that are not negligible
    forward: Floats2  # by step, the log weight of each of those candidates
    candidates: Ints2  # by place, the labels of all of one block's candidates, then its own
    own: Floats2  # by place and label, all that involves no other site of the pass
    links: Ints2  # to the previous block; from the end backwards, within this block
    previous: Ints2  # by place, the labels of the previous block's candidates
    reach: Floats3  # by place, label and previous candidate, the weight of the links
    products: Floats2  # by place, the forward weights times `reach` of all earlier places
    weights: Floats

    @classmethod
    def of(cls, conditional: Conditional, rows: Rows, block_size: int, radii: range) -> "Paths":
        sites, (steps, columns) = conditional.sites, rows.sites.shape
        labels, term = sites.label_count, pair_term(conditional)
        pairs = term.state if term else Factors.none(sites.count)
        balls = Balls.of({block_size, columns % block_size or block_size}, radii, labels)
        most, degree = int(balls.sizes.max()), int(np.diff(pairs.first_factor).max())
        slow = [x for x in conditional.coupled if x is not term and CANDIDATES not in x.kernels]
        left_out = [x for x in conditional.terms if x not in slow]

        def integers(*shape: int) -> np.ndarray:
            return np.zeros(shape, np.int64)

        return cls(
            balls=balls,
            pairs=pairs,
            others=conditional.target(np.random.default_rng(0), without=left_out),
            rows=np.ascontiguousarray(rows.sites),
            columns=np.arange(columns),
            block_size=block_size,
            width=0,
            blocks=integers(steps, block_size),
            centres=integers(steps, block_size),
            tables=integers(steps, 3),
            where=integers(sites.count, 2) - 1,
            scores=np.zeros((sites.count, labels)),
            kept=integers(steps, most),
            candidates=integers(block_size, most + 1),
            forward=np.zeros((steps, most)),
            own=np.zeros((block_size, labels)),
            links=integers(block_size * degree, 5),
            previous=integers(block_size, most),
            reach=np.zeros((block_size, labels, most if rows.is_chain else 0)),
            products=np.zeros((block_size, most)),
            weights=np.zeros(max(most, labels)),
        )


@helper
def _score_sites(paths: Paths, target: Target) -> None:
    scores, tile = paths.scores, target.tile
    for start in range(0, len(scores), TILE):
        count = min(TILE, len(scores) - start)
        score_run(target, start, count)
        for i in range(count):
            for label in range(target.label_count):
                scores[start + i, label] = tile[label, i]


@helper
def _draw_balls(paths: Paths, target: Target, columns: Ints) -> None:
    where = paths.where
    for step in range(len(paths.rows)):
        for site in paths.blocks[step, : paths.width]:
            where[site, 0] = -1
    paths.width = len(columns)
    for step in range(len(paths.rows)):
        block = paths.blocks[step, : len(columns)]
        for place in range(len(columns)):
            block[place] = paths.rows[step, columns[place]]
            where[block[place], 0], where[block[place], 1] = step, place
        first, size = draw_ball(paths.balls, target.rng, target.z, block, paths.centres[step])
        paths.tables[step, 0], paths.tables[step, 1] = first, size


@inlined
def _smallest(values: Floats) -> float:
    least = values[0]
    for value in values:
        least = min(least, value)
    return least


@helper
def _sort_factors(paths: Paths, z: Ints, step: int) -> tuple[int, int, float]:
    """Fill `own`, `links` and `previous`.

    Returns the numbers of links back and within, and the most that the links to both neighbouring
    blocks can favour one candidate over another.
    """
    pairs, links, own, back, within = paths.pairs, paths.links, paths.own, 0, 0
    leeway = 0.0
    for place in range(paths.width):
        site = paths.blocks[step, place]
        copy_into(own[place], paths.scores[site])
        for j in range(pairs.first_factor[site], pairs.first_factor[site + 1]):
            factor, stride = pairs.factors[j], pairs.strides[j]
            other = pairs.scopes[factor, 0] + pairs.scopes[factor, 1] - site
            start, other_stride = factor * pairs.size, pairs.label_count + 1 - stride
            if other < 0 or paths.where[other, 0] < 0:
                start += other_stride * z[other] if other >= 0 else 0
                for label in range(own.shape[1]):
                    own[place, label] += pairs.table[start + label * stride]
                continue
            if paths.where[other, 0] != step:
                entries = pairs.table[start : start + pairs.size]
                leeway += largest(entries) - _smallest(entries)
            if paths.where[other, 0] == step - 1:
                row, back = back, back + 1
            elif paths.where[other, 0] == step and paths.where[other, 1] < place:
                row, within = len(links) - 1 - within, within + 1
            else:
                continue
            links[row, START], links[row, STRIDE], links[row, OTHER_STRIDE] = (
                start,
                stride,
                other_stride,
            )
            links[row, PLACE], links[row, OTHER_PLACE] = place, paths.where[other, 1]
    for place in range(paths.width if back else 0):
        for origin in range(paths.tables[step - 1, 2]):
            paths.previous[place, origin] = _label(paths, step - 1, origin, place)
    return back, within, leeway


@inlined
def _label(paths: Paths, step: int, candidate: int, place: int) -> int:
    return label_in(paths.balls, paths.kept[step, candidate], place, paths.centres[step, place])


@helper
def _score_candidates(paths: Paths, target: Target, step: int, within: int) -> None:
    """Put in `weights` all that does not involve another block."""
    z, block, labels = target.z, paths.blocks[step, : paths.width], paths.candidates
    first, weights = paths.tables[step, 0], paths.weights[: paths.tables[step, 1]]
    balls, table = paths.balls, paths.pairs.table
    fill(weights, 0.0)
    for place in range(len(block)):
        row, own, centre = labels[place], paths.own[place], paths.centres[step, place]
        for candidate in range(len(weights)):
            label = label_in(balls, first + candidate, place, centre)
            row[candidate] = label
            weights[candidate] += own[np.uint64(label)]
        row[len(weights)] = z[block[place]]
    for link in paths.links[len(paths.links) - within :]:
        these, those = labels[link[PLACE]], labels[link[OTHER_PLACE]]
        for j in range(len(weights)):
            weights[j] += table[
                link[START] + these[j] * link[STRIDE] + those[j] * link[OTHER_STRIDE]
            ]
    each(target, CANDIDATES, (z, block, labels, weights))
    for candidate in range(len(weights) + 1 if is_coupled(paths.others) else 0):
        for place in range(len(block)):
            site, label = block[place], labels[place, candidate]
            if z[site] != label:
                each(paths.others, RELABEL, (z, site, label))
                z[site] = label
        if candidate < len(weights):
            weights[candidate] += total(paths.others, COUPLING, (z, block))


@helper
def _keep_candidates(paths: Paths, step: int, leeway: float) -> None:
    """Start `forward[step]`, without the candidates that no neighbours could make probable."""
    first, weights, count = paths.tables[step, 0], paths.weights[: paths.tables[step, 1]], 0
    least = max(largest(weights) - leeway - _NEGLIGIBLE, 0.5 * IMPOSSIBLE)
    kept, forward = paths.kept[step], paths.forward[step]
    for candidate in range(len(weights)):
        kept[count], forward[count] = first + candidate, weights[candidate]
        count += weights[candidate] >= least
    paths.tables[step, 2] = max(count, 1)


@helper
def _weigh_origins(paths: Paths, step: int, candidate: int, back: int) -> None:
    """Put in `weights` the log weight of reaching a candidate from each previous one."""
    weights, table = paths.weights[: paths.tables[step - 1, 2]], paths.pairs.table
    copy_into(weights, paths.forward[step - 1, : len(weights)])
    for link in paths.links[:back]:
        start = link[START] + _label(paths, step, candidate, link[PLACE]) * link[STRIDE]
        origins, stride = paths.previous[link[OTHER_PLACE]], link[OTHER_STRIDE]
        for origin in range(len(weights)):
            weights[origin] += table[start + origins[origin] * stride]


@helper
def _tabulate_reach(paths: Paths, count: int, back: int) -> float:
    """Fill `reach`, scaled so that no entry exceeds 1. Returns the log of the scale."""
    pairs, reach, entries, log_scale = paths.pairs, paths.reach, paths.weights, 0.0
    for place in range(paths.width):
        for label in range(pairs.label_count):
            fill(reach[place, label, :count], 1.0)
    for link in paths.links[:back]:
        top = largest(pairs.table[link[START] : link[START] + pairs.size])
        log_scale += top
        origins = paths.previous[link[OTHER_PLACE]]
        for label in range(pairs.label_count):
            start, row = link[START] + label * link[STRIDE], reach[link[PLACE], label]
            for other in range(pairs.label_count):
                entries[other] = exp_below_one(
                    pairs.table[start + other * link[OTHER_STRIDE]] - top
                )
            for origin in range(count):
                row[origin] *= entries[np.uint64(origins[origin])]
    return log_scale


@inlined
def _multiply(result: Floats, a: Floats, b: Floats) -> None:
    for i in range(len(result)):
        result[i] = a[i] * b[i]


@helper
def _advance(paths: Paths, step: int, back: int) -> None:
    """Add to `forward[step]` the log weight of all paths that lead to each candidate."""
    count, last, offsets = paths.tables[step - 1, 2], paths.width - 1, paths.balls.offsets
    kept, forward, before = paths.kept[step], paths.forward[step], paths.forward[step - 1]
    log_scale, products, reach = _tabulate_reach(paths, count, back), paths.products, paths.reach
    start = products[0]
    for origin in range(count):
        start[origin] = exp_below_one(before[origin])
    for candidate in range(paths.tables[step, 2]):
        place = 0
        while candidate and offsets[kept[candidate], place] == offsets[kept[candidate - 1], place]:
            place += 1
        for later in range(place, last):
            factor = reach[later, _label(paths, step, candidate, later)]
            _multiply(products[later + 1, :count], products[later], factor)
        weight = dot(products[last, :count], reach[last, _label(paths, step, candidate, last)])
        if weight > _UNDERFLOW:
            forward[candidate] += math.log(weight) + log_scale
        else:
            _weigh_origins(paths, step, candidate, back)
            top = largest(paths.weights[:count])
            forward[candidate] += top + math.log(exponentiate(paths.weights[:count]))


@helper
def _draw_path(paths: Paths, target: Target) -> float:
    """Draw all blocks within their balls, and return the log probability of what was drawn."""
    z, steps = target.z, len(paths.rows)
    for step in range(steps):
        back, within, leeway = _sort_factors(paths, z, step)
        _score_candidates(paths, target, step, within)
        _keep_candidates(paths, step, leeway)
        if back:
            _advance(paths, step, back)
        forward = paths.forward[step, : paths.tables[step, 2]]
        top = largest(forward)
        for candidate in range(len(forward)):
            forward[candidate] = max(forward[candidate] - top, IMPOSSIBLE)
    log_probability, chosen = 0.0, 0
    for step in range(steps - 1, -1, -1):
        weights = paths.weights[: paths.tables[step, 2]]
        if step + 1 < steps:
            _weigh_origins(paths, step + 1, chosen, _sort_factors(paths, z, step + 1)[0])
        else:
            copy_into(weights, paths.forward[step, : len(weights)])
        weight = exponentiate(weights)
        chosen = choose(target.rng, weights, weight)
        log_probability += math.log(weights[chosen] / weight)
        for place in range(paths.width):
            relabel(target, paths.blocks[step, place], _label(paths, step, chosen, place))
    return log_probability


@kernel
def draw_balls(paths: Paths, target: Target, start: int) -> None:
    """Begin a pass over the next columns; at the first of a sweep, shuffle them."""
    if start == 0:
        shuffle_front(target.rng, paths.columns, len(paths.columns))
    _draw_balls(paths, target, paths.columns[start : start + paths.block_size])


@kernel
def draw_path(paths: Paths, target: Target, rescore: int) -> float:
    if rescore:
        _score_sites(paths, target)
    return _draw_path(paths, target)


class _Sweep(State):
    paths: Paths
    draw_balls: int
    draw_path: int


@kernel
def _sweep(sweep: _Sweep, target: Target, phase: int) -> float:
    each(target, DRAW, (target.rng, 0, target.labels))
    for start in range(0, len(sweep.paths.columns), sweep.paths.block_size):
        run(sweep.draw_balls, (sweep.paths, target, start))
        call(sweep.draw_path, (sweep.paths, target, int(start == 0)))
    recount(target)
    return 1.0


def path_runner(paths: Paths) -> Runner:
    """A move that passes over all columns."""
    return Runner(_sweep, _Sweep(paths, draw_balls.address, draw_path.address))


def path_cost(conditional: Conditional, rows: Rows, block_size: int, radius: int) -> float:
    """Rough nanoseconds for that move."""
    size = ball_size(block_size, radius, conditional.sites.label_count)
    return rows.sites.size / block_size * (150 + size * (20 + conditional.cost + size / 3))

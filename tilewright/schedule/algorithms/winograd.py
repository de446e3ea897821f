"""This module derives the matrices of Winograd's minimal filtering, and rewrites convolutions.

F(m, r) gives m outputs of an r-tap filter in m + r - 1 multiplications, by evaluating both
polynomials at that many points (the last at infinity) and interpolating. With a stride, the
taps fall into that many interleaved filters of stride 1, each with points of its own. A filter with
too many taps for the points is cut into pieces, whose products are summed before they are decoded.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm
from numpy.polynomial import polynomial

from tilewright.base.target import Target
from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, Load, Table, unwidened
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.slides import Slide, slides_of
from tilewright.ir.structure import Contraction
from tilewright.schedule.algorithms import magnitudes
from tilewright.schedule.algorithms.bilinear import Algorithm, Bilinear, Pass, relative_cost
from tilewright.schedule.algorithms.tiling import Grid, Tiling
from tilewright.schedule.builder import define, inlined

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5, 1.25, -1.25)
# The dimensions' errors multiply, so with more points than these they would strain the budget.
_MOST_POINTS = {1: 10, 2: 8}
_NARROW_TILES, _WIDE_TILES = (2, 4, 6), (2, 3, 4, 5, 6)
_IMAGE_TILES = (2, 2), (2, 4), (3, 3), (4, 4), (5, 5), (6, 6)
_CHEAP_INPUT = 6  # an input of more instructions is computed once, not by each tile that reads it
_MOST_SPARE_TILES = 1.05  # a chain is faster if it takes at most so many times the tiles
_FEWEST_CHANNELS = 8  # with fewer, the transforms outweigh the multiplications that they save
_ADDITIONS = 2.5  # the measured cost of a transform per point of each side, in multiply-adds
_MOST_COST = 1.2  # the search is offered a size of tile only below this relative cost
# A tile's largest value may be 512 / `growth` times that of any of its windows, or 16 at least.
_RATIO_TIMES_GROWTH, _LEAST_RATIO = 512, 16
_LIMIT = magnitudes.magnitude_of(2.0**96)  # transforms of larger values might overflow


def matrices(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (A, G, B) such that the correlation of `d` with `g` is `A @ ((G @ g) * (B @ d))`."""
    count = outputs + taps - 1
    points = np.array(_POINTS[: count - 1], float)

    def powers(n: int) -> np.ndarray:
        return np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]])

    others = [np.delete(points, i) for i in range(count - 1)]
    basis = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    scale = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    encode = np.array([*basis, polynomial.polyfromroots(points)])
    return powers(outputs).T, powers(taps) / np.array([*scale, 1])[:, None], encode


class Transforms(NamedTuple):
    """The correlation of `d` with `g` is `decode @ ((weigh @ g) * (encode @ d))`."""

    decode: np.ndarray
    weigh: np.ndarray
    encode: np.ndarray
    recover: np.ndarray  # a left inverse of `weigh`

    @property
    def growth(self) -> float:
        """Return how many times the direct method's rounding error the worst output has."""
        terms = self.decode * norm(self.weigh, axis=1) * norm(self.encode, axis=1)
        return float(norm(terms, axis=1).max()) / math.sqrt(self.weigh.shape[1])


@cache
def strided_matrices(outputs: int, taps: int, stride: int) -> Transforms:
    """Return the matrices for every `stride`-th output of the correlation."""
    a, g, b, r = [], [], [], []
    pick_taps, pick_inputs = np.eye(taps), np.eye((outputs - 1) * stride + taps)
    for phase in range(min(stride, taps)):
        own = pick_taps[phase::stride]
        plain = np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
        decode, weigh, encode = matrices(outputs, len(own)) if len(own) > 1 else plain
        a.append(decode)
        g.append(weigh @ own)
        b.append(encode @ pick_inputs[phase::stride][: len(encode)])
        # One point for each tap gives the filter back. The first points and infinity round least.
        enough = np.eye(len(weigh))[[*range(len(own) - 1), -1]]
        r.append(own.T @ np.linalg.solve(enough @ weigh, enough).round(12))
    return Transforms(np.hstack(a), np.vstack(g), np.vstack(b), np.hstack(r))


def offers(
    stage: Stage, form: Contraction, producers: Sequence[Stage], target: Target
) -> Iterator[Algorithm]:
    if not (found := _filter(stage, form)):
        return
    slides, depth = found
    sizes = typical(depth.extent), typical(form.column.extent)
    if has_costly_image(stage, form, producers):
        producers = []
    for tilings in _tilings(slides):
        grid, points = _grid(form, producers, tilings), [each.points for each in tilings]
        count, additions = math.prod(map(sum, points)), _ADDITIONS * sum(map(max, points))
        # On a small image, larger weights can take as long to fetch as the transform saves.
        cost = relative_cost(target, stage, grid.tiles, count, *sizes, additions, tilings[0].pieces)
        if cost < _MOST_COST:
            name = "winograd" + "x".join(str(each.outputs) for each in tilings)
            yield Algorithm(name, cost, partial(_rewrite, stage, form, producers, grid, depth))


def has_phases_or_chains(stage: Stage, form: Contraction, producers: Sequence[Stage]) -> bool:
    """Return whether a contraction is a filter whose tiles take phases, or may form a chain."""
    slides = found[0] if (found := _filter(stage, form)) else []
    may_chain = len(slides) == 1 and (slides[0].is_long or _has_costly_input(form, producers))
    return may_chain or any(slide.dilation > 1 for slide in slides)


def has_costly_image(stage: Stage, form: Contraction, producers: Sequence[Stage]) -> bool:
    """Return whether a 2-D filter's input is better stored than computed by each tile."""
    slides = found[0] if (found := _filter(stage, form)) else []
    return len(slides) > 1 and _has_costly_input(form, producers)


def _filter(stage: Stage, form: Contraction) -> tuple[list[Slide], Axis] | None:
    """Return the slides and the axis of the channels, if a contraction is a suitable filter."""
    slides = slides_of(stage, form)
    depth = [a for a in stage.reduce_axes if all(a is not slide.tap for slide in slides)]
    if len(slides) not in _MOST_POINTS or len(depth) != 1:
        return None
    is_deep = min(typical(depth[0].extent), typical(form.column.extent)) >= _FEWEST_CHANNELS
    return (slides, depth[0]) if is_deep else None


def _has_costly_input(form: Contraction, producers: Sequence[Stage]) -> bool:
    return expr.cost(inlined(form.left, producers)) > _CHEAP_INPUT


def _tilings(slides: Sequence[Slide]) -> Iterator[list[Tiling]]:
    """Yield the slides' tilings for each size of tile, in as few pieces as the points allow."""

    def fits(tilings: Sequence[Tiling]) -> bool:
        return max(max(each.points) for each in tilings) <= _MOST_POINTS[len(slides)]

    if len(slides) > 1:
        yield from filter(fits, (list(map(Tiling, slides, sizes)) for sizes in _IMAGE_TILES))
        return
    for m in _WIDE_TILES if (slide := slides[0]).is_wide else _NARROW_TILES:
        most = max(slide.taps // (m * slide.stride), 1)
        yield from islice(filter(fits, ([Tiling(slide, m, n + 1)] for n in range(most))), 1)


def _grid(form: Contraction, producers: Sequence[Stage], tilings: Sequence[Tiling]) -> Grid:
    """Return a chain if tiles have work to share, and else tiles that each read their own input."""
    apart, (first, *others) = Grid(form.rows, tilings), tilings
    if others:
        return apart
    chain = replace(apart, is_chain=True)
    is_tight = typical(chain.tiles) <= _MOST_SPARE_TILES * typical(apart.tiles)
    gains = is_tight and first.slide.is_long
    return chain if gains or first.pieces > 1 or _has_costly_input(form, producers) else apart


def _passes(
    name: str,
    value: Expr,
    tables: Sequence[Table],
    old: Sequence[Axis],
    new: Sequence[Axis],
    *ends: Axis,
) -> list[Pass]:
    """Apply one table along each dimension in turn. The last of `ends` follows the small axes."""
    found, (first, *rolled, last) = [], ends
    for d, table in enumerate(tables):
        value = te.reduce("add", [old[d]], table[new[d], old[d]] * value)
        each = define(name, [first, *rolled, *new[: d + 1], *old[d + 1 :], last], value, True)
        found.append(Pass(each, (*rolled, *new[:d], *old[d + 1 :])))
        value = each.read
    return found


class _Pieces(NamedTuple):
    """A filter in pieces. Each multiplies the encoded input of one further tile."""

    axes: list[Axis]  # one that counts the pieces, or none if the filter is whole
    taps: list[Axis]  # of one piece
    weight: Expr
    holders: Sequence[Dim]  # where each of the filter's own taps is, along `axes` and `taps`
    lead: Dim = 0  # how many tiles further on a piece's input is


def _pieces(weight: Expr, tilings: Sequence[Tiling]) -> _Pieces:
    taps, first = [each.slide.tap for each in tilings], tilings[0]
    if first.pieces == 1:
        return _Pieces([], taps, weight, taps)
    piece, own = Axis("piece", first.pieces), Axis("tap", first.taps)
    is_own = expr.apply("or", expr.guard(first.step - 1 - own), expr.guard(piece - piece.high))
    weight = expr.select(is_own, expr.rewrite(weight, {taps[0]: piece * first.step + own}), 0)
    holder = ix.minimum(taps[0] // first.step, piece.high)
    holders = holder, taps[0] - holder * first.step
    return _Pieces([piece], [own], weight, holders, piece * first.slide.dilation)


def _rewrite(
    stage: Stage, form: Contraction, producers: Sequence[Stage], grid: Grid, depth: Axis
) -> Bilinear:
    tilings, slides = grid.tilings, [each.slide for each in grid.tilings]
    tile, column, pieces = Axis("tile", grid.tiles), form.column, _pieces(form.right, tilings)
    transforms = [strided_matrices(t.outputs, t.taps, t.slide.stride) for t in tilings]
    decoders, filters, encoders, recoveries = (
        [Table(n, each[i]) for each in transforms] for i, n in enumerate("AGBR")
    )
    points, inputs = ([Axis("point", b.shape[d]) for b in encoders] for d in (0, 1))
    outputs, taps = [Axis("output", each.outputs) for each in tilings], [s.tap for s in slides]
    window = [s.stride * output + s.tap for s, output in zip(slides, outputs, strict=True)]

    def source(tile: Axis, *places: Dim) -> Expr:
        at = grid.corner(tile) | dict(zip(taps, places, strict=True))
        load = expr.rewrite(unwidened(form.left), at)
        assert isinstance(load, Load)
        # The last tiles overhang the image. What they read there reaches no output that is kept.
        value = expr.select(expr.inside(load.indices, load.buffer.shape), load, 0)
        return inlined(expr.cast(value, form.left.dtype), producers)

    def pixel(tile: Axis, *places: Dim) -> Expr:
        held = grid.holder(tile, places)
        return gather[0].buffer[(*held, depth)] if gather else source(tile, *places)

    gather, held, encoded = list[Stage](), [tile, *inputs], tile
    if grid.is_chain:
        held = [Axis("tile", tile.extent + grid.halo), Axis("pixel", tilings[0].step)]
        gather = [define("steps", [*held, depth], source(*held))]
        encoded = Axis("tile", tile.extent + ix.upper(pieces.lead))
    encode = _passes("encoded", pixel(encoded, *inputs), encoders, inputs, points, encoded, depth)

    weight, summed = pieces.weight, [*pieces.axes, depth]
    for table, point, tap in zip(filters, points, pieces.taps, strict=True):
        weight = table[point, tap] * weight
    weights = define("weights", [*points, *summed, column], te.reduce("add", pieces.taps, weight))
    term = encode[-1].stage.buffer[(tile + pieces.lead, *points, depth)] * weights.read
    product = define("product", [tile, *points, column], te.reduce("add", summed, term))

    pixels = define("pixels", held, magnitudes.largest([depth], pixel(*held)))
    size = te.reduce("max", taps, pixels.buffer[grid.holder(tile, window)])
    windows = define("windows", [tile, *outputs], expr.bitcast(size, "float32"))
    # A window of zeros would otherwise get the rounding errors of the rest of its tile.
    kept = define(
        "kept", windows.axes, expr.cast(magnitudes.magnitude(windows.read) > 0, "float32")
    )
    ratio = max(_RATIO_TIMES_GROWTH / math.prod(each.growth for each in transforms), _LEAST_RATIO)

    *decode, last = _passes("decoded", product.read, decoders, points, outputs, tile, column)
    decoded = replace(last.stage, value=last.stage.value * kept.read)
    ends = depth, *pieces.axes, column
    recover = _passes("plain", weights.read, recoveries, points, pieces.taps, *ends)
    term = pixel(tile, *window) * recover[-1].stage.buffer[(depth, *pieces.holders, column)]
    direct = define("direct", decoded.axes, te.reduce("add", [*taps, depth], term))
    position = grid.corner(tile)
    for slide, output in zip(slides, outputs, strict=True):
        position[slide.position] += output * slide.dilation
    return Bilinear(
        prepare=[weights],
        gather=gather,
        measure=[pixels],
        encode=encode,
        product=product,
        judge=[windows, kept, *magnitudes.hazards(windows, _LIMIT, ratio)],
        decode=[*decode, Pass(decoded, last.rolled)],
        recover=recover,
        direct=direct,
    ).with_epilogue(stage, position, producers)

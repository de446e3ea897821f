"""This module derives the matrices of Winograd's minimal filtering, and rewrites convolutions.

F(m, r) gives m outputs of an r-tap filter in m + r - 1 multiplications, by evaluating both
polynomials at that many points (the last at infinity) and interpolating. With a stride, the
taps fall into that many interleaved filters of stride 1, each with points of its own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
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
from tilewright.ir.structure import Contraction
from tilewright.schedule.algorithms import magnitudes
from tilewright.schedule.algorithms.bilinear import Algorithm, Bilinear, Pass, relative_cost
from tilewright.schedule.builder import define, inlined

# More points than these would break the error budget.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_TILES: dict[int, list[tuple[int, ...]]] = {
    1: [(2,), (4,), (6,)],
    2: [(2, 2), (2, 4), (3, 3), (4, 4), (5, 5), (6, 6)],
}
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


@dataclass(frozen=True)
class _Slide:
    """A slide is a dimension that a window reads at `stride * position + tap`."""

    position: Axis
    tap: Axis
    stride: int

    def points(self, outputs: int) -> list[int]:
        """Return the number of interpolation points for each phase of the stride."""
        taps = range(self.tap.high + 1)
        return [outputs + len(taps[p :: self.stride]) - 1 for p in taps[: self.stride]]


def offers(stage: Stage, form: Contraction, target: Target) -> Iterator[Algorithm]:
    slides = _slides(stage, form)
    depth = [a for a in stage.reduce_axes if all(a is not slide.tap for slide in slides)]
    if len(slides) not in _TILES or len(depth) != 1:
        return
    channels, columns = typical(depth[0].extent), typical(form.column.extent)
    if min(channels, columns) < _FEWEST_CHANNELS:
        return
    for sizes in _TILES[len(slides)]:
        points = [slide.points(m) for m, slide in zip(sizes, slides, strict=True)]
        if max(map(max, points)) <= len(_POINTS) + 1:
            tiles = ix.product(_tile_counts(form, slides, sizes))
            count, additions = math.prod(map(sum, points)), _ADDITIONS * sum(map(max, points))
            # On a small image, larger weights can take as long to fetch as the transform saves.
            cost = relative_cost(target, stage, tiles, count, channels, columns, additions)
            if cost < _MOST_COST:
                rewrite = partial(_rewrite, stage, form, slides, depth[0], sizes)
                yield Algorithm("winograd" + "x".join(map(str, sizes)), cost, rewrite)


def _slides(stage: Stage, form: Contraction) -> list[_Slide]:
    if not isinstance(left := unwidened(form.left), Load):
        return []
    found = []
    for index in left.indices:
        terms = ix.linear(index)[0]
        positions = [a for a in form.rows if terms.get(a, 0) > 0]
        taps = [a for a in stage.reduce_axes if terms.get(a) == 1 and isinstance(a.extent, int)]
        elsewhere = ix.leaves(*(other for other in left.indices if other is not index))
        if len(terms) == 2 and positions and taps and not set(terms) & set(elsewhere):
            found.append(_Slide(positions[0], taps[0], terms[positions[0]]))
    return found


def _tile_counts(form: Contraction, slides: Sequence[_Slide], sizes: Sequence[int]) -> list[Dim]:
    size = {slide.position: m for slide, m in zip(slides, sizes, strict=True)}
    return [ix.ceil_div(axis.extent, size.get(axis, 1)) for axis in form.rows]


def _rewrite(
    stage: Stage,
    form: Contraction,
    slides: Sequence[_Slide],
    depth: Axis,
    sizes: Sequence[int],
    producers: Sequence[Stage],
) -> Bilinear:
    counts = _tile_counts(form, slides, sizes)
    tile, column = Axis("tile", ix.product(counts)), form.column
    corner: dict[Axis, Dim] = dict(zip(form.rows, ix.unflatten(tile, counts), strict=True))
    for slide, m in zip(slides, sizes, strict=True):
        corner[slide.position] *= m
    sized = zip(slides, sizes, strict=True)
    transforms = [strided_matrices(m, slide.tap.high + 1, slide.stride) for slide, m in sized]
    decoders, filters, encoders, recoveries = (
        [Table(n, each[i]) for each in transforms] for i, n in enumerate("AGBR")
    )
    points, inputs = ([Axis("point", b.shape[d]) for b in encoders] for d in (0, 1))
    outputs = [Axis("output", m) for m in sizes]

    def passes(
        name: str, value: Expr, tables: list[Table], old: list[Axis], new: list[Axis], *ends: Axis
    ) -> list[Pass]:
        """Apply one table along each dimension in turn. `ends` are the first and the last axis."""
        found = []
        for d, table in enumerate(tables):
            value = te.reduce("add", [old[d]], table[new[d], old[d]] * value)
            each = define(name, [ends[0], *new[: d + 1], *old[d + 1 :], ends[1]], value, True)
            found.append(Pass(each, (*new[:d], *old[d + 1 :])))
            value = each.read
        return found

    at = corner | {s.tap: i for s, i in zip(slides, inputs, strict=True)}
    load = expr.rewrite(unwidened(form.left), at)
    assert isinstance(load, Load)
    # The last tiles overhang the image. What they read there reaches no output that is kept.
    patch = expr.select(expr.inside(load.indices, load.buffer.shape), load, 0)
    patch = inlined(expr.cast(patch, form.left.dtype), producers)
    encode = passes("encoded", patch, encoders, inputs, points, tile, depth)

    weight, taps = form.right, [slide.tap for slide in slides]
    for table, point, tap in zip(filters, points, taps, strict=True):
        weight = table[point, tap] * weight
    weights = define("weights", [*points, depth, column], te.reduce("add", taps, weight))
    term = encode[-1].stage.read * weights.read
    product = define("product", [tile, *points, column], te.reduce("add", [depth], term))

    window: dict[Axis, Dim] = {}
    for slide, output, place in zip(slides, outputs, inputs, strict=True):
        corner[slide.position] += output
        window[place] = slide.stride * output + slide.tap
    pixels = define("pixels", [tile, *inputs], magnitudes.largest([depth], patch))
    size = te.reduce("max", taps, expr.rewrite(pixels.read, window))
    windows = define("windows", [tile, *outputs], expr.bitcast(size, "float32"))
    # A window of zeros would otherwise get the rounding errors of the rest of its tile.
    kept = define(
        "kept", windows.axes, expr.cast(magnitudes.magnitude(windows.read) > 0, "float32")
    )
    ratio = max(_RATIO_TIMES_GROWTH / math.prod(each.growth for each in transforms), _LEAST_RATIO)

    *decode, last = passes("decoded", product.read, decoders, points, outputs, tile, column)
    decoded = replace(last.stage, value=last.stage.value * kept.read)
    recover = passes("plain", weights.read, recoveries, points, taps, depth, column)
    term = expr.rewrite(patch, window) * recover[-1].stage.read
    direct = define("direct", decoded.axes, te.reduce("add", [*taps, depth], term))
    return Bilinear(
        prepare=[weights],
        measure=[pixels],
        encode=encode,
        product=product,
        judge=[windows, kept, *magnitudes.hazards(windows, _LIMIT, ratio)],
        decode=[*decode, Pass(decoded, last.rolled)],
        recover=recover,
        direct=direct,
    ).with_epilogue(stage, corner, producers)

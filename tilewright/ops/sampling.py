"""These operators interpolate an image at coordinates that are given as data."""

import math
from collections.abc import Sequence

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.index import Dim
from tilewright.ir.script import Script
from tilewright.ir.te import Tensor
from tilewright.ops.elementwise import floor_mod
from tilewright.ops.shapes import operator, replaced, require

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_MOST_SAMPLES = 1 << 12  # along one side of a bin, so that a huge region takes bounded time


def clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return apply("min", apply("max", x, low), high)


def tap_weight(mode: str, distance: Expr, a: float = -0.75) -> Expr:
    """Return the weight of a pixel at some distance. `a` is the parameter of the cubic kernel."""
    d = abs(distance)
    if mode == "linear":
        return apply("max", 1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return select(d <= 1, near, select(d >= 2, 0, far))


def _weighted(weight: Expr, value: Expr) -> Expr:
    """Multiply, but give 0 for a weight of 0, so that no NaN or infinity leaks in from that tap."""
    return select(apply("eq", weight, 0), 0, weight * value)


@operator
def resample(
    x: Tensor, indices: Tensor, weights: Tensor, *, axis: int, is_padded: bool = False
) -> Tensor:
    """Make element i of an axis the sum of the elements `indices[i]`, weighted by `weights[i]`.

    `is_padded` says that rows are padded with weights of 0, whose taps are then ignored.
    """

    def element(*i: Dim) -> Expr:
        def tap(n: int) -> Expr:
            source = te.checked(indices[i[axis], n], x.shape[axis])
            weight, value = weights[i[axis], n], x[replaced(i, axis, source)]
            return _weighted(weight, value) if is_padded else weight * value

        return sum(map(tap, range(1, ix.upper(indices.shape[1]))), tap(0))

    return te.compute(replaced(x.shape, axis, indices.shape[0]), element, "resample")


@operator
def resample_widely(x: Tensor, firsts: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    """Resample in a loop over any number of taps, which start at `firsts[i]` and are clamped."""
    tap, n = te.axis(weights.shape[1], "w"), x.shape[axis]

    def element(*i: Dim) -> Expr:
        place = clamp(firsts[i[axis]] + te.index(tap), 0, te.index(n - 1))
        weight, value = weights[i[axis], tap], x[replaced(i, axis, te.checked(place, n))]
        return te.reduce("add", [tap], _weighted(weight, value))

    return te.compute(replaced(x.shape, axis, firsts.shape[0]), element, "resample")


@operator
def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding: str, corners: bool) -> Tensor:
    """Sample `x` at the coordinates in `grid`, which run from -1 to 1, last dimension first."""
    rank = x.rank - 2
    fits = grid.rank == x.rank and grid.shape[-1] == rank and grid.shape[0] == x.shape[0]
    require(fits, f"A grid of {list(grid.shape)} does not fit {list(x.shape)}.")
    require(padding in ("zeros", "border", "reflection"), f"There is no padding {padding!r}.")

    def tap(at: Sequence[Dim], d: int, number: Dim) -> tuple[Dim, Expr]:
        """Return the pixel that a tap reads along one dimension, and its weight."""
        size = x.shape[2 + d]
        n, last = te.index(size, x.dtype), te.index(size - 1)
        unit = te.cast(grid[(*at, rank - 1 - d)], x.dtype) + 1
        place = unit / 2 * (n - 1) if corners else (unit * n - 1) / 2
        nearest = apply("round" if mode == "nearest" else "floor", place)
        pixel = nearest + te.index(number - (mode == "cubic"), x.dtype)
        weight = te.const(1, x.dtype) if mode == "nearest" else tap_weight(mode, place - pixel)
        i = te.cast(pixel, "int64")
        if padding == "zeros":
            weight = select(apply("and", i >= 0, i <= last), weight, 0)
        elif padding == "reflection":
            period = 2 * last + (0 if corners else 2)
            i = floor_mod(i, period)
            i = apply("min", i, period - i - (0 if corners else 1))
        return te.checked(clamp(i, 0, last), size), weight

    def element(n: Dim, c: Dim, *at: Dim) -> Expr:
        axes = [te.axis(TAPS[mode], "w") for _ in range(rank)]
        pixels, weights = zip(*(tap((n, *at), d, a) for d, a in enumerate(axes)), strict=True)
        weight = math.prod(weights[1:], start=weights[0])
        return te.reduce("add", axes, _weighted(weight, x[(n, c, *pixels)]))

    return te.compute((*x.shape[:2], *grid.shape[1:-1]), element, "grid_sample")


@operator
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    size: tuple[int, int],
    samples: int,
    scale: float,
    half_pixel: bool,
    combine: str,
) -> Tensor:
    """Pool each region's bins from `samples`² bilinear samples, or one per pixel if that is 0."""
    require(x.rank == 4 and rois.shape == (*images.shape, 4), "The regions do not fit the images.")
    result, script = te.placeholder((rois.shape[0], x.shape[1], *size), x.dtype, "roi"), Script()
    axes, (r, c) = te.grid(result.shape[:2])
    starts, bins, counts = [], [], []
    for d, n in enumerate(size):
        low, high = (rois[r, at - d] * scale - 0.5 * half_pixel for at in (1, 3))
        starts.append(script.variable(low))
        length = high - low if half_pixel else apply("max", high - low, 1)
        bins.append(script.variable(length / n))
        fitting = clamp(apply("ceil", bins[d]), 0, _MOST_SAMPLES)
        counts.append(script.variable(te.const(samples, x.dtype) if samples > 0 else fitting))

    def taps(d: int, at: Dim, sample: Expr) -> list[tuple[Dim, Expr]]:
        n = te.index(x.shape[2 + d], x.dtype)
        place = starts[d] + (te.index(at, x.dtype) + (sample + 0.5) / counts[d]) * bins[d]
        seen, place = apply("and", place >= -1, place <= n), clamp(place, 0, n - 1)
        low = apply("floor", place)
        pairs = (low, 1 - (place - low)), (apply("min", low + 1, n - 1), place - low)
        return [(te.checked(i, x.shape[2 + d]), select(seen, w, 0)) for i, w in pairs]

    image = te.checked(images[r], x.shape[0])
    with script.each(*size) as (i, j):
        total = script.variable(te.const(0 if combine == "add" else -math.inf, x.dtype))
        row = script.variable(te.const(0, x.dtype))
        with script.as_long_as(row < counts[0]):
            column = script.variable(te.const(0, x.dtype))
            with script.as_long_as(column < counts[1]):
                for p, u in taps(0, i, row):
                    for q, v in taps(1, j, column):
                        script.set(total, _weighted(u * v, x[image, c, p, q]), combine)
                script.set(column, 1, "add")
            script.set(row, 1, "add")
        count = counts[0] * counts[1]
        pooled = total / count if combine == "add" else total
        script.set(result[r, c, i, j], select(count > 0, pooled, 0))
    return script.define([result], axes)

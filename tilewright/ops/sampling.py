"""These operators interpolate an image at coordinates that are given as data."""

import math
from collections.abc import Sequence

from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, guard, select
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import operator, replaced, require

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return apply("min", apply("max", x, low), high)


def tap_weight(mode: str, distance: Expr, a: float = -0.75) -> Expr:
    """Return the weight of a pixel at some distance. `a` is the parameter of the cubic kernel."""
    d = abs(distance)
    if mode == "linear":
        return apply("max", 1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return select(d <= 1, near, select(d >= 2, 0, far))


def linear_weight(part: Expr, upper: Dim) -> Expr:
    """Return the weight of pixel 0 or of pixel 1, for a place between the two."""
    return select(guard(upper - 1), part, 1 - part)


def weighted(weight: Expr, value: Expr) -> Expr:
    """Multiply, but read nothing for a weight of 0, so that no NaN leaks in from that tap."""
    return weight * te.cast(select(abs(weight) > 0, value, 0), weight.dtype)


@operator
def pick(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """Make element i of an axis the element `indices[i]`, or the nearest one that exists."""

    def element(*i: Dim) -> Expr:
        return x[replaced(i, axis, te.clamped(indices[i[axis]], x.shape[axis]))]

    return te.compute(replaced(x.shape, axis, indices.shape[0]), element, "resample")


@operator
def repeat(x: Tensor, *, axis: int, times: int) -> Tensor:
    """Take each element of an axis several times. Unlike `pick`, this reads no table."""
    shape = replaced(x.shape, axis, x.shape[axis] * times)
    return te.compute(shape, lambda *i: x[replaced(i, axis, i[axis] // times)], "resample")


@operator
def resample(
    x: Tensor, firsts: Tensor, weights: Tensor, *, axis: int, is_padded: bool = False
) -> Tensor:
    """Make element i of an axis the sum of the elements from `firsts[i]` on, by `weights[:, i]`.

    Elements beyond the axis repeat its edge. With `is_padded`, taps of weight 0 are ignored.
    """
    taps = weights.shape[0]

    def element(*i: Dim) -> Expr:
        def term(tap: Dim) -> Expr:
            place = te.clamped(firsts[i[axis]] + te.index(tap, firsts.dtype), x.shape[axis])
            weight, value = weights[tap, i[axis]], x[replaced(i, axis, place)]
            return weighted(weight, value) if is_padded else weight * te.cast(value, weight.dtype)

        if isinstance(taps, int) and taps <= TAPS["cubic"]:  # a map can join more kernels
            return sum(map(term, range(1, taps)), term(0))
        return te.reduce("add", [tap := te.axis(taps, "w")], term(tap))

    return te.compute(replaced(x.shape, axis, firsts.shape[0]), element, "resample")


@operator
def affine_grid(theta: Tensor, *, image: Sequence[Dim], corners: bool) -> Tensor:
    """Return each pixel's coordinates for `grid_sample`, transformed by a matrix of its image."""
    rank = len(image)
    fits = theta.shape[1:] == (rank, rank + 1)
    require(fits, f"Matrices of {list(theta.shape)} do not fit an image of {list(image)}.")

    def element(n: Dim, *rest: Dim) -> Expr:
        *at, row = rest
        value: Expr = theta[n, row, rank]
        for d, size in enumerate(image):
            step = 2 / apply("max", te.index(size - corners, theta.dtype), 1)
            place = (te.cast(te.index(at[d], "int32"), theta.dtype) + 0.5 * (not corners)) * step
            value += theta[n, row, rank - 1 - d] * (place - 1)
        return value

    return te.compute((theta.shape[0], *image, rank), element, "affine_grid")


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
        n, last = te.index(size, x.dtype), te.index(size - 1, x.dtype)
        unit = te.cast(grid[(*at, rank - 1 - d)], x.dtype) + 1
        place = unit / 2 * last if corners else (unit * n - 1) / 2
        nearest = apply("round" if mode == "nearest" else "floor", place)
        pixel = nearest + te.index(number - (mode == "cubic"), x.dtype)
        if mode == "linear":
            weight = linear_weight(place - nearest, number)
        else:
            weight = tap_weight(mode, place - pixel) if mode == "cubic" else te.const(1, x.dtype)
        if padding == "zeros":
            weight = select(apply("or", pixel < 0, pixel > last), 0, weight)
        elif padding == "reflection":  # in floats, since vectors of integers have no division
            period = apply("max", 2 * (last if corners else n), 1)
            pixel -= apply("floor", pixel / period) * period
            pixel = apply("min", pixel, period - pixel - (0 if corners else 1))
        return te.clamped(pixel, size), weight

    def element(n: Dim, c: Dim, *at: Dim) -> Expr:
        axes = [te.axis(TAPS[mode], "w") for _ in range(rank)]
        pixels, weights = zip(*(tap((n, *at), d, a) for d, a in enumerate(axes)), strict=True)
        weight = math.prod(weights[1:], start=weights[0])
        return te.reduce("add", axes, weighted(weight, x[(n, c, *pixels)]))

    return te.compute((*x.shape[:2], *grid.shape[1:-1]), element, "grid_sample")

"""These operators are matrix products, convolutions and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, IndexValue, apply, guard, identity
from tilewright.ir.index import Axis, Dim
from tilewright.ir.te import Tensor
from tilewright.ops.movement import padded, transposed
from tilewright.ops.reductions import matches
from tilewright.ops.shapes import broadcast_load, broadcast_shapes, operator, replaced, require


def _term(a: Expr, b: Expr, dtype: str | None) -> Expr:
    """Return a product of two elements, which are first widened to `dtype` if that is given."""
    return te.cast(a, dtype) * te.cast(b, dtype) if dtype else a * b


@operator
def matmul(a: Tensor, b: Tensor, *, dtype: str | None = None) -> Tensor:
    """Multiply as NumPy does: leading dimensions broadcast, and a vector is a row or a column."""
    fits = a.rank and b.rank and a.shape[-1] == b.shape[max(b.rank - 2, 0)]
    require(fits, f"The shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied.")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] * (b.rank > 1)
    k = te.axis(a.shape[-1])

    def element(*i: Dim) -> Expr:
        split = len(batch) + len(rows)
        left = broadcast_load(a, (*i[:split], k))
        right = broadcast_load(b, (*i[: len(batch)], k, *i[split:]))
        return te.reduce("add", [k], _term(left, right, dtype))

    return te.compute((*batch, *rows, *columns), element, "matmul")


@operator
def rotate_blocks(x: Tensor, matrix: Tensor) -> Tensor:
    """Cut the last axis into [blocks, size], and multiply each block by a square matrix."""
    k = te.axis(size := matrix.shape[0])

    def element(*at: Dim) -> Expr:
        return te.reduce("add", [k], x[(*at[:-2], at[-2] * size + k)] * matrix[k, at[-1]])

    return te.compute((*x.shape[:-1], x.shape[-1] // size, size), element, "rotation")


@dataclass(frozen=True)
class Window:
    """A window slides over the spatial dimensions, which follow the batch and the channel."""

    size: tuple[Dim, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    # Further padding, which lets the last window overhang and is never counted.
    overhang: tuple[Dim, ...]

    def pad(self, x: Tensor, fill: float) -> Tensor:
        after = [a + o for a, o in zip(self.after, self.overhang, strict=True)]
        return padded(x, (0, 0, *self.before), (0, 0, *after), fill)

    def extents(self, padded: Sequence[Dim]) -> list[Dim]:
        """Return the number of window positions along each padded axis, or less than 1 if none."""
        each = zip(padded, self.size, self.strides, self.dilations, strict=True)
        return [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in each]

    def positions(self, x: Tensor) -> list[Dim]:
        """Return the spatial extents of the result, given a padded input."""
        extents = self.extents(x.shape[2:])
        # The window must fit at every size, unless its own size is free (the run checks that)
        # or the input may be empty (the result is then empty).
        fits = all(
            ix.lower(n) > 0 or ix.leaves(k) or any(not s.low for s in ix.leaves(n))
            for n, k in zip(extents, self.size, strict=True)
        )
        remedy = "Raise its least size with --dim" if ix.leaves(*extents) else "Use a larger input"
        require(
            fits, f"A window of {list(self.size)} does not fit in {list(x.shape[2:])}. {remedy}."
        )
        return [ix.maximum(n, 0) for n in extents]

    def axes(self) -> list[Axis]:
        return [te.axis(k, "w") for k in self.size]

    def source(self, at: Sequence[Dim], taps: Sequence[Dim]) -> list[Dim]:
        each = zip(at, taps, self.strides, self.dilations, strict=True)
        return [i * s + k * d for i, k, s, d in each]


@operator
def conv(
    x: Tensor, weight: Tensor, *, window: Window, groups: Dim, dtype: str | None = None
) -> Tensor:
    """Convolve, with the result stored channels-last. The layout pass spreads that order on."""
    filters, depth = weight.shape[:2]
    fits = ix.upper(groups) > 0 and x.rank == weight.rank and x.shape[1] == depth * groups
    require(
        fits and filters % groups == 0 and weight.shape[2:] == window.size,
        f"Weights of {list(weight.shape)} in {groups} groups do not fit {list(x.shape)}.",
    )
    source, taps, c = window.pad(x, 0), window.axes(), te.axis(depth, "c")

    def element(n: Dim, *rest: Dim) -> Expr:
        *at, f = rest
        pixel = source[(n, f // (filters // groups) * depth + c, *window.source(at, taps))]
        return te.reduce("add", [*taps, c], _term(pixel, weight[(f, c, *taps)], dtype))

    result = te.compute((x.shape[0], *window.positions(source), filters), element, "conv")
    return transposed(result, (0, x.rank - 1, *range(1, x.rank - 1)))


def _pooled(source: Tensor, window: Window, combine: str, at: Sequence[Dim]) -> Expr:
    taps = window.axes()
    return te.reduce(combine, taps, source[(*at[:2], *window.source(at[2:], taps))])


@operator
def max_pool(x: Tensor, *, window: Window) -> Tensor:
    source = window.pad(x, identity("max", x.dtype).value)
    shape = (*x.shape[:2], *window.positions(source))
    return te.compute(shape, lambda *i: _pooled(source, window, "max", i), "max_pool")


@operator
def sum_pool(x: Tensor, *, window: Window) -> Tensor:
    source = window.pad(x, 0)
    shape = (*x.shape[:2], *window.positions(source))
    return te.compute(shape, lambda *i: _pooled(source, window, "add", i), "sum_pool")


@operator
def neighbouring_squares(x: Tensor, *, size: int) -> Tensor:
    """Sum the squares in a window of channels."""
    before, after = (replaced([0] * x.rank, 1, n) for n in ((size - 1) // 2, size // 2))
    source, tap = padded(x, before, after), te.axis(size, "w")

    def element(*at: Dim) -> Expr:
        value = source[replaced(at, 1, at[1] + tap)]
        return te.reduce("add", [tap], value * value)

    return te.compute(x.shape, element, "neighbouring_squares")


@operator
def max_pool_positions(x: Tensor, peaks: Tensor, *, window: Window) -> Tensor:
    """Return where each maximum first occurs, as a row-major position in its own channel."""

    def element(*at: Dim) -> Expr:
        taps = window.axes()
        place = [i - b for i, b in zip(window.source(at[2:], taps), window.before, strict=True)]
        here, absent = te.index(ix.flatten(place, x.shape[2:])), identity("min", "int64")
        found = te.select(matches(x[(*at[:2], *place)], peaks[at]), here, absent)
        return te.reduce("min", taps, te.select(te.inside(place, x.shape[2:]), found, absent))

    return te.compute(peaks.shape, element, "max_pool_positions")


def _adaptive_tap(i: Dim, tap: Dim, n: Dim, size: Dim) -> tuple[Dim, Dim, Dim]:
    """Return the place of a tap in window `i` of `size`, and where that window starts and ends."""
    start = i * n // size
    return start + tap, start, ((i + 1) * n + (size - 1)) // size


def _adaptive_axis(n: Dim, size: Dim) -> Axis:
    """Return an axis as long as the longest of `size` windows that cover `n` elements."""
    return te.axis((n + (size - 1)) // size + (n % size != 0), "w")


@operator
def adaptive_pool(x: Tensor, *, axis: int, size: Dim, combine: str) -> Tensor:
    """Take the mean or the max along one axis, in `size` windows that are as even as can be."""
    tap, how = _adaptive_axis(x.shape[axis], size), "add" if combine == "mean" else combine
    nothing = identity(how, x.dtype).value

    def element(*at: Dim) -> Expr:
        place, start, end = _adaptive_tap(at[axis], tap, x.shape[axis], size)
        value = te.read(x, replaced(at, axis, place), nothing)
        total = te.reduce(how, [tap], te.select(guard(end - 1 - place), value, nothing))
        return total / te.index(end - start, x.dtype) if combine == "mean" else total

    name = "average_pool" if combine == "mean" else "max_pool"
    return te.compute(replaced(x.shape, axis, size), element, name)


@operator
def adaptive_max_positions(x: Tensor, peaks: Tensor, *, rank: int) -> Tensor:
    """Return each maximum's first position in the last `rank` axes, or that of the last NaN."""
    image, sizes, absent = x.shape[-rank:], peaks.shape[-rank:], identity("min", "int64")

    def element(*at: Dim) -> Expr:
        taps = list(map(_adaptive_axis, image, sizes))
        place, _, ends = zip(*map(_adaptive_tap, at[-rank:], taps, image, sizes), strict=True)
        value, here = x[(*at[:-rank], *place)], te.index(ix.flatten(place, image))
        # The position of a NaN is negated, so that the last one is the least.
        key = te.select(apply("isnan", value), -1 - here, here)
        found = te.select(matches(value, peaks[at]), key, absent)
        within = guard(*(end - 1 - i for i, end in zip(place, ends, strict=True)))
        found = te.select(te.inside(place, image), te.select(within, found, absent), absent)
        return te.reduce("min", taps, found)

    keys = te.compute(peaks.shape, element, "max_pool_keys")
    return te.compute(
        peaks.shape, lambda *i: apply("max", keys[i], -1 - keys[i]), "max_pool_positions"
    )


@operator
def average_pool(x: Tensor, *, window: Window, count_padding: bool) -> Tensor:
    source = window.pad(x, 0)

    def counted(d: int, i: Dim) -> Dim:
        """Return how many taps of the window at `i` count, along one dimension."""
        if window.overhang[d] == 0 and (count_padding or window.before[d] == window.after[d] == 0):
            return window.size[d]
        start, end = window.before[d], window.before[d] + x.shape[2 + d]
        if count_padding:
            start, end = 0, end + window.after[d]
        origin, gap = i * window.strides[d], window.dilations[d]
        last = ix.minimum(ix.ceil_div(end - origin, gap), window.size[d])
        return last - ix.maximum(ix.ceil_div(start - origin, gap), 0)

    def element(*at: Dim) -> Expr:
        count = ix.product(counted(d, i) for d, i in enumerate(at[2:]))
        return _pooled(source, window, "add", at) / te.cast(IndexValue(count), x.dtype)

    return te.compute((*x.shape[:2], *window.positions(source)), element, "average_pool")

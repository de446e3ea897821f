"""These operators move elements without changing them. Fusion folds most into other indexing."""

from collections.abc import Sequence

from tilewright.base.dtypes import INTEGERS
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, IndexValue, guard, select
from tilewright.ir.graph import Operator
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import (
    axis_number,
    broadcast_load,
    broadcast_shapes,
    operator,
    replaced,
    require,
)

_MOST_TESTED_AXES = 3  # each such axis of a padding doubles its loads


@operator
def reshape(x: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    fits = ix.product(shape) == ix.product(x.shape) and min(map(ix.upper, shape), default=0) >= 0
    require(fits, f"A tensor of shape {list(x.shape)} cannot be reshaped to {list(shape)}.")
    return te.compute(shape, lambda *i: x[ix.unflatten(ix.flatten(i, shape), x.shape)], "reshape")


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    require(sorted(order) == [*range(x.rank)], f"{list(order)} is no order of {x.rank} axes.")
    shape = [x.shape[d] for d in order]
    return te.compute(shape, lambda *i: x[[i[order.index(d)] for d in range(x.rank)]], "transpose")


transpose = Operator("transpose", transposed)


@operator
def expand(x: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    return te.compute(broadcast_shapes(x.shape, shape), lambda *i: broadcast_load(x, i), "expand")


@operator
def tile(x: Tensor, *, repeats: Sequence[Dim]) -> Tensor:
    require(len(repeats) == x.rank, f"Repeats must cover all {x.rank} axes.")
    shape = [n * r for n, r in zip(x.shape, repeats, strict=True)]
    return te.compute(
        shape, lambda *at: x[[i % n if n else 0 for i, n in zip(at, x.shape, strict=True)]], "tile"
    )


@operator
def slice_(x: Tensor, *, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
    shape = replaced(x.shape, axis, size)
    return te.compute(shape, lambda *i: x[replaced(i, axis, start + i[axis] * step)], "slice")


@operator
def window(
    x: Tensor, *, starts: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[Dim]
) -> Tensor:
    """Take a slice whose bounds may be found at run time. Elements outside `x` are zero."""

    def element(*at: Dim) -> Expr:
        return te.read(x, [a + i * k for a, i, k in zip(starts, at, steps, strict=True)])

    return te.compute(shape, element, "slice")


@operator
def refill(flat: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    """Reshape a flat tensor to a shape whose size is known to match only at run time."""
    return te.compute(shape, lambda *i: te.read(flat, [ix.flatten(i, shape)]), "reshape")


@operator
def concat(*parts: Tensor, axis: int) -> Tensor:
    d = axis_number(axis, parts[0].rank)
    others = {(replaced(x.shape, d), x.rank) for x in parts}
    require(len(others) == 1, f"The shapes {[list(x.shape) for x in parts]} cannot be joined.")
    require(len({x.dtype for x in parts}) == 1, "Only tensors of one type can be joined.")

    def element(among: Sequence[Tensor], at: Sequence[Dim]) -> Expr:
        if len(among) == 1:
            return among[0][at]
        first, second = among[: len(among) // 2], among[len(among) // 2 :]
        beyond = at[d] - ix.total(x.shape[d] for x in first)
        return select(guard(beyond), element(second, replaced(at, d, beyond)), element(first, at))

    shape = replaced(parts[0].shape, d, ix.total(x.shape[d] for x in parts))
    filled = [x for x in parts if x.shape[d] != 0] or parts
    return te.compute(shape, lambda *i: element(filled, i), "concat")


@operator
def gather_columns(x: Tensor, indices: Tensor) -> Tensor:
    """Gather columns of a matrix, and return each as a row."""

    def element(*i: Dim) -> Expr:
        return x[i[-1], position(indices[i[:-1]], x.shape[1])]

    return te.compute((*indices.shape, x.shape[0]), element, "gather")


def padded(
    x: Tensor,
    before: Sequence[Dim],
    after: Sequence[Dim],
    fill: Expr | float = 0,
    mode: str = "constant",
) -> Tensor:
    require(len(before) == len(after) == x.rank, f"Padding must cover all {x.rank} axes.")
    if not any((*before, *after)):
        return x
    require(mode == "constant" or 0 not in x.shape, "An empty tensor has nothing to pad with.")

    def source(i: Dim, n: Dim) -> Dim:
        if mode == "edge" or n == 1:
            return ix.minimum(ix.maximum(i, 0), n - 1)
        if mode == "wrap":
            return i % n
        folded = i % (2 * n - 2)
        return ix.maximum(ix.minimum(ix.minimum(folded, 2 * n - 2 - folded), n - 1), 0)

    def within(at: list[Dim], tested: Sequence[int]) -> Expr:
        """Read at a place. Loops are cut at these tests, so the inside computes no source."""
        if not tested:
            return x[at]
        d, *rest = tested
        beyond = within([*replaced(at, d, source(at[d], x.shape[d]))], rest)
        return select(te.inside([at[d]], [x.shape[d]]), within(at, rest), beyond)

    def element(*at: Dim) -> Expr:
        moved = [i - b for i, b in zip(at, before, strict=True)]
        if mode == "constant":
            return te.read(x, moved, fill)
        tested = [d for d in range(x.rank) if before[d] or after[d]][-_MOST_TESTED_AXES:]
        each = enumerate(zip(moved, x.shape, strict=True))
        return within([i if d in tested else source(i, n) for d, (i, n) in each], tested)

    shape = [b + n + a for b, n, a in zip(before, x.shape, after, strict=True)]
    return te.compute(shape, element, "pad")


pad = Operator("pad", padded)


def position(index: Expr, extent: Dim) -> Dim:
    """Return a checked index from data. A negative one counts from the end."""
    require(index.dtype in INTEGERS, f"Indices must be integers, not {index.dtype}. Cast them.")
    wide = te.cast(index, "int64")
    return te.checked(select(wide < 0, wide + IndexValue(extent), wide), extent)


@operator
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    d = axis_number(axis, x.rank)
    end = d + indices.rank

    def element(*i: Dim) -> Expr:
        return x[(*i[:d], position(indices[i[d:end]], x.shape[d]), *i[end:])]

    return te.compute(replaced(x.shape, d, *indices.shape), element, "gather")


def element_place(x: Tensor, indices: Tensor, axis: int, at: Sequence[Dim]) -> list[Dim]:
    """Return the coordinates `at`, with the one along `axis` replaced by `indices[at]`."""
    d = axis_number(axis, x.rank)
    gaps = [n - m for n, m in zip(x.shape, indices.shape, strict=False)]
    fits = indices.rank == x.rank and all(ix.upper(gap) >= 0 for gap in replaced(gaps, d))
    require(fits, f"Indices of {list(indices.shape)} do not fit {list(x.shape)}.")
    each = zip(at, x.shape, gaps, strict=True)
    own = [i if ix.non_negative(gap) else te.checked(te.index(i), n) for i, n, gap in each]
    return [*replaced(own, d, position(indices[at], x.shape[d]))]


@operator
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return te.compute(indices.shape, lambda *i: x[element_place(x, indices, axis, i)], "gather")


@operator
def gather_nd(x: Tensor, indices: Tensor, *, batch: int) -> Tensor:
    depth, outer = ix.upper(indices.shape[-1]), indices.rank - 1
    fits = 0 <= batch <= outer and batch + depth <= x.rank and depth == indices.shape[-1]
    leading = zip(x.shape[:batch], indices.shape, strict=False)
    fits = fits and all(n in (1, m) or m == 1 for n, m in leading)
    require(fits, f"Indices of {list(indices.shape)} do not fit {list(x.shape)}.")
    shared = broadcast_shapes(x.shape[:batch], indices.shape[:batch])

    def element(*i: Dim) -> Expr:
        row = (broadcast_load(indices, (*i[:outer], j)) for j in range(depth))
        picked = [position(index, x.shape[batch + j]) for j, index in enumerate(row)]
        return broadcast_load(x, (*i[:batch], *picked, *i[outer:]))

    shape = (*shared, *indices.shape[batch:-1], *x.shape[batch + depth :])
    return te.compute(shape, element, "gather")


@operator
def arange(*, size: Dim) -> Tensor:
    return te.compute([size], te.index, "arange")


@operator
def triangle(x: Tensor, *, upper: bool, diagonal: Dim) -> Tensor:
    def element(*i: Dim) -> Expr:
        above = i[-1] - i[-2] - diagonal
        return select(guard(above if upper else -above), x[i], 0)

    return te.compute(x.shape, element, "triangle")

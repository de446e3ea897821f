"""Operators that move elements without changing them. Fusion folds most into other indexing."""

from collections.abc import Sequence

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


@operator
def reshape(x: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    fits = ix.product(shape) == ix.product(x.shape)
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
    shape = [n * r for n, r in zip(x.shape, repeats, strict=True)]
    return te.compute(
        shape, lambda *at: x[[i % n if n else 0 for i, n in zip(at, x.shape, strict=True)]], "tile"
    )


@operator
def slice_(x: Tensor, *, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
    shape = replaced(x.shape, axis, size)
    return te.compute(shape, lambda *i: x[replaced(i, axis, start + i[axis] * step)], "slice")


@operator
def concat(*parts: Tensor, axis: int) -> Tensor:
    d = axis_number(axis, parts[0].rank)
    others = {(replaced(x.shape, d), x.rank) for x in parts}
    require(len(others) == 1, f"The shapes {[list(x.shape) for x in parts]} cannot be joined.")

    def element(among: Sequence[Tensor], at: Sequence[Dim]) -> Expr:
        if len(among) == 1:
            return among[0][at]
        first, second = among[: len(among) // 2], among[len(among) // 2 :]
        beyond = at[d] - ix.total(x.shape[d] for x in first)
        return select(guard(beyond), element(second, replaced(at, d, beyond)), element(first, at))

    shape = replaced(parts[0].shape, d, ix.total(x.shape[d] for x in parts))
    filled = [x for x in parts if x.shape[d] != 0] or parts
    return te.compute(shape, lambda *i: element(filled, i), "concat")


def padded(
    x: Tensor, before: Sequence[Dim], after: Sequence[Dim], fill: float = 0, mode: str = "constant"
) -> Tensor:
    require(len(before) == len(after) == x.rank, f"Padding must cover all {x.rank} axes.")
    if not any((*before, *after)):
        return x

    def source(i: Dim, n: Dim) -> Dim:
        if mode == "edge" or n == 1:
            return ix.minimum(ix.maximum(i, 0), n - 1)
        if mode == "wrap":
            return i % n
        folded = i % (2 * n - 2)
        return ix.maximum(ix.minimum(ix.minimum(folded, 2 * n - 2 - folded), n - 1), 0)

    def element(*at: Dim) -> Expr:
        moved = [i - b for i, b in zip(at, before, strict=True)]
        if mode == "constant":
            return select(te.inside(moved, x.shape), x[moved], fill)
        return x[list(map(source, moved, x.shape))]

    return te.compute(
        [b + n + a for b, n, a in zip(before, x.shape, after, strict=True)], element, "pad"
    )


pad = Operator("pad", padded)


def _position(index: Expr, extent: Dim) -> Dim:
    """An index from data; a negative one counts from the end."""
    wide = te.cast(index, "int64")
    return te.checked(select(wide < 0, wide + IndexValue(extent), wide), extent)


@operator
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    d = axis_number(axis, x.rank)
    end = d + indices.rank

    def element(*i: Dim) -> Expr:
        return x[(*i[:d], _position(indices[i[d:end]], x.shape[d]), *i[end:])]

    return te.compute(replaced(x.shape, d, *indices.shape), element, "gather")


@operator
def resample(x: Tensor, indices: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    """Along one axis, each element is a weighted sum of the few that its row of `indices` names."""

    def element(*i: Dim) -> Expr:
        def tap(n: int) -> Expr:
            source = te.checked(indices[i[axis], n], x.shape[axis])
            return weights[i[axis], n] * x[replaced(i, axis, source)]

        return sum(map(tap, range(1, ix.upper(indices.shape[1]))), tap(0))

    return te.compute(replaced(x.shape, axis, indices.shape[0]), element, "resample")


@operator
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    d = axis_number(axis, x.rank)
    return te.compute(
        indices.shape, lambda *i: x[replaced(i, d, _position(indices[i], x.shape[d]))], "gather"
    )


@operator
def gather_nd(x: Tensor, indices: Tensor, *, batch: int) -> Tensor:
    depth, outer = ix.upper(indices.shape[-1]), indices.rank - 1

    def element(*i: Dim) -> Expr:
        picked = [_position(indices[(*i[:outer], j)], x.shape[batch + j]) for j in range(depth)]
        return x[(*i[:batch], *picked, *i[outer:])]

    return te.compute((*indices.shape[:-1], *x.shape[batch + depth :]), element, "gather")


@operator
def arange(start: Tensor, step: Tensor, *, size: Dim) -> Tensor:
    return te.compute(
        [size], lambda i: start[()] + te.cast(IndexValue(i), step.dtype) * step[()], "arange"
    )


@operator
def triangle(x: Tensor, *, upper: bool, diagonal: Dim) -> Tensor:
    def element(*i: Dim) -> Expr:
        above = i[-1] - i[-2] - diagonal
        return select(guard(above if upper else -above), x[i], 0)

    return te.compute(x.shape, element, "triangle")

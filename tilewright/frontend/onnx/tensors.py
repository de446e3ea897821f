"""Translates the ONNX operators that build, convert, reshape and cut tensors."""

from collections.abc import Sequence

import numpy as np

from tilewright.frontend import ranks, selecting
from tilewright.frontend.emitter import LARGEST_FOUND, Known, dtype_of, like, rank_of, shape_of
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.onnx.reader import dtype_name
from tilewright.ir import graph, te
from tilewright.ir import index as ix
from tilewright.ir.expr import apply
from tilewright.ir.folding import dimension_array
from tilewright.ir.graph import Value, Var
from tilewright.ir.index import Dim
from tilewright.ir.sizes import LIKELY
from tilewright.ir.types import itemsize
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.shapes import axis_number, require


def Constant(
    emit: Node,
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    floats = value_floats if value_float is None else value_float
    if value is None and floats is not None:
        value = np.array(floats, np.float32)
    elif value is None:
        value = np.array(value_ints if value_int is None else value_int, np.int64)
    return graph.Constant(value)


def ConstantOfShape(emit: Node, shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return Expand(emit, graph.Constant(fill), shape)


def EyeLike(emit: Node, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = (emit.arange(n, d, 2) for d, n in enumerate(shape_of(x)))
    diagonal = emit.map(lambda i, j: apply("eq", i + k, j), rows, columns)
    return emit.cast(diagonal, dtype_name(dtype) if dtype else dtype_of(x))


def Range(emit: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    values = selecting.progression(emit, *map(emit.widened, (start, limit, delta)))
    return emit.cast(values, dtype_of(start))


def BitCast(emit: Node, x: Value, *, to: int) -> Value:
    dtype = dtype_name(to)
    require(itemsize(dtype) == itemsize(dtype_of(x)), f"{dtype} has another size than its input.")
    return emit(ew.reinterpret(x, dtype=dtype))


def Identity(emit: Node, x: Value) -> Value:
    return x


def Shape(emit: Node, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return graph.Constant(dimension_array(shape_of(x)[start:end]))


def Size(emit: Node, x: Value) -> Value:
    return emit.number(ix.product(shape_of(x)))


def Reshape(emit: Node, x: Value, shape: Known, *, allowzero: int = 0) -> Value:
    old, total = shape_of(x), ix.product(shape_of(x))
    given = [old[d] if n == 0 and not allowzero else n for d, n in enumerate(emit.entries(shape))]
    unknown = [n for n in given if isinstance(n, Var)]
    if not unknown:
        return emit.reshape(x, [n for n in given if isinstance(n, Dim)])

    def settled(d: int, n: Dim | Var) -> Value:
        if not isinstance(n, Var) or allowzero or d >= len(old):
            return emit.number(n)
        return emit.map(lambda n, own: te.select(apply("eq", n, 0), own, n), n, emit.number(old[d]))

    sizes = selecting.stacked(emit, [settled(*each) for each in enumerate(given)], 0)
    product = emit(reductions.reduce(sizes, combine="mul", axes=(0,)))
    sizes = emit.map(
        lambda n, product, total: te.select(apply("eq", n, -1), -total / product, n),
        *(sizes, product, emit.number(total)),
    )
    most = ix.upper(total) or LARGEST_FOUND
    likely = [max(round(min(most, *LIKELY["elements"]) ** (1 / len(given))), 1)]
    found = [
        emit.size(emit.pick(sizes, 0, d), most, 0, likely) if isinstance(n, Var) or n == -1 else n
        for d, n in enumerate(given)
    ]
    return emit.reshape(x, found)


def Flatten(emit: Node, x: Value, *, axis: int = 1) -> Value:
    shape = shape_of(x)
    require(abs(axis) <= len(shape), f"There is no axis {axis} in a tensor of rank {len(shape)}.")
    return emit.reshape(x, [ix.product(shape[:axis]), ix.product(shape[axis:])])


def Squeeze(emit: Node, x: Value, axes: Known | None = None) -> Value:
    if axes is not None and (dropped := emit.numbers(axes)):
        return emit.squeeze(x, *dropped)
    return ranks.squeezed(emit, x, range(rank_of(x)))


def Unsqueeze(emit: Node, x: Value, axes: Known) -> Value:
    return emit.unsqueeze(x, *emit.numbers(axes))


def Transpose(emit: Node, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return emit.transpose(x, perm or range(rank_of(x))[::-1])


def Expand(emit: Node, x: Value, shape: Value) -> Value:
    return emit.expand(x, emit.sizes(shape))


def Tile(emit: Node, x: Value, repeats: Value) -> Value:
    return emit(movement.tile(x, repeats=tuple(emit.sizes(repeats))))


def Concat(emit: Node, *parts: Value, axis: int) -> Value:
    return emit.concat(parts, axis)


def Slice(
    emit: Node,
    x: Value,
    starts: Known,
    ends: Known,
    axes: Known | None = None,
    steps: Known | None = None,
) -> Value:
    bounds = list(zip(emit.entries(starts), emit.entries(ends), strict=True))
    over = range(len(bounds)) if axes is None else emit.numbers(axes)
    each = [1] * len(bounds) if steps is None else emit.entries(steps)
    for axis, (start, end), step in zip(over, bounds, each, strict=True):
        x = selecting.sliced(emit, x, axis, start, end, step)
    return x


def Split(
    emit: Node, x: Value, split: Known | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    extent, count = shape_of(x)[axis_number(axis, rank_of(x))], emit.outputs
    if split is None:
        each = ix.ceil_div(extent, count)
        sizes = [each] * (count - 1) + [ix.maximum(extent - each * (count - 1), 0)]
    else:
        sizes = emit.sizes(split, extent)
    return selecting.parts(emit, x, axis, sizes)


def Pad(
    emit: Node,
    x: Value,
    pads: Known,
    value: Value | float | None = None,
    axes: Known | None = None,
    *,
    mode: str = "constant",
) -> Value:
    rank, amounts = rank_of(x), emit.elements(pads)
    over = range(rank) if axes is None else emit.numbers(axes)
    require(len(amounts) == 2 * len(over), f"It needs two amounts for each of {len(over)} axes.")
    before: list[Dim] = [0] * rank
    after: list[Dim] = [0] * rank
    for position, axis in enumerate(over):
        d = axis_number(axis, rank)
        ends = amounts[position], amounts[position + len(over)]
        before[d], after[d] = selecting.padding(emit, shape_of(x)[d], *ends)
    return selecting.padded(emit, x, before, after, mode, like(0 if value is None else value, x))


def Trilu(emit: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if not isinstance(k, Var):
        diagonal = emit.numbers(k)[0] if k else 0
        return emit(movement.triangle(x, upper=bool(upper), diagonal=diagonal))
    rows, columns = (emit.arange(n, d, 2) for d, n in enumerate(shape_of(x)[-2:]))
    return emit.map(
        lambda x, i, j, k: te.select(j - i >= k if upper else j - i <= k, x, 0),
        *(x, rows, columns, emit.reshape(k, ())),
    )


def DepthToSpace(emit: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), k = shape_of(x), blocksize
    parts, order = {
        "DCR": ((k, k, c // k**2), (0, 3, 4, 1, 5, 2)),
        "CRD": ((c // k**2, k, k), (0, 1, 4, 2, 5, 3)),
    }[mode]
    moved = emit.transpose(emit.reshape(x, (n, *parts, h, w)), order)
    return emit.reshape(moved, (n, c // k**2, h * k, w * k))


def SpaceToDepth(emit: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), k = shape_of(x), blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    moved = emit.transpose(emit.reshape(x, (n, c, h // k, k, w // k, k)), order)
    return emit.reshape(moved, (n, c * k * k, h // k, w // k))

"""ONNX operators that build, reshape and index tensors. Each signature mirrors the operator's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.frontend.onnx.emitter import Emitter, Known, numbers, rank_of, shape_of
from tilewright.ir import graph
from tilewright.ir import index as ix
from tilewright.ir.folding import dimension_array
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import movement
from tilewright.ops.shapes import axis_number, replaced, require


def Constant(
    emit: Emitter,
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


def ConstantOfShape(emit: Emitter, shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return Expand(emit, graph.Constant(fill), shape)


def Identity(emit: Emitter, x: Value) -> Value:
    return x


def Shape(emit: Emitter, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return graph.Constant(dimension_array(shape_of(x)[start:end]))


def Size(emit: Emitter, x: Value) -> Value:
    return graph.Constant(dimension_array(ix.product(shape_of(x))))


def Reshape(emit: Emitter, x: Value, shape: Known, *, allowzero: int = 0) -> Value:
    old = shape_of(x)
    new = [old[d] if n == 0 and not allowzero else n for d, n in enumerate(numbers(shape))]
    if -1 in new:
        new[new.index(-1)] = ix.product(old) // ix.product(n for n in new if n != -1)
    return emit.reshape(x, new)


def Flatten(emit: Emitter, x: Value, *, axis: int = 1) -> Value:
    shape = shape_of(x)
    return emit.reshape(x, [ix.product(shape[:axis]), ix.product(shape[axis:])])


def Squeeze(emit: Emitter, x: Value, axes: Known | None = None) -> Value:
    shape = shape_of(x)
    if axes is None:
        return emit.reshape(x, [n for n in shape if n != 1])
    dropped = {axis_number(axis, len(shape)) for axis in numbers(axes)}
    return emit.reshape(x, [n for d, n in enumerate(shape) if d not in dropped])


def Unsqueeze(emit: Emitter, x: Value, axes: Known) -> Value:
    shape, added = list(shape_of(x)), numbers(axes)
    for d in sorted(axis_number(axis, rank_of(x) + len(added)) for axis in added):
        shape.insert(d, 1)
    return emit.reshape(x, shape)


def Transpose(emit: Emitter, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return emit(movement.transpose(x, order=tuple(perm or reversed(range(rank_of(x))))))


def Expand(emit: Emitter, x: Value, shape: Value) -> Value:
    return emit(movement.expand(x, shape=tuple(numbers(shape))))


def Tile(emit: Emitter, x: Value, repeats: Value) -> Value:
    return emit(movement.tile(x, repeats=tuple(numbers(repeats))))


def Concat(emit: Emitter, *parts: Value, axis: int) -> Value:
    return emit(movement.concat(*parts, axis=axis))


def Slice(
    emit: Emitter,
    x: Value,
    starts: Known,
    ends: Known,
    axes: Known | None = None,
    steps: Known | None = None,
) -> Value:
    def clamp(position: Dim, extent: Dim, low: Dim, high: Dim) -> Dim:
        require(
            ix.lower(position) >= 0 or ix.upper(position) < 0,
            f"The sign of the bound {position} depends on a free dimension. Narrow its range.",
        )
        counted = position + extent if ix.upper(position) < 0 else position
        return ix.minimum(ix.maximum(counted, low), high)

    count = len(numbers(starts))
    for start, end, axis, step in zip(
        numbers(starts),
        numbers(ends),
        range(count) if axes is None else numbers(axes),
        [1] * count if steps is None else numbers(steps),
        strict=True,
    ):
        d = axis_number(axis, rank_of(x))
        n = shape_of(x)[d]
        if step > 0:
            first = clamp(start, n, 0, n)
            span = clamp(end, n, 0, n) - first
        else:
            first = clamp(start, n, 0, n - 1)
            span = first - clamp(end, n, -1, n - 1)
        size = ix.maximum(ix.ceil_div(span, abs(step)), 0)
        x = emit(movement.slice_(x, axis=d, start=first, size=size, step=step))
    return x


def Split(
    emit: Emitter, x: Value, split: Known | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    d = axis_number(axis, rank_of(x))
    extent, count = shape_of(x)[d], num_outputs or emit.outputs
    each = ix.ceil_div(extent, count)
    sizes = (
        [each] * (count - 1) + [extent - each * (count - 1)] if split is None else numbers(split)
    )
    require(ix.total(sizes) == extent, f"Parts of {sizes} do not add up to {extent}.")
    return [
        emit(movement.slice_(x, axis=d, start=ix.total(sizes[:part]), size=size, step=1))
        for part, size in enumerate(sizes)
    ]


def Pad(
    emit: Emitter,
    x: Value,
    pads: Known,
    value: Known | None = None,
    axes: Known | None = None,
    *,
    mode: str = "constant",
) -> Value:
    require(mode in ("constant", "edge", "reflect", "wrap"), f"There is no mode {mode!r}.")
    rank, amounts = rank_of(x), numbers(pads)
    before, after = [0] * rank, [0] * rank
    for position, axis in enumerate(range(rank) if axes is None else numbers(axes)):
        d = axis_number(axis, rank)
        before[d], after[d] = amounts[position], amounts[position + len(amounts) // 2]
    for d, (first, last) in enumerate(zip(before, after, strict=True)):
        if mode != "constant" and min(first, last) < 0:  # what is cropped is not repeated
            size = shape_of(x)[d] + min(first, 0) + min(last, 0)
            x = emit(movement.slice_(x, axis=d, start=-min(first, 0), size=size, step=1))
            before[d], after[d] = max(first, 0), max(last, 0)
    fill = 0 if value is None else numbers(value)[0]
    return emit(movement.pad(x, before=tuple(before), after=tuple(after), fill=fill, mode=mode))


def Gather(emit: Emitter, x: Value, indices: Value, *, axis: int = 0) -> Value:
    d, shape = axis_number(axis, rank_of(x)), shape_of(x)
    if isinstance(indices, graph.Constant) and indices.data.size == 1:
        # One known position is a slice, which needs no check at run time.
        (position,) = numbers(indices)
        start = position + shape[d] if ix.upper(position) < 0 else position
        if ix.non_negative(start) and ix.non_negative(shape[d] - 1 - start):
            picked = emit(movement.slice_(x, axis=d, start=start, size=1, step=1))
            return emit.reshape(picked, replaced(shape, d, *indices.data.shape))
    return emit(movement.gather(x, indices, axis=d))


def GatherElements(emit: Emitter, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return emit(movement.gather_elements(x, indices, axis=axis))


def GatherND(emit: Emitter, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return emit(movement.gather_nd(x, indices, batch=batch_dims))


def Range(emit: Emitter, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (numbers(value)[0] for value in (start, limit, delta))
    span: Any = last - first if step > 0 else first - last
    size = math.ceil(span / abs(step)) if isinstance(step, float) else ix.ceil_div(span, abs(step))
    ends = (emit.reshape(value, ()) for value in (start, delta))
    return emit(movement.arange(*ends, size=ix.maximum(size, 0)))


def Trilu(emit: Emitter, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return emit(movement.triangle(x, upper=bool(upper), diagonal=numbers(k)[0] if k else 0))

"""Splits a tensor into a sequence, whose length and sizes may be known only at run time."""

import numpy as np

from tilewright.frontend import selecting
from tilewright.frontend.emitter import HIGHEST_RANK, Emitter, rank_of, shape_of
from tilewright.frontend.ranks import shape_constant
from tilewright.frontend.sequences import Stack, TensorList, sequence, stack_of
from tilewright.ir import index as ix
from tilewright.ir.expr import apply
from tilewright.ir.graph import Call, Constant, Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.shapes import replaced, require


def evenly(emit: Emitter, x: Value, axis: int, each: Dim, keeps_axis: bool = True) -> TensorList:
    """Split an axis into parts of one size, but for the last, which may be shorter."""
    extent, whole = shape_of(x)[axis], None
    emit.check(ix.minimum(each - 1, 0), "The size of a split's parts must be 1 or more")
    count = selecting.strides_in(extent, ix.maximum(each, 1))
    if count * each == extent:
        slices = emit.move_axis(emit.reshape(x, replaced(shape_of(x), axis, count, each)), axis, 0)
        whole = stack_of(emit, slices if keeps_axis else emit.squeeze(slices, axis + 1))
    if isinstance(count, int) and 0 < count <= selecting.MOST_PARTS:
        parts = selecting.parts(emit, x, axis, [each] * (count - 1) + [extent - each * (count - 1)])
        return sequence(*(p if keeps_axis else emit.squeeze(p, axis) for p in parts), whole=whole)
    if whole:
        return sequence(whole)
    bounds = emit.arange(count), emit.number(each), emit.number(extent)
    sizes = emit.map(lambda i, k, n: apply("min", k, n - i * k), *bounds)
    return sequence(_padded_parts(emit, x, axis, sizes))


def by_sizes(emit: Emitter, x: Value, axis: int, sizes: Value) -> TensorList:
    """Split an axis into parts of these sizes."""
    (count,), extent = shape_of(sizes), shape_of(x)[axis]
    is_short = isinstance(count, int) and count <= 2 * HIGHEST_RANK
    problem = f"The parts of a split do not add up to {extent}"
    if not is_short and (each := _repeated(emit, sizes)):
        x = emit.conformed(x, replaced(shape_of(x), axis, count * each))
        require(shape_of(x)[axis] == count * each, f"{problem}.")
        return evenly(emit, x, axis, each)
    if is_short or isinstance(sizes, Constant):
        return sequence(*selecting.parts(emit, x, axis, emit.sizes(sizes, extent)))
    sizes = emit.number(sizes)
    ends = (emit(reductions.reduce(sizes, combine=how, axes=(0,))) for how in ("min", "add"))
    is_wrong = emit.map(
        lambda n, least, total: apply("or", least < 0, abs(total - n) > 0),
        *(emit.number(extent), *ends),
    )
    emit.check(is_wrong, problem, extent)
    return sequence(_padded_parts(emit, x, axis, sizes))


def _repeated(emit: Emitter, sizes: Value) -> int | None:
    """Return the integer that fills a tensor, if that is evident at build time."""
    if isinstance(call := emit.builder.node_of(sizes), Call) and call.op is movement.expand:
        sizes = call.args[0]
    numbers = set(sizes.data.ravel().tolist()) if isinstance(sizes, Constant) else set()
    number = numbers.pop() if len(numbers) == 1 else None
    return number if isinstance(number, int) else None


def _padded_parts(emit: Emitter, x: Value, axis: int, sizes: Value) -> Stack:
    """Split an axis into parts of run-time `sizes`, and stack them, padded to the largest."""
    extent = shape_of(x)[axis]
    largest = emit(reductions.reduce(sizes, combine="max", axes=(0,)))
    widest = emit.found_size(emit(ew.maximum(largest, emit.number(0))), 0, ix.upper(extent))
    starts = emit(reductions.cumulative(sizes, combine="add", axis=0, exclusive=True))
    args = emit.unsqueeze(starts, 1), emit.arange(widest), emit.number(extent - 1)
    places = emit.map(lambda start, i, last: apply("min", start + i, last), *args)
    items = emit.move_axis(emit(movement.gather(x, places, axis=axis)), axis, 0)
    is_split = Constant(np.arange(rank_of(x)) == axis)
    return Stack(items, emit(ew.where(is_split, emit.unsqueeze(sizes, 1), shape_constant(x))))

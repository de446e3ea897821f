"""Emits slices and selections, some of whose sizes depend on data."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tilewright.frontend.emitter import LARGEST_FOUND, Emitter, dtype_of, like, rank_of, shape_of
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Constant, Operator, Value, Var
from tilewright.ir.index import Dim
from tilewright.ir.sizes import typical
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, ordering
from tilewright.ops.sampling import clamp
from tilewright.ops.shapes import axis_number, replaced, require

MOST_PARTS = 1 << 12  # of a split, each of which is a node of the graph


def sliced(
    emit: Emitter, x: Value, axis: int, start: Dim | Var, end: Dim | Var, step: Dim | Var
) -> Value:
    """Slice an axis. Bounds count from the end if they are negative, and are clipped to it."""
    d = axis_number(axis, rank_of(x))
    n = shape_of(x)[d]
    require(step != 0, "The step of a slice cannot be 0.")
    known = [
        e for e in (start, end) if isinstance(e, Dim) and (ix.lower(e) >= 0 or ix.upper(e) < 0)
    ]
    if len(known) < 2 or not isinstance(step, int):
        return _sliced_at_run_time(emit, x, d, *map(emit.number, (start, end, step)))
    back = int(step < 0)
    first, last = (
        ix.minimum(ix.maximum(e + n if ix.upper(e) < 0 else e, low), n - back)
        for e, low in zip(known, (0, -back), strict=True)
    )
    size = ix.maximum(ix.ceil_div(first - last if back else last - first, abs(step)), 0)
    if (first, size, step) == (0, n, 1):
        return x
    return emit.slice(x, d, first, size, step if ix.upper(size) > 1 else 1)


def _sliced_at_run_time(emit: Emitter, x: Value, d: int, *bounds: Value) -> Value:
    start, end, step = bounds
    n, most = emit.number(shape_of(x)[d]), ix.upper(shape_of(x)[d])

    def clipped(e: Expr, n: Expr, step: Expr, is_end: bool) -> Expr:
        back = te.cast(step < 0, "int64")
        return clamp(select(e < 0, e + n, e), -back if is_end else 0, n - back)

    emit.check(emit.map(lambda k: apply("eq", k, 0), step), "The step of a slice is 0")
    step = emit.map(lambda k: clamp(k, -most - 1, most + 1), step)
    first = emit.map(partial(clipped, is_end=False), start, n, step)
    last = emit.map(partial(clipped, is_end=True), end, n, step)
    count = emit.map(_count, first, last, step)
    rank = rank_of(x)
    window = {
        "starts": replaced([0] * rank, d, emit.size(first, most, -1, [0])),
        "shape": replaced(shape_of(x), d, emit.size(count, most)),
        "steps": replaced([1] * rank, d, emit.size(step, most + 1, -most - 1, [1])),
    }
    return emit(movement.window(x, **window))


def _count(first: Expr, last: Expr, step: Expr) -> Expr:
    if "int" not in step.dtype:
        return apply("max", te.cast(apply("ceil", (last - first) / step), "int64"), 0)
    first, last, step = (te.cast(e, "int64") for e in (first, last, step))
    distance = select(step < 0, first - last, last - first)
    return apply("max", (distance + abs(step) - 1) / abs(step), 0)


def flipped(emit: Emitter, x: Value, axis: int) -> Value:
    n = shape_of(x)[axis]
    return emit.slice(x, axis, n - 1, n, -1)


def parts(emit: Emitter, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    d = axis_number(axis, rank_of(x))
    total = ix.total(sizes)
    x = emit.conformed(x, replaced(shape_of(x), d, total))
    require(total == shape_of(x)[d], f"Parts of {sizes} do not add up to {shape_of(x)[d]}.")
    starts = itertools.accumulate(sizes, initial=0)
    return [emit.slice(x, d, start, size) for start, size in zip(starts, sizes, strict=False)]


def padding(emit: Emitter, n: Dim, before: Dim | Var, after: Dim | Var) -> tuple[Dim, Dim]:
    """Return the amounts for an axis of size `n` as sizes. The run fails if they crop too much."""
    most = ix.upper(n) + LARGEST_FOUND
    first = emit.size(before, most, -most, [0])
    if isinstance(before, Var) or isinstance(after, Var):
        whole = emit(ew.add(emit.number(first + n), emit.number(after)))
        return first, emit.size(whole, most, 0, likely_size(n)) - first - n
    emit.check(ix.minimum(first + n + after, 0), f"More than the size {n} is cropped", n)
    return first, after


def likely_size(n: Dim) -> list[int]:
    """Return the likely sizes of a dimension that the run finds, and that should be near `n`."""
    return [max(typical(n), 1)]


def padded(
    emit: Emitter, x: Value, before: Sequence[Dim], after: Sequence[Dim], mode: str, fill: Value
) -> Value:
    """Pad a tensor. Negative amounts crop, and what is cropped is not repeated."""
    require(mode in ("constant", "edge", "reflect", "wrap"), f"There is no mode {mode!r}.")
    if mode != "constant":
        for d, (first, last) in enumerate(zip(before, after, strict=True)):
            start, end = ix.maximum(-first, 0), ix.maximum(-last, 0)
            x = sliced(emit, x, d, start, ix.maximum(shape_of(x)[d] - end, 0), 1)
        before, after = ([ix.maximum(n, 0) for n in side] for side in (before, after))
    edges = {"before": tuple(before), "after": tuple(after), "mode": mode}
    if isinstance(fill, Constant) and not fill.is_symbolic:
        return emit(movement.pad(x, fill=fill.data.item() if fill.data.size else 0, **edges))
    own = emit.expand(Constant(np.array(True)), shape_of(x))
    mask, wider = (emit(movement.pad(each, fill=0, **edges)) for each in (own, x))
    return emit(ew.where(mask, wider, emit.reshape(fill, ())))


def progression(emit: Emitter, start: Value, limit: Value, step: Value) -> Value:
    """Return the range from `start` up to `limit`, exclusive."""
    ends = start, limit, step = [emit.reshape(x, ()) for x in (start, limit, step)]
    unknown = [end for end in map(emit.settled, ends) if isinstance(end, Var)]
    for end in unknown:
        emit.on_unknown_size(end)
    is_sized = "int" in dtype_of(step) and not unknown
    a, b, k = (emit.numbers(end)[0] for end in ends) if is_sized else (0, 0, 0)
    if isinstance(k, int) and k:
        size = ix.maximum(ix.ceil_div(b - a if k > 0 else a - b, abs(k)), 0)
    elif ix.lower(k) > 0 or ix.upper(k) < 0:
        distance, stride = (b - a, k) if ix.lower(k) > 0 else (a - b, -k)
        size = strides_in(ix.maximum(distance, 0), stride)
    else:
        emit.check(emit.map(lambda k: apply("eq", k, 0), step), "The step of a range is 0")
        # ONNX Runtime and PyTorch count in float64, so 0.3 / 0.1 is above 3.
        is_exact = "int" in dtype_of(step) or _counts_exactly(start, step)
        wide = ends if is_exact else [emit.cast(end, "float64") for end in ends]
        size = emit.size(emit.map(_count, *wide), LARGEST_FOUND)
    return emit.map(lambda i, a, k: a + te.cast(i, k.dtype) * k, emit.arange(size), start, step)


def strides_in(distance: Dim, stride: Dim) -> Dim:
    """Return how many steps of a positive size it takes to cover a distance."""
    return (distance if distance % stride == 0 else distance + stride - 1) // stride


def _counts_exactly(start: Value, step: Value) -> bool:
    """Tell whether (limit - start) / step needs no rounding, whatever the limit is."""
    if not (isinstance(start, Constant) and isinstance(step, Constant)):
        return False
    first, stride = float(start.data), float(step.data)
    return first >= 0 and (2 * first).is_integer() and math.frexp(stride)[0] == 0.5


def true_positions(emit: Emitter, mask: Value) -> Value:
    """Return the positions of the elements that are not zero, in the flattened tensor."""
    flat = emit.reshape(emit.cast(mask, "bool"), [-1])
    return counted(emit, emit(ordering.true_positions(flat)))


def counted(emit: Emitter, found: Value) -> Value:
    """Return the valid entries of a list whose first element is their count."""
    count = emit.size(emit.pick(found, 0, 0), shape_of(found)[0] - 1)
    return emit(movement.window(found, starts=(1,), shape=(count,), steps=(1,)))


def coordinates(emit: Emitter, positions: Value, shape: Sequence[Dim]) -> list[Value]:
    def along(d: int) -> Value:
        sizes = map(emit.number, (ix.product(shape[d + 1 :]), shape[d]))
        return emit.map(lambda i, stride, n: apply("rem", i / stride, n), positions, *sizes)

    return list(map(along, range(len(shape))))


def stacked(emit: Emitter, parts: Sequence[Value], axis: int) -> Value:
    return emit.concat([emit.unsqueeze(part, axis) for part in parts], axis)


def nonzero(emit: Emitter, x: Value) -> Value:
    """Return a row for each dimension, and a column for each element that is not zero."""
    positions = true_positions(emit, x)
    if not rank_of(x):
        return emit.relabelled(emit.unsqueeze(positions, 0), (0, *shape_of(positions)))
    return stacked(emit, coordinates(emit, positions, shape_of(x)), 0)


def scatter(emit: Emitter, op: Operator, x: Value, *rest: Value, how: str, **attrs: int) -> Value:
    """Scatter into `x`. `rest` is the indices and updates. A mean counts the old element too."""
    if how != "mean":
        return emit(op(x, *rest, combine=how, **attrs))
    indices, updates = rest
    ones = [emit.expand(like(1, x), shape_of(each)) for each in (x, updates)]
    totals = emit(op(x, indices, updates, combine="add", **attrs))
    counts = emit(op(ones[0], indices, ones[1], combine="add", **attrs))
    return mean_of(emit, totals, counts)


def mean_of(emit: Emitter, totals: Value, counts: Value) -> Value:
    """Divide sums by their counts. Integers are rounded down."""
    if "int" in dtype_of(totals):
        totals = emit(ew.subtract(totals, emit(ew.modulo(totals, counts))))
    return emit(ew.divide(totals, counts))

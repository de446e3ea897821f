"""Slices, sorts and selections, some of whose sizes depend on data."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from tilewright.frontend.emitter import LARGEST_FOUND, Emitter, dtype_of, like, rank_of, shape_of
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Constant, Operator, Value, Var
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, ordering, reductions, scattering
from tilewright.ops.sampling import clamp
from tilewright.ops.shapes import axis_number, replaced, require


def sliced(
    emit: Emitter, x: Value, axis: int, start: Dim | Var, end: Dim | Var, step: Dim | Var
) -> Value:
    """Bounds count from the end if they are negative, and are clipped to the axis."""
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
    return apply(
        "max", (select(step < 0, first - last, last - first) + abs(step) - 1) / abs(step), 0
    )


def flipped(emit: Emitter, x: Value, axis: int) -> Value:
    n = shape_of(x)[axis]
    return emit.slice(x, axis, n - 1, n, -1)


def part_sizes(extent: Dim, each: Dim) -> list[Dim]:
    """Parts of one size, but for the last. Their number must be known at build time."""
    require(ix.lower(each) > 0 or extent == each, f"Parts cannot have the size {each}.")
    count = 1 if extent == each else -(-extent // each)
    require(isinstance(count, int) and count <= 1 << 12, f"It would make {count} parts.")
    return [each] * (ix.upper(count) - 1) + [extent - each * (count - 1)]


def parts(emit: Emitter, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    d = axis_number(axis, rank_of(x))
    x = emit.conformed(x, replaced(shape_of(x), d, ix.total(sizes)))
    require(
        ix.total(sizes) == shape_of(x)[d], f"Parts of {sizes} do not add up to {shape_of(x)[d]}."
    )
    starts = itertools.accumulate(sizes, initial=0)
    return [emit.slice(x, d, start, size) for start, size in zip(starts, sizes, strict=False)]


def padded(
    emit: Emitter, x: Value, before: Sequence[Dim], after: Sequence[Dim], mode: str, fill: Value
) -> Value:
    """Negative amounts crop, and what is cropped is not repeated."""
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
    """From `start` up to `limit`, exclusive."""
    ends = start, limit, step = [emit.reshape(x, ()) for x in (start, limit, step)]
    for end in ends:
        if isinstance(end, Var):
            emit.on_unknown_size(end)
    if dtype_of(step) == "int64" and not any(isinstance(end, Var) for end in ends):
        a, b, k = (emit.numbers(end)[0] for end in ends)
        require(isinstance(k, int) and k, "The step of a range must be a number other than 0.")
        size = ix.maximum(ix.ceil_div(b - a if k > 0 else a - b, abs(k)), 0)
    else:
        size = emit.size(emit.map(_count, *ends), LARGEST_FOUND)
    return emit.map(lambda i, a, k: a + te.cast(i, k.dtype) * k, emit.arange(size), start, step)


def true_positions(emit: Emitter, mask: Value) -> Value:
    """Of the elements that are not zero, in the flattened tensor."""
    flat = emit.reshape(emit.cast(mask, "bool"), [-1])
    found = emit(ordering.true_positions(flat))
    count = emit.size(emit.pick(found, 0, 0), shape_of(flat)[0])
    return emit(movement.window(found, starts=(1,), shape=(count,), steps=(1,)))


def coordinates(emit: Emitter, positions: Value, shape: Sequence[Dim]) -> list[Value]:
    def along(d: int) -> Value:
        sizes = map(emit.number, (ix.product(shape[d + 1 :]), shape[d]))
        return emit.map(lambda i, stride, n: apply("rem", i / stride, n), positions, *sizes)

    return list(map(along, range(len(shape))))


def stacked(emit: Emitter, parts: Sequence[Value], axis: int) -> Value:
    return emit.concat([emit.unsqueeze(part, axis) for part in parts], axis)


def nonzero(emit: Emitter, x: Value) -> Value:
    """A row for each dimension, and a column for each element that is not zero."""
    positions = true_positions(emit, x)
    if not rank_of(x):
        return emit.relabelled(emit.unsqueeze(positions, 0), (0, *shape_of(positions)))
    return stacked(emit, coordinates(emit, positions, shape_of(x)), 0)


def top(emit: Emitter, x: Value, count: Dim, axis: int, largest: bool) -> list[Value]:
    """The values and their positions, in order. Equal ones keep theirs."""
    n = shape_of(x)[axis_number(axis, rank_of(x))]
    emit.check(ix.maximum(count - n, 0), f"There are no {count} elements among {n}")
    keys = emit.unsqueeze(emit.move_axis(x, axis, -1), -1)
    ranked = emit(ordering.ranking(keys, count=count, descending=largest))
    positions = emit.move_axis(ranked, -1, axis)
    return [emit(movement.gather_elements(x, positions, axis=axis)), positions]


def unique(emit: Emitter, x: Value, in_order: bool) -> list[Value]:
    """Along the first axis: the distinct items, where each is first, each item's, their counts."""
    n = shape_of(x)[0]
    rows = emit.reshape(x, [n, ix.product(shape_of(x)[1:])])
    order = emit(ordering.ranking(rows, count=n, descending=False))

    def take(values: Value, positions: Value) -> Value:
        return emit(movement.gather(values, positions, axis=0))

    def differs(a: Expr, b: Expr) -> Expr:
        both_nan = apply("and", apply("isnan", a), apply("isnan", b))
        return apply("xor", apply("or", apply("eq", a, b), both_nan), True)

    def inverse(permutation: Value, values: Value) -> Value:
        return emit(scattering.scatter_elements(permutation, permutation, values, axis=0))

    ranked, number = take(rows, order), emit.arange(n)
    before = take(ranked, emit.map(lambda i: apply("max", i - 1, 0), number))
    changes = emit(reductions.reduce(emit.map(differs, ranked, before), combine="or", axes=(1,)))
    is_first = emit.map(lambda new, i: apply("or", new, i < 1), emit.squeeze(changes, 1), number)
    groups = emit(reductions.cumulative(emit.cast(is_first, "int64"), combine="add", axis=0))
    owners = inverse(order, emit.map(lambda group: group - 1, groups))
    firsts = take(order, true_positions(emit, is_first))
    if not in_order:
        firsts, by_appearance = top(emit, firsts, shape_of(firsts)[0], 0, largest=False)
        owners = take(inverse(by_appearance, emit.arange(shape_of(firsts)[0])), owners)
    zeros, ones = emit.expand(emit.number(0), shape_of(firsts)), emit.expand(emit.number(1), [n])
    counts = emit(scattering.scatter_elements(zeros, owners, ones, axis=0, combine="add"))
    return [take(x, firsts), firsts, owners, counts]


def scatter(
    emit: Emitter, op: Operator, x: Value, *rest: Value, how: str | None, **attrs: int
) -> Value:
    """`rest` is the indices and the updates. A mean counts the element that was there."""
    if how != "mean":
        return emit(op(x, *rest, combine=how, **attrs))
    indices, updates = rest
    ones = [emit.expand(like(1, x), shape_of(each)) for each in (x, updates)]
    totals = emit(op(x, indices, updates, combine="add", **attrs))
    counts = emit(op(ones[0], indices, ones[1], combine="add", **attrs))
    if "int" in dtype_of(x):  # rounded down
        totals = emit(ew.subtract(totals, emit(ew.modulo(totals, counts))))
    return emit(ew.divide(totals, counts))

"""Translates the ATen operators that gather, scatter and select by data."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tilewright.frontend import selecting, sorting
from tilewright.frontend.emitter import dtype_of, rank_of, shape_of
from tilewright.frontend.torch.node import Node, Scalar, translates
from tilewright.frontend.torch.tensors import sliced
from tilewright.ir import expr, te
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions, scattering
from tilewright.ops.shapes import axis_number, replaced

_COMBINE = {"prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}  # the others add
_FEWEST_TO_SLICE = 8  # along a shorter axis, a select is faster than three slices


def _non_negative(emit: Node, index: Value) -> Value:
    """Make negative indices fail the run. In PyTorch, only subscripts count from the end."""
    beyond = int(np.iinfo(dtype_of(index)).max)
    return emit.map(lambda i: te.select(i < 0, beyond, i), index)


translates("embedding")(
    lambda emit, weight, at, *_, **__: emit(
        movement.gather(weight, _non_negative(emit, at), axis=0)
    )
)
translates("nonzero")(lambda emit, x: emit.move_axis(selecting.nonzero(emit, x), 0, 1))


@translates("index_select")
def _index_select(emit: Node, x: Value, dim: int, index: Value) -> Value:
    return emit(movement.gather(x, emit.reshape(_non_negative(emit, index), [-1]), axis=dim))


@translates("gather")
def _gather(emit: Node, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    return emit(movement.gather_elements(x, _non_negative(emit, index), axis=dim))


def _integer_indices(emit: Node, indices: Sequence[Value | None]) -> dict[int, Value]:
    """Map each indexed axis to an integer index. A mask gives its true elements' coordinates."""
    each: list[Value | None] = []
    for index in indices:
        if index and dtype_of(index) in ("bool", "uint8"):
            found = selecting.true_positions(emit, index)
            each += selecting.coordinates(emit, found, shape_of(index))
        else:
            each.append(index and emit.number(index))
    return {d: index for d, index in enumerate(each) if index}


def _joined(emit: Node, x: Value, indices: dict[int, Value]) -> tuple[list[int], Value, list[int]]:
    """Prepare advanced indexing for `gather_nd` or `scatter_nd`.

    Return a permutation that puts the indexed axes first, the stacked indices, and the permutation
    that gives PyTorch's result, in which adjacent indexed axes keep their place.
    """
    order = [*indices, *(d for d in range(rank_of(x)) if d not in indices)]
    shape = shape_of(reduce(lambda a, b: emit.expand(a, shape_of(b)), indices.values()))
    joined = selecting.stacked(emit, [emit.expand(index, shape) for index in indices.values()], -1)
    place = min(indices) if max(indices) - min(indices) < len(indices) else 0
    rest = list(range(len(shape), len(shape) + rank_of(x) - len(indices)))
    return order, joined, [*rest[:place], *range(len(shape)), *rest[place:]]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@translates("index _unsafe_index")
def indexed(emit: Node, x: Value, indices: Sequence[Value | None]) -> Value:
    by_axis = _integer_indices(emit, indices)
    if len(by_axis) == 1:
        ((axis, index),) = by_axis.items()
        return emit(movement.gather(x, index, axis=axis))
    order, joined, placing = _joined(emit, x, by_axis)
    gathered = emit(movement.gather_nd(emit.transpose(x, order), joined, batch=0))
    return emit.transpose(gathered, placing)


@translates("index_put")
def _index_put(
    emit: Node, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    dtype = emit.dtype if accumulate else dtype_of(x)
    x, values, (first, *others) = emit.tensor(x, dtype), emit.tensor(values, dtype), indices
    if first and dtype_of(first) == "bool" and not (others or accumulate or rank_of(values)):
        return emit(ew.where(emit.unsqueeze(first, *range(rank_of(first), rank_of(x))), values, x))
    by_axis = _integer_indices(emit, indices)
    order, joined, placing = _joined(emit, x, by_axis)
    shape = (*shape_of(joined)[:-1], *(shape_of(x)[d] for d in order[len(by_axis) :]))
    values = emit.squeeze(values, *range(rank_of(values) - len(shape)))
    updates = emit.expand(values, [shape[d] for d in placing])
    put = partial(scattering.scatter_nd, combine="add" if accumulate else None)
    if max(by_axis) - min(by_axis) < len(by_axis):  # adjacent axes are written where they lie
        return emit(put(x, joined, updates, axis=min(by_axis)))
    return emit.transpose(emit(put(emit.transpose(x, order), joined, updates)), _inverse(order))


@translates("scatter scatter_reduce")
def _scatter(
    emit: Node,
    x: Value,
    dim: int,
    index: Value,
    source: Scalar,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    dtype = emit.dtype if reduce else dtype_of(x)

    def filled(value: Scalar) -> Value:
        given = emit.tensor(value, dtype)
        return (emit.relabelled if rank_of(given) else emit.expand)(given, shape_of(index))

    def put(target: Value, value: Scalar, combine: str | None) -> Value:
        updates = filled(value)
        return emit(scattering.scatter_elements(target, index, updates, axis=dim, combine=combine))

    index = _non_negative(emit, index)
    x, combine = emit.tensor(x, dtype), reduce and _COMBINE.get(reduce, "add")
    if combine and not include_self:
        x = put(x, expr.identity(combine, emit.dtype).value, None)
    totals = put(x, source, combine)
    if reduce != "mean":
        return totals
    counts = put(emit.expand(emit.tensor(int(include_self)), shape_of(x)), 1, "add")
    return selecting.mean_of(emit, totals, emit(ew.maximum(counts, emit.tensor(1))))


translates("scatter_add")(partial(_scatter, reduce="sum"))


@translates("slice_scatter")
def _slice_scatter(
    emit: Node,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Scalar | None = None,
    end: Scalar | None = None,
    step: int = 1,
) -> Value:
    d, source = axis_number(dim, rank_of(x)), emit.cast(source, dtype_of(x))
    n, size = shape_of(x)[d], shape_of(source)[d]
    if step == 1 and isinstance(start or 0, int):
        before = sliced(emit, x, d, 0, start or 0)
        after = sliced(emit, x, d, shape_of(before)[d] + size, None)
        return emit.conformed(emit.concat([before, source, after], d), shape_of(x))
    places = sliced(emit, emit.arange(n, d, rank_of(x)), d, start, end, step)
    places = emit.conformed(places, replaced(shape_of(places), d, size))
    places = emit.expand(places, shape_of(source))
    return emit(scattering.scatter_elements(x, places, source, axis=d))


@translates("select_scatter")
def _select_scatter(emit: Node, x: Value, source: Value, dim: int, index: Scalar) -> Value:
    n = shape_of(x)[dim]
    if isinstance(index, int) and isinstance(n, int) and n >= _FEWEST_TO_SLICE:
        return _slice_scatter(emit, x, emit.unsqueeze(source, dim), dim, index % n)
    place = emit(ew.modulo(emit.tensor(index, "int64"), emit.number(n)))
    here = emit(ew.equal(emit.arange(n, dim, rank_of(x)), place))
    return emit(ew.where(here, emit.unsqueeze(emit.cast(source, dtype_of(x)), dim), x))


@translates("masked_scatter")
def _masked_scatter(emit: Node, x: Value, mask: Value, source: Value) -> Value:
    x, mask = emit.expand(x, shape_of(mask)), emit.expand(mask, shape_of(x))
    places = selecting.true_positions(emit, mask)
    firsts = emit.arange(shape_of(places)[0])
    values = emit(movement.gather(emit.reshape(source, [-1]), firsts, axis=0))
    flat = emit(scattering.scatter_elements(emit.reshape(x, [-1]), places, values, axis=0))
    return emit.reshape(flat, shape_of(x))


@translates("repeat_interleave")
def _repeat_interleave(emit: Node, repeats: Value, *, output_size: Scalar | None = None) -> Value:
    """Return 0, 1, 2, ..., with position i repeated `repeats[i]` times."""
    counts = emit.number(repeats)
    least, total = (emit(reductions.reduce(counts, combine=f, axes=(0,))) for f in ("min", "add"))
    emit.check(emit.map(lambda n: n < 0, least), "A count of repeats is negative")
    size = emit.dim(emit.reshape(total, ()) if output_size is None else output_size)
    if output_size is not None:
        gap = emit(ew.subtract(total, emit.number(size)))
        emit.check(gap, "The repeats do not add up to output_size")
    # An element's position is the number of runs that have ended by then.
    ends = emit(reductions.cumulative(counts, combine="add", axis=0))
    zeros = emit.expand(emit.number(0), [size + 1])
    ones = emit.expand(emit.number(1), shape_of(ends))
    ended = emit(scattering.scatter_elements(zeros, ends, ones, axis=0, combine="add"))
    return emit.slice(emit(reductions.cumulative(ended, combine="add", axis=0)), 0, 0, size)


@translates("topk")
def _topk(
    emit: Node, x: Value, k: Scalar, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    return sorting.top(emit, x, emit.dim(k), dim, largest)


@translates("sort")
def _sort(
    emit: Node, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Value]:
    return sorting.top(emit, x, shape_of(x)[dim], dim, descending)


@translates("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    emit: Node,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Value]:
    (count,), (bags,) = shape_of(indices), shape_of(offsets)
    begun = emit(ew.less_equal(emit.number(offsets), emit.arange(count, 0, 2)))
    owners = emit(reductions.reduce(emit.number(begun), combine="add", axes=(1,)))
    # Padding goes to a spare bag in front, which is dropped.
    args = emit.unsqueeze(emit.number(indices), 1), owners
    owners = emit.map(lambda i, bag: te.select(expr.apply("eq", i, padding_idx), 0, bag), *args)
    rows = emit.tensor(emit(movement.gather(weight, _non_negative(emit, indices), axis=0)))
    if per_sample_weights:
        rows = emit(ew.multiply(rows, emit.unsqueeze(emit.tensor(per_sample_weights), 1)))
    zeros = emit.expand(emit.tensor(0), [bags + 1, shape_of(rows)[1]])
    how, owners = ("sum", "mean", "amax")[mode], emit.expand(owners, shape_of(rows))
    totals = _scatter(emit, zeros, 0, owners, rows, how, include_self=False)
    return [emit.slice(totals, 0, 1, bags - include_last_offset)]

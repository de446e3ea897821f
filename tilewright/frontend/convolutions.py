"""Emits plain, deformable and transposed convolutions. Any size of their weights may be free."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tilewright.frontend.emitter import Emitter, rank_of, shape_of
from tilewright.frontend.layers import sliding
from tilewright.ir import index as ix
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import deformed, linear, movement, transposed
from tilewright.ops.shapes import replaced, require


def _require_fit(fits: bool, x: Value, w: Value, groups: Dim) -> None:
    weights, image = list(shape_of(w)), list(shape_of(x))
    require(fits, f"Weights of {weights} in {groups} groups do not fit {image}.")


def _with_checked_size(emit: Emitter, x: Value, axis: int, count: Dim) -> Value:
    """Give a free axis of `x` the size `count`, which the run checks. A fixed axis stays."""
    if isinstance(shape_of(x)[axis], int):
        return x
    return emit.conformed(x, replaced(shape_of(x), axis, count))


def _per_group(channels: Dim, groups: Dim) -> Dim:
    """Return the channels of one group: at least 1, unless there may be no channels at all."""
    return ix.maximum(channels // groups, min(ix.lower(channels), 1))


def _filters_for(
    emit: Emitter, x: Value, w: Value, groups: Dim, kernel_shape: Sequence[int]
) -> Value:
    """Return the weights, checked to divide into groups and to match any `kernel_shape`."""
    _require_fit(ix.upper(groups) > 0 and rank_of(w) == rank_of(x) > 2, x, w, groups)
    first, second, *taps = shape_of(w)
    w = _with_checked_size(emit, w, 0, _per_group(first, groups) * groups)
    w = emit.conformed(w, (shape_of(w)[0], second, *(kernel_shape or taps)))
    for k in shape_of(w)[2:]:
        emit.check(ix.minimum(k - 1, 0), "A filter has no taps", k)
    return w


def _operands(
    emit: Emitter, x: Value, w: Value, groups: Dim, kernel_shape: Sequence[int] = (), **attrs: Any
) -> tuple[Value, Value, linear.Window, list[Dim]]:
    """Return a convolution's input, weights, window and output extents, with free sizes checked."""
    w = _filters_for(emit, x, w, groups, kernel_shape)
    w = _with_checked_size(emit, w, 1, _per_group(shape_of(x)[1], groups))
    x = _with_checked_size(emit, x, 1, shape_of(w)[1] * groups)
    window = sliding(x, kernel_shape or shape_of(w)[2:], **attrs)
    sides = zip(window.before, shape_of(x)[2:], window.after, strict=True)
    extents = window.extents(list(map(ix.total, sides)))
    problem = f"A window of {list(window.size)} does not fit in {list(shape_of(x)[2:])}"
    for n, k in zip(extents, window.size, strict=True):
        if ix.leaves(k):
            emit.check(ix.minimum(n - 1, 0), problem)
    pairs = zip(extents, window.size, strict=True)
    return x, w, window, [ix.maximum(n, int(bool(ix.leaves(k)))) for n, k in pairs]


def conv(emit: Emitter, x: Value, w: Value, groups: Dim, **attrs: Any) -> Value:
    """Emit a convolution. `attrs` are the arguments of `layers.sliding`."""
    x, w, window, extents = _operands(emit, x, w, groups, **attrs)
    result = emit(linear.conv(x, w, window=window, groups=groups))
    return emit.relabelled(result, (*shape_of(result)[:2], *extents))


def deformable_conv(
    emit: Emitter,
    x: Value,
    w: Value,
    offsets: Value,
    mask: Value | None,
    groups: int,
    offset_groups: int,
    **attrs: Any,
) -> Value:
    """Convolve with taps that are moved by `offsets`, and weighted by `mask`."""
    x, w, window, extents = _operands(emit, x, w, groups, **attrs)
    (batch, channels, *_), (filters, depth, *_) = shape_of(x), shape_of(w)
    rank, taps = len(extents), ix.product(window.size)
    _require_fit(channels == depth * groups and shape_of(w)[2:] == window.size, x, w, groups)
    require(offset_groups > 0, "The number of offset groups must be positive.")
    emit.check(channels % offset_groups, "The offset groups do not divide the channels", channels)

    def by_tap(name: str, table: Value, *more: int) -> Value:
        shape = (batch, ix.product((offset_groups, taps, *more)), *extents)
        table = emit.conformed(table, shape)
        require(shape_of(table) == shape, f"The {name} must be {list(shape)}, not {table.type}.")
        channels_last = emit.move_axis(table, 1, -1)
        return emit.reshape(channels_last, [batch, *extents, offset_groups, taps, *more])

    moves = by_tap("offsets", offsets, rank)
    masks = [by_tap("mask", mask)] if mask else []
    columns = emit(deformed.deformed_columns(x, moves, *masks, window=window, groups=groups))
    image = emit.move_axis(emit.reshape(columns, [batch, *extents, taps * channels]), -1, 1)
    flat = emit.reshape(emit.move_axis(w, 1, -1), [filters, taps * depth, *[1] * rank])
    return conv(emit, image, flat, groups)


def conv_transpose(
    emit: Emitter,
    x: Value,
    w: Value,
    groups: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    starts: Sequence[Dim],
    size: Sequence[Dim],
) -> Value:
    """Emit a transposed convolution, cropped to `size` elements from `starts` on."""
    require(isinstance(groups, int), f"Its number of groups, {groups}, must be fixed.")
    w = _filters_for(emit, x, w, groups, ())
    w = _with_checked_size(emit, w, 0, _per_group(shape_of(x)[1], groups) * groups)
    x = _with_checked_size(emit, x, 1, shape_of(w)[0])
    fits = shape_of(w)[0] == shape_of(x)[1] and shape_of(w)[0] % groups == 0
    _require_fit(fits, x, w, groups)
    require(min(*strides, *dilations) > 0, "Window sizes must be positive.")
    strides, taps = list(strides), shape_of(w)[2:]
    dilations = [1 if k == 1 else d for k, d in zip(taps, dilations, strict=True)]
    for d, k in enumerate(taps):
        if strides[d] > 1 and not isinstance(k % strides[d], int):  # phases need fixed taps
            x, strides[d] = _spread(emit, x, 2 + d, strides[d]), 1
    along = list(itertools.product(*map(transposed.phases, taps, strides, dilations)))
    gaps = [d // math.gcd(s, d) for s, d in zip(strides, dilations, strict=True)]

    def part(held: Sequence[transposed.Phases]) -> Value:
        filters = emit(transposed.phase_weights(w, along=held, groups=groups))
        pads = [(each.taps - 1) * gap for each, gap in zip(held, gaps, strict=True)]
        window = sliding(x, shape_of(filters)[2:], dilations=gaps, pads=pads * 2)
        return emit(linear.conv(x, filters, window=window, groups=groups))

    size = tuple(n if isinstance(n, int) else ix.maximum(n, 0) for n in size)
    form = {"strides": tuple(strides), "dilations": tuple(dilations), "along": tuple(along)}
    crop = {"starts": tuple(starts), "size": size}
    return emit(transposed.interleave(*map(part, along), groups=groups, **form, **crop))


def _spread(emit: Emitter, x: Value, axis: int, stride: int) -> Value:
    """Put `stride - 1` zeros after each element along an axis."""
    shape, none = shape_of(x), (0,) * (rank_of(x) + 1)
    edges = {"before": none, "after": replaced(none, axis + 1, stride - 1)}
    wider = emit(movement.pad(emit.unsqueeze(x, axis + 1), **edges))
    return emit.reshape(wider, replaced(shape, axis, shape[axis] * stride))

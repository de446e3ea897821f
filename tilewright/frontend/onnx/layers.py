"""Translates ONNX's network layers: products, windows and normalisations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.frontend import convolutions, layers
from tilewright.frontend.emitter import dtype_of, like, rank_of, shape_of
from tilewright.frontend.layers import affine, channel_affine, pooling, scaled
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.onnx.reader import dtype_name
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Constant, Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, reductions
from tilewright.ops.shapes import axis_number, require

_TRAINING = "It is in training mode. Export the model after calling eval()"


def MatMul(emit: Node, a: Value, b: Value) -> Value:
    return emit.matmul(a, b)


def Gemm(
    emit: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if rank_of(a) == 1 and emit.opset < 29:  # ONNX Runtime accepts a vector as one row
        a = emit.unsqueeze(a, 0)
    pairs = (a, transA and rank_of(a) > 1), (b, transB)
    a, b = (emit.move_axis(x, -1, -2) if flip else x for x, flip in pairs)
    result = scaled(emit, emit.matmul(a, b), alpha)
    return emit(ew.add(result, scaled(emit, c, beta))) if c and beta else result


def Conv(
    emit: Node, x: Value, w: Value, b: Value | None = None, *, group: int = 1, **window: Any
) -> Value:
    return channel_affine(emit, convolutions.conv(emit, x, w, group, **window), None, b)


def DeformConv(
    emit: Node,
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> Value:
    result = convolutions.deformable_conv(emit, x, w, offset, mask, group, offset_group, **window)
    return channel_affine(emit, result, None, b)


def ConvTranspose(
    emit: Node,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Value:
    rank = rank_of(x) - 2
    w = emit.conformed(w, (*shape_of(w)[:2], *kernel_shape)) if kernel_shape else w
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    starts: list[Dim] = []
    size: list[Dim] = []
    for d, (n, k) in enumerate(zip(shape_of(x)[2:], shape_of(w)[2:], strict=True)):
        full = (n - 1) * strides[d] + (k - 1) * dilations[d] + 1 + (output_padding or [0] * rank)[d]
        if output_shape or auto_pad.startswith("SAME"):
            same = ix.minimum(n * strides[d], full)
            size.append(output_shape[d - rank] if output_shape else same)
            both = ix.maximum(full - size[d], 0)
            starts.append(both // 2 if auto_pad == "SAME_UPPER" else both - both // 2)
        else:
            starts.append(pads[d])
            size.append(full - pads[d] - pads[rank + d])
    result = convolutions.conv_transpose(emit, x, w, group, strides, dilations, starts, size)
    return channel_affine(emit, result, None, b)


def MaxPool(emit: Node, x: Value, *, storage_order: int = 0, **attrs: Any) -> list[Value]:
    window = pooling(x, **attrs)
    peaks = emit(linear.max_pool(x, window=window))
    if emit.outputs == 1:
        return [peaks]
    n, c, *size = shape_of(x)
    positions = emit(linear.max_pool_positions(x, peaks, window=window))
    if storage_order:
        numbers = emit.reshape(emit.arange(ix.product(size)), size[::-1])
        flipped = emit.transpose(numbers, range(len(size))[::-1])
        positions = emit(movement.gather(emit.reshape(flipped, [-1]), positions, axis=0))
    planes = emit.reshape(emit.arange(n * c), [n, c, *[1] * len(size)])
    area = emit.number(ix.product(size))
    return [peaks, emit.map(lambda i, plane, area: plane * area + i, positions, planes, area)]


def AveragePool(emit: Node, x: Value, *, count_include_pad: int = 0, **attrs: Any) -> Value:
    counted, window = bool(count_include_pad), pooling(x, **attrs)
    overhangs = any(ix.upper(n) > 0 for n in window.overhang)
    require(
        not (counted and overhangs and max(window.dilations) > 1),
        "Dilations with both ceil_mode and count_include_pad are not supported: ONNX's own test "
        "and ONNX Runtime count the last window differently. Pad the input explicitly.",
    )
    return emit(linear.average_pool(x, window=window, count_padding=counted))


def _power(emit: Node, x: Value, p: float) -> Value:
    return emit(ew.power(emit(ew.absolute(x)), like(p, x)))


def LpPool(emit: Node, x: Value, *, p: int = 2, **window: Any) -> Value:
    sums = emit(linear.sum_pool(_power(emit, x, p), window=pooling(x, **window)))
    return _power(emit, sums, 1 / p)


def _axes_from(axis: int, x: Value) -> tuple[int, ...]:
    return tuple(range(axis_number(axis, rank_of(x)), rank_of(x)))


def _spatial(x: Value) -> tuple[int, ...]:
    return tuple(range(2, rank_of(x)))


def GlobalAveragePool(emit: Node, x: Value) -> Value:
    return emit(reductions.mean(x, axes=_spatial(x)))


def GlobalMaxPool(emit: Node, x: Value) -> Value:
    return emit(reductions.reduce(x, combine="max", axes=_spatial(x)))


def GlobalLpPool(emit: Node, x: Value, *, p: int = 2) -> Value:
    sums = emit(reductions.reduce(_power(emit, x, p), combine="add", axes=_spatial(x)))
    return _power(emit, sums, 1 / p)


def Dropout(
    emit: Node,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
) -> list[Value]:
    if training_mode:
        share = like(0.5 if ratio is None else ratio, x)
        emit.check(emit.map(lambda on, p: apply("and", on, p > 0), training_mode, share), _TRAINING)
    kept = Constant(np.array(True)) if emit.opset >= 10 else like(1, x)
    return [x, emit.expand(kept, shape_of(x))] if emit.outputs > 1 else [x]


def BatchNormalization(
    emit: Node,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Value:
    require(not training_mode and emit.outputs == 1, f"{_TRAINING}.")
    mean, variance, scale, bias = (emit.cast(v, dtype_of(x)) for v in (mean, variance, scale, bias))
    factor, shift = layers.batch_norm(emit, mean, variance, scale, bias, epsilon)
    return (channel_affine if spatial else affine)(emit, x, factor, shift)


def LayerNormalization(
    emit: Node,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    normal = emit(reductions.normalize(x, axes=_axes_from(axis, x), epsilon=epsilon))
    extras = layers.statistics(emit, x, _axes_from(axis, x), epsilon) if emit.outputs > 1 else []
    stashed = (emit.cast(each, dtype_name(stash_type)) for each in extras)
    return [affine(emit, normal, scale, bias), *stashed]


def RMSNormalization(
    emit: Node,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    normal = emit(reductions.normalize(x, axes=_axes_from(axis, x), epsilon=epsilon, center=False))
    return affine(emit, emit.cast(normal, dtype_of(scale)), scale, None)


SimplifiedLayerNormalization = RMSNormalization  # ONNX Runtime's name


def InstanceNormalization(
    emit: Node, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    normal = emit(reductions.normalize(x, axes=_spatial(x), epsilon=epsilon))
    return channel_affine(emit, normal, scale, bias)


def GroupNormalization(
    emit: Node,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if emit.opset < 21:  # one scale and bias for each group
        shape = num_groups, shape_of(x)[1] // num_groups
        each = (emit.expand(emit.unsqueeze(v, 1), shape) for v in (scale, bias))
        scale, bias = (emit.reshape(v, [-1]) for v in each)
    return channel_affine(emit, layers.group_norm(emit, x, num_groups, epsilon), scale, bias)


def LRN(
    emit: Node, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    sums = emit(linear.neighbouring_squares(x, size=size))

    def normalized(x: Expr, total: Expr) -> Expr:
        return x * apply("exp", apply("log", bias + total * (alpha / size)) * -beta)

    return emit.map(normalized, x, sums)

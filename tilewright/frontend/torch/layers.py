"""Translates ATen's network layers: products, windows, normalisations and sampling."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.frontend import convolutions, layers
from tilewright.frontend.emitter import dtype_of, rank_of, shape_of
from tilewright.frontend.layers import affine, channel_affine, pooling, scaled
from tilewright.frontend.torch.node import Node, Scalar, Translation, translates
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, reductions, sampling
from tilewright.ops.shapes import require

Sizes = Sequence[int]


def _layer(names: str) -> Callable[[Translation], Translation]:
    """Register a translation as `translates` does, and widen the half floats that it is given."""

    def register(translate: Translation) -> Translation:
        @translates(names)
        def widening(emit: Node, *args: Any, **kwargs: Any) -> Any:
            def wide(arg: Any) -> Any:
                return emit.widened(arg) if isinstance(arg, Value) else arg

            return translate(emit, *map(wide, args), **{k: wide(v) for k, v in kwargs.items()})

        return translate

    return register


def _per_axis(sizes: Sizes | int, rank: int) -> list[int]:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * rank if len(given) == 1 else given


_layer("mm bmm matmul")(lambda emit, a, b: emit.matmul(a, b))


@_layer("addmm")
def _addmm(emit: Node, c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    product = scaled(emit, emit.matmul(a, b), alpha)
    return emit(ew.add(product, scaled(emit, c, beta))) if beta else product


@_layer("linear")
def _linear(emit: Node, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return affine(emit, emit.matmul(x, emit.move_axis(weight, 0, -1)), None, bias)


@_layer("scaled_dot_product_attention")
def _attention(
    emit: Node,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    require(not dropout_p, "It is in training mode. Call eval() on the model first.")

    def repeated(x: Value) -> Value:
        (*batch, own, tokens, depth), heads = shape_of(x), shape_of(q)[-3]
        wide = emit.expand(emit.unsqueeze(x, -3), [*batch, own, heads // own, tokens, depth])
        return emit.reshape(wide, [*batch, heads, tokens, depth])

    k, v = map(repeated, (k, v)) if enable_gqa else (k, v)
    masks = [attn_mask] if attn_mask else []
    if is_causal:
        keys, queries = emit.arange(shape_of(k)[-2]), emit.arange(shape_of(q)[-2], 0, 2)
        masks.append(emit(ew.less_equal(keys, queries)))
    zero, hidden = emit.tensor(0), emit.tensor(-math.inf)
    biases = [emit(ew.where(m, zero, hidden)) if dtype_of(m) == "bool" else m for m in masks]
    q, scale = layers.with_scale(emit, q, scale)
    return layers.attention(emit, q, k, v, scale, *biases, guarded=attn_mask is not None)


@_layer("convolution")
def _convolution(
    emit: Node,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    taps = shape_of(w)[2:]
    stride, padding, dilation, extra = (
        _per_axis(v, len(taps)) for v in (stride, padding, dilation, output_padding)
    )
    if transposed:
        each = zip(shape_of(x)[2:], taps, stride, dilation, padding, extra, strict=True)
        size = [(n - 1) * s + (k - 1) * d + 1 - 2 * p + more for n, k, s, d, p, more in each]
        result = convolutions.conv_transpose(emit, x, w, groups, stride, dilation, padding, size)
    else:
        attrs: Any = {"strides": stride, "dilations": dilation, "pads": [*padding] * 2}
        x = layers.with_room(emit, x, layers.sliding(x, taps, **attrs))
        result = convolutions.conv(emit, x, w, groups, **attrs)
    return channel_affine(emit, result, None, bias)


def _window(
    emit: Node, x: Value, rank: int, size: Sizes, stride: Sizes, padding: Sizes | int, **more: Any
) -> tuple[Value, linear.Window, list[int]]:
    """Return the input with a batch axis, its window, and the axes that were added to it."""
    added = [0] * (rank_of(x) == rank + 1)
    x, strides = emit.unsqueeze(x, *added), _per_axis(stride or size, rank)
    form = {"strides": strides, "pads": _per_axis(padding, rank) * 2, **more}
    x = layers.with_room(emit, x, pooling(x, _per_axis(size, rank), **form))
    return x, pooling(x, _per_axis(size, rank), **form), added


def _define_pools(rank: int) -> None:
    @_layer(f"max_pool{rank}d_with_indices")
    def maximum(
        emit: Node,
        x: Value,
        kernel_size: Sizes,
        stride: Sizes = (),
        padding: Sizes | int = 0,
        dilation: Sizes | int = 1,
        ceil_mode: bool = False,
    ) -> list[Value]:
        more = {"dilations": _per_axis(dilation, rank), "ceil_mode": ceil_mode}
        x, window, added = _window(emit, x, rank, kernel_size, stride, padding, **more)
        peaks = emit(linear.max_pool(x, window=window))
        positions = emit(linear.max_pool_positions(x, peaks, window=window))
        return [emit.squeeze(result, *added) for result in (peaks, positions)]

    @_layer(f"avg_pool{rank}d")
    def average(
        emit: Node,
        x: Value,
        kernel_size: Sizes,
        stride: Sizes = (),
        padding: Sizes | int = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        x, window, added = _window(emit, x, rank, kernel_size, stride, padding, ceil_mode=ceil_mode)
        if divisor_override:
            total = emit(linear.sum_pool(x, window=window))
            if "int" in emit.dtype:
                result = emit(ew.divide(total, emit.tensor(divisor_override)))
            else:
                result = scaled(emit, total, 1 / divisor_override)
        else:
            result = emit(linear.average_pool(x, window=window, count_padding=count_include_pad))
        return emit.squeeze(result, *added)


for _rank in (1, 2, 3):
    _define_pools(_rank)


def _adaptive(combine: str, emit: Node, x: Value, output_size: Sequence[Scalar]) -> Value:
    for d, size in enumerate(emit.shape(output_size), rank_of(x) - len(output_size)):
        if size == 0:
            x = emit.slice(x, d, 0, 0)
        elif size != shape_of(x)[d]:
            x = emit(linear.adaptive_pool(x, axis=d, size=size, combine=combine))
    return x


_layer("adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d")(partial(_adaptive, "mean"))


@_layer("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(emit: Node, x: Value, output_size: Sequence[Scalar]) -> list[Value]:
    peaks = _adaptive("max", emit, x, output_size)
    if 0 in shape_of(peaks):
        return [peaks, peaks]
    return [peaks, emit(linear.adaptive_max_positions(x, peaks, rank=len(output_size)))]


def _last_axes(x: Value, sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(range(rank_of(x) - len(sizes), rank_of(x)))


@_layer("layer_norm")
def _layer_norm(
    emit: Node,
    x: Value,
    normalized_shape: Sizes,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    normal = emit(reductions.normalize(x, axes=_last_axes(x, normalized_shape), epsilon=eps))
    return affine(emit, normal, weight, bias)


@_layer("native_layer_norm")
def _native_layer_norm(emit: Node, x: Value, shape: Sizes, *rest: Any) -> list[Value]:
    normal = _layer_norm(emit, x, shape, *rest)
    return [normal, *layers.statistics(emit, x, _last_axes(x, shape), rest[-1])]


@_layer("rms_norm")
def _rms_norm(
    emit: Node,
    x: Value,
    normalized_shape: Sizes,
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    epsilon = float(np.finfo(emit.dtype).eps) if eps is None else eps
    axes = _last_axes(x, normalized_shape)
    normal = emit(reductions.normalize(x, axes=axes, epsilon=epsilon, center=False))
    return affine(emit, normal, weight, None)


@_layer("native_group_norm")
def _group_norm(
    emit: Node, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> list[Value]:
    *_, groups, eps = rest
    return [channel_affine(emit, layers.group_norm(emit, x, groups, eps), weight, bias)]


@_layer("_native_batch_norm_legit _native_batch_norm_legit_no_training")
def _batch_norm(
    emit: Node, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> list[Value]:
    eps = rest[-1]
    if rest[-3] is True:  # use this batch's statistics, which is how an instance norm is exported
        normal = emit(reductions.normalize(x, axes=(0, *range(2, rank_of(x))), epsilon=eps))
        return [channel_affine(emit, normal, weight, bias)]
    given = weight or emit.tensor(1), bias or emit.tensor(0)
    return [channel_affine(emit, x, *layers.batch_norm(emit, rest[0], rest[1], *given, eps))]


@_layer("grid_sampler_2d grid_sampler_3d")
def _grid_sampler(
    emit: Node, x: Value, grid: Value, mode: int, padding: int, corners: bool
) -> Value:
    kind, edges = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return emit(sampling.grid_sample(x, grid, mode=kind, padding=edges, corners=corners))


@_layer("col2im")
def _col2im(
    emit: Node, x: Value, size: Sizes, block: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    added = [0] * (rank_of(x) == 2)
    x = emit.unsqueeze(x, *added)
    image = layers.fold_blocks(emit, x, size, block, stride, dilation, [*padding] * 2)
    return emit.squeeze(image, *added)

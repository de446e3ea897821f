"""ONNX operators that are layers of a network. Each signature mirrors the operator's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.frontend.onnx.emitter import Emitter, like, numbers, rank_of, shape_of
from tilewright.frontend.onnx.tensors import Transpose
from tilewright.ir import index as ix
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, reductions
from tilewright.ops.shapes import axis_number, require


def MatMul(emit: Emitter, a: Value, b: Value) -> Value:
    return emit(linear.matmul(a, b))


def Gemm(
    emit: Emitter,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else emit(ew.multiply(x, like(factor, x)))

    def flipped(x: Value) -> Value:
        order = list(range(rank_of(x)))
        return Transpose(emit, x, perm=order[:-2] + order[-2:][::-1])

    a, b = flipped(a) if transA else a, flipped(b) if transB else b
    result = scaled(MatMul(emit, a, b), alpha)
    return emit(ew.add(result, scaled(c, beta))) if c and beta else result


def _window(
    x: Value,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> linear.Window:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    require(rank_of(x) == rank + 2, f"A window of {rank} axes does not fit {list(shape_of(x))}.")
    require(min(*kernel_shape, *strides, *dilations) > 0, "Window sizes must be positive.")
    edges: list[tuple[Dim, Dim, Dim]] = []
    for d, n in enumerate(shape_of(x)[2:]):
        reach, step = (kernel_shape[d] - 1) * dilations[d] + 1, strides[d]
        before: Dim = pads[d]
        after: Dim = pads[rank + d]
        overhang: Dim = 0
        if auto_pad.startswith("SAME"):
            both = ix.maximum((ix.ceil_div(n, step) - 1) * step + reach - n, 0)
            before = both // 2 if auto_pad == "SAME_UPPER" else both - both // 2
            after = both - before
        elif ceil_mode and auto_pad == "NOTSET":
            # The last window may overhang, but may not start beyond the input.
            last = ix.minimum(
                ix.ceil_div(before + n + after - reach, step), (before + n - 1) // step
            )
            overhang = last * step + reach - (before + n + after)
        edges.append((before, after, overhang))
    sides = zip(*edges, strict=True)
    return linear.Window(tuple(kernel_shape), tuple(strides), tuple(dilations), *sides)


def _per_channel(emit: Emitter, values: Value, x: Value) -> Value:
    return emit.reshape(values, (*shape_of(values), *[1] * (rank_of(x) - 2)))


def _affine(emit: Emitter, x: Value, scale: Value, bias: Value | None) -> Value:
    scaled = emit(ew.multiply(x, scale))
    return emit(ew.add(scaled, bias)) if bias else scaled


def Conv(
    emit: Emitter, x: Value, w: Value, b: Value | None = None, *, group: int = 1, **window: Any
) -> Value:
    window.setdefault("kernel_shape", shape_of(w)[2:])
    result = emit(linear.conv(x, w, window=_window(x, **window), groups=group))
    return emit(ew.add(result, _per_channel(emit, b, x))) if b else result


def _pool_window(x: Value, **attrs: Any) -> linear.Window:
    """A window that overhangs even at its first position is cut to what it can reach."""
    window = _window(x, **attrs)
    size, overhang = list(window.size), list(window.overhang)
    for d, n in enumerate(shape_of(x)[2:]):
        padded = window.before[d] + n + window.after[d]
        plain = window.dilations[d] == 1
        if isinstance(padded, int) and plain and padded < size[d] == padded + overhang[d]:
            size[d], overhang[d] = padded, 0
    return replace(window, size=tuple(size), overhang=tuple(overhang))


def MaxPool(emit: Emitter, x: Value, *, storage_order: int = 0, **window: Any) -> Value:
    return emit(linear.max_pool(x, window=_pool_window(x, **window)))


def AveragePool(emit: Emitter, x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    counted = bool(count_include_pad)
    return emit(linear.average_pool(x, window=_pool_window(x, **window), count_padding=counted))


def GlobalAveragePool(emit: Emitter, x: Value) -> Value:
    return emit(reductions.mean(x, axes=tuple(range(2, rank_of(x)))))


def GlobalMaxPool(emit: Emitter, x: Value) -> Value:
    return emit(reductions.reduce(x, combine="max", axes=tuple(range(2, rank_of(x)))))


def Dropout(
    emit: Emitter,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
) -> Value:
    require(not (training_mode and numbers(training_mode)[0]), _TRAINING)
    return x


_TRAINING = "It is in training mode. Export the model after calling eval()."


def BatchNormalization(
    emit: Emitter,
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
    require(not training_mode and emit.outputs == 1, _TRAINING)
    spread = emit(ew.sqrt(emit(ew.add(variance, like(epsilon, variance)))))
    factor = emit(ew.divide(scale, spread))
    shift = emit(ew.subtract(bias, emit(ew.multiply(mean, factor))))
    if spatial:
        factor, shift = _per_channel(emit, factor, x), _per_channel(emit, shift, x)
    return _affine(emit, x, factor, shift)


def _from(axis: int, x: Value) -> tuple[int, ...]:
    return tuple(range(axis_number(axis, rank_of(x)), rank_of(x)))


def LayerNormalization(
    emit: Emitter,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    normal = emit(reductions.normalize(x, axes=_from(axis, x), epsilon=epsilon))
    return _affine(emit, normal, scale, bias)


def RMSNormalization(
    emit: Emitter,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    normal = emit(reductions.normalize(x, axes=_from(axis, x), epsilon=epsilon, center=False))
    return _affine(emit, normal, scale, None)


def InstanceNormalization(
    emit: Emitter, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    normal = emit(reductions.normalize(x, axes=_from(2, x), epsilon=epsilon))
    return _affine(emit, normal, _per_channel(emit, scale, x), _per_channel(emit, bias, x))


def _softmax_axes(emit: Emitter, x: Value, axis: int | None) -> tuple[int, ...]:
    """Before opset 13, softmax ran over all axes from the given one on."""
    if emit.opset < 13:
        return _from(1 if axis is None else axis, x)
    return (-1 if axis is None else axis,)


def Softmax(emit: Emitter, x: Value, *, axis: int | None = None) -> Value:
    return emit(reductions.softmax(x, axes=_softmax_axes(emit, x, axis)))


def LogSoftmax(emit: Emitter, x: Value, *, axis: int | None = None) -> Value:
    return emit(reductions.log_softmax(x, axes=_softmax_axes(emit, x, axis)))

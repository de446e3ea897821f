"""Translates the ONNX operators that make noise, or take Fourier transforms."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.frontend import fourier
from tilewright.frontend.emitter import Known, dtype_of, rank_of, shape_of
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.onnx.reader import dtype_code, dtype_name
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Value, draw_key
from tilewright.ir.index import Dim
from tilewright.ir.streams import Stream
from tilewright.ops import elementwise as ew
from tilewright.ops import noise, ordering, reductions
from tilewright.ops.shapes import axis_number, require


def _noise(
    emit: Node, shape: Sequence[Dim], dtype: str, seed: float | None, pair: bool = False
) -> list[Value]:
    """Return one or two tensors of uniform numbers in (0, 1). Each node has its own stream."""
    require(all(ix.upper(n) >= 0 for n in shape), f"Its shape {list(shape)} has a negative size.")
    require(isinstance(seed, float | int | None), "Its seed must be a number.")
    key = emit.builder.emit(draw_key(Stream(next(emit.serial), seed)), "key")
    wide = "float64" if dtype == "float64" else "float32"
    draw = partial(noise.uniform_noise, key, shape=tuple(shape), dtype=wide)
    return [emit(draw(second=second)) for second in (False, True)[: 1 + pair]]


def _float_type(code: int) -> str:
    require("float" in (name := dtype_name(code)), f"It draws only floats, and not {name}.")
    return name


def RandomUniform(
    emit: Node,
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Value:
    name = _float_type(dtype)
    ends = np.array([high, low]).astype(numpy_type(name))
    last = float(np.nextafter(*ends)) if low < high else math.inf  # rounding must not reach `high`
    values = emit.map(
        lambda u: apply("min", low + u * (high - low), last), *_noise(emit, shape, name, seed)
    )
    return emit.cast(values, name)


def RandomNormal(
    emit: Node,
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    def box_muller(u: Expr, v: Expr) -> Expr:
        return mean + scale * apply("sqrt", -2 * apply("log", u)) * apply("cos", math.tau * v)

    name = _float_type(dtype)
    return emit.cast(emit.map(box_muller, *_noise(emit, shape, name, seed, pair=True)), name)


def RandomUniformLike(emit: Node, x: Value, *, dtype: int = 0, **attrs: float) -> Value:
    return RandomUniform(emit, shape=shape_of(x), dtype=dtype or dtype_code(dtype_of(x)), **attrs)


def RandomNormalLike(emit: Node, x: Value, *, dtype: int = 0, **attrs: float) -> Value:
    return RandomNormal(emit, shape=shape_of(x), dtype=dtype or dtype_code(dtype_of(x)), **attrs)


def Bernoulli(emit: Node, p: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    """Give 1 with probability `p`, as specified. ONNX's function body wrongly uses 1 - p."""
    ones = emit(ew.less(*_noise(emit, shape_of(p), dtype_of(p), seed), emit.widened(p)))
    return emit.cast(ones, dtype_name(dtype) if dtype else dtype_of(p))


def Multinomial(
    emit: Node, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    """Pick the first class at which the running sum of the weights reaches a random share."""
    require(rank_of(logits) == 2, "Its input must have the shape [batch, classes].")
    logits = emit.widened(logits)
    peak = emit(reductions.reduce(logits, combine="peak", axes=(1,)))
    # In float32, a sum of many classes would round the rare ones away.
    weights = emit.cast(emit(ew.exp(emit(ew.subtract(logits, peak)))), "float64")
    sums = emit(reductions.cumulative(weights, combine="add", axis=1))
    shares = _noise(emit, (shape_of(logits)[0], sample_size), "float64", seed)
    return emit.cast(emit(ordering.quantiles(sums, *shares)), dtype_name(dtype))


def DFT(
    emit: Node,
    x: Value,
    dft_length: Known | None = None,
    axis: Known | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    d = (1 if emit.opset < 20 else -2) if axis is None else emit.numbers(axis)[0]
    d = axis_number(d, rank_of(x))
    given, parts, to_real = shape_of(x)[d], shape_of(x)[-1], inverse and onesided
    require(parts in (1, 2), "Its last dimension must be 1 or 2.")
    require(d < rank_of(x) - 1, "Its axis must not be the last, which holds the parts of a number.")
    (n,) = [2 * given - 2 if to_real else given] if dft_length is None else emit.sizes(dft_length)
    signal = emit.move_axis(emit.widened(x), d, -1)
    if to_real:
        result = fourier.to_real(emit, signal, n)
    else:
        count = n // 2 + 1 if onesided else n
        result = fourier.transform(emit, signal, n, count, inverse=bool(inverse))
    if inverse:
        result = emit(ew.divide(result, emit.number(n, dtype_of(result))))
    return emit.cast(emit.move_axis(result, -1, d), dtype_of(x))


def STFT(
    emit: Node,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = emit.unsqueeze(signal, -1) if rank_of(signal) == 2 else signal
    (hop,), total = emit.numbers(frame_step), shape_of(signal)[1]
    n = emit.sizes(frame_length, total)[0] if frame_length and not window else total
    (n,) = shape_of(window) if window else [n]
    frames = fourier.frames(emit, emit.move_axis(emit.widened(signal), 1, -1), n, hop, window)
    spectra = DFT(emit, emit.move_axis(frames, 1, -1), None, [2], onesided=onesided)
    return emit.cast(spectra, dtype_of(signal))

"""Translates the ONNX operators that make noise, or take Fourier transforms."""

import math
import warnings
from collections.abc import Sequence

from tilewright.errors import TilewrightWarning
from tilewright.frontend.emitter import Known, dtype_of, rank_of, shape_of
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.onnx.reader import dtype_code, dtype_name
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, sampling
from tilewright.ops.shapes import axis_number, require

_ROUNDED_ZERO = 1e-15  # in float64, the sine of a multiple of pi comes out below this, not as 0


def _noise(emit: Node, shape: Sequence[Dim], seed: float) -> Value:
    warnings.warn(
        "A build draws the same random numbers on every run. For fresh noise, make it an input.",
        TilewrightWarning,
        stacklevel=2,
    )
    mixed = hash((seed, next(emit.serial))) % (1 << 63)
    return emit(sampling.uniform_noise(shape=tuple(shape), seed=mixed))


def RandomUniform(
    emit: Node,
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    low: float = 0,
    high: float = 1,
    seed: float = 0,
) -> Value:
    values = emit.map(lambda u: low + u * (high - low), _noise(emit, shape, seed))
    return emit.cast(values, dtype_name(dtype))


def RandomNormal(
    emit: Node,
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float = 0,
) -> Value:
    def box_muller(u: Expr, v: Expr) -> Expr:
        return mean + scale * apply("sqrt", -2 * apply("log", u)) * apply("cos", math.tau * v)

    values = emit.map(box_muller, *(_noise(emit, shape, seed) for _ in "uv"))
    return emit.cast(values, dtype_name(dtype))


def RandomUniformLike(emit: Node, x: Value, *, dtype: int = 0, **attrs: float) -> Value:
    return RandomUniform(emit, shape=shape_of(x), dtype=dtype or dtype_code(dtype_of(x)), **attrs)


def RandomNormalLike(emit: Node, x: Value, *, dtype: int = 0, **attrs: float) -> Value:
    return RandomNormal(emit, shape=shape_of(x), dtype=dtype or dtype_code(dtype_of(x)), **attrs)


def DFT(
    emit: Node,
    x: Value,
    dft_length: Known | None = None,
    axis: Known | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """Multiply by a float64 table. This suits short frames, but is quadratic in their length."""
    d = (1 if emit.opset < 20 else -2) if axis is None else emit.numbers(axis)[0]
    d = axis_number(d, rank_of(x))
    given, parts, to_real = shape_of(x)[d], shape_of(x)[-1], inverse and onesided
    require(parts in (1, 2), "Its last dimension must be 1 or 2.")
    (n,) = [2 * given - 2 if to_real else given] if dft_length is None else emit.sizes(dft_length)
    count = n // 2 + 1 if onesided and not inverse else n

    def entry(j: Expr, part_in: Expr, k: Expr, part_out: Expr, n: Expr) -> Expr:
        turns = te.cast(apply("rem", j * k, n), "float64") / te.cast(n, "float64")
        angle = turns * math.tau * (1 if inverse else -1)
        sine = apply("sin", angle) * te.cast(part_out - part_in, "float64")
        value = te.select(apply("eq", part_in, part_out), apply("cos", angle), sine)
        value = te.select(abs(value) < _ROUNDED_ZERO, 0, value)
        if to_real:  # each bin stands for its mirror image too
            alone = apply("or", j < 1, apply("eq", 2 * j, n))
            value = te.select(alone, value, te.select(2 * j < n, 2 * value, 0))
        return te.select(j < n, value / te.cast(n, "float64") if inverse else value, 0)

    shape = given, parts, count, 1 if to_real else 2
    indices = (emit.arange(size, at, 4) for at, size in enumerate(shape))
    table = emit.map(entry, *indices, emit.number(n))
    signal = emit.move_axis(emit.cast(x, "float64"), d, -2)
    outer = shape_of(signal)[:-2]
    rows = emit.reshape(signal, [*outer, given * parts])
    spectrum = emit.matmul(rows, emit.reshape(table, [given * parts, -1]))
    result = emit.move_axis(emit.reshape(spectrum, [*outer, *shape[2:]]), -2, d)
    return emit.cast(result, dtype_of(x))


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
    (step,), total = emit.numbers(frame_step), shape_of(signal)[1]
    (n,) = shape_of(window) if window else emit.numbers(frame_length) if frame_length else [total]
    starts, offsets = emit.arange(ix.maximum((total - n) // step + 1, 0), 0, 2), emit.arange(n)
    places = emit.map(lambda i, j: i * step + j, starts, offsets)
    frames = emit(movement.gather(signal, places, axis=1))
    frames = emit(ew.multiply(frames, emit.unsqueeze(window, 1))) if window else frames
    return DFT(emit, frames, None, [2], onesided=onesided)

"""Translates PyTorch's Fourier transforms, and the windows that go with them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.frontend import fourier, selecting
from tilewright.frontend.emitter import rank_of, shape_of
from tilewright.frontend.torch.complexes import Complex, on_complex
from tilewright.frontend.torch.node import Node, Scalar, array_of, translates
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Constant, Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.fourier import overlap_add
from tilewright.ops.shapes import require

_BY_ROOT, _BY_LENGTH = 1, 2  # ATen's codes for what divides a transform; 0 is for nothing
_LEAST_ENVELOPE = 1e-11  # PyTorch refuses to divide by less


@translates("hann_window hamming_window blackman_window bartlett_window kaiser_window")
def _window(emit: Node, *args: Any) -> Value:
    require(isinstance(args[0], int), "Its length must be fixed. Make the window a buffer.")
    dtype = emit.fx.meta["val"].dtype
    return Constant(array_of(emit.fx.target(*args, dtype=dtype, device=torch.device("cpu"))))


def _frequencies(is_half: bool, emit: Node, n: Scalar, d: Scalar = 1) -> Value:
    def frequency(k: Expr, n: Expr, d: Expr) -> Expr:
        return (k if is_half else select(2 * k < n, k, k - n)) / (n * d)

    size = emit.dim(n)
    args = emit.arange(size // 2 + 1 if is_half else size), size, d
    return emit.map(frequency, *(emit.tensor(arg, "float64") for arg in args))


translates("fft_fftfreq")(partial(_frequencies, False))
translates("fft_rfftfreq")(partial(_frequencies, True))


def _with_parts(emit: Node, x: Value | Complex) -> Value:
    """Return a tensor with a first axis for its parts, of which a real one has one."""
    return selecting.stacked(emit, [*map(emit.tensor, x if isinstance(x, Complex) else [x])], 0)


def _result(emit: Node, x: Value) -> Value:
    """Return a tensor whose first axis has its parts, as PyTorch's translations hold it."""
    return emit.squeeze(x, 0) if shape_of(x)[0] == 1 else emit.move_axis(x, 0, -1)


def _along(
    emit: Node, x: Value, dim: int, inverse: bool, count: Dim | None = None, real: Dim | None = None
) -> Value:
    """Transform one axis of a tensor with parts. Keep `count` bins, or give `real` real points."""
    signal = emit.move_axis(emit.move_axis(x, dim + 1, -1), 0, -2)
    if real is None:
        n = shape_of(signal)[-1]
        signal = fourier.transform(emit, signal, n, n if count is None else count, inverse)
    else:
        signal = fourier.to_real(emit, signal, real)
    return emit.move_axis(emit.move_axis(signal, -2, 0), -1, dim + 1)


def _scaled(emit: Node, x: Value, normalization: int, n: Dim) -> Value:
    if not normalization:
        return x
    size = emit.number(n, "float64")
    factor = emit.map(lambda n: 1 / (apply("sqrt", n) if normalization == _BY_ROOT else n), size)
    return emit(ew.multiply(x, emit.tensor(factor)))


def _finished(
    emit: Node, x: Value, normalization: int, shape: Sequence[Dim], dim: Sequence[int]
) -> Value:
    return _result(emit, _scaled(emit, x, normalization, ix.product(shape[d + 1] for d in dim)))


@on_complex("_fft_c2c")
def _complex_to_complex(
    emit: Node, z: Complex, dim: Sequence[int], normalization: int, forward: bool
) -> Value:
    x = _with_parts(emit, z)
    for d in reversed(dim):
        x = _along(emit, x, d, not forward)
    return _finished(emit, x, normalization, shape_of(x), dim)


@on_complex("_fft_r2c")
def _real_to_complex(
    emit: Node, x: Value, dim: Sequence[int], normalization: int, onesided: bool
) -> Value:
    shape = shape_of(x := _with_parts(emit, x))
    x = _along(emit, x, dim[-1], False, shape[dim[-1] + 1] // 2 + 1 if onesided else None)
    for d in dim[:-1]:
        x = _along(emit, x, d, False)
    return _finished(emit, x, normalization, shape, dim)


@on_complex("_fft_c2r")
def _complex_to_real(
    emit: Node, z: Complex, dim: Sequence[int], normalization: int, last_dim_size: Scalar
) -> Value:
    x = _with_parts(emit, z)
    for d in dim[:-1]:
        x = _along(emit, x, d, True)
    x = _along(emit, x, dim[-1], True, real=emit.dim(last_dim_size))
    return _finished(emit, x, normalization, shape_of(x), dim)


def _centred(emit: Node, window: Value | Complex | None, size: int | None, n: int) -> Value:
    """Return a window in the middle of `n` points. By default it has `size` ones."""
    require(not isinstance(window, Complex), "Its window must be real.")
    taps = (
        emit.tensor(window)
        if isinstance(window, Value)
        else emit.expand(emit.tensor(1), [size or n])
    )
    spare = n - shape_of(taps)[0]
    return emit(movement.pad(taps, before=(spare // 2,), after=(spare - spare // 2,)))


@on_complex("stft")
def _stft(
    emit: Node,
    x: Value | Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | Complex | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Value:
    """Translate the form that `torch.stft` calls, once it has padded the signal."""
    require(not align_to_window, "It cannot align to the window. Pad the signal instead.")
    taps, hop = _centred(emit, window, win_length, n_fft), hop_length or n_fft // 4
    frames = fourier.frames(emit, _with_parts(emit, x), n_fft, hop, taps)
    is_half = isinstance(x, Value) if onesided is None else onesided
    spectra = _along(emit, frames, rank_of(frames) - 2, False, n_fft // 2 + 1 if is_half else None)
    return _result(
        emit, emit.move_axis(_scaled(emit, spectra, _BY_ROOT * normalized, n_fft), -1, -2)
    )


@on_complex("istft")
def _istft(
    emit: Node,
    z: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | Complex | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Scalar | None = None,
    return_complex: bool = False,
) -> Value:
    taps, hop = _centred(emit, window, win_length, n_fft), hop_length or n_fft // 4
    spectra = emit.move_axis(_with_parts(emit, z), -1, -2)
    frames = _along(
        emit, spectra, rank_of(spectra) - 2, True, real=None if return_complex else n_fft
    )
    weights = _scaled(emit, taps, _BY_ROOT if normalized else _BY_LENGTH, n_fft)
    count, start = shape_of(frames)[-2], n_fft // 2 * center
    whole = n_fft + hop * (count - 1) - start
    wanted = whole - start if length is None else emit.dim(length)
    size = ix.maximum(ix.minimum(wanted, whole), 0)

    def summed(pieces: Value) -> Value:
        return emit.slice(emit(overlap_add(pieces, step=hop)), -1, start, size)

    envelope = summed(emit.expand(emit(ew.multiply(taps, taps)), [count, n_fft]))
    is_weak = emit(ew.less(envelope, emit.tensor(_LEAST_ENVELOPE)))
    weak = emit(reductions.reduce(emit.cast(is_weak, "int32"), combine="add", axes=(0,)))
    emit.check(weak, "Its windows do not cover the signal")
    signal = emit(ew.divide(summed(emit(ew.multiply(frames, weights))), envelope))
    return _result(emit, emit.relabelled(signal, (*shape_of(signal)[:-1], wanted)))

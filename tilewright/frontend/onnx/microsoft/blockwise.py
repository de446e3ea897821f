"""Translates ONNX Runtime's products and lookups by weights that are quantised in blocks."""

import math

import numpy as np

from tilewright.frontend import packing
from tilewright.frontend.emitter import dtype_of, like, shape_of
from tilewright.frontend.narrow import Narrow
from tilewright.frontend.onnx.microsoft.fused import plus
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.packing import known, spread
from tilewright.ir.graph import Constant, Value
from tilewright.ops import movement
from tilewright.ops.shapes import axis_number, require

_INT8_LEVEL = 4  # the `accuracy_level` that lets the input be rounded to 8 bits
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# The quantiles of a normal distribution, from the QLoRA paper (arXiv 2305.14314, appendix E).
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip
_LEVELS = ((*_FP4, *(-level for level in _FP4)), _NF4)  # by `quant_type`


def _require_sizes(**arrays: tuple[np.ndarray, int]) -> None:
    """Refuse an input, by its name, unless it has the given number of elements."""
    for name, (array, size) in arrays.items():
        require(
            array.size == size,
            f"Its {name} has {array.size} elements, and its other sizes call for {size}. "
            "Quantise the model again.",
        )


def _zero_points(given: Value | None, shape: tuple[int, ...], bits: int) -> np.ndarray:
    """Return a zero point for each scale. Those in bytes are packed as the codes are."""
    if given is None:
        return np.array(2 ** (bits - 1), np.uint8)
    zeros = known(given, "zero_points")
    stored = (*shape[:-1], -(-shape[-1] * bits // 8)) if zeros.dtype == np.uint8 else shape
    _require_sizes(zero_points=(zeros, math.prod(stored)))
    zeros = zeros.reshape(stored)
    return spread(zeros, bits)[..., : shape[-1]] if zeros.dtype == np.uint8 else zeros


def _zero_product(emit: Node, x: Value, depth: int, columns: int) -> Value:
    """Return the product of `x` by a matrix of zeros."""
    *rows, _ = shape = (*shape_of(x)[:-1], depth)
    fits = shape_of(emit.conformed(x, shape)) == shape
    require(fits, f"Its input is {list(shape_of(x))}, and K is {depth}. Export it again.")
    return emit.expand(like(0, x), [*rows, columns])


def MatMulNBits(
    emit: Node,
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    require(not weight_prepacked, "Its weights are laid out for a GPU. Export it for the CPU.")
    require(
        min(K, N) >= 0 and block_size > 0, "K and N must not be negative, nor block_size below 1."
    )
    octets, factors, groups = known(weights, "B"), known(scales, "scales"), -(-K // block_size)
    if not octets.size:  # a projection that was left out
        return plus(emit, _zero_product(emit, x, K, N), bias)
    codes = spread(octets.ravel(), bits)
    _require_sizes(B=(codes, N * groups * block_size), scales=(factors, N * groups))
    codes = codes.reshape(N, -1)[:, :K]
    zeros, rows = _zero_points(zero_points, (N, groups), bits), emit.widened(x)
    if g_idx:  # each row names its group, so the rows and the input are sorted by that
        named = known(g_idx, "g_idx").ravel()[:K]
        order = np.argsort(named, kind="stable")
        is_even = np.array_equal(named[order], np.arange(K) // block_size)
        require(is_even, "Its g_idx makes groups of different sizes. Export it without one.")
        codes, rows = codes[:, order], emit(movement.gather(rows, Constant(order), axis=-1))
    parts = codes.T, factors.reshape(N, -1).T, zeros.T
    matrix = packing.tensor(emit, *parts, 0, block_size, bits, (), accuracy_level == _INT8_LEVEL)
    total = plus(emit, emit.matmul(rows, matrix), bias and emit.widened(bias))
    return emit.cast(total, dtype_of(x))


def MatMulBnb4(
    emit: Node,
    x: Value,
    weights: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    require(transB, "With transB=0 it is a backward pass. Export the model for inference.")
    require(quant_type in (0, 1), f"{quant_type} is no quant_type. Use 0 for FP4, or 1 for NF4.")
    require(
        min(K, N) >= 0 and block_size > 0, "K and N must not be negative, nor block_size below 1."
    )
    if not N * K:
        return _zero_product(emit, x, K, N)
    counts = -(-N * K // 2), -(-N * K // block_size)
    octets = known(weights, "B").ravel()[: counts[0]]
    factors = known(absmax, "absmax").ravel()[: counts[1]]
    _require_sizes(B=(octets, counts[0]), absmax=(factors, counts[1]))
    # The first code is in the high bits, and blocks run on from one row into the next.
    pairs = spread(octets[:, None], 4)[:, ::-1]
    codes, block = pairs.ravel()[: N * K].reshape(N, K), math.gcd(K, block_size)
    scales = factors[np.arange(0, N * K, block) // block_size]
    parts = codes.T, scales.reshape(N, -1).T, np.zeros((), np.uint8)
    matrix = packing.tensor(emit, *parts, 0, block, 4, _LEVELS[quant_type])
    return emit.cast(emit.matmul(emit.widened(x), matrix), dtype_of(x))


def GatherBlockQuantized(
    emit: Node,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    factors, codes = known(scales, "scales"), known(data, "data")
    along = axis_number(quantize_axis, codes.ndim)
    if isinstance(data, Narrow):
        zeros = known(zero_points, "zero_points") if zero_points else np.zeros(())
        table = packing.dequantized(emit, data, factors, zeros, along, block_size)
    else:
        codes, zeros = spread(codes, bits), _zero_points(zero_points, factors.shape, bits)
        table = packing.tensor(emit, codes, factors, zeros, along, block_size, bits)
    rows = emit(movement.gather(table, indices, axis=axis_number(gather_axis, codes.ndim)))
    return emit.cast(rows, dtype_of(scales))

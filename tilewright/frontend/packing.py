"""Imports weights that are quantised in blocks, as packed matrices."""

import math

import numpy as np

from tilewright.base.dtypes import limits_of
from tilewright.frontend.emitter import Emitter, dtype_of
from tilewright.frontend.narrow import held
from tilewright.ir.graph import Constant, Value
from tilewright.ops import packed
from tilewright.ops.shapes import replaced, require


def known(value: Value, name: str) -> np.ndarray:
    value = held(value)
    require(isinstance(value, Constant), f"Its {name} must be a constant. Export it as a weight.")
    assert isinstance(value, Constant)
    return value.data


def spread(data: np.ndarray, bits: int) -> np.ndarray:
    """Return the codes in the bytes of the last axis, each in a byte, the lowest bits first."""
    require(bits in (2, 4, 8), f"Weights of {bits} bits are not supported. Use 2, 4 or 8.")
    codes = np.empty((*data.shape, 8 // bits), np.uint8)
    for n in range(8 // bits):
        np.bitwise_and(data >> (bits * n), 2**bits - 1, out=codes[..., n])
    return codes.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def dequantized(
    emit: Emitter, x: Value, scales: np.ndarray, zeros: np.ndarray, axis: int, block: int
) -> Value:
    """Dequantise a weight in blocks. It holds integers of up to 8 bits, or float4 with no zeros."""
    data, dtype = known(x, "data"), dtype_of(x)
    if dtype == "float4_e2m1fn":
        levels = tuple(map(float, np.arange(16, dtype=np.uint8).view(dtype)))
        codes = data.astype(dtype).view(np.uint8)
        return tensor(emit, codes, scales, np.zeros((), np.uint8), axis, block, 4, levels)
    limits = limits_of(dtype)
    shift = np.uint8(-int(limits.min))  # after which no code is negative
    codes, zeros = (each.astype(data.dtype).view(np.uint8) + shift for each in (data, zeros))
    return tensor(emit, codes, scales, zeros, axis, block, limits.bits)


def tensor(
    emit: Emitter,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    axis: int,
    block: int,
    bits: int,
    levels: tuple[float, ...] = (),
    rounds_input: bool = False,
) -> Value:
    """Return a tensor in float32, given its codes and the parameters of blocks along an axis."""
    require(block > 0, f"Its block_size is {block}, and must be positive.")
    blocks = replaced(codes.shape, axis, -(-codes.shape[axis] // block))
    require(
        scales.shape == blocks and zeros.shape in ((), blocks),
        f"Weights of {list(codes.shape)} in blocks of {block} need scales and zero points of "
        f"{list(blocks)}. Quantise the model again.",
    )
    if block % (32 // bits) or not codes.size:  # such a block fills no whole words
        at = np.arange(codes.shape[axis]) // block
        scales, zeros = (np.broadcast_to(x, blocks).astype("float32") for x in (scales, zeros))
        values = np.array(levels, "float32")[codes] if levels else codes
        return Constant((values - zeros.take(at, axis)) * scales.take(at, axis))
    depth, others = codes.shape[axis], replaced(codes.shape, axis)
    form = packed.Format(bits, depth, math.prod(others), block, levels, rounds_input)
    codes, scales, zeros = (
        np.moveaxis(x, axis, -1).reshape(form.columns, -1) if x.ndim else x
        for x in (codes, scales, zeros)
    )
    matrix = emit.builder.emit(packed.unpack(*packed.pack(codes, scales, zeros, form), form=form))
    return emit.move_axis(emit.reshape(matrix, [depth, *others]), 0, axis)

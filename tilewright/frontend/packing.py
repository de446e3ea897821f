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
    """Return a weight in float32, given it in integers of up to 8 bits or, unshifted, in float4."""
    data, dtype = known(x, "data"), dtype_of(x)
    if dtype == "float4_e2m1fn":
        levels = tuple(map(float, np.arange(16, dtype=np.uint8).view(dtype)))
        codes = data.astype(dtype).view(np.uint8)
        return tensor(emit, codes, scales, np.zeros((), np.uint8), axis, block, 4, levels)
    limits = limits_of(dtype)
    shift = np.uint8(-int(limits.min))  # after which no code is negative
    codes, zeros = (each.astype(data.dtype).view(np.uint8) + shift for each in (data, zeros))
    return tensor(emit, codes, scales, zeros, axis, block, limits.bits)


def matrix(
    emit: Emitter,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    block: int,
    form: packed.Format,
) -> Value:
    """Return a matrix in float32, given a row of codes for each of its columns.

    `scales` and `zeros` have an entry for each block of a row. One zero point may serve them all.
    """
    groups = -(-form.depth // block)
    fits = scales.shape == (form.columns, groups) and zeros.shape in ((), scales.shape)
    require(fits, f"Its scales do not fit {form.depth}×{form.columns} in blocks of {block}.")
    if codes.shape[1] != groups * block:
        codes = np.pad(codes, [(0, 0), (0, groups * block - codes.shape[1])])
    blocks = codes.reshape(form.columns, groups, block)
    if block % (32 // form.bits) or not codes.size:  # such a block fills no whole words
        values = np.array(form.levels, "float32")[blocks] if form.levels else blocks
        floats = (values - zeros[..., None].astype("float32")) * scales[..., None].astype("float32")
        return Constant(floats.reshape(codes.shape)[:, : form.depth].T)
    return emit.builder.emit(
        packed.unpack(*packed.pack(blocks, scales, zeros, form.bits), form=form)
    )


def tensor(
    emit: Emitter,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    axis: int,
    block: int,
    bits: int,
    levels: tuple[float, ...] = (),
) -> Value:
    """Return a tensor in float32, given its codes and the parameters of blocks along an axis."""

    def by_column(array: np.ndarray) -> np.ndarray:
        if not array.ndim:
            return array
        moved = np.moveaxis(array, axis, -1)
        return moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])

    require(block > 0, f"Its block_size is {block}, and must be positive.")
    blocks = replaced(codes.shape, axis, -(-codes.shape[axis] // block))
    require(
        scales.shape == blocks and zeros.shape in ((), blocks),
        f"Weights of {list(codes.shape)} in blocks of {block} need scales and zero points of "
        f"{list(blocks)}. Quantise the model again.",
    )
    rows, others = by_column(codes), replaced(codes.shape, axis)
    form = packed.Format(bits, rows.shape[1], len(rows), levels)
    whole = matrix(emit, rows, by_column(scales), by_column(zeros), block, form)
    return emit.move_axis(emit.reshape(whole, [form.depth, *others]), 0, axis)

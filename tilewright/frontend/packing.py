"""Imports weights that are quantised in blocks, as packed matrices."""

from dataclasses import dataclass

import numpy as np

from tilewright.frontend.emitter import Emitter
from tilewright.ir.graph import Constant, Value
from tilewright.ops import packed
from tilewright.ops.shapes import require


@dataclass(frozen=True, eq=False)
class Codes(Constant):
    """Holds integers of fewer than 8 bits, each in a byte. Only dequantising may read them."""

    bits: int


def known(value: Value, name: str) -> np.ndarray:
    require(isinstance(value, Constant), f"Its {name} must be a constant. Export it as a weight.")
    assert isinstance(value, Constant)
    return value.data


def spread(data: np.ndarray, bits: int) -> np.ndarray:
    """Return the codes in the bytes of the last axis, each in a byte, the lowest bits first."""
    require(bits in (2, 4, 8), f"Weights of {bits} bits are not supported. Use 2, 4 or 8.")
    codes = np.empty((*data.shape, 8 // bits), np.uint8)
    for n in range(8 // bits):
        np.bitwise_and(data >> (bits * n), 2**bits - 1, out=codes[..., n])
    return codes.reshape(*data.shape[:-1], -1)


def unsigned(codes: Constant, zeros: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return codes and their zero points, both moved so that no code is negative."""
    shift = np.uint8(2 ** (bits - 1) if codes.data.dtype == np.int8 else 0)
    return codes.data.view(np.uint8) + shift, zeros.astype(codes.data.dtype).view(np.uint8) + shift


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
) -> Value:
    """Return a tensor in float32, given its codes and the parameters of blocks along an axis."""

    def by_column(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]) if array.ndim else array

    rows, others = by_column(codes), np.delete(codes.shape, axis).tolist()
    form = packed.Format(bits, rows.shape[1], len(rows))
    whole = matrix(emit, rows, by_column(scales), by_column(zeros), block, form)
    return emit.move_axis(emit.reshape(whole, [form.depth, *others]), 0, axis)

"""These operators read weights of 2, 4 or 8 bits, with a scale and a zero point for each group.

A matrix is stored in panels of 32 columns. A 32-bit word holds several rows of one column: each
of its bytes has every fourth, so one shift and one mask give four neighbouring rows as bytes.
Every operator reads that one layout, so a weight that serves both a lookup and a product, or both
a token and a prompt, is stored once.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, cast, const, select
from tilewright.ir.graph import Constant
from tilewright.ir.index import Dim
from tilewright.ir.matrix import CODES_SUMMED
from tilewright.ir.te import Tensor
from tilewright.ops.movement import position
from tilewright.ops.shapes import operator

PANEL = 32
_BYTES = 4  # in a word


@dataclass(frozen=True)
class Format:
    """The sizes of a packed matrix, and the meaning of its codes."""

    bits: int
    depth: int
    columns: int
    group: int  # the rows of a column that share a scale and a zero point
    levels: tuple[float, ...] = ()  # what each code stands for, if not itself
    rounds_input: bool = False  # its file lets a product round the other operand to 8 bits

    @property
    def fields(self) -> int:
        """Return how many codes a byte holds."""
        return 8 // self.bits

    @property
    def groups(self) -> int:
        return -(-self.depth // self.group)

    @property
    def input_block(self) -> int | None:
        """Return how many rounded inputs share a scale, if `integer_matmul` takes this matrix."""
        block = min(self.group, CODES_SUMMED)
        fits = self.bits <= 4 and self.group % block == 0 and not self.levels
        return block if fits and self.groups * self.group > block else None


def pack(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, form: Format
) -> tuple[Constant, Constant, Constant]:
    """Return the words, scales and zero points of a matrix, given each of them transposed.

    Words lie by panel, group, word and column, and the others by panel, group and column. Zero
    points that are all equal become one number.
    """

    def in_panels(array: np.ndarray) -> Constant:
        whole = np.pad(array, [(0, -len(array) % PANEL), *[(0, 0)] * (array.ndim - 1)])
        panels = whole.reshape(-1, PANEL, *array.shape[1:])
        return Constant(np.ascontiguousarray(np.moveaxis(panels, 1, -1)))

    whole = np.zeros((form.columns, form.groups * form.group), np.uint8)
    whole[:, : form.depth] = codes.reshape(form.columns, -1)
    fours = whole.reshape(form.columns, form.groups, -1).view("<u4")
    fields = (fours[..., n :: form.fields] << (form.bits * n) for n in range(form.fields))
    is_uniform = np.all(zeros == zeros.flat[0])
    zero = Constant(np.asarray(zeros.flat[0])) if is_uniform else in_panels(zeros)
    return in_panels(functools.reduce(np.bitwise_or, fields)), in_panels(scales), zero


def _weight(matrix: Sequence[Tensor], form: Format, at: Sequence[Dim], row: Dim) -> Expr:
    """Return the weight in one row of the word `at` a panel, group, word and column."""
    (words, *parameters), (panel, group, _, column) = matrix, at
    shift = te.index(row // _BYTES * form.bits + row % _BYTES * 8, words.dtype)
    code = cast(apply("and", apply("shr", words[at], shift), 2**form.bits - 1), "int32")
    scale, zero = (cast(x[(panel, group, column)[: x.rank]], "float32") for x in parameters)
    if form.levels:
        return _level(code, form.levels) * scale
    return apply("fma", cast(code, "float32"), scale, -zero * scale)


def _level(code: Expr, levels: Sequence[float]) -> Expr:
    each: list[Expr] = [const(level, "float32") for level in levels]
    for bit in range(len(levels).bit_length() - 1):
        is_even = apply("eq", apply("and", code, 1 << bit), 0)
        each = [select(is_even, *pair) for pair in zip(each[::2], each[1::2], strict=True)]
    return each[0]


def _element(matrix: Sequence[Tensor], form: Format, row: Dim, column: Dim) -> Expr:
    count, each = matrix[0].shape[2], form.fields * _BYTES
    at = column // PANEL, row // each // count, row // each % count, column % PANEL
    return _weight(matrix, form, at, row % each)


@operator
def unpack(*matrix: Tensor, form: Format) -> Tensor:
    """Return a packed matrix as floats. A pass moves this into the products and lookups of it."""
    shape = form.depth, form.columns
    return te.compute(shape, lambda row, column: _element(matrix, form, row, column), "unpack")


@operator
def packed_columns(indices: Tensor, *matrix: Tensor, form: Format) -> Tensor:
    def element(*at: Dim) -> Expr:
        return _element(matrix, form, at[-1], position(indices[at[:-1]], form.columns))

    return te.compute((*indices.shape, form.depth), element, "gather")


@operator
def packed_matmul(x: Tensor, *matrix: Tensor, form: Format) -> Tensor:
    """Multiply floats by a packed matrix. The result has a dimension for the panels."""
    panels, groups, count, _ = matrix[0].shape
    group, word, k = te.axis(groups, "group"), te.axis(count, "word"), te.axis(32 // form.bits)

    def element(*at: Dim) -> Expr:
        *row, panel, column = at
        weight = _weight(matrix, form, (panel, group, word, column), k)
        term = x[(*row, (group * count + word) * k.extent + k)] * weight
        return te.reduce("add", [group, word, k], term)

    return te.compute((*x.shape[:-1], panels, PANEL), element, "matmul")


@operator
def block_offsets(whole: Tensor, scales: Tensor, *, factor: float) -> Tensor:
    """Return the sum of each block of a rounded input, in floats and times a factor."""
    k = te.axis(whole.shape[-1])

    def element(*at: Dim) -> Expr:
        total = te.reduce("add", [k], cast(whole[(*at[:-1], k)], "int32"))
        return cast(total, "float32") * scales[at] * factor

    return te.compute(scales.shape, element, "row_scales")


@operator
def integer_matmul(
    whole: Tensor,
    block_scales: Tensor,
    offsets: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    form: Format,
) -> Tensor:
    """Multiply bytes, which lie by group and block, by a packed matrix. Each block's sum is exact.

    `offsets` are the blocks' negated sums. Without `zeros`, they are multiplied by the zero point.
    """
    *rows, groups, blocks, length = whole.shape
    word, field = te.axis(length // _BYTES // form.fields, "word"), te.axis(form.fields, "field")
    group, block, byte = te.axis(groups, "group"), te.axis(blocks, "block"), te.axis(_BYTES)

    def block_sum(*at: Dim) -> Expr:
        *row, panel, group, block, column = at
        own = words[panel, group, block * word.extent + word, column]
        moved = apply("shr", own, te.index(field * form.bits, own.dtype))
        codes = apply("and", moved, (2**form.bits - 1) * 0x01010101)
        code = cast(apply("shr", codes, te.index(8 * byte, own.dtype)), "uint8")
        x = whole[(*row, group, block, (word * form.fields + field) * _BYTES + byte)]
        return te.reduce("add", [word, field, byte], cast(x, "int32") * cast(code, "int32"))

    sums = te.compute((*rows, words.shape[0], groups, blocks, PANEL), block_sum, "sums")

    def element(*at: Dim) -> Expr:
        *row, panel, column = at
        scale, offset = (each[(*row, group, block, 0)] for each in (block_scales, offsets))
        shift = offset if zeros is None else offset * cast(zeros[panel, group, column], "float32")
        own = cast(sums[(*row, panel, group, block, column)], "float32")
        term = apply("fma", own, scale, shift) * cast(scales[panel, group, column], "float32")
        return te.reduce("add", [group, block], term)

    return te.compute((*rows, words.shape[0], PANEL), element, "matmul")

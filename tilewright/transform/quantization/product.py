"""The quantised product, which serves int8 files, packed blocks and precision variants alike.

It multiplies the codes of its operands. Zero points and scales are applied to the sums:

    Σ s(x - a) · t(w - b) = s·t · (Σ x·w - a·Σ (w - b) - b·Σ x)

It is emitted as ordinary operators, and its rows keep the dimensions that they have in the model.
"""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tilewright.base.dtypes import INTEGERS
from tilewright.ir import BlockBuilder, Constant
from tilewright.ir import index as ix
from tilewright.ir.folding import LARGEST_FOLD, fold
from tilewright.ir.graph import Call, Value, tensor_type
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, packed, quantized, reductions

_LARGEST_TERM = 255 * 255  # in a sum of products of bytes
LONGEST_SUM = 2**31 // _LARGEST_TERM  # more such terms could overflow an int32
_MOST_FLOAT_TAPS = 2**22 // _LARGEST_TERM  # so many terms sum to what `to_integers` can take
NO_ZERO, NO_BIAS = (Constant(np.zeros((), dtype)) for dtype in ("int8", "float32"))


@dataclass(frozen=True)
class Quantized:
    """An operand of a product, which stands for (codes - zero) · scale. Codes may be floats.

    The scale and the zero point broadcast against the codes, and do not vary along a sum. Those of
    a packed matrix do: `form` gives its bits and groups, and `packed.pack` its layout.
    """

    codes: Value
    scale: Value | None = None
    zero: Value = NO_ZERO
    form: packed.Format | None = None


def folded(builder: BlockBuilder, call: Call) -> Value:
    """Emit a call, or return its result as a constant if that is known at build time."""
    known = fold(call, LARGEST_FOLD)
    return known[0] if known else builder.emit(call)


class Product:
    """Emits a call of `matmul` or `conv` again, for quantised operands.

    With `any_magnitude`, scales may be huge or denormal, so they are applied one after the other.
    Without it they become one factor, which `fold_scales` merges with the next layer's.
    """

    def __init__(self, builder: BlockBuilder, call: Call, any_magnitude: bool = False) -> None:
        self.builder, self.call, self.any_magnitude = builder, call, any_magnitude
        # Padding and strides leave a convolution's window once they are applied to its input.
        self.window: linear.Window | None = call.attrs.get("window")
        shape, self.groups = tensor_type(call.args[1]).shape, call.attrs.get("groups", 1)
        self.is_depthwise = self.groups != 1 and shape[1] == 1
        # These are the weights' axes that the sum runs over, counted from the last.
        self.summed = tuple(range(1 - len(shape), 0)) if self.window else (-min(len(shape), 2),)
        self.depth = ix.product(shape[d] for d in self.summed)

    def multiply(self, left: Quantized, right: Quantized) -> Value:
        """Return the product in float32, or in int32 if both operands are unscaled integers."""
        if right.form:
            return self._by_packed(left, right)
        scales = list(filter(None, (left.scale, right.scale and self._by_column(right.scale))))
        sums = self._sums(left, right)
        if not scales:
            return sums
        if self.any_magnitude:
            return reduce(self._times, reversed(scales), self.cast(sums, "float32"))
        return self.emit(quantized.rescale(sums, reduce(self._times, scales), NO_BIAS))

    def can_correct_for(self, right: Quantized) -> bool:
        """Return whether weights are constant, with a zero point that can leave the sums."""
        if not (isinstance(right.codes, Constant) and isinstance(right.zero, Constant)):
            return False
        return self.groups == 1 or not _signed(right)[1].any()

    def _sums(self, left: Quantized, right: Quantized) -> Value:
        """Return Σ (x - a)(w - b), which is exact for integers."""
        dtype = "int32" if tensor_type(left.codes).dtype in INTEGERS else "float32"
        if self.is_depthwise and ix.upper(self.depth) <= _MOST_FLOAT_TAPS:
            # Channels that stay apart have no use for a dot product, and FMA is exact on these.
            left = replace(left, codes=self.padded(left.codes, left.zero))
            sums = self._contracted(*self._centred(left, right, dtype="float32"), dtype="float32")
            return self.emit(quantized.to_integers(sums))
        if not self.can_correct_for(right):
            return self._contracted(*self._centred(left, right, dtype="int16"), dtype=dtype)
        weights, zero = _signed(right)
        zero = zero.astype(dtype)
        x = left.codes if left.zero is NO_ZERO else self.padded(left.codes, left.zero)
        sums = self._contracted(x, weights, dtype=dtype)
        if left.zero is not NO_ZERO:
            totals = weights.data.sum(self.summed, np.int32, keepdims=True)
            sums = self._plus_columns(sums, left.zero, zero * self.depth - totals)
        if zero.any():
            axis = 1 if self.window else len(tensor_type(x).shape) - 1
            rows = self.emit(reductions.reduce(self.cast(x, dtype), combine="add", axes=(axis,)))
            rows = self.emit(linear.sum_pool(rows, window=self.window)) if self.window else rows
            sums = self.emit(ew.subtract(sums, self._times(rows, self._by_column(Constant(zero)))))
        return sums

    def _plus_columns(self, sums: Value, zero: Value, totals: np.ndarray) -> Value:
        """Add each row's zero point times each column's total. A float zero point gives floats."""
        if tensor_type(zero).dtype in INTEGERS:
            offsets = self._times(self.cast(zero, "int32"), self._by_column(Constant(totals)))
            return self.emit(ew.add(sums, offsets))
        columns = self._by_column(Constant(totals.astype("float32").ravel()))
        return self.emit(quantized.rescale(columns, zero, self.cast(sums, "float32")))

    def _by_packed(self, left: Quantized, right: Quantized) -> Value:
        """Multiply floats, or bytes that have a scale for each block, by a packed matrix."""
        form, rows = right.form, tensor_type(self.call.args[0]).shape[:-1]
        assert form and right.scale
        matrix = [right.codes, right.scale, right.zero]
        if left.scale:
            factor = -1.0
            if isinstance(right.zero, Constant) and not right.zero.data.ndim:
                factor, matrix = -float(right.zero.data), matrix[:2]  # the offsets hold it
            offsets = self.emit(packed.block_offsets(left.codes, left.scale, factor=factor))
            call = packed.integer_matmul(left.codes, left.scale, offsets, *matrix, form=form)
        else:
            call = packed.packed_matmul(self.in_whole_groups(left.codes, form), *matrix, form=form)
        columns = form.columns + -form.columns % packed.PANEL
        flat = self.emit(movement.reshape(self.emit(call), shape=(*rows, columns)))
        return self.emit(movement.slice_(flat, axis=len(rows), start=0, size=form.columns))

    def in_whole_groups(self, x: Value, form: packed.Format) -> Value:
        """Return the input in float32, padded with zeros to the rows that a packed matrix has."""
        x, none = self.cast(x, "float32"), (0,) * len(tensor_type(x).shape)
        after = *none[1:], -form.depth % form.group
        return self.emit(movement.pad(x, before=none, after=after)) if any(after) else x

    def padded(self, x: Value, zero: Value) -> Value:
        """Return the input with a convolution's padding, which is filled with its zero point."""
        if not (window := self.window) or not any((*window.before, *window.after)):
            return x
        none = (0,) * len(window.size)
        self.window = replace(window, before=none, after=none)
        sides = {"before": (0, 0, *window.before), "after": (0, 0, *window.after)}
        if zero is NO_ZERO:
            return self.emit(movement.pad(x, **sides))
        return self.emit(quantized.pad_with(x, zero, **sides))

    def emit(self, call: Call) -> Value:
        return folded(self.builder, call)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if tensor_type(x).dtype == dtype else self.emit(ew.cast(x, dtype=dtype))

    def _times(self, a: Value, b: Value) -> Value:
        return self.emit(ew.multiply(a, b))

    def _centred(self, *operands: Quantized, dtype: str) -> list[Value]:
        return [self.emit(quantized.centre(x.codes, x.zero, dtype=dtype)) for x in operands]

    def _contracted(self, *operands: Value, dtype: str) -> Value:
        attrs = {"window": self.window, "groups": self.groups} if self.window else {}
        return self.emit(Call(self.call.op, operands, {**attrs, "dtype": dtype}))

    def _by_column(self, parameter: Value) -> Value:
        """Reshape a tensor with a value for each column of weights, to broadcast with the sums."""
        shape = tensor_type(parameter).shape
        if self.window and shape:
            shape = (ix.product(shape), *[1] * len(self.window.size))
        return self.emit(movement.reshape(parameter, shape=shape))


def _signed(weights: Quantized) -> tuple[Constant, np.ndarray]:
    """Return constant codes and their zero point, with unsigned bytes moved down to lie around 0.

    Codes of 7 bits move by 64, which gives them headroom. All others move by 128.
    """
    codes, zero = weights.codes, weights.zero
    assert isinstance(codes, Constant) and isinstance(zero, Constant)
    if codes.data.dtype != np.uint8:
        return codes, zero.data
    middle = 64 if max(codes.data.max(initial=0), zero.data.max(initial=0)) < 128 else 128
    return Constant(np.asarray(codes.data - middle).view(np.int8)), zero.data.astype(int) - middle

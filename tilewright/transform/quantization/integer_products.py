"""These passes make products of quantised tensors multiply the bytes themselves.

Weights become signed, and the zero points are taken out of the sums, which stay exact:

    Σ (x - a)(w - b) = Σ x·w - a·Σ (w - b) - b·Σ x
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilewright.base.dtypes import BYTES
from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Call, Value, tensor_type
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, quantized, reductions
from tilewright.transform.quantization.late_decoding import folded

_LARGEST_TERM = 255 * 255
_LONGEST_SUM = 2**31 // _LARGEST_TERM  # a longer one could overflow, which floats would not
_MOST_FLOAT_TAPS = 2**22 // _LARGEST_TERM  # so many terms sum to what `to_integers` can take
NO_BIAS = Constant(np.zeros((), "float32"))


@dataclass(frozen=True)
class _Operand:
    values: Value
    zero: Value
    scale: Value | None = None


def multiply_integers(module: IRModule) -> IRModule:
    return rewrite(module, _on_integers)


def _on_integers(builder: BlockBuilder, binding: Binding) -> Value | None:
    call = binding.node
    if not (isinstance(call, Call) and call.op in (linear.matmul, linear.conv)):
        return None
    product = _Product(builder, call)
    left, right = product.operand(0), product.operand(1)
    if right is None:
        return None
    builder.origin = (*(name for x in call.args for name in builder.origin_of(x)), *builder.origin)
    if right.scale is None:
        return product.integer_sums(left, right) if left else None
    scale = product.by_column(right.scale)
    if left and left.scale and ix.upper(product.depth) <= _LONGEST_SUM:
        sums, scale = (
            product.integer_sums(left, right),
            product.emit(ew.multiply(left.scale, scale)),
        )
    elif product.has_plain_weights(right) and not product.is_depthwise:
        sums = product.raw_sums(call.args[0], None, right)
    else:
        return None
    return builder.emit(quantized.rescale(sums, scale, NO_BIAS))


class _Product:
    def __init__(self, builder: BlockBuilder, call: Call) -> None:
        self.builder, self.call, self.emit = builder, call, partial(folded, builder)
        self.is_conv, shape = call.op is linear.conv, tensor_type(call.args[1]).shape
        self.is_depthwise = self.is_conv and shape[1] == 1 and call.attrs["groups"] != 1
        # These are the weights' axes that the sum runs over, counted from the last.
        self.summed = tuple(range(1 - len(shape), 0)) if self.is_conv else (-min(len(shape), 2),)
        self.depth = ix.product(shape[d] for d in self.summed)

    def operand(self, side: int) -> _Operand | None:
        """Return an argument's bytes and parameters, if those are the same all along a sum."""
        match self.builder.node_of(self.call.args[side]):
            case Call(quantized.dequantize, (values, scale, zero)):
                found, parameters = _Operand(values, zero, scale), [scale, zero]
            case Call(quantized.centre, (values, zero)):
                found, parameters = _Operand(values, zero), [zero]
            case _:
                return None
        kinds = [tensor_type(each) for each in (values, *self.call.args)]
        if kinds[0].dtype not in BYTES or min(len(kind.shape) for kind in kinds) < 2:
            return None
        fixed = self.summed if side else range(-len(kinds[0].shape), 0) if self.is_conv else (-1,)
        shapes = [tensor_type(each).shape for each in parameters]
        varies = any(shape[d] != 1 for shape in shapes for d in fixed if -d <= len(shape))
        return None if varies or kinds[0].shape != kinds[1 + side].shape else found

    def by_column(self, parameter: Value) -> Value:
        """Return something that has one value for each column of weights, shaped for the result."""
        shape = tensor_type(parameter).shape
        if self.is_conv and shape:
            shape = (ix.product(shape), *[1] * (len(self.summed) - 1))
        return self.emit(movement.reshape(parameter, shape=shape))

    def has_plain_weights(self, right: _Operand) -> bool:
        """Return whether the right operand is constant, and `raw_sums` can correct for it."""
        if not (isinstance(right.values, Constant) and isinstance(right.zero, Constant)):
            return False
        return self.call.attrs.get("groups", 1) == 1 or not _signed(right.zero).data.any()

    def integer_sums(self, left: _Operand, right: _Operand) -> Value:
        if self.is_depthwise and ix.upper(self.depth) <= _MOST_FLOAT_TAPS:
            # Channels that stay apart have no use for a dot product, and FMA is exact on these.
            x, attrs = self._padded(left.values, left.zero)
            pairs = (x, left.zero), (right.values, right.zero)
            args = (self.emit(quantized.centre(*pair, dtype="float32")) for pair in pairs)
            sums = self.emit(linear.conv(*args, window=attrs["window"], groups=attrs["groups"]))
            return self.emit(quantized.to_integers(sums))
        if self.has_plain_weights(right):
            return self.raw_sums(left.values, left.zero, right)
        each = (quantized.centre(o.values, o.zero, dtype="int16") for o in (left, right))
        attrs = {**self.call.attrs, "dtype": "int32"}
        return self.emit(Call(self.call.op, tuple(map(self.emit, each)), attrs))

    def raw_sums(self, x: Value, zero: Value | None, right: _Operand) -> Value:
        """Return the sums of constant weights with bytes that have a zero point, or with floats."""
        assert isinstance(right.values, Constant) and isinstance(right.zero, Constant)
        weights, weight_zero = _signed(right.values), _signed(right.zero)
        dtype = "int32" if zero else "float32"
        x, attrs = self._padded(x, zero) if zero else (x, dict(self.call.attrs))
        sums = self.emit(Call(self.call.op, (x, weights), {**attrs, "dtype": dtype}))
        if zero:
            totals = weights.data.sum(self.summed, np.int32, keepdims=True)
            totals -= weight_zero.data.astype(np.int32) * math.prod(
                weights.data.shape[d] for d in self.summed
            )
            wide = self.emit(ew.cast(zero, dtype=dtype))
            offsets = self.emit(ew.multiply(wide, self.by_column(Constant(-totals))))
            sums = self.emit(ew.add(sums, offsets))
        if weight_zero.data.any():
            axis = 1 if self.is_conv else len(tensor_type(x).shape) - 1
            wide = self.emit(ew.cast(x, dtype=dtype))
            rows = self.emit(reductions.reduce(wide, combine="add", axes=(axis,)))
            if self.is_conv:
                rows = self.emit(linear.sum_pool(rows, window=attrs["window"]))
            factor = self.by_column(Constant(weight_zero.data.astype(dtype)))
            sums = self.emit(ew.subtract(sums, self.emit(ew.multiply(rows, factor))))
        return sums

    def _padded(self, x: Value, zero: Value) -> tuple[Value, dict[str, object]]:
        """Return bytes padded with their zero point, and the attributes that then pad no more."""
        attrs = dict(self.call.attrs)
        if self.is_conv and any((*(window := attrs["window"]).before, *window.after)):
            sides = {"before": (0, 0, *window.before), "after": (0, 0, *window.after)}
            x, none = self.emit(quantized.pad_with(x, zero, **sides)), (0,) * len(window.size)
            attrs["window"] = replace(window, before=none, after=none)
        return x, attrs


def _signed(values: Constant) -> Constant:
    """Return bytes as int8. Unsigned ones move down by 128, as their zero point does."""
    return (
        values
        if values.data.dtype == np.int8
        else Constant(np.asarray(values.data ^ 128).view(np.int8))
    )

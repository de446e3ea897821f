"""These passes combine the scales between two quantised layers, and make them data.

What follows a product then costs one multiply-add for each operand, and no division.
"""

from dataclasses import replace
from typing import TypeGuard

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Binding, Call, Parameter, Value, tensor_type
from tilewright.ir.traverse import module_uses, rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, quantized
from tilewright.transform.quantization.product import NO_BIAS

_DEEPEST = 5  # nodes before a quantisation: both ends of a clip, a residual, a bias and the sums
_LARGEST_EXACT = 2**24  # float32 holds all whole numbers up to this


def fold_scales(module: IRModule) -> IRModule:
    uses, read_once = module_uses(module), set[Value]()

    def fold(builder: BlockBuilder, binding: Binding) -> Value | None:
        result = None
        match binding.node:
            case Call(quantized.rescale, (sums, *rest)) if floats := _as_floats(builder, sums):
                return builder.emit(quantized.rescale(floats, *rest))
            case Call(quantized.quantize, (x, Constant(scale), Constant(zero) as point)):
                if scale.dtype == np.float32 and not (scale.ndim or zero.ndim) and scale > 0:
                    folder = _Folder(builder, scale, zero, read_once)
                    divided = folder.divided(folder.unclipped(x))
                    result = divided and builder.emit(quantized.saturate(divided, point))
        if uses[binding.var] == 1:
            read_once.add(result or binding.var)
        return result

    return rewrite(module, fold)


def _as_floats(builder: BlockBuilder, sums: Value) -> Value | None:
    """Return the floats behind integer sums that were taken in float32, as depthwise ones are."""
    match builder.node_of(sums):
        case Call(quantized.to_integers, (floats,)):
            return floats
        case Call(ew.add, (x, Constant(bias))) if np.all(abs(bias.astype(float)) < _LARGEST_EXACT):
            match builder.node_of(x):
                case Call(quantized.to_integers, (floats,)):
                    return builder.emit(ew.add(floats, Constant(bias.astype(np.float32))))
    return None


class _Folder:
    """Moves one quantisation's division by its scale into the constants of the nodes before it."""

    def __init__(
        self, builder: BlockBuilder, scale: np.ndarray, zero: np.ndarray, read_once: set[Value]
    ) -> None:
        self._builder, self._scale, self._read_once = builder, scale, read_once
        limits = np.iinfo(zero.dtype)
        self._low, self._high = limits.min - int(zero), limits.max - int(zero)

    def unclipped(self, x: Value) -> Value:
        """Return `x` before any clipping that the saturation does anyway."""
        match self._node(x):
            case Call(ew.relu, (inner,)) if self._low >= 0:
                return self.unclipped(inner)
            case Call(ew.maximum | ew.minimum as op, (inner, Constant(limit))) if not limit.ndim:
                code = np.rint(limit / self._scale)
                if code <= self._low if op is ew.maximum else code >= self._high:
                    return self.unclipped(inner)
        return x

    def divided(self, x: Value, depth: int = _DEEPEST) -> Value | None:
        """Return `x` divided by the scale, if constants can take that division."""
        if isinstance(x, Constant):
            return Constant(np.asarray(x.data / self._scale))
        match call := depth and self._node(x):
            case Call(quantized.rescale, (sums, Constant() as scale, Constant() as bias)):
                return self._with_arguments(call, [sums, self.divided(scale), self.divided(bias)])
            case Call(quantized.dequantize, (codes, Constant() as scale, zero)):
                factor = self.divided(scale)
                return self._with_arguments(
                    quantized.rescale(), [self._centred(codes, zero), factor, NO_BIAS]
                )
            case Call(ew.sigmoid, (inner,)) if x in self._read_once:
                factor = Constant(np.asarray(1 / self._scale))
                return self._builder.emit(quantized.scaled_sigmoid(inner, factor))
            case Call(ew.relu | ew.maximum | ew.minimum, args):
                return self._with_arguments(call, [self.divided(arg, depth - 1) for arg in args])
            case Call(ew.add, args):
                terms = [self.divided(arg, depth - 1) for arg in args]
                match terms[0] and self._builder.node_of(terms[0]):
                    case Call(quantized.rescale, (x, k, Constant(shift))) if not shift.any():
                        call, terms = quantized.rescale(), [x, k, terms[1]]
                return self._with_arguments(call, terms)
        return None

    def _node(self, x: Value) -> object:
        """Return the node that makes a value, and add its origin to that of the quantisation."""
        self._builder.origin = tuple(
            dict.fromkeys(self._builder.origin_of(x) + self._builder.origin)
        )
        return self._builder.node_of(x)

    def _with_arguments(self, call: Call, args: list[Value | None]) -> Value | None:
        return (
            self._builder.emit(replace(call, args=tuple(filter(None, args)))) if all(args) else None
        )

    def _centred(self, codes: Value, zero: Value) -> Value:
        """Return codes less their zero point. Codes that nothing else reads stay in float32."""
        match self._builder.node_of(codes), zero:
            case Call(quantized.saturate, (x, Constant(own))), Constant(other):
                if codes in self._read_once and np.array_equal(own, other):
                    self._node(codes)
                    return self._builder.emit(quantized.centred_codes(x, Constant(own)))
        return self._builder.emit(quantized.centre(codes, zero, dtype="float32"))


def scales_as_data(module: IRModule) -> IRModule:
    """Keep scales and zero points out of the kernels' text, so layers of one shape share a task."""
    unscaled = set[Value]()  # integer sums, and the scales that a run finds

    def mark(builder: BlockBuilder, binding: Binding) -> Value | None:
        if not isinstance(call := binding.node, Call):
            return None
        takes_scale = call.op in (ew.add, ew.multiply, ew.subtract, ew.cast, movement.reshape)
        takes_scale = takes_scale and not unscaled.isdisjoint(call.args)
        is_sum = call.op in (linear.matmul, linear.conv) and call.attrs.get("dtype") == "int32"
        result: Value = binding.var
        if takes_scale or call.op in quantized.WITH_PARAMETERS:
            args = (Parameter(x.data) if _is_number(x) else x for x in call.args)
            result = builder.emit(replace(call, args=tuple(args)))
        is_scaled = call.op is ew.multiply and tensor_type(result).dtype != "int32"
        if is_sum or call.op is quantized.dynamic_scale or (takes_scale and not is_scaled):
            unscaled.add(result)
        return None if result is binding.var else result

    return rewrite(module, mark)


def _is_number(x: Value) -> TypeGuard[Constant]:
    return isinstance(x, Constant) and x.data.size == 1 and not x.is_symbolic

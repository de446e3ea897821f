"""This pass moves the decoding of narrow tensors as late as it can go, so that they stay narrow.

Frontends leave the widening of a weight unfolded. If no product absorbs it, and it does not move
behind a lookup, it is folded afterwards.
"""

from dataclasses import replace

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Binding, Call, Value, tensor_type
from tilewright.ir.traverse import rewrite
from tilewright.ir.types import itemsize
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, quantized
from tilewright.transform.quantization.product import folded

_MOVES = (movement.reshape, movement.transpose, movement.slice_, movement.gather, linear.max_pool)


def decode_late(module: IRModule) -> IRModule:
    return rewrite(module, _moved)


def _unwidened(builder: BlockBuilder, value: Value) -> Value:
    """Return a tensor as it was before a cast from one or two bytes, if it is such a cast."""
    match builder.node_of(value):
        case Call(ew.cast, (x,)) if itemsize(own := tensor_type(x).dtype) <= 2 and own != "bool":
            return x if itemsize(tensor_type(value).dtype) == 4 else value
    return value


def _moved(builder: BlockBuilder, binding: Binding) -> Value | None:
    match call := binding.node:
        case Call(quantized.quantize, (x, *given)):
            return _requantized(builder, x, given)
        case Call(linear.matmul | linear.conv, (x, weight)) if "dtype" not in call.attrs:
            narrow, dtype = [_unwidened(builder, arg) for arg in call.args], tensor_type(x).dtype
            # Attention widens its half floats as it packs them, and depthwise weights are few.
            has_weights = isinstance(narrow[1], Constant) and narrow[1] is not weight
            is_depthwise = call.op is linear.conv and tensor_type(weight).shape[1] == 1
            if not is_depthwise and (has_weights or (dtype == "int32" and narrow[0] is not x)):
                return builder.emit(Call(call.op, tuple(narrow), {**call.attrs, "dtype": dtype}))
        case Call(op, (x, *rest)) if op in _MOVES and isinstance(
            before := builder.node_of(x), Call
        ):
            is_weight = before.op is ew.cast and isinstance(_unwidened(builder, x), Constant)
            if is_weight or before.op is quantized.dequantize:
                parameters = [_moved_parameter(builder, call, each) for each in before.args[1:]]
                if all(parameters) and (op is not linear.max_pool or _keeps_order(before)):
                    builder.origin = builder.origin_of(x) + builder.origin
                    moved = folded(builder, replace(call, args=(before.args[0], *rest)))
                    return builder.emit(replace(before, args=(moved, *filter(None, parameters))))
    return None


def _moved_parameter(builder: BlockBuilder, move: Call, parameter: Value) -> Value | None:
    """Return a scale or zero point as it applies after a move, or None if it has no such form."""
    shape, rank = tensor_type(parameter).shape, len(tensor_type(move.args[0]).shape)
    is_lookup = move.op is movement.gather and move.attrs["axis"] == 0 and len(shape) == rank
    if not shape:
        return parameter
    if is_lookup and shape[0] == 1:
        return folded(builder, movement.reshape(parameter, shape=shape[1:]))
    if is_lookup or (move.op is movement.transpose and len(shape) == rank):
        return folded(builder, replace(move, args=(parameter, *move.args[1:])))
    return None


def _keeps_order(decoding: Call) -> bool:
    return all(isinstance(k, Constant) and np.all(k.data > 0) for k in decoding.args[1:2])


def _requantized(builder: BlockBuilder, x: Value, parameters: list[Value]) -> Value | None:
    """Return the codes that `x` was dequantised from, if that used the same parameters."""

    def is_same(a: Value, b: Value) -> bool:
        known = isinstance(a, Constant) and isinstance(b, Constant) and a.type == b.type
        return known and np.array_equal(vars(a)["data"], vars(b)["data"])

    match before := builder.node_of(x):
        case Call(quantized.dequantize, (codes, *own)) if all(map(is_same, own, parameters)):
            fits = codes.type == replace(tensor_type(x), dtype=tensor_type(own[1]).dtype)
            return codes if fits and _keeps_order(before) else None
    return None

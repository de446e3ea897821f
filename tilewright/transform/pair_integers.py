"""Packs the operands of quantised products two to a lane, for the CPU's paired multiply-add."""

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.folding import LARGEST_FOLD, fold
from tilewright.ir.graph import Binding, Call, Value, tensor_type
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear

_SHORTEST_SUM = 4
_LARGEST = np.iinfo("int16").max


def pair_integers(module: IRModule) -> IRModule:
    return rewrite(module, _pair)


def _pair(builder: BlockBuilder, binding: Binding) -> Value | None:
    match node := binding.node:
        case Call(linear.matmul, (_, b)):
            axes = -1, max(len(tensor_type(b).shape) - 2, 0)
        case Call(linear.conv, attrs={"groups": 1}):
            axes = 1, 1
        case _:
            return None
    assert isinstance(node, Call)
    left = tensor_type(node.args[0])
    depth = left.shape[axes[0]]
    if left.dtype != "int32" or not isinstance(depth, int) or depth < _SHORTEST_SUM:
        return None
    if any(_magnitude(builder, arg) > _LARGEST for arg in node.args):
        return None
    calls = (linear.pairs(arg, axis=axis) for arg, axis in zip(node.args, axes, strict=True))
    pairs = [(fold(call, LARGEST_FOLD) or (builder.emit(call),))[0] for call in calls]
    return builder.emit(Call(node.op, tuple(pairs), {**node.attrs, "multiply": "dot2"}))


def _magnitude(builder: BlockBuilder, value: Value, steps: int = 2) -> int:
    """A bound on an integer tensor, which is most often bytes less their zero point."""
    if isinstance(value, Constant):
        return max(int(value.data.max(initial=0)), -int(value.data.min(initial=0)))
    match builder.node_of(value):
        case Call(ew.cast, (x,)) if tensor_type(x).dtype in ("int8", "uint8"):
            return 255
        case Call(ew.subtract, args) if steps:
            return sum(_magnitude(builder, arg, steps - 1) for arg in args)
    return _LARGEST + 1

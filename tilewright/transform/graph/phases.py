"""This pass gives the phases of a real signal's spectrum the values that they have in PyTorch.

PyTorch exports `atan2(y, x)` as `atan(y / x)`, with a correction by pi where x is negative. If y is
exactly 0, that gives NaN at the origin, and -pi to its left. Our transforms give such zeros where
ONNX Runtime's give rounding errors, so a model that works there would fail here.
"""

import math

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Binding, Call, Value
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import fourier, movement

_MOVING = movement.transpose, movement.reshape, movement.slice_, movement.gather
_SCALING = ew.cast, ew.multiply, ew.divide


def settle_phases(module: IRModule) -> IRModule:
    return rewrite(module, _settled)


def _settled(builder: BlockBuilder, binding: Binding) -> Value | None:
    match call := binding.node:
        case Call(ew.where, (is_left, _, angle)) if point := _point(builder, is_left, angle):
            if spectrum := _spectrum(builder, point[0]):
                # At a power of 2, ONNX Runtime's zeros are exact too, and it gives -pi.
                turns = not spectrum.attrs["is_power_of_two"]
                return builder.emit(_phase(builder.emit(call), *point, turns=turns))
    return None


def _point(builder: BlockBuilder, is_left: Value, angle: Value) -> tuple[Value, Value] | None:
    """Return y and x, if these are `x < 0` and `atan(y / x)`."""
    match builder.node_of(is_left), builder.node_of(angle):
        case Call(ew.less, (x, Constant(zero))), Call(op, (slope,)) if op is ew.special["atan"]:
            match builder.node_of(slope):
                case Call(ew.divide, (y, divisor)) if divisor is x and not zero.any():
                    return y, x
    return None


def _spectrum(builder: BlockBuilder, value: Value) -> Call | None:
    """Return the last step of the real transform whose result a value is a scaled part of."""
    while isinstance(node := builder.node_of(value), Call) and node.op in (*_MOVING, *_SCALING):
        value = node.args[0]
    return node if isinstance(node, Call) and node.op is fourier.real_bins else None


def _on_the_axis(angle: Expr, y: Expr, x: Expr, turns: bool) -> Expr:
    left = select(x < 0, math.pi, angle) if turns else angle
    return select(apply("eq", y, 0), select(apply("eq", x, 0), 0, left), angle)


_phase = ew.elementwise("phase", _on_the_axis)

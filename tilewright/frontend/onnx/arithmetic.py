"""Translates the ONNX operators that work element by element."""

from collections.abc import Callable
from functools import reduce

from tilewright.frontend.emitter import like
from tilewright.frontend.onnx.node import Node
from tilewright.ir.graph import Operator, Value
from tilewright.ops import elementwise as ew


def _direct(op: Operator) -> Callable[..., Value]:
    return lambda emit, *args: emit(op(*args))


def _mirrored(op: Operator) -> Callable[..., Value]:
    return lambda emit, a, b: emit(op(b, a))


def _variadic(op: Operator) -> Callable[..., Value]:
    return lambda emit, *args: reduce(lambda a, b: emit(op(a, b)), args)


def _special(names: str) -> list[Callable[..., Value]]:
    return [_direct(ew.special[name]) for name in names.split()]


Add, Sub, Mul, Div, Pow = map(_direct, (ew.add, ew.subtract, ew.multiply, ew.divide, ew.power))
Neg, Abs, Reciprocal, Sqrt = map(_direct, (ew.negative, ew.absolute, ew.reciprocal, ew.sqrt))
Floor, Ceil, Round, Sign = map(_direct, (ew.floor, ew.ceil, ew.round_even, ew.sign))
Exp, Log, Erf, Tanh, Sin, Cos = map(_direct, (ew.exp, ew.log, ew.erf, ew.tanh, ew.sin, ew.cos))
Tan, Asin, Acos, Atan, Expm1, Log1p = _special("tan asin acos atan expm1 log1p")
Sinh, Cosh, Asinh, Acosh, Atanh = _special("sinh cosh asinh acosh atanh")
Relu, PRelu, Sigmoid, HardSwish = map(_direct, (ew.relu, ew.prelu, ew.sigmoid, ew.hard_swish))
Softplus, IsNaN = map(_direct, (ew.softplus, ew.is_nan))
And, Or, Xor, Not = map(_direct, (ew.bit_and, ew.bit_or, ew.bit_xor, ew.invert))
BitwiseAnd, BitwiseOr, BitwiseXor, BitwiseNot = And, Or, Xor, Not
Equal, Less, LessOrEqual, Where = map(_direct, (ew.equal, ew.less, ew.less_equal, ew.where))
Greater, GreaterOrEqual = map(_mirrored, (ew.less, ew.less_equal))
Sum, Max, Min = map(_variadic, (ew.add, ew.maximum, ew.minimum))


def Mean(emit: Node, *args: Value) -> Value:
    return Div(emit, Sum(emit, *args), like(len(args), args[0]))


def Mod(emit: Node, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return emit((ew.remainder if fmod else ew.modulo)(a, b))


def BitShift(emit: Node, x: Value, amount: Value, *, direction: str) -> Value:
    return emit({"LEFT": ew.shift_left, "RIGHT": ew.shift_right}[direction](x, amount))


def IsInf(emit: Node, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return emit(ew.is_inf(x, negative=bool(detect_negative), positive=bool(detect_positive)))


def Clip(
    emit: Node, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    for op, limit in ((ew.maximum, min), (ew.minimum, max)):
        if limit is not None:
            x = emit(op(x, emit.reshape(like(limit, x), ())))
    return x


def LeakyRelu(emit: Node, x: Value, *, alpha: float = 0.01) -> Value:
    return emit(ew.prelu(x, like(alpha, x)))


def Elu(emit: Node, x: Value, *, alpha: float = 1.0) -> Value:
    return emit(ew.elu(x, alpha=alpha))


def HardSigmoid(emit: Node, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return emit(ew.hard_sigmoid(x, alpha=alpha, beta=beta))


def Gelu(emit: Node, x: Value, *, approximate: str = "none") -> Value:
    return emit(ew.gelu(x, tanh=approximate == "tanh"))

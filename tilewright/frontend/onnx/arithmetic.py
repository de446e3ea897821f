"""ONNX operators that work element by element, or reduce. Each signature mirrors the operator's."""

from collections.abc import Callable
from functools import reduce

from tilewright.frontend.onnx.emitter import Emitter, Known, like, numbers, rank_of
from tilewright.frontend.onnx.reader import dtype_name
from tilewright.frontend.onnx.tensors import Squeeze
from tilewright.ir.graph import Operator, Value, tensor_type
from tilewright.ops import elementwise as ew
from tilewright.ops import reductions

Translation = Callable[..., Value]


def _direct(op: Operator) -> Translation:
    return lambda emit, *args: emit(op(*args))


def _mirrored(op: Operator) -> Translation:
    return lambda emit, a, b: emit(op(b, a))


def _variadic(op: Operator) -> Translation:
    return lambda emit, *args: reduce(lambda a, b: emit(op(a, b)), args)


Add, Sub, Mul, Div, Pow = map(_direct, (ew.add, ew.subtract, ew.multiply, ew.divide, ew.power))
Neg, Abs, Reciprocal, Sqrt = map(_direct, (ew.negative, ew.absolute, ew.reciprocal, ew.sqrt))
Floor, Ceil, Round, IsNaN = map(_direct, (ew.floor, ew.ceil, ew.round_even, ew.is_nan))
Exp, Log, Erf, Tanh, Sin, Cos = map(_direct, (ew.exp, ew.log, ew.erf, ew.tanh, ew.sin, ew.cos))
Relu, PRelu, Sigmoid, HardSwish = map(_direct, (ew.relu, ew.prelu, ew.sigmoid, ew.hard_swish))
And, Or, Xor, Not = map(_direct, (ew.bit_and, ew.bit_or, ew.bit_xor, ew.logical_not))
Equal, Less, LessOrEqual, Where = map(_direct, (ew.equal, ew.less, ew.less_equal, ew.where))
Greater, GreaterOrEqual = map(_mirrored, (ew.less, ew.less_equal))
Sum, Max, Min = map(_variadic, (ew.add, ew.maximum, ew.minimum))


def Mod(emit: Emitter, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return emit((ew.remainder if fmod else ew.modulo)(a, b))


def _cast(emit: Emitter, x: Value, dtype: str) -> Value:
    return x if tensor_type(x).dtype == dtype else emit(ew.cast(x, dtype=dtype))


def Cast(emit: Emitter, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(emit, x, dtype_name(to))


def CastLike(
    emit: Emitter, x: Value, other: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _cast(emit, x, tensor_type(other).dtype)


def Clip(
    emit: Emitter, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    for op, limit in ((ew.maximum, min), (ew.minimum, max)):
        if limit is not None:
            x = emit(op(x, emit.reshape(like(limit, x), ())))
    return x


def LeakyRelu(emit: Emitter, x: Value, *, alpha: float = 0.01) -> Value:
    return emit(ew.prelu(x, like(alpha, x)))


def HardSigmoid(emit: Emitter, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return emit(ew.hard_sigmoid(x, alpha=alpha, beta=beta))


def Gelu(emit: Emitter, x: Value, *, approximate: str = "none") -> Value:
    return emit(ew.gelu(x, tanh=approximate == "tanh"))


def _reduction(op: Operator, **attrs: str) -> Translation:
    def translate(
        emit: Emitter,
        x: Value,
        axes: Known | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        over = [] if axes is None else numbers(axes)
        if not over and noop_with_empty_axes:
            return x
        over = over or list(range(rank_of(x)))
        result = emit(op(x, axes=tuple(over), **attrs))
        return result if keepdims else Squeeze(emit, result, over)

    return translate


ReduceMean = _reduction(reductions.mean)
ReduceSum, ReduceProd, ReduceMax, ReduceMin = (
    _reduction(reductions.reduce, combine=combine) for combine in ("add", "mul", "max", "min")
)


def ReduceL2(emit: Emitter, x: Value, axes: Known | None = None, **attrs: int) -> Value:
    return emit(ew.sqrt(ReduceSum(emit, emit(ew.multiply(x, x)), axes, **attrs)))


def CumSum(emit: Emitter, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    options = {"axis": numbers(axis)[0], "exclusive": bool(exclusive), "reverse": bool(reverse)}
    return emit(reductions.cumulative_sum(x, **options))

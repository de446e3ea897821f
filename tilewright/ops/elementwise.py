"""Operators that compute each element from the same element of their broadcast arguments."""

import math
from collections.abc import Callable
from typing import Any

from tilewright.ir import te
from tilewright.ir.expr import FALSE, TRUE, Expr, apply, select
from tilewright.ir.graph import Operator
from tilewright.ir.te import Tensor
from tilewright.ir.types import is_float
from tilewright.ops.shapes import broadcast_load, broadcast_shapes


def elementwise(name: str, scalar: Callable[..., Expr]) -> Operator:
    def define(*tensors: Tensor, **attrs: Any) -> Tensor:
        shape = broadcast_shapes(*(x.shape for x in tensors))
        return te.compute(
            shape, lambda *i: scalar(*(broadcast_load(x, i) for x in tensors), **attrs), name
        )

    return Operator(name, define)


def _primitive(name: str, scalar: str | None = None) -> Operator:
    return elementwise(name, lambda *args: apply(scalar or name, *args))


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return apply("min", apply("max", x * alpha + beta, 0), 1)


def _gelu(x: Expr, tanh: bool) -> Expr:
    if tanh:
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def _power(base: Expr, exponent: Expr) -> Expr:
    wide = base.dtype if is_float(base.dtype) else "float64"
    return te.cast(apply("pow", te.cast(base, wide), te.cast(exponent, wide)), base.dtype)


def _modulo(a: Expr, b: Expr) -> Expr:
    """The remainder that has the sign of the divisor."""
    rest = apply("rem", a, b)
    opposed = apply("or", apply("and", rest < 0, b > 0), apply("and", rest > 0, b < 0))
    return select(opposed, rest + b, rest)


def _cast(x: Expr, dtype: str) -> Expr:
    return te.cast(x, dtype)


add, subtract = _primitive("add"), _primitive("subtract", "sub")
multiply, divide = _primitive("multiply", "mul"), _primitive("divide", "div")
maximum, minimum = _primitive("maximum", "max"), _primitive("minimum", "min")
remainder, modulo = _primitive("remainder", "rem"), elementwise("modulo", _modulo)
negative, absolute = _primitive("negative", "neg"), _primitive("absolute", "abs")
equal, less = _primitive("equal", "eq"), _primitive("less", "lt")
less_equal = _primitive("less_equal", "le")
bit_and, bit_or, bit_xor = map(_primitive, ("and", "or", "xor"))
floor, ceil, round_even = map(_primitive, ("floor", "ceil", "round"))
sqrt, exp, log, erf, tanh, sin, cos = map(
    _primitive, ("sqrt", "exp", "log", "erf", "tanh", "sin", "cos")
)
is_nan = elementwise("is_nan", lambda x: apply("isnan", x) if is_float(x.dtype) else FALSE)
logical_not = elementwise("not", lambda x: apply("xor", x, TRUE))
where = elementwise("where", select)
cast = elementwise("cast", _cast)
power = elementwise("power", _power)
reciprocal = elementwise("reciprocal", lambda x: 1 / x)
relu = elementwise("relu", lambda x: apply("max", x, 0))
prelu = elementwise("prelu", lambda x, slope: select(x < 0, x * slope, x))
sigmoid = elementwise("sigmoid", _sigmoid)
hard_sigmoid = elementwise("hard_sigmoid", _hard_sigmoid)
hard_swish = elementwise("hard_swish", lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5))
gelu = elementwise("gelu", _gelu)

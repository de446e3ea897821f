"""These operators compute each element from the same element of their broadcast arguments."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.base.dtypes import INTEGERS
from tilewright.ir import te
from tilewright.ir.expr import FALSE, UNCOMMON_FUNCTIONS, Expr, apply, bitcast, select
from tilewright.ir.graph import Operator
from tilewright.ir.te import Tensor
from tilewright.ir.types import is_float
from tilewright.ops.shapes import broadcast_load, broadcast_shapes

_EXPONENT_BITS = 6  # integer powers are exact for exponents below 2**6; larger ones overflow


class Elementwise(Operator):
    """An elementwise operator broadcasts its arguments against one another."""


def elementwise(name: str, scalar: Callable[..., Expr]) -> Operator:
    def define(*tensors: Tensor, **attrs: Any) -> Tensor:
        shape = broadcast_shapes(*(x.shape for x in tensors))
        return te.compute(
            shape, lambda *i: scalar(*(broadcast_load(x, i) for x in tensors), **attrs), name
        )

    return Elementwise(name, define)


def _primitive(name: str, scalar: str | None = None) -> Operator:
    return elementwise(name, lambda *args: apply(scalar or name, *args))


def sigmoid_of(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return apply("min", apply("max", x * alpha + beta, 0), 1)


def _gelu(x: Expr, tanh: bool) -> Expr:
    if tanh:
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def power_of(base: Expr, exponent: Expr) -> Expr:
    if {base.dtype, exponent.dtype} <= set(INTEGERS):
        return _integer_power(base, exponent)
    wide = base.dtype if is_float(base.dtype) else "float64"
    return te.cast(apply("pow", te.cast(base, wide), te.cast(exponent, wide)), base.dtype)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Return a power by squaring. For a negative or huge exponent, it truncates or saturates."""
    limits, is_odd = np.iinfo(base.dtype), (exponent & 1) > 0
    huge = select((base < 0) & is_odd, limits.min, te.const(limits.max, base.dtype))
    extreme = select(apply("xor", apply("eq", base, 0), exponent < 0), 0, huge)
    exact, square = select(is_odd, base, 1), base
    for bit in range(1, _EXPONENT_BITS):
        square = square * square
        exact = select((exponent & 1 << bit) > 0, exact * square, exact)
    is_moderate = (exponent >= 0) & (exponent < 1 << _EXPONENT_BITS)
    return select(apply("or", is_moderate, apply("eq", abs(base), 1)), exact, extreme)


def _elu(x: Expr, alpha: float, scale: float = 1, inner: float = 1) -> Expr:
    """Return ELU. exp(x) - 1 is computed from tanh, which is precise near zero and vectorises."""
    half = apply("tanh", x * (inner / 2))
    return select(x > 0, x * scale, 2 * alpha * scale * half / (1 - half))


def softplus_of(x: Expr) -> Expr:
    return apply("max", x, 0) + log1p(apply("exp", -abs(x)))


def log1p(x: Expr) -> Expr:
    """Return log(1 + x) for finite x. This form vectorises, and cancels the rounding of 1 + x."""
    rounded = 1 + x
    return select(apply("eq", rounded, 1), x, apply("log", rounded) * x / (rounded - 1))


def _is_inf(x: Expr, negative: bool = True, positive: bool = True) -> Expr:
    if x.dtype in (*INTEGERS, "bool"):
        return FALSE
    low, high = (apply("eq", x, sign * math.inf) for sign in (-1, 1))
    return apply("or", low if negative else FALSE, high if positive else FALSE)


def floor_mod(a: Expr, b: Expr) -> Expr:
    """Return the remainder that has the sign of the divisor."""
    rest = apply("rem", a, b)
    opposed = apply("or", apply("and", rest < 0, b > 0), apply("and", rest > 0, b < 0))
    return select(opposed, rest + b, rest)


add, subtract = _primitive("add"), _primitive("subtract", "sub")
multiply, divide = _primitive("multiply", "mul"), _primitive("divide", "div")
maximum, minimum = _primitive("maximum", "max"), _primitive("minimum", "min")
remainder, modulo = _primitive("remainder", "rem"), elementwise("modulo", floor_mod)
negative, absolute = _primitive("negative", "neg"), _primitive("absolute", "abs")
equal, less = _primitive("equal", "eq"), _primitive("less", "lt")
less_equal = _primitive("less_equal", "le")
bit_and, bit_or, bit_xor = map(_primitive, ("and", "or", "xor"))
floor, ceil, round_even = map(_primitive, ("floor", "ceil", "round"))
sqrt, exp, log, erf, tanh, sin, cos = map(
    _primitive, ("sqrt", "exp", "log", "erf", "tanh", "sin", "cos")
)
# The rest of the elementary functions, by name.
special = {name: _primitive(name) for name in sorted(UNCOMMON_FUNCTIONS)}
shift_left, shift_right = map(_primitive, ("shl", "shr"))
is_nan, is_inf = _primitive("is_nan", "isnan"), elementwise("is_inf", _is_inf)
invert = elementwise("not", lambda x: apply("xor", x, -1))
sign = elementwise("sign", lambda x: select(x > 0, 1, select(x < 0, -1, x)))
softplus, elu = elementwise("softplus", softplus_of), elementwise("elu", _elu)
reinterpret = elementwise("bitcast", bitcast)
where = elementwise("where", select)
cast = elementwise("cast", te.cast)
power = elementwise("power", power_of)
reciprocal = elementwise("reciprocal", lambda x: 1 / x)
relu = elementwise("relu", lambda x: apply("max", x, 0))
prelu = elementwise("prelu", lambda x, slope: select(x < 0, x * slope, x))
sigmoid = elementwise("sigmoid", sigmoid_of)
hard_sigmoid = elementwise("hard_sigmoid", _hard_sigmoid)
hard_swish = elementwise("hard_swish", lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5))
gelu = elementwise("gelu", _gelu)

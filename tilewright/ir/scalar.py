"""What each scalar operation means, in NumPy. Generated code must agree with this table."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.ir import index as ix


def _erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), x.dtype, x.size).reshape(x.shape)


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    """Integers round toward zero, and division by zero gives zero."""
    if object in (a.dtype, b.dtype):
        if min(map(ix.lower, (*a.flat, *b.flat)), default=0) < 0 or 0 in list(b.flat):
            raise TypeError("dimensions are divided by rounding down")
        return a // b
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def convert(x: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """A cast. Floats saturate on their way to integers, and NaN becomes zero."""
    if x.dtype.kind == "f" and dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        within = np.where(np.isnan(x), 0, x).astype(dtype)
        return np.where(x >= high, dtype.type(high), np.where(x <= low, dtype.type(low), within))
    return x.astype(dtype)


def _also_on_dimensions(plain: Any, symbolic: Any) -> Callable[..., Any]:
    each = np.frompyfunc(symbolic, 2, 1)

    def either(a: np.ndarray, b: np.ndarray) -> Any:
        return (each if object in (a.dtype, b.dtype) else plain)(a, b)

    vars(either)["reduce"] = plain.reduce
    return either


MEANING: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    # Of two int32s that each hold two int16s: the sum of both products.
    "dot2": lambda a, b: (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16),
    "div": _divide,
    "rem": np.fmod,
    "max": _also_on_dimensions(np.maximum, ix.maximum),
    "min": _also_on_dimensions(np.minimum, ix.minimum),
    # A maximum that may drop a NaN, for where the NaN reaches the result by another way.
    "peak": np.fmax,
    "neg": np.negative,
    "abs": np.abs,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "isnan": np.isnan,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    # By a negative amount, or by the width or more, every bit is shifted out.
    "shl": np.left_shift,
    "shr": np.right_shift,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    # exp of an argument that is never positive, where only the absolute error counts.
    "decay": np.exp,
    "log": np.log,
    "erf": _erf,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "pow": np.power,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "expm1": np.expm1,
    "log1p": np.log1p,
}

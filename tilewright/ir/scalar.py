"""This table defines each scalar operation in NumPy. Generated code must agree with it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.ir import index as ix
from tilewright.ir.expr import UNCOMMON_FUNCTIONS


def _erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), x.dtype, x.size).reshape(x.shape)


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    """Divide two arrays. Integers round toward zero, and their division by zero gives zero."""
    if object in (a.dtype, b.dtype):
        if min(map(ix.lower, (*a.flat, *b.flat)), default=0) < 0 or 0 in list(b.flat):
            raise TypeError("dimensions are divided by rounding down")
        return a // b
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def convert(x: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Cast an array. Floats saturate on their way to integers, and NaN becomes zero."""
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
    # Generated code may round once or twice.
    "fma": lambda a, b, c: a * b + c,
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
    # The int32 nearest to a float32, which must be within ±2²².
    "nearest": lambda x: np.rint(x).astype(np.int32),
    # The two signed bytes of a uint16, as the two int16 of a uint32.
    "spread": lambda x: x[..., None].copy().view(np.int8).astype(np.int16).view(np.uint32)[..., 0],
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
    **{name: getattr(np, name) for name in UNCOMMON_FUNCTIONS},
}

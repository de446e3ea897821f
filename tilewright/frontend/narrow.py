"""Imports tensors of the types that no kernel stores, such as int4 and float8.

Such a tensor exists only while a model is imported. The graph holds its values in a wider type.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.base.dtypes import BYTES, NARROW
from tilewright.frontend.emitter import Emitter
from tilewright.ir.graph import Constant, Value, Var, tensor_type
from tilewright.ir.types import TensorType
from tilewright.ops import narrow
from tilewright.ops.shapes import require


class _NarrowType(TensorType):
    def __post_init__(self) -> None:
        """Accept the element types that the IR refuses."""


@dataclass(frozen=True, eq=False)
class Narrow(Var):
    """A tensor of a narrow type. It is a `Var` so that importers pass it on, but is never bound."""

    held: Value


def labelled(held: Value, dtype: str) -> Value:
    """Return a tensor of type `dtype`, given its values in the type that kernels store them in."""
    if dtype not in NARROW:
        return held
    return Narrow("narrow", _NarrowType(tensor_type(held).shape, dtype), held)


def held(x: Value) -> Value:
    """Return a tensor's values in a type that kernels store."""
    return x.held if isinstance(x, Narrow) else x


def constant(array: np.ndarray) -> Value:
    """Return an array of any type as a tensor."""
    dtype = array.dtype.name
    return labelled(Constant(array.astype(NARROW[dtype]) if dtype in NARROW else array), dtype)


def converted(
    emit: Emitter, x: Value, dtype: str, saturate: bool = True, round_mode: str = "up"
) -> Value:
    """Cast a tensor between any two types. `round_mode` applies only to float8_e8m0fnu."""
    if dtype not in NARROW:
        return emit.cast(held(x), dtype)
    if tensor_type(x).dtype == dtype:
        return x
    if NARROW[dtype] in BYTES:
        call = narrow.to_integer(held(x), dtype=dtype)
    elif dtype == "float8_e8m0fnu":
        require(round_mode in narrow.ROUND_MODES, f"{round_mode!r} is no round_mode.")
        call = narrow.to_exponent(held(x), saturate=saturate, mode=round_mode)
    else:
        call = narrow.to_float(held(x), dtype=dtype, saturate=saturate)
    return labelled(emit(call), dtype)

"""Translates ONNX's casts, and lets the operators that only move elements take narrow types."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.frontend import narrow
from tilewright.frontend.emitter import dtype_of
from tilewright.frontend.narrow import Narrow
from tilewright.frontend.onnx.node import Node, Translation
from tilewright.frontend.onnx.reader import any_dtype_name
from tilewright.ir.graph import Value

# These operators only copy elements or write zeros, so their results keep a narrow type.
MOVES = (
    *("Constant", "ConstantOfShape", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Transpose", "Expand", "Tile", "Concat", "Slice", "Split", "Pad", "Gather", "TensorScatter"),
)
# These operators read a narrow tensor, and give a result of an ordinary type.
READS = ("Shape", "Size", "IsNaN", "IsInf")


def Cast(emit: Node, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return narrow.converted(emit, x, any_dtype_name(to), bool(saturate), round_mode)


def CastLike(
    emit: Node, x: Value, other: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return narrow.converted(emit, x, dtype_of(other), bool(saturate), round_mode)


def on_held_values(translate: Translation, keeps_type: bool) -> Translation:
    """Wrap a translation to work on narrow tensors, through the wider types that hold them."""

    @functools.wraps(translate)
    def wrapped(emit: Node, *args: Value | None, **attrs: Any) -> Value | list[Value]:
        given = list(args)
        if isinstance(value := attrs.get("value"), np.ndarray):
            given.append(tensor := narrow.constant(value))
            attrs["value"] = vars(narrow.held(tensor))["data"]
        result = translate(emit, *(arg and narrow.held(arg) for arg in args), **attrs)
        dtype = _narrow_type(given)
        if not (dtype and keeps_type):
            return result
        return [
            narrow.labelled(x, dtype) for x in (result if isinstance(result, list) else [result])
        ]

    return wrapped


def refuse_narrow(values: Iterable[Value | None], subject: str) -> None:
    """Refuse these values if any is narrow. `subject` starts the sentence, as in "It takes"."""
    if dtype := _narrow_type(values):
        raise TilewrightError(
            f"{subject} a tensor of {dtype}, which can only be moved, cast or dequantised. "
            "Put a Cast or a DequantizeLinear before that."
        )


def _narrow_type(values: Iterable[Value | None]) -> str | None:
    return next((dtype_of(value) for value in values if isinstance(value, Narrow)), None)

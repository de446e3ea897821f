"""Tilewright: an auto-tuning kernel compiler.

The names listed here and in `tilewright.ir` are public. Every other module is private.
They are imported on first use, so that running a built model loads nothing it does not need.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright.errors import TilewrightError, TilewrightWarning

if TYPE_CHECKING:
    from tilewright.compiler.building import build
    from tilewright.frontend.onnx import from_onnx
    from tilewright.runtime.model import Model, load
    from tilewright.tuner.tuning import tune

__all__ = ["Model", "TilewrightError", "TilewrightWarning", "build", "from_onnx", "load", "tune"]

_HOMES = {
    "Model": "runtime.model",
    "build": "compiler.building",
    "from_onnx": "frontend.onnx",
    "load": "runtime.model",
    "tune": "tuner.tuning",
}


def __getattr__(name: str) -> Any:
    if name == "ir":
        return importlib.import_module("tilewright.ir")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tilewright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "ir"]

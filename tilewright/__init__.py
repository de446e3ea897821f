"""Tilewright is an auto-tuning kernel compiler.

The names listed here, in `tilewright.ir` and in `tilewright.onnx_backend` are public.
Every other module is private. They are imported on first use, so that running a built model
loads nothing it does not need.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright.base.platforms import needing_the_compiler, require_linux
from tilewright.errors import TilewrightError, TilewrightWarning

if TYPE_CHECKING:
    from tilewright.compiler.building import build
    from tilewright.frontend.custom import from_te, register_op
    from tilewright.frontend.loading import from_torch
    from tilewright.frontend.onnx import from_onnx
    from tilewright.runtime.model import Model, load
    from tilewright.runtime.state import State
    from tilewright.session.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        SessionOptions,
        get_available_providers,
        get_device,
    )
    from tilewright.session.session import InferenceSession
    from tilewright.tuner.tune import tune

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "Model",
    "SessionOptions",
    "State",
    "TilewrightError",
    "TilewrightWarning",
    "build",
    "from_onnx",
    "from_te",
    "from_torch",
    "get_available_providers",
    "get_device",
    "load",
    "register_op",
    "tune",
]

_HOMES = {
    "ExecutionMode": "session.options",
    "GraphOptimizationLevel": "session.options",
    "InferenceSession": "session.session",
    "SessionOptions": "session.options",
    "get_available_providers": "session.options",
    "get_device": "session.options",
    "Model": "runtime.model",
    "State": "runtime.state",
    "build": "compiler.building",
    "from_onnx": "frontend.onnx",
    "from_te": "frontend.custom",
    "from_torch": "frontend.loading",
    "load": "runtime.model",
    "register_op": "frontend.custom",
    "tune": "tuner.tune",
}


def __getattr__(name: str) -> Any:
    if name == "ir":
        return importlib.import_module("tilewright.ir")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    require_linux()
    with needing_the_compiler(f"tilewright.{name}"):
        return getattr(importlib.import_module(f"tilewright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "ir"]

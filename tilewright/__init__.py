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
    from tilewright.session.binding import IOBinding
    from tilewright.session.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        enable_telemetry_events,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from tilewright.session.patching import patch_onnxruntime
    from tilewright.session.session import InferenceSession
    from tilewright.session.values import OrtValue
    from tilewright.tuner.tune import tune

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Model",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "State",
    "TilewrightError",
    "TilewrightWarning",
    "build",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "from_onnx",
    "from_te",
    "from_torch",
    "get_available_providers",
    "get_device",
    "load",
    "patch_onnxruntime",
    "register_op",
    "set_default_logger_severity",
    "tune",
]

_HOMES = {
    "ExecutionMode": "session.options",
    "GraphOptimizationLevel": "session.options",
    "InferenceSession": "session.session",
    "SessionOptions": "session.options",
    "get_available_providers": "session.options",
    "get_device": "session.options",
    "ExecutionOrder": "session.options",
    "IOBinding": "session.binding",
    "OrtValue": "session.values",
    "RunOptions": "session.options",
    "disable_telemetry_events": "session.options",
    "enable_telemetry_events": "session.options",
    "set_default_logger_severity": "session.options",
    "patch_onnxruntime": "session.patching",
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
    if name == "__version__":
        return importlib.import_module("tilewright.base.version").VERSION
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    require_linux()
    with needing_the_compiler(f"tilewright.{name}"):
        return getattr(importlib.import_module(f"tilewright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "ir"]

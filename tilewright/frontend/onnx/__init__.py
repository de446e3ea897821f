"""The ONNX frontend."""

from tilewright.frontend.onnx.importer import from_onnx

__all__ = ["from_onnx"]

"""Imports ONNX models."""

from tilewright.frontend.onnx.opening import from_onnx

__all__ = ["from_onnx"]

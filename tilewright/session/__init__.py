"""Stands in for ONNX Runtime's `InferenceSession`."""

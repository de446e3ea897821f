"""Translates FX graphs of ATen operators onto the same `ops` as the ONNX frontend."""

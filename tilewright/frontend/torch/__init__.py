"""The PyTorch frontend: FX graphs of ATen operators, onto the same `ops` as ONNX."""

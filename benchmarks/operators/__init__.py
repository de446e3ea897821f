"""Times every supported ONNX operator beside ONNX Runtime."""

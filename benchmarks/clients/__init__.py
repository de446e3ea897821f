"""Runs published libraries as they are, and under `tw.patch_onnxruntime`."""

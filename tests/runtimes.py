"""ONNX Runtime as the reference for one file exactly as it is written."""

import numpy as np


def session(model, level="ORT_DISABLE_ALL", save_to=""):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.intra_op_num_threads = save_to, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def plain_outputs(model, inputs):
    return session(model).run(None, inputs)


def assert_same(found, expected, steps=1):
    """Floats agree to their precision. Next to a tie, a quantised result may be `steps` off."""
    for number, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"output {number}"
        gaps = np.abs(a.astype(float) - b)
        if b.dtype.kind == "f":
            precision = max(1e-5, 2 * np.finfo(b.dtype).eps)
            assert gaps.max() <= precision * np.abs(b).max(), f"output {number}"
        else:
            assert gaps.max() <= (steps if b.itemsize <= 2 else 0), f"output {number}"
            assert np.mean(gaps) <= 0.1, f"output {number}"

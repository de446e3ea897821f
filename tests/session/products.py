"""A model of one product, whose weights show in its result."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.networks import assert_close


def weights(seed, columns=16):
    return np.random.default_rng(seed).standard_normal((32, columns), np.float32)


def product(w):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 32], "", ["DATA_BATCH", ""])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", w.shape[1]])
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph = helper.make_graph(nodes, "product", [x], [y], [numpy_helper.from_array(w, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def saved(folder, model):
    """Save a model with every tensor in a file beside it, and return its path."""
    Path(folder).mkdir()
    external = {"location": "m.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, f"{folder}/m.onnx", save_as_external_data=True, **external)
    return f"{folder}/m.onnx"


def assert_multiplies_by(session, w, rows=2):
    x = np.random.default_rng(rows).standard_normal((rows, 32), np.float32)
    assert_close(session.run(None, {"x": x}), [x @ w])

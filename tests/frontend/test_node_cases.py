"""ONNX's own node cases, for every operator that is supported: right, or refused by name."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import tilewright as tw
from tests.networks import onnxruntime_outputs
from tilewright.frontend.onnx.operators import TRANSLATIONS
from tilewright.ir import evaluate

# What may be refused: element types, training, and outputs that only training needs.
KNOWN_LIMITS = "Tensors of|is not a tensor|training mode|no output|crop_and_resize"

# This case counts the overhang of ceil_mode as padding. Other cases and ONNX Runtime do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@functools.cache
def single_node_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [case for case in cases if case.model and len(case.model.graph.node) == 1]


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def imported(model, inputs):
    """The module, with as few of its last inputs made constant as its shapes need."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    while True:
        try:
            return tw.from_onnx(model), inputs
        except tw.TilewrightError as error:
            if "known only at run time" not in str(error):
                raise
        *inputs, last = inputs
        name = model.graph.input[len(inputs)].name
        model.graph.initializer.append(numpy_helper.from_array(as_array(last), name))


@pytest.mark.parametrize("operator", sorted(TRANSLATIONS.keys() - {"If"}))
def test_an_operator_agrees_with_the_specification(operator):
    passed = 0
    for case in (c for c in single_node_cases() if c.model.graph.node[0].op_type == operator):
        inputs, expected = case.data_sets[0]
        if case.name == DISPUTED:
            expected = onnxruntime_outputs(case.model, {"x": inputs[0]})
        try:
            module, inputs = imported(case.model, inputs)
        except tw.TilewrightError as error:
            assert any(limit in str(error) for limit in KNOWN_LIMITS.split("|")), case.name
            continue
        arrays = list(map(as_array, inputs))
        for outputs in (tw.build(module, threads=2)(*arrays), evaluate(module, *arrays)):
            for found, wanted in zip(outputs, map(as_array, expected), strict=True):
                assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case.name
                np.testing.assert_allclose(found, wanted, case.rtol, case.atol, err_msg=case.name)
        passed += 1
    # All of this operator's cases ask for the mean and the deviation too.
    assert passed or operator == "LayerNormalization"

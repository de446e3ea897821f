"""ONNX's own node cases, loaded from its package: each is right, or is refused by name."""

import copy
import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import tilewright as tw
from tests.networks import Net
from tilewright import onnx_backend
from tilewright.ir import evaluate

PARTS = 16
# The cases that are refused, by how their names start, with what the error must say.
REFUSED = {
    "adagrad adam momentum nesterov ai_onnx_ml det_ dequantizepacked "
    "dequantize_packed image_decoder melweightmatrix tfidfvectorizer optional_": "not supported",
    "training_dropout batchnorm_epsilon_training batchnorm_example_training": "training mode",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "count_include_pad",
}


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def is_numeric(case):
    ends = *case.model.graph.input, *case.model.graph.output
    names = (onnx.TensorProto.DataType.Name(end.type.tensor_type.elem_type) for end in ends)
    return all(re.fullmatch(r"BOOL|U?INT(8|16|32|64)|B?FLOAT16|FLOAT|DOUBLE", n) for n in names)


@functools.cache
def numeric_cases():
    return list(filter(is_numeric, all_cases()))


def refusal(case):
    name = case.name.removeprefix("test_")
    if name.startswith("training_dropout_zero_ratio"):
        return None
    return next(
        (why for starts, why in REFUSED.items() if name.startswith(tuple(starts.split()))), None
    )


def compare(case, outputs):
    inputs, expected = (list(map(onnx_backend._array, each)) for each in case.data_sets[0])
    if case.name.startswith("test_dft_inverse"):  # its own answer has float32 noise for zeros
        exact = np.fft.ifft(inputs[0].astype(float).view(complex), axis=1)
        expected = [np.ascontiguousarray(exact).view(float).astype("float32")]
    for found, wanted in zip(outputs, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case.name
        if "bernoulli" in case.name:  # its answer is one random draw
            assert set(found.tolist()) <= {0, 1}
            continue
        # As ONNX's own runner has it: two units in the last place of a bfloat16.
        rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
        if "float16" in wanted.dtype.name:
            found, wanted = found.astype("float32"), wanted.astype("float32")
        np.testing.assert_allclose(found, wanted, rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize("part", range(PARTS))
def test_every_numeric_case_is_right_or_refused(part):
    for case in numeric_cases()[part::PARTS]:
        run = functools.partial(onnx_backend.run_model, case.model, case.data_sets[0][0], threads=1)
        if why := refusal(case):
            with pytest.raises(tw.TilewrightError, match=why):
                run()
        else:
            compare(case, run())


def test_every_other_case_is_refused_with_a_remedy():
    """Their inputs or outputs are strings, sequences, optionals, or narrow quantised types."""
    others = [case for case in all_cases() if not is_numeric(case)]
    assert 0 < len(others) < len(numeric_cases()) / 5
    for case in others:
        with pytest.raises(tw.TilewrightError, match=r"Export|Put a Cast"):
            tw.from_onnx(case.model)


@pytest.mark.parametrize(
    "operator",
    ["Reshape", "Slice", "Expand", "Tile", "Range", "TopK", "OneHot", "Split", "ConstantOfShape"],
)
def test_an_argument_that_decides_a_shape_may_arrive_at_run_time(operator):
    own = [c for c in numeric_cases() if [n.op_type for n in c.model.graph.node] == [operator]]
    passed = 0
    for case in own[:8]:
        inputs = list(map(onnx_backend._array, case.data_sets[0][0]))
        if operator == "Slice" and len(inputs) > 3:  # its axes must be known
            axes = onnx.numpy_helper.from_array(inputs.pop(3), "axes")
            case = copy.deepcopy(case)
            case.model.graph.initializer.append(axes)
        module = tw.from_onnx(case.model)
        compare(case, tw.build(module)(*inputs))
        compare(case, evaluate(module, *inputs))
        passed += 1
    assert passed


def test_the_backend_builds_again_for_a_new_shape_but_not_for_new_data():
    net = Net()
    prepared = onnx_backend.prepare(
        net.model(net.Reshape(net.input("n"), net.input(2, dtype="int64")))
    )
    for values, shape in ([1, 2], [1, 2]), ([3, 4], [1, 2]), ([3, 4], [2, 1]):
        (found,) = prepared.run([np.float32(values), np.int64(shape)])
        np.testing.assert_array_equal(found, np.reshape(values, shape))
    assert len(prepared._builds.items()) == 2
    assert not onnx_backend.supports_device("CUDA")
    (total,) = onnx_backend.run_node(
        onnx.helper.make_node("Add", "ab", "c"), [np.int8(2), np.int8(3)]
    )
    assert total == 5


def test_a_prepared_model_keeps_the_weights_that_it_was_given():
    net = Net()
    model = net.model(net.Mul(net.input("n"), 2.0))
    prepared = onnx_backend.prepare(model)
    model.graph.initializer[0].raw_data = np.float32(3).tobytes()
    assert prepared.run([np.ones(1, "float32")])[0].tolist() == [2]

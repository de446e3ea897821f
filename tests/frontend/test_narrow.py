"""Tensors of int4, float8 and the other types that no kernel stores."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.frontend.test_microsoft import Microsoft
from tests.networks import assert_close
from tests.runtimes import plain_outputs
from tilewright.base.dtypes import NARROW, limits_of
from tilewright.frontend.onnx.reader import dtype_code
from tilewright.ir import evaluate
from tilewright.runtime.model import manifest_of

INTEGERS = [dtype for dtype in NARROW if "int" in dtype]
FLOATS = [dtype for dtype in NARROW if dtype.startswith("float") and "e8m0" not in dtype]
FLOAT = onnx.TensorProto.FLOAT


@pytest.fixture
def net():
    net = Microsoft()
    net.opset = 25
    return net


def values_of(dtype):
    """Every finite value of a type, in order."""
    values = np.arange(2 ** limits_of(dtype).bits, dtype="uint8").view(dtype).astype("float32")
    return np.unique(values[np.isfinite(values)])


def drawn(net, dtype, *shape):
    return net.random.choice(values_of(dtype), shape).astype(dtype)


def assert_like(reference, net, *outputs):
    model = net.model(*outputs)
    built = tw.build(tw.from_onnx(model))
    assert_close(built.run(net.given), reference(model, net.given))
    return built


def onnx_reference(model, given):
    return ReferenceEvaluator(model).run(None, given)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_cast_rounds_to_even_and_saturates_on_request(net, dtype):
    values = values_of(dtype)
    ties = (values[1:] + values[:-1]) / 2
    beyond = np.outer([-1, 1], values[-1] * np.float32([1.01, 1.04, 1.08, 1.5, 3, 1e30, np.inf]))
    nearby = (np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf))
    extras = [-0.0, -1e-30, *([np.nan] if "float8" in dtype else [])]
    x = np.concatenate([values, ties, *nearby, beyond.ravel(), extras], dtype="float32")
    casts = (net.Cast(net.fed(x), to=dtype_code(dtype), saturate=n) for n in (0, 1))
    module = tw.from_onnx(net.model(*(net.Cast(each, to=FLOAT) for each in casts)))
    expected = [y.astype(dtype).astype("float32") for y in (x, x.clip(values[0], values[-1]))]
    for found in tw.build(module)(x, x), evaluate(module, x, x):
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(*(np.signbit(np.nan_to_num(y)) for y in (found, expected)))


def test_casts_to_integers_and_exponents_round_as_onnx_runtime_does(net):
    x = np.arange(-20, 20, 0.25)
    sources = [net.fed(x.astype(dtype)) for dtype in ("float32", "int32", "float16")]
    made = [net.Cast(each, to=dtype_code(dtype)) for each in sources for dtype in INTEGERS]
    sizes = net.fed(np.float32([0, 1e-44, 1e-20, 0.7, 1, 1.4, 1.5, 1.6, 3e38, np.inf, np.nan]))
    form = {"to": dtype_code("float8_e8m0fnu")}
    made += [net.Cast(sizes, round_mode=mode, **form) for mode in ("up", "down", "nearest")]
    made += [net.Cast(sizes, round_mode="nearest", saturate=0, **form)]
    model = net.model(*(net.Cast(each, to=FLOAT) for each in made))
    found = tw.build(tw.from_onnx(model)).run(net.given)
    for a, b in zip(found, plain_outputs(model, net.given), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_weights_and_activations_are_quantised_per_tensor_axis_and_block(net, dtype):
    net.opset, made = 29, []
    x, w = net.floats(6, 20), net.weight(6, 20)
    for shape, form in ((), {}), ((6,), {"axis": 0}), ((6, 3), {"block_size": 8}):
        scale = np.float32(net.random.uniform(1, 2, shape) / values_of(dtype)[-1])
        zero = drawn(net, dtype, *shape) if dtype in INTEGERS else np.zeros(shape, dtype)
        codes = [net.QuantizeLinear(each, scale, zero, **form) for each in (x, w)]
        made += [net.DequantizeLinear(each, scale, zero, **form) for each in codes]
    codes = net.QuantizeLinear(x, 0.3, output_dtype=dtype_code(dtype))
    assert_like(onnx_reference, net, *made, net.DequantizeLinear(codes, 0.3))


def test_a_zero_point_from_data_keeps_its_narrow_range(net):
    zero = net.CastLike(net.fed(np.array(3, "float32")), np.zeros((), "int4"))
    codes = net.Transpose(net.QuantizeLinear(net.floats(5, 7), 0.1, zero))
    assert_like(onnx_reference, net, net.DequantizeLinear(codes, 0.1, zero))


@pytest.mark.parametrize("dtype", ["int4", "uint2", "float8_e5m2fnuz", "float4_e2m1fn"])
def test_narrow_weights_can_be_moved_about(net, dtype):
    w = net.Constant(value=numpy_helper.from_array(drawn(net, dtype, 5, 3)))
    moved = net.Unsqueeze(net.Reshape(net.Transpose(net.Identity(w)), [5, 3]), [0])
    padded = net.Pad(net.Flatten(net.Squeeze(moved, [0])), [1, 0, 0, 2], drawn(net, dtype))
    filled = net.ConstantOfShape(net.Shape(w), value=numpy_helper.from_array(drawn(net, dtype, 1)))
    product = net.MatMul(net.floats(2, 6), net.DequantizeLinear(padded, 0.5))
    assert_like(onnx_reference, net, product, net.Cast(filled, to=FLOAT))


@pytest.mark.parametrize("dtype", ["int4", "uint2", "float4_e2m1fn"])
def test_a_transposed_weight_in_blocks_stays_packed(net, dtype):
    scales = np.exp2(net.random.integers(-3, 3, (4, 96))).astype("float8_e8m0fnu")
    form = {"axis": 0, "block_size": 32, "output_dtype": FLOAT}
    w = net.DequantizeLinear(net.Transpose(drawn(net, dtype, 96, 128)), scales, **form)
    built = assert_like(onnx_reference, net, net.MatMul(net.floats(3, 128), w))
    assert manifest_of(built).weight_bytes < 128 * 96


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_onnx_runtimes_own_quantisers_take_4_bits(net, dtype):
    net.opset, parameters = 17, (abs(net.weight(4)), drawn(net, dtype, 4))
    codes = net.ms.QuantizeLinear(net.floats(4, 5), *parameters, axis=0), drawn(net, dtype, 4, 5)
    made = [net.ms.DequantizeLinear(each, *parameters, axis=0) for each in codes]
    assert_like(plain_outputs, net, *made)


def test_narrow_weights_are_read_from_an_external_file(net, tmp_path):
    weights = [drawn(net, dtype, 3, 7) for dtype in NARROW]
    model = net.model(*(net.Cast(w, to=FLOAT) for w in weights))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    found = evaluate(tw.from_onnx(tmp_path / "m.onnx"))
    np.testing.assert_array_equal(found, [w.astype("float32") for w in weights])


@pytest.mark.parametrize(("scales", "block"), [((4,), 0), ((4, 3), 16), ((1, 1, 3), 16)])
def test_scales_that_do_not_fit_are_refused(net, scales, block):
    x = net.fed(net.octets("int8", 1, 3))
    y = net.DequantizeLinear(x, net.weight(*scales), axis=0, block_size=block)
    with pytest.raises(tw.TilewrightError, match=r"\[1, 3\] needs"):
        tw.from_onnx(net.model(y))


@pytest.mark.parametrize(
    "use",
    [
        lambda net, codes: net.Transpose(codes),
        lambda net, codes: net.Add(codes, codes),
        lambda net, codes: net.Cast(net.input(2, dtype="int4"), to=FLOAT),
    ],
    ids=["output", "arithmetic", "input"],
)
def test_a_narrow_tensor_is_refused_by_name_elsewhere(net, use):
    codes = net.QuantizeLinear(net.floats(4), 0.1, np.zeros((), "int4"))
    with pytest.raises(tw.TilewrightError, match="of int4"):
        tw.from_onnx(net.model(use(net, codes)))

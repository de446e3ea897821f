import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.ir import evaluate
from tilewright.ir.scalar import convert

SPECIAL = np.array(
    [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 3.4e38, -3.4e38, 1e-40, 89, -200], "float32"
)


def compiled_and_defined(op, *arrays, **attrs):
    net = Net()
    inputs = [net.input(*array.shape, dtype=array.dtype) for array in arrays]
    module = tw.from_onnx(net.model(getattr(net, op)(*inputs, **attrs)))
    return tw.build(module)(*arrays)[0], evaluate(module, *arrays, precise=True)[0]


@pytest.mark.parametrize(("op", "reach"), [("Exp", 86.9), ("Erf", 6), ("Tanh", 12), ("Log", 3e38)])
def test_vector_math_is_within_its_stated_error(op, reach):
    x = np.concatenate(
        [np.geomspace(1e-30, reach, 50001), np.linspace(0.01, min(reach, 90), 50000)]
    )
    x = np.concatenate([x, -x]).astype("float32")
    np.testing.assert_allclose(*compiled_and_defined(op, x), rtol=1e-6)


@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_sines_are_within_their_stated_error_near_every_zero_and_at_any_size(op):
    zeros = np.arange(1, 700_000, 7) * np.pi / 2
    x = np.concatenate([np.geomspace(1e-30, 3e38, 50001), np.linspace(0, 7, 50000), zeros])
    x = np.random.default_rng(0).permutation(np.concatenate([x, -x])).astype("float32")
    found, exact = compiled_and_defined(op, x)
    np.testing.assert_allclose(found, exact, rtol=1e-6)
    assert (found.min(), found.max()) == (-1, 1)


@pytest.mark.parametrize(
    "op", ["Exp", "Erf", "Tanh", "Log", "Sigmoid", "Relu", "Sqrt", "Sin", "Cos"]
)
def test_vector_math_is_right_at_the_edges(op):
    found, exact = compiled_and_defined(op, SPECIAL)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found, exact.astype("float32"), rtol=1e-6, atol=1.7e-38)


@pytest.mark.parametrize("op", ["Erf", "Tanh"])
def test_saturating_functions_end_at_exactly_one(op):
    found, _ = compiled_and_defined(op, np.array([-1e9, -20, 20, 1e9], "float32"))
    assert found.tolist() == [-1, -1, 1, 1]


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_a_nan_on_either_side_survives_max_and_min(op):
    a, b = np.array(list(itertools.product(SPECIAL, SPECIAL))).T
    np.testing.assert_array_equal(*compiled_and_defined(op, a, b))


@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint16", "uint32", "uint64"])
def test_integer_division_is_exact_and_never_traps(op, dtype):
    rng, limits, bits = np.random.default_rng(0), np.iinfo(dtype), np.iinfo(dtype).bits
    edges = np.r_[
        np.array([0, 1, -1, 7, -7, 2]).astype(dtype), np.array([limits.min, limits.max], dtype)
    ]
    drawn = np.frombuffer(rng.bytes(bits * 1000), dtype) >> rng.integers(0, bits, 8000, dtype)
    a, b = drawn.reshape(2, -1)
    every_edge = np.array(list(itertools.product(edges, edges))).T
    a, b = np.concatenate([every_edge, (a, b), (a * b, b), (a * b - 1, b)], axis=1)
    np.testing.assert_array_equal(*compiled_and_defined(op, a, b))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_integer_power_is_exact_or_else_truncates_or_saturates(dtype):
    bases, exponents = [-3, -2, -1, 0, 1, 2, 3], [-65, -2, -1, 0, 1, 19, 64, 65]
    a, b = np.array(list(itertools.product(bases, exponents)), dtype).T
    with np.errstate(all="ignore"):
        wanted = convert(a.astype(float) ** b, np.dtype(dtype))
    np.testing.assert_array_equal(compiled_and_defined("Pow", a, b)[0], wanted)


@pytest.mark.parametrize("to", [2, 3, 6, 7, 9, 13])
def test_casts_from_floats_saturate(to):
    np.testing.assert_array_equal(*compiled_and_defined("Cast", SPECIAL, to=to))


def test_one_active_lane_of_a_select_compiles():
    net = Net()
    x = net.Slice(net.input(6, 9, 1, 8), [0], [8], [3], [2])
    model = net.model(net.MatMul(net.Tanh(x), net.Transpose(x, perm=[0, 1, 3, 2])))
    assert_close(
        tw.build(tw.from_onnx(model)).run(feeds(model)), onnxruntime_outputs(model, feeds(model))
    )

"""Circular functions, powers, casts and cumulative sums stay on the GPU."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.ir.scalar import convert
from tilewright.runtime.model import manifest_of

EDGES = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan]


def on_gpu(gpu, model, **dims):
    built = tw.build(tw.from_onnx(model, dims=dims), target=gpu)
    assert all(kernel.on_gpu for kernel in manifest_of(built).kernels)
    return built


@pytest.mark.parametrize("name", ["Sin", "Cos", "Tan"])
def test_a_circular_function_is_accurate_for_any_argument(gpu, name):
    rng, net = np.random.default_rng(0), Net()
    any_size = rng.standard_normal(3000) * 10.0 ** rng.uniform(-30, 37, 3000)
    near_zeros = np.arange(1, 1000) * np.pi / 2
    x = np.concatenate([EDGES, any_size, near_zeros, rng.uniform(-9, 9, 1000)]).astype("float32")
    (found,) = on_gpu(gpu, net.model(getattr(net, name)(net.input(x.size))))(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, getattr(np, name.lower())(x.astype(float)), 1e-6, 1e-44)


def test_a_power_is_accurate_and_has_the_special_cases_of_c(gpu):
    rng, net = np.random.default_rng(0), Net()
    usual = 10.0 ** rng.uniform(-3, 3, 2000), rng.uniform(-14, 14, 2000)
    near_one = 1 + rng.uniform(-1e-5, 1e-5, 500), rng.uniform(-5e6, 5e6, 500)
    pairs = np.transpose(list(itertools.product(EDGES, EDGES))), usual, near_one
    x, y = np.concatenate(pairs, axis=1).astype("float32")
    (found,) = on_gpu(gpu, net.model(net.Pow(net.input(x.size), net.input(x.size))))(x, y)
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(float), y.astype(float)).astype("float32")
    np.testing.assert_allclose(found, expected, 1e-6, 2e-45)
    np.testing.assert_equal(*(np.signbit(z[expected == 0]) for z in (found, expected)))


@pytest.mark.parametrize(
    ("axis", "exclusive", "reverse", "dtype"),
    [(1, 0, 0, "float32"), (1, 1, 1, "int64"), (1, 1, 0, "int32"), (0, 0, 1, "float32")],
)
def test_a_cumulative_sum_of_any_length(gpu, axis, exclusive, reverse, dtype):
    net = Net()
    summed = net.CumSum(net.input(3, "n", dtype=dtype), axis, exclusive=exclusive, reverse=reverse)
    built = on_gpu(gpu, net.model(summed), n=(1, 4096))
    for length in (1, 15, 16, 17, 256, 700, 4096):
        x = np.random.default_rng(length).integers(-9, 99, (3, length)).astype(dtype)
        flip = (lambda y: np.flip(y, axis)) if reverse else np.asarray
        np.testing.assert_equal(built(x)[0], flip(flip(x).cumsum(axis)) - x * exclusive)


@pytest.mark.parametrize(("to", "dtype"), [(2, "uint8"), (3, "int8"), (7, "int64")])
def test_a_cast_to_integers_saturates(gpu, to, dtype):
    net, x = Net(), np.float32([*EDGES, 127.5, -128.5, 300])
    (found,) = on_gpu(gpu, net.model(net.Cast(net.input(x.size), to=to)))(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, convert(x, np.dtype(dtype)))


def test_a_power_of_integers_is_exact(gpu):
    net, (x, y) = Net(), np.mgrid[-9:10, :19].reshape(2, -1)
    power = net.Pow(*(net.input(x.size, dtype="int64") for _ in range(2)))
    np.testing.assert_array_equal(on_gpu(gpu, net.model(power))(x, y)[0], x**y)

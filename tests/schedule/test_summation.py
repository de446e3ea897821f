"""Long sums of nearly equal terms keep their accuracy, in every rule."""

import numpy as np
import pytest

import tilewright as tw
from tests.gpu.device import attach
from tests.networks import Net
from tilewright.ir import evaluate

N = 200_000
WEIGHTS = np.full((N, 8), 1 / 3, "float32")
# For each rule: the shape of the input, the model, and the same in NumPy.
SUMS = {
    "row": ((2, N), lambda net, x: net.ReduceMean(x, [1]), lambda x: x.mean(1, keepdims=True)),
    "column": ((N, 8), lambda net, x: net.ReduceSum(x, [0]), lambda x: x.sum(0, keepdims=True)),
    "scattered": (
        (500, 2, 400),
        lambda net, x: net.ReduceSum(x, [0, 2]),
        lambda x: x.sum((0, 2), keepdims=True),
    ),
    "pool": (
        (1, 2, 300, 400),
        lambda net, x: net.AveragePool(x, kernel_shape=[300, 400]),
        lambda x: x.mean((2, 3), keepdims=True),
    ),
    "softmax": (
        (1, N),
        lambda net, x: net.Softmax(x),
        lambda x: np.exp(x) / np.exp(x).sum(),
    ),
    "one-row product": ((1, N), lambda net, x: net.MatMul(x, WEIGHTS), lambda x: x @ WEIGHTS),
    "product": ((12, N), lambda net, x: net.MatMul(x, WEIGHTS), lambda x: x @ WEIGHTS),
    "cumulative": ((N,), lambda net, x: net.CumSum(x, np.int64(0)), np.cumsum),
}


def blank_page(*shape):
    return np.float32(0.7 + 1e-4 * np.random.default_rng(0).standard_normal(shape))


def module_of(name, shape, **options):
    net = Net()
    return tw.from_onnx(net.model(SUMS[name][1](net, net.input(*shape))), **options)


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_errs_by_a_few_roundings(name):
    shape, _, exact = SUMS[name]
    x = blank_page(*shape)
    (found,) = tw.build(module_of(name, shape), math="strict")(x)
    np.testing.assert_allclose(found, exact(x.astype(float)), rtol=3e-6)


@pytest.mark.parametrize("name", ["row", "column", "one-row product"])
def test_a_long_sum_on_a_gpu_does_too(name, monkeypatch):
    shape, _, exact = SUMS[name]
    x = blank_page(*shape)
    (found,) = tw.build(module_of(name, shape), target=attach(monkeypatch))(x)
    np.testing.assert_allclose(found, exact(x.astype(float)), rtol=1e-5)


def test_a_sum_of_free_length_is_right_on_both_sides_of_a_block():
    model = tw.build(module_of("column", ("n", 8), dims={"n": (0, N)}))
    for length in (0, 1, 127, 128, 129, 257, N):
        x = blank_page(length, 8)
        np.testing.assert_allclose(model(x)[0][0], x.sum(0, float), rtol=3e-6)


def test_the_evaluator_that_folds_constants_sums_as_well():
    x = blank_page(N, 8)
    (found,) = evaluate(module_of("column", x.shape), x)
    np.testing.assert_allclose(found[0], x.sum(0, float), rtol=1e-7)


def test_a_product_whose_sum_is_cut_into_blocks_gives_zeros_when_that_is_empty():
    net = Net()
    model = net.model(net.MatMul(net.input(64, "k"), net.input("k", 40)))
    built = tw.build(tw.from_onnx(model, dims={"k": (0, N)}), threads=1)
    for depth in (3000, 0, 1):
        x, y = blank_page(64, depth), blank_page(depth, 40)
        np.testing.assert_allclose(built(x, y)[0], x.astype("float64") @ y, rtol=1e-5)

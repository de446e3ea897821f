"""Half floats and integers accumulate in a wider type, and attention keeps a NaN."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw
from tests.networks import Net
from tilewright.base.dtypes import HALVES, numpy_type

RANDOM = np.random.default_rng(0)


def result(define, *arrays, opset=23):
    net = Net(opset)
    inputs = [net.input(*x.shape, name=f"x{n}", dtype=x.dtype) for n, x in enumerate(arrays)]
    return tw.build(tw.from_onnx(net.model(define(net, *inputs))))(*arrays)[0]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def assert_rounded_once(found, exact):
    """Half a step of the type, and a little for the float32 arithmetic before it."""
    step = 2.0 ** (-10 if found.dtype.name == "float16" else -7)
    np.testing.assert_allclose(found.astype(float), exact, rtol=0.51 * step, atol=1e-6)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_softmax_may_sum_to_more_than_its_type_holds(dtype):
    x = (RANDOM.standard_normal((2, 100_000)) * [[0], [3]]).astype(numpy_type(dtype))
    assert_rounded_once(result(lambda net, x: net.Softmax(x), x), softmax(x.astype(float)))


@pytest.mark.parametrize(
    "norm",
    [
        lambda net, x: net.LayerNormalization(x, np.ones(64, "float16")),
        lambda net, x: net.MeanVarianceNormalization(x, axes=[-1]),
        lambda net, x: net.Div(
            centred := net.Sub(x, net.ReduceMean(x, [-1])),
            net.Sqrt(net.ReduceMean(net.Pow(centred, np.float16(2)), [-1])),
        ),
    ],
    ids=["operator", "function", "spelled out"],
)
def test_a_float16_norm_takes_values_whose_squares_overflow(norm):
    x = np.float16(RANDOM.standard_normal((3, 64)) * 2000)
    wide = x.astype(float)
    exact = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True)
    assert_rounded_once(result(norm, x), exact)


@pytest.mark.parametrize(
    "attention",
    [
        lambda net, q, k, v, mask: net.Attention(q, k, v, mask, scale=1.0),
        lambda net, q, k, v, mask: net.MatMul(
            net.Softmax(net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), mask)), v
        ),
    ],
    ids=["operator", "spelled out"],
)
def test_float16_attention_takes_scores_beyond_its_range(attention):
    q = np.full((1, 2, 5, 8), 4, "float16")
    k, v = np.float16(RANDOM.integers(-9, -1, (2, 1, 2, 5, 8)))
    mask = np.triu(np.full((5, 5), -65504, "float16"))  # the first row is masked whole
    exact = softmax(q.astype(float) @ k.swapaxes(2, 3) + mask) @ v
    assert_rounded_once(result(attention, q, k, v, mask), exact)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
def test_an_integer_mean_does_not_overflow(dtype):
    limits = np.iinfo(dtype)
    x = np.array([[limits.max] * 300, [limits.min] * 299 + [0]], dtype)
    found = result(lambda net, x: net.ReduceMean(x, [1], keepdims=0), x)
    assert found.tolist() == [limits.max, -(-limits.min * 299 // 300)]


def test_the_norm_of_integers_whose_squares_overflow():
    x = np.int32([[300_000, 400_000]])
    assert result(lambda net, x: net.ReduceL2(x, [1]), x).item() == 500_000


class Masked(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return scaled_dot_product_attention(q, k, v, mask)


def test_masked_attention_keeps_a_nan_and_gives_zeros_for_a_row_without_keys():
    q, k, v = torch.randn(3, 1, 2, 20, 8, generator=torch.Generator().manual_seed(0))
    q[0, 0, 2, 3] = k[0, 1, 0, 0] = torch.nan
    mask = torch.ones(20, 20, dtype=torch.bool).tril()
    mask[5] = False
    (found,) = tw.build(tw.from_torch(Masked().eval(), (q, k, v, mask)))(q, k, v, mask)
    assert np.isnan(found[0, 0]).any(1).nonzero()[0].tolist() == [2]
    assert not found[0, 0, 5].any() and np.isnan(found[0, 1, :5]).all()
    np.testing.assert_allclose(found[0, 0], Masked()(q, k, v, mask)[0, 0], atol=1e-5)

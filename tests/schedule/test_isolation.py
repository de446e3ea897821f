"""Under fast math, no value spoils an output that does not depend on it."""

import functools
import random

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.kernels import guarded_kernel, tasks_of
from tests.networks import Net
from tilewright.ir import index as ix
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.options.settings import Settings
from tilewright.schedule.algorithms import winograd

INTRUDERS = np.nan, np.inf, -np.inf, -3.4e38, -1e9, 3e4, 1e-25, 0


def convolution(*taps, stride=1, side=23, dilation=1):
    net, rank = Net(), len(taps)
    x = net.Transpose(net.input(2, *[side] * rank, 48), perm=[0, rank + 1, *range(1, rank + 1)])
    window = {"pads": [taps[0] // 2] * 2 * rank, "strides": [stride] * rank}
    y = net.Conv(x, net.weight(70, 48, *taps), dilations=[dilation] * rank, **window)
    return net.model(net.Transpose(y, perm=[0, *range(2, rank + 2), 1]))


def product(rows=37):
    net = Net()
    return net.model(net.MatMul(net.input(2, rows, 410), net.weight(410, 391)))


CASES = {
    "3x3 by 2x2": (convolution(3, 3), "winograd2x2"),
    "3x3 by 4x4": (convolution(3, 3), "winograd4x4"),
    "3x3 by 6x6": (convolution(3, 3), "winograd6x6"),
    "5x5": (convolution(5, 5), "winograd4x4"),
    "strided": (convolution(3, 3, stride=2, side=47), "winograd4x4"),
    "free sides": (convolution(3, 3, side="n"), "winograd4x4"),
    "7 taps": (convolution(7, side=301), "winograd2"),
    "dilated": (convolution(3, 3, side=34, dilation=2), "winograd4x4"),
    "7 taps whole": (convolution(7, side=301), "winograd4"),
    "11 dilated taps in pieces": (convolution(11, side=601, dilation=3), "winograd5"),
    "free length in pieces": (convolution(11, side="m"), "winograd3"),
    "product": (product(), "strassen"),
    "free rows": (product("n"), "strassen"),
}


@functools.cache
def kernel(case):
    """Returns a function that checks the kernel on some inputs, and the shapes of those."""
    model, algorithm = CASES[case]
    dims = {"m": "1:900@400"} if "length" in case else {"n": "1:64@40"} if "free" in case else {}
    (task,), rng = tasks_of(model, Settings.of(threads=2), dims=dims), random.Random(case)

    def choose(name, options, _):
        return algorithm if name == "algorithm" else rng.choice(options)

    space = task.schedule(choose)[1]
    assert algorithm in space.options["algorithm"]
    run, sizes = guarded_kernel(task, space.chosen), {s: s.high // 3 for s in task.func.symbols}

    def results(*inputs):
        (exact,) = evaluate_prim_func(task.func, inputs, sizes, precise=True)
        return run(inputs, [np.empty(exact.shape, "float32")], [*sizes.values()])[0], exact

    return results, [ix.concrete(buffer.shape, sizes) for buffer in task.func.inputs]


def drawn(case):
    results, shapes = kernel(case)
    random = np.random.default_rng(0)
    return results, *(random.standard_normal(shape, "float32") for shape in shapes), random


def assert_within_budget(found, exact, axis=-1):
    """Each row is judged by its own size, so one of zeros must be exact."""
    largest = abs(exact).max(axis, keepdims=True)
    is_ordinary = np.broadcast_to(largest < 1e37, exact.shape)
    assert is_ordinary.mean() > 0.2
    assert (abs(found - exact) <= 1e-4 * largest)[is_ordinary].all()


@pytest.mark.parametrize("case", CASES)
@np.errstate(all="ignore")
def test_a_row_or_pixel_of_any_size_spares_its_neighbours(case):
    results, x, w, random = drawn(case)
    for value in INTRUDERS:
        scattered = np.where(random.random((*x.shape[:-1], 1)) < 0.02, np.float32(value), x)
        padded, alone = x.copy(), np.zeros_like(x)
        padded[:, 11:] = alone[:, 11, ..., 5] = value
        padded[1] = x[1]
        for each in (scattered, padded, alone):
            assert_within_budget(*results(each, w))


@pytest.mark.parametrize("case", CASES)
def test_an_infinity_keeps_its_sign_in_the_outputs_that_read_it(case):
    results, x, w, _ = drawn(case)
    x[1, 6, ..., 3].flat[0] = -np.inf
    found, exact = results(x, w)
    assert np.isinf(exact).any()
    np.testing.assert_array_equal(found[np.isinf(exact)], exact[np.isinf(exact)])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9, 1e-9, 0])
@np.errstate(all="ignore")
def test_a_column_of_weights_spares_the_others(value):
    results, x, w, _ = drawn("product")
    w[:, 7] *= np.float32(value)
    w[5, 200] = value
    assert_within_budget(*results(x, w), axis=(0, 1))


def test_a_huge_feature_with_tiny_weights_spoils_nothing():
    results, x, w, _ = drawn("product")
    x[..., 3], x[..., 140] = x[..., 3] * 1e8, -1e9
    w[3], w[140] = w[3] / 1e8, 0
    assert_within_budget(*results(x, w))


@pytest.mark.parametrize("case", ["3x3 by 6x6", "11 dilated taps in pieces"])
def test_zeros_and_ordinary_values_never_take_the_slow_path(monkeypatch, case):
    """With no weights to recover, the slow path would give zeros."""
    real = winograd.strided_matrices

    def without_recovery(*sizes):
        return real(*sizes)._replace(recover=0 * real(*sizes).recover)

    monkeypatch.setattr(winograd, "strided_matrices", without_recovery)
    results, shapes = kernel.__wrapped__(case)
    x, w = (np.random.default_rng(0).standard_normal(shape, "float32") for shape in shapes)
    x[:, 5:14, 3:17] = 0
    assert_within_budget(*results(np.maximum(x, 0), w))
    x[(0, *[20] * (x.ndim - 2))] = 1e9
    found, exact = results(x, w)
    assert (exact.any(-1) & ~found.any(-1)).any()


def test_a_request_of_nan_or_of_padding_alone_spares_its_batch():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 256, batch_first=True).eval()
    x, padding = torch.randn(4, 16, 256), torch.zeros(4, 16, dtype=torch.bool)
    built = tw.build(tw.from_torch(layer, (x, None, padding)))
    x[0, 3, 0], padding[2] = torch.nan, True
    expected = layer(x, None, padding).detach()
    np.testing.assert_allclose(built(x, padding)[0][1::2], expected[1::2], atol=1e-4)

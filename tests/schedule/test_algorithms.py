"""The error budget: 1e-4 of the largest magnitude in the same row or pixel, on heavy tails."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import guarded_kernel, tasks_of
from tests.networks import Net, feeds
from tilewright.backend import backends_for
from tilewright.compiler.compilation import Compilation
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.options.settings import Settings
from tilewright.schedule.algorithms.winograd import strided_matrices
from tilewright.schedule.knobs import Space, typical_points

FAST, STRICT = Settings.of(threads=2), Settings.of(threads=2, math="strict")


def convolution(size, batch=1, side=30, channels=128, stride=1):
    net = Net()
    x = net.Transpose(net.input(batch, side, side, channels), perm=[0, 3, 1, 2])
    y = net.Conv(
        x, net.weight(channels, channels, size, size), pads=[size // 2] * 4, strides=[stride] * 2
    )
    return net.model(net.Transpose(y, perm=[0, 2, 3, 1]))


def signal(taps, dilation=1, before="Identity", channels=128, filters=128):
    net = Net()
    x = getattr(net, before)(net.Transpose(net.input(1, 700, channels), perm=[0, 2, 1]))
    y = net.Conv(x, net.weight(filters, channels, taps), dilations=[dilation], pads=[1, 1])
    return net.model(net.Transpose(y, perm=[0, 2, 1]))


def product(*rows):
    net = Net()
    return net.model(net.MatMul(net.input(*rows, 768), net.weight(768, 769)))


def algorithms(task, settings=FAST):
    space = Space(settings)
    task.rule.apply(task.func, space)
    return space.options["algorithm"]


def run(task, algorithm, inputs, like):
    fast = replace(task, backend=backends_for(FAST)["cpu"])
    return guarded_kernel(fast, {"algorithm": algorithm})(
        inputs, [np.zeros(like.shape, "float32")]
    )[0]


@pytest.mark.parametrize("stride", [1, 2, 4])
@pytest.mark.parametrize(
    ("outputs", "taps"), [(2, 3), (3, 3), (4, 3), (5, 3), (6, 3), (4, 7), (5, 6)]
)
def test_derived_matrices_give_the_correlation(outputs, taps, stride):
    random = np.random.default_rng(0)
    data, weights = random.normal(size=(outputs - 1) * stride + taps), random.normal(size=taps)
    a, g, b, recover = strided_matrices(outputs, taps, stride)
    np.testing.assert_allclose(recover @ g, np.eye(taps), atol=1e-9)
    expected = np.correlate(data, weights)[::stride]
    np.testing.assert_allclose(a @ ((g @ weights) * (b @ data)), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("model", "among"),
    [
        (convolution(3), "winograd6x6"),
        (convolution(5), "winograd4x4"),
        (convolution(3, side=60, stride=2), "winograd6x6"),
        (signal(5, dilation=3), "winograd6"),
        (signal(7), "winograd4"),
        (signal(11, dilation=5), "winograd5"),
        (product(1, 197), "strassen"),
    ],
    ids=["3x3", "5x5", "strided", "5 taps", "7 taps", "11 taps", "matmul"],
)
def test_every_algorithm_keeps_the_error_budget(model, among):
    (task,), random = tasks_of(model), np.random.default_rng(0)
    inputs = [random.standard_t(3, buffer.shape).astype("float32") for buffer in task.func.inputs]
    (exact,) = evaluate_prim_func(task.func, inputs, precise=True)
    assert among in algorithms(task)
    for name in algorithms(task):
        error = abs(run(task, name, inputs, exact) - exact).max(axis=-1) / abs(exact).max(axis=-1)
        assert error.max() <= 1e-4, name


@pytest.mark.parametrize(("taps", "dilation"), [(3, 5), (7, 1), (11, 3), (31, 1)])
def test_a_long_filter_takes_half_the_multiplications_by_default(taps, dilation):
    (task,) = tasks_of(signal(taps, dilation), FAST)
    nests = (nest for root in task.schedule()[0].nests for nest in root.walk())
    (sums,) = (nest.stage for nest in nests if nest.stage.buffer.name == "product")
    assert 2 * typical_points((*sums.axes, *sums.reduce_axes)) < task.flops / 2


@pytest.mark.parametrize("encode_first", [False, True])
def test_a_filter_in_pieces_takes_signals_of_any_length_and_batch(encode_first):
    net = Net()
    x = net.Transpose(net.input("items", "length", 32), perm=[0, 2, 1])
    y = net.conv(x, 32, 40, 11, dilations=[3], pads=[15, 15])
    module = tw.from_onnx(net.model(y), dims={"items": "0:3", "length": "0:900@800"})
    compilation = Compilation(module, FAST)
    knobs = {"algorithm": "winograd5", "winograd5.encode_first": encode_first}
    model = compilation.build(dict.fromkeys(compilation.tasks, knobs))
    for shape in [(0, 9), (2, 0), (1, 1), (3, 14), (3, 15), (2, 16), (2, 900)]:
        x = net.weight(*shape, 32)
        np.testing.assert_allclose(model(x)[0], tw.ir.evaluate(module, x)[0], atol=1e-4)


def test_only_the_filters_that_were_revised_lose_their_first_records():
    kept = convolution(3), convolution(5), signal(3), signal(7, channels=4), product(1, 197)
    revised = signal(3, dilation=2), signal(7), signal(3, before="Sin"), signal(7, filters=1)
    versions = [task.rule.version for model in (*kept, *revised) for task in tasks_of(model)]
    assert versions == [1] * len(kept) + [2] * len(revised)


def test_the_rows_of_a_plain_matrix_may_be_batch_items_and_are_never_paired():
    assert algorithms(*tasks_of(product(128))) == ["direct"]


@pytest.mark.parametrize("model", [convolution(3), product(1, 128)], ids=["conv", "matmul"])
def test_strict_math_keeps_a_nan_to_the_outputs_that_read_it(model):
    assert algorithms(*tasks_of(model), STRICT) == ["direct"]
    module, inputs = tw.from_onnx(model), feeds(model)
    inputs["x"][0, 9, 9] = np.nan
    found, expected = (
        tw.build(module, math="strict").run(inputs),
        tw.ir.evaluate(module, inputs["x"]),
    )
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))

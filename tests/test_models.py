"""Whole networks, from ONNX to native code, against ONNX Runtime."""

from itertools import combinations

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs

MODELS = {
    "mlp": networks.mlp,
    "cnn": networks.cnn,
    "cnn on a batch": lambda: networks.cnn(batch=3, size=23),
    "encoder": networks.encoder,
    "encoder, scaled before": lambda: networks.encoder(batch=2, scale="query"),
    "encoder, scaled twice": lambda: networks.encoder(batch=2, tokens=40, scale="both"),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_a_built_model_agrees_with_onnxruntime(name, threads):
    model = MODELS[name]()
    inputs = feeds(model)
    built = tw.build(tw.from_onnx(model), threads=threads)
    assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))


def test_one_build_serves_every_length_and_batch():
    model = networks.encoder("batch", "tokens")
    built = tw.build(tw.from_onnx(model, dims={"batch": (1, 4), "tokens": (1, 64)}), threads=2)
    for batch, tokens in [(1, 1), (1, 13), (3, 7), (4, 64), (2, 41)]:
        inputs = feeds(model, batch=batch, tokens=tokens)
        assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))


def test_one_build_serves_every_image_size():
    model = networks.cnn(size="side")
    built = tw.build(tw.from_onnx(model, dims={"side": (8, 60)}), threads=2)
    for side in (8, 9, 31, 60):
        inputs = feeds(model, side=side)
        assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize("scale", ["scores", "both"])
@pytest.mark.parametrize("masked", [-np.inf, -3.4e38])
def test_a_fully_masked_row_gives_what_the_definition_gives(scale, masked):
    net = Net()
    x, mask = net.input(1, 9, 16), net.input(1, 1, 9, 9)
    model = net.model(net.attention(x, x, x, 2, 8, mask, scale))
    inputs = feeds(model)
    inputs["y"][0, 0, 4] = inputs["y"][0, 0, 6, 2:] = masked
    module = tw.from_onnx(model)
    found = tw.build(module).run(inputs)
    assert_close(found, tw.ir.evaluate(module, *inputs.values()))
    assert np.isnan(found[0][0, 4]).all() == (scale == "scores" and masked == -np.inf)


def test_outputs_may_repeat_or_be_an_input_or_a_constant():
    net = Net()
    x = net.input(2, 3)
    y = net.Relu(x)
    model = net.model(y, net.Identity(y), net.Identity(x), net.Identity(net.weight(4)), net.Neg(y))
    inputs = feeds(model)
    outputs = tw.build(tw.from_onnx(model)).run(inputs)
    assert_close(outputs, onnxruntime_outputs(model, inputs))
    assert not any(np.shares_memory(a, b) for a, b in combinations([*outputs, inputs["x"]], 2))


def test_a_long_chain_is_ordinary_input():
    net = Net()
    x = net.input(8)
    for _ in range(1500):
        x = net.Add(net.Neg(x), 0.25)
    inputs = {"x": np.arange(8, dtype="float32")}
    np.testing.assert_array_equal(tw.build(tw.from_onnx(net.model(x))).run(inputs)[0], inputs["x"])

"""Dimensions that the user leaves open get sizes that the model can take."""

import logging
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import networks
from tests.commands import result, run
from tests.compiler.test_library import emit, run_example
from tests.networks import Net, assert_agrees, feeds
from tilewright.runtime.model import manifest_of


@pytest.fixture
def chosen(caplog):
    def flags(model, **options):
        caplog.set_level(logging.INFO)
        tw.from_onnx(model, **options)
        return caplog.messages[-1].partition(": ")[2]

    return flags


def hourglass():
    net = Net()
    x = net.input(1, 2, "height", "width")
    small = net.MaxPool(x, kernel_shape=[1, 1], strides=[8, 8])
    return net.model(net.Concat(x, net.Resize(small, "", np.float32([1, 1, 8, 8])), axis=1))


def test_a_range_ends_where_the_model_does(chosen):
    assert chosen(networks.encoder("b", "n")) == "--dim b=1 --dim n=1:64"
    assert chosen(hourglass(), dims={"width": 16}) == "--dim height=8:4096:8@256"
    net = Net()
    model = net.model(net.conv(net.input(1, 1, "n"), 1, 2, 21))
    assert chosen(model) == "--dim n=21:8192"


def test_sizes_never_contradict_each_other(chosen):
    assert chosen(networks.encoder(None, None)).endswith("--dim mask.1=ids.1")
    net = Net()
    net.nodes.append(onnx.helper.make_node("Add", [net.input(None, 4), "state"], ["stateN"]))
    net.input(2, None, 4, name="state")
    assert chosen(net.model("stateN")) == "--dim x.0=1 --dim state.1=x.0"


def test_a_line_for_pasting_gives_the_shell_the_same_words(chosen):
    net = Net()
    line = chosen(net.model(net.Neg(net.input("batch size", "it's\na $n", dtype="int64"))))
    words = subprocess.check_output(["bash", "-c", f"printf '%s|' {line}"], text=True)
    assert "\n" not in line
    assert words == "--dim|batch size=1|--dim|it's\na $n=1:2048|"


def test_a_dimension_that_cannot_be_free_is_named_with_no_size():
    net = Net()
    indices = net.input(1, "depth", dtype="int64")
    with pytest.raises(tw.TilewrightError, match=r"(?s)rank depends on.*--dim depth=N"):
        tw.from_onnx(net.model(net.GatherND(net.weight(2, 2), indices)))


def test_open_channels_become_those_that_the_weights_take(chosen):
    net = Net()
    assert chosen(net.model(net.conv(net.input(1, "channels", 9), 3, 2, 1))) == "--dim channels=3"


def test_a_range_may_have_a_step():
    model, dims = hourglass(), {"height": "8:64:8@16", "width": (16, 48, 16)}
    inputs = feeds(model, height=24, width=32)
    built = assert_agrees(model, inputs, feeds(model, height=8, width=48), dims=dims)
    assert built.inputs[0].shape == [1, 2, "height", "width"]
    assert manifest_of(built).dims == {"height": [8, 64], "width": [16, 48]}
    with pytest.raises(tw.TilewrightError, match=r"'width' is 24.* multiples of 16"):
        built.run(feeds(model, height=8, width=24))
    emit(model, dims=dims)
    np.testing.assert_array_equal(run_example(inputs, built.run(inputs)), built.run(inputs))
    assert "no multiple of 16" in run_example(feeds(model, height=8, width=24), built.run(inputs))
    for text in ("8:60:8", "4:64:8", "8:64:0", "8:64:8@12"):
        with pytest.raises(tw.TilewrightError, match="multiples like"):
            tw.from_onnx(model, dims={"height": text})


def test_tune_takes_sizes_from_samples_and_build_recalls_them():
    net = Net()
    onnx.save(model := net.model(net.Relu(net.input("b", "n", "w"))), "m.onnx")
    Path("some samples").mkdir()
    for rows in (5, 9, 20):
        np.savez(f"some samples/é{rows}.npz", **feeds(model, b=2, n=rows, w=3))
    Path("a.toml").write_bytes(
        b"\xef\xbb\xbfinputs = '.\\some samples'\r\ntrials = \"2\"\r\ntarget = 'HOST'"
    )
    assert "--dim b=2 --dim n=1:32@9,5,20 --dim w=3" in run("tune m.onnx --config a.toml").stderr
    assert result("build m.onnx --from-db --strict")["missing"] == 0
    assert result("tilewright info model.tw")["dims"] == {"n": [1, 32]}

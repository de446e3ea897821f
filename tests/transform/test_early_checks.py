"""A check of sizes does not cut a convolutional network in two."""

import pytest

import tilewright as tw
from tests.kernels import tasks_of
from tests.networks import Net, assert_agrees, assert_close, feeds, onnxruntime_outputs

DIMS = {"n": "1:99", "m": "1:99"}


def branches(taps):
    """The run must check that two filtered signals have one length before it adds them."""
    net = Net()
    signals = (net.input(1, 8, length) for length in DIMS)
    a, b = (net.conv(x, 8, 24, taps, pads=[taps // 2] * 2) for x in signals)
    return net.model(net.conv(net.Add(a, b), 24, 16, 1))


def antialiased():
    """The run must find how wide the filter is before it resizes."""
    net = Net()
    wide = net.conv(net.input(1, 8, "n", "m"), 8, 24, 1, 1)
    small = net.Resize(wide, "", "", [1, 24, 5, 6], mode="linear", antialias=1)
    return net.model(net.conv(small, 24, 16, 1, 1))


@pytest.mark.parametrize("model", [branches(7), branches(1), antialiased()], ids=["7", "1", "size"])
def test_signals_stay_channels_last_across_a_check(model):
    shapes = [task.func.outputs[0].shape for task in tasks_of(model, dims=DIMS)]
    assert {shape[-1] for shape in shapes if 24 in shape} == {24}


def test_a_moved_check_still_guards_the_run():
    built = tw.build(tw.from_onnx(model := branches(7), dims=DIMS))
    for inputs in (feeds(model, n=40, m=40), feeds(model, n=40, m=1)):
        assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))
    with pytest.raises(tw.TilewrightError, match="do not broadcast"):
        built.run(feeds(model, n=40, m=41))


@pytest.mark.parametrize(
    "following",
    [
        lambda net, seen: net.Concat(seen, net.Tanh(seen), axis=0),
        lambda net, seen: net.Concat(seen, net.ReduceSum(seen, [2]), axis=2),
        lambda net, seen: net.Slice(seen, [1], [99], [2]),
    ],
)
def test_a_loop_takes_the_next_size_of_its_state_only_after_its_kernels(following):
    net = Net()
    first = net.conv(net.input(1, 8, 6), 8, 8, 3, pads=[1, 1])
    body = net.graph(lambda _, going, x: (going, following(net, x)), "int64", "bool", "float32")
    assert_agrees(net.model(net.Loop(4, True, first, body=body)))


def test_nor_does_a_model_with_a_state_delay_those_kernels():
    net = Net()
    x, past = net.input(2, 6), net.input(2, 1)

    def step(turn, going, seen):
        return going, net.Concat(seen, net.Sin(seen), axis=1), net.ReduceSum(seen, [1])

    body = net.graph(step, "int64", "bool", "float32")
    model = net.model(*net.Loop(3, True, x, body=body, outputs=2), present := net.Neg(past))
    built, given = tw.build(tw.from_onnx(model, state={past: present})), feeds(model)
    found = built(given[x], state=built.new_state())
    assert_close(found, onnxruntime_outputs(model, given)[:2])

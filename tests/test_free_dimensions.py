import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.compiler.compilation import Compilation
from tilewright.runtime.model import manifest_of
from tilewright.tuner.measure import trial


def cached_attention():
    net = Net()
    x, past = net.input(1, "new", 32), net.input(1, "past", 32)
    mask = net.input(1, "past + new")
    seen = net.Concat(past, net.linear(x, 32, 32), axis=1)
    return net.model(net.attention(x, seen, seen, 2, 16, mask), seen)


def test_a_cache_may_start_empty_and_a_dimension_may_be_a_formula():
    model = cached_attention()
    module = tw.from_onnx(model, dims={"new": "1:20@1,8", "past": "0:99@30"})
    tw.tune(module, trials=6, db="a.db")
    built = tw.build(module, db="a.db")
    assert manifest_of(built).samples == [{"new": 1, "past": 30}, {"new": 8, "past": 30}]
    for new, past in [(7, 0), (1, 0), (1, 7), (20, 99)]:
        inputs = feeds(model, new=new, past=past, **{"past + new": past + new})
        assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))
    with pytest.raises(tw.TilewrightError, match="sizes that agree"):
        built.run(feeds(model, new=2, past=2, **{"past + new": 5}))


def test_a_dimension_with_no_name_is_called_after_its_place(caplog):
    net = Net()
    model = net.model(net.Relu(net.input(2, None)))
    with caplog.at_level("INFO", "tilewright"):
        tw.from_onnx(model)
    assert "--dim x.1=1:" in caplog.text
    built = tw.build(tw.from_onnx(model, dims={"x.1": (1, 9)}))
    assert built(np.ones((2, 5), "float32"))[0].shape == (2, 5)


@pytest.mark.parametrize(
    "said", ["9:1", "1:9@10", "1:", "-3", "new**2", "other+1", "past-new", 1.5]
)
def test_a_size_that_makes_no_sense_is_refused(said):
    with pytest.raises(tw.TilewrightError, match=r"past \+ new"):
        tw.from_onnx(cached_attention(), dims={"new": (1, 9), "past": (0, 9), "past + new": said})


def product_task(said):
    net = Net()
    model = net.model(net.linear(net.input("n", 32), 32, 32))
    return Compilation(tw.from_onnx(model, dims={"n": said})).tasks[0]


def test_a_candidate_is_timed_at_every_size_that_matters(monkeypatch):
    task, seen = product_task("1:512@16,3,400"), []

    def time_against(runner, *_):
        seen.append(runner._dims)
        return trial.Timing({16: 1.0, 3: 2.0, 400: 8.0}[seen[-1][0]], 1.0)

    monkeypatch.setattr(trial, "time_against", time_against)
    kernel = task.backend.compile(task.func, {})
    timing = trial.measure(trial.Workload(task.key, task.func, task.backend), kernel, kernel, 1)
    assert (seen, timing.ratio) == ([[16], [3], [400]], pytest.approx(2))
    assert task.key != product_task("1:512").key


def test_memory_follows_the_sizes_seen_and_weights_are_held_once():
    model = networks.encoder("b", "n")
    free = tw.build(tw.from_onnx(model, dims={"b": (1, 10**6), "n": (1, 64)}), math="strict")
    fixed = tw.build(tw.from_onnx(model, dims={"b": 1, "n": 64}), math="strict")
    assert manifest_of(free).weight_bytes < 1.1 * manifest_of(fixed).weight_bytes
    free.run(feeds(model, b=1, n=8))
    (context,) = free._idle
    assert sum(context._slots[1::2]) < 1 << 20


@pytest.mark.parametrize("step", [4, 32, 840])
def test_a_size_may_be_a_multiple_of_every_loops_step(step):
    net = Net()
    x = net.conv(net.input(1, 3, 2, "w"), 3, 16, 1, 1)
    x = net.Softmax(net.conv(x, 16, 16, 3, 3, group=16, pads=[1] * 4))
    model = net.model(x)
    runs = (feeds(model, w=n * step) for n in (3, 1, 2))
    networks.assert_agrees(model, *runs, dims={"w": f"{step}:{4 * step}:{step}"})


def test_a_reshape_infers_a_size_beside_strided_ones_from_data():
    net = Net()
    kept = net.Compress(net.input(1, 8, 7, "w"), net.Greater(net.input(7), 0.0), axis=2)
    x = net.MaxPool(kept, kernel_shape=[3, 3], pads=[1] * 4, strides=[3, 3])
    model = net.model(net.Reshape(x, net.Concat([2, -1], net.Shape(x, start=2), axis=0)))
    networks.assert_agrees(model, feeds(model, w=4), feeds(model, 1, w=13), dims={"w": "4:16"})

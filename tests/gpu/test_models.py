"""Whole models on a GPU, and across it and the CPU, against the CPU's build."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.gpu.device import tally
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tests.transform.test_devices import X, with_a_function_on_the_gpu
from tests.transform.test_pipeline import GRAPH_SEEDS, on_random_schedules, random_graph
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of, profile


def agreeing(model, *inputs, dims=None, **options):
    module = tw.from_onnx(model, dims=dims)
    built, on_cpu = tw.build(module, **options), tw.build(module)
    for given in inputs or [feeds(model), feeds(model, seed=1)]:
        assert_close(built.run(given), on_cpu.run(given))
    return built


def devices(model):
    return {kernel.on_gpu for kernel in manifest_of(model).kernels}


@pytest.mark.parametrize(
    ("model", "place"),
    [
        (networks.encoder(batch=2), {}),
        (networks.encoder(batch=2), {"Softmax": "cpu", "Gather": "cpu"}),
        (networks.cnn(), {}),
        (networks.cnn(), {"*": "cpu", "Conv": "cuda"}),
    ],
    ids=["encoder", "split encoder", "cnn", "split cnn"],
)
def test_a_model_gives_what_the_cpu_build_gives(gpu, model, place):
    built = agreeing(model, target=gpu, place=place)
    assert devices(built) == ({True, False} if place else {True})
    assert (manifest_of(built).arena_bytes > 0) == bool(place)
    assert manifest_of(built).gpu.arena_bytes > 0


@pytest.mark.parametrize("seed", GRAPH_SEEDS[: len(GRAPH_SEEDS) // 2])
def test_a_random_graph_is_right_wherever_its_nodes_are(gpu, seed):
    model, rng = random_graph(seed), random.Random(seed)
    place = {node.name: "cpu" for node in model.graph.node if rng.random() < seed % 2 / 4}
    built = on_random_schedules(model, Settings.of(gpu, place=place), rng)
    assert_close(built.run(feeds(model)), networks.onnxruntime_outputs(model, feeds(model)))


def test_a_reduction_may_decide_an_index(gpu):
    net = Net()
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "storage_order": 1}
    agreeing(net.model(*net.MaxPool(net.input(1, 1, 5, 5), **window, outputs=2)), target=gpu)


def test_the_padding_round_a_gather_is_not_taken_for_an_index(gpu):
    net = Net()
    picked = net.Gather(net.input(1, 2, 5, 5), [4, 0, 2], axis=2)
    agreeing(net.model(net.MaxPool(picked, kernel_shape=[3, 3], pads=[1] * 4)), target=gpu)


def test_one_build_serves_every_length_and_batch(gpu):
    model = networks.encoder("batch", "tokens")
    sizes = [(1, 1), (3, 7), (2, 64), (1, 13)]
    inputs = [feeds(model, batch=batch, tokens=tokens) for batch, tokens in sizes]
    agreeing(model, *inputs, dims={"batch": (1, 4), "tokens": (1, 64)}, target=gpu)


def test_a_loop_with_a_growing_state_runs_inside_a_branch(gpu):
    net = Net()
    x, count = net.input(1, 8), net.input(dtype="int64")

    def one_turn(turn, going, seen):
        row = net.Tanh(net.linear(net.ReduceSum(seen, [0]), 8, 8))
        return net.Less(turn, 4), net.Concat(seen, row, axis=0), net.Add(row, x)

    body = net.graph(one_turn, "int64", "bool", "float32")
    then = net.graph(lambda: net.Loop(count, True, x, body=body, outputs=2))
    otherwise = net.graph(lambda: [net.Neg(x), net.weight(1, 1, 8)])
    model = net.model(
        *net.If(net.Less(0, count), then_branch=then, else_branch=otherwise, outputs=2)
    )
    agreeing(model, *(feeds(model) | {"y": np.array(n)} for n in (1, 0, 99, 3)), target=gpu)


def test_pins_in_python_hold_with_a_kernel_that_has_no_gpu_rule(gpu):
    module = with_a_function_on_the_gpu()
    assert_close(tw.build(module, target=gpu)(X), [np.exp(X * X)])
    net = Net()
    model = net.model(net.Exp(net.Atan(net.Relu(net.input(4, 9)))))
    with pytest.warns(tw.TilewrightWarning, match="no GPU rule"):
        assert devices(agreeing(model, target=gpu)) == {True, False}


def test_a_bad_index_is_an_error_and_the_next_run_is_right(gpu):
    model = networks.encoder()
    built, inputs = tw.build(tw.from_onnx(model), target=gpu), feeds(model)
    expected = built.run(inputs)
    with pytest.raises(tw.TilewrightError, match=r"index is out of range.*Gather"):
        built.run(inputs | {"ids": inputs["ids"] + 50})
    np.testing.assert_equal(built.run(inputs), expected)


def test_a_saved_build_runs_from_several_threads_and_can_be_profiled(gpu):
    model = networks.mlp()
    tw.build(tw.from_onnx(model), target="cuda:sm_80").save("a.tw")
    loaded, inputs = tw.load("a.tw"), [feeds(model, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for given, found in zip(inputs, pool.map(loaded.run, inputs), strict=True):
            assert_close(found, networks.onnxruntime_outputs(model, given))
    assert (profile(loaded, list(inputs[0].values())) > 0).tolist() == [True] * 3


def test_weights_are_uploaded_once_and_a_run_replays_one_graph(simulated):
    model = networks.mlp()
    built, inputs = tw.build(tw.from_onnx(model), target=simulated), feeds(model)
    built.run(inputs)
    names = "uploaded bytes", "recorded graphs", "replayed graphs"
    before = np.array(list(map(tally, names)))
    built.run(inputs)
    assert (np.array(list(map(tally, names))) - before).tolist() == [inputs["x"].nbytes, 0, 1]


def test_running_out_of_memory_is_an_error_that_passes(gpu):
    net = Net()
    x = net.input("n", 1)
    square = net.Softmax(net.MatMul(x, net.Transpose(x)))
    model = net.model(net.ReduceMax(net.MatMul(square, square), [1]))
    built = tw.build(tw.from_onnx(model, dims={"n": (1, 400_000)}), target=gpu)
    with pytest.raises(tw.TilewrightError, match="GPU is out of memory"):
        built.run(feeds(model, n=400_000))
    small = feeds(model, n=5)
    assert_close(built.run(small), networks.onnxruntime_outputs(model, small))


def test_each_band_of_a_size_is_launched_for_its_own_sizes(gpu):
    model = networks.encoder(1, "tokens")
    built = tw.build(tw.from_onnx(model, dims={"tokens": "1:40@1,32"}), target=gpu)
    assert any(kernel.name.endswith(".many") for kernel in manifest_of(built).kernels)
    for inputs in (feeds(model, tokens=n) for n in (1, 5, 1)):
        assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))


def test_regions_and_blocks_are_sampled(gpu):
    net = Net(22)
    x = net.input(1, 18, 4, 5)
    regions = net.RoiAlign(x, np.float32([[0.5, 1, 4, 3.5]]), [0], output_width=2, sampling_ratio=2)
    image = net.Col2Im(net.Reshape(x, [1, 18, 20]), [8, 10], [3, 3], strides=[2, 2], pads=[1] * 4)
    agreeing(
        net.model(regions, net.DeformConv(x, net.weight(2, 18, 3, 3), x, pads=[1] * 4), image),
        target=gpu,
    )

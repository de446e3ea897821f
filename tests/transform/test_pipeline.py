import os
import random

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests import networks
from tests.kernels import tasks_of
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.compiler.compilation import Compilation
from tilewright.ir import evaluate, verify
from tilewright.ir.index import Axis
from tilewright.options.settings import Settings
from tilewright.transform.devices.plan_devices import plan_devices
from tilewright.transform.pipeline import ON_KERNELS, ON_OPERATORS


def rules(model):
    return [task.rule.name for task in tasks_of(model)]


@pytest.mark.parametrize(
    "model", [networks.cnn(size=12), networks.encoder(2, scale="both")], ids=["cnn", "encoder"]
)
def test_every_pass_keeps_the_meaning_and_a_valid_module(model):
    inputs, module = feeds(model), tw.from_onnx(model)
    expected = onnxruntime_outputs(model, inputs)
    for run in (*ON_OPERATORS, plan_devices, *ON_KERNELS):
        module = run(module)
        verify(module)
        assert_close(evaluate(module, *inputs.values()), expected)


@pytest.mark.parametrize("scale", ["scores", "query", "both"])
def test_attention_is_one_kernel_after_one_product_however_it_is_spelled(scale):
    found = rules(networks.encoder(batch=2, scale=scale))
    masks = "elementwise", "rows"  # the mask as a bias, and its spans
    assert sorted(found) == sorted(["attention", *["contraction"] * 4, "rows", "rows", *masks])


def test_no_kernel_of_a_convolutional_block_only_moves_or_adds():
    net = Net()
    x = net.conv(net.input(1, 3, 16, 16), 3, 8, 3, 3, pads=[1] * 4)
    x = net.Relu(net.BatchNormalization(x, *(abs(net.weight(8)) for _ in range(4))))
    x = net.Relu(net.Add(net.conv(net.Pad(x, [0, 0, 1, 1] * 2), 8, 8, 3, 3), x))
    first, second = tasks_of(net.model(x))
    assert first.func.outputs[0].shape == (1, 16, 16, 8), "channels come last"
    assert [buffer.shape for buffer in first.func.inputs if buffer.constant] == [
        (8, 3, 3, 3),
        (8, 1, 1),
    ]
    assert first.nodes == ["Conv_0", "BatchNormalization_1", "Relu_2"]
    assert second.nodes == ["Pad_3", "Conv_4", "Add_5", "Relu_6"]


@pytest.mark.parametrize("groups", [1, 4])
def test_an_exported_group_norm_sums_whole_channels_and_divides_no_index(groups):
    net = Net()
    x = net.Add(net.conv(net.input(2, 3, "h", 7), 3, 12, 1, 1), 50.0)
    scales = np.ones(groups, "f"), np.zeros(groups, "f")
    normal = net.InstanceNormalization(net.Reshape(x, [0, groups, -1]), *scales)
    model = net.model(net.conv(net.Reshape(normal, net.Shape(x)), 12, 5, 1, 1))
    module, inputs = tw.from_onnx(model, dims={"h": (1, 9)}), feeds(model, h=5)
    tasks = Compilation(module).tasks
    assert tasks[-1].name.startswith("conv2d_1x1")
    stages = (stage for task in tasks for stage in task.func.stages)
    images = [e for stage in stages for e in stage.loads if e.buffer.shape[-2:] == (7, 12)]
    assert len(images) >= 3 and all(isinstance(e.indices[-1], Axis) for e in images)
    assert_close(tw.build(module).run(inputs), onnxruntime_outputs(model, inputs))


def test_a_sum_over_channels_and_pixels_takes_them_as_they_are_stored():
    net = Net()
    model = net.model(net.ReduceSum(net.conv(net.input(2, 3, 5, 7), 3, 12, 1, 1), [1, 2, 3]))
    assert [axis.extent for axis in tasks_of(model)[-1].func.stages[-1].reduce_axes] == [5, 7, 12]


def test_a_grouped_convolution_sums_its_channels_last():
    net = Net()
    x = net.conv(net.input(1, 3, 9, 9), 3, 16, 1, 1)
    stage = tasks_of(net.model(net.conv(x, 16, 16, 3, 2, group=4)))[-1].func.stages[-1]
    assert [axis.extent for axis in stage.reduce_axes] == [3, 2, 4]


def test_rms_norm_and_spelled_softmax_are_one_kernel_each():
    net = Net()
    x = net.input(5, 40)
    normal = net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), [-1]), 1e-6)))
    assert rules(net.model(net.Mul(normal, net.weight(40)))) == ["rows"]
    powers = net.Exp(net.Sub(x, net.ReduceMax(x, [-1])))
    assert rules(net.model(net.Div(powers, net.ReduceSum(powers, [-1])))) == ["rows"]


def test_equal_layers_are_one_task_weighted_by_its_calls():
    net = Net()
    x = net.input(4, 16)
    for _ in range(3):
        x = net.Relu(net.linear(x, 16, 16))
    (task,) = tasks_of(net.model(x))
    assert (task.calls, len(task.nodes)) == (3, 9)


def random_graph(seed):
    """Operators that fusion and layout must see through, wired at random."""
    net, rng = Net(19, seed), random.Random(seed)
    shape = [
        rng.choice([1, 2, 3, 4, 6]),
        rng.choice([2, 4, 9]),
        rng.choice([1, 4, 6]),
        rng.choice([3, 8, 12]),
    ]
    values = [(net.input(*shape), np.empty(shape))]
    for _ in range(rng.randint(3, 12)):
        x, a = rng.choice(values[-3:])
        axis, order = rng.randrange(4), rng.sample(range(4), 4)
        twin = rng.choice([name for name, b in values if b.shape == a.shape])
        n, c, h, w = a.shape
        match rng.randrange(20):
            case 0:
                made = net.Transpose(x, perm=order), a.transpose(order)
            case 1:
                made = (
                    net.Reshape(x, [a.shape[d] for d in order]),
                    a.reshape([a.shape[d] for d in order]),
                )
            case 2:
                made = net.Reshape(x, [1, n * c, h, w]), a.reshape(1, n * c, h, w)
            case 3:
                made = net.Concat(x, twin, axis=axis), np.concatenate([a, a], axis)
            case 4:
                made = (
                    net.Slice(x, [0], [99], [axis], [2]),
                    a[(slice(None),) * axis + (slice(0, 99, 2),)],
                )
            case 5:
                made = rng.choice([net.Add, net.Mul, net.Max])(x, twin), a
            case 6:
                made = net.Sub(x, rng.choice([net.ReduceMean, net.ReduceMax])(x, [axis])), a
            case 7:
                made = net.Softmax(x, axis=axis), a
            case 8:
                made = net.linear(x, w, 8), np.empty((n, c, h, 8))
            case 9:
                made = net.conv(x, c, 6, 3, 3, pads=[1] * 4), np.empty((n, 6, h, w))
            case 10:
                # Even padding, since onnx.reference misreads any other.
                made = net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), a
            case 11:
                made = (
                    net.MatMul(net.Tanh(x), net.Transpose(twin, perm=[0, 1, 3, 2])),
                    np.empty((n, c, h, h)),
                )
            case 12:
                mode = rng.choice(["constant", "edge", "wrap"])
                made = net.Pad(x, [1, 0], "", [axis - 4], mode=mode), np.insert(a, 0, 0, axis)
            case 13:
                made = net.Slice(x, [-1], [-99], [axis], [-1]), a
            case 14:
                picks = [rng.randrange(-a.shape[axis], a.shape[axis]) for _ in range(3)]
                made = net.Gather(x, picks, axis=axis), a.take(picks, axis)
            case 15:
                made = net.CumSum(net.Tanh(x), axis, reverse=rng.randrange(2)), a
            case 16:
                weight = net.weight(c, 4, 2, 3, fan_in=c)
                made = net.ConvTranspose(x, weight, strides=[2, 1]), np.empty((n, 4, 2 * h, w + 2))
            case 17:
                made = net.Resize(x, "", "", [n, c, 5, w], mode="linear"), np.empty((n, c, 5, w))
            case 18:
                made = net.TopK(x, [1], axis=axis, outputs=2)[0], a.take([0], axis)
            case _:
                made = net.Mul(net.Tanh(x), net.weight(c, 1, 1)), a
        values.append(made)
    return net.model(*dict.fromkeys([values[-1][0], rng.choice(values[1:])[0]]))


GRAPH_SEEDS = range(int(os.environ.get("GRAPH_SEEDS", "40")))


def on_random_schedules(model, settings, rng):
    compilation = Compilation(tw.from_onnx(model), settings)
    spaces = (
        task.schedule(lambda _, options, __: rng.choice(options))[1] for task in compilation.tasks
    )
    return compilation.build({t: s.chosen for t, s in zip(compilation.tasks, spaces, strict=True)})


@pytest.mark.parametrize("seed", GRAPH_SEEDS)
def test_a_random_graph_on_random_schedules_agrees_with_both_references(seed):
    inputs = feeds(model := random_graph(seed))
    found = on_random_schedules(model, Settings.of(threads=2), random.Random(seed)).run(inputs)
    assert_close(found, onnxruntime_outputs(model, inputs))
    assert_close(found, ReferenceEvaluator(model).run(None, inputs))


def test_large_logits_that_tie_still_tie():
    net = Net()
    scores = net.Conv(net.input(1, 512, 14, 14), np.full((1000, 512, 1, 1), 1e6, "float32"))
    model = net.model(net.Softmax(net.Flatten(net.GlobalAveragePool(net.Relu(scores)))))
    (found,) = tw.build(tw.from_onnx(model)).run(feeds(model))
    np.testing.assert_allclose(found, np.full((1, 1000), 1e-3), rtol=1e-6)
    (plain,) = tasks_of(net.model(scores))
    assert not plain.func.exact


@pytest.mark.parametrize("depth", [3, 4, 7, 64])
@pytest.mark.parametrize("columns", [1, 5, 40])
def test_products_of_bytes_are_exact_at_the_ends_of_their_range(depth, columns):
    net, rng = Net(), np.random.default_rng(depth)
    x, zero = net.input(1, depth, 6, depth, dtype="uint8"), np.uint8(255)
    matrix, filters = (
        rng.choice(np.int8([-128, -1, 127]), shape)
        for shape in ((depth, columns), (columns, depth, 3, 3))
    )
    model = net.model(
        net.MatMulInteger(x, matrix, zero, np.int8(127)),
        net.ConvInteger(x, filters, zero, np.int8(-128), pads=[1] * 4),
    )
    inputs = {"x": rng.choice(np.uint8([0, 1, 255]), (1, depth, 6, depth))}
    module, expected = tw.from_onnx(model), ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_equal(tw.build(module).run(inputs), expected)
    np.testing.assert_equal(evaluate(Compilation(module).fused, inputs["x"]), expected)

"""Quantised and half-float files keep their narrow types from end to end, and stay right."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat

import tilewright as tw
from tests.frontend.test_quantiser import OPTIONS, SIGNED, UNSIGNED, Samples, saved
from tests.kernels import tasks_of
from tests.networks import Net, assert_close, feeds
from tests.runtimes import plain_outputs
from tilewright.base.dtypes import BYTES, numpy_type
from tilewright.ir.expr import Op, unwidened
from tilewright.ir.structure import contraction
from tilewright.runtime.model import manifest_of


def bottlenecks():
    net = Net(13)
    x = net.Relu(net.conv(net.input(2, 3, 12, 12), 3, 16, 3, 3, pads=[1] * 4))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(3):
        wide = net.Clip(net.conv(x, 16, 48, 1, 1), 0.0, 6.0)
        wide = net.Relu(net.conv(wide, 48, 48, 3, 3, group=48, pads=[1] * 4))
        x = net.Add(net.conv(wide, 48, 16, 1, 1), x)
    pooled = net.Flatten(net.GlobalAveragePool(x))
    return net.model(net.Gemm(pooled, net.weight(10, 16), net.weight(10), transB=1), x)


def products(tasks):
    return [(task, form) for task in tasks if (form := contraction(task.func.stages[-1]))]


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [(UNSIGNED, SIGNED, True), (UNSIGNED, UNSIGNED, False), (SIGNED, SIGNED, False)],
)
def test_a_static_file_multiplies_bytes_and_passes_on_bytes(
    form, activations, weights, per_channel
):
    model, types = bottlenecks(), {"activation_type": activations, "weight_type": weights}
    quantization.quantize_static(
        saved(model), "q.onnx", Samples(model), form, per_channel=per_channel, **types, **OPTIONS
    )
    inputs, quantized = feeds(model, 7), onnx.load("q.onnx")
    found = tw.build(tw.from_onnx(quantized)).run(inputs)
    for ours, theirs in zip(found, plain_outputs(quantized, inputs), strict=True):
        scale = np.diff(np.unique(theirs)).min()  # a rounding near a tie moves a few results by one
        assert abs(ours - theirs).mean() <= 0.1 * scale
    multiplied = products(tasks_of(quantized))
    assert sum(task.calls for task, _ in multiplied) == 8
    assert max(task.calls for task, _ in multiplied) > 1, "layers of one shape share a task"
    for task, operands in multiplied:
        assert unwidened(operands.left).dtype in BYTES
        assert unwidened(operands.right).dtype == "int8"
        epilogue = task.func.stages[-1].value
        assert "div" not in {e.name for e in tw.ir.expr.nodes(epilogue) if isinstance(e, Op)}


@pytest.mark.parametrize("weights", [SIGNED, UNSIGNED])
def test_dynamic_layers_of_one_shape_share_a_task_whatever_their_scales(weights):
    net = Net()
    x = net.input(2, 9, 64)
    for _ in range(3):
        x = net.Tanh(net.linear(x, 64, 64))
    options = {"weight_type": weights, "reduce_range": True}
    quantization.quantize_dynamic(saved(net.model(x)), "q.onnx", **options)
    ((task, _),) = products(tasks_of(quantized := onnx.load("q.onnx")))
    assert task.calls == 3
    inputs = feeds(quantized)
    (ours,), (theirs,) = (
        tw.build(tw.from_onnx(quantized)).run(inputs),
        plain_outputs(quantized, inputs),
    )
    assert np.median(abs(ours - theirs)) < 1e-5


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "int8", "uint8"])
def test_narrow_weights_take_no_more_room_than_in_their_file(kind):
    net, sizes = Net(22), []

    def weight(*shape, axis=0):
        """Stored narrow, and widened by a node."""
        values = net.weight(*shape, fan_in=64)
        sizes.append(values.size * numpy_type(kind).itemsize)
        if kind not in BYTES:
            return net.Cast(values.astype(numpy_type(kind)), to=onnx.TensorProto.FLOAT)
        zero = net.random.integers(100, 120, shape[axis]).astype(kind)
        stored = net.random.integers(0, 256, shape).astype(kind)
        scale = abs(net.weight(shape[axis])) / 500
        return net.DequantizeLinear(stored, scale, zero, axis=axis)

    x = net.Gather(weight(300, 128), net.input(1, 36, dtype="int64"))
    x = net.MatMul(x, weight(128, 256, axis=1))
    x = net.Gemm(net.Reshape(x, [36, 256]), weight(128, 256), transB=1)
    image = net.Reshape(net.Transpose(x), [1, 128, 6, 6])
    model = net.model(net.Conv(image, weight(64, 128, 3, 3), pads=[1] * 4))
    built, inputs = tw.build(tw.from_onnx(model)), feeds(model)
    assert_close(built.run(inputs), plain_outputs(model, inputs))
    assert manifest_of(built).weight_bytes <= 1.1 * sum(sizes)


def test_requantising_with_the_same_parameters_is_no_work():
    net, parameters = Net(), (0.3, np.int8(-5))
    floats = net.DequantizeLinear(net.input(4, 6, dtype="int8"), *parameters)
    model = net.model(net.QuantizeLinear(net.Transpose(floats), *parameters))
    (task,) = tasks_of(model)
    assert {e.dtype for e in task.func.nodes} == {"int8"}
    x = np.int8([-128, 127, -5, 0] * 6).reshape(4, 6)
    np.testing.assert_array_equal(tw.build(tw.from_onnx(model))(x), [x.T])


def test_a_clip_that_is_narrower_than_the_quantised_range_stays():
    net, parameters = Net(), (0.05, np.uint8(40))
    x = net.DequantizeLinear(net.input(256, dtype="uint8"), 0.1, np.uint8(128))
    model = net.model(
        *(net.QuantizeLinear(y, *parameters) for y in (net.Relu(x), net.Clip(x, -1.0, 6.0)))
    )
    inputs = {"x": np.arange(256, dtype="uint8")}
    np.testing.assert_equal(tw.build(tw.from_onnx(model)).run(inputs), plain_outputs(model, inputs))

"""Files that ONNX Runtime's quantiser really writes, and what its optimiser makes of them."""

import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import tilewright as tw
from tests.networks import Net, feeds
from tests.runtimes import assert_same, plain_outputs, session

MICROSOFT = {"domain": "com.microsoft"}
SIGNED, UNSIGNED = QuantType.QInt8, QuantType.QUInt8
# Without these, the quantiser leaves Where alone, and what follows a fused operator.
EXTRAS = {"ForceQuantizeNoInputCheck": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
# With weights of 7 bits, ONNX Runtime's sums saturate on no CPU.
OPTIONS = {"reduce_range": True, "extra_options": EXTRAS}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, model):
        self.each = (feeds(model, seed, batch=2) for seed in range(3))

    def get_next(self):
        return next(self.each, None)


def saved(model):
    """The quantiser needs the types of the outputs."""
    for output, value in zip(
        model.graph.output, plain_outputs(model, feeds(model, batch=2)), strict=True
    ):
        output.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    onnx.save(model, "float.onnx")
    return "float.onnx"


def classifier():
    net = Net(12)
    a = net.Relu(net.conv(net.input(2, 3, 6, 6), 3, 4, 3, 3, pads=[1] * 4))
    b = net.LeakyRelu(net.conv(a, 4, 4, 1, 1), alpha=0.2)
    x = net.Pad(net.Add(a, net.Mul(b, net.Sigmoid(b))), [0, 0, 1, 1] * 2, 0.5)
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    peaks, means = net.MaxPool(x, **window), net.AveragePool(x, **window)
    x = net.Concat(net.Where(net.weight(4, 1, 1) > 0, peaks, means), means, axis=2)
    logits = net.Gemm(
        net.Flatten(net.GlobalAveragePool(x)), net.weight(7, 4), net.weight(7), transB=1
    )
    return net.model(net.Softmax(logits), net.MatMul(x, net.weight(3, 5)))


def sequence_model():
    net = Net()
    ids, mask = (net.input("batch", 5, name=name, dtype="int32") for name in ("ids", "mask"))
    weights = *(net.weight(rows, 8) for rows in (50, 9, 2)), *net.weight(2, 8)
    x, lengths = net.EmbedLayerNormalization(ids, mask, *weights, mask, outputs=2, **MICROSOFT)
    projection = net.weight(8, 24, fan_in=8), net.weight(24)
    x = net.linear(net.Attention(x, *projection, lengths, num_heads=2, **MICROSOFT), 8, 6)
    weights = net.weight(1, 16, 6, fan_in=6), net.weight(1, 16, 4, fan_in=4), net.weight(1, 32)
    return net.model(x, net.LSTM(net.input(5, "batch", 6), *weights, hidden_size=4))


def operators(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"), [(UNSIGNED, UNSIGNED, False), (SIGNED, SIGNED, True)]
)
def test_a_statically_quantised_model_agrees(activations, weights, per_channel):
    model = classifier()
    form = {"activation_type": activations, "weight_type": weights, "per_channel": per_channel}
    quantization.quantize_static(
        saved(model), "q.onnx", Samples(model), QuantFormat.QOperator, **form, **OPTIONS
    )
    quantized, given = onnx.load("q.onnx"), feeds(model, 7)
    names = "Add Mul Concat Sigmoid LeakyRelu Softmax Where AveragePool GlobalAveragePool"
    assert operators(quantized) >= {"QGemm", *(f"QLinear{name}" for name in names.split())}
    # The results before they are dequantised, so that neighbouring codes differ by 1.
    ends = {node.output[0]: node.input[0] for node in quantized.graph.node}
    for output in quantized.graph.output:
        output.CopyFrom(onnx.ValueInfoProto(name=ends[output.name]))
    assert_same(tw.build(tw.from_onnx(quantized)).run(given), plain_outputs(quantized, given))


@pytest.mark.parametrize(
    ("weights", "per_channel", "level"),
    [(UNSIGNED, False, "ORT_DISABLE_ALL"), (SIGNED, True, "ORT_ENABLE_EXTENDED")],
)
def test_a_dynamically_quantised_model_agrees_for_any_batch(weights, per_channel, level):
    model = sequence_model()
    form = {"weight_type": weights, "per_channel": per_channel}
    quantization.quantize_dynamic(saved(model), "q.onnx", **form, **OPTIONS)
    session(onnx.load("q.onnx"), level, save_to="q.onnx")
    quantized = onnx.load("q.onnx")
    assert operators(quantized) >= {"QEmbedLayerNormalization", "QAttention", "DynamicQuantizeLSTM"}
    built = tw.build(tw.from_onnx(quantized, dims={"batch": (1, 4)}))
    for batch in 1, 3:
        given = feeds(model, 7, batch=batch)
        assert_same(built.run(given), plain_outputs(quantized, given))

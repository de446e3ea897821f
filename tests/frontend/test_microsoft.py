"""The operators of the domain com.microsoft, one by one, against ONNX Runtime."""

import itertools
from functools import partial

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.networks import Net, feeds
from tests.runtimes import assert_same, plain_outputs

EIGHT_BITS = pytest.mark.parametrize("dtype", ["uint8", "int8"])


class Microsoft(Net):
    """`net.ms.QGemm(...)` adds a node of that domain, and `net.fed(array)` an input."""

    def __init__(self):
        super().__init__()
        self.given = {}

    @property
    def ms(net):
        class Domain:
            def __getattr__(self, op):
                return partial(getattr(net, op), domain="com.microsoft")

        return Domain()

    def fed(self, array):
        name = f"x{len(self.given)}"
        self.given[name] = array
        return self.input(*array.shape, name=name, dtype=array.dtype)

    def floats(self, *shape):
        return self.fed(self.weight(*shape))

    def octets(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def narrow(self, dtype, *shape):
        """Weights of 7 bits. ONNX Runtime's sums of wider ones saturate on CPUs without VNNI."""
        return self.octets(dtype, *shape) // 2

    def quantized(self, dtype, *shape, scale=0.03):
        """An input, its scale and its zero point."""
        return self.fed(self.octets(dtype, *shape)), scale, middle(dtype, self.random.integers(40))

    def ours(self, *outputs):
        return tw.build(tw.from_onnx(self.model(*outputs))).run(self.given)

    def check(self, *outputs):
        assert_same(self.ours(*outputs), plain_outputs(self.model(*outputs), self.given))


def middle(dtype, offset=0):
    return np.array(np.iinfo(dtype).min + 128 + offset, dtype)


@pytest.fixture
def net():
    return Microsoft()


@EIGHT_BITS
def test_quantised_maps_rescale_and_saturate(net, dtype):
    a, b = net.quantized(dtype, 3, 90), net.quantized(dtype, 90, scale=0.05)
    y, condition = (0.0213, middle(dtype, -9)), net.fed(net.weight(3, 1) > 0)
    net.check(
        net.ms.QLinearAdd(*a, *b, *y),
        net.ms.QLinearMul(*a, *b, *y),
        net.ms.QLinearWhere(condition, *a, *b, *y),
        net.ms.QLinearConcat(*y, *a, a[0], *y, *net.quantized(dtype, 3, 2), axis=-1),
        net.ms.QLinearSigmoid(*a, 1 / 256, middle(dtype, -128)),
        net.ms.QLinearLeakyRelu(*a, *y),
        net.ms.QLinearLeakyRelu(*a, *y, alpha=0.3),
    )


@EIGHT_BITS
def test_a_missing_zero_point_is_a_zero_of_the_inputs_type(net, dtype):
    x = net.fed(np.array([0, 3, 100, -50]).astype(dtype))
    found = net.ours(
        net.ms.QLinearAdd(x, 1.0, "", x, 1.0, "", 2.0), net.ms.QLinearLeakyRelu(x, 1.0, "", 1.0)
    )
    (given,) = net.given.values()
    assert_same(found, [given, np.maximum(given, 0)], steps=0)


@EIGHT_BITS
def test_quantised_softmax_follows_the_opset_that_it_names(net, dtype):
    x, zero = net.quantized(dtype, 2, 3, 5), middle(dtype, -128)
    forms = [{"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11, "axis": 1}, {"opset": 11}]
    made = [net.ms.QLinearSoftmax(*x, 1 / 256, zero, **form) for form in forms]
    net.check(*made, net.ms.QLinearSoftmax(*x, 0.15, zero, opset=13))


@EIGHT_BITS
def test_quantised_pools_follow_their_padding_and_layout(net, dtype):
    x, y = net.quantized(dtype, 2, 6, 6, 4), (0.0213, middle(dtype))
    window = {"kernel_shape": [3, 2], "strides": [2, 2]}
    paddings = {"pads": [1, 0, 1, 1], "ceil_mode": 1}, {"auto_pad": "SAME_LOWER"}
    made = [net.ms.QLinearGlobalAveragePool(*x, *y, channels_last=last) for last in (0, 1)]
    for last, (counted, padding) in zip(
        (0, 1, 1, 0), itertools.product((0, 1), paddings), strict=True
    ):
        form = {"channels_last": last, "count_include_pad": counted, **window, **padding}
        made.append(net.ms.QLinearAveragePool(*x, *y, **form))
    net.check(*made)


@pytest.mark.parametrize("types", ["uint8 uint8", "uint8 int8", "int8 int8"])
def test_qgemm_transposes_scales_and_adds(net, types):
    dtype, weights = types.split()
    a, b, y = net.quantized(dtype, 6, 6), net.narrow(weights, 5, 6), (0.2, middle(dtype, 3))
    whole = 0.02, middle(weights) // 2
    columns = abs(net.weight(5)) / 50, net.narrow(weights, 5)
    c = np.int32(net.weight(6, 5) * 900)
    net.check(
        net.ms.QGemm(*a, b, *whole, c[0], *y, transB=1),
        net.ms.QGemm(*a, b, *columns, c[:, :1], *y, transA=1, transB=1, alpha=0.5),
        net.ms.QGemm(*a, b.T, *columns, c, alpha=-2.0),
        net.ms.QGemm(*a, b.T, *whole),
    )


@EIGHT_BITS
def test_integer_products_give_floats_per_tensor_and_per_column(net, dtype):
    (a, scale, zero), x = net.quantized("uint8", 2, 3, 8), net.floats(2, 3, 8)
    b, scales, zeros = net.narrow(dtype, 8, 5), abs(net.weight(5)), net.narrow(dtype, 5)
    net.check(
        net.ms.MatMulIntegerToFloat(a, b, scale, 0.5),
        net.ms.MatMulIntegerToFloat(a, b, scale, scales, zero, zeros, net.weight(5)),
        net.ms.DynamicQuantizeMatMul(x, b, 0.5),
        net.ms.DynamicQuantizeMatMul(x, b, scales, zeros, net.weight(5)),
    )


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int16"])
def test_linear_quantisation_works_along_an_axis(net, dtype):
    parameters = abs(net.weight(3)) / np.iinfo(dtype).max, net.narrow(dtype, 3)
    steps = net.ms.QuantizeLinear(net.floats(3, 4), *parameters, axis=0)
    given = net.fed(net.octets(dtype, 2, 3))
    net.check(steps, net.ms.DequantizeLinear(given, *parameters, axis=-1))


@EIGHT_BITS
def test_quantised_attention_masks_and_extends_its_cache(net, dtype):
    x, scale, zero = net.quantized("uint8", 2, 3, 8, scale=0.01)
    w, bias, past = net.narrow(dtype, 8, 24), net.weight(24), net.floats(2, 2, 2, 2, 4)
    scales, zeros, lengths = abs(net.weight(24)) / 99, net.narrow(dtype, 24), np.int32([5, 4])
    args = x, w, bias, scale, scales, lengths, zero, zeros, past
    net.check(
        net.ms.QAttention(x, w, bias, scale, 0.002, num_heads=2, scale=0.1),
        *net.ms.QAttention(*args, num_heads=2, unidirectional=1, outputs=2),
    )


@pytest.mark.parametrize("segmented", [False, True])
def test_embeddings_are_summed_and_normalised(net, segmented):
    def optional(items):
        return [item if segmented or n != 2 else "" for n, item in enumerate(items)]

    ids, mask = net.fed(np.int32([[4, 1, 0], [2, 2, 3]])), net.fed(np.int32([[1, 1, 0], [1, 1, 1]]))
    shapes, ids = [(5, 8), (4, 8), (2, 8), (8,), (8,)], (ids, mask if segmented else "")
    floats = optional(net.weight(*shape) for shape in shapes)
    octets = optional(net.octets("uint8", *shape) for shape in shapes)
    parameters = *optional([0.01, 0.02, 0.03, 0.04, 0.05]), *optional(net.octets("uint8", 5))
    net.check(
        *net.ms.EmbedLayerNormalization(*ids, *floats, outputs=2),
        *net.ms.EmbedLayerNormalization(
            *ids, *floats, mask, np.int32([[3, 0, 1]]), epsilon=0.5, outputs=3
        ),
        *net.ms.QEmbedLayerNormalization(*ids, *octets, mask, *parameters, epsilon=0.5, outputs=2),
    )


@pytest.mark.parametrize(("dtype", "columns"), [("uint8", ()), ("int8", (16,))])
def test_a_quantised_lstm_rounds_its_input_and_its_state(net, dtype, columns):
    x = net.weight(5, 3, 6)
    x[4] *= 9  # a step that no sequence reaches
    weights = net.narrow(dtype, 2, 6, 16), net.narrow(dtype, 2, 4, 16), net.weight(2, 32)
    state = net.fed(np.int32([4, 0, 2])), net.floats(2, 3, 4), net.floats(2, 3, 4)
    scales = abs(net.weight(2, 2, *columns)) / 99
    zero = np.full((2, *columns), middle(dtype) // 2)
    args = net.fed(x), *weights, *state, net.weight(2, 12), scales[0], zero, scales[1], zero
    form = {"hidden_size": 4, "direction": "bidirectional"}
    net.check(*net.ms.DynamicQuantizeLSTM(*args, outputs=3, **form))


def test_fused_products_have_every_activation(net):
    args, made = (net.floats(5, 4), net.weight(3, 4), net.weight(3)), []
    parameters = {"activation_alpha": 0.7, "activation_beta": 0.3, "activation_gamma": 2.0}
    names = "Relu Tanh Sigmoid Softplus Softsign Elu Selu Celu LeakyRelu HardSigmoid"
    for name in [*names.split(), "ThresholdedRelu", "ScaledTanh", "ParametricSoftplus"]:
        made.append(net.ms.FusedGemm(*args, transB=1, beta=0.5, activation=name, **parameters))
    net.check(*made)


def test_a_fused_activation_has_the_defaults_of_its_operator(net):
    args = net.floats(5, 4), net.weight(4, 3)
    forms = [(name, {}) for name in ("Elu", "Selu", "Celu", "LeakyRelu", "ThresholdedRelu")]
    forms += [("HardSigmoid", {"beta": 0.1}), ("Selu", {"gamma": 3.0})]
    plain = net.model(*(getattr(net, name)(net.Gemm(*args), **own) for name, own in forms))
    fused = (
        net.ms.FusedGemm(*args, activation=name, **{f"activation_{k}": v for k, v in own.items()})
        for name, own in forms
    )
    assert_same(net.ours(*fused), plain_outputs(plain, net.given))


def test_fused_convolutions_add_before_their_activation(net):
    args = net.floats(1, 2, 5), net.weight(3, 2, 2), net.weight(3), net.floats(1, 3, 4)
    made = [net.ms.FusedConv(*args, activation=name) for name in ("Relu", "Tanh", "HardSwish")]
    for name, values in {
        "LeakyRelu": [0.3],
        "Clip": [-0.3, 0.7],
        "HardSigmoid": [0.3, 0.7],
    }.items():
        made.append(net.ms.FusedConv(*args, activation=name, activation_params=values))
    net.check(*made)


def test_a_fused_product_transposes_matrices_and_batches_but_not_vectors(net):
    a, b, vector = net.floats(3, 3, 3, 3), net.floats(3, 3, 3, 3), net.floats(3)
    net.check(
        net.ms.FusedMatMul(a, b, transA=1, transBatchA=1, alpha=0.5),
        net.ms.FusedMatMul(a, b, transBatchB=1),
        net.ms.FusedMatMul(vector, b, transA=1, transB=1),
        net.ms.FusedMatMul(a, vector, transB=1),
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_norm_of_a_residual_gives_its_statistics_in_float32(net, dtype):
    x, skip = (net.fed(net.weight(*shape).astype(dtype)) for shape in [(2, 3, 8), (3, 8)])
    gamma, beta, bias = net.weight(3, 8).astype(dtype)
    net.check(
        *net.ms.SkipLayerNormalization(x, skip, gamma, beta, bias, epsilon=0.1, outputs=4),
        *net.ms.SkipSimplifiedLayerNormalization(x, skip, gamma, bias, epsilon=0.1, outputs=4),
    )


def test_attention_takes_each_form_of_mask(net):
    args = net.floats(2, 4, 6), net.weight(6, 14, fan_in=6), net.weight(14)
    form = {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 6], "mask_filter_value": -2.0}
    masks = [3, 2], [4, 3, 1, 2], [[0, 1, 1, 0], [1, 1, 1, 0]], net.weight(2, 4, 4) > 0
    made = [net.ms.Attention(*args, net.fed(np.int32(mask)), **form) for mask in masks]
    bias, unused = net.floats(1, 2, 4, 4), {"past_present_share_buffer": 0, "do_rotary": 0}
    net.check(*made, net.ms.Attention(*args, "", "", bias, unidirectional=1, **form, **unused))


@pytest.mark.parametrize(("queries", "keys", "past"), [(3, 3, 2), (4, 2, 0), (1, 3, 0), (1, 1, 2)])
def test_causal_attention_gives_its_cache_and_its_scores(net, queries, keys, past):
    qkv = net.floats(2, queries, 8), net.floats(2, keys, 8), net.floats(2, keys, 8)
    cache = [net.floats(2, 2, past, 4) for _ in "kv"] if past else []
    extras = net.weight(24), np.int32([keys + past, 1]), net.floats(1, 1, queries, keys + past)
    form = {"num_heads": 2, "unidirectional": 1, "scale": 0.3, "mask_filter_value": -3.0}
    model = net.model(*net.ms.MultiHeadAttention(*qkv, *extras, *cache, outputs=4, **form))
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    found, expected = tw.build(tw.from_onnx(model)).run(net.given), plain_outputs(model, net.given)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def test_a_causal_query_sees_no_later_key_whatever_the_lengths(net):
    q, k = net.input(1, "queries", 4, name="q"), net.input(1, "keys", 4, name="k")
    model = net.model(net.ms.MultiHeadAttention(q, k, k, num_heads=1, unidirectional=1))
    built = tw.build(tw.from_onnx(model, dims={"queries": (1, 8), "keys": (1, 8)}))
    for queries, keys in (3, 5), (5, 3), (4, 4), (1, 6):
        given = feeds(model, queries=queries, keys=keys)
        seen = np.tri(queries, keys) if queries > 1 else 1
        weights = np.exp(given["q"] @ given["k"].mT / 2) * seen
        expected = weights / weights.sum(-1, keepdims=True) @ given["k"]
        assert_same(built.run(given), [np.float32(expected)])


def test_cached_keys_get_no_second_bias(net):
    qkv = net.floats(2, 3, 8), net.floats(2, 2, 5, 4), net.floats(2, 2, 5, 4)
    net.check(net.ms.MultiHeadAttention(*qkv, net.weight(24), num_heads=2))


def test_packed_attention_equals_attention_on_the_parts(net):
    packed = net.weight(2, 5, 2, 3, 4)
    q, k, v = (packed[:, :, :, n].reshape(2, 5, 8) for n in range(3))
    (expected,) = plain_outputs(net.model(net.ms.MultiHeadAttention(q, k, v, num_heads=2)), {})
    found = net.ours(
        net.ms.MultiHeadAttention(net.fed(packed), num_heads=2),
        net.ms.MultiHeadAttention(q, net.fed(packed[:, :, :, 1:].copy()), num_heads=2),
    )
    assert_same(found, [expected] * 2)


def test_forerunners_of_standard_operators(net):
    x, grid = net.floats(1, 2, 4, 5), net.floats(1, 3, 3, 2)
    net.opset, matrix = 13, net.floats(3, 4)
    net.check(
        net.ms.GridSample(x, grid),
        net.ms.GridSample(x, grid, mode="bicubic", padding_mode="reflection", align_corners=1),
        net.ms.Trilu(x, np.array([1]), upper=0),
        net.ms.Range(1.0, 4.5),
        net.ms.GatherND(x, net.fed(np.int32([[0, 1]]))),
        net.ms.Pad(matrix, [1, 0, 0, 2], np.float32([3])),
        net.ms.ExpandDims(x, np.int32(-1)),
        *net.ms.Unique(net.fed(np.float32([2, 1, 1, 3, 2])), outputs=3),
    )


def test_variants_of_standard_operators(net):
    x, matrix = net.floats(1, 2, 4, 5), net.floats(3, 4)
    filters = net.narrow("int8", 3, 4, 2, 2), 0.01, np.int8(0)
    net.check(
        net.ms.TransposeMatMul(x, matrix, transA=1, transB=1, alpha=0.5),
        net.ms.MatMulInteger16(net.fed(net.octets("int16", 3, 2)), net.octets("int16", 2, 4)),
        *(net.ms.CDist(matrix, net.weight(5, 4), metric=m) for m in ("euclidean", "sqeuclidean")),
        net.ms.ConvTransposeWithDynamicPads(x, net.weight(2, 3, 3, 3), [1, 0, 1, 1], net.weight(3)),
        net.ms.QLinearConv(
            *net.quantized("uint8", 1, 3, 5, 4), *filters, 0.11, middle("uint8"), channels_last=1
        ),
        net.ms.NhwcMaxPool(net.fed(net.octets("int8", 1, 5, 4, 3)), kernel_shape=[2, 3]),
    )


def test_attention_takes_an_empty_past_and_a_free_width():
    net = Net()
    x, past = net.input(2, 3, "width"), net.input(2, 2, "past", "depth")
    args = x, x, x, "", "", "", past, past
    y = net.MultiHeadAttention(
        *args, num_heads=2, unidirectional=1, outputs=3, domain="com.microsoft"
    )
    model = net.model(*y)
    built = tw.build(
        tw.from_onnx(model, dims={"depth": (1, 8), "width": "2*depth", "past": (0, 4)})
    )
    for depth, past in (4, 0), (3, 2):
        given = feeds(model, depth=depth, width=2 * depth, past=past)
        assert_same(built.run(given), plain_outputs(model, given))


X, W, CACHE = (np.ones(shape, "float32") for shape in [(1, 2, 4), (4, 12), (1, 1, 3, 4)])
ONE, OCTETS, ZERO = np.int32([1]), np.ones((2, 2), "uint8"), np.uint8(0)
GROUPED = [X, X, X, "", "", ONE, ONE + 1]
REFUSED = {
    "do_rotary": ("Attention", [X, W], {"do_rotary": 1}),
    "past_present_share_buffer": ("Attention", [X, W], {"past_present_share_buffer": 1}),
    "past_sequence_length": ("Attention", [X, W, "", "", "", "", ONE], {}),
    "rank 4": ("Attention", [X, W, "", np.ones((1, 1, 2, 2), "int32")], {}),
    "offsets": ("Attention", [X, W, "", np.int32([2, 0, 2, 0, 2])], {}),
    "3 lengths": ("Attention", [X, W, "", np.int32([2, 0, 2])], {}),
    "cache_indirection": ("MultiHeadAttention", [X, X, X, *[""] * 6, ONE], {}),
    "past_value": ("MultiHeadAttention", [X, X, X, "", "", "", CACHE], {}),
    "window": ("MultiHeadAttention", [X, X, X], {"window": 2}),
    "Mish": ("FusedGemm", [W.T, W], {"activation": "Mish"}),
    "y_zero_point": ("QGemm", [OCTETS, 1.0, ZERO, OCTETS, 1.0, ZERO, "", 1.0], {}),
    "a_zero_point": ("MatMulIntegerToFloat", [OCTETS, OCTETS, 1.0, 1.0, OCTETS[0]], {}),
    "zero point is int8": (
        "MatMulIntegerToFloat",
        [OCTETS, OCTETS, 1.0, 1.0, ZERO, np.int8(0)],
        {},
    ),
    "segment_embedding": ("EmbedLayerNormalization", [[ONE], [ONE], W, W, "", W[0], W[0]], {}),
    "GroupQueryAttention": ("GroupQueryAttention", [X, X, X], {}),
    "k_quant_type": (
        "GroupQueryAttention",
        GROUPED,
        {"kv_num_heads": 1, "k_quant_type": "PER_TENSOR"},
    ),
    "local_window_size": (
        "GroupQueryAttention",
        GROUPED,
        {"kv_num_heads": 1, "local_window_size": 0},
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_supported_is_refused_by_name(net, name):
    op, args, attrs = REFUSED[name]
    heads = {"num_heads": 1} if "Attention" in op else {}
    with pytest.raises(tw.TilewrightError, match=name):
        tw.from_onnx(net.model(getattr(net.ms, op)(*args, **heads, **attrs)))

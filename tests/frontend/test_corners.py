"""Where compilers go wrong, each kind taken across all the operators that it can touch."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests import networks
from tests.kernels import tasks_of
from tests.networks import Net, assert_agrees, assert_close, feeds, onnxruntime_outputs
from tilewright.frontend.onnx.functions import body_versions
from tilewright.frontend.onnx.operators import TRANSLATIONS

MICROSOFT = {"domain": "com.microsoft"}


def test_an_operator_is_supported_in_every_version_from_opset_7():
    def is_supported(schema):
        return schema.name in TRANSLATIONS or body_versions(schema)

    for schema in filter(is_supported, onnx.defs.get_all_schemas()):
        for opset in range(7, schema.since_version):
            if onnx.defs.has(schema.name, opset):
                assert is_supported(onnx.defs.get_schema(schema.name, opset)), (schema.name, opset)


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12])
def test_attributes_that_became_inputs_keep_their_old_meaning(opset):
    net = Net(opset)
    x, scales = net.input(2, 3, 4, 5), np.float32([1, 1, 2, 1.5])
    made = [net.Softmax(x, axis=2), net.LogSoftmax(x), net.Hardmax(x), net.Unsqueeze(x, axes=[1])]
    made += [net.ReduceL1(x, axes=[1]), *net.Split(x, axis=1, split=[1, 2], outputs=2)]
    if opset < 11:
        made += [net.Clip(x, min=-0.5), net.Pad(x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0)]
    if opset < 10:
        made += [net.Slice(x, starts=[-3], ends=[99], axes=[3]), *net.TopK(x, k=2, outputs=2)]
    for mode in ("nearest", "linear") if opset < 11 else ():
        resize = {7: lambda **a: net.Upsample(x, scales=scales.tolist(), **a)}.get(opset)
        made.append(
            resize(mode=mode)
            if resize
            else (net.Upsample if opset == 9 else net.Resize)(x, scales, mode=mode)
        )
    assert_agrees(net.model(*made))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_window_follows_every_padding_rule(rank):
    net = Net(19)
    x = net.input(1, 4, *[7, 6, 5][:rank])
    size, made = [3, 2, 2][:rank], []
    paddings = [{"auto_pad": rule} for rule in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    for padding in [*paddings, {"pads": [1] * rank + [0] * rank}]:
        form = {"strides": [2] * rank, **padding}
        made += [
            net.conv(x, 4, 2, *size, **form),
            net.ConvTranspose(x, net.weight(4, 3, *size), group=2, **form),
        ]
        for ceil_mode in (0, 1) if "pads" in padding else (0,):
            form |= {"kernel_shape": size, "ceil_mode": ceil_mode}
            made += [*net.MaxPool(x, outputs=2, **form), net.LpPool(x, **form)]
            made += [net.AveragePool(x, count_include_pad=n, **form) for n in (0, 1)]
    assert_agrees(net.model(*made))


UNARY = (
    "Abs Neg Relu Sigmoid Tanh Exp Erf Sign Floor Round Softplus Elu Sin Atan IsNaN IsInf Identity"
)
BINARY = "Add Sub Mul Div Max Min Mean Pow Equal Less GreaterOrEqual"
REDUCING = "Sum Mean Prod Max Min L1 L2 SumSquare LogSumExp"


def reference(model, inputs):
    with np.errstate(all="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(model).run(None, inputs)))


@pytest.mark.parametrize(
    ("a", "b"), [((), ()), ((), (3,)), ((2, 1), (1, 3)), ((0, 3), (3,)), ((1,), (2, 0))]
)
def test_scalars_and_empty_tensors_broadcast_on_either_side(a, b):
    net = Net()
    x, y = net.input(*a), net.input(*b)
    made = [getattr(net, op)(x) for op in UNARY.split()]
    made += [getattr(net, op)(*pair) for op in BINARY.split() for pair in ((x, y), (y, x))]
    made += [getattr(net, f"Reduce{op}")(y, keepdims=0) for op in REDUCING.split() if 0 not in b]
    model = net.model(*made)
    inputs = {name: np.asarray(abs(value)) for name, value in feeds(model).items()}
    assert_agrees(model, inputs)


@pytest.mark.parametrize("shape", [(3, 0), ("n", 0), (2, "n", 0, 2), (0, 3)])
def test_a_reduction_over_several_axes_of_which_one_is_empty_reads_nothing(shape):
    net = Net()
    model = net.model(net.ReduceProd(x := net.input(*shape)), net.ReduceL2(x))
    built = tw.build(tw.from_onnx(model, dims={"n": (1, 9)} if "n" in shape else {}))
    empty = np.ones([4 if size == "n" else size for size in shape], "float32")
    assert [result.item() for result in built(empty)] == [1, 0]


def test_an_empty_tensor_passes_through_layers():
    net = Net()
    x = net.input(0, 4, 5, 5)
    made = [
        net.conv(x, 4, 8, 3, 3),
        net.MaxPool(x, kernel_shape=[2, 2]),
        net.Softmax(x),
        net.linear(x, 5, 3),
    ]
    made += [net.Concat(x, net.weight(1, 4, 5, 5), axis=0), net.ReduceSum(x, [0]), net.CumSum(x, 1)]
    made += [net.MatMul(net.Transpose(x), net.weight(0, 2)), net.NonZero(x), net.ArgMax(x, axis=-1)]
    model = net.model(*made)
    found = tw.build(tw.from_onnx(model)).run(feeds(model))
    shapes = [(0, 8, 3, 3), (0, 4, 4, 4), (0, 4, 5, 5), (0, 4, 5, 3), (1, 4, 5, 5), (1, 4, 5, 5)]
    assert [a.shape for a in found] == [*shapes, (0, 4, 5, 5), (5, 5, 4, 2), (4, 0), (0, 4, 5, 1)]
    assert not found[5].any() and not found[7].any()


def test_a_negative_axis_means_the_same_as_its_positive_twin():
    net = Net()
    x, at = net.input(3, 4, 6), np.int64([[[-1, 0, -3]]])

    def uses(axis):
        plain = (
            net.Softmax,
            net.LogSoftmax,
            net.Hardmax,
            net.ArgMin,
            net.Flatten,
            net.LpNormalization,
        )
        yield from (op(x, axis=axis) for op in plain)
        yield from (getattr(net, f"Reduce{op}")(x, [axis]) for op in REDUCING.split())
        yield from (net.Gather(x, at, axis=axis), net.GatherElements(x, at, axis=axis))
        yield from (
            net.Concat(x, x, axis=axis),
            net.CumSum(x, axis),
            net.Pad(x, [1, -1], "", [axis]),
        )
        yield net.ScatterElements(x, at, np.float32([[[1, 2, 3]]]), axis=axis)
        yield net.Slice(x, [-2], [-99], [axis], [-2])
        yield from net.TopK(x, [2], axis=axis, outputs=2) + net.Split(
            x, [1, 3], axis=axis, outputs=2
        )

    model = net.model(*uses(-2), *uses(1))
    found = assert_agrees(model).run(feeds(model))
    assert_close(found[: len(found) // 2], found[len(found) // 2 :])


def test_nan_and_infinity_pass_through_as_the_definitions_say():
    values = np.float32([np.nan, np.inf, -np.inf, 0, -1e30, 1e30, 2])
    net = Net()
    x, y = net.input(7, 1), net.input(1, 7)
    pairs = net.Concat(net.Expand(x, [1, 7, 7]), net.Expand(y, [1, 7, 7]), axis=0)
    made = [getattr(net, op)(x) for op in UNARY.split() if op not in ("Sin", "Sigmoid")]
    made += [getattr(net, op)(x, y) for op in BINARY.split()]
    made += [
        net.ReduceMax(pairs, [0]),
        net.ReduceMin(pairs, [0]),
        net.ArgMax(pairs),
        net.Clip(x, -1.0, 1.0),
    ]
    model, inputs = net.model(*made), {"x": values[:, None], "y": values[None]}
    for a, b in zip(
        tw.build(tw.from_onnx(model)).run(inputs), reference(model, inputs), strict=True
    ):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_integer_division_keeps_its_signs_and_survives_zero(dtype):
    net, limits = Net(), np.iinfo(dtype)
    x, y = net.input(36, dtype=dtype), net.input(36, dtype=dtype)
    model = net.model(net.Div(x, y), net.Mod(x, y), net.Mod(x, y, fmod=1))
    values = np.array([limits.min, -7, -1, 0, 2, limits.max]).astype(dtype).tolist()
    pairs = list(itertools.product(values, values))
    found = tw.build(tw.from_onnx(model))(*np.array(pairs, dtype).T)
    for (a, b), quotient, modulo, rest in zip(
        pairs, *(each.tolist() for each in found), strict=True
    ):
        exact = b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        assert quotient == (exact if exact <= limits.max else limits.min)
        assert (modulo, rest) == (b and a % b, b and a - exact * b)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_half_float_converts_exactly_both_ways(half):
    every = np.arange(1 << 16, dtype="uint16").view(half)
    with np.errstate(all="ignore"):
        exact = every.astype("float32")
        between = (exact.astype(float) + np.roll(exact, 1)) / 2
        wide = np.concatenate([exact, between, between * (1 + 2e-7), [1e38, -7e4]], dtype="float32")
        rounded = wide.astype(half).astype("float32")
    net = Net()
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(half))
    model = net.model(
        net.Cast(net.input(every.size, dtype=half), to=1), net.Cast(net.input(wide.size), to=code)
    )
    up, down = tw.build(tw.from_onnx(model), target="host")(every, wide)
    np.testing.assert_array_equal(up, exact)
    np.testing.assert_array_equal(down.astype("float32"), rounded)


def quantised_and_half():
    net = Net()
    x, _, zero = net.DynamicQuantizeLinear(net.input(9, 70), outputs=3)
    weights = net.random.integers(0, 256, (70, 40)).astype("uint8")
    sums = net.MatMulInteger(x, weights, zero, np.uint8(131))
    image = net.Reshape(x, [1, 7, 9, 10])
    filters = net.random.integers(0, 256, (20, 7, 3, 3)).astype("uint8")
    given = image, 0.1, np.uint8(9), filters, 0.01, np.uint8(120), 0.7, np.uint8(100)
    half = net.MatMul(net.Cast("x", to=10), net.weight(70, 24).astype("float16"))
    return net.model(sums, net.QLinearConv(*given, pads=[1] * 4), net.Relu(half))


def test_integer_and_half_products_are_exact_contractions_that_can_be_tuned():
    model = quantised_and_half()
    assert [task.rule.name for task in tasks_of(model)].count("contraction") == 3
    assert tw.tune(tw.from_onnx(model), trials=20, db="a.db").failed == 0
    *found, half = tw.build(tw.from_onnx(model), db="a.db").run(feeds(model))
    *expected, _ = onnxruntime_outputs(model, feeds(model))
    wanted = reference(model, feeds(model))[-1]  # ONNX Runtime would skip the cast's rounding
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)
    np.testing.assert_allclose(half, wanted, rtol=2**-10, atol=1e-5)


def test_names_may_hold_any_characters():
    names = ["a b/c:0", '"; %s {x} \\', "é\n\u202e😀", "0"]
    net = Net()
    model = net.model(net.Sum(*(net.input(name, 2, name=name) for name in names[:1]), *names[1:]))
    model.graph.input.extend(onnx.helper.make_tensor_value_info(n, 1, [2]) for n in names[1:])
    tw.build(tw.from_onnx(model, dims={names[0]: (1, 3)})).save("m.tw")
    inputs = feeds(model, **{names[0]: 3})
    assert_close(tw.load("m.tw").run(inputs), [sum(inputs.values())])


@pytest.mark.parametrize(
    "model", [networks.cnn(size=14), networks.encoder()], ids=["cnn", "encoder"]
)
def test_a_file_that_onnxruntime_optimised_is_an_ordinary_model(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert any(node.domain == "com.microsoft" for node in onnx.load("fused.onnx").graph.node)
    found = tw.build(tw.from_onnx("fused.onnx")).run(feeds(model))
    assert_close(found, onnxruntime_outputs(model, feeds(model)))


def test_the_transformer_fusions_agree():
    net = Net()
    ids, mask = net.input(2, 5, name="ids", dtype="int32"), np.int32([[1, 1, 1, 0, 0], [1] * 5])
    norm, tables = (net.weight(16), net.weight(16)), [net.weight(n, 16) for n in (50, 9, 2)]
    x, lengths = net.EmbedLayerNormalization(
        ids, mask, *tables, *norm, mask, outputs=2, **MICROSOFT
    )
    heads, qkv = {"num_heads": 2, **MICROSOFT}, (net.weight(16, 48, fan_in=16), net.weight(48))
    made = [
        net.Attention(x, *qkv, lengths, **heads),
        net.Attention(x, *qkv, mask, unidirectional=1, **heads),
    ]
    made += net.MultiHeadAttention(
        x, x, x, qkv[1], "", "", *net.weight(2, 2, 2, 3, 8), outputs=3, **heads
    )
    made += [op(x, norm[0], **MICROSOFT) for op in (net.BiasGelu, net.FastGelu)]
    made += [
        net.SkipLayerNormalization(x, made[0], *norm, norm[0], **MICROSOFT),
        net.QuickGelu(x, **MICROSOFT),
    ]
    made += [net.SkipSimplifiedLayerNormalization(x, x, norm[0], **MICROSOFT)]
    made += [
        net.SimplifiedLayerNormalization(x, norm[0]),
        net.FusedMatMul(x, x, transB=1, alpha=0.5, **MICROSOFT),
    ]
    weights = net.random.integers(0, 256, (16, 8)).astype("uint8")
    made += [net.DynamicQuantizeMatMul(net.input(3, 16), weights, 0.02, np.uint8(7), **MICROSOFT)]
    assert_agrees(net.model(*made))


def test_a_free_image_is_resized_and_deconvolved():
    net = Net()
    x = net.input(1, 4, "h", "w")
    doubled = net.Resize(x, "", np.float32([1, 1, 2, 1.3]), mode="linear")
    back = net.Resize(doubled, "", "", net.Shape(x))
    model = net.model(
        net.Add(back, x), net.ConvTranspose(x, net.weight(4, 3, 4, 3), strides=[2, 3])
    )
    each = (feeds(model, h=h, w=w) for h, w in [(1, 4), (7, 9)])
    assert_agrees(model, *each, dims={"h": (1, 40), "w": (1, 40)})

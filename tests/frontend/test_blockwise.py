"""Weights that are quantised in blocks, and the attention of ONNX Runtime's model builder."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontend.test_microsoft import Microsoft
from tests.networks import assert_close
from tests.runtimes import plain_outputs
from tilewright.runtime.model import manifest_of


def agrees(net, *outputs):
    model = net.model(*outputs)
    built = tw.build(tw.from_onnx(model), threads=2)
    assert_close(built.run(net.given), plain_outputs(model, net.given))
    return built


def n_bits(net, x, depth, columns, bits=4, block=32, zeros=None, **attrs):
    """Return the product, and its weights and scales."""
    groups = -(-depth // block)
    weights = net._name(net.octets("uint8", columns, groups, block * bits // 8))
    scales = net._name(net.weight(columns, groups, fan_in=depth * 4**bits))
    points = {
        None: "",
        "packed": net.octets("uint8", columns, -(-groups * bits // 8)),
        "floats": net.weight(columns, groups) + 2 ** (bits - 1),
    }
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    args = x, weights, scales, points[zeros], "", net.weight(columns)
    return net.ms.MatMulNBits(*args, **sizes, **attrs), weights, scales


@pytest.mark.parametrize(
    ("bits", "block", "depth", "columns", "zeros"),
    [
        (4, 32, 96, 64, None),
        (4, 16, 70, 37, "packed"),
        (4, 128, 300, 5, "floats"),
        (2, 16, 48, 40, None),
        (2, 64, 200, 33, "packed"),
        (8, 32, 100, 48, "packed"),
        (8, 256, 256, 32, None),
    ],
)
def test_matmul_n_bits(bits, block, depth, columns, zeros):
    net = Microsoft()
    agrees(net, n_bits(net, net.floats(2, 7, depth), depth, columns, bits, block, zeros)[0])


@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 32, None), (4, 128, "packed"), (2, 16, "packed")]
)
@pytest.mark.parametrize("rows", [1, 13])
def test_only_accuracy_level_4_rounds_the_input_and_sums_are_exact(bits, block, zeros, rows):
    def product(level, x):
        net = Microsoft()
        y = n_bits(net, net.fed(x), 200, 50, bits, block, zeros, accuracy_level=level)[0]
        return tw.build(tw.from_onnx(net.model(y)))(x)

    random = np.random.default_rng(0)
    x = random.standard_normal((rows, 200), "float32")
    (exact,), (rounded,) = product(0, x), product(4, x)
    np.testing.assert_array_equal(product(3, x), [exact])
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.01
    extremes = random.choice(np.float32([-127, 127, 127, 127]), x.shape)  # rounding keeps these
    assert_close(product(4, extremes), product(0, extremes))


def test_empty_weights_give_zeros_and_the_bias():
    net, sizes = Microsoft(), {"K": 48, "N": 6, "block_size": 16}
    args = net.floats(2, 48), np.zeros((0, 3, 8), "uint8"), net.weight(6, 3)
    agrees(net, *(net.ms.MatMulNBits(*args, "", "", b, **sizes) for b in ("", net.weight(6))))


@pytest.mark.parametrize("name", ["B", "scales", "zero_points"])
def test_an_input_of_the_wrong_size_is_named(name):
    net = Microsoft()
    args = {"B": net.octets("uint8", 6, 3, 8), "scales": net.weight(6, 3)}
    args["zero_points"] = net.octets("uint8", 6, 2)
    args[name] = args[name][1:]
    y = net.ms.MatMulNBits(net.floats(2, 48), *args.values(), K=48, N=6, block_size=16)
    with pytest.raises(tw.TilewrightError, match=f"Its {name} has"):
        tw.from_onnx(net.model(y))


def test_rows_that_name_their_groups():
    net = Microsoft()
    groups = net.random.permutation(np.arange(64, dtype="int32") // 16)
    args = net.floats(3, 64), net.octets("uint8", 9, 4, 8), net.weight(9, 4), "", groups
    agrees(net, net.ms.MatMulNBits(*args, K=64, N=9, bits=4, block_size=16))


def test_a_tied_embedding_stays_packed_and_is_stored_once():
    net = Microsoft()
    logits, weights, scales = n_bits(net, net.floats(1, 256), 256, 640)
    table, ids = net.Reshape(weights, [640, 128]), net.fed(np.array([[0, 639, 33, -2]]))
    built = agrees(net, logits, net.ms.GatherBlockQuantized(table, ids, scales, block_size=32))
    assert manifest_of(built).weight_bytes < 1.05 * 640 * (128 + 8 * 4)


def nibbles(net, kind, *shape):
    low = -8 if kind == "INT4" else 0
    values = net.random.integers(low, low + 16, shape).ravel()
    name = f"c{len(net.constants)}"
    net.constants.append(
        onnx.helper.make_tensor(name, getattr(onnx.TensorProto, kind), shape, values)
    )
    return name


@pytest.mark.parametrize(("kind", "along", "across"), [("INT4", 1, 0), ("UINT4", 0, 1)])
def test_a_lookup_in_a_table_of_nibbles(kind, along, across):
    net = Microsoft()
    shape, blocks = (40, 35), (40, 3) if along else (3, 35)
    args = nibbles(net, kind, *shape), net.fed(np.array([3, 34])), net.weight(*blocks)
    axes = {"quantize_axis": along, "gather_axis": across, "block_size": 16}
    agrees(net, net.ms.GatherBlockQuantized(*args, nibbles(net, kind, *blocks), **axes))


@pytest.mark.parametrize(
    ("kind", "block", "axis"), [("INT4", 32, 0), ("UINT4", 24, 1), ("INT4", 5, 0)]
)
def test_dequantising_in_blocks_keeps_a_product_packed(kind, block, axis):
    net = Microsoft()
    net.opset, shape = 21, (128, 96) if axis == 0 else (96, 128)
    blocks = [-(-n // block) if d == axis else n for d, n in enumerate(shape)]
    args = nibbles(net, kind, *shape), net.weight(*blocks), nibbles(net, kind, *blocks)
    weights = net.DequantizeLinear(*args, axis=axis, block_size=block)
    built = agrees(net, net.MatMul(net.floats(3, 128), net.Transpose(weights) if axis else weights))
    assert (manifest_of(built).weight_bytes < 128 * 96) == (block != 5)


@pytest.mark.parametrize(("kind", "depth"), [(0, 64), (1, 48), (1, 33)])
def test_matmul_bnb4(kind, depth):
    net, count = Microsoft(), 19 * depth
    args = net.octets("uint8", -(-count // 2)), abs(net.weight(-(-count // 32)))
    sizes = {"K": depth, "N": 19, "block_size": 32, "quant_type": kind}
    agrees(net, net.ms.MatMulBnb4(net.floats(5, depth), *args, **sizes))


def angles(half):
    turns = np.outer(np.arange(40), 0.6 ** np.arange(half)).astype("float32")
    return np.cos(turns), np.sin(turns)


@pytest.mark.parametrize(
    ("tokens", "past", "lasts", "attrs"),
    [
        (5, 0, [4, 4], {"do_rotary": 1, "rotary_interleaved": 1}),
        (1, 6, [6, 3], {"do_rotary": 1, "scale": 0.3}),
        (4, 6, [9], {"local_window_size": 3, "softcap": 1.5}),
        (3, 2, [4], {"smooth_softmax": 1}),
        (3, 2, [4], {"extras": True, "do_rotary": 1}),
    ],
)
def test_group_query_attention(tokens, past, lasts, attrs):
    net, batch, attrs = Microsoft(), len(lasts), {"num_heads": 4, "kv_num_heads": 2, **attrs}
    args = [net.floats(batch, tokens, heads * 32) for heads in (4, 2, 2)]
    args += [net.floats(batch, 2, past, 32) if past else "" for _ in "kv"]
    args += [net.fed(np.int32(lasts)), np.array(past + tokens, "int32")]
    args += angles(8) if attrs.get("do_rotary") else ("", "")
    if attrs.pop("extras", False):
        args += [
            net.fed(np.array([[7, 8, 9]])),
            net.floats(1, 4, tokens, past + tokens),
            net.weight(4),
        ]
    agrees(net, *net.ms.GroupQueryAttention(*args, outputs=3, **attrs))


@pytest.mark.parametrize(
    ("shape", "positions", "attrs"),
    [
        ((2, 3, 32), [5], {}),
        ((2, 2, 3, 16), [[1, 2, 3], [9, 0, 4]], {"interleaved": 1}),
        ((1, 3, 64), [[4, 5, 6]], {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, positions, attrs):
    net = Microsoft()
    args = net.floats(*shape), net.fed(np.array(positions)), *angles(8)
    agrees(net, net.ms.RotaryEmbedding(*args, **attrs))

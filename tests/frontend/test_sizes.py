"""Sizes that a model computes: from its shapes, and in floating point."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net, assert_agrees, assert_close, feeds, onnxruntime_outputs
from tilewright.compiler.compilation import Compilation
from tilewright.ir import evaluate

FLOAT, INT32, INT64, INT8 = 1, 6, 7, 3
ROUNDINGS = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
PLACINGS = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"


def assert_evaluates_alike(model, **dims):
    """Where every table is folded, there is nothing to gain from compiling."""
    inputs = feeds(model, **dims)
    found = evaluate(tw.from_onnx(model), *inputs.values())
    assert_close(found, onnxruntime_outputs(model, inputs))


def keys(model, **dims):
    return {task.key for task in Compilation(tw.from_onnx(model, dims=dims)).tasks}


def scales(*each):
    return np.float32([1, 1, *each])


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 18, 19])
def test_a_scale_gives_the_size_and_the_pixels_that_onnx_runtime_gives(opset):
    net = Net(opset)
    x, made = net.input(1, 1, 10, 30), []
    pairs = [(1.3, 1.1), (2.3, 10 / 3)] + [(0.7, 0.9), (0.6, 1 / 3)] * (opset > 9)
    for pair, mode in itertools.product(pairs, ("nearest", "linear")):
        if opset == 7:
            made.append(net.Upsample(x, scales=scales(*pair).tolist(), mode=mode))
        else:
            roi = [np.float32([])] * (opset > 10)
            made.append(
                (net.Resize if opset > 9 else net.Upsample)(x, *roi, scales(*pair), mode=mode)
            )
    assert_evaluates_alike(net.model(*made))


@pytest.mark.parametrize("placing", PLACINGS)
def test_a_place_on_the_border_of_two_pixels_picks_as_onnx_runtime_does(placing):
    net = Net(19)
    x, made = net.input(1, 1, 20, 14), []
    for rounding in ROUNDINGS:
        form = {"coordinate_transformation_mode": placing, "nearest_mode": rounding}
        made += [net.Resize(x, "", "", [1, 1, 6, 46], **form)]
        made += [net.Resize(x, "", scales(1.2, 1.1), **form)]
    assert_evaluates_alike(net.model(*made))


def test_a_free_image_is_resized_as_a_fixed_one_is():
    net = Net(19)
    x = net.input(1, 1, "h", "w")
    fitted = {"axes": [2, 3], "keep_aspect_ratio_policy": "not_larger"}
    model = net.model(
        net.Resize(x, "", scales(0.7, 1.1), coordinate_transformation_mode="asymmetric"),
        net.Resize(x, "", "", [1, 1, 6, 46], nearest_mode="round_prefer_ceil"),
        net.Resize(x, "", "", [9, 9], mode="linear", **fitted),
        net.Resize(x, "", "", [1, 1, 4, 5], mode="linear", antialias=1),
    )
    each = (feeds(model, h=h, w=w) for h, w in [(10, 30), (20, 14), (3, 2)])
    assert_agrees(model, *each, dims={"h": (2, 20), "w": (2, 30)})


def test_bytes_are_interpolated_in_floats():
    net = Net()
    assert_evaluates_alike(
        net.model(net.Resize(net.input(1, 2, 3, 4, dtype="uint8"), "", scales(2, 2), mode="linear"))
    )


def test_scales_from_free_shapes_leave_the_other_axes_as_they_are():
    net = Net()
    x, guide = net.input("b", 2, "h", 3), net.input("b", 2, "g", 6)
    ratio = net.Div(*(net.Cast(net.Shape(each), to=FLOAT) for each in (guide, x)))
    model = net.model(net.Add(net.conv(net.Resize(x, "", ratio), 2, 2, 1, 1), guide))
    each = (feeds(model, b=b, h=h, g=g) for b, h, g in [(1, 3, 10), (2, 10, 7), (3, 4, 4)])
    built = assert_agrees(model, *each, dims={"b": (1, 4), "h": (1, 12), "g": (2, 12)})
    assert [built.outputs[0].shape[d] for d in (0, 1, 3)] == ["b", 2, 6]


def test_scales_may_be_an_input_and_must_be_positive():
    net = Net()
    model = net.model(net.Resize(net.input(3, 10), "", net.input(2), mode="linear"))
    built = assert_agrees(model, feeds(model) | {"y": np.float32([2, 0.7])})
    with pytest.raises(tw.TilewrightError, match="scale is not above 0"):
        built.run(feeds(model) | {"y": np.float32([0, 1])})


@pytest.mark.parametrize(
    ("ends", "count"), [((0, 0.3, 0.1), 4), ((0.1, 0.9, 0.2), 4), ((1, 0.1, -0.3), 3)]
)
def test_a_float_range_is_counted_in_float64(ends, count):
    net = Net()
    given = [net.input() for _ in ends]
    model = net.model(net.Range(*map(float, ends)), net.Range(*given))
    inputs = {name: np.array(end, "float32") for name, end in zip(given, ends, strict=True)}
    assert assert_agrees(model, inputs).outputs[0].shape == [count]


SHORTFALLS = {
    "remainders": lambda net, n: net.Mod(net.Sub([4], net.Mod(n, [4], fmod=1)), [4]),
    "negated": lambda net, n: net.Mod(net.Neg(n), [4]),
    "floats": lambda net, n: net.Sub(
        net.Cast(net.Mul(net.Ceil(net.Div(net.Cast(n, to=FLOAT), 4.0)), 4.0), to=INT64), n
    ),
    "choice": lambda net, n: net.Where(
        net.Equal(rest := net.Mod(n, [4]), [0]), [0], net.Sub([4], rest)
    ),
}


@pytest.mark.parametrize(
    ("way", "mode"),
    [
        ("remainders", "constant"),
        ("negated", "reflect"),
        ("floats", "edge"),
        ("choice", "constant"),
    ],
)
def test_a_free_length_is_padded_to_a_multiple_however_that_is_spelled(way, mode):
    net = Net()
    x = net.input(1, 2, "n")
    pairs = net.Concat([0, 0, 0, 0, 1], SHORTFALLS[way](net, net.Shape(x, start=2)), axis=0)
    pads = net.Reshape(net.Transpose(net.Reshape(pairs, [-1, 2])), [-1])  # as PyTorch exports it
    wider = net.Pad(x, pads, mode=mode)
    blocks = net.Reshape(net.Slice(wider, [1], [99], [2]), [2, -1, 4])
    model = net.model(blocks, net.conv(wider, 2, 3, 1))
    assert_agrees(model, *(feeds(model, n=n) for n in (5, 8, 11)), dims={"n": (4, 20)})


def test_amounts_to_pad_may_be_an_input_and_may_crop():
    net = Net()
    model = net.model(net.Pad(net.input(3, 4), net.input(4, dtype="int64"), 7.0))
    given = (feeds(model) | {"y": np.array(pads)} for pads in ([1, 0, 2, 3], [-1, 2, 0, -3]))
    built = assert_agrees(model, *given)
    with pytest.raises(tw.TilewrightError, match="outside 0:"):
        built.run(feeds(model) | {"y": np.array([-2, 0, -2, 0])})


def test_shapes_that_pass_through_int32_give_the_kernels_of_those_that_do_not():
    def model(kind, dtype):
        net = Net()
        x = net.input("b", 4, 6)
        sizes = net.Cast(net.Shape(x), to=kind)
        rows = net.ReduceProd(net.Gather(sizes, [0, 1]))
        shape = net.Concat(net.Mul(rows, np.array(2, dtype)), np.array([3], dtype), axis=0)
        flat = net.Reshape(x, net.Cast(shape, to=INT64))
        some = net.Slice(flat, np.zeros(1, dtype), net.Slice(sizes, [0], [1]))
        return net.model(net.Relu(net.linear(some, 3, 5)))

    narrow = model(INT32, "int32")
    assert keys(narrow, b=(1, 50)) == keys(model(INT64, "int64"), b=(1, 50))
    built = assert_agrees(narrow, feeds(narrow, b=7), dims={"b": (1, 50)})
    assert built.outputs[0].shape == ["b", 5]


def test_a_size_that_may_overflow_its_type_is_left_to_the_run():
    net = Net()
    wrapped = net.Cast(net.Cast(net.Shape(net.input("n")), to=INT8), to=INT64)
    model = net.model(net.ConstantOfShape(net.Max(wrapped, [0])))
    assert_agrees(model, feeds(model, n=5), feeds(model, n=259), dims={"n": (1, 300)})


def mismatching():
    net = Net()
    x = net.input(1, 1, "h")
    halved = net.MaxPool(x, kernel_shape=[2], strides=[2])
    return net.model(net.Add(net.Resize(halved, "", scales(2)), x))


def test_sizes_that_do_not_broadcast_are_reported_with_their_values():
    built = tw.build(tw.from_onnx(mismatching(), dims={"h": (2, 64)}))
    with pytest.raises(tw.TilewrightError, match=r"broadcast, at 'Add_2', where .* = 12\b") as info:
        built.run(feeds(mismatching(), h=13))
    assert "h = 13" in str(info.value)


def test_a_whole_scale_stays_exact_along_a_very_long_free_axis():
    net = Net(19)
    model = net.model(net.Resize(net.input(1, 1, 1, "n"), "", scales(1, 3)))
    module = tw.from_onnx(model, dims={"n": (1, 1 << 25)})
    assert len(Compilation(module).tasks) == 1
    x = np.arange(7, dtype=np.float32).reshape(1, 1, 1, 7)
    np.testing.assert_array_equal(tw.build(module)(x)[0], x.repeat(3, axis=-1))


@pytest.mark.parametrize("dtype", [INT32, INT64])
def test_a_range_may_step_by_a_free_size_of_either_sign(dtype):
    net = Net()
    x = net.input("n", "t")
    n, t, size = (net.Gather(net.Shape(x), 0), net.Gather(net.Shape(x), 1), net.Size(x))
    ranges = (0, size, t), (size, -2, net.Neg(t)), (9, n, t), (n, -9, net.Sub(n, 3))
    model = net.model(*(net.Range(*(net.Cast(e, to=dtype) for e in ends)) for ends in ranges))
    each = (feeds(model, n=n, t=t) for n, t in [(1, 1), (2, 7), (11, 3)])
    built = assert_agrees(model, *each, dims={"n": (1, 12), "t": (1, 8)})
    assert built.outputs[0].shape == ["n"]
    with pytest.raises(tw.TilewrightError, match="step of a range is 0"):
        built.run(feeds(model, n=3, t=1))


def test_an_antialiasing_filter_is_as_wide_as_each_run_needs():
    net = Net(19)
    x = net.input(1, 1, "h", 9)
    form = {"mode": "linear", "antialias": 1}
    model = net.model(net.Resize(x, "", "", [1, 1, 3, 4], **form))
    missing = feeds(model, h=7)
    missing["x"][0, 0, 4, 5] = np.nan
    assert_agrees(model, feeds(model, h=2), feeds(model, h=900), missing, dims={"h": (1, 4096)})


def test_a_message_says_at_which_node_a_size_is_found():
    net = Net()
    built = tw.build(tw.from_onnx(net.model(net.Reshape(net.NonZero(net.input(4)), [3]))))
    with pytest.raises(tw.TilewrightError, match="size0 of 'NonZero_0' = 4"):
        built(np.ones(4, "float32"))


def test_an_image_that_lost_its_border_is_flattened_at_free_sizes():
    net = Net()
    cropped = net.conv(net.input("n", 1, "h", "w"), 1, 2, 3, 3)
    model = net.model(net.Softmax(net.Flatten(cropped)), net.Reshape(cropped, [-1, 2]))
    each = feeds(model, n=1, h=3, w=3), feeds(model, n=3, h=9, w=20)
    assert_agrees(model, *each, dims={"n": (1, 4), "h": (3, 64), "w": (3, 64)})


def _indices(net, *shape):
    return net.Mod(net.input(*shape, dtype="int64"), 2)


# Each input names its sizes in its own way, so only the run can tell that they agree.
UNRELATED = {
    "Einsum": lambda net: net.Einsum(net.input("a", "b"), net.input("c", "e"), equation="ij,jk"),
    "GridSample": lambda net: net.GridSample(net.input("a", 1, 3, 3), net.input("d", 2, 2, "e")),
    "GatherND": lambda net: net.GatherND(net.input("a", 3), _indices(net, "d", 1), batch_dims=1),
    "ScatterND": lambda net: net.ScatterND(
        net.input("a", "b"), _indices(net, 1, "e"), net.input(1)
    ),
    "Col2Im": lambda net: net.Col2Im(net.input("a", "b", "c"), [3, 3], [1, 3]),
}


@pytest.mark.parametrize("op", UNRELATED)
def test_sizes_of_different_names_may_turn_out_to_agree(op):
    net = Net()
    model = net.model(UNRELATED[op](net))
    names = {d.dim_param for x in model.graph.input for d in x.type.tensor_type.shape.dim} - {""}
    module, given = (
        tw.from_onnx(model, dims=dict.fromkeys(names, (1, 5))),
        feeds(model, a=4, b=3, c=3, d=4, e=2),
    )
    assert_close(evaluate(module, *given.values()), onnxruntime_outputs(model, given))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda net, i: net.ConstantOfShape(i), "list of n sizes.*fixed length"),
        (lambda net, i: net.GatherND(net.weight(2, 2), i), "rank depends on n.*--dim"),
    ],
)
def test_a_rank_that_is_a_free_size_is_refused_with_a_remedy(node, message):
    net = Net()
    with pytest.raises(tw.TilewrightError, match=message):
        tw.from_onnx(net.model(node(net, net.input("n", dtype="int64"))), dims={"n": (1, 2)})

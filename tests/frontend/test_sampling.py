"""Operators that read an image at places from data: their values, and the layouts they keep."""

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import tasks_of
from tests.networks import Net, assert_agrees, assert_close, feeds
from tilewright.compiler.compilation import Compilation
from tilewright.frontend import custom
from tilewright.ir import te
from tilewright.schedule.rules import Structure, structure_of

FREE = {"h": (2, 40), "w": (2, 40)}


def mixed(net, x, channels):
    return net.conv(x, channels, channels, 1, 1)


@pytest.mark.parametrize(
    ("channels", "mode", "padding", "corners"),
    [(1, "nearest", "reflection", 1), (3, "linear", "reflection", 0), (19, "linear", "zeros", 0)],
)
def test_a_grid_samples_free_images_in_either_layout(channels, mode, padding, corners):
    net = Net(20)
    x, grid = net.input(2, channels, "h", "w"), net.input(2, "w", "h", 2)
    form = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    model = net.model(
        *(net.GridSample(each, grid, **form) for each in (x, mixed(net, x, channels)))
    )
    assert_agrees(model, feeds(model, h=2, w=3), feeds(model, h=21, w=18), dims=FREE)


def test_places_that_are_no_numbers_read_nothing_stray(unchecked):
    net, places = Net(20), np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9])
    x, grid = net.input(1, 1, 3, 3), net.input(1, 1, 6, 2)
    forms = ({"padding_mode": padding} for padding in ("zeros", "border"))
    built = tw.build(tw.from_onnx(net.model(*(net.GridSample(x, grid, **f) for f in forms))))
    image = np.arange(1, 10, dtype="float32").reshape(1, 1, 3, 3)
    zeros, border = built(image, places.repeat(2).reshape(1, 1, 6, 2))
    np.testing.assert_array_equal(zeros.ravel(), [np.nan, 0, 0, 0, 0, 0])
    np.testing.assert_array_equal(border.ravel()[3:], [9, 1, 9])


@pytest.mark.parametrize(
    ("channels", "samples", "mode"), [(37, 0, "avg"), (3, 0, "max"), (18, 3, "avg"), (2, 1, "max")]
)
def test_any_number_of_regions_is_pooled(channels, samples, mode):
    net = Net()
    x, boxes = net.input(2, channels, 9, 11), net.input("n", 4)
    form = {"output_height": 3, "output_width": 5, "sampling_ratio": samples, "mode": mode}
    model = net.model(net.RoiAlign(x, boxes, net.input("n", dtype="int64"), **form))

    def regions(count):
        given = feeds(model, n=count)
        corners = 5 + 3 * given["y"][:, :2]
        boxes = np.hstack([corners, corners + 9 * abs(given["y"][:, 2:])])
        return given | {"y": boxes, "z": given["z"] % 2}

    built = assert_agrees(model, regions(1), regions(13), dims={"n": (0, 99)})
    assert built.run(regions(0))[0].shape == (0, channels, 3, 5)
    with pytest.raises(tw.TilewrightError, match="out of range"):
        built.run(regions(13) | {"z": np.full(13, 2)})


@pytest.mark.parametrize("scale", [0.9, 1, 3])
def test_rows_are_stretched_and_shrunk_at_any_length(scale):
    """Where a vector's places are near enough, one load takes them all."""
    net = Net()
    model = net.model(net.Resize(net.input(5, "w"), "", np.float32([2, scale]), mode="linear"))
    assert_agrees(model, *(feeds(model, w=w) for w in (2, 7, 16, 39)), dims={"w": FREE["w"]})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_image_that_shrinks_much_takes_one_pass(mode):
    net = Net()
    model = net.model(net.Resize(net.input(1, 2, 21, 90), "", "", [1, 2, 5, 17], mode=mode))
    assert [len(task.func.stages) for task in tasks_of(model)] == [1]
    assert_agrees(model)


def test_grids_are_made_at_free_sizes():
    net = Net(20)
    x, theta = net.input(2, 1, "h", "w"), net.input(2, 2, 3)
    model = net.model(*(net.AffineGrid(theta, net.Shape(x), align_corners=c) for c in (0, 1)))
    assert_agrees(model, feeds(model, h=2, w=37), feeds(model, h=9, w=3), dims=FREE)


@pytest.mark.parametrize(
    ("block", "strides", "dilations", "pads", "count"),
    [
        ([3, 3], [1, 1], [1, 2], [1, 0, 1, 2], 7 * 18),
        ([3, 2], [2, 3], [2, 2], [3, 1, 0, 0], 3 * 7),
        ([2, 4], [3, 4], [1, 1], [0, 0, 0, 0], 2 * 5),
    ],
)
def test_blocks_are_summed_into_an_image(block, strides, dilations, pads, count):
    net = Net()
    x = net.input(2, 3 * block[0] * block[1], count)
    form = {"strides": strides, "dilations": dilations, "pads": pads}
    assert_agrees(net.model(net.Col2Im(x, [7, 20], block, **form)))


def pyramid(mode):
    """A small map is resized to the free size of a large one, between convolutions."""
    net = Net()
    large = mixed(net, net.input(1, 24, "h", "w"), 24)
    small = net.conv(large, 24, 24, 1, 1, strides=[2, 2])
    total = net.Add(net.Resize(small, "", "", net.Shape(large), mode=mode), large)
    return net.model(net.conv(total, 24, 17, 3, 3, pads=[1] * 4))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resized_image_stays_channels_last_in_one_pass(mode):
    tasks = tasks_of(model := pyramid(mode), dims=FREE)
    stages = [stage for task in tasks for stage in task.func.stages]
    (resized,) = (stage for stage in stages if any(e.checked_values for e in stage.loads))
    assert resized.buffer.shape[-1] == 24
    assert_agrees(model, feeds(model, h=13, w=22), dims=FREE)


def test_a_convolution_s_blocks_do_not_each_resize_the_whole_image():
    net = Net()
    large = net.Resize(net.input(1, 3, 9, 20), "", np.float32([1, 1, 2, 2]), mode="linear")
    model = net.model(net.conv(large, 3, 4, 3, 3, pads=[1] * 4))
    assert [task.func.outputs[0].shape for task in tasks_of(model)] == [
        (1, 3, 9, 40),
        (1, 4, 18, 40),
    ]
    assert_agrees(model)


def test_an_index_that_can_fail_is_checked_even_if_resizing_drops_it():
    net = Net()
    picked = net.Gather(net.input(1, 1, 4, 4), net.input(4, dtype="int64"), axis=2)
    built = tw.build(tw.from_onnx(net.model(net.Resize(picked, "", "", [1, 1, 1, 2]))))
    with pytest.raises(tw.TilewrightError, match="out of range"):
        built(np.ones((1, 1, 4, 4), "float32"), np.int64([9, 1, 1, 1]))


def test_a_user_s_operator_is_scheduled_as_sampling(monkeypatch):
    def delayed(x, places):
        def element(channel, i):
            low = te.apply("floor", places[i])
            a, b = (x[channel, te.clamped(low + tap, x.shape[1])] for tap in range(2))
            return a + (b - a) * (places[i] - low)

        return te.compute((x.shape[0], places.shape[0]), element)

    monkeypatch.setitem(custom.ONNX, "example.Delayed", delayed)
    net = Net()
    module = tw.from_onnx(net.model(net.Delayed(net.input(9, 50), net.input(70), domain="example")))
    (task,) = Compilation(module).tasks
    assert structure_of(task.func) is Structure.SAMPLING
    assert {"along_channels", "tile"} <= set(task.schedule()[1].options)
    x, places = net.weight(9, 50), np.linspace(-3, 54, 70, dtype="float32")
    expected = np.float32([np.interp(places, range(50), row) for row in x])
    assert_close(tw.build(module)(x, places), [expected])

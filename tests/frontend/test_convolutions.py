"""Convolutions whose filters have free sizes, and transposed and deformable ones."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.test_ranks import assert_evaluates_alike
from tests.networks import Net, assert_agrees, feeds

FORMS = [
    {"strides": [2], "dilations": [2], "pads": [1, 2]},
    {"strides": [3], "auto_pad": "SAME_UPPER"},
    {"strides": [1, 2], "auto_pad": "SAME_LOWER", "group": 2},
    {"strides": [2, 3], "dilations": [3, 1], "auto_pad": "VALID"},
    {"strides": [1, 2, 1], "pads": [0, 1, 1, 1, 0, 0], "group": 2},
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_filter_may_have_free_sizes(op, form):
    net, rank, groups = Net(), len(form["strides"]), form.get("group", 1)
    x, w = net.input(1, 4, *"nmn"[:rank]), net.input(4, 4 // groups, *"klk"[:rank])
    model = net.model(getattr(net, op)(x, w, net.weight(4), **form))
    each = feeds(model, n=7, m=5, k=3, l=1), feeds(model, n=5, m=6, k=2, l=4)
    assert_evaluates_alike(model, *each, **dict.fromkeys("nkml"[: 2 * rank], (1, 8)))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_filter_may_have_free_channels_and_declare_its_taps(op):
    net = Net()
    x, w = net.input(1, "c", 5), net.input("f", "d", "k")
    model = net.model(getattr(net, op)(x, w, group=2, kernel_shape=[3]))
    each = feeds(model, c=4, f=4, d=2, k=3), feeds(model, c=2, f=2, d=1, k=3)
    assert_evaluates_alike(model, *each, **dict.fromkeys("cfdk", (1, 8)))


def test_a_run_fails_if_a_free_filter_is_larger_than_its_image():
    net = Net()
    model = net.model(net.conv(net.Conv(net.input(1, 2, "n"), net.input(1, 2, "k")), 1, 2, 1))
    each = feeds(model, n=9, k=2), feeds(model, n=4, k=4)
    built = assert_agrees(model, *each, dims={"n": (1, 12), "k": (1, 12)})
    with pytest.raises(tw.TilewrightError, match=r"window of \[k\] does not fit in \[n\].*k = 5"):
        built.run(feeds(model, n=4, k=5))


def with_a_nan(given):
    given["x"].flat[given["x"].size // 2 + 1] = np.nan
    return given


def test_a_nan_reaches_only_its_own_window_of_a_transposed_convolution():
    net = Net()
    x = net.input(1, 1, 7)
    forms = [(k, s, d) for k in (1, 2, 3, 5) for s in (1, 2, 3, 4) for d in (1, 2, 3)]
    made = (
        net.ConvTranspose(x, net.weight(1, 2, k), strides=[s], dilations=[d]) for k, s, d in forms
    )
    model = net.model(*made)
    assert_evaluates_alike(model, with_a_nan(feeds(model)))


def test_phases_with_unequal_taps_are_interleaved_in_a_build():
    net = Net()
    form = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1], "group": 2}
    model = net.model(net.ConvTranspose(net.input(1, 4, "h", 5), net.weight(4, 3, 3, 3), **form))
    assert_agrees(model, feeds(model, h=3), with_a_nan(feeds(model, h=6)), dims={"h": (1, 8)})


def deformable(height, rows, **form):
    """Return a model of 4 channels, 6 filters of 3 × 2 taps, and a result that is 3 wide."""
    net, moved = Net(22), 6 * form.get("offset_group", 1)
    x, offsets = net.input("n", 4, height, 7), net.input("n", 2 * moved, rows, 3)
    w, mask = net.weight(6, 4 // form.get("group", 1), 3, 2), net.input("n", moved, rows, 3)
    form |= {"strides": [1, 2], "dilations": [2, 1], "pads": [1, 0, 2, 0]}
    return net.model(net.DeformConv(x, w, offsets, net.weight(6), mask, **form))


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (1, 4), (2, 1), (2, 4)])
def test_a_deformable_convolution_takes_groups_a_mask_and_a_bias(groups, offset_groups):
    model = deformable(6, 5, group=groups, offset_group=offset_groups)
    whole = feeds(model, n=2) | {"y": (3 * feeds(model, 1, n=2)["y"]).round()}
    assert_evaluates_alike(model, feeds(model, n=2), with_a_nan(whole), n=2)


def test_a_deformable_convolution_takes_free_sizes_and_any_offset():
    model = deformable("h", "r", offset_group=2)
    far = feeds(model, n=1, h=4, r=3)
    far["y"].flat[::7] = [1e30, -1e30]
    dims = {"n": (1, 4), "h": (2, 9), "r": (1, 9)}
    built = assert_agrees(model, feeds(model, n=2, h=7, r=6), far, dims=dims)
    with pytest.raises(tw.TilewrightError, match=r"shapes .* differ"):
        built.run(feeds(model, n=1, h=7, r=5))


def test_offsets_of_the_wrong_shape_are_refused():
    with pytest.raises(tw.TilewrightError, match=r"DeformConv.*offsets must be \[1, 12, 5, 3\]"):
        tw.from_onnx(deformable(6, 4))

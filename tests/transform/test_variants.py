"""Each variant of a layer is as near to float32 as its numbers allow, and no nearer."""

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import without_extensions
from tests.networks import Net, feeds
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of
from tilewright.transform.quantization.variants import VARIANTS

# The range of each one's error on normal data, and the bytes that it takes for a weight.
EXPECTED = {
    "float16_weights": (1e-4, 4e-4, 2),
    "int16": (2e-5, 1e-3, 2),
    "float16": (1e-4, 5e-4, 2),
    "bfloat16": (1e-3, 4e-3, 2),
    "int8_weights": (3e-3, 1e-2, 1),
    "int8_rotated": (4e-3, 1.5e-2, 1),
    "int8": (4e-3, 1.5e-2, 1),
    "int7_rotated": (1e-2, 2.5e-2, 1),
    "int7": (8e-3, 2e-2, 1),
    "int4_weights": (4e-2, 1.2e-1, 0.6),
    "int4": (4e-2, 1.2e-1, 0.6),
}
CONVOLVING = ["int16", "float16", "bfloat16", "int8_weights", "int8", "int7"]


def narrowed(model, variant, **options):
    settings = Settings.of(threads=2)
    settings = without_extensions(settings) if VARIANTS[variant].headroom else settings
    compilation = Compilation(tw.from_onnx(model, **options), settings)
    suited = filter(VARIANTS[variant].suits, compilation.layers)
    return compilation.build({}), compilation.narrowed(
        Precision(dict.fromkeys(suited, variant))
    ).build({})


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_product_errs_as_its_numbers_do_at_every_size(variant):
    net, (least, most, size) = Net(), EXPECTED[variant]
    model = net.model(net.MatMul(net.input(2, "n", 256), net.weight(256, 250)))
    exact, built = narrowed(model, variant, dims={"n": (1, 40)})
    for rows in (1, 29):
        inputs = feeds(model, n=rows)
        inputs["x"][1] *= 1e4  # rows have scales of their own
        for ours, theirs in zip(built.run(inputs)[0], exact.run(inputs)[0], strict=True):
            assert least < distance(ours, theirs) < most
    assert manifest_of(built).weight_bytes < 1.2 * size * 256 * 256


@pytest.mark.parametrize("variant", CONVOLVING)
def test_convolutions_do_too_with_padding_and_strides(variant):
    net, (least, most, _) = Net(), EXPECTED[variant]
    x = net.Relu(net.input(2, 40, 9, 10))
    layers = (
        net.Conv(x, net.weight(32, 40, size, size), strides=[stride] * 2, pads=[pad] * 4)
        for size, stride, pad in ((1, 1, 0), (1, 2, 0), (1, 1, 1), (3, 2, 1))
    )
    exact, built = narrowed(model := net.model(*layers), variant)
    for ours, theirs in zip(built.run(feeds(model)), exact.run(feeds(model)), strict=True):
        assert least < distance(ours, theirs) < most


@pytest.mark.parametrize("variant", ["int16", "int8", "int8_rotated", "int7", "int7_rotated"])
def test_sums_do_not_overflow_and_zeros_and_nan_stay_in_their_rows(variant):
    net = Net()
    model = net.model(net.MatMul(net.input(4, 4096), np.ones((4096, 8), "float32")))
    x = np.ones((4, 4096), "float32")
    x[1], x[2, 7], x[3, 1:] = 0, np.nan, 0
    (found,) = narrowed(model, variant)[1](x)
    most = 1 / 62 if variant == "int7" else 0.01  # there, four equal weights have 31 codes each
    np.testing.assert_allclose(found[:, 0], [4096, 0, np.nan, 1], rtol=most)


def magnitudes(variant):
    """The instructions for bfloat16 take denormals for zero."""
    return [1, 1e5, 1e20, 1e34, 1e-8, 1e-25, 1e-33, 1e-33 if variant == "bfloat16" else 1e-40]


def with_odd_neighbours(items):
    """Put a NaN, an infinity, zeros and the lowest float between the items."""
    odd = np.zeros_like(items)
    odd[0::4].flat[5], odd[1::4].flat[5], odd[2::4] = np.nan, np.inf, np.finfo("float32").min
    return np.stack([items, odd], 1).reshape(-1, *items.shape[1:])


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_row_is_as_accurate_at_any_magnitude_and_beside_any_other(variant):
    net, sizes = Net(), np.array(magnitudes(variant))
    weights = net.weight(128, 64, fan_in=128)
    x = with_odd_neighbours(np.float32(net.weight(8, 128) * sizes[:, None]))
    (found,) = narrowed(net.model(net.MatMul(net.input(16, 128), weights)), variant)[1](x)
    for ours, theirs in zip(np.float64(found[::2]), np.float64(x[::2]) @ weights, strict=True):
        assert distance(ours, theirs) < EXPECTED[variant][1]
    assert np.isnan(found[1]).all() and not np.isfinite(found[3]).any() and not found[7].any()


@pytest.mark.parametrize("variant", CONVOLVING)
def test_so_is_an_image_of_a_convolution(variant):
    net, sizes = Net(), np.array(magnitudes(variant)).reshape(-1, 1, 1, 1)
    x, images = net.input(16, 32, 4, 4), net.weight(8, 32, 4, 4)
    layers = (net.Conv(x, net.weight(32, 32, n, n, fan_in=32), pads=[n // 2] * 4) for n in (1, 3))
    exact, built = narrowed(net.model(*layers), variant)
    found = built(with_odd_neighbours(np.float32(images * sizes)))
    for ours, theirs in zip(found, exact(images.repeat(2, 0)), strict=True):
        assert max(map(distance, ours[::2] / sizes, theirs[::2])) < EXPECTED[variant][1]


@pytest.mark.parametrize("size", [1e20, 1e-25])
def test_weights_of_any_magnitude_fit_int16_and_are_kept_from_float16(size):
    net, weights = Net(), np.full((4096, 8), size, "float32")
    model, x = net.model(net.MatMul(net.input(2, 4096), weights)), np.ones((2, 4096), "float32")
    for variant in ("int16", "float16"):
        np.testing.assert_allclose(narrowed(model, variant)[1](x)[0], 4096 * size, rtol=1e-3)


def test_a_rotation_keeps_outliers_from_swamping_the_rest():
    net = Net()
    weights = net.weight(256, 64)
    weights[5] /= 100
    model, x = net.model(net.MatMul(net.input(16, 256), weights)), net.weight(16, 256)
    x[:, 5] = 100
    plain, rotated = (
        distance(narrowed(model, v)[1](x)[0], x @ weights) for v in ("int8", "int8_rotated")
    )
    assert rotated < plain / 2

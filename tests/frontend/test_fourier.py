"""ONNX's Fourier transforms against NumPy's, in float64."""

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.compiler.compilation import Compilation
from tilewright.ir import evaluate
from tilewright.ir import index as ix

TOLERANCES = {"float16": 1e-3, "float32": 2e-6, "float64": 1e-14}


def signal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def dft(shape, dtype="float32", n=None, axis=1, **attrs):
    net = Net(20)
    x = net.input(*shape, dtype=dtype)
    n = net.input(dtype="int64") if n == "input" else n
    return net.model(net.DFT(x, n or "", axis, **attrs))


def assert_transformed(found, x, n=None, axis=1, inverse=0, onesided=0):
    z = x.astype(float) @ [1, 1j][: x.shape[-1]]
    if inverse and onesided:
        expected = np.fft.irfft(z, n, axis)[..., None]
    else:
        spectrum = (np.fft.ifft if inverse else np.fft.fft)(z, n, axis)
        kept = spectrum.take(range(spectrum.shape[axis] // 2 + 1), axis) if onesided else spectrum
        expected = np.stack([kept.real, kept.imag], -1)
    assert (found.shape, found.dtype) == (expected.shape, x.dtype)
    assert abs(found - expected).max() <= TOLERANCES[x.dtype.name] * abs(expected).max()


@pytest.mark.parametrize("length", [2, 60, 1001, 1009, 4096, 67 * 67])
@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("onesided", [0, 1])
def test_every_form_of_transform_has_the_right_definition(length, inverse, onesided):
    form = {"inverse": inverse, "onesided": onesided}
    x = signal(2, length, 1 if onesided > inverse else 2, dtype="float64")
    for n in None, length // 2 + 1, 2 * length + 1:
        module = tw.from_onnx(dft(x.shape, "float64", n, **form))
        assert_transformed(*evaluate(module, x), x, n, **form)


@pytest.mark.parametrize(
    ("shape", "dtype", "form"),
    [
        ((3, 501, 2), "float32", {"onesided": 1, "inverse": 1}),
        ((1, 1031, 2), "float32", {"inverse": 1}),
        ((210, 3, 5, 1), "float64", {"axis": 0}),
        ((2, 100, 2), "float16", {"n": 256}),
    ],
)
def test_a_built_transform_agrees_with_numpy(shape, dtype, form):
    x = signal(*shape, dtype=dtype)
    built = tw.build(tw.from_onnx(dft(shape, dtype, **form)), threads=2, math="strict")
    assert_transformed(*built(x), x, **form)


@pytest.mark.parametrize("longest", [40, 1100])
def test_one_build_takes_smooth_and_prime_lengths(longest):
    model = dft(("n", "t", 1), onesided=1)
    built = tw.build(
        tw.from_onnx(model, dims={"n": (1, 4), "t": (1, longest)}), threads=2, math="strict"
    )
    for length in (n for n in (1024, 1, 2, 37, 40, 53, 1000, 1097, 1100) if n <= longest):
        x = signal(1 + length % 3, length, 1)
        assert_transformed(*built(x), x, onesided=1)


def test_a_length_may_come_from_data():
    form, x = {"inverse": 1, "onesided": 1}, signal(2, 70, 2)
    module = tw.from_onnx(dft(x.shape, n="input", **form))
    for n in 1, 9, 138, 139, 4000, 4001:
        assert_transformed(*evaluate(module, x, np.array(n)), x, n, **form)
    with pytest.raises(tw.TilewrightError, match="at least one point"):
        evaluate(module, x, np.array(0))


@pytest.mark.parametrize("length", [1 << 16, 65537])
def test_work_grows_little_faster_than_the_length(length):
    kernels = Compilation(tw.from_onnx(dft((1, length, 2)))).fused.functions.values()
    flops = sum(ix.upper(getattr(kernel, "flops", 0)) for kernel in kernels)
    assert 0 < flops < 4000 * length


@pytest.mark.parametrize("length", [20, 106, 1018, 1050])
def test_the_real_bins_of_a_real_signal_have_a_phase_of_zero_or_plus_pi(length):
    x = np.stack([-abs(signal(length, 1)), signal(length, 1), np.zeros((length, 1), "float32")])
    (spectra,) = evaluate(tw.from_onnx(dft(x.shape, onesided=1)), x)
    imaginary = spectra[:, [0, -1], 1]
    assert not imaginary.any()
    assert not np.signbit(imaginary).any()


@pytest.mark.parametrize(("length", "left"), [(20, np.pi), (16, -np.pi)])
def test_an_exported_atan2_of_a_spectrum_is_never_nan(length, left):
    net = Net(20)
    spectra = net.DFT(net.input(3, length, 1), "", 1, onesided=1)
    x, y = (net.Gather(net.Transpose(spectra), part) for part in (0, 1))
    angle = net.Atan(net.Div(y, x))
    turned = net.Where(net.Greater(y, 0.0), net.Add(angle, np.pi), net.Sub(angle, np.pi))
    model = net.model(net.Where(net.Less(x, 0.0), turned, angle))
    signals = np.stack([np.zeros((length, 1)), -abs(signal(length, 1)), signal(length, 1)])
    (phases,) = tw.build(tw.from_onnx(model))(signals.astype("float32"))
    expected = np.angle(np.fft.rfft(signals[..., 0])).T
    assert not phases[:, 0].any()
    assert phases[0, 1] == np.float32(left)
    np.testing.assert_allclose(phases[1:-1], expected[1:-1], atol=1e-4)


@pytest.mark.parametrize("parts", [1, 2])
def test_frames_of_a_free_signal_are_windowed_and_transformed(parts):
    net, window, form = Net(17), np.hanning(400).astype("float32"), {"onesided": 2 - parts}
    model = net.model(net.STFT(net.input(2, "t", parts), 160, window, **form))
    built = tw.build(tw.from_onnx(model, dims={"t": (400, 4000)}), threads=2, math="strict")
    for length in 3333, 400:
        x = signal(2, length, parts)
        frames = np.stack([x[:, at : at + 400] for at in range(0, length - 399, 160)], 1)
        assert_transformed(*built(x), frames * window[:, None], axis=2, **form)

"""PyTorch's Fourier transforms and complex numbers, against eager mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft

import tilewright as tw
from tests.frontend.test_torch import Function
from tilewright.frontend.torch.node import array_of, as_real
from tilewright.ir import evaluate

# x is real and z and w are complex, all of [3, 6, 10]. s is real, of [2, 90].
TABLES = {
    "transforms": """
        fft.fft(x); fft.fft(z, 7, 1, "ortho"); fft.ifft(z, 13); fft.ifft(x, norm="forward")
        fft.rfft(x, dim=0); fft.rfft(x, 15, norm="forward"); fft.irfft(z); fft.irfft(z, 7, 1)
        fft.hfft(z); fft.ihfft(x); fft.fft2(x); fft.ifft2(z, norm="ortho"); fft.rfft2(x, (4, 11))
        fft.irfft2(z); fft.fftn(z); fft.ifftn(z, dim=(2, 0)); fft.rfftn(x); fft.irfftn(z, (3, 5, 9))
        fft.hfft2(z); fft.ihfftn(x); fft.fftshift(z); fft.ifftshift(x, 0); fft.fftfreq(7)
        fft.rfftfreq(8, 0.5); fft.fft((x * 9).long()); fft.fft(x.double())
    """,
    "frames": """
        torch.stft(s, 16, window=torch.hann_window(16), return_complex=True)
        torch.stft(s[0], 15, 4, 10, torch.hamming_window(10), False, return_complex=True)
        torch.stft(s, 8, 3, window=s[0, :8], normalized=True, onesided=False, return_complex=True)
        torch.stft(z[0], 4, 2, window=torch.blackman_window(4, False), pad_mode="constant")
        torch.istft(z, 10, 3, window=torch.hann_window(10))
        torch.istft(z[0], 10, 4, 8, torch.kaiser_window(8), normalized=True, length=20)
        torch.istft(z, 6, 2, window=torch.hamming_window(6), center=False, return_complex=True)
    """,
    "arithmetic": """
        z.abs(); (z * 1e30).abs() / 1e30; (z * 1e-30).abs() * 1e30; z.angle(); x.angle(); z.real
        z.imag; z.conj() * w; z.conj().imag; torch.conj_physical(z); torch.complex(x, x[0])
        torch.polar(x.abs(), x); z + w; z - x; 2 - z; z.add(w, alpha=3); z + 1j; x * 2j; z * x; -z
        z * (1 - 2j); z / w; x / w; z / 3; z / 2j; z**2; z**-1.5; z.sqrt(); z.exp(); z.log()
        z.reciprocal(); z.sum(1); z.mean(); z.cumsum(-1); z @ w.mT; z.to(torch.complex128)
        z.sgn(); x.to(torch.complex64); torch.einsum("bix,iox->box", z, w.transpose(0, 1))
    """,
    "movement": """
        z[1, ::2, -3:]; z.reshape(-1, 5); z.permute(2, 0, -2); z[None].squeeze(0); z.flip(-1)
        z[0].expand(2, -1, -1); torch.cat([z, x], -1); torch.stack([z, w], -1); z.chunk(2, -1)[1]
        z[:, torch.tensor([2, 0])]; torch.where(x > 0, z, 0); F.pad(z, (1, 2)); z.roll(1, 1)
        torch.view_as_real(z).flatten(2); torch.view_as_complex(x.reshape(3, 6, 5, 2)) * w[0, :, :5]
        torch.zeros_like(z).slice_scatter(w[:, :2], 1, 0, 2); torch.full((2,), 1j) * z[0, 0, 0]
    """,
}


def examples():
    torch.manual_seed(0)
    z, w = torch.randn(2, 3, 6, 10, dtype=torch.complex64)
    return torch.randn(3, 6, 10), z.clone(), w.clone(), torch.randn(2, 90)


def assert_close(found, eager, row=""):
    torch.testing.assert_close(
        torch.tensor(found), as_real(eager), rtol=1e-4, atol=2e-5, msg=lambda text: f"{row}: {text}"
    )


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_operators_agrees_with_eager(name):
    rows = [row.strip() for line in TABLES[name].strip().splitlines() for row in line.split(";")]

    def table(x, z, w, s):
        names = {"torch": torch, "fft": fft, "F": F, "x": x, "z": z, "w": w, "s": s}
        return [eval(row, names) for row in rows]

    inputs = examples()
    found = evaluate(tw.from_torch(Function(table), inputs), *map(array_of, inputs))
    for row, ours, eager in zip(rows, found, table(*inputs), strict=True):
        assert_close(ours, eager, row)


def test_a_signal_of_a_free_length_is_filtered_in_frames():
    def function(x):
        form = {"n_fft": 32, "hop_length": 8, "window": torch.hann_window(32)}
        spectra = torch.stft(x, **form, return_complex=True)
        return torch.istft(torch.polar(spectra.abs().sqrt(), spectra.angle()), **form)

    free = [{1: torch.export.Dim.DYNAMIC}]
    built = tw.build(tw.from_torch(Function(function), (torch.randn(2, 99),), dynamic_shapes=free))
    for x in torch.randn(2, 77), torch.randn(2, 200):
        assert_close(*built(x.numpy()), function(x))


def test_a_convolution_by_transforms_follows_a_free_length():
    def function(x):
        n = 2 * x.shape[1]
        return fft.irfft(fft.rfft(x, n) * fft.rfft(x.cos(), n), n, norm="ortho") / n

    free = [{1: torch.export.Dim.DYNAMIC}]
    module = tw.from_torch(Function(function), (torch.randn(2, 9),), dynamic_shapes=free)
    for x in torch.randn(2, 59), torch.randn(2, 64):
        assert_close(*evaluate(module, x.numpy()), function(x))


def test_windows_that_leave_gaps_fail_the_run():
    def function(z, window):
        return torch.istft(z, 10, 10, window=window)

    z = examples()[1]
    module = tw.from_torch(Function(function), (z, torch.ones(10)))
    with pytest.raises(tw.TilewrightError, match="do not cover"):
        evaluate(module, array_of(z), torch.hann_window(10).numpy())


@pytest.mark.parametrize("function", [lambda z: z.tanh(), lambda z: z.view(torch.float64)])
def test_other_uses_of_complex_numbers_are_refused(function):
    with pytest.raises(tw.TilewrightError, match="complex"):
        tw.from_torch(Function(function), (examples()[1],))

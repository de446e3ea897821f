"""Fourier transforms on a GPU."""

import tilewright as tw
from tests.frontend.test_fourier import assert_transformed, dft, signal


def test_passes_read_their_literal_matrices(gpu):
    x = signal(2, 400, 1)
    built = tw.build(tw.from_onnx(dft(x.shape, onesided=1)), target=gpu)
    assert_transformed(*built(x), x, onesided=1)


def test_each_run_factors_a_free_length(gpu):
    built = tw.build(tw.from_onnx(dft((1, "t", 2)), dims={"t": (1, 100)}), target=gpu)
    for x in signal(1, 67, 2), signal(1, 70, 2):
        assert_transformed(*built(x), x)

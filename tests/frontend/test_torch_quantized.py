"""The operators of PyTorch's quantisers, against eager mode."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines them

import tilewright as tw
from tilewright.runtime.model import manifest_of

Q = torch.ops.quantized_decomposed
SIGNED, UNSIGNED, NIBBLE = (-127, 127, torch.int8), (0, 255, torch.uint8), (-8, 7, torch.int8)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


def assert_like_eager(function, *shape, batches=(5, 3)):
    """One build for these batches gives eager mode's floats, and exactly its integers."""
    inputs = [torch.randn(batch, *shape) * (1 + 2 * n) for n, batch in enumerate(batches)]
    free = {"x": {0: torch.export.Dim("batch", max=8)}} if len(batches) > 1 else None
    built = tw.build(tw.from_torch(Calling(function), inputs[:1], dynamic_shapes=free))
    for given in inputs:
        for found, expected in zip(built(given.numpy()), function(given), strict=True):
            found = torch.from_numpy(found)
            # Eager mode gives some scales and zero points in other types than it declares.
            assert found.dtype == expected.dtype or found.itemsize == 8
            torch.testing.assert_close(found.double(), expected.double(), rtol=1e-5, atol=1e-5)
    return built


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_per_tensor():
    def function(x):
        made = []
        ends = torch.tensor(-100), torch.tensor(90), torch.int8
        forms = [
            (0.03, 3, *SIGNED),
            (0.3, -2, *NIBBLE),
            (1e-4, 0, -(2**31), 2**31 - 1, torch.int32),
        ]
        forms += [(*Q.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8), *UNSIGNED)]
        forms += [(*Q.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8), *SIGNED)]
        forms += [(*Q.choose_qparams.tensor(x.abs() + 1, -100, 90, 1e-7, torch.int8), *ends)]
        for form in forms:
            made += [
                codes := Q.quantize_per_tensor(x, *form),
                Q.dequantize_per_tensor(codes, *form),
            ]
        ties = torch.arange(-20, 20) * 0.015
        return *made, Q.quantize_per_tensor(ties, *forms[0]), Q.convert_element_type(x, torch.int8)

    assert_like_eager(function, 40)


def test_per_channel_and_per_token():
    scales, zeros = torch.rand(4).double() / 20, torch.tensor([0, 3, 200, 128])

    def function(x):
        made = [Q.quantize_per_channel(x, scales, zeros, 1, *UNSIGNED)]
        made += [Q.dequantize_per_channel(made[0], scales, z, 1, *UNSIGNED) for z in (zeros, None)]
        for choose in Q.choose_qparams_per_token, Q.choose_qparams_per_token_asymmetric:
            form = *choose(x, torch.int8), -128, 127, torch.int8
            codes = Q.quantize_per_token(x, *form)
            made += [*form[:2], codes, Q.dequantize_per_token(codes, *form, torch.float32)]
        return made

    assert_like_eager(function, 4, 9)


def test_a_linear_layer_keeps_its_weights_in_bytes():
    w, scales = torch.randint(-127, 128, (96, 128), dtype=torch.int8), torch.rand(96) / 999

    def function(x):
        form = 0.03, 120, *UNSIGNED
        x = Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *form), *form)
        weights = Q.dequantize_per_channel(w, scales, torch.zeros(96).long(), 0, *SIGNED)
        return [torch.nn.functional.linear(x, weights)]

    assert manifest_of(assert_like_eager(function, 128)).weight_bytes < 2.5 * w.numel()


def test_weights_in_groups_stay_packed():
    w, scales = torch.randn(96, 128), torch.rand(96, 4) / 9 + 0.01
    form = scales, torch.randint(-2, 3, (96, 4)), *NIBBLE, 32
    codes = Q.quantize_per_channel_group(w, *form)

    def function(x):
        own = x[:, :4].abs() + 0.1, x[:, 4:8], *NIBBLE, 32
        rows = Q.quantize_per_channel_group(x, *own)
        weights = Q.dequantize_per_channel_group(codes, *form, torch.float32)
        return rows, Q.dequantize_per_channel_group(rows, *own, torch.float32), x @ weights.T

    assert manifest_of(assert_like_eager(function, 128)).weight_bytes < w.numel()


def test_fake_quantisers():
    scales, zeros = torch.rand(4) / 20, torch.tensor([0, 3, 200, 128], dtype=torch.int32)

    def function(x):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[3:], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 255),
            Q.fake_quant_per_channel(x, scales, zeros, 1, 0, 255),
        )

    assert_like_eager(function, 4, 9, batches=[5])  # PyTorch exports these only for fixed sizes

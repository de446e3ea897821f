"""Each ATen operator against eager PyTorch. A table's rows are compiled together, as one model."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tilewright.frontend.torch.node import array_of

# x is [2, 4, 6, 5], m is [6, 5], u is m between 0 and 1, n and d are integers, and b is a mask.
TABLES = {
    "unary": """
        m.abs(); -m; m.ceil(); m.floor(); (m * 3).round(); (m * 3).trunc(); m.sign()
        m.round(decimals=1); u.acos(); u.asin(); u.atanh(); (u + 1).acosh(); m.asinh(); m.atan()
        m.cos(); m.cosh(); m.sin(); m.sinh(); m.tan(); m.tanh(); m.erf(); m.exp(); m.expm1()
        m.exp2(); u.log(); u.log2(); u.log10(); u.log1p(); u.sqrt(); u.rsqrt(); u.reciprocal()
        m.sigmoid(); m.relu(); n.sin(); n.abs(); n.sign(); F.gelu(m); F.gelu(m, approximate="tanh")
        F.silu(m); F.elu(m, 0.5); F.selu(m); F.celu(m, 2); F.hardtanh(m); F.relu6(m * 9)
        F.leaky_relu(m, 0.3); F.hardswish(m); F.hardsigmoid(m); F.mish(m); F.softplus(m)
        F.logsigmoid(m); m.log().isnan(); (1 / n).isinf(); F.dropout(m, training=False)
    """,
    "binary": """
        m + u; m.add(n, alpha=2); 1 - m; m.sub(u, alpha=3); m * 2; n * 1.5; n / d; m / u; b + b
        b * b; n // d; m // u; n.div(d, rounding_mode="trunc"); m.div(u, rounding_mode="trunc")
        n % d; m % -0.3; n.fmod(d); m.fmod(u); u**m; m**2; 2**m; n**3; m.atan2(u); m.maximum(u)
        n.minimum(d); ~n; ~b; n & d; n | 5; n ^ d; n << 2; n >> 1; m.logical_and(n); b.logical_or(n)
        b.logical_xor(n); n.logical_not(); n == d; n != 1; m < u; n <= 0.5; m > 0; n >= d
        m.clamp(-0.5, 0.5); m.clamp(min=u); n.clamp(max=1.5); torch.where(b, m, n)
        m.masked_fill(b, -math.inf); m.to(torch.int32); n.double(); m.bool(); m.lerp(u, 0.3)
        (d * 37).bfloat16().div(d.bfloat16() / 7, rounding_mode="trunc")
    """,
    "views": """
        x.view(8, -1); x.permute(3, 0, -2, 1); x.transpose(1, 2).reshape(6, -1); x[1]; x[..., -2]
        x[:, 1:-1:2]; x[None, :1].squeeze(); x[:1].squeeze((0, 1)); m.expand(3, -1, -1)
        m.repeat(2, 1, 3); m.flip(0, 1); torch.cat([m, n, m[:0]]); torch.stack([m, u], -1)
        m.split([2, 4])[1]; m.chunk(2, 1)[1]; m.clone(); x.diagonal(1, 2, 1); m.diagonal(-2)
        m.as_strided((2, 3), (1, 4), 2); m.unfold(0, 3, 2); m.roll(2, 1)
        F.pad(x, (1, -2, 0, 1), value=3); m.view(torch.int32); m.tril(1); F.pixel_shuffle(x, 2)
        m.t().contiguous(); F.pad(x, (1, 2, 2, 0), "reflect"); F.pad(x, (1, 2, 2, 0), "replicate")
        F.pad(x, (1, 2, 2, 0), "circular"); F.pad(x[0], (1, 2), "reflect")
        F.pad(x, (1,) * 6, "reflect"); F.pad(x, (1,) * 6, "replicate"); torch.full((2, 3), 7)
        torch.ones_like(n); torch.arange(1, 9, 3); torch.arange(0, 1, 0.3); torch.eye(3)
        torch.tensor([1.0, 2]) * m[0, 0]; m.new_empty(2, 3).fill_(2); m.clone().copy_(n[0])
        torch.linspace(0, 1, 5)
    """,
    "indexing": """
        F.embedding(d, m); m.index_select(1, d[0]); m.gather(0, d); m[n]; x[:, d % 4, n]
        x[n % 2, :, n]; m[b]; x[:, :, b]; n.nonzero()
        m.index_put((n[0], d[0]), m[0], accumulate=True); m.index_put((b,), m[0, 0])
        m.scatter(0, d[:1], u); m.scatter(1, d[:, :1], 2.0); m.scatter_add(0, d, u)
        m.index_add(0, d[:, 0], u); m.scatter_reduce(0, d, u, "amax", include_self=False)
        m.scatter_reduce(0, d, u, "mean"); m.slice_scatter(u[:2], 0, 1, 3)
        m.slice_scatter(u[:, :3], 1, 0, None, 2); m.select_scatter(u[0], 0, -2)
        m.masked_scatter(b, u); m.topk(2)[1]; m.topk(3, 0, largest=False)[0]
        n.sort(stable=True, dim=0)[1]; m.argsort(descending=True); F.one_hot(d, 6)
        m[d[0, 0].item()]; m.repeat_interleave(2, 0)
        F.embedding_bag(d[:, 0], m, torch.tensor([0, 2, 2]))
        F.embedding_bag(d, m, mode="max", padding_idx=2)
    """,
    "reducing": """
        x.sum(); x.sum((1, -1), keepdim=True); b.sum(0); u.prod(1); u.prod(); x.mean(); x.mean(2)
        x.amax((0, 2)); n.amin(1); m.max(); m.max(0)[0]; m.min(1, keepdim=True)[1]; x.argmax()
        x.argmin(2); b.any(); n.any(1); b.all(0); m.var(); x.var((1, 2), correction=0); m.std(1)
        m.cumsum(0); b.cumsum(1); u.cumprod(1); x.softmax(1); m.log_softmax(-1); m.logsumexp(0)
        m.norm(dim=1); F.normalize(m); m[0, 0].sum(0); torch.cdist(m, u, p=1)
        torch.cdist(m, u, p=math.inf); F.pdist(m); m.half().softmax(0); m.bfloat16().sum(1)
        sum(torch.std_mean(x, 1, keepdim=True)); n.mean(dtype=torch.float32)
        u.half().repeat(200, 1).mean(0); F.layer_norm(m.half() * 999, (5,))
    """,
    "layers": """
        m.mm(u.t()); x[0].bmm(x[1].mT); x @ m[0]; m[:5].addmm(m.t(), u, beta=2, alpha=3)
        F.linear(x, m, u[:, 0]); torch.einsum("abij,kj->bka", x, m)
        F.conv1d(x[0], x[1, :, :, :2], stride=2, padding=1)
        F.conv2d(x, x.view(4, 2, 6, 5)[..., :2, :3], m[0, :4], dilation=2, groups=2)
        F.conv3d(x, x[None, ..., :3])
        F.conv_transpose2d(x, x.view(4, 2, 6, 5)[..., :3, :3], None, 2, 1, 1, dilation=2)
        F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)
        F.scaled_dot_product_attention(x, *x[..., :5, :].chunk(2, 1), b & b[:, :1], enable_gqa=True)
        F.layer_norm(x, (6, 5), m, u); torch.native_layer_norm(m, (5,), None, None, 0.1)[2]
        F.rms_norm(x, (5,), m[0]); F.group_norm(x, 2, m[0, :4], u[0, :4])
        F.batch_norm(x, m[0, :4], u[0, :4], m[1, :4]); F.instance_norm(x)
    """,
    "images": """
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        F.max_pool2d(x[0], 2, 1, dilation=2, return_indices=True)[1]; F.max_pool1d(x[0], 2)
        F.max_pool3d(x, 2); F.avg_pool1d(x[0], 2); F.avg_pool3d(x, 2, divisor_override=3)
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True); F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        F.avg_pool2d(n[None], 2, divisor_override=3); F.avg_pool2d(n[None], 2)
        F.adaptive_avg_pool1d(x[0], 3); F.adaptive_avg_pool2d(x, (4, 7))
        F.adaptive_avg_pool3d(x, (3, 2, 2)); F.interpolate(x, scale_factor=1.7)
        F.interpolate(x[0], 8); F.interpolate(x[None], (5, 7, 3))
        F.interpolate(x, (4, 9), mode="bilinear")
        F.interpolate(x, scale_factor=2, mode="bicubic", align_corners=True)
        F.interpolate(x[0], 7, mode="linear"); F.interpolate(x[None], 7, mode="trilinear")
        F.unfold(x, 2); F.grid_sample(x, x[..., :2], align_corners=False)
        F.grid_sample(x, x[..., :2], "bicubic", "reflection", True)
        F.grid_sample(x[None], x[None, ..., :3], "nearest", "border", False)
        F.fold(x[0].mT[:, :4], (3, 4), 2)
    """,
}


class Table(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.rows = [
            row.strip() for line in TABLES[name].strip().splitlines() for row in line.split(";")
        ]

    def forward(self, x, m, u, n, d, b):
        names = {"torch": torch, "F": F, "math": math, **locals()}
        return [eval(row, names) for row in self.rows]


def examples():
    torch.manual_seed(0)
    floats = torch.randn(2, 4, 6, 5), torch.randn(6, 5), torch.rand(6, 5) * 0.9 + 0.05
    return (
        *floats,
        torch.randint(-5, 5, (6, 5)),
        torch.randint(1, 5, (6, 5)),
        torch.rand(6, 5) < 0.6,
    )


def tensor_of(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_operators_agrees_with_eager(name):
    table, inputs = Table(name).eval(), examples()
    found = tw.build(tw.from_torch(table, inputs), threads=2)(*map(array_of, inputs))
    for row, ours, eager in zip(table.rows, found, table(*inputs), strict=True):
        torch.testing.assert_close(
            tensor_of(ours), eager, msg=lambda text, row=row: f"{row}: {text}"
        )

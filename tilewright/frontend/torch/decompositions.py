"""Defines the decompositions that PyTorch lacks, or that it has but that differ from eager mode.

PyTorch has none for the fused operators that its transformer layers call in eval mode.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table

_aten = torch.ops.aten
_KEY_PADDING = 1  # the kind of mask that is [batch, keys]; the others broadcast as they are


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    each = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*args).unflatten(-1, (heads, -1)).transpose(1, 2) for args in each)
    scores = (q * (width // heads) ** -0.5) @ k.mT
    if mask is not None:  # any number but 0 masks a key, even in a mask of floats
        mask = mask[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask
        scores = scores + torch.where(mask.bool(), -torch.inf, 0).to(scores.dtype)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, weights.mean(1) if average_weights else weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    scale1: Tensor,
    shift1: Tensor,
    scale2: Tensor,
    shift2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = (F.gelu if use_gelu else F.relu)(F.linear(x, up_weight, up_bias))
        return F.linear(hidden, down_weight, down_bias)

    for block, scale, shift in (attend, scale1, shift1), (feed_forward, scale2, shift2):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, eps)
    return x


def _linspace(*args: Any, **kwargs: Any) -> Any:
    """Keep a `linspace` with fixed ends whole.

    PyTorch's decomposition may be one rounding off, which a cast to integers would make an error.
    """
    if all(isinstance(arg, int | float) for arg in args):
        return NotImplemented
    return decomposition_table[_aten.linspace.default](*args, **kwargs)


DECOMPOSITIONS: dict[torch._ops.OpOverload, Any] = {
    _aten._native_multi_head_attention.default: _attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    _aten.linspace.default: _linspace,
}

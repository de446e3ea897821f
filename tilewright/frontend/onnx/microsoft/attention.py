"""Translates ONNX Runtime's attention operators, with their masks and key-value caches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.frontend import layers, selecting
from tilewright.frontend.emitter import like, rank_of, shape_of
from tilewright.frontend.onnx.microsoft.fused import plus
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import require

# Added to the score of a future key. It leaves room to add a mask without overflow.
_FUTURE_BIAS = -3e38
# The score of a future key in the output `qk`.
_LOWEST = float(np.finfo(np.float32).min)


def refuse(**features: Value | int | None) -> None:
    """Raise an error that names the first of these unsupported inputs or attributes that is set."""
    for name, given in features.items():
        require(not given, f"Its {name} is not supported. Export the model without that.")


def _unmasked(emit: Node, mask: Value, batch: Dim, keys: Value) -> Value:
    """Return which keys each query may see, in a shape that broadcasts to the scores'."""
    require(rank_of(mask) < 4, "A mask of rank 4 is not supported. Export it with rank 2 or 3.")
    if rank_of(mask) == 1:
        (count,), bounds = shape_of(mask), emit.unsqueeze(emit.number(mask), 1)
        require(
            count != 3 * batch + 2,
            "A mask of 3 × batch + 2 lengths and offsets is not supported. Export the lengths.",
        )
        if count == 2 * batch:
            ends, starts = emit.chunks(bounds, 0, 2)
            mask = emit(ew.bit_and(emit(ew.less_equal(starts, keys)), emit(ew.less(keys, ends))))
        else:
            emit.check(count - batch, f"A mask of {count} lengths does not fit a batch of {batch}")
            mask = emit(ew.less(keys, emit.relabelled(bounds, [batch, 1])))
    return emit.unsqueeze(emit.cast(mask, "bool"), *range(1, 5 - rank_of(mask)))


def _ahead(emit: Node, queries: Dim, new_keys: Dim, keys: Value) -> Value:
    """Return which keys are in each query's future. Query i is aligned with new key i.

    A single query is a decoder's next token, and sees every key.
    """
    (seen,) = shape_of(keys)
    first = seen - new_keys + (new_keys - queries) * ix.maximum(2 - queries, 0)
    return emit(ew.less(emit(ew.add(emit.arange(queries, 0, 2), emit.number(first))), keys))


def _attend(
    emit: Node,
    qkv: Sequence[Value],
    past: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> list[Value]:
    """Return the result, the keys and values with their past, and the scores if they are wanted."""

    def by_head(x: Value) -> Value:
        if rank_of(x) == 4:
            return x
        batch, tokens, width = shape_of(x)
        return emit.move_axis(emit.reshape(x, [batch, tokens, num_heads, width // num_heads]), 2, 1)

    q, k, v = map(by_head, qkv)
    (batch, _, tokens, _), new_keys = shape_of(q), shape_of(k)[2]
    if past:
        k, v = (emit.concat(pair, 2) for pair in zip(past, (k, v), strict=True))
    keys, (q, scale) = emit.arange(shape_of(k)[2]), layers.with_scale(emit, q, scale or None)
    biases = [bias] if bias else []
    if mask:
        keep = _unmasked(emit, mask, batch, keys)
        biases.append(emit(ew.where(keep, like(0, q), like(mask_filter_value, q))))
    ahead = _ahead(emit, tokens, new_keys, keys) if unidirectional == 1 else None
    causal = [emit(ew.where(ahead, like(_FUTURE_BIAS, q), like(0, q)))] if ahead else []
    mixed = layers.attention(emit, q, k, v, scale, *biases, *causal)
    result = emit.reshape(emit.move_axis(mixed, 1, 2), [batch, tokens, num_heads * shape_of(v)[3]])
    if emit.outputs < 4:
        return [result, k, v]
    products = emit.matmul(q, emit.move_axis(k, -1, -2))
    scores = plus(emit, layers.scaled(emit, products, scale), *biases)
    return [result, k, v, emit(ew.where(ahead, like(_LOWEST, q), scores)) if ahead else scores]


def self_attention(
    emit: Node,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,  # means nothing without do_rotary
    past_present_share_buffer: int = 0,
    **attrs: Any,
) -> list[Value]:
    """Attend with the queries, keys and values that lie side by side in `projected`."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths: Sequence[Dim] = qkv_hidden_sizes or [shape_of(projected)[2] // 3] * 3
    qkv = selecting.parts(emit, projected, 2, widths)
    earlier = [emit.pick(past, 0, n) for n in (0, 1)] if past else []
    result, k, v, *_ = _attend(emit, qkv, earlier, mask, bias, **attrs)
    if emit.outputs == 1 or shape_of(k) != shape_of(v):  # unequal keys and values cannot be stacked
        return [result]
    return [result, selecting.stacked(emit, [k, v], 0)]


def Attention(
    emit: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    projected = plus(emit, emit.matmul(x, weights), bias)
    results = self_attention(emit, projected, mask_index, past, attention_bias, **attrs)
    refuse(past_sequence_length=past_sequence_length)
    return results


def _unpacked(emit: Node, x: Value) -> list[Value]:
    """Split [batch, tokens, heads, parts, depth] into parts of [batch, tokens, heads × depth]."""
    batch, tokens, heads, parts, depth = shape_of(x)
    each = (emit.pick(x, 3, n) for n in range(ix.upper(parts)))
    return [emit.reshape(part, [batch, tokens, heads * depth]) for part in each]


def MultiHeadAttention(
    emit: Node,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    given = filter(None, (query, key, value))
    qkv = [part for x in given for part in (_unpacked(emit, x) if rank_of(x) == 5 else [x])]
    require(len(qkv) == 3, "It needs a query, a key and a value, apart or packed. Export it again.")
    past = list(filter(None, (past_key, past_value)))
    require(len(past) != 1, "It has only one of past_key and past_value. Give it both, or neither.")
    if bias:
        # Keys and values that are already split into heads come from a cache, and include the bias.
        widths = [
            ix.product(shape_of(x)[1::2] if rank_of(x) == 4 else shape_of(x)[2:]) for x in qkv
        ]
        pairs = zip(qkv, selecting.parts(emit, bias, 0, widths), strict=True)
        qkv = [x if rank_of(x) == 4 else emit(ew.add(x, own)) for x, own in pairs]
    return _attend(emit, qkv, past, key_padding_mask, attention_bias, **attrs)

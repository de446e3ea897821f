"""Translates ONNX Runtime's attention with shared heads, and its rotary embedding."""

import math

from tilewright.frontend import layers, selecting
from tilewright.frontend.emitter import dtype_of, like, rank_of, shape_of
from tilewright.frontend.onnx.layers import RMSNormalization
from tilewright.frontend.onnx.microsoft.attention import refuse
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.shapes import replaced, require


def _rotated(
    emit: Node, x: Value, positions: Value, cos: Value, sin: Value, is_interleaved: int
) -> Value:
    """Turn pairs of the elements of [batch, tokens, heads, depth] by each position's angles."""
    *outer, depth = shape_of(x)
    half = shape_of(cos)[1]
    c, s = (
        emit.widened(emit.unsqueeze(emit(movement.gather(table, positions, axis=0)), 2))
        for table in (cos, sin)
    )
    second, step = (1, 2) if is_interleaved else (half, 1)
    a, b = (emit.slice(x, 3, start, half, step) for start in (0, second))
    turned = [
        emit.map(lambda a, b, c, s: a * c - b * s, a, b, c, s),
        emit.map(lambda a, b, c, s: b * c + a * s, a, b, c, s),
    ]
    if is_interleaved:
        turned = [emit.reshape(selecting.stacked(emit, turned, 4), [*outer, 2 * half])]
    return emit.concat([*turned, emit.slice(x, 3, 2 * half, depth - 2 * half)], 3)


def _from(emit: Node, starts: Value, x: Value) -> Value:
    """Return the position of each token of `x`, given that of each batch's first."""
    return emit(ew.add(emit.reshape(starts, [-1, 1]), emit.arange(shape_of(x)[1], 1, 2)))


def RotaryEmbedding(
    emit: Node,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,  # ONNX Runtime's kernel does not use it
    is_packed_batching: int = 0,
) -> Value:
    refuse(is_packed_batching=is_packed_batching)
    if rotary_embedding_dim:
        cos, sin = (emit.slice(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    batch, tokens, width, *_ = shape_of(x)
    if rank_of(x) == 4:
        heads = emit.move_axis(x, 1, 2)
    else:
        depth = width // num_heads if rotary_embedding_dim else 2 * shape_of(cos)[1]
        heads = emit.reshape(x, [batch, tokens, width // depth, depth])
    positions = position_ids if rank_of(position_ids) == 2 else _from(emit, position_ids, heads)
    turned = _rotated(emit, emit.widened(heads), positions, cos, sin, interleaved)
    result = emit.move_axis(turned, 2, 1) if rank_of(x) == 4 else emit.reshape(turned, shape_of(x))
    return emit.cast(result, dtype_of(x))


def _starts(emit: Node, lasts: Value, batch: ix.Dim, tokens: ix.Dim) -> Value:
    """Return the position of each batch's first new token. All layers share the result."""
    if (key := ("starts", lasts, tokens)) not in emit.found:
        # A first prompt may be padded on the right, and then it has more tokens than its length.
        wide = emit.cast(emit.reshape(lasts, [batch]), "int64")
        firsts = emit(ew.subtract(wide, emit.number(tokens - 1)))
        emit.found[key] = emit(ew.maximum(firsts, emit.number(0)))
    starts: Value = emit.found[key]
    return starts


def _mask(emit: Node, positions: Value, keys: ix.Dim, window: int) -> Value:
    """Return what hides from each query the keys ahead of it, and those before its window."""
    behind = emit(ew.subtract(emit.unsqueeze(positions, 1, 2, 4), emit.arange(keys)))
    is_seen = emit(ew.less_equal(emit.number(0), behind))
    if window >= 0:
        is_seen = emit(ew.bit_and(is_seen, emit(ew.less(behind, emit.number(window)))))
    zero = emit.number(0, "float32")
    return emit(ew.where(is_seen, zero, like(-math.inf, zero)))


def _weights(emit: Node, scores: Value, sink: Value | None) -> Value:
    """Return the softmax of the scores. A sink takes a share as one more key would."""
    if sink is None:
        return emit(reductions.softmax(scores, axes=(-1,)))
    *outer, keys = shape_of(scores)
    joined = emit.concat([scores, emit.expand(sink, [*outer, 1])], -1)
    return emit.slice(emit(reductions.softmax(joined, axes=(-1,))), -1, 0, keys)


def GroupQueryAttention(
    emit: Node,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
) -> list[Value]:
    refuse(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens, qk_output=qk_output)
    refuse(sliding_window_cache=sliding_window_cache)
    require(causal, "It is not causal, which is not supported. Export it as MultiHeadAttention.")
    require(num_heads % kv_num_heads == 0, "Its heads do not share the key heads evenly.")
    (batch, tokens, width), counts = shape_of(query), (num_heads, kv_num_heads, kv_num_heads)
    depth, dtype = width // (num_heads if key else sum(counts)), dtype_of(query)
    given = [query, key, value] if key and value else None
    parts = given or selecting.parts(emit, query, 2, [count * depth for count in counts])
    q, k, v = (emit.reshape(emit.widened(x), [batch, tokens, -1, depth]) for x in parts)
    if q_norm_weight and k_norm_weight:
        q, k = (
            RMSNormalization(emit, x, emit.widened(weight), epsilon=qk_norm_epsilon)
            for x, weight in ((q, q_norm_weight), (k, k_norm_weight))
        )
    starts = _starts(emit, seqlens_k, batch, tokens)
    positions = _from(emit, starts, q)
    if do_rotary:
        require(cos and sin, "It has do_rotary, but no cos_cache and sin_cache. Export it again.")
        assert cos and sin
        at = position_ids or positions
        q, k = (_rotated(emit, x, at, cos, sin, rotary_interleaved) for x in (q, k))

    present = [emit.cast(emit.move_axis(x, 2, 1), dtype) for x in (k, v)]
    for n, past in enumerate(filter(None, (past_key, past_value))):
        past = emit.conformed(past, replaced(shape_of(present[n]), 2, shape_of(past)[2]))
        present[n] = emit(movement.written_at(past, present[n], starts, axis=2))
    k, v = (emit.unsqueeze(emit.widened(x), 2) for x in present)
    length, grouped = shape_of(k)[3], [kv_num_heads, num_heads // kv_num_heads]
    q = layers.scaled(emit, emit.move_axis(q, 2, 1), scale or ix.upper(depth) ** -0.5)
    scores = emit.matmul(emit.reshape(q, [batch, *grouped, tokens, depth]), emit.move_axis(k, 4, 3))
    if softcap:
        capped = emit(ew.tanh(layers.scaled(emit, scores, 1 / softcap)))
        scores = layers.scaled(emit, capped, softcap)
    if attention_bias:
        own, heads, *rest = shape_of(attention_bias)
        bias = emit.reshape(attention_bias, [own, *([1, 1] if heads == 1 else grouped), *rest])
        scores = emit(ew.add(scores, emit.widened(bias)))
    scores = emit(ew.add(scores, _mask(emit, positions, length, local_window_size)))
    sink = head_sink and emit.reshape(emit.widened(head_sink), [*grouped, 1, 1])
    weights = _weights(emit, scores, sink or (like(0, scores) if smooth_softmax == 1 else None))
    mixed = emit.move_axis(emit.matmul(weights, v), 3, 1)
    return [emit.cast(emit.reshape(mixed, [batch, tokens, num_heads * depth]), dtype), *present]

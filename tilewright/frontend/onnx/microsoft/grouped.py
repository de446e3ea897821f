"""Translates ONNX Runtime's grouped-query attention and its rotary embedding."""

import math
from collections.abc import Sequence

from tilewright.frontend import layers, selecting
from tilewright.frontend.emitter import dtype_of, like, rank_of, shape_of
from tilewright.frontend.onnx.layers import RMSNormalization
from tilewright.frontend.onnx.microsoft import lengths
from tilewright.frontend.onnx.microsoft.attention import refuse
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir.graph import Value, tensor_type
from tilewright.ir.types import TensorType
from tilewright.ops import caches, movement, reductions
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import replaced, require


def _rotated(
    emit: Node, x: Value, positions: Value, cos: Value, sin: Value, is_interleaved: int
) -> Value:
    """Apply a rotary embedding to [batch, tokens, heads, depth], at the given positions."""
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
    require(
        rank_of(x) in (3, 4) and rank_of(cos) == rank_of(sin) == 2,
        "Its input must have 3 or 4 dimensions, and its caches 2. Export it again.",
    )
    if rotary_embedding_dim:
        require(num_heads or rank_of(x) == 4, "It needs num_heads with rotary_embedding_dim.")
        cos, sin = (emit.slice(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    batch, tokens, width, *_ = shape_of(x)
    if rank_of(x) == 4:
        heads = emit.move_axis(x, 1, 2)
    else:
        depth = width // num_heads if rotary_embedding_dim else 2 * shape_of(cos)[1]
        heads = emit.reshape(x, [batch, tokens, width // depth, depth])
    positions = position_ids
    if rank_of(position_ids) != 2:
        positions = lengths.counted_from(emit, position_ids, shape_of(heads)[1])
    turned = _rotated(emit, emit.widened(heads), positions, cos, sin, interleaved)
    result = emit.move_axis(turned, 2, 1) if rank_of(x) == 4 else emit.reshape(turned, shape_of(x))
    return emit.cast(result, dtype_of(x))


def _new_keys(emit: Node, query: Value, key: Value | None, value: Value | None) -> ix.Dim:
    """Return how many keys are new: one for each query, or none in a layer that shares a cache."""
    require(bool(key) == bool(value), "It has only one of key and value. Give it both, or neither.")
    require(
        all(rank_of(x) == 3 for x in (query, key, value) if x),
        "Its query, key and value must be [batch, tokens, width]. Export it again.",
    )
    tokens, new = shape_of(query)[1], shape_of(key or query)[1]
    problem = "GroupQueryAttention needs a new key for each query, or none"
    if ix.lower(new) > 0:
        emit.check(new - tokens, problem, new, tokens)
        return tokens
    emit.check(new * (new - tokens), problem, new, tokens)
    return new


def _by_head(
    emit: Node, given: Sequence[Value], new: ix.Dim, heads: int, kv_heads: int
) -> list[Value]:
    """Split queries, keys and values, separate or packed, into [batch, tokens, heads, depth]."""
    require(
        min(heads, kv_heads) > 0 and heads % kv_heads == 0,
        f"Its {heads} heads do not share {kv_heads} key heads evenly. Export it again.",
    )
    (batch, tokens, width), counts = shape_of(given[0]), (heads, kv_heads, kv_heads)
    depth = width // (sum(counts) if len(given) == 1 else heads)
    if len(given) == 1:
        given = selecting.parts(emit, given[0], 2, [count * depth for count in counts])
    each = zip(given, (tokens, new, new), counts, strict=True)
    return [emit.reshape(emit.widened(x), [batch, rows, count, depth]) for x, rows, count in each]


def _bias(emit: Node, bias: Value, reach: Value, scores: Value) -> Value:
    """Return `attention_bias`, cut to the keys in use and reshaped to broadcast to the scores."""
    require(rank_of(bias) == 4, "Its attention_bias must have 4 dimensions. Export it again.")
    (own, heads, tokens, width), (_, *grouped, _, keys) = shape_of(bias), shape_of(scores)
    bias = emit.reshape(bias, [own, *([1, 1] if heads == 1 else grouped), tokens, width])
    if width not in (1, keys):
        lengths.check_within(emit, reach, width, "attention_bias")
        bias = emit(caches.with_capacity(bias, axis=4, size=keys))
    return emit.widened(bias)


def _mask(emit: Node, positions: Value, keys: ix.Dim, window: int) -> Value:
    """Return an additive mask that hides each query's future keys, and those before its window."""
    behind = emit(ew.subtract(emit.unsqueeze(positions, 1, 2, 4), emit.arange(keys)))
    is_seen = emit(ew.less_equal(emit.number(0), behind))
    if window >= 0:
        is_seen = emit(ew.bit_and(is_seen, emit(ew.less(behind, emit.number(window)))))
    zero = emit.number(0, "float32")
    return emit(ew.where(is_seen, zero, like(-math.inf, zero)))


def _softmax_with_sink(emit: Node, scores: Value, sink: Value | None) -> Value:
    """Return the softmax of the scores. A sink joins it as an extra key, and is then dropped."""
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
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
) -> list[Value]:
    refuse(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens, qk_output=qk_output)
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    refuse(sliding_window_cache=sliding_window_cache, kv_cache_bit_width=kv_cache_bit_width)
    require(
        local_window_size < 0 or (causal and local_window_size),
        "A local_window_size must be positive, and needs causal=1. Use -1 for no window.",
    )
    pasts = list(filter(None, (past_key, past_value)))
    require(
        [rank_of(past) for past in pasts] in ([], [4, 4]),
        "Its past_key and past_value must both have 4 dimensions, or both be left out.",
    )
    # Fusion stops at a check, so the lengths are checked before the heads are split.
    new, (batch, tokens, _) = _new_keys(emit, query, key, value), shape_of(query)
    lasts, total = lengths.lasts(emit, seqlens_k, batch), lengths.total(emit, total_sequence_length)
    old = shape_of(pasts[0])[2] if pasts else 0
    capacity = lengths.capacity(emit, total, old, new) if pasts else new
    reach = lengths.reach(emit, lasts, tokens, bool(causal))
    lengths.check_within(emit, reach, capacity, "cache")

    given = list(filter(None, (query, key, value)))
    q, k, v = _by_head(emit, given, new, num_heads, kv_num_heads)
    depth, dtype = shape_of(q)[3], dtype_of(query)
    require(
        bool(q_norm_weight) == bool(k_norm_weight),
        "It has only one of q_norm_weight and k_norm_weight. Give it both, or neither.",
    )
    if q_norm_weight and k_norm_weight:
        norms = (q, q_norm_weight, q_norm_epsilon), (k, k_norm_weight, k_norm_epsilon)
        q, k = (
            RMSNormalization(emit, x, emit.widened(weight), epsilon=own or qk_norm_epsilon)
            for x, weight, own in norms
        )
    if do_rotary:
        require(cos and sin, "It has do_rotary, but no cos_cache and sin_cache. Export it again.")
        assert cos and sin
        if position_ids:
            at = lengths.given_positions(emit, position_ids, total, batch, tokens)
        else:
            at = lengths.positions(emit, lasts, tokens)
        q, k = (
            _rotated(emit, x, emit.relabelled(at, shape_of(x)[:2]), cos, sin, rotary_interleaved)
            for x in (q, k)
        )

    present = [emit.cast(emit.move_axis(x, 2, 1), dtype) for x in (k, v)]
    for n, past in enumerate(pasts):
        shape = replaced(shape_of(present[n]), 2, old)
        past = emit.conformed(past, shape)
        needed = TensorType(shape, dtype)
        problem = f"Its past is {past.type}, and its keys need {needed}. Export it again."
        require(tensor_type(past) == needed, problem)
        present[n] = emit(caches.written_at(past, present[n], lasts, axis=2))
    k, v = (emit.unsqueeze(emit.widened(x), 2) for x in present)
    if capacity != old + new:
        present = [emit(caches.with_capacity(x, axis=2, size=capacity)) for x in present]
    grouped = [kv_num_heads, num_heads // kv_num_heads]
    q = layers.scaled(emit, *layers.with_scale(emit, emit.move_axis(q, 2, 1), scale or None))
    scores = emit.matmul(emit.reshape(q, [batch, *grouped, tokens, depth]), emit.move_axis(k, 4, 3))
    if softcap > 0:
        capped = emit(ew.tanh(layers.scaled(emit, scores, 1 / softcap)))
        scores = layers.scaled(emit, capped, softcap)
    if attention_bias:
        scores = emit(ew.add(scores, _bias(emit, attention_bias, reach, scores)))
    scores = emit(ew.add(scores, _mask(emit, reach, old + new, local_window_size)))
    sink = head_sink and emit.reshape(emit.widened(head_sink), [*grouped, 1, 1])
    sink = sink or (like(0, scores) if smooth_softmax == 1 else None)
    mixed = emit.move_axis(emit.matmul(_softmax_with_sink(emit, scores, sink), v), 3, 1)
    return [emit.cast(emit.reshape(mixed, [batch, tokens, num_heads * depth]), dtype), *present]

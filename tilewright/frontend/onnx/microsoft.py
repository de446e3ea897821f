"""The fused operators, of the domain com.microsoft, that ONNX Runtime's optimiser saves."""

from collections.abc import Sequence
from typing import Any

from tilewright.frontend import layers, selecting
from tilewright.frontend.emitter import like, rank_of, shape_of
from tilewright.frontend.onnx import arithmetic, quantized, reducing
from tilewright.frontend.onnx import layers as standard
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement
from tilewright.ops.shapes import require

QuantizeLinear, DequantizeLinear = quantized.QuantizeLinear, quantized.DequantizeLinear


def _plus(emit: Node, x: Value, *terms: Value | None) -> Value:
    return arithmetic.Sum(emit, x, *filter(None, terms))


def Gelu(emit: Node, x: Value, bias: Value | None = None) -> Value:
    return emit(ew.gelu(_plus(emit, x, bias), tanh=False))


BiasGelu = Gelu


def FastGelu(emit: Node, x: Value, bias: Value | None = None) -> Value:
    return emit(ew.gelu(_plus(emit, x, bias), tanh=True))


def QuickGelu(emit: Node, x: Value, *, alpha: float = 1.702) -> Value:
    return emit(ew.multiply(x, emit(ew.sigmoid(layers.scaled(emit, x, alpha)))))


def _activated(emit: Node, x: Value, name: str, parameters: Sequence[float]) -> Value:
    keys = ("min", "max") if name == "Clip" else ("alpha", "beta")
    known = "Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid", "Clip", "Elu", "Softplus"
    require(name in ("", *known), f"The activation {name!r} is not supported.")
    return (
        getattr(arithmetic, name)(emit, x, **dict(zip(keys, parameters, strict=False)))
        if name
        else x
    )


def FusedConv(
    emit: Node,
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    total = _plus(emit, standard.Conv(emit, x, w, b, **attrs), z)
    return _activated(emit, total, activation, activation_params)


def FusedGemm(emit: Node, *args: Value, activation: str = "", **attrs: Any) -> Value:
    keys = [key for key in ("activation_alpha", "activation_beta") if key in attrs]
    parameters = [attrs.pop(key) for key in keys]
    return _activated(emit, standard.Gemm(emit, *args, **attrs), activation, parameters)


def FusedMatMul(
    emit: Node, a: Value, b: Value, *, transBatchA: int = 0, transBatchB: int = 0, **attrs: Any
) -> Value:
    a, b = (
        emit.move_axis(x, 0, -2) if flip else x for x, flip in ((a, transBatchA), (b, transBatchB))
    )
    return standard.Gemm(emit, a, b, **attrs)


def _with_sum(emit: Node, normal: Value, total: Value) -> list[Value]:
    """The outputs between the two are for training, and ONNX Runtime does not compute them."""
    return [normal, *[emit.expand(like(0, total), [0])] * 2, total]


def SkipLayerNormalization(
    emit: Node,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _plus(emit, x, bias, skip)
    return _with_sum(
        emit, standard.LayerNormalization(emit, total, gamma, beta, epsilon=epsilon)[0], total
    )


def SkipSimplifiedLayerNormalization(
    emit: Node,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _plus(emit, x, bias, skip)
    return _with_sum(emit, standard.RMSNormalization(emit, total, gamma, epsilon=epsilon), total)


def EmbedLayerNormalization(
    emit: Node,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    batch, tokens = shape_of(ids)
    lookups = (
        (words, ids),
        (positions, position_ids or emit.arange(tokens)),
        (segments, segment_ids),
    )
    total = _plus(
        emit, *(emit(movement.gather(table, at, axis=0)) for table, at in lookups if table and at)
    )
    lengths = (
        reducing.ReduceSum(emit, mask, [1], keepdims=0)
        if mask
        else emit.expand(like(0, ids), [batch])
    )
    return [
        standard.LayerNormalization(emit, total, gamma, beta, epsilon=epsilon)[0],
        lengths,
        total,
    ]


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
    """The result, and all the keys and values."""

    def by_head(x: Value) -> Value:
        if rank_of(x) == 4:
            return x
        batch, tokens, width = shape_of(x)
        return emit.move_axis(emit.reshape(x, [batch, tokens, num_heads, width // num_heads]), 2, 1)

    q, k, v = map(by_head, qkv)
    if past:
        k, v = (emit.concat(pair, 2) for pair in zip(past, (k, v), strict=True))
    (batch, _, tokens, depth), seen = shape_of(q), shape_of(k)[2]
    keys, biases = emit.arange(seen), [bias] if bias else []
    if mask and rank_of(mask) == 1:
        require(shape_of(mask) == (batch,), "A mask with starts as well as ends is not supported.")
        mask = emit(ew.less(keys, emit.unsqueeze(emit.number(mask), 1)))
    if mask:
        require(rank_of(mask) < 4, "A mask of rank 4 is not supported.")
        keep = emit.unsqueeze(emit.cast(mask, "bool"), *range(1, 5 - rank_of(mask)))
        biases.append(emit(ew.where(keep, like(0, q), like(mask_filter_value, q))))
    if unidirectional:
        latest = emit(ew.add(emit.arange(tokens, 0, 2), emit.number(seen - tokens)))
        biases.append(emit(ew.where(emit(ew.less(latest, keys)), like(-3e38, q), like(0, q))))
    mixed = layers.attention(emit, q, k, v, scale or ix.upper(depth) ** -0.5, *biases)
    return [
        emit.reshape(emit.move_axis(mixed, 1, 2), [batch, tokens, num_heads * shape_of(v)[3]]),
        k,
        v,
    ]


def Attention(
    emit: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    **attrs: Any,
) -> list[Value]:
    require(not do_rotary, "Its rotary embedding is not supported.")
    whole = _plus(emit, emit.matmul(x, weights), bias)
    qkv = selecting.parts(emit, whole, 2, qkv_hidden_sizes or [shape_of(whole)[2] // 3] * 3)
    earlier = [emit.pick(past, 0, n) for n in (0, 1)] if past else []
    result, *present = _attend(emit, qkv, earlier, mask_index, attention_bias, **attrs)
    return [result, selecting.stacked(emit, present, 0)]


def MultiHeadAttention(
    emit: Node,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    qkv = [query, key, value]
    if bias:
        require(rank_of(key) == 3, "A bias on keys that are split into heads is not supported.")
        own = selecting.parts(emit, bias, 0, [shape_of(x)[2] for x in qkv])
        qkv = [emit(ew.add(*pair)) for pair in zip(qkv, own, strict=True)]
    past = list(filter(None, (past_key, past_value)))
    return _attend(emit, qkv, past, key_padding_mask, attention_bias, **attrs)


def MatMulIntegerToFloat(
    emit: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = quantized.MatMulInteger(emit, a, b, a_zero, b_zero)
    result = emit.map(lambda n, a, b: te.cast(n, a.dtype) * (a * b), sums, a_scale, b_scale)
    return _plus(emit, result, bias)


def DynamicQuantizeMatMul(
    emit: Node,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero = quantized.DynamicQuantizeLinear(emit, a)
    return MatMulIntegerToFloat(emit, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def QLinearAdd(emit: Node, *args: Value) -> Value:
    a, b = (DequantizeLinear(emit, *args[at : at + 3]) for at in (0, 3))
    return QuantizeLinear(emit, emit(ew.add(a, b)), *args[6:])


def QLinearMul(emit: Node, *args: Value) -> Value:
    a, b = (DequantizeLinear(emit, *args[at : at + 3]) for at in (0, 3))
    return QuantizeLinear(emit, emit(ew.multiply(a, b)), *args[6:])


def QLinearGlobalAveragePool(emit: Node, *args: Value, channels_last: int = 0) -> Value:
    x = DequantizeLinear(emit, *args[:3])
    axes = range(2 - channels_last, rank_of(x) - channels_last)
    return QuantizeLinear(emit, reducing.ReduceMean(emit, x, list(axes)), *args[3:])

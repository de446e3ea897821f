"""This module defines attention whose two products are taken in int16.

Such a kernel keeps its float32 stages, and is marked `narrow`. `spelled_out` gives the stages that
the mark stands for. Each query, key and value is rounded with a scale of its own, so none affects
another. A value's scale moves into its weights, which share one for each query and block of keys.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.attention import DOT, LOWEST, POWERS, TOTAL, Attention, attention_of, replaced
from tilewright.ir.expr import Buffer, Expr, Load, Op, Reduce, apply, bitcast, cast, select
from tilewright.ir.index import Axis
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.sizes import FEW_ROWS, sampled

KEY_BLOCK = 384  # most register tiles' widths divide it
# These bound a value's codes, a weight's, and the sum of a block's weights before rounding.
VALUE_LIMIT, WEIGHT_LIMIT = 4095, 32767
_SUM_LIMIT = (2**31 - 1) // VALUE_LIMIT - KEY_BLOCK
_LEAST_NORMAL = 2.0**-126
_SHORTEST_SUM = 16  # shorter ones take less time than rounding their terms would


@lru_cache(256)  # a model's layers share a few kernels
def parts_of(func: PrimFunc) -> Attention | None:
    """Return the parts of a kernel, if it is an attention whose weights are a plain softmax."""
    stages = [stage for stage in func.stages if isinstance(stage, Stage)]
    parts = attention_of(stages, func.outputs) if len(stages) == len(func.stages) else None
    return parts if parts and parts.has_blocks and parts.is_online else None


def can_gain(parts: Attention | None) -> bool:
    """Return whether enough queries are likely to share each key to repay its rounding."""
    if parts is None:
        return False
    _, queries, *sums = likely_shape(parts)
    return queries > FEW_ROWS and min(sums) >= _SHORTEST_SUM


def likely_shape(parts: Attention) -> tuple[int, ...]:
    """Return the heads, queries, keys and depth at the first likely sizes with many queries."""
    rows = [axis.extent for axis in parts.rows]
    every = ix.product([*(axis.extent for axis in parts.batch), *rows])
    points = sampled(every, parts.key.extent, parts.depth.extent, *rows)
    shapes = ((n // max(*own, 1), max(own), keys, depth) for n, keys, depth, *own in points)
    return max(shapes, key=lambda shape: shape[1] > FEW_ROWS)


def score_limit(depth: Axis) -> int:
    """Return the largest code of a query or a key, at which their dot product fits in int32."""
    return min(math.isqrt((2**31 - 1) // (depth.high + 1)), WEIGHT_LIMIT)


def _normal(extent: Expr) -> Expr:
    """Raise a denormal extent, whose reciprocal would overflow. Zero stays, as it is faster."""
    return select(apply("eq", extent, 0), 0, apply("max", extent, _LEAST_NORMAL))


def largest_bits(x: Expr, axis: Axis) -> Expr:
    """Return the bits of a row's largest magnitude. As integers, NaNs win with no further test."""
    return Reduce("max", (axis,), bitcast(x, "int32") & (2**31 - 1))


def row_extent(bits: Expr) -> Expr:
    """Return the magnitude that the largest code of a row stands for."""
    return _normal(bitcast(bits, "float32"))


def weights_extent(largest: Expr, total: Expr) -> Expr:
    """Return the magnitude that the largest code stands for, given a block's largest and sum."""
    return _normal(apply("max", largest, total * (WEIGHT_LIMIT / _SUM_LIMIT)))


def inverse(extent: Expr) -> Expr:
    return 1 / apply("max", extent, _LEAST_NORMAL)


def code(x: Expr, inverse: Expr, limit: int) -> Expr:
    return Op("nearest", (x * inverse * limit,), "int32")


def weight(power: Expr, extent: Expr, parts: Attention) -> Expr:
    """Return a key's weight times the extent of its value, which may be NaN if it is masked."""
    return power * (select(power > 0, extent, 0) if parts.span else extent)


def spelled_out(func: PrimFunc) -> PrimFunc:
    """Return a kernel with no mark, which computes what this one does."""
    if not func.narrow:
        return func
    parts = parts_of(func)
    assert parts is not None
    stages, key, depth, column = [*parts.earlier], parts.key, parts.depth, parts.column
    rows, keys = (*parts.batch, *parts.rows), (*parts.batch, key)

    def staged(name: str, axes: Sequence[Axis], value: Expr) -> Load:
        buffer = Buffer(name, tuple(axis.extent for axis in axes), value.dtype)
        stages.append(Stage(buffer, tuple(axes), tuple(axes), value))
        return stages[-1].read

    def fraction(x: Expr, extent: Expr, limit: int) -> Expr:
        return cast(code(x, inverse(extent), limit), "float32") * (1 / limit)

    def rounded(x: Expr, axes: Sequence[Axis], along: Axis, limit: int) -> tuple[Load, Load]:
        extent = staged("extent", axes, row_extent(largest_bits(x, along)))
        return staged("rounded", (*axes, along), fraction(x, extent, limit)), extent

    q, q_extent = rounded(parts.queries, rows, depth, score_limit(depth))
    k, k_extent = rounded(parts.keys, keys, depth, score_limit(depth))
    v, v_extent = rounded(parts.values, keys, column, VALUE_LIMIT)
    dots = staged("dots", (*rows, key), Reduce("add", (depth,), q * k) * (q_extent * k_extent))
    scores = staged("scores", (*rows, key), replaced(parts.score, DOT[()], dots))
    peak = staged("peak", rows, apply("max", Reduce("peak", (key,), scores), LOWEST))
    powers = staged("exp", (*rows, key), apply("decay", scores - peak))
    scale = staged("scale", rows, replaced(parts.scale, POWERS[()], Reduce("add", (key,), powers)))
    weights = staged("weights", (*rows, key), weight(powers, v_extent, parts))

    block, inner = Axis("block", ix.ceil_div(key.extent, KEY_BLOCK)), Axis("key", KEY_BLOCK)
    at = block * KEY_BLOCK + inner
    term = select(expr.guard(key.extent - 1 - at), expr.rewrite(weights, {key: at}), 0)
    bounds = (staged(c, (*rows, block), Reduce(c, (inner,), term)) for c in ("peak", "add"))
    extent = expr.rewrite(weights_extent(*bounds), {block: key // KEY_BLOCK})
    p = staged("rounded", (*rows, key), fraction(weights, extent, WEIGHT_LIMIT) * extent)
    total = parts.normalized(staged("total", (*rows, column), Reduce("add", (key,), p * v)), scale)
    result = replace(parts.result, value=replaced(parts.result.value, TOTAL[()], total))
    return replace(func, stages=(*stages, result), narrow=False)

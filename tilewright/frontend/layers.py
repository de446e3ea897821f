"""Emits the layers that take several calls. The frontends share them, and so share kernels."""

import math
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.frontend.emitter import Emitter, broadcast, dtype_of, like, rank_of, shape_of
from tilewright.ir import index as ix
from tilewright.ir.expr import apply
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import blocks, linear, reductions
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import require

_AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


def sliding(
    x: Value,
    kernel_shape: Sequence[Dim],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[Dim] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> linear.Window:
    """Return the window over `x` that ONNX's attributes of a convolution or a pool describe."""
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    require(rank_of(x) == rank + 2, f"A window of {rank} axes does not fit {list(shape_of(x))}.")
    require(auto_pad in _AUTO_PADS, f"{auto_pad!r} is no auto_pad.")
    ranks = {len(strides), len(dilations), len(pads) / 2}
    require(ranks == {rank}, "Its attributes differ in rank.")
    sizes = (*map(ix.upper, kernel_shape), *strides, *dilations)
    require(min(sizes, default=0) > 0, "Window sizes must be positive.")
    edges: list[tuple[Dim, Dim, Dim]] = []
    for d, n in enumerate(shape_of(x)[2:]):
        reach, stride = (kernel_shape[d] - 1) * dilations[d] + 1, strides[d]
        before: Dim = pads[d]
        after: Dim = pads[rank + d]
        overhang: Dim = 0
        if auto_pad.startswith("SAME"):
            both = ix.maximum((ix.ceil_div(n, stride) - 1) * stride + reach - n, 0)
            before = both // 2 if auto_pad == "SAME_UPPER" else both - both // 2
            after = both - before
        elif ceil_mode and auto_pad == "NOTSET":
            # The last window may overhang, but may not start beyond the input.
            last = ix.ceil_div(before + n + after - reach, stride)
            last = ix.minimum(last, (before + n - 1) // stride)
            overhang = last * stride + reach - (before + n + after)
        edges.append((before, after, overhang))
    sides = zip(*edges, strict=True)
    return linear.Window(tuple(kernel_shape), tuple(strides), tuple(dilations), *sides)


def pooling(x: Value, kernel_shape: Sequence[int], **attrs: Any) -> linear.Window:
    """Return a pool's window. If even its first position overhangs the input, it is cut to fit."""
    window = sliding(x, kernel_shape, **attrs)
    size, overhang = list(window.size), list(window.overhang)
    for d, n in enumerate(shape_of(x)[2:]):
        padded = window.before[d] + n + window.after[d]
        plain = window.dilations[d] == 1
        if isinstance(padded, int) and plain and padded < kernel_shape[d] == padded + overhang[d]:
            size[d], overhang[d] = padded, 0
    return replace(window, size=tuple(size), overhang=tuple(overhang))


def with_room(emit: Emitter, x: Value, window: linear.Window) -> Value:
    """Return `x` with free sizes that hold the window. The run fails if one is too small."""
    shape = list(shape_of(x))
    for d, k in enumerate(window.size):
        n, padding = shape[2 + d], window.before[d] + window.after[d] + window.overhang[d]
        spare = n + padding - (k - 1) * window.dilations[d] - 1
        if isinstance(k, int) and isinstance(n, ix.Index) and ix.lower(n) > 0 > ix.lower(spare):
            emit.check(ix.minimum(spare, 0), f"A window of {k} does not fit in {n}", n)
            shape[2 + d] = ix.maximum(n, n - spare)
    return emit.relabelled(x, shape)


def scaled(emit: Emitter, x: Value, factor: float) -> Value:
    return x if factor == 1 else emit(ew.multiply(x, like(factor, x)))


def affine(emit: Emitter, x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = emit(ew.multiply(x, scale)) if scale else x
    return emit(ew.add(x, bias)) if bias else x


def channel_affine(emit: Emitter, x: Value, scale: Value | None, bias: Value | None) -> Value:
    ones = [1] * (rank_of(x) - 2)
    return affine(emit, x, *(v and emit.reshape(v, [*shape_of(v), *ones]) for v in (scale, bias)))


def batch_norm(
    emit: Emitter, mean: Value, variance: Value, scale: Value, bias: Value, epsilon: float
) -> tuple[Value, Value]:
    """Return the factor and the shift that a batch norm amounts to."""
    spread = emit(ew.sqrt(emit(ew.add(variance, like(epsilon, variance)))))
    factor = emit(ew.divide(scale, spread))
    return factor, emit(ew.subtract(bias, emit(ew.multiply(mean, factor))))


def statistics(emit: Emitter, x: Value, axes: tuple[int, ...], epsilon: float) -> list[Value]:
    """Return the mean, and the inverse of the standard deviation."""
    mean = emit(reductions.mean(x, axes=axes))
    variance = emit(reductions.mean(emit.map(lambda a, b: (a - b) * (a - b), x, mean), axes=axes))
    return [mean, emit.map(lambda v: 1 / apply("sqrt", v + epsilon), variance)]


def group_norm(emit: Emitter, x: Value, groups: int, epsilon: float) -> Value:
    batch, channels, *rest = shape_of(x)
    grouped = emit.reshape(x, [batch, groups, channels // groups, *rest])
    axes = tuple(range(2, rank_of(grouped)))
    normal = emit(reductions.normalize(grouped, axes=axes, epsilon=epsilon))
    return emit.reshape(normal, shape_of(x))


def fold_blocks(
    emit: Emitter,
    x: Value,
    image: Sequence[Dim],
    block: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
) -> Value:
    """Sum columns of blocks back into an image."""
    rank = len(block)
    strides, dilations = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
    require(min(*block, *strides, *dilations) > 0, "Window sizes must be positive.")
    pads = pads or [0] * 2 * rank
    padded = [n + pads[d] + pads[rank + d] for d, n in enumerate(image)]
    each = zip(padded, block, strides, dilations, strict=True)
    counts = [ix.maximum((n - (k - 1) * gap - 1) // s + 1, 0) for n, k, s, gap in each]
    batch, rows, *_ = shape_of(x)
    x = emit.reshape(x, [batch, rows // math.prod(block), *block, *counts])
    form = {"strides": strides, "dilations": dilations, "before": tuple(pads[:rank])}
    return emit(blocks.fold_blocks(x, image=tuple(image), **form))


def with_scale(emit: Emitter, q: Value, scale: float | None) -> tuple[Value, float]:
    """Return the queries and the factor for their scores, which by default is 1 / sqrt(depth).

    For a free depth that factor is no constant, so it is applied to the queries instead.
    """
    require("float" in dtype_of(q), f"Its queries are {dtype_of(q)}. Cast them to floats.")
    if scale is not None:
        return q, scale
    if isinstance(depth := shape_of(q)[-1], int):
        return q, max(depth, 1) ** -0.5
    return emit(ew.divide(q, emit(ew.sqrt(emit.number(depth, dtype_of(q)))))), 1


def attention(
    emit: Emitter, q: Value, k: Value, v: Value, scale: float, *biases: Value, guarded: bool = False
) -> Value:
    """Attend on [..., heads, tokens, depth]. If `guarded`, a wholly masked row gives zeros."""
    q, k = (scaled(emit, x, abs(scale) ** 0.5) for x in (q, emit.move_axis(k, -1, -2)))
    scores = emit.matmul(scaled(emit, q, math.copysign(1, scale)), k)
    for bias in biases:
        scores = emit(ew.add(scores, bias))
    return emit.matmul(emit(reductions.softmax(scores, axes=(-1,), masked=guarded)), v)


def _with_equal_sizes(
    emit: Emitter, terms: Sequence[str], operands: Sequence[Value]
) -> list[Value]:
    """Broadcast the operands to one size for each label. The run checks the sizes that are free."""
    sizes: dict[str, list[Dim]] = {}
    for term, x in zip(terms, operands, strict=True):
        for label, n in zip(term, shape_of(x), strict=True):
            sizes.setdefault(label, []).append(n)
    shared = {label: broadcast([(n,) for n in own])[0] for label, own in sizes.items()}
    pairs = zip(terms, operands, strict=True)
    return [emit.stretched(x, [shared[label] for label in term]) for term, x in pairs]


def einsum(emit: Emitter, equation: str, operands: Sequence[Value]) -> Value:
    """Emit an einsum, by contracting two operands at a time from the left."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), f"{equation!r} does not fit {len(operands)} operands.")
    hidden = [
        rank_of(x) - len(t) + 3 if "..." in t else 0 for t, x in zip(terms, operands, strict=True)
    ]
    spare = (string.digits + string.punctuation[:6])[: max(hidden)]
    if not arrow:
        once = (c for c, count in Counter(left).items() if count == 1 and c.isalpha())
        output = "..." + "".join(sorted(once))
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    output = output.replace("...", spare)
    fits = [len(t) for t in terms] == list(map(rank_of, operands))
    fits = fits and set(output) <= set("".join(terms)) and len(set(output)) == len(output)
    require(fits, f"{equation!r} does not fit the shapes {[list(shape_of(x)) for x in operands]}.")
    operands = _with_equal_sizes(emit, terms, operands)
    while len(terms) > 2:
        later = "".join([*terms[2:], output])
        kept = "".join(c for c in dict.fromkeys(terms[0] + terms[1]) if c in later)
        operands[:2] = [emit(reductions.contract(*operands[:2], labels=terms[:2], output=kept))]
        terms[:2] = [kept]
    return emit(reductions.contract(*operands, labels=terms, output=output))

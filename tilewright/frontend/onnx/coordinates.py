"""Computes the sizes that `Resize` gives, and where in the input each of its outputs lies.

ONNX Runtime works both out in float32, and the rounding decides: 10 × 0.7 is 7 there, and 6 if
computed exactly. Our sizes and nearest pixels round alike. Where that rounding changes nothing in
a free dimension's whole range, the exact formula is emitted, so that stored records still apply.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from tilewright.frontend.emitter import LARGEST_FOUND, Emitter, Known
from tilewright.frontend.resizing import PLAIN_DENOMINATOR, ROUNDING
from tilewright.frontend.selecting import likely_size
from tilewright.ir import Constant, Var, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import require

BY_SCALE = "by_scale"  # the rounding before opset 11: up when shrinking, and else down
_MOST_COMPARED = 1 << 22  # sizes or pixels; with more, the rounding is taken to matter
_TIE = 1e-6  # ONNX Runtime takes a place this near the middle of two pixels for a tie
# Where output i lies in the input, from the sizes before and after, and the scale.
_SOURCES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "half_pixel": lambda i, n, m, k: (i + 0.5) / k - 0.5,
    "half_pixel_symmetric": lambda i, n, m, k: (i + 0.5) / k - 0.5 + (n - m / k) / 2,
    "pytorch_half_pixel": lambda i, n, m, k: select(m > 1, (i + 0.5) / k - 0.5, 0),
    "tf_half_pixel_for_nn": lambda i, n, m, k: (i + 0.5) / k,
    "asymmetric": lambda i, n, m, k: i / k,
    "align_corners": lambda i, n, m, k: i * (n - 1) / apply("max", m - 1, 1),
}
_DEPEND_ON_SIZES = ("half_pixel_symmetric", "align_corners")


@dataclass(frozen=True)
class Plan:
    """Describes how one axis is resized."""

    before: Dim
    after: Dim
    scale: float | Var | None  # None stands for the ratio of the sizes

    @property
    def is_identity(self) -> bool:
        return self.before == self.after and self.scale in (None, 1)


def plans(
    emit: Emitter, old: Sequence[Dim], scales: Known | None, sizes: Known | None, policy: str
) -> list[Plan]:
    wanted = [] if sizes is None else emit.sizes(sizes)
    if wanted and policy != "stretch":
        return _keeping_aspect(emit, old, wanted, policy)
    if wanted or scales is None:
        return [Plan(n, size, None) for n, size in zip(old, wanted, strict=True)]
    pairs = zip(old, emit.elements(scales), strict=True)
    return [Plan(n, _scaled(emit, n, scale), scale) for n, scale in pairs]


def _keeping_aspect(
    emit: Emitter, old: Sequence[Dim], wanted: Sequence[Dim], policy: str
) -> list[Plan]:
    pick = {"not_larger": ew.minimum, "not_smaller": ew.maximum}[policy]
    before, after = ([emit.number(n, "float32") for n in sizes] for sizes in (old, wanted))
    ratios = (emit(ew.divide(m, n)) for n, m in zip(before, after, strict=True))
    scale = reduce(lambda a, b: emit(pick(a, b)), ratios)

    def plan(n: Dim, own: Value, asked: Dim) -> Plan:
        exact = emit.cast(emit(ew.multiply(own, scale)), "float64")
        size = emit.map(lambda x: te.cast(x + 0.5, "int64"), exact)
        most = asked if policy == "not_larger" else LARGEST_FOUND
        found = emit.size(size, most, 0, likely_size(asked))
        return Plan(n, found, scale if isinstance(scale, Var) else scale.data.item())

    return list(map(plan, old, before, wanted))


def _scaled(emit: Emitter, n: Dim, scale: float | Var) -> Dim:
    def product(dtype: str, n: Expr, k: Expr | float = 0) -> Expr:
        return te.cast(te.cast(n, dtype) * (k if isinstance(scale, Var) else scale), "int64")

    if isinstance(scale, Var):
        emit.check(emit.map(lambda k: apply("xor", k > 0, True), scale), "A scale is not above 0")
        size = emit.map(partial(product, "float32"), emit.number(n), scale)
        return emit.size(size, LARGEST_FOUND, 0, likely_size(n))
    require(0 < scale < math.inf, f"A scale must be above zero, not {scale}.")
    exact = Fraction(scale)
    if exact.denominator <= PLAIN_DENOMINATOR:
        return n * exact.numerator // exact.denominator
    each = np.arange(ix.lower(n), min(ix.upper(n), ix.lower(n) + _MOST_COMPARED) + 1)
    rounded = np.floor(each.astype(np.float32) * np.float32(scale))
    if isinstance(n, int):
        return int(rounded[0])
    is_exact = each[-1] == ix.upper(n) and np.array_equal(rounded, np.floor(each * scale))
    size = emit.map(partial(product, "float64" if is_exact else "float32"), emit.number(n))
    return emit.size(size, math.ceil(ix.upper(n) * scale) or LARGEST_FOUND)


def _exact(mode: str, scale: object, i: Expr, n: Expr, m: Expr, *given: Expr) -> Expr:
    if scale is None and mode == "asymmetric":  # exact where the place is a whole number
        return i * n / m
    k = te.const(scale, "float64") if isinstance(scale, float) else given[0] if given else m / n
    return _SOURCES[mode](i, n, m, k)


def _nearest(mode: str, rounding: str, i: Expr, n: Expr, m: Expr, k: Expr) -> Expr:
    """Return the pixel that ONNX Runtime picks. The arguments are float32."""
    at = _SOURCES[mode](i, n, m, k)
    if mode == "half_pixel_symmetric":  # only its offset is computed in float32
        offset, i, k = (te.cast(e, "float64") for e in (n / 2 * (1 - m / (k * n)), i, k))
        at = te.cast(offset + (i + 0.5) / k - 0.5, "float32")
    if rounding == BY_SCALE:
        return te.cast(select(k < 1, apply("ceil", at), apply("floor", at)), "float64")
    return te.cast(_rounded(rounding, at), "float64")


def _rounded(rounding: str, at: Expr) -> Expr:
    if rounding in ("floor", "ceil"):
        return apply(rounding, at)
    low = apply("floor", at)
    is_tie = abs(at - low - 0.5) <= _TIE
    return select(is_tie, low + int(rounding == "round_prefer_ceil"), apply("round", at))


def places(emit: Emitter, mode: str, plan: Plan) -> Value:
    """Return the place of each output, in float64."""
    require(mode in _SOURCES, f"There is no coordinate transformation {mode!r}.")
    args: list[Dim | Value] = [emit.arange(plan.after), plan.before, plan.after]
    args += [plan.scale] if isinstance(plan.scale, Var) else []
    return emit.map(partial(_exact, mode, plan.scale), *(emit.number(e, "float64") for e in args))


def nearest_places(emit: Emitter, mode: str, rounding: str, plan: Plan) -> tuple[Value, str]:
    """Return places, and the rounding that turns them into the pixels that ONNX Runtime picks."""
    require(mode in _SOURCES, f"There is no coordinate transformation {mode!r}.")
    if rounding == BY_SCALE and isinstance(plan.scale, float):
        rounding = "ceil" if plan.scale < 1 else "floor"

    def picks(*args: Dim | Value) -> Value:
        i, n, m = (emit.number(arg, "float32") for arg in args)
        return emit.map(partial(_nearest, mode, rounding), i, n, m, _scale(emit, plan, n, m))

    if pixels := _all_pixels(plan, mode):
        exact = emit.map(
            lambda *args: ROUNDING[rounding](_exact(mode, plan.scale, *args)),
            *(emit.cast(each, "float64") for each in pixels),
        )
        same = emit(ew.equal(exact, picks(*pixels)))
        if isinstance(same, Constant) and same.data.all():
            return places(emit, mode, plan), rounding
    return picks(emit.arange(plan.after), plan.before, plan.after), "floor"


def cropped(
    emit: Emitter, plan: Plan, ends: Sequence[Value], rounding: str | None
) -> tuple[Value, Value]:
    """Return the places for `tf_crop_and_resize`, and which of them are beyond the input."""

    def place(i: Expr, last: Expr, gaps: Expr, start: Expr, end: Expr) -> Expr:
        # Widened, so that the product is rounded before it is added.
        offset = i * (end - start) * last / gaps
        at = te.cast(start * last, "float64") + te.cast(offset, "float64")
        return select(gaps > 0, te.cast(at, "float32"), (start + end) / 2 * last)

    args: list[Dim | Value] = [emit.arange(plan.after), plan.before - 1, plan.after - 1, *ends]
    at = emit.map(place, *(emit.number(arg, "float32") for arg in args))
    last = emit.number(plan.before - 1, "float32")
    beyond = emit.map(lambda at, last: apply("or", at < 0, at > last), at, last)
    if rounding:
        at = emit.map(lambda at: _rounded(rounding, at), at)
    return emit.cast(at, "float64"), beyond


def antialias_scale(emit: Emitter, plan: Plan) -> float | Value:
    """Return the scale, but at most 1. A scale that only the run knows is a scalar tensor."""
    if isinstance(plan.scale, float):
        return min(plan.scale, 1)
    if plan.scale is None and isinstance(plan.before, int) and isinstance(plan.after, int):
        return min(max(plan.after, 1) / max(plan.before, 1), 1)
    scale = _scale(emit, plan, *(emit.number(n, "float32") for n in (plan.before, plan.after)))
    return emit.map(lambda k: te.cast(apply("min", k, 1), "float64"), scale)


def _scale(emit: Emitter, plan: Plan, before: Value, after: Value) -> Value:
    if plan.scale is None:
        return emit(ew.divide(after, before))
    return plan.scale if isinstance(plan.scale, Var) else Constant(np.array(plan.scale, np.float32))


def _all_pixels(plan: Plan, mode: str) -> list[Constant] | None:
    """List every output of a free axis at every size, as i, n and m, or None if too many."""
    symbols = ix.leaves(plan.before, plan.after)
    count = math.prod(symbol.high - symbol.low + 1 for symbol in symbols)
    if not symbols or isinstance(plan.scale, Var) or count > _MOST_COMPARED:
        return None
    grid = dict(zip(symbols, np.ix_(*(range(s.low, s.high + 1) for s in symbols)), strict=True))
    n, m = np.broadcast_arrays(*(ix.evaluate(size, grid) for size in (plan.before, plan.after)))
    kept = (n > 0) & (m > 0)
    n, m = n[kept], m[kept]
    if mode in _DEPEND_ON_SIZES:
        n, m = np.unique([n, m], axis=1)
    else:  # of the sizes that have one scale, the largest covers the others
        order = np.argsort(-m, kind="stable")
        firsts = np.unique((m / n if plan.scale is None else m * 0)[order], return_index=True)[1]
        n, m = n[order[firsts]], m[order[firsts]]
    # Far along an axis, float32 errs even for an integer scale. Those pixels are not compared.
    listed = np.minimum(m, _MOST_COMPARED) if plan.scale and plan.scale % 1 == 0 else m
    if not 0 < listed.sum() <= _MOST_COMPARED:
        return None
    i = np.arange(listed.sum()) - np.repeat(np.cumsum(listed) - listed, listed)
    return [Constant(each) for each in (i, np.repeat(n, listed), np.repeat(m, listed))]

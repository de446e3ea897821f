"""This module recognises attention in a kernel's stages: a product, a softmax and a product."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.ir import expr
from tilewright.ir.axes import coordinates
from tilewright.ir.expr import Buffer, Const, Expr, Load, Op, Reduce, apply
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage, reads
from tilewright.ir.sizes import typical
from tilewright.ir.structure import contraction

LOWEST = float(np.finfo("float32").min)
# Placeholders for what a schedule computes: a query's dot product with a key, the exponential of a
# score less its row's maximum, a row's sum of exponentials, and the sum of the weighted values.
DOT, POWER, POWERS, TOTAL = (Buffer(name, ()) for name in ("dot", "power", "powers", "total"))


class Span(NamedTuple):
    """A query attends only to the keys from `first` up to `end`. With no key, its TOTAL is unused.

    The kernel's definition says so itself, by `limit_score` and `limit_total`. A schedule may skip
    the other keys, and one that does not is still right.
    """

    first: Expr  # int32, as `end` is
    end: Expr

    @property
    def has_keys(self) -> Expr:
        return self.first < self.end

    def holds(self, key: Dim) -> Expr:
        position = expr.cast(expr.IndexValue(key), "int32")
        return (self.first <= position) & (position < self.end)

    def limit_score(self, score: Expr, key: Dim) -> Expr:
        return expr.select(self.holds(key), score, -math.inf)

    def limit_total(self) -> Expr:
        return expr.select(self.has_keys, TOTAL[()], 0)


@dataclass(frozen=True)
class Attention:
    """The parts of one attention, as expressions over the axes of `result`, `key` and `depth`."""

    earlier: Sequence[Stage]  # the stages that the expressions read
    result: Stage  # in terms of TOTAL
    rows: tuple[Axis, ...]  # the axes that share keys and values
    column: Axis
    key: Axis
    depth: Axis
    queries: Expr
    keys: Expr
    values: Expr
    score: Expr  # in terms of DOT, with any mask
    scale: Expr  # in terms of POWERS
    # A value's weight in terms of POWER and POWERS, or None if it is just POWER times `scale`.
    weight: Expr | None
    dots: Buffer  # of the kernel's stage that sums the queries times the keys

    @property
    def batch(self) -> tuple[Axis, ...]:
        """Return the axes along which keys or values differ, such as items and heads."""
        return tuple(a for a in self.result.axes if a not in (*self.rows, self.column))

    @property
    def query(self) -> Axis:
        """Return the axis of the queries. The other `rows` are heads that share keys."""
        return max(reversed(self.rows), key=lambda axis: typical(axis.extent))

    @property
    def has_blocks(self) -> bool:
        """Return whether queries share keys, so that both can be taken in blocks."""
        return bool(self.rows) and 0 not in (a.extent for a in (*self.result.axes, self.key))

    @property
    def is_online(self) -> bool:
        """Return whether values can be weighted before their row's sum of powers is known."""
        return self.weight is None or self.only_clears_nans

    def normalized(self, total: Expr, scale: Expr) -> Expr:
        """Return TOTAL, from the sum of the values times their powers and the row's `scale`."""
        total = total * scale
        if self.only_clears_nans:  # which a row holds in all places or in none
            return expr.select(apply("isnan", scale * 0), 0, total)
        return total

    @property
    def span(self) -> Span | None:
        match self.score:
            case Op("select", (Op("and", (Op("le", (first, _)), Op("lt", (_, end)))), inner, _)):
                span, total = Span(first, end), TOTAL[()]
                if first.dtype == "int32" and self.key not in expr.symbols(first, end):
                    is_limited = _form(span.limit_score(inner, self.key)) == _form(self.score)
                    rest = replaced(
                        self.result.value, span.limit_total(), expr.const(0, total.dtype)
                    )
                    reads_total = any(load.buffer is TOTAL for load in expr.loads(rest))
                    return span if is_limited and not reads_total and self.ignores_zeros else None
        return None

    @property
    def score_in_span(self) -> Expr:
        """Return the score of a key that is known to lie in its query's span."""
        return expr.children(self.score)[1] if self.span else self.score

    @property
    def ignores_zeros(self) -> bool:
        """Return whether a value has no weight where its POWER is zero."""
        return self.weight is None or _vanishes(self.weight)

    @property
    def only_clears_nans(self) -> bool:
        """Return whether the weights are the softmax's own, with zeros in place of NaNs."""
        own = POWER[()] * self.scale
        cleared = expr.select(apply("isnan", own), 0, own)
        return self.weight is not None and _form(self.weight) == _form(cleared)


def _vanishes(e: Expr) -> bool:
    match e:
        case Op("mul", factors):
            return any(map(_vanishes, factors))
        case Op("cast" | "div", (inner, *_)):
            return _vanishes(inner)
        case Op("select", (_, *sides)):
            return all(map(_vanishes, sides))
    return e.buffer is POWER if isinstance(e, Load) else isinstance(e, Const) and e.value == 0


class _NoMatch(Exception):
    pass


def attention_of(stages: Sequence[Stage], outputs: Collection[Buffer]) -> Attention | None:
    reducing = [stage for stage in stages if stage.reduction is not None]
    if len(reducing) < 4 or reducing[-1] is not stages[-1] or [*outputs] != [stages[-1].buffer]:
        return None
    # Other reductions, such as norms and searches of the mask, may stand between attention's own.
    for scores in reversed(reducing):
        reached = {scores.buffer}
        for stage in stages:
            if not reached.isdisjoint(reads(stage)):
                reached.add(stage.buffer)
        if len(own := [stage for stage in reducing if stage.buffer in reached]) == 4:
            with contextlib.suppress(_NoMatch):
                return _matched(stages, *own)
    return None


def _matched(
    stages: Sequence[Stage], scores: Stage, peak: Stage, sums: Stage, last: Stage
) -> Attention:
    plain = (s for s in stages if s.reduction is None and coordinates(s, s.store) is not None)
    maps = {stage.buffer: stage for stage in plain}
    form, key = contraction(last), _sole_axis(last.reduction, "add")
    _require(form is not None and _factors(last.reduction) == {form.left, form.right})
    assert form is not None
    weight, values = _inlined(form.left, maps), _inlined(form.right, maps)

    peak_at, top = _read(weight, peak, maps)
    if isinstance(top, Op) and top.name == "max" and _form(top.args[1]) == LOWEST:
        top = top.args[0]
    score = _term(top, "peak", key)
    power = apply("decay", score - peak_at)
    scale_at, scale = _read(weight, sums, maps)
    _require(_form(_term(_reduction(scale), "add", key)) == _form(power))
    scale = expr.swap(scale, _reduction(scale), POWERS[()])
    total: Expr = TOTAL[()]
    match weight:  # a row whose weights are all cleared is cleared in the result instead
        case Op("select", (is_cleared, Const(0), rest)) if key not in expr.symbols(is_cleared):
            weight, total = rest, expr.select(is_cleared, 0, total)
    is_plain = _form(weight) == _form(power * scale_at)
    weight = replaced(replaced(weight, power, POWER[()]), scale_at, scale)

    score_at, scored = _read(score, scores, maps)
    dot = _reduction(scored)
    depth, factors = _sole_axis(dot, "add"), [_unscaled(e) for e in _factors(dot)]
    _require(len(factors) == 2 and isinstance(depth.extent, int))
    (queries, a), (keys, b) = sorted(factors, key=lambda each: key in expr.symbols(each[0]))
    _require(key not in expr.symbols(queries))
    score = replaced(score, score_at, expr.swap(scored, dot, DOT[()] * (a * b)))

    value = _inlined(expr.swap(last.value, _reduction(last.value), total), maps)
    needed = {e.buffer for e in expr.loads(queries, keys, values, score, weight, value)}
    earlier: list[Stage] = []
    for stage in reversed(stages):
        if stage.buffer in needed:
            earlier.insert(0, stage)
            needed.update(reads(stage))
    _require(needed.isdisjoint(stage.buffer for stage in (scores, peak, sums)))
    rows = tuple(axis for axis in form.rows if axis not in expr.symbols(keys, values))
    result, axes = Stage(last.buffer, last.axes, last.store, value), (rows, form.column, key, depth)
    formulas = score, scale, None if is_plain else weight
    return Attention(earlier, result, *axes, queries, keys, values, *formulas, scores.buffer)


def _require(holds: bool) -> None:
    if not holds:
        raise _NoMatch


def _reduction(e: Expr) -> Reduce:
    return next(node for node in expr.nodes(e) if isinstance(node, Reduce))


def _sole_axis(e: Expr | None, combine: str) -> Axis:
    if not (isinstance(e, Reduce) and (e.combine, e.dtype, len(e.axes)) == (combine, "float32", 1)):
        raise _NoMatch
    return e.axes[0]


def _term(e: Expr, combine: str, key: Axis) -> Expr:
    """Return the term that `key` contributes to a reduction over all keys."""
    axis = _sole_axis(e, combine)
    _require(axis.extent == key.extent)
    return expr.rewrite(expr.children(e)[0], {axis: key})


def _factors(total: Reduce | None) -> set[Expr]:
    body = total.body if total is not None else None
    return set(body.args) if isinstance(body, Op) and body.name == "mul" else set()


def _unscaled(e: Expr) -> tuple[Expr, float]:
    """Return an operand without its constant factors, and their product."""
    if isinstance(e, Op) and e.name == "mul" and isinstance(factor := e.args[1], Const):
        inner, rest = _unscaled(e.args[0])
        return inner, rest * factor.value
    return e, 1


def _form(e: Expr) -> object:
    """Return a value that is equal for expressions that are written alike."""
    if isinstance(e, Const):
        return e.value
    what = e.buffer if isinstance(e, Load) else e.name if isinstance(e, Op) else type(e)
    return what, e.dtype, expr.indices_of(e), *map(_form, expr.children(e))


def replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    """Return `root` with `new` for every part that is written as `old` is."""
    wanted = _form(old)
    return expr.rewrite(root, None, lambda e: new if _form(e) == wanted else e)


def _inlined(e: Expr, maps: Mapping[Buffer, Stage]) -> Expr:
    def expand(load: Load) -> Expr:
        stage = maps.get(load.buffer)
        return load if stage is None else _element(stage, load, maps)

    return expr.rewrite_loads(e, expand)


def _element(stage: Stage, load: Load, maps: Mapping[Buffer, Stage]) -> Expr:
    _require((at := coordinates(stage, load.indices)) is not None)
    return _inlined(expr.rewrite(stage.value, at), maps)


def _read(e: Expr, stage: Stage, maps: Mapping[Buffer, Stage]) -> tuple[Load, Expr]:
    """Return the one element of a stage that an expression reads, and its value."""
    loads = {load.indices: load for load in expr.loads(e) if load.buffer is stage.buffer}
    _require(len(loads) == 1)
    (load,) = loads.values()
    return load, _element(stage, load, maps)

"""This module recognises attention in a kernel's stages: a product, a softmax and a product."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.axes import digits
from tilewright.ir.expr import Buffer, Const, Expr, Load, Op, Reduce, apply
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage, reads
from tilewright.ir.structure import contraction

_LOWEST = float(np.finfo("float32").min)
# Placeholders for what a schedule computes: a query's dot product with a key, the exponential of a
# score less its row's maximum, a row's sum of exponentials, and the sum of the weighted values.
DOT, POWER, POWERS, TOTAL = (Buffer(name, ()) for name in ("dot", "power", "powers", "total"))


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


class _NoMatch(Exception):
    pass


def attention_of(stages: Sequence[Stage], outputs: Collection[Buffer]) -> Attention | None:
    reducing = [stage for stage in stages if stage.reduction is not None]
    if len(reducing) < 4 or reducing[-1] is not stages[-1] or [*outputs] != [stages[-1].buffer]:
        return None
    try:
        return _matched(stages, *reducing[-4:])
    except _NoMatch:
        return None


def _matched(
    stages: Sequence[Stage], scores: Stage, peak: Stage, sums: Stage, last: Stage
) -> Attention:
    maps = {s.buffer: s for s in stages if s.reduction is None and _inverse(s, s.store) is not None}
    form, key = contraction(last), _sole_axis(last.reduction, "add")
    _require(form is not None and _factors(last.reduction) == {form.left, form.right})
    assert form is not None
    weight, values = _inlined(form.left, maps), _inlined(form.right, maps)

    peak_at, top = _read(weight, peak, maps)
    if isinstance(top, Op) and top.name == "max" and _form(top.args[1]) == _LOWEST:
        top = top.args[0]
    score = _term(top, "peak", key)
    power = apply("decay", score - peak_at)
    scale_at, scale = _read(weight, sums, maps)
    _require(_form(_term(_reduction(scale), "add", key)) == _form(power))
    scale = expr.swap(scale, _reduction(scale), POWERS[()])
    is_plain = _form(weight) == _form(power * scale_at)
    weight = _replaced(_replaced(weight, power, POWER[()]), scale_at, scale)

    score_at, scored = _read(score, scores, maps)
    dot = _reduction(scored)
    depth, factors = _sole_axis(dot, "add"), [_unscaled(e) for e in _factors(dot)]
    _require(len(factors) == 2 and isinstance(depth.extent, int))
    (queries, a), (keys, b) = sorted(factors, key=lambda each: key in expr.symbols(each[0]))
    _require(key not in expr.symbols(queries))
    score = _replaced(score, score_at, expr.swap(scored, dot, DOT[()] * (a * b)))

    value = _inlined(expr.swap(last.value, _reduction(last.value), TOTAL[()]), maps)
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
    return Attention(earlier, result, *axes, queries, keys, values, *formulas)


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


def _replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    wanted = _form(old)
    return expr.rewrite(root, None, lambda e: new if _form(e) == wanted else e)


def _inverse(stage: Stage, indices: Sequence[Dim]) -> dict[Any, Dim] | None:
    """Return the axes' values at which a stage stores an element, if they only split dimensions."""
    at: dict[Any, Dim] = {}
    for store, index, size in zip(stage.store, indices, stage.buffer.shape, strict=True):
        if (axes := digits(store, size)) is None:
            return None
        at |= zip(axes, ix.unflatten(index, [axis.extent for axis in axes]), strict=False)
    return at


def _inlined(e: Expr, maps: Mapping[Buffer, Stage]) -> Expr:
    def expand(load: Load) -> Expr:
        stage = maps.get(load.buffer)
        return load if stage is None else _element(stage, load, maps)

    return expr.rewrite_loads(e, expand)


def _element(stage: Stage, load: Load, maps: Mapping[Buffer, Stage]) -> Expr:
    _require((at := _inverse(stage, load.indices)) is not None)
    return _inlined(expr.rewrite(stage.value, at), maps)


def _read(e: Expr, stage: Stage, maps: Mapping[Buffer, Stage]) -> tuple[Load, Expr]:
    """Return the one element of a stage that an expression reads, and its value."""
    loads = {load.indices: load for load in expr.loads(e) if load.buffer is stage.buffer}
    _require(len(loads) == 1)
    (load,) = loads.values()
    return load, _element(stage, load, maps)

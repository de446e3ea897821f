"""This module cuts the range of an axis where a stage's guards change, even at free sizes."""

from typing import NamedTuple

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import FALSE, TRUE, Expr, Guard
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.schedule.lowering.region import span_of, whole_ranges


class Piece(NamedTuple):
    """From `low` up to `high`, a stage has this value. A piece is empty at some free sizes."""

    low: Dim
    high: Dim
    value: Expr


class _Change(NamedTuple):
    """A guard is `before` below the edge `first`, and the opposite from the edge `last` on."""

    first: Dim
    last: Dim
    before: bool


def partition(stage: Stage, axis: Axis) -> list[Piece]:
    guards = (e.index for e in expr.nodes(stage.value) if isinstance(e, Guard))
    changes = {index: change for index in guards if (change := _change(index, stage, axis))}
    edges = dict.fromkeys(edge for first, last, _ in changes.values() for edge in (first, last))
    inner = (e for e in edges if not (ix.non_negative(-e) or ix.non_negative(e - axis.extent)))
    passed: list[Dim] = [0]
    low: Dim = 0
    pieces = []
    for high in (*sorted(inner, key=typical), axis.extent):

        def settle(e: Expr, high: Dim = high) -> Expr:
            if isinstance(e, Guard) and (change := changes.get(e.index)):
                if any(ix.non_negative(change.first - edge) for edge in (high, axis.extent)):
                    return TRUE if change.before else FALSE
                if any(ix.non_negative(edge - change.last) for edge in passed):
                    return FALSE if change.before else TRUE
            return e

        if ix.upper(high - low) > 0:
            pieces.append(Piece(low, high, expr.rewrite(stage.value, None, settle)))
        passed.append(high)
        low = ix.maximum(low, high)
    return pieces


def deciding_axes(stage: Stage) -> set[Axis]:
    """Return the axes that settle a guard of several axes alone, as in a concat of reshapes."""
    guards = (e.index for e in expr.nodes(stage.value) if isinstance(e, Guard))
    tested = {index: [a for a in stage.axes if a in ix.leaves(index)] for index in guards}
    changes = ((a, _change(i, stage, a)) for i, own in tested.items() if own[1:] for a in own)
    return {axis for axis, change in changes if change and change.first == change.last}


def _change(index: Dim, stage: Stage, axis: Axis) -> _Change | None:
    """Return where the guard `index >= 0` changes, whatever the other axes are."""
    if not isinstance(slope := ix.stride(index, axis), int) or not slope:
        return None
    rest = index - axis * slope
    span = span_of(rest, whole_ranges(stage))
    least, most = (span.start, span.start + span.size - 1) if span else ix.bounds(rest)
    if slope > 0:
        return _Change(-(most // slope), -(least // slope), False)
    return _Change(least // -slope + 1, most // -slope + 1, True)

"""This module tells what kind of work a stage is from its indices, whatever operator made it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, Load, Op
from tilewright.ir.index import Axis
from tilewright.ir.prim import Stage

_FEWEST_COLUMNS = 4  # an operand with fewer columns cannot fill even the narrowest vector


@dataclass(frozen=True)
class Contraction:
    """A contraction is a reduction whose rows all share `right`, and whose columns share `left`."""

    right: Expr
    left: Expr
    rows: tuple[Axis, ...]
    column: Axis
    batch: tuple[Axis, ...]

    @property
    def has_weights(self) -> bool:
        return any(map(is_constant, (self.left, self.right)))


def is_constant(e: Expr) -> bool:
    fixed = (isinstance(s, Axis) and isinstance(s.extent, int) for s in expr.symbols(e))
    return all(load.buffer.constant for load in expr.loads(e)) and all(fixed)


def is_in_bounds(load: Load) -> bool:
    """Return whether a load is safe at every point, and so outside any select around it."""
    return not load.checked_values and expr.inside(load.indices, load.buffer.shape) is expr.TRUE


def stride_of(load: Load, axis: Axis) -> ix.Dim | None:
    """Return how far a load moves with each step of an axis, or None if that varies."""
    return None if axis in expr.symbols(*load.checked_values) else ix.stride(load.offset, axis)


def is_packed(right: Expr) -> bool:
    """Return whether an operand unpacks codes by shifting the words that it loads."""
    shifts = (e.args for e in expr.nodes(right) if isinstance(e, Op) and e.name == "shr")
    return any(isinstance(word, Load) and not expr.loads(amount) for word, amount in shifts)


def has_window(e: Expr, reduce_axes: tuple[Axis, ...]) -> bool:
    """Return whether neighbouring outputs read overlapping elements, as in `x[i + k]`."""
    return any(_slides(index, reduce_axes) for load in expr.loads(e) for index in load.indices)


def _slides(index: ix.Dim, reduce_axes: tuple[Axis, ...]) -> bool:
    terms = ix.linear(index)[0]
    reach = sum(abs(k) * a.high for a, k in terms.items() if a in reduce_axes)
    return any(abs(k) <= reach for a, k in terms.items() if a not in reduce_axes)


@lru_cache(256)  # fusion and the rules ask about one stage many times
def contraction(stage: Stage) -> Contraction | None:
    if stage.reduction is None or stage.reduction.combine == "peak":
        return None
    body = stage.reduction.body
    while isinstance(body, Op) and len(set(map(_spelling, body.args))) == 1:
        body = body.args[0]
    if not (isinstance(body, Op) and len(body.args) == 2):
        return None
    found: list[tuple[tuple[bool, ...], Contraction]] = []
    for left, right in (body.args, body.args[::-1]):
        in_left, in_right = expr.symbols(left), expr.symbols(right)
        if not set(in_left) & set(in_right) & set(stage.reduce_axes):
            continue
        columns = [a for a in stage.axes if a in in_right and a not in in_left]
        rows = tuple(a for a in stage.axes if a not in in_right)
        if not columns or has_window(right, stage.reduce_axes):
            continue
        if _is_literal(left) and isinstance(right, Load):  # any layout of the result is as good
            columns.sort(key=lambda axis: ix.stride(right.offset, axis) == 1)
        column = columns[-1]
        in_place = isinstance(right, Load) and ix.stride(right.offset, column) == 1
        if rows or in_place or is_constant(right):  # else a copy would cost more than it saves
            batch = tuple(a for a in stage.axes if a not in rows and a is not column)
            is_wide = column.high + 1 >= _FEWEST_COLUMNS
            # Weights are packed at build time. Literals are coefficients, and are best broadcast.
            is_weight = is_constant(right) and not _is_literal(right)
            merit = is_wide, is_weight, ix.stride(stage.offset, column) == 1
            found.append((merit, Contraction(right, left, rows, column, batch)))
    return max(found, key=lambda entry: entry[0])[1] if found else None


def _is_literal(e: Expr) -> bool:
    return isinstance(e, Load) and isinstance(e.buffer, expr.Table)


def _spelling(e: Expr) -> object:
    """Return what is equal for an operation that is written twice, as in `(a - b) * (a - b)`."""
    return (e.name, e.args, e.dtype) if isinstance(e, Op) else e


def sums_groups(stage: Stage, user: Stage) -> bool:
    """Return whether a stage takes exact sums of packed codes, which its user scales and adds."""
    if user.reduction is None or stage.buffer.dtype != "int32" or not (form := contraction(stage)):
        return False
    is_read = any(load.buffer is stage.buffer for load in expr.loads(user.reduction))
    return is_read and is_packed(form.right)


def reduces_rows(stage: Stage) -> bool:
    """Return whether a stage reduces along contiguous memory, and reads each element once."""
    if stage.reduction is None or contraction(stage):
        return False
    body, last = stage.reduction.body, stage.reduce_axes[-1]
    along = any(ix.stride(load.offset, last) == 1 for load in expr.loads(body))
    return along and not has_window(body, stage.reduce_axes)


def column_lookups(nodes: Iterable[Expr]) -> list[Load]:
    """Return the loads that pick a column of a constant matrix by an index from data."""
    matrices = (e for e in nodes if isinstance(e, Load) and e.buffer.constant)
    return [e for e in matrices if len(e.indices) == 2 and isinstance(e.indices[1], expr.Checked)]

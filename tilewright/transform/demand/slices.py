"""This pass moves slices and gathers of rows up through the stages that compute those rows.

It goes from the last stage to the first. Where all readers of a buffer take the same few rows, its
stage computes only those, and so reads few rows itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.axes import coordinates
from tilewright.ir.expr import Buffer, Checked, Expr, IndexValue, Load, Op
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import sampled
from tilewright.ir.structure import has_window, reduces_rows
from tilewright.transform.demand.flow import Flow, free_axes, has_checks, key_of
from tilewright.transform.demand.ranges import Extreme
from tilewright.transform.demand.restriction import columns, element, restricted, split_as_read

_LARGEST_SHARE = 0.75  # a stage that would keep more of its rows stays whole
_Point: TypeAlias = dict[Any, Dim]  # a value for each axis of a stage


@dataclass(frozen=True)
class _Cut:
    """A cut says which values of one axis are read, by new axes that take its place."""

    axes: Sequence[Axis]
    value: Dim
    locate: Callable[[_Point], Sequence[Dim]]  # gives the new axes' values for one read


def cut_unread_rows(flow: Flow) -> None:
    readers, cut = flow.readers(), set[Buffer]()
    for key in reversed(list(flow.nodes)):
        stage, users = flow.nodes[key], readers[key]
        movable = all(isinstance(flow.nodes[user], Stage | Extreme) for user in users)
        if key is flow.result or not (movable and isinstance(stage, Stage)):
            continue
        if has_checks(stage.value):
            # An index out of range must fail even if its row is dropped, so no reader bounds it.
            if not cut.isdisjoint(users):
                flow.kernels[key] = flow.kernels[key].beside(key.name)
            continue
        while smaller := _cut_once(flow, stage, users):
            for buffer in {load.buffer for load in stage.loads}:
                readers[buffer].remove(stage.buffer)
            for buffer in {load.buffer for load in smaller.loads}:
                readers[buffer].append(smaller.buffer)
            flow.add(smaller, flow.kernels[stage.buffer])
            del flow.nodes[stage.buffer]
            cut.add((stage := smaller).buffer)


def _cut_once(flow: Flow, stage: Stage, users: Sequence[Buffer]) -> Stage | None:
    """Cut one axis of a stage if that pays, and make its readers follow."""
    active = [node for user in users if isinstance(node := flow.nodes[user], Stage)]
    loads = [load for user in active for load in user.loads if load.buffer is stage.buffer]
    if not loads or any(map(_is_whole, loads)):
        return None
    stage = split_as_read(stage, loads)
    points = [at for load in loads if (at := coordinates(stage, load.indices)) is not None]
    is_lazy = any(_may_skip(user.value, stage.buffer) for user in active)
    known = flow.sizes_known_to(stage)
    for axis in _rows(stage) if points else ():
        cut = None if is_lazy else _same_rows(flow, stage, axis, points)
        cut = cut or _enclosing_rows(axis, points, is_lazy)
        if cut and _is_worthwhile(cut, axis, known):
            smaller = restricted(stage, {axis: cut.axes}, {axis: cut.value})
            for user in users:
                flow.nodes[user] = _following(flow.nodes[user], stage, smaller, cut)
            return smaller
    return None


def _following(user: object, stage: Stage, smaller: Stage, cut: _Cut) -> Stage | Extreme:
    def follow(load: Load) -> Load:
        if load.buffer is not stage.buffer:
            return load
        at = coordinates(stage, load.indices) or {}
        return element(smaller, at | dict(zip(cut.axes, cut.locate(at), strict=True)))

    if isinstance(user, Extreme):
        return replace(user, source=smaller.buffer)
    assert isinstance(user, Stage)
    return user.map_loads(follow)


def _is_whole(load: Load) -> bool:
    pairs = zip(load.indices, load.buffer.shape, strict=True)
    return all(n == (i.extent if isinstance(i, Axis) else 1) for i, n in pairs)


def _rows(stage: Stage) -> list[Axis]:
    """Return the axes that may be cut. Vectors and panels of weights stay whole."""
    along = [a for a in stage.axes if ix.stride(stage.offset, a) == 1 and not reduces_rows(stage)]
    return [axis for axis in stage.axes if axis not in {*along, *columns(stage)}]


def _may_skip(value: Expr, buffer: Buffer) -> bool:
    """Return whether a select guards a read of a buffer, whose index may then be out of range."""
    sides = (e.args[1:] for e in expr.nodes(value) if isinstance(e, Op) and e.name == "select")
    return any(load.buffer is buffer for each in sides for load in expr.loads(*each))


def _same_rows(flow: Flow, stage: Stage, axis: Axis, points: Sequence[_Point]) -> _Cut | None:
    """Return the cut where every read has one formula for an axis, such as a stride or a gather."""

    def parts(at: _Point) -> tuple[Expr, list[Axis]]:
        """Return the formula in the stage's other axes, and the reader's axes that it has too."""
        others = {i: a for a, i in at.items() if isinstance(i, Axis) and i.extent == a.extent}
        others = {i: a for i, a in others.items() if a is not axis}
        own = [a for a in free_axes(IndexValue(at[axis])) if a not in others]
        return expr.rewrite(IndexValue(at[axis]), others | dict(zip(own, new, strict=False))), own

    new: list[Axis] = []
    new = [Axis(each.name, each.extent) for each in parts(points[0])[1]]
    found = list(map(parts, points))
    forms = {(key_of(e, [*stage.axes, *new]), tuple(a.extent for a in own)) for e, own in found}
    if len(forms) > 1:
        return None
    formula = found[0][0]
    assert isinstance(formula, IndexValue)
    is_gather = any(isinstance(leaf, Checked) for leaf in ix.leaves(formula.index))
    if not flow.is_light(formula) or (is_gather and has_window(stage.value, stage.reduce_axes)):
        return None
    return _Cut(new, formula.index, lambda at: parts(at)[1])


def _enclosing_rows(axis: Axis, points: Sequence[_Point], is_lazy: bool) -> _Cut | None:
    """Return the cut to one run of rows that holds all that are read."""
    starts, ends = list[Dim](), list[Dim]()
    for index in (at[axis] for at in points):
        moving = [leaf for leaf in ix.leaves(index) if isinstance(leaf, Axis | Checked)]
        steps = {a: ix.stride(index, a) for a in moving if isinstance(a, Axis)}
        if len(steps) < len(moving) or not all(isinstance(step, int) for step in steps.values()):
            return None
        falling = {a: ix.lower(step or 0) < 0 for a, step in steps.items()}
        starts.append(ix.substitute(index, {a: (a.extent - 1) * f for a, f in falling.items()}))
        last = {a: (a.extent - 1) * (not f) for a, f in falling.items()}
        ends.append(ix.substitute(index, last) + 1)
    start, end = reduce(ix.minimum, starts), reduce(ix.maximum, ends)
    if is_lazy:
        start, end = ix.maximum(start, 0), ix.minimum(end, axis.extent)
    size = ix.maximum(end - start, 0)
    if size == 1:
        return _Cut([], start, lambda _: [])
    row = Axis(axis.name, size)
    return _Cut([row], start + row, lambda at: [at[axis] - start])


def _is_worthwhile(cut: _Cut, axis: Axis, known: set[ix.Symbol]) -> bool:
    """Return whether a cut keeps few rows, and needs no size that is bound later than its stage."""
    size = ix.product(each.extent for each in cut.axes)
    used = {*expr.symbols(IndexValue(cut.value)), *ix.leaves(size)}
    if any(leaf not in known and not isinstance(leaf, Axis | Checked) for leaf in used):
        return False
    sizes = sampled(size, axis.extent)
    is_smaller = any(kept <= _LARGEST_SHARE * whole for kept, whole in sizes if whole)
    return size != 0 and is_smaller and all(kept <= whole for kept, whole in sizes)

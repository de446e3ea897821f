"""This rule schedules an opaque stage. Its body stays in order, but its points are independent.

Points that lie side by side in memory run as the lanes of vectors, in blocks that span whole rows
where they can. Other points are interleaved a few at a time, which hides the latency of each.
"""

import math
from dataclasses import replace
from typing import TypeGuard, cast

from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.lockstep import Lockstep
from tilewright.ir.prim import Opaque, PrimFunc
from tilewright.ir.sizes import typical
from tilewright.schedule.cpu import simple
from tilewright.schedule.knobs import Knobs, Space, typical_points
from tilewright.schedule.layout import LINE
from tilewright.schedule.plan import Loop, Nest

# With these knobs a body runs as it is written, for one point after another.
AS_WRITTEN: Knobs = {"lockstep": False, "points.parallel": False}
_BLOCKS = 16, 32, 64, 128, 256, 512, 1024, 4096  # points
_USUAL_BLOCK = 1024  # a page of each row, while a float64 for each point stays in the L1 cache
_INTERLEAVED, _USUALLY_INTERLEAVED = (2, 4, 8), 4
_AHEAD, _USUAL_AHEAD = (0, 256, 512, 2048), 512  # elements by which prefetches lead
_UNKNOWN_TURNS = 1 << 16  # of a loop whose end depends on data


def has_points(func: PrimFunc) -> bool:
    """Return whether a kernel has an opaque stage with several points, and so several schedules."""
    return any(isinstance(stage, Opaque) and stage.axes for stage in func.stages)


def opaque_nests(stage: Opaque, space: Space) -> list[Nest]:
    """Return the nest that fills the result beforehand, if there is one, and that of the body."""
    nests = []
    if stage.initial is not None:
        fill, fixed = simple.merge_contiguous(stage.initial), space.fixed()
        kind = simple.loop_kind(space.within("initial"), fill)
        # Without unrolling, LLVM turns a plain copy into a memcpy, which is faster.
        nests.append(simple.parallelize(simple.map_nest(fill, fixed), kind))
    if all(axis.extent != 0 for axis in stage.axes):
        nests.append(_body_nest(replace(stage, initial=None), space))
    return nests


def _body_nest(stage: Opaque, space: Space) -> Nest:
    if not stage.axes:
        return Nest(stage, ())
    kind = simple.kind_for(space.within("points"), typical_points(stage.axes) * _stores(stage.body))
    stage = _in_memory_order(stage)
    if Lockstep.of(stage.body, stage.axes[-1]) is None or not space.flag("lockstep", True):
        return Nest(stage, tuple(Loop(axis, 1, kind) for axis in stage.axes))
    stage = _merge_contiguous(stage)
    *outer, last = stage.axes
    # Threads get whole rows if there are enough, since a longer run of memory streams faster.
    parts = math.ceil(space.threads / max(typical_points(outer), 1))
    share = typical(last.extent) / parts if parts > 1 and kind is loops.Kind.PARALLEL else math.inf
    if any(ix.stride(e.offset, last) != 1 for e in _results(stage)):
        lanes, step = 1, space.count("interleaved", _INTERLEAVED, min(share, _USUALLY_INTERLEAVED))
    else:
        # Only the widest vectors come with an instruction that scatters.
        has_rows = all(_is_along(e, last) for e in _results(stage))
        is_vector = has_rows or space.flag("scatter", space.float_lanes >= LINE)
        lanes = space.lanes(stage.writes[0].dtype, last.extent) if is_vector else 1
        wanted = min(share, _USUAL_BLOCK)
        step = space.choose("block", _BLOCKS, next(n for n in _BLOCKS if n >= wanted))
        row = min(step, typical(last.extent))
        if lanes > 1 and row >= LINE and (ahead := space.choose("prefetch", _AHEAD, _USUAL_AHEAD)):
            stage = replace(stage, body=_prefetching(stage.body, last, math.ceil(ahead / row)))
    return Nest(stage, (*(Loop(a, 1, kind) for a in outer), Loop(last, step, kind)), last, lanes)


def _in_memory_order(stage: Opaque) -> Opaque:
    """Order the axes so that the results lie closest together along the last one."""

    def distance(axis: Axis) -> float:
        strides = (abs(typical(ix.stride(e.offset, axis) or 0)) for e in _results(stage))
        return min(filter(None, strides), default=math.inf)

    return replace(stage, axes=tuple(sorted(stage.axes, key=distance, reverse=True)))


def _results(stage: Opaque) -> list[Load]:
    return [e for e in _accesses(stage.body) if e.buffer is stage.writes[0]]


def _is_counted(s: loops.Statement) -> TypeGuard[loops.For]:
    """Return whether a statement is a loop whose number of turns does not come from data."""
    return isinstance(s, loops.For) and not expr.children(expr.IndexValue(s.extent))


def _accesses(body: loops.Body) -> list[Load]:
    return expr.loads(*loops.expressions(body))


def _prefetching(body: loops.Body, vector: Axis, turns: int) -> loops.Body:
    """Make each loop of plain stores prefetch the rows that it will reach so many turns later."""

    def visit(s: loops.Statement) -> loops.Statement:
        if _is_counted(s) and all(isinstance(each, loops.Store) for each in s.body):
            # A store's index from data is read early too, so the turn must exist.
            later = {s.var: ix.minimum(s.var + turns, s.extent - 1)}
            targets = [each.target for each in s.body if isinstance(each, loops.Store)]
            direct = (e for e in _accesses(s.body) if not e.checked_values)
            rows = {(e.buffer, e.indices): e for e in (*targets, *direct)}.values()
            moving = (e for e in rows if s.var in expr.symbols(e))
            ahead = (cast(Load, expr.rewrite(e, later)) for e in moving if _is_along(e, vector))
            return replace(s, body=(*(loops.Prefetch(e, level=1) for e in ahead), *s.body))
        return replace(s, body=tuple(map(visit, s.body))) if isinstance(s, loops.Compound) else s

    return tuple(map(visit, body))


def _is_along(load: Load, axis: Axis) -> bool:
    """Return whether neighbours along an axis access neighbours in memory."""
    return ix.stride(load.offset, axis) == 1 and axis not in expr.symbols(*load.checked_values)


def _stores(body: loops.Body) -> int:
    """Estimate how many stores one point makes."""

    def turns(s: loops.Statement) -> int:
        if _is_counted(s):
            return typical(s.extent)
        return _UNKNOWN_TURNS if isinstance(s, loops.For | loops.While) else 1

    return sum(turns(s) * _stores(s.body) if isinstance(s, loops.Compound) else 1 for s in body)


def _merge_contiguous(stage: Opaque) -> Opaque:
    """Merge the inner axes while every access runs straight through them."""
    while len(stage.axes) > 1 and _is_contiguous(stage.body, *stage.axes[-2:]):
        *rest, outer, inner = stage.axes
        merged = Axis(inner.name, outer.extent * inner.extent)
        digits = ix.unflatten(merged, [outer.extent, inner.extent])
        body = _substituted(stage.body, dict(zip((outer, inner), digits, strict=True)))
        stage = replace(stage, axes=(*rest, merged), body=body)
    return stage


def _substituted(body: loops.Body, values: dict[Axis, Dim]) -> loops.Body:
    return loops.map_expressions(body, lambda e: expr.rewrite(e, values))


def _is_contiguous(body: loops.Body, outer: Axis, inner: Axis) -> bool:
    every = expr.nodes(*loops.expressions(body))
    offsets = [e.offset for e in every if isinstance(e, Load)]
    offsets += [i for e in every if not isinstance(e, Load) for i in expr.indices_of(e)]
    strides = ((ix.stride(i, outer), ix.stride(i, inner)) for i in offsets)
    return all(near is not None and far == near * inner.extent for far, near in strides)

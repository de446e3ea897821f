"""Serial nests for stages that have no register tile to speak of: maps and row reductions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from tilewright.ir import axes, expr
from tilewright.ir import index as ix
from tilewright.ir.index import Axis
from tilewright.ir.loops import Kind
from tilewright.ir.prim import Stage
from tilewright.schedule.knobs import Space, typical
from tilewright.schedule.plan import Loop, Nest

# Less work than this, in operations on elements, is done sooner than another thread can join in.
_WORTH_SHARING = 16384
_TASK_ELEMENTS = 2048
_ROWS_AHEAD = 16


def innermost(stage: Stage, among: Sequence[Axis] | None = None) -> Axis | None:
    """The axis along which the stage's stores lie closest together."""

    def distance(axis: Axis) -> int:
        return abs(typical(ix.stride(stage.offset, axis) or 0)) or 1 << 62

    return min(reversed(stage.axes if among is None else among), key=distance, default=None)


def merge_contiguous(stage: Stage) -> Stage:
    """Merge the inner axes while every access runs straight through them."""
    while len(stage.axes) > 1 and axes.contiguous(stage, *stage.axes[-2:]):
        stage = axes.merge(stage, stage.axes[-2:])[0]
    return stage


def is_guarded(stage: Stage, axis: Axis) -> bool:
    guards = (e for e in expr.nodes(stage.value) if isinstance(e, expr.Guard))
    return any(ix.leaves(guard.index) == (axis,) for guard in guards)


def map_nest(stage: Stage, space: Space, unroll: int = 1) -> Nest:
    vector = innermost(stage)
    lanes = space.lanes(stage.buffer.dtype, vector.extent) if vector else 1
    order = sorted(stage.axes, key=lambda axis: axis is vector)
    # A transpose stays on the few lines that one vector reads until it has used them up.
    strided = [e for e in stage.loads if vector and ix.stride(e.offset, vector) not in (0, 1, None)]
    along = [a for a in order if any(ix.stride(e.offset, a) == 1 for e in strided)]
    order.sort(key=lambda axis: axis in along)
    cut = [axis for axis in order if is_guarded(stage, axis)][-2:]
    loops = (Loop(a, lanes * unroll if a is vector else 1, partition=a in cut) for a in order)
    return Nest(stage, tuple(loops), vector, lanes)


def pack_nest(copy: Stage, space: Space) -> Nest:
    """A copy out of rows that lie too far apart for the hardware to fetch them ahead."""
    nest = map_nest(copy, space)
    if len(nest.loops) < 2:
        return nest
    row, along = (loop.axis for loop in nest.loops[-2:])
    # In a transpose the rows are the lanes, so the steps along them take turns to fetch.
    turn = along % nest.lanes if row is nest.vector else 0
    ahead = {row: row + _ROWS_AHEAD + turn, along: along - turn}
    far = (
        e
        for e in copy.loads
        if typical(ix.stride(e.offset, row) or 0) >= 256 and not expr.children(e)
    )
    return replace(
        nest, warm=tuple(e.buffer[[ix.substitute(i, ahead) for i in e.indices]] for e in far)
    )


def row_nest(stage: Stage, space: Space, accumulators: int = 4) -> Nest:
    """A reduction along contiguous memory, split over the lanes of several vectors."""
    assert stage.reduction is not None
    *outer, vector = stage.reduce_axes
    lanes = space.lanes(stage.reduction.dtype, vector.extent)
    loops = (*map(Loop, (*stage.axes, *outer)), Loop(vector, lanes * accumulators))
    return Nest(stage, loops, vector, lanes)


def work(*stages: Stage) -> int:
    def points(stage: Stage) -> int:
        return typical(ix.product(axis.extent for axis in (*stage.axes, *stage.reduce_axes)))

    return sum(points(stage) * (1 + expr.cost(stage.value) // 4) for stage in stages)


def sharing(space: Space, *stages: Stage) -> Kind:
    """Whether these stages are spread over threads."""
    amount = work(*stages)
    shared = amount >= _WORTH_SHARING
    if space.threads > 1 and _WORTH_SHARING // 4 <= amount <= _WORTH_SHARING * 16:
        shared = space.flag("parallel", shared)
    return Kind.PARALLEL if shared else Kind.SERIAL


def spread(nest: Nest, kind: Kind) -> Nest:
    """Share out the outer loops of a serial nest, until the tasks are many and small enough."""
    if kind is Kind.SERIAL:
        return nest
    tasks, outer = 1, list[Loop]()
    for loop in takewhile(lambda loop: loop.axis in nest.stage.axes, nest.loops):
        if tasks >= 64 or any(loop.axis is earlier.axis for earlier in outer):
            break
        step = loop.step
        if (
            loop.axis is nest.vector
            and isinstance(nest.stage, Stage)
            and not nest.stage.reduce_axes
        ):
            step *= max(_TASK_ELEMENTS // step, 1)
        if step < typical(loop.axis.extent):
            outer.append(Loop(loop.axis, step, kind))
            tasks *= -(-typical(loop.axis.extent) // step)
    return replace(nest, loops=(*outer, *nest.loops))

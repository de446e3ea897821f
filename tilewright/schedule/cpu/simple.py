"""This module builds nests for maps and row reductions, and makes any nest parallel."""

from dataclasses import replace
from itertools import takewhile

from tilewright.ir import axes, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Checked
from tilewright.ir.index import Axis
from tilewright.ir.loops import Kind
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.schedule.builder import innermost, moved
from tilewright.schedule.cpu.transposes import interleaved_axis, transposed_axis, transposing_nest
from tilewright.schedule.knobs import Space, typical_points
from tilewright.schedule.lowering.partition import deciding_axes
from tilewright.schedule.plan import Loop, Nest

# Less work than this, in operations on elements, is done sooner than another thread can join in.
_PARALLEL_WORK = 16384
# The bounds that follow were found by measurement.
_PARALLEL_KNOB = range(_PARALLEL_WORK // 4, _PARALLEL_WORK * 16 + 1)  # where a knob decides
_COST_PER_UNIT = 4  # so many instructions count as one more operation on an element
TASKS_PER_THREAD = 4  # enough tasks to even out the threads' loads
_ENOUGH_TASKS = 64  # no further loop is made parallel once there are so many tasks
_TASK_ELEMENTS = 2048  # a task of a map takes so many contiguous elements, to outweigh its overhead
_FAR_STRIDE, _ROWS_AHEAD = 256, 16  # the least stride that is prefetched, and the lead in rows


def merge_contiguous(stage: Stage) -> Stage:
    """Merge the inner axes while every access runs straight through them."""
    while len(stage.axes) > 1 and axes.contiguous(stage, *stage.axes[-2:]):
        stage = axes.merge(stage, stage.axes[-2:])[0]
    return stage


def map_nest(stage: Stage, space: Space, unroll: int = 1) -> Nest:
    """Return the nest of a map. Its loops are cut where its guards change."""
    if across := transposed_axis(stage):
        return _partitioned(transposing_nest(stage, across, space))
    if vector := interleaved_axis(stage):
        lanes = space.lanes(stage.buffer.dtype, vector.extent)
        others = (Loop(axis) for axis in stage.axes if axis not in (vector, innermost(stage)))
        return _partitioned(Nest(stage, (*others, Loop(vector, lanes)), vector, lanes))
    return _plain_nest(stage, space, unroll)


def _plain_nest(stage: Stage, space: Space, unroll: int = 1) -> Nest:
    vector = innermost(stage)
    lanes = space.lanes(stage.buffer.dtype, vector.extent) if vector else 1
    order = sorted(stage.axes, key=lambda axis: axis is vector)
    # A gather loops innermost along its source's rows, to use up the cache lines it has read.
    strided = [e for e in stage.loads if vector and ix.stride(e.offset, vector) not in (0, 1, None)]
    along = [a for a in order if any(ix.stride(e.offset, a) == 1 for e in strided)]
    order.sort(key=lambda axis: axis in along)
    loops = (Loop(a, lanes * unroll if a is vector else 1) for a in order)
    return _partitioned(Nest(stage, tuple(loops), vector, lanes))


def _partitioned(nest: Nest) -> Nest:
    """Cut the two innermost axes that have guards of their own, each in its outermost loop."""
    assert isinstance(nest.stage, Stage)
    guards = (e for e in expr.nodes(nest.stage.value) if isinstance(e, expr.Guard))
    tested = [[s for s in ix.leaves(e.index) if isinstance(s, Axis | Checked)] for e in guards]
    tested += ([axis] for axis in deciding_axes(nest.stage))
    firsts = {loop.axis: loop for loop in reversed(nest.loops)}
    cut = [x for x in nest.loops if firsts[x.axis] is x and [x.axis] in tested][-2:]
    return replace(nest, loops=tuple(replace(x, partition=x in cut) for x in nest.loops))


def pack_nest(copy: Stage, space: Space) -> Nest:
    """Return the nest of a packing copy, with prefetches where its rows lie far apart."""
    nest = _plain_nest(copy, space)
    if len(nest.loops) < 2:
        return nest
    row, along = (loop.axis for loop in nest.loops[-2:])
    # In a transpose each lane reads its own row, so successive iterations prefetch different rows.
    turn = along % nest.lanes if row is nest.vector else 0
    ahead = {row: row + _ROWS_AHEAD + turn, along: along - turn}
    direct = (e for e in copy.loads if not expr.children(e))
    far = (e for e in direct if typical(ix.stride(e.offset, row) or 0) >= _FAR_STRIDE)
    warm = tuple(moved(load, ahead) for load in far)
    return replace(nest, warm=warm)


def row_nest(stage: Stage, space: Space, accumulators: int) -> Nest:
    """Return the nest of a reduction along contiguous memory, over several vectors of sums."""
    assert stage.reduction is not None
    *outer, vector = stage.reduce_axes
    lanes = space.lanes(stage.reduction.dtype, vector.extent)
    loops = (*map(Loop, (*stage.axes, *outer)), Loop(vector, lanes * accumulators))
    return Nest(stage, loops, vector, lanes)


def work(*stages: Stage) -> int:
    """Estimate the operations on elements that some stages take."""
    costs = {stage: 1 + expr.cost(stage.value) // _COST_PER_UNIT for stage in stages}
    return sum(typical_points((*s.axes, *s.reduce_axes)) * cost for s, cost in costs.items())


def loop_kind(space: Space, *stages: Stage) -> Kind:
    """Return the kind of the outer loops of some stages, which is parallel for enough work."""
    return kind_for(space, work(*stages))


def kind_for(space: Space, amount: int) -> Kind:
    """Return the kind of the outer loops for an amount of work, in operations on elements."""
    parallel = amount >= _PARALLEL_WORK
    if space.threads > 1 and amount in _PARALLEL_KNOB:
        parallel = space.flag("parallel", parallel)
    return Kind.PARALLEL if parallel else Kind.SERIAL


def parallelize(nest: Nest, kind: Kind) -> Nest:
    """Make the outer loops of a serial nest parallel, until there are enough tasks."""
    if kind is Kind.SERIAL:
        return nest
    tasks, outer = 1, list[Loop]()
    for loop in takewhile(lambda loop: loop.axis in nest.stage.axes, nest.loops):
        if tasks >= _ENOUGH_TASKS or any(loop.axis is earlier.axis for earlier in outer):
            break
        step = loop.step
        is_map = isinstance(nest.stage, Stage) and not nest.stage.reduce_axes
        if is_map and loop.axis is nest.vector:
            step *= max(_TASK_ELEMENTS // step, 1)
        if step < typical(loop.axis.extent):
            outer.append(Loop(loop.axis, step, kind))
            tasks *= -(-typical(loop.axis.extent) // step)
    return nest.inside(*outer)

"""This module schedules maps whose stores do not run along the same axis as their loads."""

from collections.abc import Sequence
from itertools import pairwise

from tilewright.ir import axes, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Load
from tilewright.ir.index import Axis
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import stride_of
from tilewright.schedule.builder import define, epilogue, inlined, innermost, moved, swapped
from tilewright.schedule.knobs import Space
from tilewright.schedule.lowering.transposition import FEWEST_TRANSPOSED
from tilewright.schedule.plan import Loop, Nest

# These bounds were found by measurement.
_SHORT = FEWEST_TRANSPOSED - 1  # vectors that are so few elements apart are joined by shuffles
_LONG = 16  # an axis of this length fills a vector
_BLOCK_TILES, _USUAL_BLOCK = (2, 4, 16, 64), 16  # the side of a block, in tiles


def transposed_axis(stage: Stage) -> Axis | None:
    """Return the axis that a map's loads run along, if they lie far apart along its stores."""
    vector = innermost(stage)
    if vector is None or typical(vector.extent) <= _SHORT:
        return None
    far = [load for load in stage.loads if _is_far(load, vector)]
    along = (a for a in stage.axes if any(stride_of(load, a) == 1 for load in far))
    return next((axis for axis in along if typical(axis.extent) > _SHORT), None)


def interleaved_axis(stage: Stage) -> Axis | None:
    """Return the axis that a map's vectors should run along, if its last is too short for them."""
    last = innermost(stage)
    if last is None or not isinstance(last.extent, int) or last.extent > _SHORT:
        return None
    for axis in stage.axes:
        if axis is not last and ix.stride(stage.offset, axis) == last.extent:
            is_near = not any(_is_far(load, axis) for load in stage.loads)
            return axis if is_near and typical(axis.extent) >= _LONG else None
    return None


def _is_far(load: Load, axis: Axis) -> bool:
    stride = stride_of(load, axis)
    return stride is None or abs(typical(stride)) > _SHORT


def with_long_axes(stage: Stage) -> Stage:
    """Merge a map's axes where that lets it transpose or interleave, or do so in fuller tiles."""
    merged = stage
    while pair := next((p for p in pairwise(merged.axes) if axes.contiguous(merged, *p)), None):
        merged = axes.merge(merged, pair)[0]
    if transposed_axis(merged) or interleaved_axis(merged):
        return merged
    # The loads of a transpose go one row at a time, so they can afford to divide this axis.
    last = merged.axes[-2:]
    if len(last) == 2 and ix.stride(merged.offset, last[0]) == last[1].extent:
        joined = axes.merge(merged, last)[0]
        if typical(last[1].extent) <= _SHORT and transposed_axis(joined):
            return joined
    return stage


def transposing_nest(stage: Stage, across: Axis, space: Space) -> Nest:
    """Return a nest that takes square tiles, in blocks whose pages stay in the TLB."""
    vector = innermost(stage)
    assert vector is not None
    types = {stage.buffer.dtype, *(e.dtype for e in stage.loads if stride_of(e, across) == 1)}
    lanes = min(space.fixed().lanes(t, axis.extent) for t in types for axis in (vector, across))
    inner, outer = (vector, across) if space.flag("along_stores", True) else (across, vector)
    side = lanes * space.choose("block", _BLOCK_TILES, _USUAL_BLOCK)
    others = (Loop(axis) for axis in stage.axes if axis not in (vector, across))
    loops = *others, Loop(outer, side), Loop(inner, side), Loop(outer, lanes), Loop(inner, lanes)
    # The hardware does not follow so many streams, and each store that misses holds up the next.
    lead = lanes * space.choose("lead", (0, 1, 2, 4), 2)
    far = (e for e in stage.loads if stride_of(e, across) == 1 and _is_far(e, vector))
    is_ahead = 0 < lead < typical(inner.extent)
    streams = [stage.read, *(e for e in far if not e.checked_values)] * is_ahead
    warm = tuple(moved(load, {inner: inner + lead}) for load in streams)
    return Nest(stage, loops, vector, lanes, warm=warm, prefetch_level=1, transposed=across)


def reordered(
    stage: Stage, load: Load, last: int, producers: Sequence[Stage]
) -> tuple[Stage, Stage]:
    """Return a copy of what a load reads, with one dimension moved last, and the stage on it."""
    at = te.grid(load.buffer.shape)[1]
    grid = {d: axis for d, axis in enumerate(at) if isinstance(axis, Axis)}
    dims = sorted(grid, key=lambda d: d == last)
    value = inlined(load.buffer[at], [s for s in producers if s.buffer is load.buffer])
    copy = define("reordered", [grid[d] for d in dims], value, at_run_time=True)
    return copy, swapped(stage, load, copy.buffer[[load.indices[d] for d in dims]])


def staged(stage: Stage, vector: Axis) -> tuple[Stage, Stage]:
    """Split a reduction that would store its vectors lane by lane.

    The first stage stores its results along `vector`, and the second transposes and finishes them.
    """
    assert stage.reduction is not None
    order = sorted(stage.axes, key=lambda axis: axis is vector)
    sums = define("staged", order, stage.reduction, at_run_time=True)
    return sums, Stage(stage.buffer, stage.axes, stage.store, epilogue(stage.value, sums.read))

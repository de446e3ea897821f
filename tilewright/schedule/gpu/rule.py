"""The GPU rule: cuts a kernel's stages into launches, each by its structure.

What one launch leaves for the next is in scratch memory. So attention is three launches: the
scores, the softmax of their rows, and the second product.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.prim import Stage, reads
from tilewright.schedule.draft import Draft, inlined, still_read
from tilewright.schedule.gpu.contraction import contraction_launches, tileable
from tilewright.schedule.gpu.plan import GpuSchedule, Launch
from tilewright.schedule.gpu.pointwise import pointwise
from tilewright.schedule.gpu.rows import Gathering, is_row_reduction, rows_launch
from tilewright.schedule.knobs import Space


def schedule_on_gpu(draft: Draft, stages: Sequence[Stage], space: Space) -> GpuSchedule:
    launches: list[Launch] = []
    left, delays = _without_padding(stages, draft), list[float]()
    while left:
        own = space.within(f"launch{len(launches)}") if launches else space
        if form := tileable(left[0]):
            product, delay = contraction_launches(left.pop(0), form, own, draft)
            launches, delays = launches + product, [*delays, delay]
        elif gathering := _gather(left):
            del left[: len(gathering.members)]
            wanted = {*draft.func.outputs, *(buffer for stage in left for buffer in reads(stage))}
            launches.append(rows_launch(gathering, wanted, own))
        else:
            launches.append(pointwise(left.pop(0), own, draft))
    prepared, delay = tuple(draft.prepared), max(delays, default=1)
    return GpuSchedule(draft.func, tuple(launches), prepared, draft.layouts, delay)


def _without_padding(stages: Sequence[Stage], draft: Draft) -> list[Stage]:
    """A stage that only moves data is folded into its readers. One without points is dropped."""
    outputs = draft.func.outputs
    moves = [s for s in stages if expr.is_movement(s.value) and s.buffer not in outputs]
    folded = [replace(s, value=inlined(s.value, moves)) for s in stages]
    results = [stage for stage in folded if stage.buffer in outputs]
    kept = {*results, *still_read(folded, *results)}
    return [s for s in folded if s in kept and all(axis.extent != 0 for axis in s.axes)]


def _gather(stages: Sequence[Stage]) -> Gathering | None:
    """As many of the first stages as share the rows of the next reduction, if they include it."""
    first = next((n for n, stage in enumerate(stages) if stage.reduction is not None), None)
    if first is None or not is_row_reduction(stages[first]):
        return None
    gathering = Gathering(ix.product(axis.extent for axis in stages[first].axes))
    for stage in stages:
        if not gathering.admit(stage):
            break
    return gathering if len(gathering.members) > first else None

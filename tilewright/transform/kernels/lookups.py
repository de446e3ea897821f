"""This pass prepares the stages that sample a tensor, once fusion has settled their layouts.

Where the results' innermost axis shares its places, as channels do, each tap can read a run of
memory. The source is then transposed if it is stored otherwise, and few taps need only one pass.
"""

import itertools

from tilewright.ir import index as ix
from tilewright.ir import loops
from tilewright.ir.expr import Load
from tilewright.ir.lookups import Lookup, lookup, places_of, with_source_transposed
from tilewright.ir.prim import AnyStage, Opaque, Stage, reads
from tilewright.ir.sizes import typical
from tilewright.transform.kernels.dataflow import Dataflow

_Kernel = list[AnyStage]
_MOST_TAPS = 4  # so many contiguous taps cost less than to store and load a tensor between passes


def prepare_lookups(flow: Dataflow, kernels: list[_Kernel]) -> list[_Kernel]:
    prepared: list[_Kernel] = []
    for kernel in kernels:
        stages: _Kernel = []
        for stage in _merged(flow, kernel):
            if moved := _transposed(stage):
                copy, stage = moved
                flow.origins[copy.buffer] = flow.origins[stage.writes[0]]
                stages.append(copy)
            stages.append(stage)
        prepared += _with_sources_apart(stages)
    return prepared


def _with_sources_apart(kernel: _Kernel) -> list[_Kernel]:
    """Give a sampled tensor a kernel of its own, unless the rule for sampling will compute it.

    Any of its elements may be read, so other rules would compute all of it for each block.
    """
    if lookup(kernel[-1]):
        return [kernel]
    needed = {load.buffer for stage in kernel for load in _clamped_loads(stage)}
    needed.update(found.source for stage in kernel if (found := lookup(stage)))
    first: _Kernel = []
    for stage in reversed(kernel[:-1]):
        if stage.writes[0] in needed:
            first.insert(0, stage)
            needed.update(reads(stage))
    return [part for part in (first, [stage for stage in kernel if stage not in first]) if part]


def _merged(flow: Dataflow, kernel: _Kernel) -> _Kernel:
    """Inline each lookup into another that alone reads it, where one pass is faster than two."""
    stages = list(kernel)
    for position in range(len(stages) - 1):
        first, result = lookup(stages[position]), stages[position].writes[0]
        readers = [n for n, stage in enumerate(stages) if result in reads(stage)]
        second = lookup(stages[readers[0]]) if len(readers) == 1 else None
        if first and second and second.source is result and (both := _in_one_pass(first, second)):
            flow.origins[both.buffer] = flow.origins[result] + flow.origins[both.buffer]
            stages[readers[0]] = both
    read = {buffer for stage in stages for buffer in reads(stage)}
    inlined = {buffer for stage in kernel for buffer in reads(stage)} - read
    return [stage for stage in stages if stage.writes[0] not in inlined]


def _in_one_pass(first: Lookup, second: Lookup) -> Stage | None:
    is_map = first.stage.is_plain and not (first.stage.reduce_axes or second.stage.reduce_axes)
    taps = first.taps * second.taps
    if not is_map or first.can_fail or taps > _MOST_TAPS:
        return None
    if not (both := lookup(second.stage.inline(first.stage))):
        return None
    shrinks = taps * second.points <= first.points
    # Results that need transposing anyway can be transposed last, unless they grow much.
    reads_runs = any(map(both.runs_along, both.wide)) and second.points <= 2 * first.points
    return both.stage if shrinks or reads_runs or both.shares_innermost else None


def _transposed(stage: AnyStage) -> tuple[Stage, AnyStage] | None:
    """Return a transposed copy of the source and the stage on it, if enough is read to gain."""
    if isinstance(stage, Opaque):
        return _transposed_for_lanes(stage)
    if not ((found := lookup(stage)) and found.shares_innermost):
        return None
    channel = found.shared[-1]
    if found.runs_along(channel) or found.points * found.taps < found.source_size:
        return None
    return with_source_transposed(stage, found.loads[0], channel)


def _transposed_for_lanes(stage: Opaque) -> tuple[Stage, Opaque] | None:
    """Transpose a source that an opaque stage samples in vectors whose lanes lie far apart."""
    each = (s for s in loops.statements(stage.body) if isinstance(s, loops.For))
    lanes = [loop.var for loop in each if loop.kind is loops.Kind.VECTOR]
    taps = _clamped_loads(stage)
    read = typical(ix.product(stage.writes[0].shape)) * len(taps)
    for load, lane in itertools.product(taps, lanes):
        is_strided = lane in ix.leaves(*load.indices) and ix.stride(load.offset, lane) != 1
        if is_strided and read >= typical(ix.product(load.buffer.shape)):
            return with_source_transposed(stage, load, lane)
    return None


def _clamped_loads(stage: AnyStage) -> list[Load]:
    return [load for load in stage.loads if any(index.is_clamped for index in places_of(load))]

"""This module lists the CPU's rule for each structure of kernel."""

from collections.abc import Sequence

from tilewright.ir.narrow_attention import parts_of
from tilewright.ir.prim import Stage
from tilewright.schedule.builder import ScheduleBuilder
from tilewright.schedule.cpu.attention import schedule_key_blocks
from tilewright.schedule.cpu.contraction import (
    has_costly_image,
    has_other_terms,
    is_channels_first,
    is_long_filter,
    is_narrow_or_unbounded,
    schedule_contraction,
)
from tilewright.schedule.cpu.decoding import schedule_decoding
from tilewright.schedule.cpu.groups import schedule_groups
from tilewright.schedule.cpu.narrow_attention import NarrowKeyBlocks
from tilewright.schedule.cpu.opaque import has_points, opaque_nests
from tilewright.schedule.cpu.rows import (
    choose_instruction,
    is_reordered,
    schedule_rows,
    serial_nests,
)
from tilewright.schedule.cpu.sampling import schedule_sampling
from tilewright.schedule.cpu.simple import loop_kind, parallelize
from tilewright.schedule.cpu.stencil import has_single_filter, is_unusual, schedule_stencil
from tilewright.schedule.cpu.streaming import has_costly_pass
from tilewright.schedule.knobs import Space
from tilewright.schedule.plan import Nest, Schedule
from tilewright.schedule.rules import Rule, Structure


def _stage_by_stage(builder: ScheduleBuilder, stages: Sequence[Stage], space: Space) -> Schedule:
    nests: list[Nest] = []
    instruction = choose_instruction(builder, stages, space)
    space = space.within(instruction.name) if instruction else space
    for number, stage in enumerate(builder.func.stages):
        if isinstance(stage, Stage):
            own = space.within(f"part{number}")
            serial = serial_nests(builder, [stage], own, instruction)
            nests += [parallelize(nest, loop_kind(own, stage)) for nest in serial]
        else:
            nests += opaque_nests(stage, space)
    return builder.finish(*nests)


def _attention(builder: ScheduleBuilder, stages: Sequence[Stage], space: Space) -> Schedule:
    if builder.func.narrow and (parts := parts_of(builder.func)):
        return NarrowKeyBlocks.schedule(builder, parts, stages, space)
    special = (rule(builder, stages, space) for rule in (schedule_decoding, schedule_key_blocks))
    return next(filter(None, special), None) or schedule_rows(builder, stages, space)


RULES = {
    Structure.CONTRACTION: Rule(
        "contraction",
        1,
        schedule_contraction,
        [
            is_long_filter,
            is_channels_first,
            has_other_terms,
            is_narrow_or_unbounded,
            has_costly_image,
        ],
    ),
    Structure.GROUPS: Rule("groups", 1, schedule_groups),
    Structure.STENCIL: Rule("stencil", 1, schedule_stencil, [has_single_filter, is_unusual]),
    Structure.SAMPLING: Rule("sampling", 1, schedule_sampling),
    Structure.ATTENTION: Rule("attention", 1, _attention),
    Structure.ROWS: Rule("rows", 1, schedule_rows, [is_reordered, has_costly_pass]),
    Structure.ELEMENTWISE: Rule("elementwise", 1, schedule_rows, [is_reordered]),
    Structure.STAGES: Rule("stages", 1, _stage_by_stage, [has_points]),
}

"""The GPU rule cuts a kernel's stages into launches, each according to its structure.

What one launch leaves for the next is in scratch memory. So on the ordinary cores, attention is
three launches: the scores, the softmax of their rows, and the second product.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.attention import attention_of
from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.matrix import Instruction
from tilewright.ir.prim import PrimFunc, Stage, reads
from tilewright.schedule.builder import ScheduleBuilder, inlined, still_read
from tilewright.schedule.cpu.instructions import choose_algorithm
from tilewright.schedule.gpu.attention import attention_instruction, attention_launch
from tilewright.schedule.gpu.contraction import contraction_launches, instruction_for, tileable
from tilewright.schedule.gpu.plan import GpuSchedule, Launch
from tilewright.schedule.gpu.pointwise import pointwise
from tilewright.schedule.gpu.rows import RowGroup, is_row_reduction, rows_launch
from tilewright.schedule.knobs import DIRECT, Space
from tilewright.schedule.rules import Rule, Structure


def schedule_on_gpu(builder: ScheduleBuilder, stages: Sequence[Stage], space: Space) -> GpuSchedule:
    func = builder.func
    # Tensor cores take operands as they are stored, so stages that widen are inlined for them too.
    narrow = _folded(stages, func, lambda e: expr.is_movement(expr.unwidened(e)))
    attention = None if space.settings.is_strict else attention_of(narrow, func.outputs)
    fused = attention and attention_instruction(attention, space)
    takers = {stage: instruction_for(stage, space, func.exact) for stage in narrow}
    instruction = fused or next(filter(None, takers.values()), None)
    # With no cost, the tensor cores always rank before the ordinary ones.
    if instruction is None or choose_algorithm(space, {instruction.name: 0}) == DIRECT:
        launches = _launches(_folded(stages, func, expr.is_movement), {}, space, builder)
    elif attention and fused:
        last = attention_launch(attention, fused, space.within(fused.name))
        launches = [*_launches(attention.earlier, {}, space.fixed(), builder, last.reads), last]
    else:
        taken = {stage: row for stage, row in takers.items() if row is instruction}
        launches = _launches(narrow, taken, space.within(instruction.name), builder)
    return GpuSchedule(func, tuple(launches), prepared=builder.prepared, layouts=builder.layouts)


def _launches(
    stages: Sequence[Stage],
    instructions: Mapping[Stage, Instruction],
    space: Space,
    builder: ScheduleBuilder,
    read_later: Sequence[Buffer] = (),
) -> list[Launch]:
    launches, left = list[Launch](), [*stages]
    while left:
        own = space.within(f"launch{len(launches)}") if launches else space
        if form := tileable(left[0]):
            stage = left.pop(0)
            launches += contraction_launches(stage, form, instructions.get(stage), own, builder)
        elif group := _row_group(left):
            del left[: len(group.members)]
            wanted = {*builder.func.outputs, *read_later, *(b for s in left for b in reads(s))}
            launches.append(rows_launch(group, wanted, own))
        else:
            launches.append(pointwise(left.pop(0), own, builder))
    return launches


# One function serves every structure, but each structure has its own name and version.
RULES = {structure: Rule(f"gpu-{structure}", 1, schedule_on_gpu) for structure in Structure}
RULES[Structure.ATTENTION] = replace(RULES[Structure.ATTENTION], version=2)


def _folded(
    stages: Sequence[Stage], func: PrimFunc, only_moves: Callable[[Expr], bool]
) -> list[Stage]:
    """Inline stages that only move data into their readers, and drop stages with no points."""
    outputs = func.outputs
    moves = [s for s in stages if only_moves(s.value) and s.buffer not in outputs]
    folded = [replace(s, value=inlined(s.value, moves)) for s in stages]
    results = [stage for stage in folded if stage.buffer in outputs]
    kept = {*results, *still_read(folded, *results)}
    return [s for s in folded if s in kept and all(axis.extent != 0 for axis in s.axes)]


def _row_group(stages: Sequence[Stage]) -> RowGroup | None:
    """Group the leading stages on the next reduction's rows. Return None if it cannot join them."""
    first = next((n for n, stage in enumerate(stages) if stage.reduction is not None), None)
    if first is None or not is_row_reduction(stages[first]):
        return None
    group = RowGroup(ix.product(axis.extent for axis in stages[first].axes))
    for stage in stages:
        if not group.admit(stage):
            break
    return group if len(group.members) > first else None

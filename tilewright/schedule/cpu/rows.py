"""This rule schedules stages that work row by row: maps, norms, softmax and attention.

The last stage is cut into blocks of rows, and every other stage computes just what one block
reads. So the scores of attention exist only for a few rows at a time.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import axes, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import Axis, Symbol
from tilewright.ir.matrix import INSTRUCTIONS, Instruction
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import column_lookups, contraction, reduces_rows, stride_of
from tilewright.schedule.builder import (
    ScheduleBuilder,
    define,
    inlined,
    innermost,
    still_read,
    sum_of_products,
    swapped,
)
from tilewright.schedule.cpu import simple, streaming
from tilewright.schedule.cpu.instructions import choose_algorithm, instruction_costs, takes
from tilewright.schedule.cpu.product import Product, block, choose_tile, shared_panel
from tilewright.schedule.cpu.simple import TASKS_PER_THREAD, loop_kind, parallelize
from tilewright.schedule.cpu.stencil import schedule_stencil, stencil_nest
from tilewright.schedule.cpu.transposes import interleaved_axis, transposed_axis, with_long_axes
from tilewright.schedule.cpu.windows import activations
from tilewright.schedule.knobs import Space, part_counts, typical_points
from tilewright.schedule.layout import Layout
from tilewright.schedule.lowering.region import Range, regions, whole_ranges
from tilewright.schedule.plan import Loop, Nest, Schedule, compute_at

_USUAL_ROWS = 12  # a product's register tile is ranked for the default block of rows
# A row of up to so many elements is short: in a kernel's only reduction, and among several.
_SHORT_WINDOW, _SHORT_ROW, _FEWEST_SHORT_ROWS = 8, 4, 12
_MOST_ROW_PARTS = 8  # each part computes again what its rows share, such as packed keys


def schedule_rows(builder: ScheduleBuilder, stages: Sequence[Stage], space: Space) -> Schedule:
    stages = [_with_long_rows(stage, builder.func) for stage in stages]
    if _is_across(stages[-1], _SHORT_WINDOW) and all(s.reduction is None for s in stages[:-1]):
        return schedule_stencil(builder, stages, space)
    kind, stages = loop_kind(space, *stages), list(map(_longest_row_last, stages))
    if len(stages) == 1 and stages[0].reduction is None:
        stages = [with_long_axes(simple.merge_contiguous(stages[0]))]
    instruction = choose_instruction(builder, stages, space)
    space = space.within(instruction.name) if instruction else space
    *producers, root = serial_nests(builder, stages, space, instruction)
    follows, form = _followed_axes(root, producers), contraction(stages[-1])
    # A tile's axis is innermost, so that its rows share the packed operands or are transposed.
    tiled = form.rows[-1:] if form else (root.transposed,)
    shared = sorted(
        (axis for axis in root.stage.axes if any(axis in f for f in follows)),
        key=lambda axis: (axis in tiled, -sum(axis in f for f in follows)),
    )
    if not shared:
        return builder.finish(*(parallelize(nest, kind) for nest in (*producers, root)))

    # A producer is computed inside as many of the shared axes as it follows, from the outermost.
    depths = [next((d for d, a in enumerate(shared) if a not in f), len(shared)) for f in follows]
    placed = list(zip(producers, depths, strict=True))
    first = [nest for nest, depth in placed if depth == 0]
    per_task = [nest for nest, depth in placed if 0 < depth < len(shared)]
    per_block = [nest for nest, depth in placed if depth == len(shared)]

    *batch, row = shared
    if any(contraction(stage) for stage in stages):
        usual = _usual_rows(instruction)
        size = rows = space.choose("rows", (usual // 2, usual, 2 * usual, 4 * usual), usual)
    elif row is root.transposed:
        size = rows = root.lanes
    elif any(_runs_across_rows(nest) for nest in per_block):
        size = rows = space.float_lanes * space.choose("vectors", (1, 2, 4, 8), 4)
    elif costly := streaming.costly_pass(stages):
        length = typical_points(axis for axis in stages[-1].axes if axis not in shared)
        size = rows = space.count("rows", (1, 2, 4, 8), min(streaming.BLOCK_ELEMENTS / length, 4))
        if space.flag("prefetch", True):
            place = builder.func, stages[-1], row, rows
            per_block = [
                streaming.prefetching(n, *place) if n.stage is costly else n for n in per_block
            ]
    else:
        size = rows = space.choose("rows", (1, 2, 4, 8), 4)
    if per_task:
        tasks = typical_points(batch)
        wanted = 1 if tasks % space.threads == 0 else TASKS_PER_THREAD * space.threads / tasks
        parts = space.count("row_parts", part_counts(_MOST_ROW_PARTS), wanted)
        size = block(row.extent, parts, rows)
    outer = compute_at([*(Loop(axis, 1, kind) for axis in batch), Loop(row, size, kind)], *per_task)
    nest = root.inside(*outer, Loop(row, rows, producers=tuple(per_block)))
    return builder.finish(*(parallelize(early, kind) for early in first), nest)


def _runs_across_rows(nest: Nest) -> bool:
    return isinstance(nest.stage, Stage) and nest.vector is interleaved_axis(nest.stage) is not None


def _with_long_rows(stage: Stage, func: PrimFunc) -> Stage:
    """Merge the last axes of a reduction of inputs, while it runs straight through them."""
    if stage.reduction is None or not reduces_rows(stage):
        return stage
    if any(load.buffer not in func.inputs for load in expr.loads(stage.reduction)):
        return stage
    while len(stage.reduce_axes) > 1 and axes.contiguous(stage, *stage.reduce_axes[-2:]):
        stage = axes.merge(stage, stage.reduce_axes[-2:])[0]
    return stage


def _is_across(stage: Stage, most: int) -> bool:
    """Return whether vectors should run across a reduction's rows, as for those of up to `most`."""
    if not reduces_rows(stage) or not (across := innermost(stage)):
        return False
    depth = stage.reduce_axes[-1]
    length = depth.high + 1
    if length <= most and typical(across.extent) >= min(_FEWEST_SHORT_ROWS, 2 * length):
        return True
    # Only a small operand may lie along the sum, as the weights of a weighted sum of rows do.
    largest = max(activations(stage), key=_points_read, default=None)
    return largest is not None and stride_of(largest, across) == 1 != stride_of(largest, depth)


def _points_read(load: Load) -> int:
    return typical_points(axis for axis in expr.symbols(load) if isinstance(axis, Axis))


def is_reordered(func: PrimFunc) -> bool:
    """Return whether a kernel transposes or interleaves a map, or has short or merged rows."""
    stages = [stage for stage in func.stages if isinstance(stage, Stage)]
    maps = (with_long_axes(stage) for stage in stages if stage.reduction is None)
    is_moved = any(transposed_axis(stage) or interleaved_axis(stage) for stage in maps)
    is_merged = any(_with_long_rows(stage, func) is not stage for stage in stages)
    return is_moved or is_merged or any(_is_across(stage, _SHORT_WINDOW) for stage in stages)


def choose_instruction(
    builder: ScheduleBuilder, stages: Sequence[Stage], space: Space
) -> Instruction | None:
    """Choose one matrix instruction, or none, to share among the products of a kernel."""
    costs = instruction_costs(stages, space, builder.func.exact)
    return INSTRUCTIONS.get(choose_algorithm(space, costs)) if costs else None


def _longest_row_last(stage: Stage) -> Stage:
    """Order a product's axes so that its tiles span queries, and not the heads that share keys."""
    if (form := contraction(stage)) is None or len(form.rows) < 2:
        return stage
    longest = max(reversed(form.rows), key=lambda axis: typical(axis.extent))
    order = [axis for axis in stage.axes if axis is not longest]
    order.insert(stage.axes.index(form.rows[-1]), longest)
    return replace(stage, axes=tuple(order))


def _usual_rows(instruction: Instruction | None) -> int:
    return 2 * instruction.rows if instruction and instruction.tiles else _USUAL_ROWS


def serial_nests(
    builder: ScheduleBuilder, stages: Sequence[Stage], space: Space, instruction: Instruction | None
) -> list[Nest]:
    """Return a nest for each stage, by its structure, and for the packing that products need."""
    nests: list[Nest] = []
    for number, stage in enumerate(stages):
        own = space.within(f"stage{number}")
        earlier = [s for s in stages[:number] if s.buffer not in builder.func.outputs]
        stage = _scaled_afterwards(stage, earlier)
        if builder.func.shares_layout:
            stage = _with_shared_tables(stage, builder, space)
        if stage.reduction is None:
            knobs = own if len(stages) == 1 and transposed_axis(stage) else own.fixed()
            nests.append(simple.map_nest(stage, knobs, space.choose("unroll", (1, 2, 4), 4)))
        elif form := contraction(stage):
            rows = ix.minimum(form.rows[-1].extent, _usual_rows(instruction)) if form.rows else 1
            fits = instruction and takes(instruction, stage, space, builder.func.exact)
            used = instruction if fits else None
            tile = choose_tile(own, stage.reduction.dtype, rows, form.column, used)
            nest, copies = Product(stage, form, tile, {}, used).nest(own, builder, earlier)
            nests += [*(simple.pack_nest(copy, own.fixed()) for copy in copies), nest]
        elif reduces_rows(stage) and not _is_across(stage, _SHORT_ROW):
            accumulators = space.choose("accumulators", (2, 4, 8), 4)
            nests.append(simple.row_nest(stage, own.fixed(), accumulators))
        else:
            nests.append(stencil_nest(stage, own, builder))
    made = [nest.stage for nest in nests if isinstance(nest.stage, Stage)]
    results = [stage for stage in made if stage.buffer in builder.func.outputs] or made[-1:]
    kept = [*results, *still_read(made, *results)]
    return [nest for nest in nests if nest.stage in kept]


def _with_shared_tables(stage: Stage, builder: ScheduleBuilder, space: Space) -> Stage:
    """Make a lookup read the panels of the product that shares its table, which is stored once."""

    def in_panels(load: Load) -> Load:
        if not column_lookups([load]):
            return load
        grid = [Axis("i", extent) for extent in load.buffer.shape]
        copy = define("packed", grid, load.buffer[grid])
        panel = shared_panel(space, load.buffer.shape[1])
        builder.pack(copy, Layout(((1, panel), (0, 1), (1, 1))))
        return copy.buffer[load.indices]

    return stage.map_loads(in_panels) if any(map(expr.children, stage.loads)) else stage


def _scaled_afterwards(stage: Stage, producers: Sequence[Stage]) -> Stage:
    """Scale a product's few results instead of its many terms, which saves softmax a pass."""
    form, total = sum_of_products(stage), stage.reduction
    if form is None or total is None:
        return stage
    source = [s for s in producers if isinstance(form.left, Load) and s.buffer is form.left.buffer]
    left = inlined(form.left, source)
    if isinstance(left, Op) and left.name == "mul":
        term, factor = left.args
        if isinstance(term, Load) and not set(expr.symbols(factor)) & set(total.axes):
            return swapped(stage, total, expr.swap(total, form.left, term) * factor)
    return stage


def _followed_axes(root: Nest, producers: Sequence[Nest]) -> list[set[Axis]]:
    """Return, for each producer, the root's axes along which the region read from it moves."""
    assert isinstance(root.stage, Stage)
    stages = [nest.stage for nest in producers if isinstance(nest.stage, Stage)]
    follows: list[set[Axis]] = [set() for _ in stages]
    for axis in root.stage.axes:
        if axis is not root.vector:
            probe = Symbol("probe", 0, axis.high)
            ranges = whole_ranges(root.stage) | {axis: Range.of(probe, 1)}
            needed = regions(root.stage.loads, ranges, stages)
            for stage, followed in zip(stages, follows, strict=True):
                if probe in ix.leaves(*(r.start for r in needed[stage.buffer])):
                    followed.add(axis)
    return follows

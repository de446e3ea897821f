"""The rule for stages that work row by row: maps, normalisations, softmax and attention.

The last stage is cut into blocks of rows, and every other stage computes just what one block
reads. So the scores of attention exist only for a few rows at a time.
"""

from collections.abc import Sequence

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, Load, Op
from tilewright.ir.index import Axis, Symbol
from tilewright.ir.prim import Stage
from tilewright.ir.structure import contraction, reduces_rows
from tilewright.schedule.draft import Draft, inlined, still_read, swapped
from tilewright.schedule.knobs import Space, ladder, typical
from tilewright.schedule.plan import Loop, Nest, Schedule, computing
from tilewright.schedule.product import Product, block, choose_tile
from tilewright.schedule.region import Range, regions, whole_ranges
from tilewright.schedule.simple import (
    map_nest,
    merge_contiguous,
    pack_nest,
    row_nest,
    sharing,
    spread,
)
from tilewright.schedule.stencil import stencil_nest


def schedule_rows(draft: Draft, stages: Sequence[Stage], space: Space) -> Schedule:
    kind = sharing(space, *stages)
    if len(stages) == 1 and stages[0].reduction is None:
        stages = [merge_contiguous(stages[0])]
    *producers, root = serial_nests(draft, stages, space)
    follows = _followed_axes(root, producers)
    shared = sorted(
        (axis for axis in root.stage.axes if any(axis in f for f in follows)),
        key=lambda axis: -sum(axis in f for f in follows),
    )
    if not shared:
        return draft.finish(*(spread(nest, kind) for nest in (*producers, root)))

    # A producer is computed inside as many of the shared axes as it follows, from the outermost.
    depths = [next((d for d, a in enumerate(shared) if a not in f), len(shared)) for f in follows]
    first = [nest for nest, depth in zip(producers, depths, strict=True) if depth == 0]
    per_task = [
        nest for nest, depth in zip(producers, depths, strict=True) if 0 < depth < len(shared)
    ]
    per_block = [
        nest for nest, depth in zip(producers, depths, strict=True) if depth == len(shared)
    ]

    *batch, row = shared
    has_tiles = any(contraction(stage) for stage in stages)
    rows = (
        space.choose("rows", (6, 12, 24, 48), 12)
        if has_tiles
        else space.choose("rows", (1, 2, 4, 8), 4)
    )
    size = rows
    if per_task:
        tasks = typical(ix.product(axis.extent for axis in batch))
        wanted = 1 if tasks % space.threads == 0 else 4 * space.threads / tasks
        size = block(row.extent, space.count("row_parts", ladder(8), wanted), rows)
    outer = computing([*(Loop(axis, 1, kind) for axis in batch), Loop(row, size, kind)], *per_task)
    nest = root.inside(*outer, Loop(row, rows, producers=tuple(per_block)))
    return draft.finish(*(spread(early, kind) for early in first), nest)


def serial_nests(draft: Draft, stages: Sequence[Stage], space: Space) -> list[Nest]:
    """A nest for each stage, by its structure, and for the packing that contractions need."""
    nests: list[Nest] = []
    for number, stage in enumerate(stages):
        own = space.within(f"stage{number}")
        earlier = [s for s in stages[:number] if s.buffer not in draft.func.outputs]
        stage = _scaled_afterwards(stage, earlier)
        if stage.reduction is None:
            nests.append(map_nest(stage, own.fixed(), space.choose("unroll", (1, 2, 4), 4)))
        elif form := contraction(stage):
            rows = ix.minimum(form.rows[-1].extent, 12) if form.rows else 1
            tile = choose_tile(own, stage.reduction.dtype, rows, form.column)
            nest, copies = Product(stage, form, tile, {}).nest(own, draft, earlier)
            nests += [*(pack_nest(copy, own.fixed()) for copy in copies), nest]
        elif reduces_rows(stage):
            nests.append(row_nest(stage, own.fixed(), space.choose("accumulators", (2, 4, 8), 4)))
        else:
            nests.append(stencil_nest(stage, own, draft))
    made = [nest.stage for nest in nests if isinstance(nest.stage, Stage)]
    results = [stage for stage in made if stage.buffer in draft.func.outputs] or made[-1:]
    kept = [*results, *still_read(made, *results)]
    return [nest for nest in nests if nest.stage in kept]


def _scaled_afterwards(stage: Stage, producers: Sequence[Stage]) -> Stage:
    """Scale a product's few results instead of its many terms, which saves softmax a pass."""
    form, total = contraction(stage), stage.reduction
    if form is None or total is None or total.combine != "add" or not _is_product(total.body):
        return stage
    source = [s for s in producers if isinstance(form.left, Load) and s.buffer is form.left.buffer]
    left = inlined(form.left, source)
    if isinstance(left, Op) and _is_product(left):
        term, factor = left.args
        if isinstance(term, Load) and not set(expr.symbols(factor)) & set(total.axes):
            return swapped(stage, total, expr.swap(total, form.left, term) * factor)
    return stage


def _is_product(e: Expr) -> bool:
    return isinstance(e, Op) and e.name == "mul"


def _followed_axes(root: Nest, producers: Sequence[Nest]) -> list[set[Axis]]:
    """For each producer, the axes of the root along which the part that is read of it moves."""
    assert isinstance(root.stage, Stage)
    stages = [nest.stage for nest in producers if isinstance(nest.stage, Stage)]
    follows: list[set[Axis]] = [set() for _ in stages]
    for axis in root.stage.axes:
        if axis is not root.vector:
            probe = Symbol("probe", 0, axis.high)
            needed = regions(
                root.stage, whole_ranges(root.stage) | {axis: Range.of(probe, 1)}, stages
            )
            for stage, followed in zip(stages, follows, strict=True):
                if probe in ix.leaves(*(r.start for r in needed[stage.buffer])):
                    followed.add(axis)
    return follows

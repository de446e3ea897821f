"""This module chooses how a contraction runs on a GPU, always as a batch of matrix products.

A convolution's left matrix is never made: its elements are gathered as they are staged.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer
from tilewright.ir.index import Axis
from tilewright.ir.loops import For
from tilewright.ir.matrix import Instruction
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction, contraction, is_constant
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import (
    ScheduleBuilder,
    define,
    epilogue,
    reindexed,
    substituted,
    sum_of_products,
)
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.plan import Launch, gpu_of
from tilewright.schedule.gpu.pointwise import pointwise
from tilewright.schedule.gpu.product import Matmul, tiled_product
from tilewright.schedule.gpu.tensor_product import tensor_product
from tilewright.schedule.gpu.tiles import (
    LONGEST_SUM,
    Tiles,
    WarpTiles,
    estimated_cycles,
    fitting,
    tensor_instruction,
    warp_tiles,
)
from tilewright.schedule.knobs import Space
from tilewright.schedule.layout import Layout

_DEPTHS = (8, 16, 32)  # the terms of the sum that one slice in shared memory may hold
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the options for splitting the sum (split-K)
_SHORTEST_PART = 64  # a part of a split sum holds two of the deepest slices at least
_MOST_TILES = 12  # the search gets so many of the tiles that the cost model ranks best
_WIDE_TILE = 8  # a thread with so many columns has few registers left for deep slices
_PER_SLICE, _STAGES = (2, 4), (2, 3, 4, 6)  # instructions along one slice, and slices in the ring
T = TypeVar("T", Tiles, WarpTiles)


def tileable(stage: Stage) -> Contraction | None:
    """Return the contraction if it can be tiled. Only a sum of products may have padded slices."""
    form, reduction = contraction(stage), stage.reduction
    if form is None or reduction is None:
        return None
    depth = ix.product(axis.extent for axis in reduction.axes)
    words = all(itemsize(e.dtype) == 4 for e in (form.left, form.right, reduction))
    whole = sum_of_products(stage) or depth % max(_DEPTHS) == 0
    is_wide = form.column.high + 1 >= plan.VECTOR
    return form if words and whole and ix.lower(depth) > 0 and is_wide else None


def instruction_for(stage: Stage, space: Space, exact: bool) -> Instruction | None:
    """Return the tensor cores' instruction for a product. `exact` rules out split operands."""
    form, total = tileable(stage), stage.reduction
    if form is None or total is None or not sum_of_products(stage):
        return None
    depth = ix.product(axis.extent for axis in total.axes)
    types = expr.unwidened(form.left).dtype, expr.unwidened(form.right).dtype
    row = tensor_instruction(*types, space.target)
    if row is None or row.total != total.dtype or (exact and row.left == "float32"):
        return None
    may_round = not space.settings.is_strict and ix.upper(depth) <= LONGEST_SUM
    return row if row.is_exact or may_round else None


def contraction_launches(
    stage: Stage,
    form: Contraction,
    instruction: Instruction | None,
    space: Space,
    builder: ScheduleBuilder,
) -> list[Launch]:
    """Return the launch of a product, and one that adds up the parts if its sum is split."""
    product, gpu = _as_matmul(stage, form), gpu_of(space)
    depth = typical(product.k.extent)
    if instruction:
        warps, parts = _choose_tiles(warp_tiles(instruction, depth), product, space)
        steps, stages = space.choose("steps", _PER_SLICE, 4), space.choose("stages", _STAGES, 3)
        warps = replace(warps, steps=steps, stages=stages).within(gpu)
        left, right = map(expr.unwidened, (product.left, product.right))
        product = _packed(replace(product, left=left, right=right), [(1, 1), (0, 1)], builder)
        launch = partial(_launch, "TensorProduct", tensor_product, warps)
    else:
        tiles, parts = _choose_tiles(fitting(gpu), product, space)
        is_deep = tiles.own_columns < _WIDE_TILE and depth > max(_DEPTHS)
        tiles = replace(tiles, depth=space.choose("depth", _DEPTHS, 16 if is_deep else 8))
        while not tiles.fits(gpu):
            tiles = replace(tiles, depth=tiles.depth // 2)
        product = _packed(product, [(1, tiles.columns), (0, 1), (1, 1)], builder)
        launch = partial(_launch, "Product", tiled_product, tiles)
    if parts == 1:
        return [launch(product)]
    partials, adding = _split_k(product, parts)
    return [launch(partials), pointwise(adding, space.fixed(), builder)]


def _launch(kind: str, lower: Callable[..., For], tiles: object, product: Matmul) -> Launch:
    read = [load.buffer for load in expr.loads(product.left, product.right, product.result.value)]
    loops = partial(lower, product, tiles)
    return Launch(kind, (tiles, product.k.high), read, product.result.writes, loops)


def _as_matmul(stage: Stage, form: Contraction) -> Matmul:
    reduction = stage.reduction
    assert reduction is not None
    groups = form.batch, form.rows, [form.column], reduction.axes
    merges = list(map(plan.merged, ("batch", "row", "column", "k"), groups))
    *axes, k = (axis for axis, _ in merges)
    at = {old: new for _, values in merges for old, new in values.items()}
    left, right = (expr.rewrite(operand, at) for operand in (form.left, form.right))
    a, b, total = (Buffer("hole", (), e.dtype) for e in (left, right, reduction))
    term = expr.swap(expr.swap(reduction.body, form.right, b[()]), form.left, a[()])
    result = reindexed(replace(stage, value=epilogue(stage.value, total[()])), axes, at)
    return Matmul(result, k, left, right, term, reduction.combine, (a, b, total))


def _choose_tiles(options: Iterable[T], product: Matmul, space: Space) -> tuple[T, int]:
    """Choose tiles and the parts of the sum, by default those that the cost model ranks best."""
    sizes = [max(typical(axis.extent), 1) for axis in (*product.result.axes, product.k)]
    even = [n for n in _PARTS[1:] if product.k.extent % (n * max(_DEPTHS)) == 0]
    cuts = [1] + [n for n in even if sizes[-1] >= _SHORTEST_PART * n]
    times = {t: {n: estimated_cycles(t, gpu_of(space), sizes, n) for n in cuts} for t in options}
    ranked = sorted(times, key=lambda t: min(times[t].values()))[:_MOST_TILES]
    named = {f"{t.rows}x{t.columns}-{t.own_rows}x{t.own_columns}": t for t in ranked}
    tiles = space.pick("tiles", named)
    return tiles, space.choose("depth_parts", cuts, min(cuts, key=times[tiles].__getitem__))


def _packed(product: Matmul, levels: Sequence[tuple[int, int]], builder: ScheduleBuilder) -> Matmul:
    """Make a product read a constant right operand from a copy, in these levels of k × column."""
    (batch, _, column), right = product.result.axes, product.right
    axes = *[batch] * (batch in expr.symbols(right)), product.k, column
    if not (is_constant(right) and all(isinstance(axis.extent, int) for axis in axes)):
        return product
    copy, n = define("packed", axes, right), len(axes) - 2
    builder.pack(copy, Layout((*[(0, 1)] * n, *((n + d, block) for d, block in levels))))
    return replace(product, right=copy.read, is_packed=True)


def _split_k(product: Matmul, parts: int) -> tuple[Matmul, Stage]:
    """Split the sum, to fill a GPU with few tiles. Return the parts' product and their total."""
    result, (batch, row, column), total = product.result, product.result.axes, product.holes[-1]
    item, k = Axis("batch", batch.extent * parts), Axis("k", product.k.extent // parts)
    at = {batch: item // parts, product.k: item % parts * k.extent + k}
    sums = define("partial", [item, row, column], total[()], at_run_time=True)
    left, right = (expr.rewrite(operand, at) for operand in (product.left, product.right))
    part = Axis("part", parts)
    whole = te.reduce(product.combine, [part], sums.buffer[batch * parts + part, row, column])
    adding = replace(result, value=substituted(result.value, {total: whole}))
    return replace(product, result=sums, k=k, left=left, right=right), adding

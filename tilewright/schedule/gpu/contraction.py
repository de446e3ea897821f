"""This module chooses how a contraction runs on a GPU, always as a batch of matrix products.

A convolution's left matrix is never made: its elements are gathered as they are staged.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Op
from tilewright.ir.index import Axis
from tilewright.ir.matrix import Instruction
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction, contraction, is_constant
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import ScheduleBuilder, define
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.plan import gpu_of
from tilewright.schedule.gpu.pointwise import pointwise
from tilewright.schedule.gpu.product import Matmul, Product
from tilewright.schedule.gpu.tensor_product import TensorProduct
from tilewright.schedule.gpu.tiles import (
    LONGEST_SUM,
    Tiles,
    WarpTiles,
    fitting,
    tensor_instruction,
    warp_tiles,
)
from tilewright.schedule.knobs import Space
from tilewright.schedule.layout import Layout

_DEPTHS = (8, 16, 32)  # the steps of the sum that one slice in shared memory may hold
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the options for splitting the sum (split-K)
_SHORTEST_PART = 64  # a part of a split sum holds two of the deepest slices at least
_MOST_TILES = 12  # the search gets so many of the tiles that the cost model ranks best
_WIDE_TILE = 8  # a thread with so many columns has few registers left for deep slices
_STEPS, _STAGES = (2, 4), (2, 3, 4, 6)  # instructions along one slice, and slices in the pipeline
T = TypeVar("T", Tiles, WarpTiles)
P = TypeVar("P", bound=Matmul)


def tileable(stage: Stage) -> Contraction | None:
    """Return the contraction if it can be tiled. Only a sum of products may have padded slices."""
    form, reduction = contraction(stage), stage.reduction
    if form is None or reduction is None:
        return None
    depth = ix.product(axis.extent for axis in reduction.axes)
    words = all(itemsize(e.dtype) == 4 for e in (form.left, form.right, reduction))
    whole = _is_sum_of_products(reduction, form) or depth % max(_DEPTHS) == 0
    is_wide = form.column.high + 1 >= plan.VECTOR
    return form if words and whole and ix.lower(depth) > 0 and is_wide else None


def _is_sum_of_products(reduction: expr.Reduce, form: Contraction) -> bool:
    body = reduction.body
    multiplies = isinstance(body, Op) and body.name == "mul"
    direct = set(expr.children(body)) == {form.left, form.right}
    return reduction.combine == "add" and multiplies and direct


def instruction_for(stage: Stage, space: Space, exact: bool) -> Instruction | None:
    """Return the tensor cores' instruction for a product. `exact` rules out split operands."""
    form, total = tileable(stage), stage.reduction
    if form is None or total is None or not _is_sum_of_products(total, form):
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
) -> list[plan.Launch]:
    whole = _as_matmul(stage, form)
    sizes = [max(typical(axis.extent), 1) for axis in (*whole.result.axes, whole.k)]
    even = (n for n in _PARTS[1:] if whole.k.extent % (n * max(_DEPTHS)) == 0)
    cuts = [1, *(n for n in even if sizes[-1] >= _SHORTEST_PART * n)]
    product: Product | TensorProduct
    if instruction:
        product, parts = _on_tensor_cores(whole, instruction, sizes, cuts, space, builder)
    else:
        product, parts = _on_ordinary_cores(whole, sizes, cuts, space, builder)
    if parts == 1:
        return [product]
    partials, adding = _split_k(product, parts)
    return [partials, pointwise(adding, space.fixed(), builder)]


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
    result = plan.reindexed(stage, axes, at, plan.epilogue(stage.value, total[()]))
    return Matmul(result, k, left, right, term, reduction.combine, (a, b, total))


def _choose_tiles(
    options: Iterable[T], sizes: Sequence[int], cuts: Sequence[int], space: Space
) -> tuple[T, int]:
    """Choose tiles and the parts of the sum, by default those that the cost model ranks best."""
    times = {t: {n: t.cycles(gpu_of(space), sizes, n) for n in cuts} for t in options}
    ranked = sorted(times, key=lambda t: min(times[t].values()))[:_MOST_TILES]
    names = {str(tiles): tiles for tiles in ranked}
    tiles = names[space.choose("tiles", list(names), next(iter(names)))]
    return tiles, space.choose("depth_parts", cuts, min(cuts, key=times[tiles].__getitem__))


def _on_ordinary_cores(
    whole: Matmul, sizes: Sequence[int], cuts: Sequence[int], space: Space, builder: ScheduleBuilder
) -> tuple[Product, int]:
    tiles, parts = _choose_tiles(fitting(gpu_of(space)), sizes, cuts, space)
    is_deep = tiles.own_columns < _WIDE_TILE and sizes[-1] > max(_DEPTHS)
    depth = space.choose("depth", _DEPTHS, 16 if is_deep else 8)
    while not replace(tiles, depth=depth).fits(gpu_of(space)):
        depth //= 2
    packed = _packed(whole, whole.right, [(1, tiles.columns), (0, 1), (1, 1)], builder)
    whole = replace(whole, right=whole.right if packed is None else packed)
    tiles = replace(tiles, depth=depth)
    return Product(**vars(whole), tiles=tiles, packed=packed is not None), parts


def _on_tensor_cores(
    whole: Matmul,
    instruction: Instruction,
    sizes: Sequence[int],
    cuts: Sequence[int],
    space: Space,
    builder: ScheduleBuilder,
) -> tuple[TensorProduct, int]:
    tiles, parts = _choose_tiles(warp_tiles(instruction, sizes[-1]), sizes, cuts, space)
    steps, stages = space.choose("steps", _STEPS, 4), space.choose("stages", _STAGES, 3)
    tiles = replace(tiles, steps=steps, stages=stages).within(gpu_of(space))
    left, right = map(expr.unwidened, (whole.left, whole.right))
    packed = _packed(whole, right, [(1, 1), (0, 1)], builder)
    whole = replace(whole, left=left, right=right if packed is None else packed)
    return TensorProduct(**vars(whole), tiles=tiles), parts


def _packed(
    whole: Matmul, right: Expr, levels: Sequence[tuple[int, int]], builder: ScheduleBuilder
) -> Expr | None:
    """Return a constant operand as read from a copy, laid out by these levels of k × column."""
    batch, _, column = whole.result.axes
    axes = *[batch] * (batch in expr.symbols(right)), whole.k, column
    if not (is_constant(right) and all(isinstance(axis.extent, int) for axis in axes)):
        return None
    copy, n = define("packed", axes, right), len(axes) - 2
    builder.pack(copy, Layout((*[(0, 1)] * n, *((n + d, block) for d, block in levels))))
    return copy.buffer[copy.axes]


def _split_k(product: P, parts: int) -> tuple[P, Stage]:
    """Split the sum, for when tiles are too few to fill a GPU. Return the parts and their total."""
    result, (batch, row, column), total = product.result, product.result.axes, product.holes[-1]
    item, k = Axis("batch", batch.extent * parts), Axis("k", product.k.extent // parts)
    at = {batch: item // parts, product.k: item % parts * k.extent + k}
    partial = define("partial", [item, row, column], total[()])
    partial = replace(partial, buffer=replace(partial.buffer, constant=False))
    left, right = (expr.rewrite(operand, at) for operand in (product.left, product.right))
    part = Axis("part", parts)
    whole = te.reduce(product.combine, [part], partial.buffer[batch * parts + part, row, column])
    adding = replace(result, value=plan.substituted(result.value, {total: whole}))
    return replace(product, result=partial, k=k, left=left, right=right), adding

"""Chooses how a contraction runs. Every one is taken as a batch of matrix products.

A convolution's left matrix is never made: its elements are gathered as they are staged.
"""

from dataclasses import replace

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Op
from tilewright.ir.index import Axis
from tilewright.ir.prim import Stage
from tilewright.ir.structure import Contraction, contraction, is_constant
from tilewright.ir.types import itemsize
from tilewright.schedule.draft import Draft, define
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.pointwise import pointwise
from tilewright.schedule.gpu.product import Product
from tilewright.schedule.gpu.tiles import fitting
from tilewright.schedule.knobs import Space, typical
from tilewright.schedule.layout import Layout
from tilewright.target import Gpu

_DEPTHS = (8, 16, 32)
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_TILES = 12


def tileable(stage: Stage) -> Contraction | None:
    """A sum of products may be padded with zeros. Any other must fill its slices."""
    form, reduction = contraction(stage), stage.reduction
    if form is None or reduction is None:
        return None
    depth = ix.product(axis.extent for axis in reduction.axes)
    words = all(itemsize(e.dtype) == 4 for e in (form.left, form.right, reduction))
    whole = _is_sum_of_products(reduction, form) or depth % max(_DEPTHS) == 0
    return form if words and whole and ix.lower(depth) > 0 and form.column.high >= 3 else None


def _is_sum_of_products(reduction: expr.Reduce, form: Contraction) -> bool:
    body = reduction.body
    multiplies = isinstance(body, Op) and body.name in ("mul", "dot2")
    direct = set(expr.children(body)) == {form.left, form.right}
    return reduction.combine == "add" and multiplies and direct


def contraction_launches(
    stage: Stage, form: Contraction, space: Space, draft: Draft
) -> tuple[list[plan.Launch], float]:
    """And how much slower than with the best tiles they should be."""
    gpu, reduction = space.target, stage.reduction
    assert isinstance(gpu, Gpu) and reduction is not None
    groups = form.batch, form.rows, [form.column], reduction.axes
    merges = list(map(plan.merged, ("batch", "row", "column", "k"), groups))
    batch, row, column, k = axes = [axis for axis, _ in merges]
    at = {old: new for _, values in merges for old, new in values.items()}

    sizes = [max(typical(axis.extent), 1) for axis in axes]
    cuts = [n for n in _PARTS if n == 1 or (k.extent % (n * 32) == 0 and sizes[-1] >= 64 * n)]
    times = {t: {n: t.cycles(gpu, sizes, n) for n in cuts} for t in fitting(gpu)}
    ranked = sorted(times, key=lambda t: min(times[t].values()))[:_MOST_TILES]
    names = {str(tiles): tiles for tiles in ranked}
    tiles = names[space.choose("tiles", list(names), next(iter(names)))]
    parts = space.choose("depth_parts", cuts, min(cuts, key=times[tiles].__getitem__))
    delay = times[tiles][parts] / min(times[ranked[0]].values())
    depth = space.choose("depth", _DEPTHS, 16 if tiles.own_columns < 8 and sizes[-1] > 32 else 8)
    while not replace(tiles, depth=depth).fits(gpu):
        depth //= 2
    tiles = replace(tiles, depth=depth)

    left, right = (expr.rewrite(operand, at) for operand in (form.left, form.right))
    if packed := is_constant(right):
        own = [batch] * (batch in expr.symbols(right))
        if packed := all(isinstance(axis.extent, int) for axis in (*own, k, column)):
            copy, n = define("packed", [*own, k, column], right), len(own)
            levels = *[(0, 1)] * n, (n + 1, tiles.columns), (n, 1), (n + 1, 1)
            draft.pack(copy, Layout(levels))
            right = copy.buffer[copy.axes]
    a, b, total = (Buffer("hole", (), e.dtype) for e in (left, right, reduction))
    term = expr.swap(expr.swap(reduction.body, form.right, b[()]), form.left, a[()])
    result = plan.over(stage, (batch, row, column), at, plan.epilogue(stage.value, total[()]))
    product = Product(result, k, left, right, term, reduction.combine, (a, b, total), tiles, packed)
    if parts == 1:
        return [product], delay
    partials, adding = _in_parts(product, parts)
    return [partials, pointwise(adding, space.fixed(), draft)], delay


def _in_parts(product: Product, parts: int) -> tuple[Product, Stage]:
    """Too few tiles to fill a GPU: each part of the sum is an item of a larger batch."""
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

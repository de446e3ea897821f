"""One level of Strassen's algorithm takes seven products of halves in the place of eight.

The halves are pairs of neighbouring rows, and halves of the depth and of the columns. Powers of two
first scale them to one size, which is exact, so each result errs in proportion to its own row and
column. Rows are never paired across the leading axis, which is taken for the batch.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tilewright.base.target import Target
from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, Table
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction
from tilewright.schedule.algorithms import magnitudes
from tilewright.schedule.algorithms.bilinear import Algorithm, Bilinear, Pass, relative_cost
from tilewright.schedule.algorithms.magnitudes import inverse
from tilewright.schedule.builder import define, inlined

# Each product's coefficients for the quarters 11, 12, 21 and 22: of the left matrix, of the right
# one, and of the result that it is added to.
_PRODUCTS = (
    ((1, 0, 0, 1), (1, 0, 0, 1), (1, 0, 0, 1)),
    ((0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 1, -1)),
    ((1, 0, 0, 0), (0, 1, 0, -1), (0, 1, 0, 1)),
    ((0, 0, 0, 1), (-1, 0, 1, 0), (1, 0, 1, 0)),
    ((1, 1, 0, 0), (0, 0, 0, 1), (-1, 1, 0, 0)),
    ((-1, 0, 1, 0), (1, 1, 0, 0), (0, 0, 0, 1)),
    ((0, 1, 0, -1), (0, 0, 1, 1), (1, 0, 0, 0)),
)
# Each quarter of the right matrix, in terms of its seven sums.
_RECOVERY = np.array(
    [(0, 1, 0, 0, 0, 0, 0), (0, 0, 1, 0, 1, 0, 0), (0, 1, 0, 1, 0, 0, 0), (0, 0, 0, 0, 1, 0, 0)],
    float,
)
_SMALLEST = 128  # with less depth or fewer columns, the additions outweigh what is saved
_ADDITIONS = 12  # the measured cost of encoding or decoding one point, in multiply-adds
_MOST_COST = 1.05  # the search is offered Strassen only below this relative cost


def offers(
    stage: Stage, form: Contraction, producers: Sequence[Stage], target: Target
) -> Iterator[Algorithm]:
    paired = [axis for axis in form.rows if axis is not stage.store[0]]
    if len(stage.reduce_axes) != 1 or not paired:
        return
    depth, columns = stage.reduce_axes[0].extent, form.column.extent
    if not isinstance(depth, int) or depth % 2 or min(depth, typical(columns)) < _SMALLEST:
        return
    tiles = ix.product(_tile_counts(form, paired))
    cost = relative_cost(target, stage, tiles, 7, depth // 2, typical(columns) // 2, _ADDITIONS)
    if cost < _MOST_COST:
        yield Algorithm("strassen", cost, partial(_rewrite, stage, form, paired, producers))


def _tile_counts(form: Contraction, paired: Sequence[Axis]) -> list[Dim]:
    apart = [axis.extent for axis in form.rows if axis not in paired]
    return [*apart, ix.ceil_div(ix.product(axis.extent for axis in paired), 2)]


def _rewrite(
    stage: Stage, form: Contraction, paired: Sequence[Axis], producers: Sequence[Stage]
) -> Bilinear:
    (k,), n = stage.reduce_axes, form.column
    counts = _tile_counts(form, paired)
    tile, point = Axis("tile", ix.product(counts)), Axis("point", 7)
    depth, column = Axis("k", k.extent // 2), Axis("column", ix.ceil_div(n.extent, 2))
    row_half, depth_half, column_half = (Axis("half", 2) for _ in range(3))
    coefficients = np.array(_PRODUCTS, float).reshape(7, 3, 2, 2)
    left, right, result = (Table(name, coefficients[:, i]) for i, name in enumerate("ABC"))

    *items, pair = ix.unflatten(tile, counts)
    extents = [axis.extent for axis in paired]
    at: dict[Axis, Dim] = dict(zip((a for a in form.rows if a not in paired), items, strict=True))
    at |= zip(paired, ix.unflatten(pair * 2 + row_half, extents), strict=True)
    at |= {k: depth_half * depth.extent + depth, n: column_half * column.extent + column}

    def quarter(operand: Expr, edge: Axis) -> Expr:
        """Return an operand in terms of halves, with zeros where an odd extent ends."""
        present = expr.inside([at[edge]], [edge.extent])
        return expr.select(present, expr.rewrite(inlined(operand, producers), at), 0)

    def transformed(name: str, axes: list[Axis], over: list[Axis], term: Expr) -> Stage:
        return define(name, axes, te.reduce("add", over, term))

    def scales(name: str, axes: list[Axis], over: list[Axis], value: Expr) -> Stage:
        return define(name, axes, magnitudes.scale(magnitudes.largest(over, value)))

    depths, columns, rows = [depth_half, depth], [column_half, column], [tile, row_half]
    weight = quarter(form.right, n)
    by_column = scales("column_scales", columns, depths, weight)
    # A column that is not finite is left out. Its scale then makes its own results NaN.
    weight = expr.select(by_column.read < math.inf, weight * inverse(by_column.read), 0)
    even = define("even", [*depths, *columns], weight)
    by_depth = scales("depth_scales", depths, columns, even.read)
    term = right[point, depth_half, column_half] * even.read * inverse(by_depth.read)
    weights = transformed("weights", [point, depth, column], [depth_half, column_half], term)

    element = quarter(form.left, paired[0]) * by_depth.read
    by_row = scales("row_scales", rows, depths, element)
    factors = define("row_factors", rows, inverse(by_row.read))
    term = left[point, row_half, depth_half] * (element * factors.read)
    encoded = transformed("encoded", [tile, point, depth], [row_half, depth_half], term)
    product = transformed("product", [tile, point, column], [depth], encoded.read * weights.read)
    sums = te.reduce("add", [point], result[point, row_half, column_half] * product.read)
    decoded = define("decoded", [*rows, *columns], sums * by_column.read * by_row.read)

    term = Table("R", _RECOVERY.reshape(2, 2, 7))[depth_half, column_half, point] * weights.read
    plain = transformed("plain", [depth, depth_half, *columns], [point], term)
    sums = te.reduce("add", depths, element * plain.read)
    direct = define("direct", decoded.axes, sums * by_column.read)
    return Bilinear(
        prepare=[by_column, even, by_depth, weights],
        measure=[by_row, factors],
        encode=[Pass(encoded)],
        product=product,
        judge=magnitudes.hazards(by_row, magnitudes.INFINITE),
        decode=[Pass(decoded)],
        recover=[Pass(plain)],
        direct=direct,
    ).with_epilogue(stage, at, producers)

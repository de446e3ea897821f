"""This module schedules a contraction as dot products, with vectors along its sum.

That suits a product with a short side, whose larger operand already lies along the sum. Few
columns would leave most lanes idle, and few rows would not pay for transposing the right operand.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import Axis
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction, has_window, is_constant, stride_of
from tilewright.ir.types import is_float
from tilewright.schedule.builder import ScheduleBuilder, define, still_read, swapped
from tilewright.schedule.cpu.simple import loop_kind, map_nest, parallelize
from tilewright.schedule.knobs import Space, typical_points
from tilewright.schedule.layout import Layout
from tilewright.schedule.plan import Loop, Nest, Schedule

# These costs, in cycles for one vector, were found by measurement.
_DOT_TERM, _TERM, _LONE_TERM = 0.7, 0.5, 0.8  # a tile of one vector loads once for each term
_ACROSS_LANES, _TRANSPOSING = 8, 8
_MARGIN = 0.8  # dot products are the default if they cost less by this factor
_SLOWEST = 2  # the search gets them up to this relative cost
_MOST_KEPT = 1 << 16  # elements; a larger operand may not stay in the cache
_MOST_SHORT, _MOST_LONG = 4, 8  # the sides of a tile


class Dots(NamedTuple):
    """One operand is read once, where it lies. The other is small, and is kept in the cache."""

    streamed: Expr
    kept: Expr
    long: Axis  # of the streamed operand
    short: Axis  # of the kept operand
    cost: float  # as a fraction of the usual schedule's


def offer(stage: Stage, form: Contraction, lanes: int) -> Dots | None:
    """Return how a contraction would run as dot products, if it can."""
    depth = stage.reduce_axes[-1]
    if not form.rows or not is_float(form.right.dtype) or has_window(form.left, stage.reduce_axes):
        return None
    if any(load.checked_values for load in stage.loads):
        return None
    rows, columns = max(typical_points(form.rows), 1), max(typical(form.column.extent), 1)
    long, short, streamed, kept = form.rows[-1], form.column, form.left, form.right
    if rows < columns:
        long, short, streamed, kept = short, long, kept, streamed
    size = max(typical(depth.extent), 1)
    terms = size * max(typical_points(stage.reduce_axes[:-1]), 1)
    if is_constant(streamed) or not lies_along(streamed, depth):
        return None
    vectors = -(-columns // lanes)
    usual = rows * vectors * terms * (_TERM if vectors > 1 else _LONE_TERM)
    if not is_constant(form.right) and lies_along(form.right, depth):
        usual += vectors * terms * _TRANSPOSING
    own = rows * columns * (terms / size * -(-size // lanes) * _DOT_TERM + _ACROSS_LANES)
    fits = min(rows, columns) * terms <= _MOST_KEPT
    return (
        Dots(streamed, kept, long, short, own / usual) if fits and own <= _SLOWEST * usual else None
    )


def gains(dots: Dots | None, rivals: Iterable[float] = ()) -> bool:
    """Return whether dot products beat the usual schedule, and others of these relative costs."""
    return dots is not None and dots.cost <= min([_MARGIN, *rivals])


def lies_along(operand: Expr, depth: Axis) -> bool:
    strides = {stride_of(load, depth) for load in expr.loads(operand)}
    return 1 in strides and strides <= {0, 1}


def schedule(
    builder: ScheduleBuilder, producers: Sequence[Stage], stage: Stage, dots: Dots, space: Space
) -> Schedule:
    (*taps, depth), copies = stage.reduce_axes, list[Stage]()
    if not lies_along(dots.kept, depth):
        used = expr.symbols(dots.kept)
        copy = define("packed", [*(a for a in (*stage.axes, *taps) if a in used), depth], dots.kept)
        copies = builder.pack(copy, Layout.dense(len(copy.axes)))
        stage = swapped(stage, dots.kept, copy.read)
    sums, side = space.target.registers // 2, max(typical(dots.short.extent), 1)
    height = space.count(
        "short", range(1, min(side, _MOST_SHORT) + 1), side / -(-side // _MOST_SHORT)
    )
    width = space.count(
        "long", (1, 2, 4, 8), min(1 << (sums // height).bit_length() - 1, _MOST_LONG)
    )
    assert stage.reduction is not None
    lanes = space.lanes(stage.reduction.dtype, depth.extent)
    # The streamed operand's axes go outside, so that its rows are still in L1 for later tiles.
    steps, outer = {dots.long: width, dots.short: height, depth: lanes}, expr.symbols(dots.streamed)
    order = sorted(stage.axes, key=lambda axis: (axis not in outer, axis in steps))
    loops = tuple(Loop(axis, steps.get(axis, 1)) for axis in (*order, *taps, depth))
    before = (map_nest(each, space.fixed()) for each in still_read([*producers, *copies], stage))
    kind = loop_kind(space, stage)
    nests = *before, Nest(stage, loops, depth, lanes)
    return builder.finish(*(parallelize(nest, kind) for nest in nests))

"""Resizes one axis at a time, through tables of taps that fold when the sizes are fixed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.frontend.emitter import Emitter, dtype_of, shape_of
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.sampling import TAPS, clamp, tap_weight
from tilewright.ops.shapes import require

PLAIN_DENOMINATOR = 1024  # a scale with one up to this gives a size that algebra can work with
_WIDEST_REACH = 256  # taps on each side, which bounds the size of the tables
ROUNDING: dict[str, Callable[[Expr], Expr]] = {
    "floor": lambda at: apply("floor", at),
    "ceil": lambda at: apply("ceil", at),
    "round_prefer_floor": lambda at: apply("ceil", at - 0.5),
    "round_prefer_ceil": lambda at: apply("floor", at + 0.5),
}


@dataclass(frozen=True)
class Filter:
    mode: str  # nearest, linear or cubic
    rounding: str = "floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False

    def apply(
        self,
        emit: Emitter,
        x: Value,
        axis: int,
        at: Value,
        shrink: float = 1,
        actual: Value | None = None,
    ) -> Value:
        """Sample an axis at these places. A `shrink` below 1 widens the filter.

        If only the run can tell its value, that is `actual`, and `shrink` is its lower bound.
        """
        last = emit.number(shape_of(x)[axis] - 1)

        def clipped(places: Value) -> Value:
            return emit.map(lambda i, n: clamp(te.cast(i, "int64"), 0, n), places, last)

        if self.mode == "nearest":
            picks = clipped(emit.map(ROUNDING[self.rounding], at))
            return emit(movement.gather(x, picks, axis=axis))
        require("float" in dtype_of(x), f"Only floats can be interpolated, not {dtype_of(x)}.")
        reach, at = math.ceil(TAPS[self.mode] // 2 / shrink), emit.unsqueeze(at, 1)
        require(reach <= _WIDEST_REACH, "The filter is too wide. Shrink the image in two steps.")
        offsets = emit.number(emit.arange(2 * reach), "float64")
        taps = emit.map(lambda at, k: apply("floor", at) + k + (1 - reach), at, offsets)

        def weight(tap: Expr, at: Expr, last: Expr, k: Expr | float = shrink) -> Expr:
            full = tap_weight(self.mode, (tap - at) * k, self.cubic_a)
            inside = apply("and", tap >= 0, tap <= te.cast(last, "float64"))
            return select(inside, full, 0) if self.exclude_outside else full

        weights = emit.map(weight, taps, at, last, *filter(None, [actual]))
        totals = emit(reductions.reduce(weights, combine="add", axes=(1,)))
        weights = emit(ew.divide(weights, totals))
        return emit(movement.resample(x, clipped(taps), emit.cast(weights, dtype_of(x)), axis=axis))

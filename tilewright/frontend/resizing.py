"""Resizes one axis at a time, through tables of taps that fold when the sizes are fixed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.frontend.emitter import Emitter, dtype_of, shape_of
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ir.sizes import LIKELY
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions, sampling
from tilewright.ops.sampling import TAPS, clamp, tap_weight
from tilewright.ops.shapes import require

PLAIN_DENOMINATOR = 1024  # a scale with a denominator up to this gives an exact symbolic size
_WIDEST_UNROLLED = 256  # taps on each side; a wider filter is a loop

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
        self, emit: Emitter, x: Value, axis: int, at: Value, shrink: float | Value = 1
    ) -> Value:
        """Sample an axis at the coordinates `at`. A `shrink` below 1 widens the filter."""
        last = emit.number(shape_of(x)[axis] - 1)

        def clipped(places: Value) -> Value:
            return emit.map(lambda i, n: clamp(te.cast(i, "int64"), 0, n), places, last)

        if self.mode == "nearest":
            picks = clipped(emit.map(ROUNDING[self.rounding], at))
            return emit(movement.gather(x, picks, axis=axis))
        problem = f"Only floats can be interpolated, not {dtype_of(x)}. Convert the image first."
        require("float" in dtype_of(x), problem)
        places, reach = emit.unsqueeze(at, 1), self._reach(emit, shape_of(x)[axis], shrink)
        offsets = emit.number(emit.arange(2 * reach), "float64")
        if is_unrolled := isinstance(reach, int) and reach <= _WIDEST_UNROLLED:
            taps = emit.map(lambda at, k: apply("floor", at) + k + (1 - reach), places, offsets)
        else:
            back = emit.number(reach - 1, "float64")
            firsts = emit.map(lambda at, back: apply("floor", at) - back, at, back)
            taps = emit(ew.add(emit.unsqueeze(firsts, 1), offsets))

        def weight(tap: Expr, at: Expr, last: Expr, k: Any = shrink) -> Expr:
            full = tap_weight(self.mode, (tap - at) * k, self.cubic_a)
            inside = apply("and", tap >= 0, tap <= te.cast(last, "float64"))
            return select(inside, full, 0) if self.exclude_outside else full

        found = [shrink] if isinstance(shrink, Value) else []
        weights = emit.map(weight, taps, places, last, *found)
        totals = emit(reductions.reduce(weights, combine="add", axes=(1,)))
        weights = emit(ew.divide(weights, totals))
        if is_unrolled:
            args = clipped(taps), emit.cast(weights, dtype_of(x))
            return emit(sampling.resample(x, *args, axis=axis, is_padded=shrink != 1))
        args = emit.cast(firsts, "int64"), emit.cast(weights, dtype_of(x))
        return emit(sampling.resample_widely(x, *args, axis=axis))

    def _reach(self, emit: Emitter, n: Dim, shrink: float | Value) -> Dim:
        """Return the number of taps on each side of a place."""
        half = TAPS[self.mode] // 2
        if not isinstance(shrink, Value):
            return math.ceil(half / shrink)
        most = half * (ix.upper(n) + 1)  # a filter is wider only if the result is empty
        reach = emit.map(
            lambda k: clamp(te.cast(apply("ceil", half / k), "int64"), 1, most), shrink
        )
        return emit.size(reach, most, 1, [min(*LIKELY["filter reach"], most)])

"""Resizes one axis at a time, through tables of taps that fold when the sizes are fixed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.frontend.emitter import Emitter, dtype_of, rank_of, shape_of
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Constant, Value
from tilewright.ir.index import Dim
from tilewright.ir.sizes import LIKELY
from tilewright.ir.types import is_float
from tilewright.ops import elementwise as ew
from tilewright.ops import reductions, sampling
from tilewright.ops.sampling import TAPS, clamp, tap_weight

PLAIN_DENOMINATOR = 1024  # a scale with a denominator up to this gives an exact symbolic size
_LONGEST_NARROW = 1 << 28  # along a shorter axis, the taps of even the widest filter fit in int32

ROUNDING: dict[str, Callable[[Expr], Expr]] = {
    "floor": lambda at: apply("floor", at),
    "ceil": lambda at: apply("ceil", at),
    "round_prefer_floor": lambda at: apply("ceil", at - 0.5),
    "round_prefer_ceil": lambda at: apply("floor", at + 0.5),
}


def pass_order(before: Sequence[Dim], after: Sequence[Dim]) -> list[int]:
    """Return the order in which to resize some axes.

    A pass along the last axis may have to gather, so it runs while the others are shortest.
    """
    *outer, last = range(len(before))
    grows = [d for d in outer if ix.upper(after[d]) > ix.upper(before[d])]
    return [*(d for d in outer if d not in grows), last, *reversed(grows)]


def _repeats(picks: Value, n: Dim) -> int:
    """Return how often some picks take each of n elements in turn, or 0 if they do otherwise."""
    if not (isinstance(picks, Constant) and isinstance(n, int) and n):
        return 0
    times = picks.data.size // n
    return times * np.array_equal(picks.data.clip(0, n - 1), np.arange(n).repeat(times))


@dataclass(frozen=True)
class Filter:
    mode: str  # nearest, linear or cubic
    rounding: str = "floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False

    def apply(
        self, emit: Emitter, x: Value, axis: int, at: Value, shrink: float | Value = 1
    ) -> Value:
        """Sample an axis at the coordinates `at`. A `shrink` below 1 widens the filter.

        Integers are interpolated to float32.
        """
        n = shape_of(x)[axis]
        whole = "int32" if ix.upper(n) < _LONGEST_NARROW else "int64"
        if self.mode == "nearest":
            picks = emit.map(lambda at: te.cast(ROUNDING[self.rounding](at), whole), at)
            if axis == rank_of(x) - 1 and (times := _repeats(picks, n)):
                return emit(sampling.repeat(x, axis=axis, times=times))
            return emit(sampling.pick(x, picks, axis=axis))
        reach = self._reach(emit, n, shrink)
        back = emit.number(reach - 1, "float64")
        firsts = emit.map(lambda at, back: apply("floor", at) - back, at, back)
        offsets = emit.number(emit.arange(2 * reach, 0, 2), "float64")

        def weight(first: Expr, offset: Expr, at: Expr, last: Expr, k: Any = shrink) -> Expr:
            tap = first + offset
            full = tap_weight(self.mode, (tap - at) * k, self.cubic_a)
            inside = apply("and", tap >= 0, tap <= last)
            return select(inside, full, 0) if self.exclude_outside else full

        found = [shrink] if isinstance(shrink, Value) else []
        weights = emit.map(weight, firsts, offsets, at, emit.number(n - 1, "float64"), *found)
        if shrink != 1 or self.exclude_outside:  # else they sum to 1 as they are
            totals = emit(reductions.reduce(weights, combine="add", axes=(0,)))
            weights = emit(ew.divide(weights, totals))
        dtype = dtype_of(x) if is_float(dtype_of(x)) else "float32"
        tables = emit.cast(firsts, whole), emit.cast(weights, dtype)
        return emit(sampling.resample(x, *tables, axis=axis, is_padded=shrink != 1))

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

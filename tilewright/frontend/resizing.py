"""Resizes one axis at a time, through tables of taps that fold when the sizes are fixed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tilewright.frontend.emitter import LARGEST_FOUND, Emitter, dtype_of, shape_of
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.sampling import TAPS, clamp, tap_weight
from tilewright.ops.shapes import require

_ROUNDING: dict[str, Callable[[Expr], Expr]] = {
    "floor": lambda at: apply("floor", at),
    "ceil": lambda at: apply("ceil", at),
    "round_prefer_floor": lambda at: apply("ceil", at - 0.5),
    "round_prefer_ceil": lambda at: apply("floor", at + 0.5),
}
# Where output i lies in the input, from the sizes before and after, and the scale.
_SOURCES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "half_pixel": lambda i, n, m, k: (i + 0.5) / k - 0.5,
    "half_pixel_symmetric": lambda i, n, m, k: (i + 0.5) / k - 0.5 + (n - m / k) / 2,
    "pytorch_half_pixel": lambda i, n, m, k: select(m > 1, (i + 0.5) / k - 0.5, 0),
    "tf_half_pixel_for_nn": lambda i, n, m, k: (i + 0.5) / k,
    "asymmetric": lambda i, n, m, k: i / k,
    "align_corners": lambda i, n, m, k: i * (n - 1) / apply("max", m - 1, 1),
}


def scaled_size(emit: Emitter, n: Dim, scale: float) -> Dim:
    require(0 < scale < math.inf, f"A scale must be above zero, not {scale}.")
    exact = Fraction(scale)
    if isinstance(n, int) or exact.denominator <= 1024:
        return n * exact.numerator // exact.denominator
    size = emit.map(lambda n: te.cast(te.cast(n, "float64") * scale, "int64"), emit.number(n))
    return emit.size(size, math.ceil(ix.upper(n) * scale) or LARGEST_FOUND)


def sources(emit: Emitter, mode: str, n: Dim, size: Dim, scale: float | None) -> Value:
    """With no scale, it is the ratio of the sizes."""
    require(mode in _SOURCES, f"There is no coordinate transformation {mode!r}.")

    def source(i: Expr, n: Expr, m: Expr) -> Expr:
        if scale is None and mode == "asymmetric":  # exact where the place is a whole number
            return i * n / m
        return _SOURCES[mode](i, n, m, m / n if scale is None else te.const(scale, "float64"))

    return emit.map(source, *(emit.number(e, "float64") for e in (emit.arange(size), n, size)))


@dataclass(frozen=True)
class Filter:
    mode: str  # nearest, linear or cubic
    rounding: str = "floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False

    def apply(self, emit: Emitter, x: Value, axis: int, at: Value, squeeze: float = 1) -> Value:
        """Sample an axis at these places. A `squeeze` below 1 widens the filter."""
        last = emit.number(shape_of(x)[axis] - 1)

        def clipped(places: Value) -> Value:
            return emit.map(lambda i, n: clamp(te.cast(i, "int64"), 0, n), places, last)

        if self.mode == "nearest":
            picks = clipped(emit.map(_ROUNDING[self.rounding], at))
            return emit(movement.gather(x, picks, axis=axis))
        require("float" in dtype_of(x), f"Only floats can be interpolated, not {dtype_of(x)}.")
        reach, at = math.ceil(TAPS[self.mode] // 2 / squeeze), emit.unsqueeze(at, 1)
        require(reach <= 256, "The filter is too wide. Shrink the image in two steps.")
        offsets = emit.number(emit.arange(2 * reach), "float64")
        taps = emit.map(lambda at, k: apply("floor", at) + k + (1 - reach), at, offsets)

        def weight(tap: Expr, at: Expr, last: Expr) -> Expr:
            full = tap_weight(self.mode, (tap - at) * squeeze, self.cubic_a)
            inside = apply("and", tap >= 0, tap <= te.cast(last, "float64"))
            return select(inside, full, 0) if self.exclude_outside else full

        weights = emit.map(weight, taps, at, last)
        weights = emit(
            ew.divide(weights, emit(reductions.reduce(weights, combine="add", axes=(1,))))
        )
        return emit(movement.resample(x, clipped(taps), emit.cast(weights, dtype_of(x)), axis=axis))

"""This module has the one table of likely sizes, at which free dimensions are planned and timed.

A user's own sizes, as in `1:512@16,128`, take the place of the table's.
"""

import math
import statistics
from collections.abc import Iterable, Sequence

from tilewright.ir import index as ix
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.prim import Stage
from tilewright.ir.structure import contraction, has_window, is_packed

# Likely sizes by what a dimension counts, the primary one first. All but the "unknown" ones appear
# in kernels' canonical text, so a change to them orphans tuning records.
LIKELY = {
    "unknown": (128, 1, 13, 512),  # a usual sequence, a single token, a short and a long sequence
    "batch": (1, 8),
    "pixels": (256,),
    "audio samples": (16384,),
    "new tokens": (1, 128),
    "few rows": (4, 8, 16, 2, 64),  # of a product, in a step on beams or on a batch
    "cached tokens": (256, 1024),
    "filter reach": (4,),
    "elements": (1 << 16,),  # of a tensor whose whole shape comes from data
}
FEW_ROWS = 16  # up to so many rows, a product's time goes to reading its weights
_STREAMED_ROWS = 64  # up to so many, it still gains by reading them at an even pace
LARGEST_BATCH = 32  # a dimension of no known kind is taken for a batch if it cannot exceed this


def most_few_rows(stage: Stage) -> int:
    """Return the most rows for which a product on a CPU is best in its form for few rows.

    Packed weights are best unpacked once for many rows, and a window admits other algorithms.
    """
    form = contraction(stage)
    is_plain = form and not (is_packed(form.right) or has_window(form.left, stage.reduce_axes))
    return _STREAMED_ROWS if is_plain else FEW_ROWS


def nearest(sizes: Iterable[int], symbol: Symbol) -> tuple[int, ...]:
    """Return the distinct sizes in a symbol's range that are nearest to these."""
    return tuple({min(max(size, symbol.low), symbol.high): None for size in sizes})


def likely_sizes(symbol: Symbol) -> tuple[int, ...]:
    """Return a symbol's likely sizes, the primary one first."""
    guess = LIKELY["unknown"] if symbol.high > LARGEST_BATCH else (1, symbol.high)
    return symbol.likely or nearest(guess, symbol)


def sample_points(symbols: Sequence[Symbol]) -> list[dict[Symbol, int]]:
    """Return all symbols at their primary sizes, then each symbol's other likely sizes in turn."""
    primary = {symbol: likely_sizes(symbol)[0] for symbol in symbols}
    return [primary, *(primary | {s: size} for s in symbols for size in likely_sizes(s)[1:])]


def weighted_mean(ratios: Sequence[float]) -> float:
    """Return a geometric mean over the sample points, in which the primary one weighs half."""
    primary, *others = ratios
    return math.sqrt(primary * statistics.geometric_mean(others or [primary]))


def sampled(*extents: Dim) -> list[tuple[int, ...]]:
    """Return the values of some extents at each sample point."""
    return [ix.concrete(extents, point) for point in sample_points(ix.leaves(*extents))]


def typical(extent: Dim) -> int:
    """Return an extent's value where all symbols have their primary sizes."""
    if isinstance(extent, int):
        return extent
    return int(ix.evaluate(extent, {s: likely_sizes(s)[0] for s in ix.leaves(extent)}))

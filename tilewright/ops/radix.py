"""This is a stable radix sort for opaque stages, on unsigned keys that carry their positions.

It splits the keys into parts by their highest digit first, so it can stop once the first few are in
place. Each part's digit is chosen from the range of its own keys. So a part that is already sorted
costs one pass, and the time is linear for any input.
"""

import numpy as np

from tilewright.base.dtypes import FLOATS, HALVES
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import FALSE, Expr, Load, apply, bitcast, select
from tilewright.ir.index import Dim
from tilewright.ir.script import Row, Script
from tilewright.ir.types import itemsize

_MOST_BUCKETS = 2048  # so that their counts stay in the L1 cache
_SHORT = 24  # a part no longer than this is sorted faster by insertion


def sort_key(x: Expr, descending: bool = False) -> Expr:
    """Return an unsigned integer that ranks as `x` does. Zeros are equal, and NaN is highest."""
    bits = max(8 * itemsize(x.dtype), 32)
    signed, unsigned = f"int{bits}", f"uint{bits}"
    sign, highest = 1 << (bits - 1), (1 << bits) - 1
    if x.dtype in (*HALVES, *FLOATS):
        x = te.cast(x, f"float{bits}")
        raw = bitcast(x + 0.0, signed)  # the sum turns -0 into 0
        flips = apply("or", bitcast(apply("shr", raw, bits - 1), unsigned), sign)
        key = select(apply("isnan", x), highest, apply("xor", bitcast(raw, unsigned), flips))
    elif x.dtype.startswith("int"):
        key = apply("xor", bitcast(te.cast(x, signed), unsigned), sign)
    else:
        key = te.cast(x, unsigned)
    return apply("xor", key, highest) if descending else key


def insert(
    script: Script, keys: Row, positions: Row, start: Expr, free: Expr, key: Expr, position: Expr
) -> None:
    """Insert a key and its position into the sorted range [start, free), after any equal keys."""
    key, position, place = map(script.variable, (key, position, free))
    with script.as_long_as(select(start < place, key < keys[place - 1], FALSE)):
        script.set(keys[place], keys[place - 1])
        script.set(positions[place], positions[place - 1])
        script.set(place, -1, "add")
    script.set(keys[place], key)
    script.set(positions[place], position)


class Sorter:
    """A sorter holds up to `size` keys of one type, each with a position below `limit`."""

    def __init__(self, script: Script, size: Dim, dtype: str, limit: Dim) -> None:
        self._script, self._size = script, size
        self.place_type = "int32" if ix.upper(limit) <= np.iinfo("int32").max else "int64"
        self.keys, self._spare_keys = (script.array(size, dtype, "keys") for _ in range(2))
        self.positions, self._spare_positions = (
            script.array(size, self.place_type, "positions") for _ in range(2)
        )
        # At the first index of each unsorted part, this holds the part's end.
        self._ends = script.array(size, self.place_type, "ends")
        self._counts = script.small_array(_MOST_BUCKETS, self.place_type, "counts")

    def put(self, place: Dim | Expr, key: Expr, position: Expr) -> None:
        self._script.set(self.keys[place], key)
        self._script.set(self.positions[place], position)

    def sort(self, first: Expr, last: Expr, enough: Expr) -> None:
        """Sort the range [first, last), but only until the keys before `enough` are in place."""
        start = self._script.variable(first)
        self.begin(start, last)
        with self._script.as_long_as(start < enough):
            self.advance(start)

    def begin(self, first: Expr, last: Expr) -> None:
        """Mark the range [first, last) as one unsorted part, for `advance`."""
        with self._script.when(first < last):
            self._script.set(self._ends[first], last)

    def advance(self, start: Load) -> None:
        """Either finish the part at `start` and move `start` past it, or split the part."""
        script = self._script
        end = script.variable(te.cast(self._ends[start], "int64"))
        with script.when(end - start <= _SHORT):
            self._sort_by_insertion(start, end)
            script.set(start, end)
        with script.otherwise():
            low, high, is_sorted = self._bounds_and_order(start, end)
            with script.when(is_sorted):
                script.set(start, end)
            with script.otherwise():
                self._split(start, end, low, high)

    def _sort_by_insertion(self, start: Expr, end: Expr) -> None:
        script, keys, positions = self._script, self.keys, self.positions
        with script.between(start + 1, end, self._size) as i, script.when(keys[i] < keys[i - 1]):
            insert(script, keys, positions, start, te.index(i), keys[i], positions[i])

    def _bounds_and_order(self, start: Expr, end: Expr) -> tuple[Expr, Expr, Expr]:
        script, keys = self._script, self.keys
        low, high = (script.variable(keys[start]) for _ in range(2))
        falls = script.variable(FALSE)
        with script.between(start + 1, end, self._size) as i:
            script.set(falls, keys[i] < high, "or")
            script.set(low, keys[i], "min")
            script.set(high, keys[i], "max")
        return low, high, apply("xor", falls, True)

    def _split(self, start: Expr, end: Expr, low: Expr, high: Expr) -> None:
        """Distribute a part's keys into buckets of equal range, which become parts of their own."""
        script, counts = self._script, self._counts
        most = te.cast(apply("min", 2 * (end - start), _MOST_BUCKETS), low.dtype)
        shift = script.variable(te.const(0, low.dtype))

        def bucket(key: Expr) -> Expr:
            # The mask changes nothing, but lets LLVM drop the shift's own test of its range.
            return apply("shr", key - low, apply("and", shift, 8 * itemsize(low.dtype) - 1))

        with script.as_long_as(bucket(high) >= most):
            script.set(shift, 1, "add")
        buckets = te.index(0), te.cast(bucket(high), "int64") + 1, _MOST_BUCKETS
        with script.between(*buckets) as b:
            script.set(counts[b], 0)
        with script.between(start, end, self._size) as i:
            script.set(self._spare_keys[i], self.keys[i])
            script.set(self._spare_positions[i], self.positions[i])
            script.set(counts[bucket(self._spare_keys[i])], 1, "add")

        # Counts become starts. Neighbouring buckets share a part for as long as it stays short.
        part, place = (script.variable(te.cast(start, self.place_type)) for _ in range(2))
        with script.between(*buckets) as b:
            following = script.variable(place + counts[b])
            script.set(counts[b], place)
            script.set(part, select(following - part > _SHORT, place, part))
            script.set(self._ends[part], following)
            script.set(place, following)

        with script.between(start, end, self._size) as i:
            key = script.variable(self._spare_keys[i])
            script.set(place, counts[bucket(key)])
            script.set(counts[bucket(key)], place + 1)
            self.put(place, key, self._spare_positions[i])

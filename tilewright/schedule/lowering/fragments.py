"""A fragment tile is a register tile whose sums are taken by a matrix instruction."""

from collections.abc import Iterator
from itertools import product

from tilewright.ir import expr
from tilewright.ir.expr import Buffer, Load, Op, Reduce
from tilewright.ir.index import Dim
from tilewright.ir.loops import (
    Body,
    Fragment,
    FragmentCopy,
    FragmentMultiply,
    FragmentZero,
    If,
    Role,
    Statement,
)
from tilewright.schedule.lowering.region import Range, Ranges
from tilewright.schedule.lowering.tile import Point, Reducer, Tile
from tilewright.schedule.plan import Tensorized


class FragmentTile(Tile):
    """A fragment tile ends with its sums in the usual accumulators, so epilogues do not change."""

    @property
    def _form(self) -> Tensorized:
        assert self.nest.tensorized is not None
        return self.nest.tensorized

    @property
    def _grid(self) -> tuple[int, int]:
        """Return the fragments down and across. The last ones may overhang the tile."""
        instruction, row = self._form
        rows, columns = self.ranges[row].cap if row else 1, self.ranges[self.axes[-1]].cap
        return -(-rows // instruction.rows), -(-columns // instruction.columns)

    @property
    def _pitch(self) -> int:
        return self._padded_size(self.ranges[self.axes[-1]], self.axes[-1])

    def _accumulators(self, reduction: Reduce, name: str = "acc") -> Buffer:
        rows = self._grid[0] * self._form.instruction.rows
        return Buffer(name, (rows * self._pitch,), reduction.dtype)

    def _accumulate(self, reduction: Reduce, reducer: Reducer, acc: Buffer) -> Body:
        instruction, (down, across) = self._form.instruction, self._grid
        totals = {
            (i, j): Fragment(instruction, Role.TOTAL, i * across + j)
            for i, j in product(range(down), range(across))
        }

        def step(ranges: Ranges) -> Body:
            starts = {axis: r.start for axis, r in ranges.items()}
            rows = ranges[self._form.row] if self._form.row else Range.of(0, 1)

            def multiply(at: Point, _: Dim) -> Body:
                return tuple(self._multiplied(reduction, totals, starts | at, rows))

            return (*self._fetch_ahead(ranges), *self._each(reduction.axes[:-1], ranges, multiply))

        def stored(i: int, j: int) -> FragmentCopy:
            corner = i * instruction.rows * self._pitch + j * instruction.columns
            return FragmentCopy(totals[i, j], acc[corner], self._pitch, is_store=True)

        return (
            *map(FragmentZero, totals.values()),
            *reducer(step),
            *(stored(*at) for at in totals),
        )

    def _finish(self, acc: Buffer) -> Body:
        """Return the epilogue. The sums are in memory already, so a long one needs no copy."""
        wide = self._has_long_epilogue or self._form.instruction.tiles > 0
        return self._each(self.axes, self.ranges, lambda at, n: self._store(at, acc[n]), wide=wide)

    def _multiplied(
        self, reduction: Reduce, totals: dict[tuple[int, int], Fragment], at: Point, rows: Range
    ) -> Iterator[Statement]:
        """Yield one step's products. An operand is loaded just before its first use."""
        (instruction, row), column = self._form, self.axes[-1]
        held, (down, across) = dict[Fragment, Buffer](), self._grid

        def place(load: Load, i: int, j: int) -> Load:
            moved = {column: at[column] + j} | ({row: at[row] + i} if row else {})
            flat = self.storage.lower(load, at | moved)
            assert isinstance(flat, Load)
            return flat

        def from_row(dot: Op, i: int) -> Iterator[Statement]:
            """Yield the products of one row of fragments, and of the rest if the tile has more."""
            left = Fragment(instruction, Role.LEFT, len(totals) + i)
            for j in range(across):
                right = Fragment(instruction, Role.RIGHT, len(totals) + down + j)
                corner = i * instruction.rows, j * instruction.columns
                for fragment, load in zip((left, right), dot.args, strict=True):
                    assert isinstance(load, Load)
                    if held.get(fragment) is not load.buffer:
                        held[fragment] = load.buffer
                        stride: Dim = fragment.shape[1]  # a right operand is packed as it is loaded
                        if fragment is left and instruction.rows > 1:
                            stride = place(load, 1, 0).offset - place(load, 0, 0).offset
                        yield FragmentCopy(fragment, place(load, *corner), stride)
                yield FragmentMultiply(totals[i, j], left, right)
            if (done := (i + 1) * instruction.rows) < rows.cap:
                rest, has_more = tuple(from_row(dot, i + 1)), expr.guard(rows.size - done - 1)
                yield from rest if has_more is expr.TRUE else [If(has_more, rest)]

        for dot in expr.nodes(reduction.body):
            if isinstance(dot, Op) and dot.name == "dot":
                yield from from_row(dot, 0)

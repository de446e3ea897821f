"""A fragment tile is a register tile whose sums are taken by a matrix instruction."""

from collections.abc import Iterator
from itertools import product, starmap

from tilewright.ir import expr
from tilewright.ir.expr import Buffer, Load, Op, Reduce
from tilewright.ir.index import Dim
from tilewright.ir.loops import (
    Body,
    Fragment,
    FragmentCopy,
    FragmentMultiply,
    FragmentZero,
    Role,
    Statement,
)
from tilewright.ir.prim import Stage
from tilewright.schedule.lowering.region import Range, Ranges
from tilewright.schedule.lowering.storage import Storage, when
from tilewright.schedule.lowering.tile import Point, Reducer, Tile
from tilewright.schedule.plan import Nest


class FragmentTile(Tile):
    """A fragment tile ends with its sums in the usual accumulators, so epilogues do not change."""

    def __init__(self, nest: Nest, stage: Stage, ranges: Ranges, storage: Storage) -> None:
        super().__init__(nest, stage, ranges, storage)
        assert nest.tensorized is not None
        (self._instruction, self._row), column = nest.tensorized, self.axes[-1]
        # So many fragments lie down and across. The last ones may overhang the tile.
        self._down = -(-(ranges[self._row].cap if self._row else 1) // self._instruction.rows)
        self._across = -(-ranges[column].cap // self._instruction.columns)
        self._pitch = self._padded_size(ranges[column], column)

    def _accumulators(self, reduction: Reduce) -> Buffer:
        return Buffer("acc", (self._down * self._instruction.rows * self._pitch,), reduction.dtype)

    def _accumulate(self, reduction: Reduce, reducer: Reducer, acc: Buffer) -> Body:
        instruction, down, across = self._instruction, self._down, self._across
        totals = {
            (i, j): Fragment(instruction, Role.TOTAL, i * across + j)
            for i, j in product(range(down), range(across))
        }

        def turn(ranges: Ranges) -> Body:
            starts = {axis: r.start for axis, r in ranges.items()}
            rows = ranges[self._row] if self._row else Range.of(0, 1)

            def multiply(at: Point, _: Dim) -> Body:
                return tuple(self._multiplied(reduction, totals, starts | at, rows))

            return (*self._fetch_ahead(ranges), *self._each(reduction.axes[:-1], ranges, multiply))

        def stored(i: int, j: int) -> FragmentCopy:
            corner = i * instruction.rows * self._pitch + j * instruction.columns
            return FragmentCopy(totals[i, j], acc[corner], self._pitch, is_store=True)

        return (*map(FragmentZero, totals.values()), *reducer(turn), *starmap(stored, totals))

    def _finish(self, acc: Buffer) -> Body:
        """Return the epilogue, which needs no copy of the sums, since they are in memory."""
        return self._stores(acc, wide=self._has_long_epilogue or self._instruction.tiles > 0)

    def _multiplied(
        self, reduction: Reduce, totals: dict[tuple[int, int], Fragment], at: Point, rows: Range
    ) -> Iterator[Statement]:
        """Yield one turn's products. An operand is loaded just before its first use."""
        instruction, row, column = self._instruction, self._row, self.axes[-1]
        held: dict[Fragment, Buffer] = {}

        def place(load: Load, i: int, j: int) -> Load:
            moved = {column: at[column] + j} | ({row: at[row] + i} if row else {})
            return self.storage.address(load, at | moved)

        def from_row(dot: Op, i: int) -> Iterator[Statement]:
            """Yield the products of row `i` of the fragments, and of later rows in the tile."""
            left = Fragment(instruction, Role.LEFT, len(totals) + i)
            for j in range(self._across):
                right = Fragment(instruction, Role.RIGHT, len(totals) + self._down + j)
                corner = i * instruction.rows, j * instruction.columns
                for fragment, load in zip((left, right), dot.args, strict=True):
                    assert isinstance(load, Load)
                    if held.get(fragment) is not load.buffer:
                        held[fragment] = load.buffer
                        stride: Dim = fragment.shape[1]  # a right fragment is contiguous
                        if fragment is left and instruction.rows > 1:
                            stride = place(load, 1, 0).offset - place(load, 0, 0).offset
                        yield FragmentCopy(fragment, place(load, *corner), stride)
                yield FragmentMultiply(totals[i, j], left, right)
            if (done := (i + 1) * instruction.rows) < rows.cap:
                yield from when(expr.guard(rows.size - done - 1), *from_row(dot, i + 1))

        for dot in expr.nodes(reduction.body):
            if isinstance(dot, Op) and dot.name == "dot":
                yield from from_row(dot, 0)

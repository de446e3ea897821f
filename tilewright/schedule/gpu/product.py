"""This module writes the loops of a tiled matrix product on a GPU.

A block stages slices of both operands in shared memory, and each thread keeps a small tile of sums
in registers. Each slice is fetched while the one before is multiplied, and needs one barrier.
"""

from dataclasses import dataclass

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Barrier, Body, For, Let, Scope, Statement, Store
from tilewright.ir.prim import Stage
from tilewright.schedule.builder import substituted
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.plan import VECTOR, WARP
from tilewright.schedule.gpu.tiles import Tiles
from tilewright.schedule.lowering.storage import Storage, allocated, when
from tilewright.schedule.lowering.summation import initial_value, summed_in_chunks

_WARP_ROWS, _WARP_COLUMNS = 4, 8  # in threads; a squarer warp reads less shared memory
# Summing in chunks doubles the registers of a tile, so only sums longer than this are chunked.
_LONGEST_SUM = 4096


@dataclass(frozen=True)
class Matmul:
    """A matmul is a contraction as a batch of matrix products, for either kind of core."""

    result: Stage  # over batch, row and column
    k: Axis
    left: Expr
    right: Expr
    term: Expr
    combine: str
    holes: tuple[Buffer, Buffer, Buffer]  # the scalars that `term` reads, and the sum in `result`
    is_packed: bool = False  # whether the right operand is a copy, padded as its layout says

    def blocks(self, rows: int, columns: int) -> tuple[Axis, Axis, Axis]:
        """Return the axes of a grid in which each block computes so many rows and columns."""
        batch, row, column = self.result.axes
        down, along = ix.ceil_div(row.extent, rows), ix.ceil_div(column.extent, columns)
        return batch, Axis("down", down), Axis("along", along)


def tiled_product(product: Matmul, tiles: Tiles, storage: Storage) -> For:
    _, row, column = product.result.axes
    blocks = _, down, along = product.blocks(tiles.rows, tiles.columns)
    thread = Axis("thread", tiles.threads)
    y, x = _coordinates(tiles, thread)
    left, right = (storage.lower(e, {}) for e in (product.left, product.right))
    a = _Operand(left, row, product.k, down, tiles.rows, tiles.own_rows, y, False, tiles, thread)
    sizes = tiles.columns, tiles.own_columns
    b = _Operand(right, column, product.k, along, *sizes, x, product.is_packed, tiles, thread)
    acc = Buffer("acc", (tiles.own_rows * tiles.own_columns,), product.term.dtype)

    i, j, lane = Axis("i", tiles.own_rows), b.run, b.lane
    sum_at = acc[i * tiles.own_columns + j * VECTOR + lane]

    def each(*body: Statement) -> For:
        return plan.unrolled(i, plan.unrolled(j, plan.vectorized(lane, *body)))

    slices = ix.ceil_div(product.k.extent, tiles.depth)
    now, coming, term = Axis("slice", slices), Axis("next", slices), Axis("k", tiles.depth)
    parts = {product.holes[0]: a.fragment[i], product.holes[1]: b.fragment[j * VECTOR + lane]}
    multiply = each(Store(sum_at, substituted(product.term, parts), product.combine))
    turn = (
        Let(coming, ix.minimum(now + 1, slices - 1), (a.fetch(coming), b.fetch(coming))),
        plan.unrolled(term, a.pick(now % 2, term), b.pick(now % 2, term), multiply),
        a.stage((now + 1) % 2),
        b.stage((now + 1) % 2),
        Barrier(),
    )
    at_row = a.position(i // a.lane.extent, i % a.lane.extent)
    body: Body = (
        each(Store(sum_at, initial_value(product.combine, acc.dtype))),
        *(a.fetch(0), b.fetch(0), a.stage(0), b.stage(0), Barrier()),
        *summed_in_chunks((For(now, slices, turn),), acc, VECTOR, _LONGEST_SUM),
        each(*_finish(product, sum_at, at_row, b.position(j, 0), lane, storage)),
    )
    own = [acc, a.fetched, b.fetched, a.fragment, b.fragment]
    body = allocated([a.shared, b.shared], Scope.BLOCK, allocated(own, Scope.REGISTER, body))
    return plan.grid(blocks, thread, body)


def _coordinates(tiles: Tiles, thread: Axis) -> tuple[Dim, Dim]:
    """Return a thread's row and column among the threads of its block."""
    width = tiles.columns // tiles.own_columns
    if width % _WARP_COLUMNS or tiles.threads // width % _WARP_ROWS:
        return thread // width, thread % width
    warp, lane, warps = thread // WARP, thread % WARP, width // _WARP_COLUMNS
    y = warp // warps * _WARP_ROWS + lane // _WARP_COLUMNS
    return y, warp % warps * _WARP_COLUMNS + lane % _WARP_COLUMNS


def _finish(product: Matmul, total: Load, i: Dim, j: Dim, lane: Axis, storage: Storage) -> Body:
    _, row, column = product.result.axes
    at = {row: i, column: j + lane}
    value = storage.lower(substituted(product.result.value, {product.holes[2]: total}), at)
    last = j + (VECTOR - 1 if column.extent % VECTOR == 0 else lane)
    inside = expr.guard(row.extent - 1 - i, column.extent - 1 - last)
    return when(inside, *storage.store(product.result, value, at))


class _Operand:
    """An operand moves from global memory to registers, to shared memory, and to registers again.

    Shared memory has a row for each term of the sum. A thread's elements come in runs of up to
    four that lie far apart, so that a warp reads each run as one vector and without conflicts.
    """

    def __init__(
        self,
        value: Expr,
        axis: Axis,
        k: Axis,
        tile: Axis,
        size: int,
        own: int,
        coordinate: Dim,
        padded: bool,
        tiles: Tiles,
        thread: Axis,
    ) -> None:
        self._value, self._axis, self._k, self._padded = value, axis, k, padded
        self._start, self._coordinate, self._depth = tile * size, coordinate, tiles.depth
        self._pitch, dtype = size + VECTOR, value.dtype
        self.lane, self.run = Axis("lane", min(own, VECTOR)), Axis("run", -(-own // VECTOR))
        self._gap = size // (self.run.high + 1)
        self.shared = Buffer("staged", (2 * tiles.depth * self._pitch,), dtype)
        self.fragment = Buffer("fragment", (own,), dtype)

        vectors = size * tiles.depth // VECTOR
        self._turn, self._lane = Axis("turn", -(-vectors // tiles.threads)), Axis("lane", VECTOR)
        self.fetched = Buffer("fetched", ((self._turn.high + 1) * VECTOR,), dtype)
        # With more threads than vectors, several threads fetch the same vector.
        vector = (self._turn * tiles.threads + thread) % vectors
        self._along_k = not any(ix.stride(e.indices[0], axis) == 1 for e in expr.loads(value))
        in_line = (tiles.depth if self._along_k else size) // VECTOR
        slow, fast = vector // in_line, vector % in_line * VECTOR
        self._corner = (slow, fast) if self._along_k else (fast, slow)

    def position(self, run: Dim, lane: Dim) -> Dim:
        return self._start + self._within(run, lane)

    def fetch(self, number: Dim) -> For:
        """Load a slice into registers. Rows past the edge are clamped, and extra terms are 0."""
        (i, term), lane, extent = self._corner, self._lane, self._axis.extent
        i, k = self._start + i, number * self._depth + term
        if self._along_k:
            last = k + (VECTOR - 1 if self._k.extent % VECTOR == 0 else lane)
            i, k = i if self._padded else ix.minimum(i, extent - 1), k + lane
        elif self._padded:
            i, last = i + lane, k
        elif extent % VECTOR == 0:
            i, last = ix.minimum(i // VECTOR, extent // VECTOR - 1) * VECTOR + lane, k
        else:
            i, last = ix.minimum(i + lane, extent - 1), k
        value = expr.rewrite(self._value, {self._axis: i, self._k: k})
        value = expr.select(expr.guard(self._k.extent - 1 - last), value, 0)
        return self._each(Store(self._register, value))

    def stage(self, half: Dim) -> For:
        i, term = self._corner
        i, term = (i, term + self._lane) if self._along_k else (i + self._lane, term)
        return self._each(Store(self._shared_at(half, term, i), self._register))

    def pick(self, half: Dim, term: Dim) -> For:
        source = self._shared_at(half, term, self._within(self.run, self.lane))
        copy = Store(self.fragment[self.run * VECTOR + self.lane], source)
        return plan.unrolled(self.run, plan.vectorized(self.lane, copy))

    @property
    def _register(self) -> Load:
        return self.fetched[self._turn * VECTOR + self._lane]

    def _each(self, store: Store) -> For:
        return plan.unrolled(self._turn, plan.vectorized(self._lane, store))

    def _within(self, run: Dim, lane: Dim) -> Dim:
        return run * self._gap + self._coordinate * self.lane.extent + lane

    def _shared_at(self, half: Dim, term: Dim, i: Dim) -> Load:
        return self.shared[(half * self._depth + term) * self._pitch + i]

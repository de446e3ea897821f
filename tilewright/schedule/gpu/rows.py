"""For norms and softmax, a team of threads takes one row through several stages in one launch.

Each thread owns a strided share of the row, and keeps that share in registers from stage to stage.
The team combines its partial results by warp shuffles.
"""

from collections.abc import Collection

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Barrier, Body, For, Let, Scope, Store
from tilewright.ir.prim import Stage, reads
from tilewright.ir.sizes import typical
from tilewright.ir.structure import reduces_rows
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import epilogue, reindexed, substituted
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.plan import WARP, Launch
from tilewright.schedule.knobs import Space, typical_points
from tilewright.schedule.lowering.storage import Storage, allocated, when
from tilewright.schedule.lowering.summation import PLAIN_CHUNK, initial_value, summed_in_chunks

_MOST_OWNED = 16  # the most elements of a row that a thread keeps in registers
_SHORTEST_ROW = 8  # a shorter row would leave threads of the smallest team idle
_MANY_ROWS = 1024  # fewer rows need large teams to fill the GPU; more are better off in a warp each
_OWNED_OF_FEW, _OWNED_OF_MANY = 2, 8  # a thread's elements by default, with few rows and with many


def is_row_reduction(stage: Stage) -> bool:
    """Return whether a stage reduces rows that are long enough for a team, in a 32-bit type."""
    if stage.reduction is None or not reduces_rows(stage):
        return False
    length = typical_points(stage.reduce_axes)
    return itemsize(stage.reduction.dtype) == 4 and length >= _SHORTEST_ROW


class RowGroup:
    """A row group collects stages on the same rows, each rewritten over a row and a column."""

    def __init__(self, rows: Dim) -> None:
        self.row = Axis("row", rows)
        self.members: list[tuple[Stage, Axis | None]] = []
        self._columns: dict[Dim, Axis] = {}

    def admit(self, stage: Stage) -> bool:
        """Add a stage if each thread would read only what it computed. Say if it was added."""
        extents = [axis.extent for axis in stage.axes]
        cuts = (n for n in range(len(extents) + 1) if ix.product(extents[:n]) == self.row.extent)
        cut = next(cuts, None)
        if cut is None or (stage.reduce_axes and (extents[cut:] or not is_row_reduction(stage))):
            return False
        at = dict(zip(stage.axes, ix.unflatten(self.row, extents[:cut]), strict=False))
        column = None
        if along := (*stage.axes[cut:], *stage.reduce_axes):
            lengths = [axis.extent for axis in along]
            length = ix.product(lengths)
            column = self._columns.setdefault(length, Axis("column", length))
            at |= zip(along, ix.unflatten(column, lengths), strict=True)
        member = reindexed(stage, (self.row,), at)
        offsets = {other.buffer: other.offset for other, _ in self.members}
        fits = all(offsets.get(e.buffer, e.offset) == e.offset for e in member.loads)
        self.members += [(member, column)] * fits
        return fits


class _Team:
    """A team of `size` threads computes one row of a group, and stores the `wanted` buffers."""

    def __init__(self, group: RowGroup, wanted: Collection[Buffer], size: int, teams: int) -> None:
        self._group, self._wanted, self._size, self._teams = group, wanted, size, teams
        self._thread = Axis("thread", size * teams)
        self._rank = self._thread % size
        columns = (column for _, column in group.members if column)
        self._turns = {c: Axis("turn", -(-(c.high + 1) // size)) for c in columns}

    def spills(self, stage: Stage, column: Axis | None) -> bool:
        """Return whether a thread's share of a stage's row is too long to stay in registers."""
        return bool(column and not stage.reduce_axes and self._turns[column].high >= _MOST_OWNED)

    def lower(self, storage: Storage) -> For:
        row, thread = self._group.row, self._thread
        # These collect the register with each member's result, and the buffers to allocate.
        self._kept, self._own, self._shared = dict[Buffer, Expr](), list[Buffer](), list[Buffer]()
        body = tuple(s for member in self._group.members for s in self._compute(*member, storage))
        body = allocated(self._shared, Scope.BLOCK, allocated(self._own, Scope.REGISTER, body))
        block = Axis("block", ix.ceil_div(row.extent, self._teams))
        # Spare teams repeat the last row, since every thread must come to each barrier.
        number = ix.minimum(block * self._teams + thread // self._size, row.extent - 1)
        return plan.grid([block], thread, (Let(row, number, body),))

    def _compute(self, stage: Stage, column: Axis | None, storage: Storage) -> Body:
        value = storage.lower(substituted(stage.value, self._kept), {})
        reduction = next((e for e in expr.nodes(value) if isinstance(e, expr.Reduce)), None)
        is_wanted = stage.buffer in self._wanted
        if column is not None and reduction is None:
            if self.spills(stage, column):
                return self._along(column, storage.store(stage, value, {}))
            turn = self._turns[column]
            slot = self._kept[stage.buffer] = self._register(stage.buffer, turn.high + 1)[turn]
            out = storage.store(stage, slot, {}) if is_wanted else ()
            return self._along(column, (Store(slot, value), *out))
        body: Body = ()
        if column is not None and reduction is not None:
            acc = self._register(Buffer("acc", (), reduction.dtype), 1)[0]
            feed = self._along(column, (Store(acc, reduction.body, reduction.combine),))
            body = (
                Store(acc, initial_value(reduction.combine, acc.dtype)),
                *summed_in_chunks(feed, acc.buffer, 1, PLAIN_CHUNK),
                *self._combined(acc, reduction.combine),
            )
            value = epilogue(value, acc)
        slot = self._kept[stage.buffer] = self._register(stage.buffer, 1)[0]
        out = when(expr.guard(-self._rank), *storage.store(stage, slot, {})) if is_wanted else ()
        return (*body, Store(slot, value), *out)

    def _register(self, like: Buffer, size: int) -> Buffer:
        self._own.append(Buffer(like.name, (size,), like.dtype))
        return self._own[-1]

    def _along(self, column: Axis, body: Body) -> Body:
        """Return a loop that runs a body for each of a thread's columns."""
        turn = self._turns[column]
        body = plan.at(column, turn * self._size + self._rank, body)
        if turn.high < _MOST_OWNED:
            return (plan.unrolled(turn, *body),)
        return (For(turn, ix.ceil_div(column.extent, self._size), body),)

    def _combined(self, acc: expr.Load, combine: str) -> Body:
        """Return statements that leave the whole row's result in every thread of the team."""
        team, thread = self._size, self._thread
        body = plan.shuffled(acc, combine, min(team, WARP))
        if team <= WARP:
            return body
        parts = Buffer("parts", ((thread.high + 1) // WARP,), acc.dtype)
        self._shared.append(parts)
        first, other = thread // team * (team // WARP), Axis("warp", team // WARP - 1)
        return (
            *body,
            *when(expr.guard(-(thread % WARP)), Store(parts[thread // WARP], acc)),
            Barrier(),
            Store(acc, parts[first]),
            plan.unrolled(other, Store(acc, parts[first + other + 1], combine)),
        )


def rows_launch(group: RowGroup, wanted: Collection[Buffer], space: Space) -> Launch:
    length = max(typical(column.extent) for _, column in group.members if column)
    count = typical(group.row.extent)
    sizes = [n for n in (8, 16, 32, 64, 128, 256, 512) if n == 8 or n < 2 * length]
    each = _OWNED_OF_FEW if count < _MANY_ROWS else _OWNED_OF_MANY
    size = space.count("team", sizes, max(length / each, min(length, WARP)))
    teams = max(space.choose("threads", (64, 128, 256), 128) // size, 1)
    team = _Team(group, wanted, size, teams)
    read = [buffer for stage, _ in group.members for buffer in reads(stage)]
    written = [s.buffer for s, c in group.members if s.buffer in wanted or team.spills(s, c)]
    return Launch("Rows", (size, teams), read, written, team.lower)

"""For norms and softmax, a team of threads takes one row through several stages in one launch.

Each thread owns a strided share of the row, and keeps those in registers from stage to stage.
The team combines its partial results by warp shuffles.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Op
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.loops import Barrier, Body, For, Kind, Let, Scope, Store
from tilewright.ir.prim import Stage, reads
from tilewright.ir.sizes import typical
from tilewright.ir.structure import reduces_rows
from tilewright.ir.types import itemsize
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.plan import WARP
from tilewright.schedule.knobs import Space
from tilewright.schedule.lowering.storage import Storage
from tilewright.schedule.lowering.summation import PLAIN_CHUNK, initial_value, summed_in_chunks

_MOST_OWNED = 16  # elements of a row that a thread keeps in registers
_SHORTEST_ROW = 8  # a shorter row would leave threads of the smallest team idle
_MANY_ROWS = 1024  # fewer rows need large teams to fill the GPU; more are better off in a warp each
_OWNED_OF_FEW, _OWNED_OF_MANY = 2, 8  # the elements for each thread, by default, in those two cases


def is_row_reduction(stage: Stage) -> bool:
    """Return whether a stage reduces rows that are worth a team, in the 32 bits a shuffle moves."""
    if stage.reduction is None or not reduces_rows(stage):
        return False
    length = typical(ix.product(axis.extent for axis in stage.reduce_axes))
    return itemsize(stage.reduction.dtype) == 4 and length >= _SHORTEST_ROW


class RowGroup:
    """A row group collects stages on the same rows, each rewritten over a row and a column."""

    def __init__(self, rows: Dim) -> None:
        self.row = Axis("row", rows)
        self.members: list[tuple[Stage, Axis | None]] = []
        self._columns: dict[Dim, Axis] = {}

    def admit(self, stage: Stage) -> bool:
        """Add a stage if it reads only its own elements of the members, and say if it was added."""
        extents = [axis.extent for axis in stage.axes]
        cuts = (n for n in range(len(extents) + 1) if ix.product(extents[:n]) == self.row.extent)
        cut = next(cuts, None)
        if cut is None or (stage.reduce_axes and (extents[cut:] or not is_row_reduction(stage))):
            return False
        at: dict[Symbol, Dim] = {}
        at |= zip(stage.axes, ix.unflatten(self.row, extents[:cut]), strict=False)
        column = None
        if along := (*stage.axes[cut:], *stage.reduce_axes):
            lengths = [axis.extent for axis in along]
            length = ix.product(lengths)
            column = self._columns.setdefault(length, Axis("column", length))
            at |= zip(along, ix.unflatten(column, lengths), strict=True)
        member = plan.reindexed(stage, (self.row,), at, stage.value)
        offsets = {other.buffer: other.offset for other, _ in self.members}
        fits = all(offsets.get(e.buffer, e.offset) == e.offset for e in member.loads)
        self.members += [(member, column)] * fits
        return fits


@dataclass(frozen=True)
class Rows:
    row: Axis
    members: Sequence[tuple[Stage, Axis | None]]
    wanted: Collection[Buffer]  # the buffers that later launches read
    team: int
    teams: int  # the teams in one thread block

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for stage, _ in self.members for buffer in reads(stage)]

    @property
    def writes(self) -> list[Buffer]:
        return [s.buffer for s, c in self.members if s.buffer in self.wanted or self.spills(s, c)]

    @property
    def shape(self) -> object:
        return self.team, self.teams

    def owned(self, column: Axis) -> int:
        return -(-(column.high + 1) // self.team)

    def spills(self, stage: Stage, column: Axis | None) -> bool:
        return bool(column and not stage.reduce_axes and self.owned(column) > _MOST_OWNED)

    def lower(self, storage: Storage) -> For:
        block = Axis("block", ix.ceil_div(self.row.extent, self.teams))
        thread = Axis("thread", self.team * self.teams)
        team = _Team(self, thread, storage)
        body = tuple(s for member in self.members for s in team.compute(*member))
        body = plan.allocated(team.own, Scope.REGISTER, body)
        body = plan.allocated(team.shared, Scope.BLOCK, body)
        # Spare teams repeat the last row, since every thread must come to each barrier.
        row = ix.minimum(block * self.teams + thread // self.team, self.row.extent - 1)
        return plan.grid(block, thread, (Let(self.row, row, body),))


class _Team:
    def __init__(self, rows: Rows, thread: Axis, storage: Storage) -> None:
        self._rows, self._thread, self._storage = rows, thread, storage
        self._rank = thread % rows.team
        self._turns: dict[Axis, Axis] = {}
        self._kept: dict[Buffer, Expr] = {}
        self.own: list[Buffer] = []
        self.shared: list[Buffer] = []

    def compute(self, stage: Stage, column: Axis | None) -> Body:
        storage, rows = self._storage, self._rows
        value = storage.lower(plan.substituted(stage.value, self._kept), {})
        reduction = next((e for e in expr.nodes(value) if isinstance(e, expr.Reduce)), None)
        if column is not None and reduction is None:
            if rows.spills(stage, column):
                return self._along(column, plan.stored(stage, value, storage, {}))
            slot = self._register(stage.buffer, rows.owned(column))[self._turn(column)]
            self._kept[stage.buffer] = slot
            out = plan.stored(stage, slot, storage, {}) if stage.buffer in rows.wanted else ()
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
            value = plan.epilogue(value, acc)
        slot = self._kept[stage.buffer] = self._register(stage.buffer, 1)[0]
        out = plan.stored(stage, slot, storage, {}) if stage.buffer in rows.wanted else ()
        return (*body, Store(slot, value), *plan.when(expr.guard(-self._rank), *out) * bool(out))

    def _register(self, like: Buffer, size: int) -> Buffer:
        self.own.append(self._storage.keep(Buffer(like.name, (size,), like.dtype)))
        return self.own[-1]

    def _turn(self, column: Axis) -> Axis:
        return self._turns.setdefault(column, Axis("turn", self._rows.owned(column)))

    def _along(self, column: Axis, body: Body) -> Body:
        turn, team = self._turn(column), self._rows.team
        at = turn * team + self._rank
        body = plan.when(expr.guard(column.extent - 1 - at), Let(column, at, body))
        if turn.high < _MOST_OWNED:
            return (plan.unrolled(turn, *body),)
        return (For(turn, ix.ceil_div(column.extent, team), body, Kind.SERIAL),)

    def _combined(self, acc: expr.Load, combine: str) -> Body:
        """Return statements that leave the whole row's result in every thread of the team."""
        team, thread = self._rows.team, self._thread
        masks = [expr.const(1 << n, "int32") for n in range(min(team, WARP).bit_length() - 1)]
        body: Body = tuple(Store(acc, Op("shuffle", (acc, m), acc.dtype), combine) for m in masks)
        if team <= WARP:
            return body
        parts = Buffer("parts", ((thread.high + 1) // WARP,), acc.dtype)
        self.shared.append(parts)
        first, other = thread // team * (team // WARP), Axis("warp", team // WARP - 1)
        return (
            *body,
            *plan.when(expr.guard(-(thread % WARP)), Store(parts[thread // WARP], acc)),
            Barrier(),
            Store(acc, parts[first]),
            plan.unrolled(other, Store(acc, parts[first + other + 1], combine)),
        )


def rows_launch(group: RowGroup, wanted: Collection[Buffer], space: Space) -> Rows:
    length = max(typical(column.extent) for _, column in group.members if column)
    count = typical(group.row.extent)
    sizes = [n for n in (8, 16, 32, 64, 128, 256, 512) if n == 8 or n < 2 * length]
    each = _OWNED_OF_FEW if count < _MANY_ROWS else _OWNED_OF_MANY
    team = space.count("team", sizes, max(length / each, min(length, WARP)))
    threads = space.choose("threads", (64, 128, 256), 128)
    return Rows(group.row, group.members, wanted, team, max(threads // team, 1))

"""This rule schedules attention in blocks of keys, and skips the keys outside the queries' spans.

A task packs the keys and values of one head. A strip of its queries then takes one block of keys
after another, so that the block stays in the cache while the strip reuses it. Each query keeps its
highest score so far, its sum of exponentials and its weighted values, and scales the sums down
when that score rises.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.attention import DOT, LOWEST, POWER, POWERS, TOTAL, Attention, Span, attention_of
from tilewright.ir.expr import Expr, Load, Reduce, apply
from tilewright.ir.index import Axis
from tilewright.ir.loops import Kind
from tilewright.ir.prim import Stage
from tilewright.ir.structure import Contraction, is_in_bounds
from tilewright.schedule.builder import ScheduleBuilder, define, substituted
from tilewright.schedule.cpu.product import Product, RegisterTile, choose_tile
from tilewright.schedule.cpu.rows import serial_nests
from tilewright.schedule.cpu.simple import (
    TASKS_PER_THREAD,
    loop_kind,
    map_nest,
    pack_nest,
    parallelize,
    row_nest,
)
from tilewright.schedule.knobs import Space
from tilewright.schedule.plan import Limit, Loop, Nest, Schedule, Sweep

_LONG = 2048  # without a mask, keys are taken in blocks by default if there can be more than this
USUAL_ROWS = 12  # of queries in a block; the register tiles are ranked for so many
_BLOCKS_IN_STRIP = 4  # of queries, by default


def schedule_key_blocks(
    builder: ScheduleBuilder, stages: Sequence[Stage], space: Space
) -> Schedule | None:
    """Return the schedule, or None for a kernel that is better taken in whole rows."""
    parts = attention_of(stages, builder.func.outputs)
    if parts is None or not parts.has_blocks:
        return None
    if not space.flag("key_blocks", parts.span is not None or parts.key.high >= _LONG):
        return None
    return KeyBlocks.schedule(builder, parts, stages, space)


def update(stage: Stage, value: Expr) -> Stage:
    return replace(stage, value=value)


class KeyBlocks:
    """Makes the schedule in float32. A subclass may prepare and multiply other operands."""

    @classmethod
    def schedule(
        cls, builder: ScheduleBuilder, parts: Attention, stages: Sequence[Stage], space: Space
    ) -> Schedule:
        kind, space = loop_kind(space, *stages), space.within("key_blocks")
        earlier = serial_nests(builder, parts.earlier, space.fixed(), None) if parts.earlier else []
        first = (parallelize(nest, kind) for nest in earlier)
        return builder.finish(*first, cls(builder, parts, space)._sweep(kind))

    def __init__(self, builder: ScheduleBuilder, parts: Attention, space: Space) -> None:
        self._builder, self._parts, self._space, self._query = builder, parts, space, parts.query
        self._heads = tuple(axis for axis in parts.rows if axis is not self._query)
        self._rows = (*parts.batch, *self._heads, self._query)
        heights = USUAL_ROWS // 2, USUAL_ROWS, 2 * USUAL_ROWS
        self._height = space.choose("rows", heights, USUAL_ROWS)
        self._packing: list[Stage] = []

    @cached_property
    def _copied(self) -> Stage:
        return define("queries", (*self._rows, self._parts.depth), self._parts.queries, True)

    def _sweep(self, kind: Kind) -> Sweep:
        parts, space, rows, key = self._parts, self._space, self._rows, self._parts.key
        zero = expr.const(0, "float32")
        peak = define("peak", rows, expr.const(LOWEST, "float32"), at_run_time=True)
        sums = define("sums", rows, zero, at_run_time=True)
        totals = define("totals", (*rows, parts.column), zero, at_run_time=True)
        state = peak, sums, totals
        block, tile = self._block(*state)

        size, unit = self._blocks(tile.columns)
        limit = parts.span and self._visited(parts.span, tile.columns)
        inner = *map(Loop, self._heads), Loop(self._query, self._height)
        blocks = Sweep((replace(block, loops=inner, limit=limit),), (Loop(key, size),))
        copies, queries = self._queries()
        attend = Sweep((*copies, blocks), (), (*queries,), limit and limit._replace(unit=unit))
        total: Expr = totals.read
        if parts.is_online:
            total = parts.normalized(total, substituted(parts.scale, {POWERS: sums.read}))
        result = update(parts.result, substituted(parts.result.value, {TOTAL: total}))

        height = self._height * space.choose("strip", (2, 4, 8, 16), _BLOCKS_IN_STRIP)
        part = self._part(kind, height)
        strips = Sweep(
            (*map(self._map, state), attend, self._map(result)),
            (Loop(self._query, height),),
            state,
            dealt=part,
        )
        packs, packed = self._packs(limit)
        tasks = tuple(Loop(axis, 1, kind) for axis in (*parts.batch, part) if axis)
        return Sweep((packs, strips), tasks, tuple(packed))

    def _blocks(self, unit: int) -> tuple[int, int]:
        """Return the keys in a block, and the multiple that a strip's first block starts at."""
        # A weight that is no plain power needs the sum of its whole row, so that row is one block.
        size = self._parts.key.high + 1
        size = self._space.choose("keys", (256, 512, 1024), 512) if self._parts.is_online else size
        return size + -size % unit, unit

    def _visited(self, span: Span, unit: int) -> Limit:
        return Limit(self._parts.key, unit, *span)

    def _queries(self) -> tuple[Sequence[Nest], Sequence[Stage]]:
        """Return the nests that prepare a strip's queries, and the stages that hold them."""
        return [self._copy(self._copied)], [self._copied]

    def _packs(self, limit: Limit | None) -> tuple[Sweep, Sequence[Stage]]:
        """Return the sweep that packs a head's keys and values, and the stages that hold them."""
        return Sweep(tuple(map(self._copy, self._packing)), limit=limit), self._packing

    def _part(self, kind: Kind, height: int) -> Axis | None:
        """Return the axis of the tasks that share one head, so that every thread has enough.

        They take strips in turn, and so equal shares of a causal mask. Each packs the keys again.
        """
        if kind is Kind.SERIAL or (threads := self._space.threads) == 1:
            return None
        heads = ix.product(axis.extent for axis in self._parts.batch)
        wanted = threads * self._space.choose("tasks", (1, 2, 4, 8), TASKS_PER_THREAD // 2)
        parts = (wanted + heads - 1) // ix.maximum(heads, 1)
        count = ix.minimum(parts, ix.ceil_div(self._query.extent, height))
        return None if count == 1 else Axis("part", count)

    def _block(self, peak: Stage, sums: Stage, totals: Stage) -> tuple[Sweep, RegisterTile]:
        """Return what some queries do with one block of keys, and the tile of their scores."""
        parts, rows, key = self._parts, self._rows, self._parts.key
        scores, first, tile = self._scores()
        own = scores.read  # one buffer holds the scores, and then their exponentials
        top = define("top", rows, apply("peak", Reduce("peak", (key,), own), peak.read), True)
        fade = define("fade", rows, apply("decay", peak.read - top.read), at_run_time=True)
        body = [
            first,
            self._along_keys(top),
            self._map(fade),
            self._map(update(peak, top.read)),
            self._map(update(scores, apply("decay", own - top.read))),
            self._along_keys(update(sums, Reduce("add", (key,), own) + sums.read * fade.read)),
        ]
        if parts.weight is not None and not parts.only_clears_nans:
            weight = substituted(parts.weight, {POWER: own, POWERS: sums.read})
            body.append(self._map(update(scores, weight)))
        mixing, private = self._mixing(scores, totals, totals.read * fade.read)
        return Sweep((*body, *mixing), private=(scores, top, fade, *private)), tile

    def _scores(self) -> tuple[Stage, Nest, RegisterTile]:
        """Return the stage of the scores, with its nest and its tile."""
        parts, queries, keys = self._parts, self._copied.read, self._parts.keys
        if not isinstance(keys, Load):  # it is computed along its rows, and only then transposed
            used = [a for a in (*parts.batch, parts.key, parts.depth) if a in expr.symbols(keys)]
            self._packing.append(define("keys", used, keys, at_run_time=True))
            keys = self._packing[-1].read
        scores = self._scored(Reduce("add", (parts.depth,), queries * keys))
        return scores, *self._product("scores", scores, queries, keys, parts.key)

    def _scored(self, dots: Expr) -> Stage:
        """Return the stage of the scores, given the dot products of the queries and the keys."""
        parts, score = self._parts, self._parts.score
        if span := parts.span:  # as a sum, it leaves the mask's loads unconditional
            score = parts.score_in_span + span.limit_score(expr.const(0, "float32"), parts.key)
        score = substituted(score, {})  # so that one node stands for every use of DOT
        for load in (e for e in expr.loads(score) if e.buffer is DOT):
            score = expr.swap(score, load, dots)
        return define("scores", (*self._rows, parts.key), score, at_run_time=True)

    def _mixing(
        self, weights: Stage, totals: Stage, kept: Expr
    ) -> tuple[Sequence[Nest], Sequence[Stage]]:
        """Return the nests that add a block's weighted values to `kept`, and their own stages."""
        parts, own = self._parts, weights.read
        mixed = update(totals, Reduce("add", (parts.key,), own * parts.values) + kept)
        return [self._product("totals", mixed, own, parts.values, parts.column)[0]], []

    def _product(
        self, name: str, stage: Stage, left: Expr, right: Expr, column: Axis
    ) -> tuple[Nest, RegisterTile]:
        space, batch = self._space.within(name), self._parts.batch
        tile = choose_tile(space, "float32", ix.minimum(self._query.extent, USUAL_ROWS), column)
        form = Contraction(right, left, self._rows[len(batch) :], column, batch)
        nest, copies = Product(stage, form, tile, {}).nest(space, self._builder)
        self._packing += copies
        return nest, tile

    def _copy(self, stage: Stage) -> Nest:
        """Return the nest of an operand's copy. Rows from a table are fetched a head ahead."""
        nest = pack_nest(stage, self._space.fixed())
        ahead = {head: head + 1 for head in self._parts.batch[-1:]}
        warm = (
            load.buffer[[ix.substitute(index, ahead) for index in load.indices]]
            for load in stage.loads
            if load.checked_values and all(map(is_in_bounds, expr.loads(*load.checked_values)))
        )
        return replace(nest, warm=(*nest.warm, *warm))

    def _map(self, stage: Stage) -> Nest:
        return map_nest(stage, self._space.fixed(), self._space.choose("unroll", (1, 2, 4), 4))

    def _along_keys(self, stage: Stage) -> Nest:
        accumulators = self._space.choose("accumulators", (2, 4, 8), 4)
        return row_nest(stage, self._space.fixed(), accumulators)

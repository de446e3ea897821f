"""This module runs attention as one launch on the tensor cores, with an online softmax.

Each warp scores 16 queries against the keys, a tile at a time. Scores and weights stay in
registers: the totals of the first product are laid out as the left operand of the second. A block
skips the tiles that lie outside the spans of all its queries.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.attention import DOT, POWER, POWERS, TOTAL, Attention, Span
from tilewright.ir.expr import Buffer, Const, Expr, Op, apply, bitcast, cast, unwidened
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.loops import (
    AwaitCopies,
    Barrier,
    Body,
    CommitCopies,
    For,
    If,
    Let,
    Scope,
    Statement,
    Store,
)
from tilewright.ir.matrix import WORD, Instruction
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import reindexed, substituted
from tilewright.schedule.cpu.words import word_of
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.fragments import SIDE, Planes, SharedTiles, multiply, planes, registers
from tilewright.schedule.gpu.plan import WARP, Launch, gpu_of, unrolled
from tilewright.schedule.gpu.tensor_product import stored_totals
from tilewright.schedule.gpu.tiles import LONGEST_SUM, tensor_instruction
from tilewright.schedule.knobs import Space, typical_points
from tilewright.schedule.lowering.storage import Storage, allocated, when

_QUERIES, _KEYS = (64, 32, 128, 16), (64, 32, 16)  # the options for a tile, the default first
_MOST_TOTALS = {2: 192, 4: 144}  # the keys and columns that fit in registers, by an element's bytes
_ROW_THREADS = 4  # so many neighbouring threads share a row of a fragment
_LOWEST = Const(float(np.finfo("float32").min), "float32")
_LIFT = 4096.0  # weights are at most 1, and this keeps small ones within float16's range


def attention_instruction(form: Attention, space: Space) -> Instruction | None:
    """Return the instruction for both products, if any tiles fit."""
    operands = form.queries, form.keys, form.values, _late_weight(form)
    types = {unwidened(e).dtype for e in operands if e is not None}
    dtype = types.pop() if types in ({"float16"}, {"bfloat16"}) else "float32"
    instruction = tensor_instruction(dtype, dtype, space.target)
    if not isinstance(form.column.extent, int) or ix.upper(form.key.extent) > LONGEST_SUM:
        return None
    return instruction if instruction and any(_fitting(form, instruction, space)) else None


def attention_launch(form: Attention, instruction: Instruction, space: Space) -> Launch:
    tiles = space.pick("tiles", {f"{q}x{k}": (q, k) for q, k in _fitting(form, instruction, space)})
    parts = form.queries, form.keys, form.values, form.score, form.result.value, form.weight
    read = [load.buffer for load in expr.loads(*(e for e in parts if e is not None))]

    def lower(storage: Storage) -> For:
        return _Block(form, instruction, tiles, storage).grid()

    return Launch("FusedAttention", tiles, read, form.result.writes, lower)


def _late_weight(form: Attention) -> Expr | None:
    """Return the weights if they need their row's whole sum, and so a second sweep of the keys."""
    return None if form.only_clears_nans else form.weight


def _padded(form: Attention, instruction: Instruction) -> tuple[int, int]:
    """Return the depth of the keys and the width of the values, in whole fragments."""
    depth, width = form.depth.high + 1, form.column.high + 1
    return depth + -depth % instruction.depth, width + -width % SIDE


def _fitting(form: Attention, instruction: Instruction, space: Space) -> Iterator[tuple[int, int]]:
    """Yield the numbers of queries and keys in each tile that fits the GPU and can be filled."""
    rows = typical_points(form.rows)
    (depth, width), size = _padded(form, instruction), itemsize(instruction.left)
    for queries, keys in product(_QUERIES, _KEYS):
        elements = queries * depth + 2 * keys * (depth + width)
        fits = elements * size <= gpu_of(space).most_shared_bytes
        is_filled = queries < max(2 * rows, 2 * SIDE) and keys < max(2 * form.key.high, 2 * SIDE)
        if fits and is_filled and keys + width <= _MOST_TOTALS[size]:
            yield queries, keys


class _Block:
    def __init__(
        self, form: Attention, instruction: Instruction, tiles: tuple[int, int], storage: Storage
    ) -> None:
        self._form, self._storage, self._instruction = form, storage, instruction
        (queries, keys), (depth, width) = tiles, _padded(form, instruction)
        self._batch, of_batch = plan.merged("batch", form.batch)
        self._row, of_rows = plan.merged("row", form.rows)
        self._at = of_batch | of_rows
        self._down = Axis("down", ix.ceil_div(self._row.extent, queries))
        self._tile = Axis("tile", ix.ceil_div(form.key.extent, keys))
        self._thread = thread = Axis("thread", queries // SIDE * WARP)
        self._top = self._down * queries + thread // WARP * SIDE  # the warp's first query
        q, k, v = map(self._operand, (form.queries, form.keys, form.values))
        self._q = SharedTiles(q, self._row, form.depth, queries, depth, 1, thread)
        self._k = SharedTiles(k, form.key, form.depth, keys, depth, 2, thread)
        self._v = SharedTiles(v, form.column, form.key, width, keys, 2, thread)
        # A thread has four of each 16×8 scores and totals, which lie in two rows.
        self._own: list[Buffer] = []
        self._scores, self._totals = map(self._registers, (keys // 2, width // 2))
        self._peak, self._before, self._powers = (self._registers(2) for _ in range(3))
        self._left, self._right = (self._registers(4, WORD) for _ in range(2))
        self._half = Axis("half", 2)
        self._first, self._end = (self._registers(2, "int32") for _ in range(2))  # of their spans
        self._weight = _late_weight(form)
        self._lift = _LIFT if self._weight is None and self._instruction.left == "float16" else 1

    def grid(self) -> For:
        form, half, n = self._form, self._half, Axis("n", self._totals.shape[0])
        zero = Const(0, "float32")
        start: Body = (
            *self._q.copy(0, self._down * self._q.size, 0),
            unrolled(n, Store(self._totals[n], zero)),
            unrolled(half, Store(self._peak[half], _LOWEST), Store(self._powers[half], zero)),
        )
        sweeps = self._within(span) if (span := form.span) else self._sweeps(0, self._tile.extent)
        body = allocated(self._own, Scope.REGISTER, (*start, *sweeps, *self._finish()))
        body = allocated([self._q.buffer, self._k.buffer, self._v.buffer], Scope.BLOCK, body)
        return plan.grid([self._batch, self._down], self._thread, body)

    def _operand(self, e: Expr) -> Expr:
        narrow = e if self._instruction.left == "float32" else unwidened(e)
        return self._storage.lower(narrow, self._at)

    def _registers(self, count: int, dtype: str = "float32") -> Buffer:
        self._own.append(Buffer("own", (count,), dtype))
        return self._own[-1]

    def _within(self, span: Span) -> Body:
        """Return the sweeps over the tiles that hold a key of any of the block's queries."""
        half, queries, keys = self._half, self._q.size, self._k.size
        count, tiles = self._form.key.extent, self._tile.extent

        def span_of(query: Dim) -> Span:
            first, end = (self._of_query(e, query) for e in span)
            return Span(apply("max", first, 0), apply("min", end, te.index(count, "int32")))

        # Each warp reads the spans of the whole block, so they all agree without a barrier.
        turn, ends = Axis("turn", -(-queries // WARP)), self._registers(2, "int32")
        own = span_of(self._query(half))
        other = span_of(self._down * queries + (turn * WARP + self._thread % WARP) % queries)
        widen = Store(ends[0], other.first, "min"), Store(ends[1], other.end, "max")
        # Even a block with no key visits one tile, so that the copy of its queries is awaited.
        last = te.index(ix.maximum(count - 1, 0), "int32")
        start, stop = (Symbol(name, 0, self._tile.high) for name in ("start", "stop"))
        body = self._sweeps(start, ix.minimum(stop + 1, tiles) - start)
        for symbol, key in ((start, ends[0]), (stop, apply("max", ends[0], ends[1] - 1))):
            body = (Let(symbol, te.checked(key, ix.maximum(count, 1)) // keys, body),)
        return (
            unrolled(half, Store(self._first[half], own.first), Store(self._end[half], own.end)),
            Store(ends[0], last),
            Store(ends[1], Const(0, "int32")),
            unrolled(turn, If(other.has_keys, widen)),
            *plan.shuffled(ends[0], "min", WARP),
            *plan.shuffled(ends[1], "max", WARP),
            *body,
        )

    def _sweeps(self, start: Dim, count: Dim) -> Body:
        """Return the loops over `count` tiles of keys, which leave the totals and row sums."""
        sweep, weight, half = partial(self._sweep, start, count), self._weight, self._half
        sum_rows = unrolled(half, *plan.shuffled(self._powers[half], "add", _ROW_THREADS))
        if weight is None:
            return (*sweep(*self._softmax(), *self._weighted_values()), sum_rows)
        sums = *sweep(*self._softmax(), reads_values=False), sum_rows, Barrier()
        return (*sums, *sweep(self._final_weights(weight), *self._weighted_values()))

    def _sweep(self, start: Dim, count: Dim, *work: Statement, reads_values: bool = True) -> Body:
        """Return a loop that scores each tile of keys and runs `work`, while the next is copied."""
        tile, keys = self._tile, self._k.size
        turn = Symbol("turn", 0, tile.high)

        def copy(number: Dim) -> Body:
            own = Axis("next", tile.extent)
            values = self._v.copy(own % 2, 0, own * keys) if reads_values else ()
            both = (*self._k.copy(own % 2, own * keys, 0), *values)
            is_visited = expr.guard(count - 1 - number)
            return (*when(is_visited, Let(own, start + number, both)), CommitCopies())

        body = AwaitCopies(0), Barrier(), *copy(turn + 1), *self._scored(), *work
        return (*copy(0), For(turn, count, (Let(tile, start + turn, body),)))

    def _scored(self) -> Body:
        instruction, scores = self._instruction, self._scores
        part, n = Axis("part", self._q.depth // instruction.depth), Axis("n", scores.shape[0])
        k, top = part * instruction.depth, self._thread // WARP * SIDE
        queries = planes(registers(self._left[0], 4), instruction)
        score = self._of_score(substituted(self._form.score_in_span, {DOT: scores[n]}), n)
        own = Store(scores[n], score)
        if self._form.span:
            masked: Body = unrolled(n, own), self._outside_the_spans(n)
        else:
            masked = (unrolled(n, own, self._past_the_keys(n, -math.inf)),)
        return (
            unrolled(n, Store(scores[n], Const(0, "float32"))),
            unrolled(
                part,
                self._q.load(self._left[0], 0, top, k, is_left=True),
                self._times(queries, self._k, k, scores),
            ),
            *masked,
        )

    def _times(self, left: Planes, right: SharedTiles, k: Dim, totals: Buffer) -> For:
        """Add the products of one left fragment and all right ones to the totals."""
        pair, j, instruction = Axis("pair", right.size // SIDE), Axis("j", 2), self._instruction
        in_pairs = right is self._v and instruction.left == "float32"
        load = right.load(self._right[0], self._tile % 2, SIDE * pair, k, False, in_pairs)
        theirs = planes(registers(self._right[2 * j], 2), instruction)
        products = multiply(instruction, totals[8 * pair + 4 * j], left, theirs)
        return unrolled(pair, load, unrolled(j, *products))

    def _key(self, n: Dim) -> Dim:
        return self._tile * self._k.size + n // 4 * 8 + self._thread % 4 * 2 + n % 2

    def _query(self, half: Dim) -> Dim:
        return self._top + self._thread % WARP // 4 + 8 * half

    def _of_query(self, e: Expr, query: Dim) -> Expr:
        """Return an expression at a query. One past the end is clamped."""
        row = self._row
        return expr.rewrite(
            self._storage.lower(e, self._at), {row: ix.minimum(query, row.extent - 1)}
        )

    def _of_score(self, e: Expr, n: Dim) -> Expr:
        """Return an expression at a thread's nth score. A key past the end is clamped."""
        key, own = self._form.key, self._of_query(e, self._query(n // 2 % 2))
        return expr.rewrite(own, {key: ix.minimum(self._key(n), key.extent - 1)})

    def _outside_the_spans(self, n: Axis) -> Statement:
        """Mask the scores outside their queries' spans. Most tiles have none, and test none."""
        first, end, score, keys = self._first, self._end, self._scores[n], self._k.size
        start = te.index(self._tile * keys, "int32")
        is_whole = (apply("max", first[0], first[1]) <= start) & (
            start + keys <= apply("min", end[0], end[1])
        )
        own = Span(first[n // 2 % 2], end[n // 2 % 2])
        return If(is_whole, (), (unrolled(n, Store(score, own.limit_score(score, self._key(n)))),))

    def _past_the_keys(self, n: Dim, value: float) -> Statement:
        is_past = expr.guard(self._key(n) - self._form.key.extent)
        return If(is_past, (Store(self._scores[n], Const(value, "float32")),))

    def _power(self, score: Expr, half: Dim) -> Expr:
        return Op("exp2", ((score - self._peak[half]) * math.log2(math.e),), "float32")

    def _softmax(self) -> Body:
        """Turn scores into exp(score - running maximum), and rescale earlier sums to match."""
        half, scores, totals = self._half, self._scores, self._totals
        n, m = Axis("n", scores.shape[0]), Axis("m", totals.shape[0])
        peak, before = self._peak[half], self._before[half]
        return (
            unrolled(half, Store(before, peak)),
            unrolled(n, Store(self._peak[n // 2 % 2], scores[n], "maxnum")),
            unrolled(
                half,
                *plan.shuffled(peak, "maxnum", _ROW_THREADS),
                Store(before, self._power(before, half)),
                Store(self._powers[half], before, "mul"),
            ),
            unrolled(
                n,
                Store(scores[n], self._power(scores[n], n // 2 % 2)),
                Store(self._powers[n // 2 % 2], scores[n], "add"),
            ),
            *[unrolled(m, Store(totals[m], self._before[m // 2 % 2], "mul"))]
            * (self._weight is None),
        )

    def _final_weights(self, weight: Expr) -> For:
        n = Axis("n", self._scores.shape[0])
        known = {POWER: self._power(self._scores[n], n // 2 % 2), POWERS: self._powers[n // 2 % 2]}
        value = self._of_score(substituted(weight, known), n)
        return unrolled(n, Store(self._scores[n], value), self._past_the_keys(n, 0))

    def _weighted_values(self) -> Body:
        instruction = self._instruction
        part = Axis("part", self._k.size // instruction.depth)
        if instruction.left == "float32":
            words = [bitcast(self._scores[4 * part + n], WORD) for n in (0, 2, 1, 3)]
            weights = planes(words, instruction)
        else:
            exact = [self._scores[8 * part + n] * self._lift for n in range(8)]
            high = [cast(x, instruction.left) for x in exact]
            low = [cast(x - cast(y, "float32"), y.dtype) for x, y in zip(exact, high, strict=True)]
            split = (high, low) if self._weight is None else (high,)
            weights = [[word_of(each[n : n + 2]) for n in range(0, 8, 2)] for each in split]
        kept = [self._registers(4, WORD) for _ in weights]
        stores = (
            Store(b[n], x) for b, p in zip(kept, weights, strict=True) for n, x in enumerate(p)
        )
        left = [registers(buffer[0], 4) for buffer in kept]
        products = self._times(left, self._v, part * instruction.depth, self._totals)
        return (unrolled(part, *stores, products),)

    def _finish(self) -> Body:
        form, half, j = self._form, self._half, Axis("j", self._v.size // 8)
        scale = substituted(form.scale, {POWERS: self._powers[half]}) * (1 / self._lift)
        factor = scale if self._weight is None else Const(1, "float32")
        axes = self._batch, self._row, form.column
        result = reindexed(form.result, axes, self._at)
        corner = self._top, 8 * j

        def total(n: Dim) -> Expr:
            value = self._totals[4 * j + n] * self._powers[n // 2]
            if form.only_clears_nans:  # a row's weights are NaN in all places or in none
                return expr.select(apply("isnan", self._powers[n // 2] * 0), 0, value)
            return value

        return (
            unrolled(half, Store(self._powers[half], factor)),
            unrolled(j, stored_totals(result, TOTAL, total, corner, self._thread, self._storage)),
        )

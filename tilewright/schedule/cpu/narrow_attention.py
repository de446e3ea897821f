"""This rule schedules attention in int16, in the blocks of keys that its definition has.

Operands are rounded as they are packed, two codes to a word. The word of a query or a key holds
elements that lie half a row apart, and that of the values holds one column of neighbouring keys.
So packing takes whole vectors, and a row of the weights' codes is multiplied where it lies.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir import narrow_attention as narrow
from tilewright.ir.attention import DOT, Attention, Span
from tilewright.ir.expr import Const, Expr, Op, Reduce, cast
from tilewright.ir.index import Axis, Dim
from tilewright.ir.matrix import INSTRUCTIONS
from tilewright.ir.narrow_attention import KEY_BLOCK, VALUE_LIMIT, WEIGHT_LIMIT
from tilewright.ir.prim import Stage
from tilewright.schedule.builder import ScheduleBuilder, define
from tilewright.schedule.cpu.attention import USUAL_ROWS, KeyBlocks, update
from tilewright.schedule.cpu.product import RegisterTile, choose_tile
from tilewright.schedule.cpu.simple import map_nest, row_nest
from tilewright.schedule.cpu.words import word_of
from tilewright.schedule.knobs import Space
from tilewright.schedule.layout import Layout
from tilewright.schedule.plan import Limit, Loop, Nest, Sweep, Tensorized

_PACKED_KEYS = 48  # are rounded at a time, so that their copies stay in the L1 cache


def _stage(name: str, axes: Sequence[Axis], value: Expr) -> Stage:
    return define(name, axes, value, at_run_time=True)


def _unscaled(score: Expr) -> tuple[Expr, float]:
    """Return a score without the constant factors of its dot product, and their product."""
    dots = {load for load in expr.loads(score) if load.buffer is DOT}
    match [e for e in expr.nodes(score) if not dots.isdisjoint(expr.children(e))]:
        case [Op("mul", (_, Const(factor))) as scaled]:
            rest, others = _unscaled(expr.swap(score, scaled, DOT[()]))
            return rest, factor * others
    return score, 1


class _Rows(NamedTuple):
    """These stages hold the rows of an operand, and what rounding them needs."""

    copy: Stage
    bits: Stage
    extent: Stage
    inverse: Stage
    limit: int

    @staticmethod
    def of(name: str, value: Expr, axes: Sequence[Axis], limit: int) -> "_Rows":
        copy = _stage(name, axes, value)
        bits = _stage("bits", axes[:-1], narrow.largest_bits(copy.read, axes[-1]))
        extent = _stage("extent", bits.axes, narrow.row_extent(bits.read))
        inverse = _stage("inverse", bits.axes, narrow.inverse(extent.read))
        return _Rows(copy, bits, extent, inverse, limit)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.copy, self.bits, self.extent, self.inverse

    def words(self, axis: Axis, places: Callable[[Axis], Sequence[Dim]]) -> Stage:
        """Return the codes in words along `axis`. `places` says which two a word holds."""
        word = Axis("word", ix.ceil_div(axis.extent, 2))
        code = narrow.code(self.copy.read, self.inverse.read, self.limit)
        each = ((expr.guard(axis.extent - 1 - at), {axis: at}) for at in places(word))
        halves = [cast(te.select(fits, expr.rewrite(code, at), 0), "int16") for fits, at in each]
        return _stage("words", [word if a is axis else a for a in self.copy.axes], word_of(halves))

    def in_words(self) -> Stage:
        return self.words(self.copy.axes[-1], lambda word: (word, word + word.extent))


class NarrowKeyBlocks(KeyBlocks):
    def __init__(self, builder: ScheduleBuilder, parts: Attention, space: Space) -> None:
        score, factor = _unscaled(parts.score)
        super().__init__(builder, replace(parts, score=score), space)
        target, batch, key, depth = space.target, parts.batch, parts.key, parts.depth
        rows = [row for row in INSTRUCTIONS.values() if row.left == "int16"]
        # A CPU that has none of them runs the definition of the first.
        usable = [row for row in rows if row.feature_of(target)] or rows[:1]
        ranked = sorted(usable, key=lambda row: -row.rate_on(target))[:2]
        self._instruction = space.pick("instruction", {row.name: row for row in ranked})
        limit = narrow.score_limit(depth)
        self._q = _Rows.of("queries", parts.queries, (*self._rows, depth), limit)
        self._k = _Rows.of("keys", parts.keys, (*batch, key, depth), limit)
        self._v = _Rows.of("values", parts.values, (*batch, key, parts.column), VALUE_LIMIT)
        self._query_words, self._key_words = self._q.in_words(), self._k.in_words()
        self._key_panels = _stage(
            "panels", (*batch, self._key_words.axes[-1], key), self._key_words.read
        )
        self._value_panels = self._v.words(key, lambda word: (2 * word, 2 * word + 1))
        self._query_scale = _stage("scale", self._rows, self._q.extent.read * (factor / limit))
        self._key_scale = _stage("scale", (*batch, key), self._k.extent.read * (1 / limit))

    def _visited(self, span: Span, unit: int) -> Limit:
        """Return the keys to visit, which are whole words of the values."""
        return Limit(self._parts.key, unit, span.first, span.end + (span.end & 1))

    def _blocks(self, unit: int) -> tuple[int, int]:
        return KEY_BLOCK, KEY_BLOCK

    def _queries(self) -> tuple[Sequence[Nest], Sequence[Stage]]:
        words, scale = self._query_words, self._query_scale
        nests = *self._measured(self._q), self._map(words), self._map(scale)
        return nests, (*self._q.stages, words, scale)

    def _packs(self, limit: Limit | None) -> tuple[Sweep, Sequence[Stage]]:
        k, v, key, fixed = self._k, self._v, self._parts.key, self._space.fixed()
        rounding = *self._measured(k), self._map(self._key_words), self._map(self._key_scale)
        keys = Sweep(
            (*rounding, map_nest(self._key_panels, fixed)),
            private=(*k.stages, self._key_words),
        )
        pairs = Limit(self._value_panels.axes[-2], 1, te.index(key // 2), te.index(key // 2 + 1))
        paired = Sweep((map_nest(self._value_panels, fixed),), limit=pairs)
        values = Sweep((*self._measured(v), paired), private=(v.copy, v.bits, v.inverse))
        each = Sweep((keys, values), (Loop(key, _PACKED_KEYS),))
        kept = self._key_panels, self._key_scale, self._value_panels, v.extent
        return Sweep((each,), limit=limit), kept

    def _measured(self, rows: _Rows) -> tuple[Nest, ...]:
        bits = row_nest(rows.bits, self._space.fixed(), 1)
        return self._copy(rows.copy), bits, self._map(rows.extent), self._map(rows.inverse)

    def _scores(self) -> tuple[Stage, Nest, RegisterTile]:
        parts, panels = self._parts, self._key_panels
        word, within = panels.axes[-2], Axis("within", 2)
        left = self._query_words.buffer[(*self._rows, word)]
        dots = Reduce("add", (word, within), Op("dot", (left, panels.read), "int32"))
        # A key outside the span may be NaN.
        scale: Expr = self._key_scale.read
        scale = te.select(parts.span.holds(parts.key), scale, 0) if parts.span else scale
        scores = self._scored(cast(dots, "float32") * (self._query_scale.read * scale))
        unroll = self._space.choose("scores.unroll", (1, 2, 4), 1)
        return scores, *self._dots("scores", scores, panels, Loop(word, unroll), KEY_BLOCK)

    def _mixing(
        self, weights: Stage, totals: Stage, kept: Expr
    ) -> tuple[Sequence[Nest], Sequence[Stage]]:
        parts, rows, key, own = self._parts, self._rows, self._parts.key, weights.read
        scaled = update(weights, narrow.weight(own, self._v.extent.read, parts))
        largest, total = (_stage(c, rows, Reduce(c, (key,), own)) for c in ("peak", "add"))
        extent = _stage("extent", rows, narrow.weights_extent(largest.read, total.read))
        inverse = _stage("inverse", rows, narrow.inverse(extent.read))
        code = cast(narrow.code(own, inverse.read, WEIGHT_LIMIT), "int16")
        codes = _stage("codes", weights.axes, code)
        # The last word of an odd row reaches past it. The values have a zero there.
        dims = range(len(codes.axes))
        self._builder.layouts[codes.buffer] = replace(Layout.ordered(dims), spare={dims[-1]: 1})
        right = self._value_panels.buffer[(*parts.batch, key // 2, parts.column)]
        sums = Reduce("add", (key,), Op("dot", (codes.read, right), "int32"))
        mixed = cast(sums, "float32") * (1 / (WEIGHT_LIMIT * VALUE_LIMIT)) * extent.read + kept
        last, _ = self._dots("totals", update(totals, mixed), self._value_panels, Loop(key, 2))
        bounds = map(self._along_keys, (largest, total))
        nests = self._map(scaled), *bounds, *map(self._map, (extent, inverse, codes)), last
        return nests, (largest, total, extent, inverse, codes)

    def _dots(
        self, name: str, stage: Stage, panels: Stage, along: Loop, block: int | None = None
    ) -> tuple[Nest, RegisterTile]:
        """Return the nest of a product, and lay out its panels. Its tile divides any `block`."""
        *batch, _, column = panels.axes
        query, instruction, last = self._parts.query, self._instruction, len(panels.axes) - 1
        height = ix.minimum(query.extent, USUAL_ROWS)
        tile = choose_tile(self._space.within(name), "int32", height, column, instruction, block)
        levels = *((d, 1) for d in range(len(batch))), (last, tile.columns), (last - 1, 1)
        self._builder.layouts[panels.buffer] = Layout((*levels, (last, 1)))
        rows = (Loop(a, tile.rows if a is query else 1) for a in self._rows[len(batch) :])
        loops = *map(Loop, batch), Loop(column, tile.columns), *rows, along
        return Nest(
            stage, loops, column, tile.lanes, tensorized=Tensorized(instruction, query)
        ), tile

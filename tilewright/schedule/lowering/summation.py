"""This module splits long float32 sums into chunks, in the loops of any rule and device.

An accumulator that has taken n nearly equal terms errs by up to n/3 roundings, all in one
direction. So each accumulator is added to a total and cleared after every chunk of terms.
"""

from dataclasses import dataclass, replace

from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.loops import Alloc, Body, For, If, Kind, Let, Scope, Statement, Store
from tilewright.ir.types import is_float

# The most terms that one accumulator takes. Emptying costs about as much as four terms, so a
# product's tile, which is bound by arithmetic, gets long chunks. Other sums are bound by memory.
PLAIN_CHUNK, TILE_CHUNK = 128, 1024


def initial_value(combine: str, dtype: str) -> Expr:
    """Return what an accumulator starts from. Unlike +0, adding to -0 is an exact no-op."""
    is_sum = combine == "add" and is_float(dtype)
    return expr.Const(-0.0, dtype) if is_sum else expr.identity(combine, dtype)


def total_type(combine: str, dtype: str, chunks: int) -> str:
    """Return the type that can combine the results of so many chunks without losing accuracy."""
    return "float64" if (combine, dtype) == ("add", "float32") and chunks > PLAIN_CHUNK else dtype


def summed_in_chunks(
    feed: Body, acc: Buffer, lanes: int, chunk: int, scope: Scope = Scope.REGISTER
) -> Body:
    """Return loops that leave the same sums in `acc` as `feed`, but add `chunk` terms at a time.

    `acc` is accessed in vectors of `lanes`, and the totals are kept in `scope`. Short sums and
    other reductions come back unchanged.
    """
    terms = _terms(feed, acc)
    if acc.dtype != "float32" or ix.upper(terms) <= chunk:
        return feed
    total = Buffer("totals", acc.shape, total_type("add", acc.dtype, ix.upper(terms) // chunk))
    vector = Symbol("vector", 0, ix.upper(acc.shape[0]) // lanes - 1)
    lane = Symbol("lane", 0, lanes - 1)
    own, kept = (buffer[vector * lanes + lane] for buffer in (acc, total))

    def each(*stores: Store) -> Body:
        """Return a loop over all accumulators, which runs only if the sum exceeds a chunk."""
        inner = For(lane, lanes, stores, Kind.VECTOR if lanes > 1 else Kind.UNROLLED, lanes)
        outer = For(vector, vector.high + 1, (inner,), Kind.UNROLLED)
        return (If(expr.guard(terms - chunk - 1), (outer,)),)

    clear = each(Store(kept, initial_value("add", total.dtype)))
    empty = each(
        Store(kept, expr.cast(own, total.dtype), "add"), Store(own, initial_value("add", acc.dtype))
    )
    finish = each(Store(own, expr.cast(kept, acc.dtype), "add"))
    return (Alloc(total, scope, (*clear, *_Chunker(acc, chunk, empty).body(feed), *finish)),)


def _terms(body: Body, acc: Buffer) -> Dim:
    """Bound the terms that a body adds to one accumulator, using only symbols from outside it."""

    def count(s: Statement) -> Dim:
        if isinstance(s, Store):
            return int(s.target.buffer is acc and s.combine == "add")
        if not isinstance(s, loops.Compound):
            return 0
        inner = _terms(s.body, acc)
        if isinstance(s, If):
            return ix.maximum(inner, _terms(s.otherwise, acc))
        if isinstance(s, For | Let) and s.var in ix.leaves(inner):
            inner = ix.upper(inner)
        if not isinstance(s, For):
            return inner
        stores = (e for e in loops.statements(s.body) if isinstance(e, Store))
        picks_one = any(e.target.buffer is acc and s.var in expr.symbols(e.target) for e in stores)
        return inner if picks_one else inner * s.extent

    return ix.total(map(count, body))


@dataclass(frozen=True)
class _Chunker:
    acc: Buffer
    chunk: int
    empty: Body

    def body(self, body: Body) -> Body:
        """Return the same statements with their long loops in chunks."""
        chunked = tuple(self._statement(s) if self._is_long(s) else s for s in body)
        # Short statements add terms too, and a long loop of free extent may never empty those.
        return chunked if all(map(self._is_long, body)) else (*chunked, *self.empty)

    def _is_long(self, s: Statement) -> bool:
        return ix.upper(_terms((s,), self.acc)) > self.chunk

    def _statement(self, s: Statement) -> Statement:
        if isinstance(s, If):
            return If(s.condition, self.body(s.body), s.otherwise and self.body(s.otherwise))
        assert isinstance(s, For | Let | Alloc)
        each = ix.upper(_terms(s.body, self.acc))
        if each > self.chunk or not isinstance(s, For) or s.kind is not Kind.SERIAL:
            return replace(s, body=self.body(s.body))
        turns = self.chunk // each
        chunks = -(-ix.upper(s.extent) // turns)
        if isinstance(s.extent, int):  # chunks of one size, where they can be
            turns = -(-s.extent // chunks)
        outer, inner = Symbol("block", 0, chunks - 1), Symbol("turn", 0, turns - 1)
        length = ix.minimum(turns, s.extent - outer * turns)
        part = For(inner, length, (Let(s.var, outer * turns + inner, s.body),))
        return For(outer, ix.ceil_div(s.extent, turns), (part, *self.empty))

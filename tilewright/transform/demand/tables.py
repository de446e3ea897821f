"""This module adds the kernels that find, in each run, the rows that some stages need.

Rows that a query attends to are needed, and are then queries themselves. So the set grows once by
the keys of its queries. If it would then grow again, every row is taken.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

from tilewright.ir import Var, expr, te
from tilewright.ir import index as ix
from tilewright.ir.attention import Span
from tilewright.ir.expr import TRUE, Buffer, Expr, apply
from tilewright.ir.graph import Binding, bind_dim
from tilewright.ir.index import Axis, Dim, Shape, Symbol
from tilewright.ir.prim import Opaque
from tilewright.ir.script import Script, as_index
from tilewright.ir.sizes import FEW_ROWS, sampled
from tilewright.ir.types import TensorType
from tilewright.transform.demand.flow import Flow, Kernel, free_axes, stage_over
from tilewright.transform.demand.masks import END, MaskedAttention, at_both_ends
from tilewright.transform.demand.needs import Attended, Demand, Need, Picked, Term

Rows: TypeAlias = tuple[Axis, ...]  # the axes of a stage that are packed into one
_Set: TypeAlias = Callable[[Rows], Expr]  # says whether a row belongs to a set


def extents_of(rows: Sequence[Axis]) -> Shape:
    return tuple(axis.extent for axis in rows)


@dataclass(frozen=True)
class RowTables:
    numbers: Buffer  # each row's number among the needed ones, or -1
    places: Buffer  # the flat position of each needed row
    count: Symbol

    def place(self, row: Axis) -> tuple[Dim, ...]:
        shape = self.numbers.shape
        # The guard keeps a kernel safe at any sizes, such as those that it is timed at.
        return ix.unflatten(te.checked(te.read(self.places, [row]), ix.product(shape)), shape)


def tabulate_rows(demand: Demand, plan: Mapping[Buffer, Rows]) -> RowTables:
    """Return the tables of all the rows that these stages need. Their rows must be alike."""
    flow, grid = demand.flow, tuple(Axis("i", a.extent) for a in next(iter(plan.values())))
    needs = {_on_grid(n, rows, grid): None for key, rows in plan.items() for n in demand.needs[key]}
    found = {term.condition.kernel for need in needs for term in need}
    kernel = next(k for k in reversed(flow.kernels.values()) if k in found).beside("needed_rows")
    finder = _Finder(flow, plan, grid, kernel)
    inner = [n for n in needs if any(finder.has_queries_here(term) for term in n)]
    rows = finder.union([need for need in needs if need not in inner], None)
    if inner:
        rows = finder.union(inner, rows)
        wider = finder.union(inner, rows)
        is_new = wider(grid) & apply("xor", rows(grid), TRUE)
        is_open = flow.tabulate_over("or", grid, is_new, kernel)
        return _numbered(flow, grid, apply("or", rows(grid), is_open), kernel)
    return _numbered(flow, grid, rows(grid), kernel)


def _on_grid(need: Need, rows: Rows, grid: Rows) -> Need:
    """Return a need in terms of the common axes, for any value of its stage's other axes."""
    values = dict(zip(rows, grid, strict=True))

    def moved(index: Dim | None) -> Dim | None:
        is_row = index and any(leaf in values for leaf in ix.leaves(index))
        return ix.substitute(index, values) if index and is_row else None

    terms = (term._replace(at=tuple(map(moved, term.at))) for term in need)
    return tuple(term for term in terms if term.axes)


@dataclass(frozen=True)
class _Finder:
    flow: Flow
    plan: Mapping[Buffer, Rows]
    grid: Rows
    kernel: Kernel

    def has_queries_here(self, term: Term) -> bool:
        """Return whether a term is about the keys of queries that are themselves in the set."""
        if isinstance(condition := term.condition, Picked):
            return any(map(self.has_queries_here, condition.need))
        return isinstance(condition, Attended) and self._queries(condition) is not None

    def _queries(self, condition: Attended) -> Rows | None:
        """Return the attention's axes that number its queries in the set, if its users agree."""
        places = set()
        for user in condition.users:
            node = self.flow.nodes[user]
            assert isinstance(node, MaskedAttention)
            if user not in self.plan:
                return None
            places.add(tuple(map((*node.parts.batch, *node.parts.rows).index, self.plan[user])))
        return self.plan[condition.users[0]] if len(places) == 1 else None

    def union(self, needs: Sequence[Need], queries: _Set | None) -> _Set:
        """Return the set of some queries, and of the rows that any of some needs asks for."""
        each = [self._all_hold(need, queries) for need in needs]
        each += [queries(self.grid)] if queries else []
        value = reduce(partial(apply, "or"), each) if each else expr.FALSE
        table = self.flow.tabulate(self.grid, value, self.kernel)
        return lambda at: expr.rewrite(table, dict(zip(self.grid, at, strict=True)))

    def _all_hold(self, need: Need, queries: _Set | None) -> Expr:
        return reduce(Expr.__and__, [TRUE, *(self._holds(term, queries) for term in need)])

    def _holds(self, term: Term, queries: _Set | None) -> Expr:
        condition, flow = term.condition, self.flow
        if isinstance(condition, Picked):
            is_read = self._all_hold(condition.need, queries)
            value = te.select(is_read, condition.is_picked, expr.FALSE)
        elif isinstance(condition, Attended):
            value = self._keys(condition, queries)
        else:
            value = condition.value
        at = dict(zip(condition.axes, term.at, strict=True))
        given = {axis: index for axis, index in at.items() if index is not None}
        if len(given) < len(at):
            value = flow.tabulate_over("or", [a for a in at if a not in given], value, self.kernel)
        is_inside = expr.inside([*given.values()], [axis.extent for axis in given])
        return te.select(is_inside, expr.rewrite(value, given), expr.FALSE)

    def _keys(self, condition: Attended, queries: _Set | None) -> Expr:
        """Return whether a key lies between the first and the last that an item's queries see."""
        node, rows = condition.attention, self._queries(condition)
        key, is_needed = node.parts.key, queries(rows) if queries and rows else TRUE
        count = te.index(key.extent, "int32")
        term = te.select(is_needed, node.margins, count)
        others = [axis for axis in free_axes(term) if axis not in (*condition.axes, END)]
        before, after = at_both_ends(self.flow.tabulate_over("min", others, term, self.kernel))
        return Span(before, count - after).holds(key)


def _numbered(flow: Flow, grid: Rows, is_needed: Expr, kernel: Kernel) -> RowTables:
    shape, total = extents_of(grid), ix.product(extents_of(grid))
    flags = stage_over("needed_rows", grid, is_needed)
    counted = [Axis("k", extent) for extent in shape]
    ones = te.cast(flags.buffer[counted], "int64")
    sums = stage_over("count", (), te.reduce("add", counted, ones))
    numbers, places = _numbers(flags.buffer), _places(flags.buffer)
    flow.add(flags, kernel)
    for stage in (sums, numbers, places):
        flow.add(stage, kernel.beside(kernel.name))
    count = Symbol("needed_rows", 0, ix.upper(total), _likely_counts(total))
    bound = bind_dim(count, flow.value_of(sums.buffer))
    binding = Binding(Var("v", TensorType((), "int64")), bound)
    flow.add_foreign(binding, kernel.beside(""))
    flow.binders[count] = flow.buffer_of(binding.var)
    return RowTables(numbers.writes[0], places.writes[0], count)


def _likely_counts(total: Dim) -> list[int]:
    """Return the likely numbers of rows. A single row is one only where a given size says so."""
    is_often_one = any(1 in n.likely and max(n.likely) > FEW_ROWS for n in ix.leaves(total))
    counts = dict.fromkeys(count for (count,) in sampled(total))
    return [count for count in counts if count > 1 or is_often_one]


def _numbers(flags: Buffer) -> Opaque:
    script, numbers = Script(), Buffer("numbers", flags.shape, "int64")
    count = script.variable(te.const(0, "int64"))
    with script.each(*flags.shape) as at:
        script.set(numbers[at], te.select(flags[at], count, -1))
        script.set(count, te.cast(flags[at], "int64"), "add")
    return script.stage([numbers])


def _places(flags: Buffer) -> Opaque:
    total = ix.product(flags.shape)
    script, places = Script(), Buffer("places", (total,), "int64")
    with script.each(total) as at:
        script.set(places[at], 0)
    count = script.variable(te.const(0, "int64"))
    with script.each(*flags.shape) as at, script.when(flags[at]):
        script.set(places[as_index(count, total)], te.index(ix.flatten(at, flags.shape)))
        script.set(count, 1, "add")
    return script.stage([places])

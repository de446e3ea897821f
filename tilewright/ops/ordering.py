"""These operators rank and select. Each gives positions, and gathers then fetch the elements."""

from collections.abc import Callable

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import FALSE, Expr, Load, apply, guard, select
from tilewright.ir.index import Dim
from tilewright.ir.script import Row, Script, as_index
from tilewright.ir.te import Tensor
from tilewright.ops.radix import Sorter, insert, sort_key
from tilewright.ops.shapes import operator, require

_FEW = 32  # up to so many top elements are found by insertion, without a sort
_FIRST_STRETCH = 16  # columns, which is about a line of the cache

_Key = Callable[[Dim | Expr, Dim | Expr], Expr]  # of a row and a column


@operator
def true_positions(mask: Tensor) -> Tensor:
    """Return the number of true flags, then their positions, in a tensor of n + 1 numbers."""
    (n,), script = mask.shape, Script()
    result = te.placeholder([n + 1], "int64", "true_positions")
    count = script.variable(te.index(0))
    with script.each_near(te.index(0), te.index(n), n, lambda i: mask[i]) as i:
        # Every position is written, and kept only if it counts, so no branch is mispredicted.
        script.set(Row(result)[count + 1], te.index(i))
        script.set(count, mask[i], "add")
    script.set(result[0], count)
    return script.define([result])


@operator
def ranking(keys: Tensor, *, count: Dim, descending: bool) -> Tensor:
    """Return the positions of the first `count` rows of keys [..., n, m], in lexicographic order.

    Equal rows keep their order, and a NaN ranks above everything.
    """
    (*batch, n, width), script = keys.shape, Script()
    result = te.placeholder([*batch, count], "int64", "ranking")
    wanted = ix.minimum(count, n)
    with script.each_row(*batch) as at:

        def key(row: Dim | Expr, column: Dim | Expr = 0) -> Expr:
            return sort_key(Row(keys, (*at, as_index(row, n)))[column], descending)

        def rank(condition: Expr, method: Callable[[], Row]) -> None:
            if condition is not FALSE:
                with script.when(condition):
                    positions = method()
                    with script.each(wanted) as (i,):
                        script.set(result[(*at, i)], positions[i])

        if width == 1:
            rank(guard(wanted - 1, _FEW - wanted), lambda: _first_few(script, key, n, wanted))
            rank(guard(wanted - _FEW - 1), lambda: _first_many(script, key, n, wanted))
        else:
            rank(guard(wanted - 1), lambda: _by_columns(script, key, n, width))
    return script.define([result])


def _first_few(script: Script, key: Callable[[Dim], Expr], n: Dim, count: Dim) -> Row:
    """Select a few elements by insertion into a sorted list of the best so far."""
    keys = script.small_array(_FEW, key(0).dtype, "keys")
    positions = script.small_array(_FEW, "int64", "positions")
    with script.each(count) as (i,):
        insert(script, keys, positions, te.index(0), te.index(i), key(i), te.index(i))
    bound = script.variable(keys[count - 1])
    with script.each_where(te.index(count), te.index(n), n, lambda i: key(i) < bound) as i:
        insert(script, keys, positions, te.index(0), te.index(count - 1), key(i), te.index(i))
        script.set(bound, keys[count - 1])
    return positions


def _first_many(script: Script, key: Callable[[Dim], Expr], n: Dim, count: Dim) -> Row:
    """Select many elements: buffer those that beat the worst one kept, and sort when it fills.

    A sort comes only after twice `count` new elements, so the time is linear for any input.
    """
    room = ix.minimum(4 * count, n)
    sorter, best, end = Sorter(script, room, key(0).dtype, n), te.index(count), te.index(n)
    with script.each(room) as (i,):
        sorter.put(i, key(i), te.index(i))
    size, seen = (script.variable(te.index(room)) for _ in range(2))
    with script.as_long_as(size > 0):
        sorter.sort(te.index(0), size, best)
        script.set(size, select(seen < end, best, 0))
        bound = script.variable(sorter.keys[count - 1])
        with script.as_long_as(apply("and", seen < end, size < 3 * best)):
            stop = script.variable(apply("min", seen + 4 * best - size, end))
            with script.each_where(seen, stop, n, lambda i: key(i) < bound) as i:
                sorter.put(size, key(i), te.index(i))
                script.set(size, 1, "add")
            script.set(seen, stop)
    return sorter.positions


def _by_columns(script: Script, key: _Key, n: Dim, width: Dim) -> Row:
    """Sort rows by repeatedly sorting each group of ties on the first column that differs."""
    sorter = Sorter(script, n, key(0, 0).dtype, n)
    keys, positions = sorter.keys, sorter.positions
    # At a group's first index, these hold its end and the number of columns its rows are tied in.
    ends, tied = script.array(n, sorter.place_type, "ends"), script.array(n, "int64", "tied")
    with script.each(n) as (i,):
        script.set(positions[i], te.index(i))
    script.set(ends[0], te.index(n))
    script.set(tied[0], 0)
    start = script.variable(te.index(0))
    with script.as_long_as(start < te.index(n)):
        end = script.variable(te.cast(ends[start], "int64"))
        column = script.variable(select(end - start > 1, tied[start], te.index(width)))
        _skip_ties(script, key, positions, (start, end, n), column, width)
        with script.when(column < te.index(width)):
            with script.between(start, end, n) as i:
                script.set(keys[i], key(positions[i], column))
            sorter.sort(start, end, end)
            group = script.variable(start)
            with script.between(start, end, n) as i:
                script.set(group, select(keys[group] < keys[i], te.index(i), group))
                script.set(ends[group], te.index(i + 1))
                script.set(tied[i], column + 1)
        with script.otherwise():
            script.set(start, end)
    return positions


def _skip_ties(
    script: Script, key: _Key, rows: Row, group: tuple[Expr, Expr, Dim], column: Load, width: Dim
) -> None:
    """Advance `column` to the first column in which the rows of a group differ.

    Rows are compared in stretches that double in length, so little is read past that column.
    """
    stretch = script.variable(te.index(_FIRST_STRETCH))
    with script.as_long_as(apply("and", column < te.index(width), stretch > 0)):
        stop = script.variable(apply("min", column + stretch, te.index(width)))
        first, limit = script.variable(rows[group[0]]), script.variable(stop)
        with script.between(*group) as i, script.between(column, limit, width) as j:
            differs = apply("xor", key(rows[i], j), key(first, j)) > 0
            with script.when(differs):
                script.set(limit, te.index(j), "min")
        script.set(stretch, select(limit < stop, 0, 2 * stretch))
        script.set(column, limit)


@operator
def group_numbers(order: Tensor, is_first: Tensor) -> Tensor:
    """Return the number of each item's group. `is_first` marks where a group starts in `order`."""
    (n,), script = order.shape, Script()
    result = te.placeholder([n], "int64", "group_numbers")
    number = script.variable(te.index(-1))
    with script.each(n) as (i,):
        script.set(number, is_first[i], "add")
        script.set(Row(result)[order[i]], number)
    return script.define([result])


@operator
def quantiles(sums: Tensor, shares: Tensor) -> Tensor:
    """Return where each row of running sums first reaches each positive share of its total.

    If the total is NaN, that is where the sums first leave 0.
    """
    (*batch, n), script = sums.shape, Script()
    require(n != 0, "It has no classes to pick from.")
    result = te.placeholder(shares.shape, "int64", "quantiles")
    outer, at = te.grid(batch)
    row = Row(sums, at)
    with script.each(shares.shape[-1]) as (i,):
        wanted = script.variable(shares[(*at, i)] * row[te.index(n - 1)])
        first, count = script.variable(te.index(0)), script.variable(te.index(n))
        with script.as_long_as(count > 1):
            half = script.variable(apply("shr", count, 1))
            reached = script.variable(row[first + half - 1])
            is_short = apply("or", reached < wanted, reached <= 0)
            script.set(first, select(is_short, first + half, first))
            script.set(count, count - half)
        script.set(result[(*at, i)], first)
    return script.define([result], outer)

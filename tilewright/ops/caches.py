"""These operators update a key-value cache, whose items may hold different numbers of rows."""

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import TRUE, Expr, guard, select
from tilewright.ir.index import Dim
from tilewright.ir.script import Script
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import operator, replaced


def differs(a: Expr, b: Expr) -> Expr:
    return te.apply("xor", te.apply("eq", a, b), TRUE)


def _first_place(last: Expr, count: Dim) -> Expr:
    # A first prompt may be padded on the right, and then it has more tokens than its length.
    return te.apply("max", last - te.index(count - 1), 0)


@operator
def first_places(lasts: Tensor, *, count: Dim) -> Tensor:
    """Return the position of each item's first new row, given that of its last one."""
    return te.compute(lasts.shape, lambda item: _first_place(lasts[item], count), "first_places")


@operator
def written_at(past: Tensor, rows: Tensor, lasts: Tensor, *, axis: int) -> Tensor:
    """Write `rows` into `past` up to each item's last position, in a result with room for both.

    Whatever follows an item's new rows is zero.
    """
    length, count = past.shape[axis], rows.shape[axis]

    def element(*at: Dim) -> Expr:
        def row(x: Tensor, place: Expr) -> Expr:
            # Either tensor may be empty, and checking an index against 0 would fail the run.
            i = te.checked(place, ix.maximum(x.shape[axis], 1))
            return select(guard(x.shape[axis] - 1), x[replaced(at, axis, i)], 0)

        beyond = te.index(at[axis]) - _first_place(lasts[at[0]], count)
        old, new = row(past, te.index(at[axis])), row(rows, beyond)
        return select(beyond < 0, old, select(beyond < te.index(count), new, 0))

    return te.compute(replaced(past.shape, axis, length + count), element, "concat")


@operator
def with_capacity(x: Tensor, *, axis: int, size: Dim) -> Tensor:
    """Cut an axis to `size`, or pad it with zeros at the end."""
    return te.compute(replaced(x.shape, axis, size), lambda *at: te.read(x, at), "slice")


# The operators below keep a cache of [rows, items]. It has each item's length up to each row, plus
# one. So it holds 0 for a length that is unknown, as in a state that was made from arrays.


@operator
def lengths_up_to(lasts: Tensor, *, count: Dim) -> Tensor:
    """Return the new rows of the lengths, given the position of each item's last token."""

    def element(row: Dim, item: Dim) -> Expr:
        last = te.apply("min", _first_place(lasts[item], count) + te.index(row), lasts[item])
        return te.cast(te.apply("max", last, -1) + 2, "int32")

    return te.compute((count, *lasts.shape), element, "lengths")


@operator
def lengths_in(mask: Tensor, *, count: Dim) -> Tensor:
    """Return the new rows of the lengths, given a mask of [items, all tokens]."""
    (items, width), script = mask.shape, Script()
    result = te.placeholder((count, items), "int32", "lengths")
    with script.each(items) as (item,):
        total = script.variable(te.const(1, "int32"))
        with script.each(width) as (column,):
            script.set(total, te.cast(mask[item, column], "bool"), "add")
            with script.when(guard(row := column - (width - count))):
                script.set(result[row, item], total)
    return script.define([result])


@operator
def misplaced(starts: Tensor, lengths: Tensor) -> Tensor:
    """Return 1 if some item's new rows would not follow its own last row, and else 0."""
    rows, item = lengths.shape[0], te.axis(starts.shape[0])
    stored = te.cast(te.read(lengths, (rows - 1, item)), "int64")
    is_off = select(stored > 0, differs(starts[item] + 1, stored), te.index(rows) < starts[item])
    return te.compute((), lambda: te.reduce("max", [item], te.cast(is_off, "int64")), "misplaced")

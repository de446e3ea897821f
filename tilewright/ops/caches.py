"""These operators update a key-value cache, whose items may hold different numbers of rows."""

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, guard, select
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import operator, replaced


@operator
def written_at(past: Tensor, rows: Tensor, starts: Tensor, *, axis: int) -> Tensor:
    """Write `rows` into `past` at each batch item's start, in a result with room for both.

    Whatever follows an item's new rows is zero.
    """
    length, count = past.shape[axis], rows.shape[axis]

    def element(*at: Dim) -> Expr:
        def row(x: Tensor, place: Expr) -> Expr:
            # Either tensor may be empty, and checking an index against 0 would fail the run.
            i = te.checked(place, ix.maximum(x.shape[axis], 1))
            return select(guard(x.shape[axis] - 1), x[replaced(at, axis, i)], 0)

        beyond = te.index(at[axis]) - starts[at[0]]
        old, new = row(past, te.index(at[axis])), row(rows, beyond)
        return select(beyond < 0, old, select(beyond < te.index(count), new, 0))

    return te.compute(replaced(past.shape, axis, length + count), element, "concat")


@operator
def with_capacity(x: Tensor, *, axis: int, size: Dim) -> Tensor:
    """Cut an axis to `size`, or pad it with zeros at the end."""
    return te.compute(replaced(x.shape, axis, size), lambda *at: te.read(x, at), "slice")

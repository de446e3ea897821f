"""These operators update a key-value cache, whose items may hold different numbers of rows."""

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, guard, select
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import operator, replaced


@operator
def written_at(past: Tensor, rows: Tensor, starts: Tensor, *, axis: int) -> Tensor:
    """Lengthen `past` by some rows, which begin for each batch at its start. Zeros follow them."""
    length, count = past.shape[axis], rows.shape[axis]

    def element(*at: Dim) -> Expr:
        def row(x: Tensor, place: Expr) -> Expr:
            # A run fails if it checks an index into nothing, and either tensor may be empty.
            i = te.checked(place, ix.maximum(x.shape[axis], 1))
            return select(guard(x.shape[axis] - 1), x[replaced(at, axis, i)], 0)

        beyond = te.index(at[axis]) - starts[at[0]]
        old, new = row(past, te.index(at[axis])), row(rows, beyond)
        return select(beyond < 0, old, select(beyond < te.index(count), new, 0))

    return te.compute(replaced(past.shape, axis, length + count), element, "concat")


@operator
def with_capacity(x: Tensor, *, axis: int, size: Dim) -> Tensor:
    """Drop unused rows from the end of an axis, or add zeros there, so that it has this size."""
    return te.compute(replaced(x.shape, axis, size), lambda *at: te.read(x, at), "slice")

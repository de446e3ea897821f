"""These operators write updates at given indices, one after another in order.

The dimensions that no index picks are the independent points of the stage, so rows move as vectors.
"""

from collections.abc import Callable, Sequence

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import guard
from tilewright.ir.index import Dim
from tilewright.ir.prim import Stage
from tilewright.ir.script import Script
from tilewright.ir.te import Tensor
from tilewright.ops.movement import element_place, position
from tilewright.ops.shapes import axis_number, operator, require

_ON_BOOLS = {"add": "or", "mul": "and"}


def _scattered(
    x: Tensor,
    updates: Tensor,
    listed: slice,
    place: Callable[[Sequence[Dim]], Sequence[Dim]],
    combine: str | None,
) -> Tensor:
    """Write each update at its place. Only along the `listed` dimensions may places repeat."""
    require(x.dtype == updates.dtype, f"Updates of {updates.dtype} do not fit {x.dtype}.")
    require(combine in (None, "add", "mul", "max", "min"), f"There is no reduction {combine!r}.")
    if x.dtype == "bool" and combine:
        combine = _ON_BOOLS.get(combine, combine)
    result, script = te.placeholder(x.shape, x.dtype, "scatter"), Script()
    axes, every = te.grid(x.shape)
    points, others = te.grid((*updates.shape[: listed.start], *updates.shape[listed.stop :]))
    # A bad index is diverted to element 0, so there must be one.
    with script.when(guard(ix.product(x.shape) - 1)), script.each(*updates.shape[listed]) as nth:
        at = *others[: listed.start], *nth, *others[listed.start :]
        script.set(result[place(at)], updates[at], combine)
    return script.define([result], points, initial=Stage(result, axes, every, x[every]))


@operator
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, combine: str | None = None
) -> Tensor:
    require(indices.shape == updates.shape, "The indices and the updates differ in shape.")
    d = axis_number(axis, x.rank)
    return _scattered(
        x, updates, slice(d, d + 1), lambda at: element_place(x, indices, d, at), combine
    )


@operator
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, combine: str | None = None, axis: int = 0
) -> Tensor:
    """Write slices of `x`. Each row of `indices` picks among the dimensions from `axis` on."""
    depth, end = ix.upper(indices.shape[-1]), axis + indices.rank - 1
    wanted = (*x.shape[:axis], *indices.shape[:-1], *x.shape[axis + depth :])
    require(updates.shape == wanted, f"The updates must have the shape {list(wanted)}.")

    def place(at: Sequence[Dim]) -> Sequence[Dim]:
        picked = (position(indices[(*at[axis:end], j)], x.shape[axis + j]) for j in range(depth))
        return (*at[:axis], *picked, *at[end:])

    return _scattered(x, updates, slice(axis, end), place, combine)


@operator
def continued(head: Tensor, *rest: Tensor, size: Dim) -> Tensor:
    """Join the `size` elements of some tensors in one row. Those of `head` may stay in place."""
    result, script = te.placeholder([size], head.dtype, "concat"), Script()
    (axes, at), end = te.grid(head.shape), ix.product(head.shape)
    for part in rest:
        with script.each(ix.product(part.shape)) as (i,):
            script.set(result[end + i], part[ix.unflatten(i, part.shape)])
        end += ix.product(part.shape)
    initial = Stage(result, axes, (ix.flatten(at, head.shape),), head[at])
    return script.define([result], initial=initial)

"""These operators write updates at given indices, one after another in order."""

from collections.abc import Callable, Sequence

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import guard
from tilewright.ir.index import Dim
from tilewright.ir.script import Script
from tilewright.ir.te import Tensor
from tilewright.ops.movement import element_place, position
from tilewright.ops.shapes import operator, require

_ON_BOOLS = {"add": "or", "mul": "and"}


def _scattered(
    x: Tensor, updates: Tensor, place: Callable[[Sequence[Dim]], Sequence[Dim]], combine: str | None
) -> Tensor:
    require(x.dtype == updates.dtype, f"Updates of {updates.dtype} do not fit {x.dtype}.")
    require(combine in (None, "add", "mul", "max", "min"), f"There is no reduction {combine!r}.")
    if x.dtype == "bool" and combine:
        combine = _ON_BOOLS.get(combine, combine)
    result, script = te.placeholder(x.shape, x.dtype, "scatter"), Script()
    with script.each(*x.shape) as at:
        script.set(result[at], x[at])
    # A bad index is diverted to element 0, so there must be one.
    with script.when(guard(ix.product(x.shape) - 1)), script.each(*updates.shape) as at:
        script.set(result[place(at)], updates[at], combine)
    return script.define([result])


@operator
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, combine: str | None = None
) -> Tensor:
    require(indices.shape == updates.shape, "The indices and the updates differ in shape.")
    return _scattered(x, updates, lambda at: element_place(x, indices, axis, at), combine)


@operator
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, combine: str | None = None
) -> Tensor:
    depth, outer = ix.upper(indices.shape[-1]), indices.rank - 1
    wanted = (*indices.shape[:-1], *x.shape[depth:])
    require(updates.shape == wanted, f"The updates must have the shape {list(wanted)}.")

    def place(at: Sequence[Dim]) -> Sequence[Dim]:
        picked = (position(indices[(*at[:outer], j)], x.shape[j]) for j in range(depth))
        return (*picked, *at[outer:])

    return _scattered(x, updates, place, combine)

"""This module finds the axis along which each tensor of a state holds the items of a batch."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import Var
from tilewright.ir import index as ix
from tilewright.ir.graph import Tie, tensor_type
from tilewright.ir.index import Dim, Shape


def with_batch_axes(ties: Sequence[Tie], params: Sequence[Var]) -> list[Tie]:
    """Return the ties with their batch axes, or with none if the shapes leave any doubt.

    The batch is the first or the second axis of an input, and the state has the same size.
    """
    shapes = {param.name: tensor_type(param).shape for param in params}
    state = [shapes.pop(tie.input) for tie in ties]
    sizes = [shape[d] for d in range(2) for shape in shapes.values() if len(shape) > max(d, 1)]
    sizes += [shape[0] for shape in shapes.values() if len(shape) == 1]
    lengths = {shape[x.axis] for x, shape in zip(ties, state, strict=True) if x.axis is not None}
    # Free sizes come first, since the fixed one of a single frame may lead a free batch.
    for size in sorted((n for n in sizes if n not in lengths), key=lambda n: isinstance(n, int)):
        axes = [_axis_of(size, shape) for shape in state]
        pairs = zip(axes, state, strict=True)
        is_clear = all(axis is not None or _lacks(size, shape) for axis, shape in pairs)
        if is_clear and any(axis is not None for axis in axes):
            return [replace(tie, batch_axis=axis) for tie, axis in zip(ties, axes, strict=True)]
    return list(ties)


def _axis_of(size: Dim, shape: Shape) -> int | None:
    axes = [d for d, n in enumerate(shape) if n == size]
    # Keys and values have the form [batch, heads, tokens, depth], and any axis of size 1 will do.
    is_usual = axes[:1] == [0] and len(shape) == 4 and not isinstance(shape[2], int)
    return axes[0] if axes and (len(axes) == 1 or is_usual or size == 1) else None


def _lacks(size: Dim, shape: Shape) -> bool:
    """Return whether a tensor is surely common to all items, as a count of frames is."""
    return size not in shape and not ix.leaves(*shape)

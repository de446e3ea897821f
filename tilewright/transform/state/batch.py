"""This module finds the axis along which each tensor of a state holds the items of a batch."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import Var
from tilewright.ir import index as ix
from tilewright.ir.graph import Tie, tensor_type
from tilewright.ir.index import Dim, Shape


def with_batch_axes(ties: Sequence[Tie], params: Sequence[Var]) -> list[Tie]:
    """Return the ties with their batch axes, or with none if the shapes leave any doubt.

    The batch is a leading size of an input that the state has too. A free size is the likeliest.
    """
    shapes = {param.name: tensor_type(param).shape for param in params}
    state = [shapes.pop(tie.input) for tie in ties]
    lengths = {shape[x.axis] for x, shape in zip(ties, state, strict=True) if x.axis is not None}
    sizes = [shape[0] for shape in shapes.values() if shape]
    # A recurrent layer's input is [frames, batch, features].
    sizes += [s[1] for s in shapes.values() if len(s) > 2 and (ix.leaves(s[1]) or not lengths)]
    found = [n for n in dict.fromkeys(sizes) if n not in lengths and any(n in s for s in state)]
    # Nothing tells which of two fixed sizes is the batch, and which only equals another by chance.
    fixed = [n for n in found if isinstance(n, int)]
    if lengths and len(fixed) > 1:  # a flag or a position has the size 1, and so may shared heads
        fixed = [n for n in fixed if n > 1]
    for size in (*(n for n in found if ix.leaves(n)), *(fixed if len(fixed) == 1 else ())):
        axes = [_axis_of(size, shape, bool(lengths)) for shape in state]
        if all(d is not None or _lacks(size, s) for d, s in zip(axes, state, strict=True)):
            return [replace(tie, batch_axis=axis) for tie, axis in zip(ties, axes, strict=True)]
    return list(ties)


def _axis_of(size: Dim, shape: Shape, has_caches: bool) -> int | None:
    axes = [d for d, n in enumerate(shape) if n == size]
    # Keys and values have the form [batch, heads, tokens, depth], and any axis of size 1 will do.
    is_usual = has_caches and axes[:1] == [0] and len(shape) == 4
    return axes[0] if axes and (len(axes) == 1 or is_usual or size == 1) else None


def _lacks(size: Dim, shape: Shape) -> bool:
    """Return whether a tensor is surely common to all items, as a count of frames is."""
    return size not in shape and not ix.leaves(*shape)

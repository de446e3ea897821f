"""These functions split and merge a stage's axes without changing what it computes."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.index import Apply, Axis, Dim
from tilewright.ir.prim import Stage


def _divisions(index: Dim) -> Iterator[Apply]:
    """Yield the `//` and `%` in an index that involve axes, innermost first."""
    for atom in ix.linear(index)[0]:
        for factor in ix.factors(atom):
            if isinstance(factor, Apply):
                yield from _divisions(factor.left)
                if factor.op in ("//", "%") and any(isinstance(s, Axis) for s in factor.leaves):
                    yield factor


def divides(load: expr.Load) -> bool:
    return next(_divisions(load.offset), None) is not None


def split_divisions(stage: Stage) -> Stage:
    """Split axes until no load's index divides an axis, as far as the extents allow."""
    while split := _next_split(stage):
        axis, inner = split
        outer = Axis(axis.name, axis.extent // inner)
        stage = stage.reindex({axis: outer * inner + Axis(axis.name, inner)})
    return stage


def _next_split(stage: Stage) -> tuple[Axis, Dim] | None:
    for division in (d for load in stage.loads for d in _divisions(load.offset)):
        terms, start = ix.linear(division.left)
        for axis, k in terms.items():
            if isinstance(axis, Axis) and k > 0 and division.right % k == 0:
                inner = division.right // k
                aligned = ix.upper(start % division.right) < k
                if aligned and inner not in (1, axis.extent) and axis.extent % inner == 0:
                    return axis, inner
    return None


def merge(stage: Stage, axes: Sequence[Axis]) -> tuple[Stage, Axis]:
    """Fuse several axes into one. Where they are contiguous, offsets stay free of division."""
    if len(axes) == 1:
        return stage, axes[0]
    extents = [axis.extent for axis in axes]
    merged = Axis(axes[-1].name, ix.product(extents))
    return stage.reindex(dict(zip(axes, ix.unflatten(merged, extents), strict=True))), merged


def contiguous(stage: Stage, outer: Axis, inner: Axis) -> bool:
    """Return whether, in every access, the stride of `outer` spans the whole of `inner`."""
    offsets = [stage.offset]
    for e in expr.nodes(stage.value):
        offsets += [e.offset] if isinstance(e, expr.Load) else expr.indices_of(e)
    for offset in offsets:
        stride = ix.stride(offset, inner)
        if stride is None or ix.stride(offset, outer) != stride * inner.extent:
            return False
    return True


def digits(index: Dim, extent: Dim) -> list[Axis] | None:
    """Return the axes, outermost first, that `index` flattens to cover `extent`, or else None."""
    axes = (leaf for leaf in ix.leaves(index) if isinstance(leaf, Axis))
    found = sorted(axes, key=lambda axis: -ix.upper(ix.stride(index, axis) or 0))
    extents = [axis.extent for axis in found]
    return found if ix.flatten(found, extents) == index and ix.product(extents) == extent else None


def coordinates(stage: Stage, indices: Sequence[Dim]) -> dict[Any, Dim] | None:
    """Return the axes' values at which a stage stores an element, if they only split dimensions."""
    at: dict[Any, Dim] = {}
    for store, index, size in zip(stage.store, indices, stage.buffer.shape, strict=True):
        if (axes := digits(store, size)) is None:
            return None
        at |= zip(axes, ix.unflatten(index, [axis.extent for axis in axes]), strict=False)
    return at


def is_permutation(load: expr.Load, axes: Sequence[Axis]) -> bool:
    """Return whether the points of `axes` read each element of the buffer exactly once."""
    left = set(axes)
    reached: Dim = 1
    while found := next((a for a in left if ix.stride(load.offset, a) == reached), None):
        left.remove(found)
        reached = reached * found.extent
    whole = reached == ix.product(load.buffer.shape)
    return whole and not left and ix.substitute(load.offset, dict.fromkeys(axes, 0)) == 0

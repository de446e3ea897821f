"""This module recognises stages that sample a tensor at places that come from data.

The axes of such a stage are of two kinds. Along some, as along pixels, the places change. Along
the others, as along channels, they are shared, so they need to be computed only once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Load
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.prim import AnyStage, Opaque, Stage, reads
from tilewright.ir.sizes import typical

S = TypeVar("S", Stage, Opaque)
_FEWEST_CHANNELS = 8  # fewer fill too little of a vector to pay for transposing
_GATHERING, _TRANSPOSING = 10, 7  # the measured costs for one element


@dataclass(frozen=True)
class Lookup:
    """A lookup is a stage, with its loads of the tensor that it samples."""

    stage: Stage
    loads: tuple[Load, ...]

    @property
    def source(self) -> Buffer:
        return self.loads[0].buffer

    @property
    def shared(self) -> list[Axis]:
        """Return the axes along which the places stay the same, in the order of the stores."""
        moving = expr.symbols(*(value for load in self.loads for value in load.checked_values))
        used = ix.leaves(*self.loads[0].indices)
        return [a for a in stored_axes(self.stage) if a in used and a not in moving]

    @property
    def wide(self) -> list[Axis]:
        """Return the shared axes that are long enough to be worth a vector."""
        return [axis for axis in self.shared if typical(axis.extent) >= _FEWEST_CHANNELS]

    @property
    def taps(self) -> int:
        """Return how many elements are read for each result."""
        return len(self.loads) * typical(ix.product(a.extent for a in self.stage.reduce_axes))

    @property
    def points(self) -> int:
        return typical(ix.product(axis.extent for axis in self.stage.axes))

    @property
    def source_size(self) -> int:
        return typical(ix.product(self.source.shape))

    @property
    def gain_by_transposing(self) -> Dim:
        """Estimate how much sooner the source and the results are transposed than gathered."""
        points = ix.product(axis.extent for axis in self.stage.axes)
        # A few taps along one row are mostly permuted in registers, and need no gathers.
        is_short = len(places_of(self.loads[0])) == 1 and self.stage.reduction is None
        gathered = 0 if is_short else points * self.taps
        return _GATHERING * gathered - _TRANSPOSING * (points + ix.product(self.source.shape))

    @property
    def can_fail(self) -> bool:
        return not all(index.is_clamped for load in self.stage.loads for index in places_of(load))

    @property
    def reduces_rows(self) -> bool:
        """Return whether the stage sums along contiguous memory of its source."""
        return any(map(self.runs_along, self.stage.reduce_axes[-1:]))

    def runs_along(self, axis: Axis) -> bool:
        """Return whether each tap reads contiguous memory along an axis."""
        return all(ix.stride(load.offset, axis) == 1 for load in self.loads)

    @property
    def shares_innermost(self) -> bool:
        """Return whether the places are shared along the axis that is stored innermost."""
        return stored_axes(self.stage)[-1] in self.shared if self.stage.axes else False


def lookup(stage: AnyStage) -> Lookup | None:
    """Return how a stage samples, if it clamps its places, or interpolates in several dimensions.

    Plain gathers, such as those of embeddings, do neither.
    """
    if not isinstance(stage, Stage):
        return None
    summed = expr.loads(stage.reduction) if stage.reduction is not None else []
    for load in summed or stage.loads:
        if places := places_of(load):
            loads = tuple(e for e in stage.loads if e.buffer is load.buffer and places_of(e))
            interpolates = len(places) > 1 and (bool(summed) or len(loads) > 1)
            if interpolates or any(index.is_clamped for index in places):
                return Lookup(stage, loads)
    return None


def with_source_transposed(stage: S, load: Load, along: Symbol) -> tuple[Stage, S]:
    """Return a copy of a load's buffer that is contiguous along a symbol, and the stage on it."""
    source = load.buffer
    order = sorted(range(len(source.shape)), key=lambda d: along in ix.leaves(load.indices[d]))
    buffer = Buffer("transposed", tuple(source.shape[d] for d in order), source.dtype)
    axes, store = te.grid(buffer.shape)
    copy = Stage(buffer, axes, store, source[[store[order.index(d)] for d in sorted(order)]])

    def moved(each: Load) -> Load:
        return buffer[[each.indices[d] for d in order]] if each.buffer is source else each

    return copy, stage.map_loads(moved)


def repeatable(producers: Sequence[Stage]) -> list[Stage]:
    """Return the producers that may be computed again for each read.

    A lookup is not among them unless it only copies runs, and nor are its tables and its source.
    """
    found = {stage: each for stage in producers if (each := lookup(stage))}
    costly = {buffer for stage in found for buffer in reads(stage)}
    for stage, each in found.items():
        if not (each.taps == 1 and each.shares_innermost and each.runs_along(each.shared[-1])):
            costly.add(stage.buffer)
    return [stage for stage in producers if stage.buffer not in costly]


def stored_axes(stage: Stage) -> list[Axis]:
    """Return a stage's axes from the outermost in its result to the innermost."""
    return sorted(stage.axes, key=lambda axis: -typical(ix.stride(stage.offset, axis) or 0))


def places_of(load: Load) -> list[Checked]:
    """Return a load's indices that come from data."""
    return [leaf for leaf in ix.leaves(*load.indices) if isinstance(leaf, Checked)]

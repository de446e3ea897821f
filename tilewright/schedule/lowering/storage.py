"""Storage decides where each buffer of a kernel lives, and flattens its indices to one offset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from tilewright.ir import axes, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Load, Table
from tilewright.ir.index import Dim
from tilewright.ir.loops import Alloc, Body, If, Scope, Statement, Store
from tilewright.ir.prim import Stage
from tilewright.schedule.layout import Layout
from tilewright.schedule.lowering.region import Range, Region
from tilewright.schedule.plan import AnySchedule

_MOST_SPARE_ROOM = 8192  # elements; a free dimension that may be longer gets only what a run needs


@dataclass(frozen=True)
class Window:
    """A window is a flat buffer that holds one region of a larger one, in some layout."""

    flat: Buffer
    region: Region
    layout: Layout
    extents: Sequence[Dim]  # the largest that the region may have

    @staticmethod
    def over(
        buffer: Buffer, region: Region | None = None, layout: Layout | None = None
    ) -> "Window":
        """Return a window on a region, or by default on the whole buffer at its run-time size."""
        extents = buffer.shape
        if region is not None:
            extents = tuple(_room(*each) for each in zip(region, extents, strict=True))
        layout = layout or Layout.ordered(range(len(extents)))
        flat = Buffer(buffer.name, (layout.size(extents),), buffer.dtype, buffer.constant)
        return Window(flat, region or tuple(Range.of(0, n) for n in extents), layout, extents)

    def __getitem__(self, indices: Sequence[Dim]) -> Load:
        relative = [i - r.start for i, r in zip(indices, self.region, strict=True)]
        # Flattening cancels the divisions of merged axes.
        return self.flat[ix.flatten([self.layout.offset(relative, self.extents)], self.flat.shape)]


def _room(part: Range, extent: Dim) -> Dim:
    """Return the room for a part of a dimension. Constant strides are faster, but waste memory."""
    return part.cap if part.cap <= _MOST_SPARE_ROOM else ix.minimum(extent, part.cap)


class Storage:
    def __init__(self, schedule: AnySchedule) -> None:
        self._layouts = schedule.layouts
        self._windows: dict[Buffer, Window] = {}
        self._dense: dict[Buffer, Buffer] = {}
        self.padded: dict[Buffer, int] = {}
        self.parameters = tuple(
            self.place(b) if b in self._layouts else self.flat(b) for b in schedule.parameters
        )

    def place(self, buffer: Buffer, region: Region | None = None) -> Buffer:
        """Store the buffer, or only this region of it, in its layout from now on."""
        window = self._windows[buffer] = Window.over(buffer, region, self._layouts.get(buffer))
        self.padded[window.flat] = window.layout.inner_block
        return window.flat

    def is_blocked(self, buffer: Buffer) -> bool:
        return buffer in self._layouts and self._layouts[buffer].inner_block > 1

    def flat(self, buffer: Buffer) -> Buffer:
        """Return the flat form of a buffer, which is dense and row-major unless it was placed."""
        if buffer in self._windows:
            return self._windows[buffer].flat
        if len(buffer.shape) == 1:
            return buffer
        if buffer not in self._dense:
            flat = Buffer(buffer.name, (ix.product(buffer.shape),), buffer.dtype, buffer.constant)
            if isinstance(buffer, Table):
                flat = Table(buffer.name, buffer.values.ravel(), buffer.dtype)
            self._dense[buffer] = flat
        return self._dense[buffer]

    def _access(self, load: Load) -> Load:
        if load.buffer in self._windows:
            return self._windows[load.buffer][load.indices]
        return self.flat(load.buffer)[load.offset]

    def lower(self, e: Expr, values: Mapping[Any, Dim]) -> Expr:
        """Return the expression over flat buffers, at the given values of its axes."""
        # Indices are flattened before values go in, so that the divisions of merged axes cancel.
        return expr.rewrite(expr.rewrite_loads(e, self._access), values)

    def address(self, load: Load, values: Mapping[Any, Dim]) -> Load:
        """Lower a load, for a statement that needs a place in memory."""
        return cast(Load, self.lower(load, values))

    def store(self, stage: Stage, value: Expr, at: Mapping[Any, Dim]) -> Body:
        """Return the store of a lowered value as a stage's result at one point, if in bounds."""
        within = expr.rewrite(self.within(stage), at)
        return when(within, Store(self.address(stage.read, at), value))

    @staticmethod
    def within(stage: Stage) -> Expr:
        """Return the condition that a point of a stage is stored, and not clipped."""
        pairs = zip(stage.store, stage.buffer.shape, strict=True)
        doubtful = [(i, n) for i, n in pairs if _count(i) != n and axes.digits(i, n) is None]
        return expr.inside([index for index, _ in doubtful], [size for _, size in doubtful])


def _count(index: Dim) -> Dim | None:
    """Return how many values a digit of a merged axis takes. Bounds cannot tell for free sizes."""
    match index:
        case ix.Axis():
            return index.extent
        case ix.Apply("%", _, divisor):
            return divisor
        case ix.Apply("//", inner, divisor) if (count := _count(inner)) and count % divisor == 0:
            return count // divisor
    return None


def allocated(buffers: Sequence[Buffer], scope: Scope, body: Body) -> Body:
    for buffer in reversed(buffers):
        body = (Alloc(buffer, scope, body),)
    return body


def when(condition: Expr, *body: Statement) -> Body:
    """Return statements under a condition, with no test if it is always true."""
    return body if condition is expr.TRUE else (If(condition, body),)

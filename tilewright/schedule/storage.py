"""Where each buffer of a kernel lives, and how its indices become one flat offset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Load, Table
from tilewright.ir.index import Dim
from tilewright.schedule.layout import Layout
from tilewright.schedule.region import Range, Region


@dataclass(frozen=True)
class Window:
    """A flat buffer that holds one region of a larger one, in some layout."""

    flat: Buffer
    region: Region
    layout: Layout
    room: Sequence[Dim]  # the extents that it is laid out for

    @staticmethod
    def over(
        buffer: Buffer, region: Region | None = None, layout: Layout | None = None
    ) -> "Window":
        """With no region it holds the whole buffer, and its size follows the free dimensions."""
        room = buffer.shape if region is None else [r.cap for r in region]
        layout = layout or Layout.ordered(range(len(room)))
        flat = Buffer(buffer.name, (layout.size(room),), buffer.dtype, buffer.constant)
        return Window(flat, region or tuple(Range.of(0, n) for n in room), layout, room)

    def __getitem__(self, indices: Sequence[Dim]) -> Load:
        relative = [i - r.start for i, r in zip(indices, self.region, strict=True)]
        return self.flat[self.layout.offset(relative, self.room)]


class Storage:
    def __init__(self, layouts: Mapping[Buffer, Layout]) -> None:
        self._layouts = layouts
        self._windows: dict[Buffer, Window] = {}
        self._dense: dict[Buffer, Buffer] = {}
        self.padded: set[Buffer] = set()

    def place(self, buffer: Buffer, region: Region | None = None) -> Buffer:
        """From now on, hold the buffer in its layout, or only this region of it."""
        window = self._windows[buffer] = Window.over(buffer, region, self._layouts.get(buffer))
        if window.layout.is_blocked:
            self.padded.add(window.flat)
        return window.flat

    def keep(self, buffer: Buffer) -> Buffer:
        """A buffer that is flat already, and that lowering must leave as it is."""
        self._dense[buffer] = buffer
        return buffer

    def flat(self, buffer: Buffer) -> Buffer:
        """The flat form of a buffer. One that was never placed is dense and row-major."""
        if buffer in self._windows:
            return self._windows[buffer].flat
        if buffer not in self._dense:
            size = ix.product(buffer.shape)
            self._dense[buffer] = (
                Table(buffer.name, buffer.values.ravel(), buffer.dtype)
                if isinstance(buffer, Table)
                else Buffer(buffer.name, (size,), buffer.dtype, buffer.constant)
            )
        return self._dense[buffer]

    def access(self, load: Load) -> Load:
        if load.buffer in self._windows:
            return self._windows[load.buffer][load.indices]
        return self.flat(load.buffer)[load.offset]

    def lower(self, e: Expr, values: Mapping[Any, Dim]) -> Expr:
        """An expression over flat buffers, at the given values of its axes."""
        # Flattened first, since that is where the divisions of merged axes cancel.
        return expr.rewrite(expr.rewrite_loads(e, self.access), values)

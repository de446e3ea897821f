"""Where each buffer of a kernel lives, and how its indices become one flat offset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Load, Table
from tilewright.ir.index import Dim
from tilewright.schedule.layout import Layout
from tilewright.schedule.region import Region


@dataclass(frozen=True)
class Window:
    """A flat buffer that holds one region of a larger one, in some layout."""

    flat: Buffer
    region: Region
    layout: Layout

    @staticmethod
    def over(buffer: Buffer, region: Region, layout: Layout | None = None) -> "Window":
        layout = layout or Layout.ordered(range(len(region)))
        size = layout.size([r.cap for r in region])
        return Window(Buffer(buffer.name, (size,), buffer.dtype, buffer.constant), region, layout)

    def __getitem__(self, indices: Sequence[Dim]) -> Load:
        relative = [i - r.start for i, r in zip(indices, self.region, strict=True)]
        return self.flat[self.layout.offset(relative, [r.cap for r in self.region])]


class Storage:
    def __init__(self, layouts: Mapping[Buffer, Layout]) -> None:
        self._layouts = layouts
        self._windows: dict[Buffer, Window] = {}
        self._dense: dict[Buffer, Buffer] = {}
        self.padded: set[Buffer] = set()

    def place(self, buffer: Buffer, region: Region) -> Buffer:
        """From now on, hold only this region of the buffer."""
        window = self._windows[buffer] = Window.over(buffer, region, self._layouts.get(buffer))
        if window.layout.is_blocked:
            self.padded.add(window.flat)
        return window.flat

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

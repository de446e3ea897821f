"""The register tile of a contraction, with the packing and the loops that feed it.

Rows of the left operand are broadcast where they lie. The right operand is read a vector at a
time, from panels as wide as the tile that are stored in the order in which they are read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage
from tilewright.ir.structure import Contraction, is_constant
from tilewright.ir.types import is_float
from tilewright.schedule.draft import Draft, define, inlined, swapped
from tilewright.schedule.knobs import Space, blended, sampled, typical
from tilewright.schedule.layout import LINE, Layout
from tilewright.schedule.plan import Loop, Nest

_FMA_LATENCY = 4
_ROOMY_BLOCK = 128
_LARGE_TILE = 20  # accumulators


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """For one step of the reduction, with two FMA and two load ports, and panels in L2."""

        def pieces(extent: int, step: int) -> list[tuple[int, int]]:
            return [(extent // step, step), (int(extent % step > 0), extent % step)]

        return sum(
            down * across * (max(r * v / 2, (r + v) / 2, 1.4 * v, _FMA_LATENCY) + (r + 2 * v) / 24)
            for down, r in pieces(rows, self.rows)
            for across, v in pieces(-(-columns // self.lanes), self.vectors)
        )


def choose_tile(space: Space, dtype: str, rows: Dim, column: Axis) -> RegisterTile:
    heights = tuple(max(height, 1) for (height,) in sampled(rows))
    lanes, columns = space.lanes(dtype, column.extent), typical(column.extent)
    # Options must not depend on the choice of lanes, so they are ranked at full width.
    widest = max(space.options.get(space.prefix + "lanes", [lanes]))
    assert isinstance(widest, int)
    # With 32 registers LLVM hoists a few loads, and spills a tile that leaves no room for them.
    registers = space.target.registers - 2 * (space.target.registers > 16)
    registers -= not is_float(dtype)  # an integer product needs one until it is added
    good = _good_tiles(heights, columns, widest, registers)
    names = {f"{tile.rows}x{tile.vectors}": tile for tile in good}
    chosen = names[space.choose("tile", list(names), next(iter(names)))]
    return RegisterTile(chosen.rows, chosen.vectors, lanes)


@lru_cache  # a search asks again for each of its candidates
def _good_tiles(
    heights: tuple[int, ...], columns: int, lanes: int, registers: int
) -> tuple[RegisterTile, ...]:
    fitting = [
        RegisterTile(r, v, lanes)
        for v in range(1, min(-(-columns // lanes), 8) + 1)
        for r in range(1, min(max(heights), 14) + 1)
        if r * v + (v + 1 if r > 1 and v > 1 else 2) <= registers
    ] or [RegisterTile(1, 1, lanes)]
    cycles = {t: blended([t.cycles(n, max(columns, 1)) for n in heights]) for t in fitting}
    ranked = sorted(fitting, key=lambda tile: (cycles[tile], tile.vectors))
    return tuple(tile for tile in ranked[:7] if cycles[tile] <= 1.2 * cycles[ranked[0]])


def streamed(stage: Stage) -> list[Load]:
    """What the end of a stage touches once for each element: its output, and any residual."""
    inner = expr.loads(stage.reduction) if stage.reduction is not None else []
    outer = (e for e in stage.loads if e not in inner and not expr.children(e))
    whole = (e for e in outer if set(stage.axes) <= set(expr.symbols(e)))
    return [stage.buffer[stage.store], *whole]


def block(extent: Dim, parts: int, unit: int) -> int:
    """The smallest multiple of `unit` that covers an extent in so many parts.

    A free extent gets more parts as it grows, since blocks are sized for the cache.
    """
    size = typical(extent)
    if parts == 1:
        size = min(ix.upper(extent), max(2 * size, _ROOMY_BLOCK))
    return max(math.ceil(size / (parts * unit)), 1) * unit


@dataclass(frozen=True)
class Product:
    """A contraction with its tile chosen. `blocks` has the outer step of each blocked axis."""

    stage: Stage
    form: Contraction
    tile: RegisterTile
    blocks: Mapping[Axis, int]

    def nest(
        self,
        space: Space,
        draft: Draft,
        producers: Sequence[Stage] = (),
        panels_outside: bool = True,
    ) -> tuple[Nest, list[Stage]]:
        """The loops within one block, and the stage that packs for them at run time, if any."""
        form, tile, stage = self.form, self.tile, self.stage
        copies: list[Stage] = []
        prefetch: list[tuple[expr.Buffer, Dim]] = []
        reduction = self._reduction_loops(space)
        if self._is_packed(space):
            batch = [axis for axis in form.batch if axis in expr.symbols(form.right)]
            steps = [axis for axis in stage.reduce_axes if axis in expr.symbols(form.right)]
            copy = define("packed", [*batch, *steps, form.column], inlined(form.right, producers))
            layout = self._panels(len(batch), len(steps), copy.buffer.constant)
            copies = draft.pack(copy, layout)
            stage = swapped(stage, form.right, copy.buffer[copy.axes])
            # A panel that is used once is streamed, which the hardware fetches ahead best.
            reused = typical(ix.product(axis.extent for axis in form.rows)) > tile.rows
            if not copies and panels_outside and space.flag("prefetch", reused):
                unrolled = math.prod(min(loop.step, loop.axis.high + 1) for loop in reduction)
                offsets = self._next_panel(copy, layout, steps, unrolled)
                prefetch = [(copy.buffer, offset) for offset in offsets]
        rows = [Loop(axis, tile.rows if axis is form.rows[-1] else 1) for axis in form.rows]
        panels = [Loop(form.column, tile.columns)]
        blocked = [Loop(a, self.blocks[a]) for a in stage.reduce_axes if a in self.blocks]
        tiles = panels + rows if panels_outside else rows + panels
        loops = (*map(Loop, form.batch), *blocked, *tiles, *reduction)
        return Nest(stage, loops, form.column, tile.lanes, tuple(prefetch)), copies

    def _is_packed(self, space: Space) -> bool:
        right = self.form.right
        if is_constant(right):
            return True
        if not (isinstance(right, Load) and ix.stride(right.offset, self.form.column) == 1):
            return True
        reuse = typical(ix.product(axis.extent for axis in self.form.rows))
        return reuse > 1 and space.flag("pack", reuse >= 32)

    def _reduction_loops(self, space: Space) -> list[Loop]:
        """Unrolled from the inside. Short axes are unrolled whole, so that the next can be too."""
        # A longer loop is seldom faster, and is slow to compile. LLVM regroups unrolled sums of
        # integers, and then spills them.
        usual = 2 if self.tile.rows * self.tile.vectors >= _LARGE_TILE else 4
        default = usual if is_float(self.form.right.dtype) else 1
        budget = space.choose("unroll", (1, 2, 4, 8, 16), default)
        loops: list[Loop] = []
        for axis in reversed(self.stage.reduce_axes):
            step = 1 if loops else budget
            if isinstance(axis.extent, int) and 0 < axis.extent <= budget * 1.5:
                step = axis.extent
            budget = budget // step if step == axis.extent else 0
            loops.insert(0, Loop(axis, step))
        return loops

    def _panels(self, batch: int, steps: int, constant: bool) -> Layout:
        column, width = batch + steps, self.tile.columns
        levels = [*((d, 1) for d in range(batch)), (column, width)]
        levels += [*((d, 1) for d in range(batch, column)), (column, 1)]
        # Batch axes that are not blocked run inside a block of columns.
        inside = batch and not any(axis in self.blocks for axis in self.form.batch)
        if (
            constant
            and inside
            and self.blocks.get(self.form.column, 1 << 62) <= self.form.column.high
        ):
            levels.insert(0, (column, self.blocks[self.form.column]))
        return Layout(tuple(levels))

    def _next_panel(
        self, copy: Stage, layout: Layout, steps: Sequence[Axis], unrolled: int
    ) -> list[Dim]:
        """Offsets that sweep the next panel once, evenly, while all the rows use this one."""
        shape, width = ix.concrete(copy.buffer.shape, {}), self.tile.columns

        def span(axis: Axis) -> int:
            return min(self.blocks.get(axis, axis.high + 1), max(typical(axis.extent), 1))

        def within(axis: Axis) -> Dim:
            return axis % self.blocks[axis] if axis in self.blocks else axis

        units = [self.tile.rows if axis is self.form.rows[-1] else 1 for axis in self.form.rows]
        counts = [-(-span(a) // unit) for a, unit in zip(self.form.rows, units, strict=True)]
        visits = math.prod(counts)
        visit = ix.flatten(
            [within(a) // unit for a, unit in zip(self.form.rows, units, strict=True)], counts
        )
        start = layout.offset([a - within(a) if a in steps else a for a in copy.axes], shape)
        panel = math.prod(axis.high + 1 for axis in steps) * width
        used = math.prod(map(span, steps)) * width
        progress = ix.flatten([within(a) for a in steps], [span(a) for a in steps]) * width
        slowdown = 1 << (visits.bit_length() - 1)  # a power of two, so dividing is a shift
        first = start + panel + visit * -(-used // visits) + progress // slowdown
        return [first + line for line in range(0, max(unrolled * width // slowdown, 1), LINE)]

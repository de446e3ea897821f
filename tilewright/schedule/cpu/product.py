"""This module chooses a contraction's register tile, and the packing and loops that feed it.

Rows of the left operand are broadcast where they lie. The right operand is read a vector at a
time, from panels as wide as the tile that are stored in the order in which they are read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.matrix import Instruction
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import FEW_ROWS, sampled, typical, weighted_mean
from tilewright.ir.structure import Contraction, has_window, is_constant, is_packed
from tilewright.ir.types import is_float
from tilewright.schedule.builder import ScheduleBuilder
from tilewright.schedule.cpu.instructions import terms
from tilewright.schedule.cpu.operands import Operands, Packer, has_narrow_weights
from tilewright.schedule.cpu.prefetch import Passes, prefetch_level, stream_count
from tilewright.schedule.knobs import Space, typical_points
from tilewright.schedule.layout import Layout
from tilewright.schedule.lowering.summation import TILE_CHUNK
from tilewright.schedule.plan import Loop, Nest, Tensorized, compute_at

# The cost model of a tile, and the bounds on the defaults, were found by measurement.
_PANEL_VECTORS = 3  # the best tiles for many rows are this many vectors wide, on every CPU
_MOST_PADDING = 1 / 16  # the share of padding above which a shared panel is only one vector wide
_FMA_LATENCY = 4  # in cycles
_PORTS = 2  # a core starts so many multiply-adds, and so many loads, in each cycle
_L2_VECTOR_CYCLES = 1.4  # to stream one vector of a panel from the L2 cache
_LOADS_PER_STALL = 24  # so many loads cost one more cycle, even where the ports have time
_MOST_ROWS, _MOST_VECTORS = 14, 8  # the largest tiles that are ranked
_FEWEST_LANES = 4  # an epilogue fills a vector, however narrow an instruction's fragments are
_MOST_TILES, _SLOWEST_TILE = 7, 1.2  # the search gets the best few, within this ratio of the best
_HOISTED_LOADS = 2  # with over 16 registers LLVM hoists loads, so this many are kept free
_LARGE_TILE = 20  # a tile of so many accumulators is unrolled less, which runs and compiles faster
_UNROLL_SLACK = 1.5  # an axis up to this multiple of the unroll factor is unrolled whole
_ROWS_WORTH_PACKING = 32  # so many rows reuse a panel enough to pay for packing it at run time
_SMALLEST_FREE_BLOCK = 128  # an unsplit free extent stays one block up to this size at least


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """Estimate the cycles to add one term to every sum of a matrix, with its panels in L2."""

        def pieces(extent: int, step: int) -> list[tuple[int, int]]:
            return [(extent // step, step), (int(extent % step > 0), extent % step)]

        def tile_cycles(r: int, v: int) -> float:
            bound = max(r * v / _PORTS, (r + v) / _PORTS, _L2_VECTOR_CYCLES * v, _FMA_LATENCY)
            return bound + (r + 2 * v) / _LOADS_PER_STALL

        return sum(
            down * across * tile_cycles(r, v)
            for down, r in pieces(rows, self.rows)
            for across, v in pieces(-(-columns // self.lanes), self.vectors)
        )


def choose_tile(
    space: Space,
    dtype: str,
    rows: Dim,
    column: Axis,
    instruction: Instruction | None = None,
    panel: int | None = None,
    is_plain: bool = True,
) -> RegisterTile:
    """Choose a tile. With full vectors, its width divides any fixed `panel` or is a multiple.

    A term that is no plain product, such as a squared difference, needs registers of its own.
    """
    unit = instruction.rows if instruction else 1
    heights = tuple(max(-(-height // unit), 1) for (height,) in sampled(rows))
    registers = space.target.registers - _HOISTED_LOADS * (space.target.registers > 16)
    # Without a fused multiply-add, each product needs a register until it is added.
    registers -= not (instruction.accumulates if instruction else is_float(dtype))
    registers = registers if is_plain else registers * 2 // 3
    # Sums in 16 bits need a vector of ones to widen them, and a register while they grow.
    words = instruction.words if instruction and instruction.needs_headroom else 0
    registers -= min(words, 2)
    if instruction:
        lanes = widest = max(instruction.columns, _FEWEST_LANES)
        registers = instruction.tiles or registers * instruction.columns // lanes
    else:
        lanes = space.lanes(dtype, column.extent)
        # Options must not depend on the choice of lanes, so they are ranked at full width.
        widest = int(max(space.options.get(space.prefix + "lanes", [lanes])))
    holds_rows = bool(instruction and instruction.tiles)
    room = registers, holds_rows, max(words, 1)
    good = _good_tiles(heights, typical(column.extent), widest, *room, panel)
    chosen = space.pick("tile", {f"{tile.rows}x{tile.vectors}": tile for tile in good})
    return RegisterTile(chosen.rows * unit, chosen.vectors, lanes)


@lru_cache  # a search asks again for each of its candidates
def _good_tiles(
    heights: tuple[int, ...],
    columns: int,
    lanes: int,
    registers: int,
    holds_rows: bool,
    words: int,
    panel: int | None,
) -> tuple[RegisterTile, ...]:
    """Return the best tiles that fit. With `holds_rows`, each row's operand has a register.

    Each vector of the right operand takes a register for each of its `words`.
    """
    fitting = [
        RegisterTile(r, v, lanes)
        for v in range(1, min(-(-columns // lanes), _MOST_VECTORS) + 1)
        for r in range(1, min(max(heights), _MOST_ROWS) + 1)
        if r * v + (r + v if holds_rows else words * (v if r > 1 else 1) + 1) <= registers
        and not (panel and panel % (v * lanes) and v * lanes % panel)
    ] or [RegisterTile(1, 1, lanes)]
    cycles = {t: weighted_mean([t.cycles(n, max(columns, 1)) for n in heights]) for t in fitting}
    ranked = sorted(fitting, key=lambda tile: (cycles[tile], tile.vectors))
    return tuple(t for t in ranked[:_MOST_TILES] if cycles[t] <= _SLOWEST_TILE * cycles[ranked[0]])


def shares_terms(stage: Stage, form: Contraction) -> bool:
    """Return whether a row's next term is the next row's present one, as with a single channel.

    LLVM keeps such operands for later terms of an unrolled loop, and spills the sums to make room.
    """
    return has_window(form.left, stage.reduce_axes[-1:])


def streamed(stage: Stage) -> list[Load]:
    """Return the accesses that the epilogue makes once per element: the output and any residual."""
    inner = expr.loads(stage.reduction) if stage.reduction is not None else []
    outer = (e for e in stage.loads if e not in inner and not expr.children(e))
    whole = (e for e in outer if set(stage.axes) <= set(expr.symbols(e)))
    return [stage.buffer[stage.store], *whole]


def block(extent: Dim, parts: int, unit: int) -> int:
    """Return the smallest multiple of `unit` that covers an extent in so many parts.

    A free extent is planned at its primary size, so a larger size takes more blocks.
    """
    size = typical(extent)
    if parts == 1:
        size = min(ix.upper(extent), max(2 * size, _SMALLEST_FREE_BLOCK))
    return max(math.ceil(size / (parts * unit)), 1) * unit


def shared_panel(space: Space, columns: Dim, instruction: Instruction | None = None) -> int:
    """Return the columns in a panel that several kernels read, whatever their tiles."""
    lanes = max(space.float_lanes, instruction.columns if instruction else 1)  # whole fragments
    wide, count = _PANEL_VECTORS * lanes, ix.upper(columns)
    return wide if -count % wide <= count * _MOST_PADDING else lanes


def keeps_narrow(
    space: Space, form: Contraction, instruction: Instruction | None, panel: int | None
) -> bool:
    """Choose whether narrow weights stay narrow, and so are decoded in every call."""
    is_narrow = has_narrow_weights(form, instruction)
    return is_narrow and (panel is not None or not space.flag("wide_weights", False))


@dataclass(frozen=True)
class Product:
    """A product is a contraction with its tile chosen. `blocks` has each blocked axis's step."""

    stage: Stage
    form: Contraction
    tile: RegisterTile
    blocks: Mapping[Axis, int]
    instruction: Instruction | None = None
    panel: int | None = None  # the width of shared panels; other panels are as wide as the tile
    lead: int = (
        0  # if not zero, weights are streamed: fetched so many bytes early, and decoded late
    )

    def nest(
        self,
        space: Space,
        builder: ScheduleBuilder,
        producers: Sequence[Stage] = (),
        panels_outside: bool = True,
    ) -> tuple[Nest, list[Stage]]:
        """Return the loops within one block, and the stages that pack at run time."""
        is_narrow = keeps_narrow(space, self.form, self.instruction, self.panel)
        packer, blocks = Packer(self.stage, self.form, producers, builder, is_narrow), self.blocks
        if self.instruction:
            operands = packer.for_instruction(self.instruction)
            blocks = self._blocks_of_instructions(operands.stage, self.instruction)
        else:
            operands = packer.for_vectors(
                self._needs_panels(space), self._is_reused and not self.lead
            )
        product = replace(self, stage=operands.stage, blocks=blocks)
        return product._nest(space, builder, operands, panels_outside or bool(operands.decoded))

    def _nest(
        self, space: Space, builder: ScheduleBuilder, operands: Operands, panels_outside: bool
    ) -> tuple[Nest, list[Stage]]:
        form, tile, stage = self.form, self.tile, self.stage
        copies, reduction = list(operands.left), self._reduction_loops(space)
        for copy in operands.panels:
            copies += builder.pack(copy, self._panels(copy))
        builder.layouts |= {copy.buffer: self._panels(copy) for copy in operands.decoded}
        rows = [Loop(axis, tile.rows if axis is form.rows[-1] else 1) for axis in form.rows]
        decoding = tuple(map(self._decoding, operands.decoded))
        if self.lead:  # each turn decodes what it multiplies, so that loads never pause
            reduction, decoding = list(compute_at(reduction, *decoding)), ()
        panels = [Loop(form.column, tile.columns, producers=decoding)]
        blocked = [Loop(a, self.blocks[a]) for a in stage.reduce_axes if a in self.blocks]
        tiles = panels + rows if panels_outside else rows + panels
        loops = (*map(Loop, form.batch), *blocked, *tiles, *reduction)
        row = form.rows[-1] if form.rows else None
        tensorized = Tensorized(self.instruction, row) if self.instruction else None
        nest = Nest(stage, loops, form.column, tile.lanes, tensorized=tensorized)
        for copy in operands.panels:
            if copy.buffer.constant and panels_outside:
                nest = self._prefetching(nest, copy, operands, reduction, space)
        return nest, copies

    def _prefetching(
        self, nest: Nest, copy: Stage, operands: Operands, reduction: Sequence[Loop], space: Space
    ) -> Nest:
        """Return the nest with prefetches of one array of weights added."""
        load, columns = copy.buffer[operands.at], self.panel or self.tile.columns
        width = columns * (self.instruction.words if self.instruction else 1)
        depths = [axis for axis in self._looped if axis in expr.symbols(load)]
        across = self._panels(copy), width, max(self.tile.columns // columns, 1), depths
        passes = Passes(load, *across, self.form.rows, self.tile.rows, self.blocks)
        unrolled = math.prod(min(loop.step, loop.axis.high + 1) for loop in reduction)

        def added(offsets: Sequence[Dim]) -> tuple[tuple[expr.Buffer, Dim], ...]:
            return tuple((copy.buffer, offset) for offset in offsets)

        if self.lead:
            streams = stream_count(space) if self.form.rows else 1
            ahead = nest.prefetch + added(passes.paced(unrolled, self.lead, streams))
            return replace(nest, prefetch=ahead, prefetch_level=prefetch_level(space))
        # A panel that is used only once is a plain stream, which the hardware prefetches best.
        if not space.flag("prefetch", self._is_reused):
            return nest
        nest = replace(nest, prefetch=nest.prefetch + added(passes.next_panels(unrolled)))
        if not self.form.rows or min(sampled(self.form.rows[-1].extent))[0] > FEW_ROWS:
            return nest
        # A partial tile unrolls only whole axes.
        whole = math.prod(loop.axis.high + 1 for loop in reduction if loop.step > loop.axis.high)
        last = added(passes.in_last_pass(whole, bool(operands.decoded)))
        return replace(nest, partial_prefetch=nest.partial_prefetch + last)

    @property
    def _is_reused(self) -> bool:
        return typical_points(self.form.rows) > self.tile.rows

    @property
    def _looped(self) -> tuple[Axis, ...]:
        """These reduction axes have loops. A matrix instruction needs none for the last axis."""
        return self.stage.reduce_axes[:-1] if self.instruction else self.stage.reduce_axes

    def _blocks_of_instructions(self, stage: Stage, instruction: Instruction) -> Mapping[Axis, int]:
        """Return the blocks of a stage of `dot` terms. Long sums of floats are cut for accuracy."""
        (first, *inner, _), blocks = stage.reduce_axes, dict(self.blocks)
        if size := blocks.pop(self.stage.reduce_axes[-1], None):
            blocks[first] = -(-size // instruction.depth)
        each = terms(self.form, instruction) * typical_points(inner)
        most = max(TILE_CHUNK // max(each, 1), 1)
        if not instruction.is_exact and blocks.get(first, first.high + 1) > most:
            blocks[first] = most
        return blocks

    def _decoding(self, copy: Stage) -> Nest:
        *outer, last, column = copy.axes
        fields = Loop(last, last.high + 1 if is_packed(self.form.right) else 1)
        loops = *map(Loop, outer), fields, Loop(column, self.tile.columns)
        return Nest(copy, loops, column, self.tile.lanes)

    def _needs_panels(self, space: Space) -> bool:
        right = self.form.right
        is_in_rows = isinstance(right, Load) and ix.stride(right.offset, self.form.column) == 1
        if is_constant(right) or not is_in_rows:
            return True
        reuse = typical_points(self.form.rows)
        return reuse > 1 and space.flag("pack", reuse >= _ROWS_WORTH_PACKING)

    def _reduction_loops(self, space: Space) -> list[Loop]:
        """Return the reduction loops, unrolled from the inside, and short axes unrolled whole."""
        # A longer loop is seldom faster, and is slow to compile. LLVM regroups unrolled sums of
        # integers, and then spills them.
        usual = 2 if self.tile.rows * self.tile.vectors >= _LARGE_TILE else 4
        gains = is_float(self.form.right.dtype) and not (self.instruction or self.lead)
        default = usual if gains and not shares_terms(self.stage, self.form) else 1
        options = (1, 2, 4) if self.instruction else (1, 2, 4, 8, 16)
        if is_packed(self.form.right):  # unroll a word's fields, so that each shift is a constant
            default = max(n for n in options if n <= self._looped[-1].high + 1)
        budget = space.choose("unroll", options, default)
        loops: list[Loop] = []
        for axis in reversed(self._looped):
            step = 1 if loops else budget
            if isinstance(axis.extent, int) and 0 < axis.extent <= budget * _UNROLL_SLACK:
                step = axis.extent
            budget = budget // step if step == axis.extent else 0
            loops.insert(0, Loop(axis, step))
        return loops

    def _panels(self, copy: Stage) -> Layout:
        batch, column = sum(axis in self.form.batch for axis in copy.axes), len(copy.axes) - 1
        width = self.panel if self.panel and copy.buffer.constant else self.tile.columns
        levels = [*((d, 1) for d in range(batch)), (column, width)]
        levels += [*((d, 1) for d in range(batch, column)), (column, 1)]
        if (instruction := self.instruction) and instruction.words > 1:
            # Each fragment's words lie together, in the order in which it holds them.
            inner = levels[-2:][::-1] if instruction.is_transposed else levels[-2:]
            levels[-2:] = (column - 1, instruction.words), (column, instruction.columns), *inner
        # Batch axes that are not blocked run inside a block of columns.
        inside = batch and not any(axis in self.blocks for axis in self.form.batch)
        is_split = self.blocks.get(self.form.column, math.inf) <= self.form.column.high
        if copy.buffer.constant and inside and is_split:
            levels.insert(0, (column, self.blocks[self.form.column]))
        return Layout(tuple(levels))

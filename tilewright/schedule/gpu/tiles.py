"""This module says which tile sizes of a contraction fit a GPU, and estimates their speed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from tilewright.base.target import Gpu, Target
from tilewright.ir.matrix import INSTRUCTIONS, Instruction
from tilewright.schedule.gpu.plan import VECTOR, WARP

_SIDES = (4, 16, 32, 64, 128)  # the rows or the columns that one thread block may compute
_THREAD_TILES = ((8, 8), (8, 4), (4, 4), (2, 4), (1, 4))  # the tiles that a thread may compute
_BLOCK_SIDES = (16, 32, 64, 128, 256)  # the rows or the columns of a block on the tensor cores
_WARP_TILES = ((64, 64), (64, 32), (32, 32), (16, 32), (16, 16))
# The largest tile of a warp that `ptxas` keeps in registers, by the warps in a block. With few
# warps, each needs many registers for addresses. Operands that are split or gathered need more.
_MOST_TOTALS = {2: 32 * 32, 4: 64 * 64, 8: 64 * 64}
_MOST_SPLIT_TOTALS = {2: 32 * 32, 4: 32 * 32, 8: 64 * 32}
# Tensor cores round sums toward zero. Over more terms, that could use up the error budget.
LONGEST_SUM = 16384
_OTHER_REGISTERS = 40  # for addresses and counters
# The constants that follow are the cost model's estimates for a typical GPU.
_LAUNCH_CYCLES = 4000
_WORDS_PER_CYCLE = 6  # that one multiprocessor gets from the L2 cache
_LOAD_COST = 1.5  # the cost of reading one operand from shared memory, in multiply-adds
_BUSY_WARPS = 8  # it takes about so many warps to hide latencies
_STALL_POWER = 0.7  # with fewer, the time grows as this power of the shortfall


@dataclass(frozen=True)
class Tiles:
    rows: int  # of a thread block
    columns: int
    own_rows: int  # of a thread
    own_columns: int
    depth: int = 8  # of the slices that are staged in shared memory

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * self.columns // self.own_columns

    @property
    def shared_bytes(self) -> int:
        """Shared memory holds two slices of each operand, with padded rows of 4-byte words."""
        return 2 * self.depth * (self.rows + self.columns + 2 * VECTOR) * 4

    @property
    def registers(self) -> int:
        staged = -(-self.depth * (self.rows + self.columns) // self.threads)
        fragments = 2 * (self.own_rows + self.own_columns)
        return self.own_rows * self.own_columns + fragments + 2 * staged + _OTHER_REGISTERS

    def fits(self, gpu: Gpu) -> bool:
        return (
            2 * WARP <= self.threads <= gpu.block_threads
            and self.shared_bytes <= gpu.shared_bytes
            and self.registers <= min(gpu.registers, gpu.block_registers // self.threads)
        )

    def cycles(self, gpu: Gpu, turns: int, depth: float) -> float:
        """Estimate the cycles of a multiprocessor that runs `turns` blocks of sums this long."""
        products = self.own_rows * self.own_columns
        issue = 1 + _LOAD_COST * (self.own_rows + self.own_columns) / products
        stalls = max(_BUSY_WARPS * WARP / (turns * self.threads), 1) ** _STALL_POWER
        arithmetic = self.rows * self.columns / gpu.fma_rate * issue * stalls
        per_term = max(arithmetic, (self.rows + self.columns) / _WORDS_PER_CYCLE)
        return turns * per_term * (depth + 2 * self.depth)


@dataclass(frozen=True)
class WarpTiles:
    """Warp tiles say how a product on the tensor cores is divided among blocks and warps."""

    instruction: Instruction
    rows: int  # of a thread block
    columns: int
    own_rows: int  # of a warp
    own_columns: int
    steps: int = 4  # instructions along one slice; knobs and fingerprints hold this name
    stages: int = 3  # the slices in shared memory

    @property
    def warps(self) -> int:
        return self.rows // self.own_rows * self.columns // self.own_columns

    def within(self, gpu: Gpu) -> "WarpTiles":
        """Return tiles whose slices fit in shared memory, by making them thinner and then fewer."""
        words = self.stages * self.steps * self.instruction.words * (self.rows + self.columns)
        if 4 * words <= gpu.most_shared_bytes:
            return self
        smaller = (
            replace(self, steps=2) if self.steps > 2 else replace(self, stages=self.stages - 1)
        )
        return smaller.within(gpu)

    def cycles(self, gpu: Gpu, turns: int, depth: float) -> float:
        row, terms = self.instruction, 3 if self.instruction.left == "float32" else 1
        stalls = max(_BUSY_WARPS / (turns * self.warps), 1) ** _STALL_POWER
        arithmetic = self.rows * self.columns * row.depth * terms / row.rate * stalls
        shared = self.warps * (self.own_rows + self.own_columns) * row.words / WARP
        fetched = (self.rows + self.columns) * row.words / _WORDS_PER_CYCLE
        return turns * (max(arithmetic, fetched) + shared) * (depth / row.depth + self.steps)


def estimated_cycles(tiles: Tiles | WarpTiles, gpu: Gpu, sizes: Sequence[int], parts: int) -> float:
    """Estimate a product's cycles, with the sum cut into `parts` that a second launch adds up."""
    batch, rows, columns, depth = sizes
    blocks = batch * parts * -(-rows // tiles.rows) * -(-columns // tiles.columns)
    partials = 2 * parts * batch * rows * columns / (_WORDS_PER_CYCLE * gpu.multiprocessors)
    overhead = _LAUNCH_CYCLES + (parts > 1) * (_LAUNCH_CYCLES + partials)
    return tiles.cycles(gpu, -(-blocks // gpu.multiprocessors), depth / parts) + overhead


def tensor_instruction(left: str, right: str, target: Target) -> Instruction | None:
    rows = (row for row in INSTRUCTIONS.values() if row.is_for_warps and row.feature_of(target))
    return next((row for row in rows if (row.left, row.right) == (left, right)), None)


def warp_tiles(instruction: Instruction, depth: int) -> Iterator[WarpTiles]:
    is_gathered = depth % (VECTOR * instruction.per_word) != 0
    most = _MOST_SPLIT_TOTALS if instruction.left == "float32" or is_gathered else _MOST_TOTALS
    for rows, columns, own in product(_BLOCK_SIDES, _BLOCK_SIDES, _WARP_TILES):
        tiles = WarpTiles(instruction, rows, columns, *own)
        if rows >= own[0] and columns >= own[1] and math.prod(own) <= most.get(tiles.warps, 0):
            yield tiles


def fitting(gpu: Gpu) -> Iterator[Tiles]:
    for rows, columns, own in product(_SIDES, _SIDES, _THREAD_TILES):
        if rows >= own[0] and columns >= own[1] and (tiles := Tiles(rows, columns, *own)).fits(gpu):
            yield tiles

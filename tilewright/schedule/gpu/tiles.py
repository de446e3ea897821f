"""The sizes of a contraction's tiles: which fit a GPU, and which should be fast."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from tilewright.schedule.gpu.plan import VECTOR, WARP
from tilewright.target import Gpu

_SIDES = (4, 16, 32, 64, 128)
_THREAD_TILES = ((8, 8), (8, 4), (4, 4), (2, 4), (1, 4))
_OTHER_REGISTERS = 40  # for addresses and counters
_LAUNCH_CYCLES = 4000
_FMA_LANES, _WORDS_PER_CYCLE = 128, 6  # of one multiprocessor; the words come from the L2 cache


@dataclass(frozen=True)
class Tiles:
    rows: int  # of a block
    columns: int
    own_rows: int  # of a thread
    own_columns: int
    depth: int = 8  # of the slices that are staged in shared memory

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}-{self.own_rows}x{self.own_columns}"

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * self.columns // self.own_columns

    @property
    def shared_bytes(self) -> int:
        """Two slices of each operand, with padded rows."""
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

    def cycles(self, gpu: Gpu, sizes: Sequence[int], parts: int) -> float:
        """With the sum cut into `parts`, which a second launch adds up."""
        batch, rows, columns, depth = sizes
        blocks = batch * parts * -(-rows // self.rows) * -(-columns // self.columns)
        turns = -(-blocks // gpu.multiprocessors)
        products = self.own_rows * self.own_columns
        issue = 1 + 1.5 * (self.own_rows + self.own_columns) / products
        # It takes about eight warps to hide latencies.
        stalls = max(8 * WARP / (turns * self.threads), 1) ** 0.7
        arithmetic = self.rows * self.columns / _FMA_LANES * issue * stalls
        step = max(arithmetic, (self.rows + self.columns) / _WORDS_PER_CYCLE)
        partials = 2 * parts * batch * rows * columns / (_WORDS_PER_CYCLE * gpu.multiprocessors)
        adding = (parts > 1) * (_LAUNCH_CYCLES + partials)
        return _LAUNCH_CYCLES + turns * step * (depth / parts + 2 * self.depth) + adding


def fitting(gpu: Gpu) -> Iterator[Tiles]:
    for rows, columns, own in product(_SIDES, _SIDES, _THREAD_TILES):
        if rows >= own[0] and columns >= own[1] and (tiles := Tiles(rows, columns, *own)).fits(gpu):
            yield tiles

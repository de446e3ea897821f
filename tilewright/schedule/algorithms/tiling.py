"""This module cuts the dimensions along which a window slides into tiles.

A dilated filter is a plain one on each phase of its input, so a tile's outputs are of one phase.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import index as ix
from tilewright.ir.index import Axis, Dim
from tilewright.ir.slides import Slide


@dataclass(frozen=True)
class Tiling:
    """A tiling cuts a slide's outputs into tiles, and its filter into pieces one tile apart.

    The last piece takes all the taps that are left, so a tile reads no pixel outside its windows.
    """

    slide: Slide
    outputs: int
    pieces: int = 1

    @property
    def step(self) -> int:
        """A tile's first input comes so many taps after that of the tile before."""
        return self.outputs * self.slide.stride

    @property
    def taps(self) -> int:
        """The last piece has so many taps, and zeros fill the others up to that."""
        return self.slide.taps - (self.pieces - 1) * self.step

    @property
    def points(self) -> list[int]:
        """Return the number of interpolation points for each phase of the stride."""
        taps, stride = range(self.taps), self.slide.stride
        return [self.outputs + len(taps[p::stride]) - 1 for p in taps[:stride]]

    @property
    def reach(self) -> int:
        """A tile's windows extend into the inputs of so many later tiles."""
        return (self.step - self.slide.stride + self.slide.taps - 1) // self.step


@dataclass(frozen=True)
class Grid:
    """A grid numbers the tiles. Along a slide, the phases of its dilation take turns.

    A chain is a grid with one slide, which counts fastest. Each of its tiles holds one step of the
    input, and finds the rest in the tiles after it. So a row ends with tiles that give no output.
    """

    rows: Sequence[Axis]
    tilings: Sequence[Tiling]
    is_chain: bool = False

    @property
    def halo(self) -> int:
        """The last row ends with so many tiles that only hold inputs. `tiles` leaves them out."""
        return self.is_chain * self.tilings[0].reach * self.tilings[0].slide.dilation

    @property
    def tiles(self) -> Dim:
        count = ix.product(n for counts in self._counts.values() for n in counts)
        return ix.maximum(count - self.halo, 0)

    def corner(self, tile: Axis) -> dict[Axis, Dim]:
        """Return the position of a tile's first output."""
        digits = ix.unflatten(tile, [n for counts in self._counts.values() for n in counts])
        steps = {t.slide.position: t.outputs * t.slide.dilation for t in self.tilings}
        each = zip(self._counts, digits[::2], digits[1::2], strict=True)
        return {axis: number * steps.get(axis, 1) + phase for axis, number, phase in each}

    def holder(self, tile: Dim, places: Sequence[Dim]) -> tuple[Dim, ...]:
        """Return the tile that holds one of a tile's inputs, and then the input's place in it."""
        if not self.is_chain:
            return tile, *places
        (tiling,), (place,) = self.tilings, places
        return tile + place // tiling.step * tiling.slide.dilation, place % tiling.step

    @property
    def _counts(self) -> dict[Axis, tuple[Dim, int]]:
        """Return the tiles of one phase, and the phases, along each axis from the slowest on."""
        counts: dict[Axis, tuple[Dim, int]] = {axis: (axis.extent, 1) for axis in self.rows}
        for each in self.tilings:
            axis, phases = each.slide.position, each.slide.dilation
            count = ix.ceil_div(axis.extent, each.outputs * phases)
            if self.is_chain:
                count += each.reach
                del counts[axis]
            counts[axis] = count, phases
        return counts

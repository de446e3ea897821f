"""This module finds the dimensions along which a window slides, and cuts them into tiles.

A dilated filter is a plain one on each phase of its input, so a tile's outputs are of one phase.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import index as ix
from tilewright.ir.expr import Load, unwidened
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage
from tilewright.ir.structure import Contraction

_NARROW = 3  # a filter of more taps than this, for each phase of its stride, is wide


@dataclass(frozen=True)
class Slide:
    """A slide is a dimension that a window reads at `stride * position + dilation * tap`."""

    position: Axis
    tap: Axis
    stride: int
    dilation: int

    @property
    def taps(self) -> int:
        return self.tap.high + 1

    @property
    def is_wide(self) -> bool:
        return self.taps > _NARROW * self.stride

    @property
    def is_long(self) -> bool:
        return self.is_wide or self.dilation > 1


def slides_of(stage: Stage, form: Contraction) -> list[Slide]:
    """Return a contraction's slides, but for any that has both a stride and a dilation."""
    if not isinstance(left := unwidened(form.left), Load):
        return []
    found = []
    for index in left.indices:
        terms = ix.linear(index)[0]
        positions = [a for a in form.rows if terms.get(a, 0) > 0]
        taps = [a for a in stage.reduce_axes if terms.get(a, 0) > 0 and isinstance(a.extent, int)]
        elsewhere = ix.leaves(*(other for other in left.indices if other is not index))
        if len(terms) == 2 and positions and taps and not set(terms) & set(elsewhere):
            slide = Slide(positions[0], taps[0], terms[positions[0]], terms[taps[0]])
            if slide.dilation == 1 or (slide.stride == 1 and slide.dilation <= slide.position.high):
                found.append(slide)
    return found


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

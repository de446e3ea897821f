"""This module finds the dimensions along which a contraction's window slides."""

from dataclasses import dataclass

from tilewright.ir import index as ix
from tilewright.ir.expr import Load, unwidened
from tilewright.ir.index import Axis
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

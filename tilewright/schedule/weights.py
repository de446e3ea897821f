"""A scheduled kernel takes inputs as they are, and weights that are prepared at build time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.ir import PrimFunc, structural_hash
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.ir.expr import Load, Reduce, Table
from tilewright.ir.index import upper
from tilewright.ir.prim import Stage, reads
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import still_read
from tilewright.schedule.layout import Layout
from tilewright.schedule.plan import AnySchedule


@dataclass(frozen=True)
class Weight:
    """A weight is an argument computed at build time, from the kernel's inputs at `sources`."""

    recipe: PrimFunc
    sources: tuple[int, ...]
    layout: Layout

    @cached_property
    def key(self) -> tuple[str, Layout]:
        """Weights with equal keys and sources are equal, whichever kernel asks for them."""
        return structural_hash(self.recipe), self.layout

    @property
    def nbytes(self) -> int:
        (buffer,) = self.recipe.outputs
        return upper(self.layout.size(buffer.shape)) * itemsize(buffer.dtype)

    @property
    def has_sums(self) -> bool:
        return any(isinstance(e, Reduce) and e.combine == "add" for e in self.recipe.nodes)

    def compute(self, constants: Sequence[np.ndarray]) -> np.ndarray:
        """Return the values, before `layout` arranges them. Weighted sums are taken in float64."""
        buffers = (e.buffer for e in self.recipe.nodes if isinstance(e, Load))
        precise = any({*b.values.flat} - {-1, 0, 1} for b in buffers if isinstance(b, Table))
        (values,) = evaluate_prim_func(self.recipe, constants, precise=precise)
        return values.astype(self.recipe.outputs[0].dtype, copy=False)


def arguments(schedule: AnySchedule) -> list[int | Weight]:
    """Return an input's position, or a weight, for each parameter that the lowered kernel reads."""
    inputs, prepared = schedule.func.inputs, {stage.buffer: stage for stage in schedule.prepared}

    def weight(stage: Stage) -> Weight:
        # A packed copy of another prepared stage is computed in one go with that stage.
        if isinstance(stage.value, Load) and stage.value.buffer in prepared:
            stage = stage.inline(prepared[stage.value.buffer])
        stages = (*still_read(schedule.prepared, stage), stage)
        sources = tuple({b: None for each in stages for b in reads(each) if b not in prepared})
        recipe = PrimFunc(sources, (stage.buffer,), stages)
        return Weight(recipe, tuple(map(inputs.index, sources)), schedule.layouts[stage.buffer])

    given = [b for b in schedule.parameters if b not in schedule.func.outputs]
    return [weight(prepared[b]) if b in prepared else inputs.index(b) for b in given]

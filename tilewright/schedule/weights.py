"""The arguments of a scheduled kernel: inputs passed on as they are, and weights made for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir import PrimFunc
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.ir.index import upper
from tilewright.ir.prim import Stage, reads
from tilewright.ir.types import itemsize
from tilewright.schedule.layout import Layout
from tilewright.schedule.lower import AnySchedule, parameters


@dataclass(frozen=True)
class Weight:
    """An argument that is computed at build time, from the kernel's inputs at `sources`."""

    recipe: PrimFunc
    sources: tuple[int, ...]
    layout: Layout

    @property
    def nbytes(self) -> int:
        (buffer,) = self.recipe.outputs
        return upper(self.layout.size(buffer.shape)) * itemsize(buffer.dtype)

    @property
    def has_sums(self) -> bool:
        return any(isinstance(s, Stage) and s.reduce_axes for s in self.recipe.stages)

    def compute(self, constants: Sequence[np.ndarray]) -> np.ndarray:
        """The values, before `layout` arranges them. Sums are taken in float64."""
        (values,) = evaluate_prim_func(self.recipe, constants, precise=self.has_sums)
        return values.astype(self.recipe.outputs[0].dtype, copy=False)


def arguments(schedule: AnySchedule) -> list[int | Weight]:
    """For each parameter of the lowered kernel but its outputs, an input's position or a weight."""
    inputs, prepared = schedule.func.inputs, {stage.buffer: stage for stage in schedule.prepared}

    def weight(stage: Stage) -> Weight:
        # A packed copy may be of something that is itself prepared.
        while earlier := [prepared[b] for b in reads(stage) if b in prepared]:
            stage = stage.inline(earlier[0])
        sources = tuple(reads(stage))
        recipe = PrimFunc(sources, (stage.buffer,), (stage,))
        return Weight(recipe, tuple(map(inputs.index, sources)), schedule.layouts[stage.buffer])

    given = [b for b in parameters(schedule) if b not in schedule.func.outputs]
    return [weight(prepared[b]) if b in prepared else inputs.index(b) for b in given]

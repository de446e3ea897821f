"""Gives a kernel of a model with a state one form for a single token, and one for more.

Each form is a task of its own, so it has its own schedule and is timed only at its own sizes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import IRModule, PrimFunc, Symbol, axes
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage, rebind

_USUAL_PROMPT = 128  # tokens, if the user names no likely size but 1


@dataclass(frozen=True)
class Band:
    func: PrimFunc
    symbols: Sequence[Symbol]  # the model's, for each that the kernel takes
    unless: Dim = 0  # it serves the runs in which this is zero, if no earlier band does
    is_primary: bool = True


class Bands:
    """Finds each kernel's bands once. A model without a state has just one, the kernel itself."""

    def __init__(self, module: IRModule) -> None:
        self._has_state = bool(module.state)
        steps = (tie.step for tie in module.state if isinstance(tie.step, Symbol))
        self._step = next((step for step in steps if step.low <= 1 < step.high), None)
        self._known: dict[PrimFunc, list[Band]] = {}

    def __getitem__(self, func: PrimFunc) -> list[Band]:
        if func not in self._known:
            self._known[func] = self._of(func)
        return self._known[func]

    def _of(self, func: PrimFunc) -> list[Band]:
        if not (self._has_state and all(isinstance(stage, Stage) for stage in func.stages)):
            return [Band(func, func.symbols)]
        if (step := self._step) is None or step not in func.symbols:
            whole = _specialized(func, {})
            return [Band(whole, whole.symbols)]
        likely = [size for size in step.likely if size > 1] or [min(_USUAL_PROMPT, step.high)]
        many = Symbol(step.name, step.low, step.high, likely)
        single, several = _specialized(func, {step: 1}), _specialized(func, {step: many})
        return [
            Band(single, single.symbols, unless=step - 1),
            Band(several, [step if s is many else s for s in several.symbols], is_primary=False),
        ]


def _specialized(func: PrimFunc, sizes: Mapping[Symbol, Dim]) -> PrimFunc:
    def resized(buffer: Buffer) -> Buffer:
        return replace(buffer, shape=tuple(ix.substitute(n, sizes) for n in buffer.shape))

    def narrowed(axis: Axis) -> Dim:
        extent = ix.substitute(axis.extent, sizes)
        return 0 if extent == 1 else Axis(axis.name, extent)

    written = (buffer for stage in func.stages for buffer in stage.writes)
    buffers = {buffer: resized(buffer) for buffer in (*func.inputs, *written)}
    stages = []
    for stage in func.stages:
        assert isinstance(stage, Stage)
        grid = {axis: narrowed(axis) for axis in (*stage.axes, *stage.reduce_axes)}
        stages.append(rebind(stage.reindex({**sizes, **grid}), buffers))
    inputs, outputs = (tuple(map(buffers.__getitem__, b)) for b in (func.inputs, func.outputs))
    plain = _with_plain_stores([stage for stage in stages if isinstance(stage, Stage)], outputs)
    return PrimFunc(inputs, outputs, tuple(plain), func.exact, is_band=True)


def _with_plain_stores(stages: Sequence[Stage], outputs: Sequence[Buffer]) -> list[Stage]:
    """Split the dimensions of private buffers as their stages' axes are split.

    Heads that share keys split into groups, and then every stage of attention follows them.
    """
    moved: dict[Buffer, tuple[Buffer, list[list[Dim]]]] = {}

    def follow(load: Load) -> Load:
        if load.buffer not in moved:
            return load
        buffer, parts = moved[load.buffer]
        return buffer[[i for each in map(ix.unflatten, load.indices, parts) for i in each]]

    result = []
    for original in stages:
        stage = axes.split_divisions(original.map_loads(follow))
        groups = list(map(_digits, stage.store, stage.buffer.shape))
        if stage.buffer not in outputs and not stage.is_plain and all(groups):
            parts = [[i.extent if isinstance(i, Axis) else 1 for i in group] for group in groups]
            buffer = replace(stage.buffer, shape=tuple(n for part in parts for n in part))
            moved[stage.buffer] = buffer, parts
            stage = replace(stage, buffer=buffer, store=tuple(i for each in groups for i in each))
        result.append(stage)
    return result


def _digits(index: Dim, extent: Dim) -> list[Dim]:
    """Return the axes, outermost first, that count through a dimension together, if any do."""
    terms = ix.linear(index)[0]
    digits = sorted((a for a in terms if isinstance(a, Axis)), key=lambda axis: -terms[axis])
    extents = [axis.extent for axis in digits]
    is_dense = ix.flatten(digits, extents) == index and ix.product(extents) == extent
    return [*digits] or [0] if is_dense else []

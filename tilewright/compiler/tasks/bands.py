"""Gives a kernel one form for each band of a free size, where no one schedule could suit them all.

A band is a range of sizes. Each form is a task of its own, with its own schedule, and is timed only
at its own sizes. A run launches the first form whose band holds its size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import Constant, IRModule, PrimFunc, Symbol, axes
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.graph import Call
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage, rebind
from tilewright.ir.sizes import LIKELY, nearest, typical
from tilewright.ir.structure import column_lookups, contraction, is_constant
from tilewright.ir.traverse import bindings
from tilewright.schedule.rules import Structure, structure_of

# The bands of small sizes. One more band serves all the other sizes.
_SMALL_BANDS = (range(1, 2),)
_FEW_ROWS = 16  # a product of so few rows waits for its weights, and one of more rows does not


@dataclass(frozen=True)
class Band:
    func: PrimFunc
    symbols: Sequence[Symbol]  # the model's, for each that the kernel takes
    unless: Dim = 0  # it serves the runs in which this is zero, if no earlier band does
    suffix: str = ""  # of its task's name
    is_primary: bool = True  # it holds the primary likely size


class Bands:
    """Finds the bands of each kernel of a module. As a rule a kernel has one, and is unchanged.

    A size has several bands if it counts a cache's new rows, or if its given likely sizes are both
    small and large.
    """

    def __init__(self, module: IRModule) -> None:
        self._has_state = bool(module.state)
        self._new_rows = {tie.new_rows for tie in module.state}
        self._tied = _readers_of_tied_tables(module) if module.state else set()
        self._known: dict[PrimFunc, list[Band]] = {}

    def __getitem__(self, func: PrimFunc) -> list[Band]:
        if func not in self._known:
            self._known[func] = self._of(func)
        return self._known[func]

    def _of(self, func: PrimFunc) -> list[Band]:
        if not all(isinstance(stage, Stage) for stage in func.stages):
            return [Band(func, func.symbols)]
        size = next((s for s in func.symbols if self._has_bands(func, s)), None)
        rows = _rows_by_weights(func)
        if func in self._tied or (size is not None and rows is not None):
            func = replace(func, shares_layout=True)
        if size is None:
            # The rule for a cache's attention takes only a band, whose few queries stay few.
            is_attention = self._has_state and structure_of(func) is Structure.ATTENTION
            whole = _specialized(func, {}) if is_attention else func
            return [Band(whole, whole.symbols)]

        def band(own: Dim, likely: Sequence[int], unless: Dim, suffix: str) -> Band:
            form = _specialized(func, {size: own})
            symbols = [size if symbol is own else symbol for symbol in form.symbols]
            return Band(form, symbols, unless, suffix, typical(size) in likely)

        bands = []
        for sizes in _SMALL_BANDS:
            low, high, likely = sizes[0], sizes[-1], [n for n in size.likely if n in sizes]
            own = low if low == high else Symbol(size.name, low, high, likely)
            outside = ix.maximum(low - size, 0) + ix.maximum(size - high, 0)
            bands.append(band(own, likely, outside, f"{low}-{high}" * (low < high)))
        large = [n for n in size.likely if n >= _SMALL_BANDS[-1].stop]
        rest = Symbol(size.name, size.low, size.high, large or nearest(LIKELY["unknown"][:1], size))
        return [*bands, band(rest, large, 0, "prompt" if size in self._new_rows else "many")]

    def _has_bands(self, func: PrimFunc, size: Symbol) -> bool:
        if not size.low <= 1 < size.high or size.step > 1:
            return False
        is_wide = 1 in size.likely and max(size.likely) > _FEW_ROWS
        rows = _rows_by_weights(func) or 0
        has_few_rows = typical(ix.substitute(rows, {size: 1})) <= _FEW_ROWS
        return (size in self._new_rows or is_wide) and has_few_rows


def _rows_by_weights(func: PrimFunc) -> Dim | None:
    """Return the rows of a kernel that is a product by weights, or None for another kernel."""
    if structure_of(func) is not Structure.CONTRACTION:
        return None
    form = contraction(last) if isinstance(last := func.stages[-1], Stage) else None
    assert form is not None
    return ix.product(axis.extent for axis in form.rows) if is_constant(form.right) else None


def _readers_of_tied_tables(module: IRModule) -> set[PrimFunc]:
    """Return the lookups and the products that read one matrix of weights."""
    readers: dict[Constant, dict[PrimFunc, bool]] = {}
    for binding in bindings(module.main.body):
        if isinstance(call := binding.node, Call) and (func := module.kernel(call)):
            tables = {load.buffer for load in column_lookups(func.nodes)}
            for buffer, value in zip(func.inputs, call.args, strict=True):
                is_read = buffer in tables or _rows_by_weights(func) is not None
                if isinstance(value, Constant) and is_read:
                    readers.setdefault(value, {})[func] = buffer in tables
    return {func for each in readers.values() if len({*each.values()}) > 1 for func in each}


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
    return replace(func, inputs=inputs, outputs=outputs, stages=tuple(plain), is_band=True)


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

"""Gives a kernel one form for each band of a free size, where no one schedule could suit them all.

A band is a range of sizes. Each form is a task of its own, with its own schedule, and is timed only
at its own sizes. A run launches the first form whose band holds its size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast
from weakref import WeakKeyDictionary

from tilewright.ir import Constant, IRModule, PrimFunc, Symbol, axes, structural_hash
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.graph import Call
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage, rebind
from tilewright.ir.sizes import FEW_ROWS, LIKELY, nearest, typical
from tilewright.ir.structure import column_lookups, contraction, is_constant
from tilewright.ir.traverse import bindings
from tilewright.schedule.rules import Structure, structure_of

# The bands of small sizes. One more band serves all the other sizes.
_SMALL_BANDS = (range(1, 2),)


@dataclass(frozen=True)
class Band:
    func: PrimFunc
    symbols: Sequence[Symbol]  # the model's symbol for each of `func.symbols`
    unless: Dim = 0  # the band serves a run in which this is zero, if no earlier band does
    suffix: str = ""  # of its task's name
    is_primary: bool = True  # whether the band holds the primary likely size

    @cached_property
    def key(self) -> str:
        return structural_hash(self.func)


_found = WeakKeyDictionary[IRModule, dict[PrimFunc, list[Band]]]()


def bands_of(module: IRModule) -> Mapping[PrimFunc, list[Band]]:
    """Return the bands of each kernel. Most kernels have one band, and stay as they are."""
    if module not in _found:
        tied = _readers_of_tied_tables(module) if module.state else set()
        new_rows = {tie.new_rows for tie in module.state}
        kernels = (func for func in module.functions.values() if isinstance(func, PrimFunc))
        _found[module] = {func: _bands(func, new_rows, func in tied) for func in kernels}
    return _found[module]


def _bands(func: PrimFunc, new_rows: set[Dim], is_tied: bool) -> list[Band]:
    """Return one kernel's bands. `new_rows` is empty if the model has no state."""
    if not all(isinstance(stage, Stage) for stage in func.stages):
        return [Band(func, func.symbols)]
    ranked = ix.leaves(*func.outputs[0].shape, *func.symbols)  # the result's sizes count the most
    size = next((s for s in ranked if _has_bands(func, s, s in new_rows)), None)
    if is_tied or (size is not None and _rows_by_weights(func) is not None):
        func = replace(func, shares_layout=True)
    if size is None:
        # The rule for attention over a cache applies only to a kernel that is marked as a band.
        is_attention = new_rows and structure_of(func) is Structure.ATTENTION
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
    return [*bands, band(rest, large, 0, "prompt" if size in new_rows else "many")]


def _has_bands(func: PrimFunc, size: Symbol, is_new_rows: bool) -> bool:
    """A size has bands if it counts a cache's new rows, or is likely to be both 1 and large."""
    if not size.low <= 1 < size.high or size.step > 1:
        return False
    is_wide = 1 in size.likely and max(size.likely) > FEW_ROWS
    rows = _rows_by_weights(func) or 0
    return (is_new_rows or is_wide) and typical(ix.substitute(rows, {size: 1})) <= FEW_ROWS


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
    stages = list[Stage]()
    for stage in func.stages:
        assert isinstance(stage, Stage)
        grid = {axis: narrowed(axis) for axis in (*stage.axes, *stage.reduce_axes)}
        stages.append(cast(Stage, rebind(stage.reindex({**sizes, **grid}), buffers)))
    inputs, outputs = (tuple(map(buffers.__getitem__, b)) for b in (func.inputs, func.outputs))
    if structure_of(func) is not Structure.CONTRACTION:  # which would divide in its inner loop
        stages = _with_plain_stores(stages, outputs)
    return replace(func, inputs=inputs, outputs=outputs, stages=tuple(stages), is_band=True)


def _with_plain_stores(stages: Sequence[Stage], outputs: Sequence[Buffer]) -> list[Stage]:
    """Split the dimensions of private buffers as their stages' axes are split.

    For example, heads that share keys split into groups, and all stages of attention then do too.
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
        found = list(map(axes.digits, stage.store, stage.buffer.shape))
        if stage.buffer not in outputs and not stage.is_plain and None not in found:
            groups: list[Sequence[Dim]] = [each or (0,) for each in found]
            parts = [[i.extent if isinstance(i, Axis) else 1 for i in group] for group in groups]
            buffer = replace(stage.buffer, shape=tuple(n for part in parts for n in part))
            moved[stage.buffer] = buffer, parts
            stage = replace(stage, buffer=buffer, store=tuple(i for each in groups for i in each))
        result.append(stage)
    return result

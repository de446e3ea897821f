"""Gives a kernel one form for each band of its sizes, where no one schedule could suit them all.

A band is a set of conditions on sizes. Each form is a task of its own, with its own schedule, and
is timed only at its own sizes. A run launches the first form whose conditions it meets.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

from tilewright.ir import Constant, IRModule, PrimFunc, Symbol, axes, structural_hash
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.graph import Call, WeightInput, device_of
from tilewright.ir.index import Axis, Dim
from tilewright.ir.lookups import lookup
from tilewright.ir.narrow_attention import can_gain, parts_of
from tilewright.ir.prim import Stage, rebind
from tilewright.ir.sizes import (
    FEW_ROWS,
    LIKELY,
    likely_sizes,
    most_few_rows,
    nearest,
    sampled,
    typical,
)
from tilewright.ir.structure import column_lookups, contraction, is_constant, sums_groups
from tilewright.ir.traverse import bindings
from tilewright.ir.types import HOST
from tilewright.schedule.cpu.dots import lies_along
from tilewright.schedule.rules import Structure, structure_of
from tilewright.transform.state.beams import BEAMS

_MOST_DOTTED_ROWS = 48  # beyond so many, packing weights in each run is faster than dot products


@dataclass(frozen=True)
class Band:
    func: PrimFunc
    symbols: Sequence[Symbol]  # the model's symbol for each of `func.symbols`
    unless: Dim = 0  # the band serves a run in which this is zero, if no earlier band does
    suffix: str = ""  # of its task's name
    is_primary: bool = True  # whether it serves the run with the primary likely sizes

    @cached_property
    def key(self) -> str:
        return structural_hash(self.func)


class _Conditions(NamedTuple):
    """The conditions of one band. A kernel's last band must admit every run that is left."""

    suffix: str
    # The form has these numbers, or symbols with ranges and likely sizes of their own, in place of
    # the model's symbols. A run's sizes must be among them.
    sizes: Mapping[Symbol, Dim]
    excess: Dim = 0  # this must not be positive either

    @property
    def unless(self) -> Dim:
        gaps = [self.excess]
        for size, own in self.sizes.items():
            gaps += ix.lower(own) - size, size - ix.upper(own)
        return ix.total(ix.maximum(gap, 0) for gap in gaps)


_found = WeakKeyDictionary[IRModule, dict[PrimFunc, list[Band]]]()


def bands_of(module: IRModule) -> Mapping[PrimFunc, list[Band]]:
    """Return the bands of each kernel. Most kernels have one band, and stay as they are."""
    if module not in _found:
        new_rows = module.new_rows
        shared = _readers_of_tied_tables(module) if new_rows else set()
        kernels = [func for func in module.functions.values() if isinstance(func, PrimFunc)]
        is_on_cpu = all(device_of(each.var) == HOST.kind for each in bindings(module.main.body))
        if module.shares_weights and is_on_cpu:
            shared |= set(filter(_lays_out_weights, kernels))
        unpacked = _readers_of_weight_inputs(module)
        _found[module] = {
            func: _bands(func, new_rows, func in shared, func in unpacked, is_on_cpu)
            for func in kernels
        }
    return _found[module]


def _bands(
    func: PrimFunc, new_rows: set[Dim], is_shared: bool, is_unpacked: bool, is_on_cpu: bool
) -> list[Band]:
    """Return one kernel's bands. `new_rows` is empty unless the model runs in steps."""
    if not all(isinstance(stage, Stage) for stage in func.stages):
        return [Band(func, func.symbols)]
    each = (_by_unpacked_rows if is_unpacked else _by_samples)(func) if is_on_cpu else []
    each = each or _conditions(func, new_rows, _most_rows(func) if is_on_cpu else FEW_ROWS)
    each = _by_beams(func, each)
    if is_shared or (each and _lays_out_weights(func)):
        func = replace(func, shares_layout=True)
    if not each:
        # The rule for attention over a cache applies only to a kernel that is marked as a band.
        is_attention = new_rows and structure_of(func) is Structure.ATTENTION
        whole = _specialized(func, {}) if is_attention else func
        return [Band(whole, whole.symbols)]
    primary = next(band for band in each if typical(band.unless) == 0)
    bands = []
    for band in each:
        form = _specialized(func, band.sizes)
        sources = {own: size for size, own in band.sizes.items()}
        symbols = [sources.get(symbol, symbol) for symbol in form.symbols]
        bands.append(Band(form, symbols, band.unless, band.suffix, band is primary))
    return bands


def _most_rows(func: PrimFunc) -> int:
    """Return the most rows that a product's form for few rows serves on a CPU."""
    if structure_of(func) is Structure.GROUPS:  # up to here, unpacking as it reads is no slower
        return 2 * FEW_ROWS
    return most_few_rows(cast(Stage, func.stages[-1])) if _lays_out_weights(func) else FEW_ROWS


def _conditions(func: PrimFunc, new_rows: set[Dim], limit: int) -> list[_Conditions]:
    """Return the conditions of a kernel's bands in order, or none if one form serves all runs."""
    rows = _rows_by_weights(func)
    ranked = ix.leaves(*func.outputs[0].shape, *func.symbols)  # the result's sizes count the most
    small = [size for size in ranked if _may_be_one(size, rows or 0, size in new_rows)]
    counted = ix.leaves(rows or 0)
    sizes = [s for s in small if s in new_rows or _is_often_one(s, FEW_ROWS)]
    if any(new_rows):  # the rows may be a batch alone, as with single tokens or the last one's head
        sizes += [s for s in small if s in counted and _is_often_one(s, 1)]
    size = min(sizes, key=lambda s: s not in counted, default=None)
    large = "prompt" if size in new_rows else "many"
    if size is None:
        return []
    if rows is not None and size in counted:
        return list(_by_rows(rows, size, limit, large))
    likely = [n for n in size.likely if n > 1] or LIKELY["unknown"][:1]
    if typical(size) == 1:  # a prompt matters more than the few rows of a batch
        likely = sorted(likely, key=lambda n: n <= FEW_ROWS)
    return [_Conditions("", {size: 1}), _Conditions(large, {size: _within(size, likely)})]


def _by_samples(func: PrimFunc) -> list[_Conditions]:
    """Return two bands for a lookup whose samples may be too few to pay for a transpose."""
    found = lookup(func.stages[-1]) if structure_of(func) is Structure.SAMPLING else None
    if found is None or not found.wide or any(map(found.runs_along, found.wide)):
        return []
    gain = found.gain_by_transposing
    for size in ix.leaves(*found.stage.buffer.shape):
        fewest = max(size.low, 1)
        counts = (*likely_sizes(size), size.high)
        many = [n for n in counts if typical(ix.substitute(gain, {size: n})) > 0]
        is_own = size not in ix.leaves(*found.source.shape)
        if is_own and many and typical(ix.substitute(gain, {size: fewest})) < 0:
            few = _Conditions("few", {size: _within(size, [fewest])}, gain)
            return [few, _Conditions("", {size: _within(size, many[:1])})]
    return []


def _by_unpacked_rows(func: PrimFunc) -> list[_Conditions]:
    """Return the bands of a product whose weights are an input, if its rows are free.

    Many rows repay packing the weights in each run. Few are best as dot products, which need the
    weights to lie along the sum.
    """
    stage = cast(Stage, func.stages[-1])
    form = contraction(stage) if structure_of(func) is Structure.CONTRACTION else None
    if form is None or isinstance(rows := ix.product(axis.extent for axis in form.rows), int):
        return []
    _, *each = _by_rows(rows, ix.leaves(rows)[-1], _MOST_DOTTED_ROWS, "many")
    return each if lies_along(form.right, stage.reduce_axes[-1]) else each[-1:]


def _by_beams(func: PrimFunc, each: list[_Conditions]) -> list[_Conditions]:
    """Cut the first band in two if the kernel reads a cache for beams: one beam, and several."""
    beams = next((size for size in func.symbols if size.name == BEAMS and size.high > 1), None)
    first, *rest = each or [_Conditions("", {})]
    if beams is None or beams in first.sizes:
        return each
    several = _within(beams, [n for n in beams.likely if n > 1])
    parts = ("", 1), (BEAMS, several)
    return [*(_Conditions(suffix, {**first.sizes, beams: own}) for suffix, own in parts), *rest]


def _may_be_one(size: Symbol, rows: Dim, is_new_rows: bool) -> bool:
    """Return whether a size may be 1 or more, and a product is then likely to have few rows."""
    counts = [count for (count,) in sampled(ix.substitute(rows, {size: 1}))]
    has_few = (min(counts) if is_new_rows else counts[0]) <= FEW_ROWS
    return has_few and size.low <= 1 < size.high and size.step == 1


def _is_often_one(size: Symbol, and_over: int) -> bool:
    return 1 in size.likely and max(size.likely) > and_over


def _by_rows(rows: Dim, size: Symbol, limit: int, large: str) -> Iterator[_Conditions]:
    """Yield the bands of a product by weights: one row, a few up to `limit`, and the rest.

    The rows may be a product of sizes, such as items and tokens. Forms are timed by varying `size`.
    """
    least = {s: max(s.low, 1) for s in ix.leaves(rows)}

    def count(symbol: Symbol, n: int) -> int:
        return int(ix.evaluate(rows, least | {symbol: n}))

    def most(symbol: Symbol) -> int:
        sizes = range(least[symbol], min(symbol.high, least[symbol] + limit) + 1)
        return max((n for n in sizes if count(symbol, n) <= limit), default=least[symbol])

    yield _Conditions("", least)
    served = 1  # earlier bands take the values of `size` up to this
    if any(most(s) > n and count(s, n + 1) <= FEW_ROWS for s, n in least.items()):
        usual = (-(-n // max(count(size, 1), 1)) for n in LIKELY["few rows"])
        given = (n for n in size.likely if 1 < n <= most(size))
        own = {s: _within(s, [n], most(s)) for s, n in least.items()}
        own[size] = _within(size, [*given, *usual], most(size))
        yield (few := _Conditions("few", own, rows - limit))
        if few.unless == 0:
            return
        served = most(size)
    usual_many = LIKELY["unknown"][0]
    own = {size: _within(size, [n for n in size.likely if n > served] or [usual_many])}
    if size.high <= served:  # only the other sizes can give many rows
        own |= {s: _within(s, [-(-usual_many // size.high)]) for s in least if s is not size}
    yield _Conditions(large, own)


def _within(size: Symbol, likely: Sequence[int], high: int | None = None) -> Symbol:
    """Return a symbol like `size`, with these likely sizes and perhaps a lower limit."""
    own = Symbol(size.name, size.low, size.high if high is None else high, step=size.step)
    own.likely = nearest(likely, own)
    return own


def _rows_by_weights(func: PrimFunc) -> Dim | None:
    """Return the rows of a kernel that is a product by weights, or None for another kernel."""
    if structure_of(func) not in (Structure.CONTRACTION, Structure.GROUPS):
        return None
    *producers, last = (stage for stage in func.stages if isinstance(stage, Stage))
    form = contraction(next((stage for stage in producers if sums_groups(stage, last)), last))
    assert form is not None
    return ix.product(axis.extent for axis in form.rows) if is_constant(form.right) else None


def _lays_out_weights(func: PrimFunc) -> bool:
    """Return whether a kernel is a product whose schedule chooses the layout of its weights."""
    return structure_of(func) is Structure.CONTRACTION and _rows_by_weights(func) is not None


def _readers_of_tied_tables(module: IRModule) -> set[PrimFunc]:
    """Return the lookups and the products that read one matrix of weights."""
    readers: dict[Constant, dict[PrimFunc, bool]] = {}
    for binding in bindings(module.main.body):
        if isinstance(call := binding.node, Call) and (func := module.kernel(call)):
            tables = {load.buffer for load in column_lookups(func.nodes)}
            for buffer, value in zip(func.inputs, call.args, strict=True):
                is_read = buffer in tables or _lays_out_weights(func)
                if isinstance(value, Constant) and is_read:
                    readers.setdefault(value, {})[func] = buffer in tables
    return {func for each in readers.values() if len({*each.values()}) > 1 for func in each}


def _readers_of_weight_inputs(module: IRModule) -> set[PrimFunc | None]:
    calls = (each.node for each in bindings(module.main.body) if isinstance(each.node, Call))
    return {module.kernel(c) for c in calls if any(isinstance(x, WeightInput) for x in c.args)}


def _specialized(func: PrimFunc, sizes: Mapping[Symbol, Dim]) -> PrimFunc:
    def narrowed(axis: Axis) -> Dim:
        extent = ix.substitute(axis.extent, sizes)
        return 0 if extent == 1 else Axis(axis.name, extent)

    buffers = func.buffers_at(sizes)
    stages = list[Stage]()
    for stage in func.stages:
        assert isinstance(stage, Stage)
        grid = {axis: narrowed(axis) for axis in (*stage.axes, *stage.reduce_axes)}
        stages.append(cast(Stage, rebind(stage.reindex({**sizes, **grid}), buffers)))
    inputs, outputs = (tuple(map(buffers.__getitem__, b)) for b in (func.inputs, func.outputs))
    if structure_of(func) is not Structure.CONTRACTION:  # which would divide in its inner loop
        stages = _with_plain_stores(stages, outputs)
    form = replace(func, inputs=inputs, outputs=outputs, stages=tuple(stages), is_band=True)
    return replace(form, narrow=func.narrow and can_gain(parts_of(form)))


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

"""This pass stores each intermediate tensor in the order of the tensor it is computed from.

Convolutions compute channels-last, so that order spreads to everything after them, and the
transposes between become plain copies, which fusion removes. No operator needs a rule of its own.
"""

from dataclasses import replace

from tilewright.ir import IRModule
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, IndexValue, Load, Op, Reduce, loads, swap, symbols
from tilewright.ir.index import Axis
from tilewright.ir.lookups import lookup
from tilewright.ir.prim import AnyStage, Opaque, Stage
from tilewright.ir.structure import contraction, has_window
from tilewright.transform.kernels.dataflow import Dataflow, regroup


def channels_last(module: IRModule) -> IRModule:
    return regroup(module, _reorder)


def _reorder(flow: Dataflow) -> list[list[AnyStage]]:
    fixed = set(flow.results.values())
    moved: dict[Buffer, tuple[Buffer, list[int]]] = {}

    def follow(load: Load) -> Load:
        if load.buffer not in moved:
            return load
        buffer, order = moved[load.buffer]
        return buffer[[load.indices[d] for d in order]]

    def move(old: Buffer, order: list[int]) -> Buffer:
        buffer = Buffer(old.name, tuple(old.shape[d] for d in order), old.dtype)
        moved[old], flow.origins[buffer] = (buffer, order), flow.origins[old]
        return buffer

    groups: list[list[AnyStage]] = []
    for original in flow.stages:
        stage = original.map_loads(follow)
        if isinstance(stage, Stage) and any(load.buffer in moved for load in original.loads):
            stage = _with_terms_in_order(stage)
        if isinstance(stage, Stage) and stage.buffer not in fixed and (order := _order(stage)):
            stage = _in_order(stage, move(stage.buffer, order), order)
        elif isinstance(stage, Opaque) and stage.axes and (old := stage.writes[0]) not in fixed:
            alike = (e.buffer for e in original.loads if e.buffer.shape == old.shape)
            if order := next((moved[source][1] for source in alike if source in moved), None):
                writes = move(old, order), *stage.writes[1:]
                initial = stage.initial and _in_order(stage.initial, writes[0], order)
                stage = replace(stage.map_loads(follow), writes=writes, initial=initial)
        groups.append([stage])
    return groups


def _in_order(stage: Stage, buffer: Buffer, order: list[int]) -> Stage:
    store = tuple(stage.store[d] for d in order)
    return Stage(buffer, tuple(i for i in store if isinstance(i, Axis)), store, stage.value)


def _with_terms_in_order(stage: Stage) -> Stage:
    """Make a reduction over whole dimensions of its input take them as they are stored."""
    total = stage.reduction
    if total is None or contraction(stage) or has_window(total.body, total.axes):
        return stage
    images = (e for e in loads(total) if not e.buffer.constant)
    whole = (e.indices for e in images if set(total.axes) <= set(e.indices))
    order = tuple(sorted(total.axes, key=next(whole, total.axes).index))
    return replace(stage, value=swap(stage.value, total, replace(total, axes=order)))


def _scores_one_query(stage: Stage) -> bool:
    """Return whether a stage multiplies a vector by rows of keys. A softmax needs those last."""
    match stage.reduction:
        case Reduce("add", (depth,), Op("mul", (Load() as query, Load() as key))) if stage.axes:
            is_in_rows = ix.stride(key.offset, depth) == 1 and not key.buffer.constant
            return is_in_rows and depth in symbols(query) and stage.axes[-1] not in symbols(query)
    return False


def _order(stage: Stage) -> list[int] | None:
    """Return a new order of the stage's dimensions, if its main input is stored in another."""
    if not stage.is_plain or contraction(stage) or _scores_one_query(stage):
        return None
    whole = [e for e in stage.loads if set(stage.axes) <= set(ix.leaves(*e.indices))]
    if not whole or lookup(stage):  # what data picks from decides, and not a table of places
        whole = [e for e in stage.loads if _looks_up_rows(stage, e)]
    if not whole:
        return None
    main = max(whole, key=lambda e: (not e.buffer.constant, ix.upper(ix.product(e.buffer.shape))))

    def innermost(d: int) -> tuple[int, int]:
        """Return the last dimension of the input that an axis moves in, and minus its stride."""
        axis = stage.store[d]
        assert isinstance(axis, Axis)
        plain = [p for p, index in enumerate(main.indices) if axis in ix.leaves(index)]
        at = max(plain) if plain else _dimension_looked_up(main, axis)
        return at, -abs(ix.upper(ix.stride(main.indices[at], axis) or 1))

    varying = [d for d, index in enumerate(stage.store) if isinstance(index, Axis)]
    ranked = sorted(varying, key=innermost)
    if ranked == varying:
        return None
    return [d for d in range(len(stage.store)) if d not in varying] + ranked


def _looks_up_rows(stage: Stage, load: Load) -> bool:
    """Return whether a load reads rows that data picks, such as all the channels of a pixel."""
    runs = any(ix.stride(load.offset, axis) == 1 for axis in stage.axes)
    is_whole = bool(load.checked_values) and set(stage.axes) <= set(symbols(load))
    return runs and is_whole and not load.buffer.constant


def _dimension_looked_up(load: Load, axis: Axis) -> int:
    """Return the first dimension whose index comes from data that changes along an axis."""
    return next(d for d, index in enumerate(load.indices) if axis in symbols(IndexValue(index)))

"""This module makes a stage compute only some of its rows, into a smaller buffer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.axes import coordinates, digits
from tilewright.ir.expr import Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage


def restricted(
    stage: Stage, axes: Mapping[Axis, Sequence[Axis]], values: Mapping[Axis, Dim]
) -> Stage:
    """Return the stage with new `axes` in place of some, whose `values` are given in the new."""

    def swapped(old: Iterable[Axis]) -> list[Axis]:
        return [new for axis in old for new in axes.get(axis, (axis,))]

    dims = [swapped(each or ()) for each in map(digits, stage.store, stage.buffer.shape)]
    extents = [[axis.extent for axis in each] for each in dims]
    buffer = replace(stage.buffer, shape=tuple(map(ix.product, extents)))
    store = tuple(map(ix.flatten, dims, extents))
    return Stage(buffer, tuple(swapped(stage.axes)), store, expr.rewrite(stage.value, values))


def element(stage: Stage, at: Mapping[Any, Dim]) -> Load:
    """Return a load of what a stage stores at these values of its axes."""
    # Flattening one dimension joins the quotients and remainders of an index again.
    return stage.buffer[[ix.flatten([ix.substitute(index, at)], [1]) for index in stage.store]]


def reduced_loads(stage: Stage) -> list[Load]:
    return [] if stage.reduction is None else expr.loads(stage.reduction)


def columns(stage: Stage) -> set[ix.Symbol]:
    """Return the axes along which a stage's reduction reads other weights."""
    return set(expr.symbols(*(load for load in reduced_loads(stage) if load.buffer.constant)))


def split_as_read(stage: Stage, loads: Sequence[Load]) -> Stage:
    """Split each axis that a reader takes for two, as where items and tokens were flattened."""
    for load in loads:
        for axis, index in (coordinates(stage, load.indices) or {}).items():
            for outer in ix.leaves(index):
                inner = ix.stride(index, outer) or 1
                is_digit = isinstance(outer, Axis) and inner * outer.extent == axis.extent
                if is_digit and inner != 1 and axis not in columns(stage):
                    whole = Axis(axis.name, axis.extent // inner) * inner + Axis(axis.name, inner)
                    stage = stage.reindex({axis: whole})
                    break
    return stage

"""Computes the positions of GroupQueryAttention's tokens in its cache, from its length inputs.

All layers of a model are given the same lengths, so each result is emitted once.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tilewright.frontend import selecting
from tilewright.frontend.emitter import Emitter, rank_of, shape_of
from tilewright.ir import index as ix
from tilewright.ir.graph import Constant, Value
from tilewright.ir.index import Dim
from tilewright.ops import caches, reductions
from tilewright.ops import elementwise as ew
from tilewright.ops.sampling import clamp
from tilewright.ops.shapes import require

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _once(function: _Function) -> _Function:
    @functools.wraps(function)
    def remembered(emit: Emitter, *args: object) -> object:
        if (key := (function, *args)) not in emit.found:
            emit.found[key] = function(emit, *args)
        return emit.found[key]

    return cast(_Function, remembered)


@_once
def lasts(emit: Emitter, seqlens_k: Value, batch: Dim) -> Value:
    """Return the position of each item's last token."""
    return emit.number(emit.reshape(seqlens_k, [batch]))


@_once
def total(emit: Emitter, total_sequence_length: Value) -> Value:
    """Return the longest item's length as a scalar, which is a constant if shapes decide it."""
    return emit.settled(emit.reshape(total_sequence_length, ()))


@_once
def capacity(emit: Emitter, total: Value, past: Dim, new: Dim) -> Dim:
    """Return the length of the present cache: that of the past, unless `total` needs more."""
    if isinstance(total, Constant):
        return ix.minimum(ix.maximum(ix.maximum(total.data.item(), past), new), past + new)
    least, most = ix.maximum(past, new), past + new
    clamped = emit.map(clamp, *map(emit.number, (total, least, most)))
    return emit.found_size(clamped, ix.lower(least), ix.upper(most))


@_once
def check_within(emit: Emitter, reach: Value, size: Dim, name: str) -> None:
    """Fail the run if a query would see a key at position `size` or beyond."""
    latest = emit(reductions.reduce(reach, combine="max", axes=(0, 1)))
    problem = f"The lengths in seqlens_k of GroupQueryAttention exceed its {name}"
    emit.check(emit(ew.less_equal(emit.number(size), latest)), problem)


def counted_from(emit: Emitter, starts: Value, tokens: Dim) -> Value:
    """Return the position of each token, given that of each item's first."""
    return emit(ew.add(emit.reshape(starts, [-1, 1]), emit.arange(tokens, 1, 2)))


@_once
def positions(emit: Emitter, lasts: Value, tokens: Dim) -> Value:
    """Return the position of each new token in the cache."""
    return counted_from(emit, emit(caches.first_places(lasts, count=tokens)), tokens)


@_once
def given_positions(emit: Emitter, ids: Value, total: Value, batch: Dim, tokens: Dim) -> Value:
    """Return the positions in `ids`. A first prompt instead counts up from `ids[0, 0]`."""
    require(rank_of(ids) == 2, "Its position_ids must be [batch, tokens]. Export it again.")
    if shape_of(ids)[1] != tokens:
        ids = selecting.sliced(emit, ids, 1, 0, tokens, 1)
    ids = emit.conformed(emit.number(ids), [shape_of(ids)[0], tokens])
    require(shape_of(ids)[1] == tokens, "It needs one of its position_ids for each token.")
    ids = emit.expand(ids, [batch, tokens])
    if isinstance(total, Constant) and ix.lower(total.data.item() - tokens) > 0:
        return ids
    is_first = emit(ew.equal(emit.number(total), emit.number(tokens)))
    return emit(ew.where(is_first, counted_from(emit, emit.relabelled(ids, [1, 1]), tokens), ids))


@_once
def reach(emit: Emitter, lasts: Value, tokens: Dim, is_causal: bool) -> Value:
    """Return the position of the last key that each query sees, leaving out any padding."""
    ends = emit.unsqueeze(emit(ew.maximum(lasts, emit.number(0))), 1)
    return emit(ew.minimum(positions(emit, lasts, tokens), ends)) if is_causal else ends

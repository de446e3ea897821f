"""Emits branches and loops. A size that differs by branch or by turn is found at run time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tilewright.errors import TilewrightError
from tilewright.frontend.emitter import LARGEST_FOUND, Emitter, dtype_of, rank_of, shape_of
from tilewright.ir import Constant, Symbol, TensorType, Var
from tilewright.ir import index as ix
from tilewright.ir.graph import Block, If, Tuple, Value, While, bind_dim, tensor_type
from tilewright.ir.index import Dim
from tilewright.ir.types import TupleType
from tilewright.ops import elementwise as ew
from tilewright.ops import movement
from tilewright.ops.shapes import require

T = TypeVar("T")
Values = list[Value]
# Maps a turn's number and the state to the next state and that turn's rows.
Body = Callable[[Value, Values], tuple[Values, Values]]


class UnevenRanks(TilewrightError):
    """Raised when two branches give tensors of different ranks."""


def branch(
    emit: Emitter, condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]
) -> Values:
    if isinstance(condition, Constant):
        return then() if condition.data.item() else otherwise()
    condition = emit.reshape(condition, ())
    (first, ours), (second, theirs) = open_block(emit, then), open_block(emit, otherwise)
    if list(map(rank_of, ours)) != list(map(rank_of, theirs)) and len(ours) == len(theirs):
        raise UnevenRanks(_difference(ours, theirs, "The two branches"))
    _require_alike(ours, theirs, "The two branches")

    def either(a: Dim, b: Dim) -> Dim:
        low, high = min(ix.lower(a), ix.lower(b)), max(ix.upper(a), ix.upper(b))
        return a if a == b else emit.symbol(low, high)

    pairs = zip(ours, theirs, strict=True)
    shapes = [tuple(map(either, shape_of(a), shape_of(b))) for a, b in pairs]
    first = _close_block(emit, first, lambda: _tuple(emit, _renamed(emit, ours, shapes)))
    second = _close_block(emit, second, lambda: _tuple(emit, _renamed(emit, theirs, shapes)))
    return emit.builder.fields(emit.builder.emit(If(condition, first, second)))


def loop(
    emit: Emitter,
    initial: Values,
    keep_going: Callable[[Value, Values], Value],
    body: Body,
    trips: Callable[[], Dim | None] = lambda: None,
) -> tuple[Values, Values]:
    """Emit a loop, and return its last state and its stacked rows.

    `trips` gives the number of turns, if that is known. It is called after `body`.
    """
    builder, initial = emit.builder, [emit.number(0), *initial]
    kinds = [TensorType(shape_of(x), dtype_of(x)) for x in initial]
    growing: set[Dim] = set()
    free_size = partial(emit.symbol, 0, LARGEST_FOUND)
    while True:  # trace the body again whenever a size of the state turns out to change
        state = Var("state", TupleType(tuple(kinds)))

        def iteration(state: Var = state) -> Values:
            number, *values = builder.fields(state)
            following, rows = body(number, values)
            _require_alike(following, values, "A loop's first state and its next")
            return [emit(ew.add(number, emit.number(1))), *following, *rows]

        block, made = open_block(emit, iteration)
        following, rows = made[: len(kinds)], made[len(kinds) :]
        settled = set(growing)
        for n, (kind, x) in enumerate(zip(kinds, following, strict=True)):
            pairs = zip(kind.shape, shape_of(x), strict=True)
            shape = [a if a == b or a in settled else free_size() for a, b in pairs]
            growing |= set(shape) - set(kind.shape)
            kinds[n] = replace(kind, shape=tuple(shape))
        if growing == settled:
            break
    shapes = [kind.shape for kind in kinds]

    def test() -> Values:
        number, *values = builder.fields(state)
        return [emit.reshape(keep_going(number, values), ())]

    def next_state() -> Value:
        # Bind temporary symbols first, since the next sizes are expressions in the present ones.
        spare = [[free_size() if n in growing else n for n in s] for s in shapes]
        moved = _renamed(emit, _renamed(emit, following, spare), shapes)
        return _tuple(emit, [_tuple(emit, moved), _tuple(emit, rows)])

    start = _tuple(emit, _renamed(emit, initial, shapes))
    condition, (flag,) = open_block(emit, test)
    count = free_size() if (known := trips()) is None else known
    condition = replace(condition, result=flag)
    node = While(state, start, condition, _close_block(emit, block, next_state), count)
    last, stacks = map(builder.fields, builder.fields(builder.emit(node)))
    return last[1:], stacks


def scan(
    emit: Emitter,
    initial: Values,
    sequences: Values,
    body: Callable[[Values, Values], tuple[Values, Values]],
) -> tuple[Values, Values]:
    """Loop over the first axis of some sequences. `body` gets the state and an item of each."""
    length = shape_of(sequences[0])[0]
    for other in sequences:
        emit.check(shape_of(other)[0] - length, "The scanned inputs differ in length")

    def iteration(number: Value, state: Values) -> tuple[Values, Values]:
        return body(state, [emit(movement.gather(x, number, axis=0)) for x in sequences])

    limit = emit.number(length)
    return loop(
        emit, initial, lambda number, _: emit(ew.less(number, limit)), iteration, lambda: length
    )


def _tuple(emit: Emitter, values: Sequence[Value]) -> Value:
    return emit.builder.emit(Tuple(tuple(values)))


def open_block(
    emit: Emitter, build: Callable[[], T], found: dict[object, Any] | None = None
) -> tuple[Block, T]:
    """Call `build` in a new scope. Return the block, which has no result yet, and what it returned.

    `found` is that scope's part of `emit.found`.
    """
    made: list[T] = []

    def run() -> Value:
        made.append(build())
        return emit.number(0)

    emit.found.maps.insert(0, {} if found is None else found)
    try:
        return emit.builder.block(run), made[0]
    finally:
        del emit.found.maps[0]


def _close_block(emit: Emitter, begun: Block, finish: Callable[[], Value]) -> Block:
    ending = emit.builder.block(finish)
    return Block(begun.bindings + ending.bindings, ending.result)


def _renamed(emit: Emitter, values: Values, shapes: Sequence[Sequence[Dim]]) -> Values:
    """Give the values `shapes`, and bind each new symbol to the size that it replaces."""
    for x, shape in zip(values, shapes, strict=True):
        for size, name in zip(shape_of(x), shape, strict=True):
            if size != name and isinstance(name, Symbol):
                emit.builder.emit(bind_dim(name, emit.number(size)))
    return list(map(emit.relabelled, values, shapes))


def _require_alike(ours: Values, theirs: Values, what: str) -> None:
    forms = [[(dtype_of(x), rank_of(x)) for x in side] for side in (ours, theirs)]
    require(forms[0] == forms[1], _difference(ours, theirs, what))


def _difference(ours: Values, theirs: Values, what: str) -> str:
    shown = [", ".join(str(tensor_type(x)) for x in side) for side in (ours, theirs)]
    return (
        f"{what} differ in type or rank: {' against '.join(shown)}. "
        "Cast or reshape them to be alike."
    )

"""Imports sequences of tensors, whose length and shapes may be known only at run time.

A sequence exists only while a model is imported, as a list of parts. A part is one tensor, or a
`Stack` with a run-time number of tensors. To pass through a branch or a loop, the parts are packed
into one stack. A loop that only appends emits the new items as rows instead, and copies each once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.frontend import flow, selecting
from tilewright.frontend.emitter import Emitter, Found, dtype_of, like, rank_of, shape_of
from tilewright.frontend.flow import Values
from tilewright.ir import Constant, Var
from tilewright.ir import index as ix
from tilewright.ir.folding import dimension_array
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ir.types import TupleType
from tilewright.ops import elementwise as ew
from tilewright.ops import movement
from tilewright.ops.shapes import axis_number, replaced, require


class Stack(NamedTuple):
    """Holds tensors, stacked along a first axis.

    The tensors may differ only in sizes that are found at run time, and are padded to the largest.
    """

    items: Value
    shapes: Value  # each item's shape without the padding

    @property
    def length(self) -> Dim:
        return shape_of(self.items)[0]


class _Prefix:
    """Stands for the items that a sequence had before this turn. The loop must not read them."""


class _NotOnlyAppending(Exception):
    """Raised with a `_Prefix` whose loop does more than append, and so must carry the sequence."""


_Part = Value | Stack | _Prefix


@dataclass(frozen=True, eq=False)
class TensorList(Var):
    """Stands for a sequence. It is a `Var` so that it passes as a value, but is never bound."""

    parts: tuple[_Part, ...]
    whole: Stack | None = None  # the parts, if they are packed already


def sequence(*parts: _Part, whole: Stack | None = None) -> TensorList:
    return TensorList("sequence", TupleType(()), parts, whole)


def stack_of(emit: Emitter, items: Value) -> Stack:
    """Return the stack of a tensor's slices along its first axis."""
    count, *shape = shape_of(items)
    return Stack(items, emit.expand(Constant(dimension_array([shape])), [count, len(shape)]))


def length(tensors: TensorList) -> Dim:
    return ix.total(part.length if isinstance(part, Stack) else 1 for part in _known_parts(tensors))


def item_at(emit: Emitter, tensors: TensorList, position: Value) -> Value:
    if (items := _listed(tensors)) is not None and (n := _fixed(position)) is not None:
        return items[_checked_position(n, len(items), len(items) - 1)]
    stack, at = _packed(emit, tensors), emit.reshape(position, ())
    item, own = (emit(movement.gather(each, at, axis=0)) for each in stack)
    shape = [
        emit.size(emit.pick(own, 0, d), n) if _may_vary(n) else n
        for d, n in enumerate(shape_of(item))
    ]
    return emit.relabelled(item, shape)


def inserted(emit: Emitter, tensors: TensorList, item: Value, position: Value | None) -> TensorList:
    if position is None:
        return sequence(*tensors.parts, item)
    before, after = _cut(emit, tensors, position, dropped=0)
    return sequence(*before, item, *after)


def erased(emit: Emitter, tensors: TensorList, position: Value) -> TensorList:
    before, after = _cut(emit, tensors, position, dropped=1)
    return sequence(*before, *after)


def joined(emit: Emitter, tensors: TensorList, axis: int, new_axis: bool) -> Value:
    if items := _listed(tensors):
        return selecting.stacked(emit, items, axis) if new_axis else emit.concat(items, axis)
    stack = _packed(emit, tensors)
    count, *shape = shape_of(stack.items)
    emit.check(1 - ix.minimum(count, 1), "An empty sequence cannot be joined")
    d = axis_number(axis, len(shape) + new_axis)
    sizes = [emit.pick(stack.shapes, 1, n) for n in range(len(shape))]
    for other, n in enumerate(shape):
        if _may_vary(n) and (new_axis or other != d):  # the largest may have been erased
            shape[other] = emit.size(emit.pick(sizes[other], 0, 0), n)
            differs = emit(ew.subtract(sizes[other], emit.number(shape[other])))
            problem = "The tensors of a sequence differ in shape, so they cannot be joined"
            emit.check(shape_of(selecting.true_positions(emit, differs))[0], problem)
    moved = emit.move_axis(emit.relabelled(stack.items, (count, *shape)), 0, d)
    if new_axis:
        return moved
    merged = emit.reshape(moved, replaced(shape, d, count * shape[d]))
    if not _may_vary(shape[d]):
        return merged
    filled = emit(ew.less(emit.arange(shape[d]), emit.unsqueeze(sizes[d], 1)))
    return emit(movement.gather(merged, selecting.true_positions(emit, filled), axis=d))


def _known_parts(tensors: TensorList) -> list[Value | Stack]:
    require(isinstance(tensors, TensorList), "It needs a sequence, but gets a tensor.")
    if tensors.parts and isinstance(first := tensors.parts[0], _Prefix):
        raise _NotOnlyAppending(first)
    return [part for part in tensors.parts if not isinstance(part, _Prefix)]


def _listed(tensors: TensorList) -> Values | None:
    """Return the items as separate tensors, or None if any part is a stack."""
    items = [part for part in _known_parts(tensors) if not isinstance(part, Stack)]
    return items if len(items) == len(tensors.parts) else None


def _fixed(position: Value) -> int | None:
    n = position.data.item() if isinstance(position, Constant) else None
    return n if isinstance(n, int) else None


def _checked_position(position: int, count: int, last: int) -> int:
    require(-count <= position <= last, f"A sequence of {count} has no position {position}.")
    return position + count * (position < 0)


def _may_vary(size: Dim) -> bool:
    return any(isinstance(leaf, Found) for leaf in ix.leaves(size))


def _cut(
    emit: Emitter, tensors: TensorList, position: Value, dropped: int
) -> tuple[Sequence[_Part], Sequence[_Part]]:
    """Cut a sequence in two at a position, and leave out `dropped` items there."""
    items, count = _listed(tensors), length(tensors)
    if items is not None and (n := _fixed(position)) is not None:
        n = _checked_position(n, len(items), len(items) - dropped)
        return items[:n], items[n + dropped :]
    if not tensors.parts and not dropped:
        emit.check(position, "A position is outside its sequence")
        return [], []
    given = emit.size(emit.number(position), count, -ix.upper(count))
    start = given + count * ix.minimum(ix.maximum(-given, 0), 1)
    outside = ix.maximum(ix.maximum(-start, start + dropped - count), 0)
    emit.check(outside, "A position is outside its sequence")
    stack = _packed(emit, tensors)

    def part(first: Dim, end: Dim) -> list[Stack]:
        bounds = ix.maximum(first, 0), ix.maximum(end, 0)
        return [Stack(*(selecting.sliced(emit, each, 0, *bounds, 1) for each in stack))]

    return part(0, start), part(start + dropped, count)


def _packed(emit: Emitter, tensors: TensorList, example: Stack | None = None) -> Stack:
    """Pack a sequence. An empty one takes its type and rank from the example."""
    stacks = [
        part if isinstance(part, Stack) else stack_of(emit, emit.unsqueeze(part, 0))
        for part in _known_parts(tensors)
    ]
    if tensors.whole or len(stacks) == 1:
        return tensors.whole or stacks[0]
    if not stacks:
        require(example, "The sequence is empty here, so the rank of its tensors cannot be told.")
        assert example is not None
        shape = [0 if _may_vary(n) else n for n in shape_of(example.items)[1:]]
        return stack_of(emit, emit.expand(like(0, example.items), [0, *shape]))
    forms = {(dtype_of(stack.items), rank_of(stack.items)) for stack in stacks}
    require(len(forms) == 1, "The tensors of this sequence must have one type and rank.")
    columns = zip(*(shape_of(stack.items)[1:] for stack in stacks), strict=True)
    widest = [_largest(emit, list(dict.fromkeys(sizes))) for sizes in columns]
    items = [emit.relabelled(stack.items, (stack.length, *widest)) for stack in stacks]
    return Stack(emit.concat(items, 0), emit.concat([stack.shapes for stack in stacks], 0))


def _largest(emit: Emitter, sizes: Sequence[Dim]) -> Dim:
    """Return the largest size. Differing sizes give a `Found`, which marks that items may vary."""
    if len(sizes) == 1:
        return sizes[0]
    largest = emit.number(sizes[0])
    for size in sizes[1:]:
        largest = emit(ew.maximum(largest, emit.number(size)))
    return emit.found_size(largest, 0, max(map(ix.upper, sizes)))


def _flattened(emit: Emitter, values: Values, examples: dict[int, Stack]) -> Values:
    """Replace each sequence by the two tensors of its stack."""
    flat: Values = []
    for n, value in enumerate(values):
        is_sequence = isinstance(value, TensorList)
        require(is_sequence == (n in examples), "A value is a sequence on only some of its paths.")
        flat += _packed(emit, value, examples[n]) if isinstance(value, TensorList) else [value]
    return flat


def _restored(flat: Values, examples: dict[int, Stack]) -> Values:
    values = list(flat)
    for n in sorted(examples):
        values[n : n + 2] = [sequence(Stack(*values[n : n + 2]))]
    return values


def _examples(emit: Emitter, *paths: Callable[[], Values]) -> dict[int, Stack]:
    """Trace each path, to learn the type and rank of each sequence it gives. Nothing is emitted."""
    examples: dict[int, Stack] = {}

    def tried(path: Callable[[], Values]) -> None:
        for n, value in enumerate(path()):
            if isinstance(value, TensorList) and value.parts:
                examples[n] = _packed(emit, value)
            elif isinstance(value, TensorList):  # any form serves if it is empty on all paths
                examples.setdefault(n, stack_of(emit, Constant(np.zeros(0, np.float32))))

    for path in paths:
        flow.open_block(emit, partial(tried, path))
    return examples


class _GivesSequences(Exception):
    """Raised when a branch that was assumed to give only tensors gives a sequence."""


def branch(
    emit: Emitter, condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]
) -> Values:
    """Emit a `flow.branch` whose branches may give sequences."""

    def tensors(values: Values) -> Values:
        if isinstance(condition, Var) and any(isinstance(x, TensorList) for x in values):
            raise _GivesSequences
        return values

    try:
        return flow.branch(emit, condition, lambda: tensors(then()), lambda: tensors(otherwise()))
    except _GivesSequences:
        examples = _examples(emit, then, otherwise)
    flat = flow.branch(
        emit,
        condition,
        lambda: _flattened(emit, then(), examples),
        lambda: _flattened(emit, otherwise(), examples),
    )
    return _restored(flat, examples)


def loop(
    emit: Emitter,
    initial: Values,
    keep_going: Callable[[Value, Values], Value],
    body: flow.Body,
    trips: Callable[[], Dim | None],
) -> tuple[Values, Values]:
    """Emit a `flow.loop` whose state may hold sequences, which `keep_going` must not read."""
    appended = {n: _Prefix() for n, x in enumerate(initial) if isinstance(x, TensorList)}
    while True:
        try:
            return _Loop(emit, initial, body, appended).emitted(keep_going, trips)
        except _NotOnlyAppending as signal:
            if signal.args[0] not in appended.values():  # it is for an outer loop
                raise
            appended = {n: mark for n, mark in appended.items() if mark is not signal.args[0]}


@dataclass(frozen=True)
class _Loop:
    """Emits a loop whose `appended` sequences are not carried, but give new items as rows."""

    emit: Emitter
    initial: Values
    body: flow.Body
    appended: dict[int, _Prefix]

    def emitted(
        self, keep_going: Callable[[Value, Values], Value], trips: Callable[[], Dim | None]
    ) -> tuple[Values, Values]:
        emit, carried = self.emit, self._carried(self.initial)
        outside = emit.symbol(0, 0).serial  # sizes with a later serial may change between turns
        examples: dict[int, Stack] = {}
        grown: list[int] = []  # the state positions of the sequences that get the first stacks

        def first_iteration() -> Values:
            zero, state = emit.number(0), self._with_prefixes(carried)
            try:  # an unknown turn number traces every branch, and so shows what later turns append
                return self._carried(self.body(Var("turn", zero.type), state)[0])
            except TilewrightError:  # a branch for later turns reads items that are not there yet
                return self._carried(self.body(zero, state)[0])

        def iteration(number: Value, flat: Values) -> tuple[Values, Values]:
            state, rows = self.body(number, self._with_prefixes(_restored(flat, examples)))
            new = {n: self._new_items(state[n], mark, outside) for n, mark in self.appended.items()}
            grown[:] = [n for n, items in new.items() if items]
            following = _flattened(emit, self._carried(state), examples)
            return following, [*filter(None, new.values()), *rows]

        if any(isinstance(x, TensorList) for x in carried):
            examples |= _examples(emit, lambda: carried, first_iteration)
        flat, stacks = flow.loop(
            emit, _flattened(emit, carried, examples), keep_going, iteration, trips
        )
        state = self._with_prefixes(_restored(flat, examples))
        for n in self.appended:
            state[n] = self.initial[n]
        for n, rows in zip(grown, stacks, strict=False):
            count, each, *shape = shape_of(rows)
            new, old = stack_of(emit, emit.reshape(rows, [count * each, *shape])), state[n]
            assert isinstance(old, TensorList)
            state[n] = sequence(*old.parts, new)
        return state, stacks[len(grown) :]

    def _carried(self, state: Values) -> Values:
        return [x for n, x in enumerate(state) if n not in self.appended]

    def _with_prefixes(self, carried: Values) -> Values:
        state = list(carried)
        for n, mark in self.appended.items():
            state.insert(n, sequence(mark))
        return state

    def _new_items(self, after: Value, mark: _Prefix, outside: int) -> Value | None:
        """Return the items that one turn appended, stacked. Their shape must not vary by turn."""
        if not (isinstance(after, TensorList) and after.parts[:1] == (mark,)):
            raise _NotOnlyAppending(mark)
        if len(after.parts) == 1:
            return None
        items = _packed(self.emit, sequence(*after.parts[1:])).items
        found = (leaf for leaf in ix.leaves(*shape_of(items)) if isinstance(leaf, Found))
        if any(leaf.serial > outside for leaf in found):
            raise _NotOnlyAppending(mark)
        return items

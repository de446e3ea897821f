"""ONNX's control flow, and sequences whose length is known at build time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tilewright.frontend import flow, selecting
from tilewright.frontend.emitter import Known, rank_of, shape_of
from tilewright.frontend.flow import Values
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir.graph import Constant, Tuple, Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import require


def If(
    emit: Node, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> Values:
    return flow.branch(
        emit, condition, lambda: emit.subgraph(then_branch), lambda: emit.subgraph(else_branch)
    )


def _is_true(value: Value) -> bool:
    return isinstance(value, Constant) and bool(value.data.all())


def Loop(
    emit: Node,
    count: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: onnx.GraphProto,
) -> Values:
    require(count or condition, "It has neither a count nor a condition, so it would never end.")
    true, verdicts = Constant(np.array(True)), [condition]
    limit = count and emit.reshape(count, ())

    def holds(turn: Value, state: Values) -> Value:
        return emit(ew.bit_and(emit(ew.less(turn, limit)), state[0])) if limit else state[0]

    def step(turn: Value, state: Values) -> tuple[Values, Values]:
        going, *results = emit.subgraph(body, [turn, true, *state[1:]])
        verdicts[1:] = [going]
        going = emit.reshape(going, ()) if condition else true
        return [going, *results[: len(initial)]], results[len(initial) :]

    def trips() -> Dim | None:
        never_breaks = not condition or all(v and _is_true(v) for v in verdicts)
        return (
            ix.maximum(limit.data.item(), 0)
            if isinstance(limit, Constant) and never_breaks
            else None
        )

    state, stacks = flow.loop(
        emit, [emit.reshape(condition or true, ()), *initial], holds, step, trips
    )
    return state[1:] + stacks


def Scan(
    emit: Node,
    *args: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> Values:
    if emit.opset < 9:  # then every tensor had a batch in front
        require(
            args[0] is None, "Its sequence_lens are not supported. Export it with opset 9 or later."
        )
        later = replace(emit, opset=9)
        attrs: Any = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        return flow.scan(
            emit, [], list(args[1:]), lambda _, xs: ([], Scan(later, *xs, body=body, **attrs))
        )[1]
    count = len(args) - num_scan_inputs

    def oriented(x: Value, number: int, backward: Sequence[int]) -> Value:
        return selecting.flipped(emit, x, 0) if backward and backward[number] else x

    def step(state: Values, items: Values) -> tuple[Values, Values]:
        results = emit.subgraph(body, [*state, *items])
        return results[:count], results[count:]

    sequences = [
        oriented(
            emit.move_axis(x, scan_input_axes[n] if scan_input_axes else 0, 0),
            n,
            scan_input_directions,
        )
        for n, x in enumerate(args[count:])
    ]
    state, stacks = flow.scan(emit, list(args[:count]), sequences, step)
    return state + [
        emit.move_axis(
            oriented(x, n, scan_output_directions),
            0,
            scan_output_axes[n] if scan_output_axes else 0,
        )
        for n, x in enumerate(stacks)
    ]


def SequenceConstruct(emit: Node, *items: Value) -> Value:
    return emit.builder.emit(Tuple(items))


def SequenceEmpty(emit: Node, *, dtype: int = 1) -> Value:
    return SequenceConstruct(emit)


def SequenceLength(emit: Node, sequence: Value) -> Value:
    return emit.number(len(emit.builder.fields(sequence)))


def SequenceAt(emit: Node, sequence: Value, position: Value) -> Value:
    item: Value = emit.builder.fields(sequence)[emit.numbers(position)[0]]
    return item


def SequenceInsert(
    emit: Node, sequence: Value, item: Value, position: Value | None = None
) -> Value:
    items = emit.builder.fields(sequence)
    items.insert(emit.numbers(position)[0] if position else len(items), item)
    return SequenceConstruct(emit, *items)


def SequenceErase(emit: Node, sequence: Value, position: Known = -1) -> Value:
    items = emit.builder.fields(sequence)
    del items[emit.numbers(position)[0]]
    return SequenceConstruct(emit, *items)


def SplitToSequence(
    emit: Node, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    sizes = emit.numbers(split or 1)
    if not (split and rank_of(split)):
        sizes = selecting.part_sizes(shape_of(x)[axis], sizes[0])
    parts = selecting.parts(emit, x, axis, sizes)
    return SequenceConstruct(
        emit, *(p if split or keepdims else emit.squeeze(p, axis) for p in parts)
    )


def ConcatFromSequence(emit: Node, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    items = emit.builder.fields(sequence)
    return selecting.stacked(emit, items, axis) if new_axis else emit.concat(items, axis)

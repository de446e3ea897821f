"""Translates ONNX's control flow and sequences."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from tilewright.frontend import flow, ranks, selecting, sequences, splitting
from tilewright.frontend.emitter import rank_of
from tilewright.frontend.flow import Values
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.sequences import TensorList
from tilewright.ir import index as ix
from tilewright.ir.graph import Constant, Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import axis_number, require


def If(
    emit: Node, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> Values:
    then, otherwise = (partial(emit.subgraph, graph) for graph in (then_branch, else_branch))
    if isinstance(condition, Constant):
        return sequences.branch(emit, condition, then, otherwise)
    question = ranks.question_of(emit, condition)
    if ranks.answer(emit, question) is None:
        with contextlib.suppress(flow.UnevenRanks):
            return sequences.branch(emit, condition, then, otherwise)
    return then() if ranks.decide(emit, question) else otherwise()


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
    true, conditions = Constant(np.array(True)), [condition]
    limit = count and emit.reshape(count, ())

    def keep_going(iteration: Value, state: Values) -> Value:
        return emit(ew.bit_and(emit(ew.less(iteration, limit)), state[0])) if limit else state[0]

    def turn(iteration: Value, state: Values) -> tuple[Values, Values]:
        going, *results = emit.subgraph(body, [iteration, true, *state[1:]])
        conditions[1:] = [going]
        going = emit.reshape(going, ()) if condition else true
        return [going, *results[: len(initial)]], results[len(initial) :]

    def trips() -> Dim | None:
        never_breaks = not condition or all(v and _is_true(v) for v in conditions)
        if isinstance(limit, Constant) and never_breaks:
            return ix.maximum(limit.data.item(), 0)
        return None

    first = [emit.reshape(condition or true, ()), *initial]
    state, stacks = sequences.loop(emit, first, keep_going, turn, trips)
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
    if emit.opset < 9:  # before opset 9, every tensor has a leading batch axis
        require(
            args[0] is None, "Its sequence_lens are not supported. Export it with opset 9 or later."
        )
        later = replace(emit, opset=9)
        attrs: Any = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        return flow.scan(
            emit, [], list(args[1:]), lambda _, xs: ([], Scan(later, *xs, body=body, **attrs))
        )[1]
    count = len(args) - num_scan_inputs

    def scan_input(n: int, x: Value) -> Value:
        x = emit.move_axis(x, scan_input_axes[n] if scan_input_axes else 0, 0)
        is_reversed = scan_input_directions and scan_input_directions[n]
        return selecting.flipped(emit, x, 0) if is_reversed else x

    def scan_output(n: int, x: Value) -> Value:
        is_reversed = scan_output_directions and scan_output_directions[n]
        x = selecting.flipped(emit, x, 0) if is_reversed else x
        return emit.move_axis(x, 0, scan_output_axes[n] if scan_output_axes else 0)

    def turn(state: Values, items: Values) -> tuple[Values, Values]:
        results = emit.subgraph(body, [*state, *items])
        return results[:count], results[count:]

    scanned = [scan_input(n, x) for n, x in enumerate(args[count:])]
    state, stacks = flow.scan(emit, list(args[:count]), scanned, turn)
    return state + [scan_output(n, x) for n, x in enumerate(stacks)]


def SequenceConstruct(emit: Node, *items: Value) -> Value:
    return sequences.sequence(*items)


def SequenceEmpty(emit: Node, *, dtype: int = 1) -> Value:
    return sequences.sequence()


def SequenceLength(emit: Node, sequence: TensorList) -> Value:
    return emit.number(sequences.length(sequence))


def SequenceAt(emit: Node, sequence: TensorList, position: Value) -> Value:
    return sequences.item_at(emit, sequence, emit.settled(position))


def SequenceInsert(
    emit: Node, sequence: TensorList, item: Value, position: Value | None = None
) -> Value:
    return sequences.inserted(emit, sequence, item, position and emit.settled(position))


def SequenceErase(emit: Node, sequence: TensorList, position: Value | None = None) -> Value:
    return sequences.erased(emit, sequence, emit.settled(position or emit.number(-1)))


def SplitToSequence(
    emit: Node, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    d = axis_number(axis, rank_of(x))
    if split and rank_of(split):
        return splitting.by_sizes(emit, x, d, split)
    (each,) = emit.sizes(split or 1)
    return splitting.evenly(emit, x, d, each, keeps_axis=bool(split or keepdims))


def ConcatFromSequence(emit: Node, sequence: TensorList, *, axis: int, new_axis: int = 0) -> Value:
    return sequences.joined(emit, sequence, axis, bool(new_axis))

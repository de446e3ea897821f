"""Translates `nn.LSTM`, `nn.GRU` and `nn.RNN` to loops.

PyTorch unrolls them as it traces, which is slow and fixes their length. So while it traces, they
become one operator of our own, whose result's shapes it is told.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright.frontend import recurrent, selecting
from tilewright.frontend.emitter import shape_of
from tilewright.frontend.torch.node import Node, translates
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew

# For each kind of layer, PyTorch's number for each of the shared cell's gates.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
_KINDS = {getattr(torch, kind): kind for kind in _GATES}
_ARGUMENTS = 9  # of the form that takes no packed sequence


def _eagerly(
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    kind: str,
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    first = states if kind == "lstm" else states[0]
    form = has_biases, layers, 0.0, False, bidirectional, batch_first
    return list(getattr(torch, kind)(x, first, weights, *form))


_operator = torch.library.custom_op("tilewright::recurrent", _eagerly, mutates_args=())


@_operator.register_fake  # type: ignore[untyped-decorator]
def _shapes(x: Tensor, states: Sequence[Tensor], *others: Any) -> list[Tensor]:
    *_, bidirectional, batch_first = others
    time = int(batch_first)
    every = x.new_empty(x.shape[time], x.shape[1 - time], states[0].shape[2] * (1 + bidirectional))
    return [every.transpose(0, time), *(state.new_empty(state.shape) for state in states)]


def _whole(kind: str, x: Tensor, first: Any, weights: Sequence[Tensor], *form: Any) -> Any:
    """Call our operator in place of PyTorch's, unless the layer drops out."""
    has_biases, layers, dropout, train, bidirectional, batch_first = form
    if train and dropout:
        return NotImplemented
    states = list(first) if kind == "lstm" else [first]
    return tuple(
        _operator(x, states, weights, kind, has_biases, layers, bidirectional, batch_first)
    )


# These serve a program that was exported before it came here.
DECOMPOSITIONS = {getattr(torch.ops.aten, kind).input: partial(_whole, kind) for kind in _GATES}


class WholeLayers(TorchFunctionMode):  # type: ignore[misc]
    """In this mode, PyTorch traces each recurrent layer as one operator."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kind = _KINDS.get(func)
        is_plain = kind and len(args) == _ARGUMENTS and isinstance(args[3], bool)
        result = _whole(kind, *args) if kind and is_plain else NotImplemented
        return func(*args, **(kwargs or {})) if result is NotImplemented else result


def _tanh(x: Expr) -> Expr:
    return apply("tanh", x)


def _cell(emit: Node, kind: str, r: Value, bias: Value, projection: Value | None) -> recurrent.Cell:
    if kind == "lstm":
        return recurrent.lstm_cell(
            emit, r, bias, ew.sigmoid_of, _tanh, _tanh, projection=projection
        )
    if kind == "gru":
        return recurrent.gru_cell(emit, r, bias, ew.sigmoid_of, _tanh, linear_before_reset=True)
    return recurrent.plain_cell(
        emit, r, bias, _tanh if kind == "rnn_tanh" else lambda x: apply("max", x, 0)
    )


@translates("tilewright::recurrent")
def _layers(
    emit: Node,
    x: Value,
    states: Sequence[Value],
    weights: Sequence[Value],
    kind: str,
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    ways, order = 1 + bidirectional, _GATES[kind]
    each = len(weights) // (layers * ways)

    def by_gates(weight: Value) -> Value:
        gates = emit.chunks(emit.tensor(weight), 0, len(order))
        return emit.move_axis(emit.concat([gates[n] for n in order], 0), 0, -1)

    def run(x: Value, number: int) -> tuple[Value, list[Value]]:
        own = weights[number * each : (number + 1) * each]
        w, r, *biases = map(by_gates, own[: 4 if has_biases else 2])
        own_bias, state_bias = biases or [emit.expand(emit.tensor(0), shape_of(r)[1:])] * 2
        projection = emit.move_axis(emit.tensor(own[-1]), 0, 1) if each % 2 else None
        picked = (emit.pick(emit.tensor(state), 0, number) for state in states)
        first = [emit.conformed(s, (shape_of(x)[1], shape_of(s)[1])) for s in picked]
        cell = _cell(emit, kind, r, state_bias, projection)
        return recurrent.run(emit, cell, x, w, own_bias, first, number % ways == 1)

    x, ends = emit.move_axis(emit.tensor(x), int(batch_first), 0), list[list[Value]]()
    for layer in range(layers):
        outputs, lasts = zip(*(run(x, layer * ways + way) for way in range(ways)), strict=True)
        x = emit.concat(outputs, 2) if bidirectional else outputs[0]
        ends += lasts
    last = (selecting.stacked(emit, state, 0) for state in zip(*ends, strict=True))
    return [emit.move_axis(x, 0, int(batch_first)), *last]

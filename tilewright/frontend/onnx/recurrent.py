"""Translates RNN, GRU and LSTM, with all their activations, directions and layouts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tilewright.errors import listed
from tilewright.frontend import recurrent, selecting
from tilewright.frontend.emitter import like, rank_of, shape_of
from tilewright.frontend.flow import Values
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.recurrent import Activation, Cell
from tilewright.ir import index as ix
from tilewright.ir.expr import apply, select
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops.sampling import clamp
from tilewright.ops.shapes import require

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each function is followed by the defaults of its alpha and beta, if it takes them.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": (lambda x: apply("max", x, 0),),
    "tanh": (lambda x: apply("tanh", x),),
    "sigmoid": (ew.sigmoid_of,),
    "softsign": (lambda x: x / (1 + abs(x)),),
    "softplus": (ew.softplus_of,),
    "leakyrelu": (lambda x, a: select(x < 0, a * x, x), 0.01),
    "thresholdedrelu": (lambda x, a: select(x > a, x, 0), 1.0),
    "elu": (lambda x, a: select(x < 0, a * apply("expm1", x), x), 1.0),
    "affine": (lambda x, a, b: a * x + b, 1.0, 0.0),
    "scaledtanh": (lambda x, a, b: a * apply("tanh", b * x), 1.0, 1.0),
    "hardsigmoid": (lambda x, a, b: clamp(a * x + b, 0, 1), 0.2, 0.5),
}


def _activation(name: str, *given: Iterator[float]) -> Activation:
    problem = f"The activation {name!r} is not supported. Export it again."
    require(name.lower() in _ACTIVATIONS, problem)
    function, *defaults = _ACTIVATIONS[name.lower()]
    parameters = [next(values, default) for values, default in zip(given, defaults, strict=False)]
    return lambda x: function(x, *parameters)


def _recur(
    emit: Node,
    make_cell: Callable[..., Cell],
    usual: list[str],
    x: Value,
    weights: Sequence[Value | None],
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    round_state: Callable[[Value], Value] | None = None,
) -> Values:
    """Run a cell over a sequence. `weights` are W, R and B, and any more that the cell takes.

    `usual` names the default activations. `round_state` quantises the hidden state of the whole
    batch, before the cell sees it.
    """
    require(direction in _BACKWARD, f"{direction!r} is no direction. Use {listed(_BACKWARD)}.")
    require(layout in (0, 1) and rank_of(x) == 3, "It needs a layout of 0 or 1, and 3 dimensions.")
    backward = _BACKWARD[direction]
    require(
        not activations or len(activations) >= len(usual) * len(backward),
        f"It needs {len(usual)} activations for each direction. Export it again.",
    )
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, alphas, betas) for name in activations or usual * len(backward)]
    x = emit.move_axis(x, layout, 0)
    length, batch, _ = shape_of(x)

    def clipped(function: Activation) -> Activation:
        return function if clip is None else lambda total: function(clamp(total, -clip, clip))

    def run(number: int) -> Values:
        w, r, bias, *more = (each and emit.pick(each, 0, number) for each in weights)
        assert w and r
        gates, hidden = shape_of(r)
        problem = f"Its weights are not for a hidden size of {hidden_size}."
        require(hidden_size in (0, hidden), problem)
        own_bias, state_bias = emit.chunks(bias or emit.expand(like(0, x), [2 * gates]), 0, 2)
        f, *others = functions[number * len(usual) : (number + 1) * len(usual)]
        own = clipped(f), *map(clipped, others[:1]), *others[1:]  # an LSTM's last takes no gate
        cell = make_cell(emit.move_axis(r, 0, 1), state_bias, *more, *own)
        zeros = emit.expand(like(0, x), [batch, hidden])
        first = [
            emit.conformed(emit.pick(s, layout, number), [batch, hidden]) if s else zeros
            for s in initial
        ]
        given = x, emit.move_axis(w, 0, 1), own_bias, first, backward[number]
        every, last = recurrent.run(emit, cell, *given, lengths, round_state)
        if lengths or ix.lower(length) == 0:  # ONNX Runtime ends an empty sequence in zeros.
            counts = emit.unsqueeze(lengths, 1) if lengths else emit.number(length)
            begun = emit.cast(counts, "bool")
            last = [emit(ew.where(begun, state, like(0, x))) for state in last]
        return [every, *last]

    every, *last = zip(*map(run, range(len(backward))), strict=True)
    outputs = emit.move_axis(selecting.stacked(emit, every, 1), 2, 0 if layout else 2)
    return [outputs, *(selecting.stacked(emit, state, layout) for state in last)]


def RNN(
    emit: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    **attrs: Any,
) -> Values:
    make_cell = partial(recurrent.plain_cell, emit)
    return _recur(emit, make_cell, ["tanh"], x, (w, r, b), sequence_lens, [initial_h], **attrs)


def GRU(
    emit: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> Values:
    make_cell = partial(recurrent.gru_cell, emit, linear_before_reset=bool(linear_before_reset))
    usual = ["sigmoid", "tanh"]
    return _recur(emit, make_cell, usual, x, (w, r, b), sequence_lens, [initial_h], **attrs)


def LSTM(
    emit: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> Values:
    def make_cell(r: Value, bias: Value, p: Value | None, *functions: Activation) -> Cell:
        return recurrent.lstm_cell(
            emit, r, bias, *functions, peepholes=p, input_forget=bool(input_forget)
        )

    usual, initial = ["sigmoid", "tanh", "tanh"], [initial_h, initial_c]
    return _recur(emit, make_cell, usual, x, (w, r, b, p), sequence_lens, initial, **attrs)

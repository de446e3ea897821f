"""Translates RNN, GRU and LSTM, as one product for all the inputs and then a loop over time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.errors import listed
from tilewright.frontend import flow, selecting
from tilewright.frontend.emitter import like, rank_of, shape_of
from tilewright.frontend.flow import Values
from tilewright.frontend.onnx.indexing import ReverseSequence
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops.sampling import clamp
from tilewright.ops.shapes import require

Activation = Callable[[Expr], Expr]
# Maps one token's input, already multiplied by W, and the state to the next state.
Cell = Callable[[Value, Values], Values]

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

    def clipped(value: Expr) -> Expr:
        return value if clip is None else clamp(value, -clip, clip)

    def rounded_state(hidden: Value, time: Value) -> Value:
        if round_state and lengths:  # Zero the ended sequences, lest they widen the range.
            ended = emit(ew.less(emit.unsqueeze(emit.number(lengths), 1), time))
            hidden = emit(ew.where(ended, like(0, hidden), hidden))
        return round_state(hidden) if round_state else hidden

    def run(number: int) -> Values:
        def oriented(sequence: Value) -> Value:
            if backward[number] and lengths:
                return ReverseSequence(emit, sequence, lengths)
            return selecting.flipped(emit, sequence, 0) if backward[number] else sequence

        w, r, bias, *more = (each and emit.pick(each, 0, number) for each in weights)
        assert w and r
        gates, hidden = shape_of(r)
        problem = f"Its weights are not for a hidden size of {hidden_size}."
        require(hidden_size in (0, hidden), problem)
        own_bias, state_bias = emit.chunks(bias or emit.expand(like(0, x), [2 * gates]), 0, 2)
        projected = emit(ew.add(emit.matmul(oriented(x), emit.move_axis(w, 0, 1)), own_bias))
        own = functions[number * len(usual) : (number + 1) * len(usual)]
        cell = make_cell(emit.move_axis(r, 0, 1), state_bias, *more, clipped, *own)
        zeros = emit.expand(like(0, x), [batch, hidden])
        first = [
            emit.conformed(emit.pick(s, layout, number), [batch, hidden]) if s else zeros
            for s in initial
        ]

        def turn(state: Values, items: Values) -> tuple[Values, Values]:
            following = cell(items[0], [rounded_state(state[0], items[1]), *state[1:]])
            if not lengths:
                return following, following[:1]
            live = emit(ew.less(items[1], emit.unsqueeze(emit.number(lengths), 1)))
            held = [emit(ew.where(live, *pair)) for pair in zip(following, state, strict=True)]
            return held, [emit(ew.where(live, following[0], like(0, x)))]

        last, (every,) = flow.scan(emit, first, [projected, emit.arange(length)], turn)
        if lengths or ix.lower(length) == 0:  # ONNX Runtime ends an empty sequence in zeros.
            counts = emit.unsqueeze(lengths, 1) if lengths else emit.number(length)
            begun = emit.cast(counts, "bool")
            last = [emit(ew.where(begun, state, like(0, x))) for state in last]
        return [oriented(every), *last]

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
    def make_cell(r: Value, bias: Value, clipped: Activation, f: Activation) -> Cell:
        def cell(projected: Value, state: Values) -> Values:
            terms = projected, emit.matmul(state[0], r), bias
            return [emit.map(lambda x, h, b: f(clipped(x + h + b)), *terms)]

        return cell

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
    def make_cell(r: Value, bias: Value, clipped: Activation, f: Activation, g: Activation) -> Cell:
        def linear(h: Value, gate: int) -> Value:
            product = emit.matmul(h, emit.chunks(r, 1, 3)[gate])
            return emit(ew.add(product, emit.chunks(bias, 0, 3)[gate]))

        def cell(projected: Value, state: Values) -> Values:
            (h,), given = state, emit.chunks(projected, 1, 3)
            update, reset = (
                emit.map(lambda a, b: f(clipped(a + b)), given[n], linear(h, n)) for n in (0, 1)
            )
            if linear_before_reset:
                recurrent = emit(ew.multiply(reset, linear(h, 2)))
            else:
                recurrent = linear(emit(ew.multiply(reset, h)), 2)
            args = update, given[2], recurrent, h
            return [emit.map(lambda z, a, b, h: (1 - z) * g(clipped(a + b)) + z * h, *args)]

        return cell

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
    def make_cell(
        r: Value, bias: Value, p: Value | None, clipped: Activation, *functions: Activation
    ) -> Cell:
        f, g, h = functions

        def gate(total: Value, c_state: Value, number: int) -> Value:
            if p:
                peephole = emit(ew.multiply(c_state, emit.chunks(p, 0, 3)[number]))
                total = emit(ew.add(total, peephole))
            return emit.map(lambda a: f(clipped(a)), total)

        def next_cell(forget: Expr, old: Expr, input_: Expr, new: Expr) -> Expr:
            return (1 - input_ if input_forget else forget) * old + input_ * g(clipped(new))

        def cell(projected: Value, state: Values) -> Values:
            totals = emit.map(lambda a, b, c: a + b + c, emit.matmul(state[0], r), projected, bias)
            (input_, output, forget, new), old = emit.chunks(totals, 1, 4), state[1]
            c_state = emit.map(next_cell, gate(forget, old, 2), old, gate(input_, old, 0), new)
            return [emit.map(lambda o, c: o * h(c), gate(output, c_state, 1), c_state), c_state]

        return cell

    usual, initial = ["sigmoid", "tanh", "tanh"], [initial_h, initial_c]
    return _recur(emit, make_cell, usual, x, (w, r, b, p), sequence_lens, initial, **attrs)

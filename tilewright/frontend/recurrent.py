"""Emits recurrent layers for both frontends: one product for all the inputs, then a loop over time.

A cell's weights `r` are `[hidden, gates]`, and its gates are in ONNX's order.
"""

from collections.abc import Callable

from tilewright.frontend import flow, selecting
from tilewright.frontend.emitter import Emitter, like, shape_of
from tilewright.frontend.flow import Values
from tilewright.ir.expr import Expr, select
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement

Activation = Callable[[Expr], Expr]
# Maps one token's input, already multiplied by its weights, and the state to the next state.
Cell = Callable[[Value, Values], Values]


def run(
    emit: Emitter,
    cell: Cell,
    x: Value,
    w: Value,
    bias: Value,
    first: Values,
    is_backward: bool,
    lengths: Value | None = None,
    round_state: Callable[[Value], Value] | None = None,
) -> tuple[Value, Values]:
    """Run a cell over `x`, of `[time, batch, features]`. Return all outputs and the last state.

    `round_state` quantises the hidden state of the whole batch, before the cell sees it.
    """

    def oriented(sequence: Value) -> Value:
        if is_backward and lengths:
            return _reversed(emit, sequence, lengths)
        return selecting.flipped(emit, sequence, 0) if is_backward else sequence

    def rounded_state(hidden: Value, time: Value) -> Value:
        if round_state and lengths:  # Zero the ended sequences, lest they widen the range.
            ended = emit(ew.less(emit.unsqueeze(emit.number(lengths), 1), time))
            hidden = emit(ew.where(ended, like(0, hidden), hidden))
        return round_state(hidden) if round_state else hidden

    def turn(state: Values, items: Values) -> tuple[Values, Values]:
        following = cell(items[0], [rounded_state(state[0], items[1]), *state[1:]])
        if not lengths:
            return following, following[:1]
        live = emit(ew.less(items[1], emit.unsqueeze(emit.number(lengths), 1)))
        held = [emit(ew.where(live, *pair)) for pair in zip(following, state, strict=True)]
        return held, [emit(ew.where(live, following[0], like(0, x)))]

    projected = emit(ew.add(emit.matmul(oriented(x), w), bias))
    last, (every,) = flow.scan(emit, first, [projected, emit.arange(shape_of(x)[0])], turn)
    return oriented(every), last


def _reversed(emit: Emitter, x: Value, lengths: Value) -> Value:
    """Reverse each sequence of a batch up to its own length."""
    times, ends = emit.arange(shape_of(x)[0], 0, 3), emit.unsqueeze(emit.number(lengths), 1)
    sources = emit.map(lambda t, end: select(t < end, end - 1 - t, t), times, ends)
    return emit(movement.gather_elements(x, emit.expand(sources, shape_of(x)), axis=0))


def plain_cell(emit: Emitter, r: Value, bias: Value, f: Activation) -> Cell:
    def cell(projected: Value, state: Values) -> Values:
        return [emit.map(lambda x, h, b: f(x + h + b), projected, emit.matmul(state[0], r), bias)]

    return cell


def gru_cell(
    emit: Emitter, r: Value, bias: Value, f: Activation, g: Activation, *, linear_before_reset: bool
) -> Cell:
    """Return a cell whose gates are the update, the reset and the candidate."""

    def linear(h: Value, gate: int) -> Value:
        product = emit.matmul(h, emit.chunks(r, 1, 3)[gate])
        return emit(ew.add(product, emit.chunks(bias, 0, 3)[gate]))

    def cell(projected: Value, state: Values) -> Values:
        (h,), given = state, emit.chunks(projected, 1, 3)
        update, reset = (emit.map(lambda a, b: f(a + b), given[n], linear(h, n)) for n in (0, 1))
        if linear_before_reset:
            recurrent = emit(ew.multiply(reset, linear(h, 2)))
        else:
            recurrent = linear(emit(ew.multiply(reset, h)), 2)
        args = update, given[2], recurrent, h
        return [emit.map(lambda z, a, b, h: (1 - z) * g(a + b) + z * h, *args)]

    return cell


def lstm_cell(
    emit: Emitter,
    r: Value,
    bias: Value,
    f: Activation,
    g: Activation,
    h: Activation,
    *,
    peepholes: Value | None = None,
    input_forget: bool = False,
    projection: Value | None = None,
) -> Cell:
    """Return a cell whose gates are the input, the output, the forget gate and the candidate."""

    def gate(total: Value, c_state: Value, number: int) -> Value:
        if peepholes:
            peephole = emit(ew.multiply(c_state, emit.chunks(peepholes, 0, 3)[number]))
            total = emit(ew.add(total, peephole))
        return emit.map(f, total)

    def next_cell(forget: Expr, old: Expr, input_: Expr, new: Expr) -> Expr:
        return (1 - input_ if input_forget else forget) * old + input_ * g(new)

    def cell(projected: Value, state: Values) -> Values:
        totals = emit.map(lambda a, b, c: a + b + c, emit.matmul(state[0], r), projected, bias)
        (input_, output, forget, new), old = emit.chunks(totals, 1, 4), state[1]
        c_state = emit.map(next_cell, gate(forget, old, 2), old, gate(input_, old, 0), new)
        hidden = emit.map(lambda o, c: o * h(c), gate(output, c_state, 1), c_state)
        return [emit.matmul(hidden, projection) if projection else hidden, c_state]

    return cell

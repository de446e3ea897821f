"""Emits sorts, and the selections that are built on them."""

from tilewright.frontend.emitter import Emitter, rank_of, shape_of
from tilewright.frontend.selecting import true_positions
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import movement, ordering, reductions, scattering
from tilewright.ops.shapes import axis_number


def top(emit: Emitter, x: Value, count: Dim, axis: int, largest: bool) -> list[Value]:
    """Return the `count` largest or smallest values and their positions. The sort is stable."""
    n = shape_of(x)[axis_number(axis, rank_of(x))]
    emit.check(ix.maximum(count - n, 0), f"There are no {count} elements among {n}")
    keys = emit.unsqueeze(emit.move_axis(x, axis, -1), -1)
    ranked = emit(ordering.ranking(keys, count=count, descending=largest))
    positions = emit.move_axis(ranked, -1, axis)
    return [emit(movement.gather_elements(x, positions, axis=axis)), positions]


def unique(emit: Emitter, x: Value, in_order: bool) -> list[Value]:
    """Return the distinct items of the first axis, their indices, the inverse and the counts.

    The items are sorted if `in_order` is set, and else keep the order of their first appearance.
    """
    n = shape_of(x)[0]
    rows = emit.reshape(x, [n, ix.product(shape_of(x)[1:])])
    order = emit(ordering.ranking(rows, count=n, descending=False))

    def take(values: Value, positions: Value) -> Value:
        return emit(movement.gather(values, positions, axis=0))

    def differs(a: Expr, b: Expr) -> Expr:
        both_nan = apply("and", apply("isnan", a), apply("isnan", b))
        return apply("xor", apply("or", apply("eq", a, b), both_nan), True)

    ranked, number = take(rows, order), emit.arange(n)
    before = take(ranked, emit.map(lambda i: apply("max", i - 1, 0), number))
    changes = emit(reductions.reduce(emit.map(differs, ranked, before), combine="or", axes=(1,)))
    is_first = emit.map(lambda new, i: apply("or", new, i < 1), emit.squeeze(changes, 1), number)
    owners = emit(ordering.group_numbers(order, is_first))
    firsts = take(order, true_positions(emit, is_first))
    if not in_order:
        firsts, by_appearance = top(emit, firsts, shape_of(firsts)[0], 0, largest=False)
        places = emit.arange(shape_of(firsts)[0])
        inverse = emit(scattering.scatter_elements(by_appearance, by_appearance, places, axis=0))
        owners = take(inverse, owners)
    zeros, ones = emit.expand(emit.number(0), shape_of(firsts)), emit.expand(emit.number(1), [n])
    counts = emit(scattering.scatter_elements(zeros, owners, ones, axis=0, combine="add"))
    return [take(x, firsts), firsts, owners, counts]

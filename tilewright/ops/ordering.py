"""Operators that rank and select. Each gives positions, and gathers do the rest."""

from tilewright.ir import te
from tilewright.ir.expr import FALSE, TRUE, Expr, Load, apply, guard, select
from tilewright.ir.index import Dim
from tilewright.ir.script import Script
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import operator


@operator
def true_positions(mask: Tensor) -> Tensor:
    """For n flags, n + 1 numbers: how many are true, their positions, and then zeros."""
    (n,), script = mask.shape, Script()
    result = te.placeholder([n + 1], "int64", "true_positions")
    count = script.variable(te.index(0))
    with script.each(n) as (i,):
        script.set(result[i + 1], 0)
        with script.when(mask[i]):
            script.set(count, 1, "add")
            script.set(result[te.checked(count, n + 1)], te.index(i))
    script.set(result[0], count)
    return script.define([result])


def _below(a: Expr, b: Expr) -> Expr:
    """A NaN ranks above everything."""
    return select(apply("isnan", a), FALSE, apply("or", a < b, apply("isnan", b)))


@operator
def ranking(keys: Tensor, *, count: Dim, descending: bool) -> Tensor:
    """For keys of [..., n, m], the positions of the first `count` of n rows, compared as words are.

    Equal rows keep their order. It is a heapsort that stops early.
    """
    (*batch, n, width), script = keys.shape, Script()
    axes, at = te.grid(batch)
    result = te.placeholder([*batch, count], "int64", "ranking")
    heap = te.placeholder([*batch, n], "int64", "heap")

    def entry(place: Expr) -> Load:
        return heap[(*at, te.checked(place, n))]

    def precedes(a: Expr, b: Expr) -> Expr:
        verdict = script.variable(a < b)
        with script.each(width) as (back,):
            x, y = (keys[(*at, te.checked(row, n), width - 1 - back)] for row in (a, b))
            x, y = (y, x) if descending else (x, y)
            script.set(verdict, select(_below(x, y), TRUE, select(_below(y, x), FALSE, verdict)))
        return verdict

    def sink(start: Expr) -> None:
        parent = script.variable(start)
        with script.as_long_as(2 * parent + 1 < size):
            child = script.variable(2 * parent + 1)
            other = apply("min", child + 1, size - 1)
            script.set(child, select(precedes(entry(other), entry(child)), other, child))
            above, below = (script.variable(entry(place)) for place in (parent, child))
            rises = precedes(below, above)
            script.set(entry(parent), select(rises, below, above))
            script.set(entry(child), select(rises, above, below))
            script.set(parent, select(rises, child, size))

    size = script.variable(te.index(n))
    with script.each(n) as (i,):
        script.set(heap[(*at, i)], te.index(i))
    with script.each(n // 2) as (i,):
        sink(te.index(n // 2 - 1 - i))
    with script.each(count) as (i,), script.when(guard(n - 1 - i)):
        script.set(result[(*at, i)], entry(te.index(0)))
        script.set(size, -1, "add")
        script.set(entry(te.index(0)), entry(size))
        sink(te.index(0))
    return script.define([result, heap], axes)


@operator
def survivors(boxes: Tensor, eligible: Tensor, most: Tensor, overlap: Tensor) -> Tensor:
    """Non-maximum suppression of ranked boxes, [..., n, 4] as two opposite corners: which stay."""
    (*batch, n), script = eligible.shape, Script()
    axes, at = te.grid(batch)
    result = te.placeholder(eligible.shape, "bool", "survivors")
    kept = te.placeholder(eligible.shape, "int64", "kept")

    def sides(box: Dim) -> list[tuple[Expr, Expr]]:
        ends = ((boxes[(*at, box, d)], boxes[(*at, box, d + 2)]) for d in (0, 1))
        return [(apply("min", *pair), apply("max", *pair)) for pair in ends]

    def area(box: list[tuple[Expr, Expr]]) -> Expr:
        height, width = (apply("max", high - low, 0) for low, high in box)
        return height * width

    count = script.variable(te.index(0))
    with script.each(n) as (i,):
        stays = script.variable(apply("and", eligible[(*at, i)], count < most[()]))
        earlier = script.variable(te.index(0))
        with script.as_long_as(apply("and", stays, earlier < count)):
            a, b = sides(i), sides(te.checked(kept[(*at, te.checked(earlier, n))], n))
            pairs = zip(a, b, strict=True)
            shared = area([(apply("max", p[0], q[0]), apply("min", p[1], q[1])) for p, q in pairs])
            ratio = shared / (area(a) + area(b) - shared)
            script.set(stays, select(ratio > overlap[()], FALSE, TRUE))
            script.set(earlier, 1, "add")
        script.set(result[(*at, i)], stays)
        with script.when(stays):
            script.set(kept[(*at, te.checked(count, n))], te.index(i))
            script.set(count, 1, "add")
    return script.define([result, kept], axes)

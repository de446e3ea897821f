"""Reductions, and the normalisations that are built from them."""

import math
from collections.abc import Callable, Sequence

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, IndexValue, apply, identity
from tilewright.ir.index import Dim
from tilewright.ir.script import Script
from tilewright.ir.te import Tensor
from tilewright.ops.elementwise import log1p
from tilewright.ops.shapes import (
    axis_number,
    broadcast_load,
    broadcast_shapes,
    operator,
    replaced,
    require,
)


def _reduced(
    name: str,
    x: Tensor,
    axes: Sequence[int],
    combine: str,
    element: Callable[[Sequence[Dim]], Expr],
    finish: Callable[[Expr], Expr] = lambda total: total,
) -> Tensor:
    """`element` combined over some dimensions of `x`, which are kept with extent 1."""
    over = {d: te.axis(x.shape[d]) for d in sorted(axis_number(a, x.rank) for a in axes)}

    def value(*at: Dim) -> Expr:
        body = element([over.get(d, i) for d, i in enumerate(at)])
        return finish(te.reduce(combine, list(over.values()), body))

    return te.compute([1 if d in over else n for d, n in enumerate(x.shape)], value, name)


def _mean(
    name: str,
    x: Tensor,
    axes: Sequence[int],
    element: Callable[[Sequence[Dim]], Expr],
    finish: Callable[[Expr], Expr] = lambda mean: mean,
) -> Tensor:
    count = ix.product(x.shape[axis_number(a, x.rank)] for a in axes)
    divisor = te.cast(IndexValue(count), x.dtype)
    return _reduced(name, x, axes, "add", element, lambda total: finish(total / divisor))


@operator
def reduce(x: Tensor, *, combine: str, axes: Sequence[int]) -> Tensor:
    return _reduced(combine, x, axes, combine, x.__getitem__)


@operator
def mean(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return _mean("mean", x, axes, x.__getitem__)


@operator
def softmax(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    peak = _reduced("peak", x, axes, "peak", x.__getitem__)
    powers = te.compute(x.shape, lambda *i: apply("decay", x[i] - broadcast_load(peak, i)), "exp")
    scale = _reduced("scale", x, axes, "add", powers.__getitem__, lambda total: 1 / total)
    return te.compute(x.shape, lambda *i: powers[i] * broadcast_load(scale, i), "softmax")


def _log_of_sum(x: Tensor, axes: Sequence[int], peak: Tensor) -> Tensor:
    """log(sum(exp(x - peak)))."""

    def shifted(i: Sequence[Dim]) -> Expr:
        return x[i] - broadcast_load(peak, i)

    # The 1 that the peak adds to the sum is kept apart, or it would swallow what the rest add.
    def at_peak(i: Sequence[Dim]) -> Expr:
        return apply("eq", shifted(i), 0)

    ties = _reduced("ties", x, axes, "add", lambda i: te.cast(at_peak(i), x.dtype))
    rest = _reduced(
        "rest", x, axes, "add", lambda i: te.select(at_peak(i), 0, apply("exp", shifted(i)))
    )
    return te.compute(peak.shape, lambda *i: log1p(rest[i] + (ties[i] - 1)), "log")


@operator
def log_softmax(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    peak = _reduced("peak", x, axes, "peak", x.__getitem__)
    log = _log_of_sum(x, axes, peak)

    def element(*i: Dim) -> Expr:
        return x[i] - broadcast_load(peak, i) - broadcast_load(log, i)

    return te.compute(x.shape, element, "log_softmax")


@operator
def normalize(x: Tensor, *, axes: Sequence[int], epsilon: float, center: bool = True) -> Tensor:
    """Layer norm without its scale and bias; with `center` off, RMS norm."""
    average = _mean("mean", x, axes, x.__getitem__)

    def deviation(i: Sequence[Dim]) -> Expr:
        return x[i] - broadcast_load(average, i) if center else x[i]

    def square(i: Sequence[Dim]) -> Expr:
        value = deviation(i)
        return value * value

    scale = _mean("scale", x, axes, square, lambda variance: 1 / apply("sqrt", variance + epsilon))
    return te.compute(x.shape, lambda *i: deviation(i) * broadcast_load(scale, i), "normalize")


@operator
def log_sum_exp(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    peak = _reduced("peak", x, axes, "max", x.__getitem__)
    log = _log_of_sum(x, axes, peak)

    def element(*i: Dim) -> Expr:
        return te.select(abs(peak[i]) < math.inf, peak[i] + log[i], peak[i])

    return te.compute(peak.shape, element, "log_sum_exp")


def matches(value: Expr, extreme: Expr) -> Expr:
    """Whether a value is the one that made a maximum or a minimum. A NaN always is."""
    return apply("or", apply("eq", value, extreme), apply("isnan", value))


@operator
def arg_extreme(x: Tensor, *, combine: str, axis: int, last: bool = False) -> Tensor:
    """The first or the last position of the max or the min."""
    d = axis_number(axis, x.rank)
    require(x.shape[d] != 0, "An empty axis has no largest or smallest element.")
    extreme, pick = _reduced(combine, x, [d], combine, x.__getitem__), "max" if last else "min"

    def position(i: Sequence[Dim]) -> Expr:
        found = matches(x[i], broadcast_load(extreme, i))
        return te.select(found, te.index(i[d]), identity(pick, "int64"))

    return _reduced(f"arg{combine}", x, [d], pick, position)


@operator
def cumulative(
    x: Tensor, *, combine: str, axis: int, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    require(x.dtype != "bool", "Booleans cannot be accumulated. Cast them to integers.")
    d, script = axis_number(axis, x.rank), Script()
    outer, at = te.grid(replaced(x.shape, d, 1))
    result = te.placeholder(x.shape, x.dtype, "cumulative")
    total = script.variable(identity(combine, x.dtype))
    with script.each(x.shape[d]) as (step,):
        at = replaced(at, d, x.shape[d] - 1 - step if reverse else step)
        following = apply(combine, total, x[at])
        script.set(result[at], total if exclusive else following)
        script.set(total, following)
    return script.define([result], outer)


@operator
def contract(*factors: Tensor, labels: Sequence[str], output: str) -> Tensor:
    """A sum of products, as in an einsum with every axis named. Axes of size 1 broadcast."""
    named = [
        pair
        for x, own in zip(factors, labels, strict=True)
        for pair in zip(own, x.shape, strict=True)
    ]
    sizes = {a: broadcast_shapes(*([n] for b, n in named if b == a))[0] for a, _ in named}
    summed = {label: te.axis(n) for label, n in sizes.items() if label not in output}

    def element(*i: Dim) -> Expr:
        at = {**summed, **dict(zip(output, i, strict=True))}
        first, *rest = (
            broadcast_load(x, [at[label] for label in own])
            for x, own in zip(factors, labels, strict=True)
        )
        return te.reduce("add", list(summed.values()), math.prod(rest, start=first))

    return te.compute([sizes[label] for label in output], element, "einsum")

"""These operators are reductions, and the normalisations that are built from them."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.base.dtypes import INTEGERS
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, guard, identity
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

# Takes a name, the elements to average, and a function to apply to their mean.
_Mean = Callable[[str, Callable[[Sequence[Dim]], Expr], Callable[[Expr], Expr]], Tensor]
_SCAN_BLOCK = 16  # terms; a larger block makes fewer launches on a GPU, and more work in each


def reduced(
    name: str,
    x: Tensor,
    axes: Sequence[int],
    combine: str,
    element: Callable[[Sequence[Dim]], Expr],
    finish: Callable[[Expr], Expr] = lambda total: total,
) -> Tensor:
    """Combine `element` over some dimensions of `x`, which are kept with extent 1."""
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
    return reduced(
        name, x, axes, "add", element, lambda total: finish(total / te.index(count, total.dtype))
    )


@operator
def reduce(x: Tensor, *, combine: str, axes: Sequence[int]) -> Tensor:
    return reduced(combine, x, axes, combine, x.__getitem__)


@operator
def mean(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """Return the mean. Integers are summed in 64 bits, and their mean is rounded toward zero."""
    wide = x.dtype.rstrip("0123456789") + "64" if x.dtype in INTEGERS else x.dtype
    return _mean("mean", x, axes, lambda i: te.cast(x[i], wide), lambda m: te.cast(m, x.dtype))


@operator
def softmax(x: Tensor, *, axes: Sequence[int], masked: bool = False) -> Tensor:
    """Return the softmax. A row that is all −∞ gives NaN, or zeros if `masked` is set."""

    def at_least(value: Expr, floor: float) -> Expr:
        return apply("max", value, floor) if masked else value

    lowest = float(np.finfo("float64" if x.dtype == "float64" else "float32").min)
    peak = reduced("peak", x, axes, "peak", x.__getitem__, lambda top: at_least(top, lowest))
    powers = te.compute(x.shape, lambda *i: apply("decay", x[i] - broadcast_load(peak, i)), "exp")
    # The peak alone adds 1 to the sum, so only a row of zeros sums to less than a half.
    scale = reduced("scale", x, axes, "add", powers.__getitem__, lambda s: 1 / at_least(s, 0.5))
    return te.compute(x.shape, lambda *i: powers[i] * broadcast_load(scale, i), "softmax")


def _log_of_sum(x: Tensor, axes: Sequence[int], peak: Tensor) -> Tensor:
    """Return log(sum(exp(x - peak)))."""

    def shifted(i: Sequence[Dim]) -> Expr:
        return x[i] - broadcast_load(peak, i)

    # The peak's own term, 1, is kept out of the sum, or small terms would be rounded away.
    def at_peak(i: Sequence[Dim]) -> Expr:
        return apply("eq", shifted(i), 0)

    ties = reduced("ties", x, axes, "add", lambda i: te.cast(at_peak(i), x.dtype))
    rest = reduced(
        "rest", x, axes, "add", lambda i: te.select(at_peak(i), 0, apply("decay", shifted(i)))
    )
    return te.compute(peak.shape, lambda *i: log1p(rest[i] + (ties[i] - 1)), "log")


@operator
def log_softmax(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    peak = reduced("peak", x, axes, "peak", x.__getitem__)
    log = _log_of_sum(x, axes, peak)

    def element(*i: Dim) -> Expr:
        return x[i] - broadcast_load(peak, i) - broadcast_load(log, i)

    return te.compute(x.shape, element, "log_softmax")


@operator
def normalize(x: Tensor, *, axes: Sequence[int], epsilon: float, center: bool = True) -> Tensor:
    """Return layer norm without its scale and bias, or RMS norm if `center` is off."""
    return _normalized(x, lambda name, *rest: _mean(name, x, axes, *rest), epsilon, center)


def _normalized(x: Tensor, mean_of: _Mean, epsilon: float, center: bool = True) -> Tensor:
    average = mean_of("mean", x.__getitem__, lambda mean: mean)

    def deviation(i: Sequence[Dim]) -> Expr:
        return x[i] - broadcast_load(average, i) if center else x[i]

    def square(i: Sequence[Dim]) -> Expr:
        value = deviation(i)
        return value * value

    scale = mean_of("scale", square, lambda variance: 1 / apply("sqrt", variance + epsilon))
    return te.compute(x.shape, lambda *i: deviation(i) * broadcast_load(scale, i), "normalize")


@operator
def normalize_groups(x: Tensor, *, groups: int, epsilon: float) -> Tensor:
    """Normalise each group of an image's channels.

    Only the sums of whole channels are grouped, so the image may be stored in any order.
    """
    pixels, size = range(2, x.rank), x.shape[1] // groups
    count = te.index(size * ix.product(x.shape[2:]), x.dtype)

    def by_channel(
        name: str, element: Callable[[Sequence[Dim]], Expr], finish: Callable[[Expr], Expr]
    ) -> Tensor:
        sums, k = reduced(name, x, pixels, "add", element), te.axis(size)
        rest = [0] * len(pixels)
        totals = te.compute(
            (x.shape[0], groups),
            lambda n, g: te.reduce("add", [k], sums[(n, g * size + k, *rest)]),
            "groups",
        )
        return te.compute(sums.shape, lambda n, c, *_: finish(totals[n, c // size] / count), name)

    return _normalized(x, by_channel, epsilon)


@operator
def log_sum_exp(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    peak = reduced("peak", x, axes, "max", x.__getitem__)
    log = _log_of_sum(x, axes, peak)

    def element(*i: Dim) -> Expr:
        return te.select(abs(peak[i]) < math.inf, peak[i] + log[i], peak[i])

    return te.compute(peak.shape, element, "log_sum_exp")


def matches(value: Expr, extreme: Expr) -> Expr:
    """Return whether a value equals a maximum or a minimum. A NaN does, since NaN propagates."""
    return apply("or", apply("eq", value, extreme), apply("isnan", value))


@operator
def arg_extreme(x: Tensor, *, combine: str, axis: int, last: bool = False) -> Tensor:
    """Return the first or the last position of the maximum or the minimum."""
    d = axis_number(axis, x.rank)
    require(x.shape[d] != 0, "An empty axis has no largest or smallest element.")
    extreme, pick = reduced(combine, x, [d], combine, x.__getitem__), "max" if last else "min"
    dtype = "int32" if ix.upper(x.shape[d]) < 2**31 else "int64"  # twice the lanes in a vector

    def position(i: Sequence[Dim]) -> Expr:
        found = matches(x[i], broadcast_load(extreme, i))
        return te.select(found, te.index(i[d], dtype), identity(pick, dtype))

    return reduced(f"arg{combine}", x, [d], pick, position, lambda at: te.cast(at, "int64"))


@operator
def cumulative(
    x: Tensor, *, combine: str, axis: int, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    require(x.dtype != "bool", "Booleans cannot be accumulated. Cast them to integers.")
    d, script = axis_number(axis, x.rank), Script()
    outer, at = te.grid(replaced(x.shape, d, 1))
    result = te.placeholder(x.shape, x.dtype, "cumulative")
    # Every partial result is wanted, so the sum cannot be taken in chunks. It uses float64.
    wide = "float64" if "float" in x.dtype else x.dtype
    total = script.variable(identity(combine, wide))
    with script.each(x.shape[d]) as (nth,):
        at = replaced(at, d, x.shape[d] - 1 - nth if reverse else nth)
        if exclusive:
            script.set(result[at], total)
        script.set(total, x[at], combine)
        if not exclusive:
            script.set(result[at], total)
    return script.define([result], outer)


@operator
def cumulative_in_blocks(
    x: Tensor, *, combine: str, axis: int, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Compute `cumulative` from a tree of block totals, which is more work but runs in parallel."""
    d, wide = axis_number(axis, x.rank), "float64" if "float" in x.dtype else x.dtype
    length, nothing = x.shape[d], identity(combine, wide)

    def place(nth: Dim) -> Dim:
        return length - 1 - nth if reverse else nth

    def part(level: Tensor, i: Sequence[Dim], block: Dim, count: Dim, k: Dim) -> Expr:
        """Return element `k` of a block, if it is among the first `count`."""
        nth = block * _SCAN_BLOCK + k
        value = te.cast(level[replaced(i, d, place(nth) if level is x else nth)], wide)
        return te.select(guard(count - 1 - k, level.shape[d] - 1 - nth), value, nothing)

    def totals(level: Tensor) -> Tensor:
        def element(*i: Dim) -> Expr:
            k = te.axis(_SCAN_BLOCK)
            return te.reduce(combine, [k], part(level, i, i[d], _SCAN_BLOCK, k))

        blocks = ix.ceil_div(level.shape[d], _SCAN_BLOCK)
        return te.compute(replaced(x.shape, d, blocks), element, "totals")

    levels = [x]
    while ix.upper(levels[-1].shape[d]) >= _SCAN_BLOCK:
        levels.append(totals(levels[-1]))

    def element(*i: Dim) -> Expr:
        # Digit n of the term count, in base _SCAN_BLOCK, is how many totals to take from level n.
        k, terms = te.axis(_SCAN_BLOCK), place(i[d]) + (not exclusive)
        counts = (terms // _SCAN_BLOCK**n for n in range(len(levels)))
        each = zip(levels, counts, strict=True)
        parts = (part(level, i, n // _SCAN_BLOCK, n % _SCAN_BLOCK, k) for level, n in each)
        term = functools.reduce(functools.partial(apply, combine), parts)
        return te.cast(te.reduce(combine, [k], term), x.dtype)

    return te.compute(x.shape, element, "cumulative")


@operator
def contract(*factors: Tensor, labels: Sequence[str], output: str) -> Tensor:
    """Return a sum of products, as an einsum with every axis named. Axes of size 1 broadcast."""
    each = zip(factors, labels, strict=True)
    named = [pair for x, own in each for pair in zip(own, x.shape, strict=True)]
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

"""These operators are the passes of Stockham's fast Fourier transform, and the tables they read.

A pass multiplies by the dense matrix of a short transform, so it takes any radix, even a free one,
and is scheduled as any other product is. A signal has the shape `[..., parts, length]`. Its parts
are the real one and, if there are two, the imaginary one.
"""

import math

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.ir.expr import Buffer, Expr, Table, apply, guard
from tilewright.ir.graph import Operator
from tilewright.ir.index import Dim, Shape
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import operator, replaced


def _real(index: Dim) -> Expr:
    return te.index(index, "float64")


def _cosine(steps: Expr, n: Dim, quarters: Dim, dtype: str) -> Expr:
    """Return the cosine of `steps / n` turns and some quarter turns.

    The angle is reduced in whole numbers, so it loses nothing however large it is, and zeros of the
    cosine are exact.
    """
    quarter = _real(n)
    angle = 4 * steps + quarter * _real(quarters)
    angle = angle - 4 * quarter * apply("round", angle * (0.25 / quarter))
    return apply("sin", te.cast((quarter - abs(angle)) * (math.pi / 2 / quarter), dtype))


@operator
def twiddles(*, radix: Dim, length: Dim, dtype: str) -> Tensor:
    """Return the signals `exp(-2 pi i s k / (radix * length))` over `k`, for each `s`."""

    def element(s: Dim, part: Dim, k: Dim) -> Expr:
        return _cosine(_real(s) * _real(k), radix * length, part, dtype)

    return te.compute((radix, 2, length), element, "twiddles")


@operator
def chirp(*, n: Dim, length: Dim, turning: Dim, sign: int, dtype: str) -> Tensor:
    """Return the signal `exp(sign pi i t^2 / n)`. From `turning` on, `t` counts from the end."""

    def element(part: Dim, t: Dim) -> Expr:
        time = te.select(guard(t - turning), _real(length - t), _real(t))
        return _cosine(time * time, 2 * n, -sign * part, dtype)

    return te.compute((2, length), element, "chirp")


def _matrix(*, radix: Dim, takes: Shape, gives: Shape, sign: int, dtype: str) -> Tensor:
    """Return the matrix of a transform. It `takes` and `gives` signals of some parts and length."""

    def element(given: Dim, j: Dim, part: Dim, k: Dim) -> Expr:
        return _cosine(_real(j) * _real(k), radix, sign * (given - part), dtype)

    return te.compute((*takes, *gives), element, "matrix")


matrix = Operator("matrix", _matrix)


@operator
def first_pass(x: Tensor, weights: Tensor, *, groups: Dim) -> Tensor:
    """Deal a signal's points out to some groups, and multiply each group by a matrix."""
    parts, terms, columns = weights.shape
    given, j = te.axis(parts), te.axis(terms)

    def element(*at: Dim) -> Expr:
        *item, group, k = at
        term = x[(*item, given, j * groups + group)] * weights[given, j, k]
        return te.reduce("add", [given, j], term)

    return te.compute((*x.shape[:-2], groups, columns), element, "fourier")


@operator
def later_pass(x: Tensor, turns: Tensor, *, groups: Dim, gives: Shape, sign: int) -> Tensor:
    """Join the transforms in `x`, which is `[..., radix * groups, 2, length]`, into fewer groups.

    `turns` are the twiddles. The result is `[..., groups, *gives, length]`.
    """
    batch, (radix, _, length) = x.shape[:-3], turns.shape
    computed = _matrix(radix=radix, takes=(2, radix), gives=gives, sign=sign, dtype=x.dtype)
    weights: Buffer = computed
    if not ix.leaves(*computed.shape):
        (values,) = evaluate_prim_func(te.prim_func([], [computed]), [])
        weights = Table("matrix", values, x.dtype)

    def twiddled(*at: Dim) -> Expr:
        *item, group, s, part, k = at
        own, other = (x[(*item, s * groups + group, each, k)] for each in (part, 1 - part))
        return own * turns[s, 0, k] + other * turns[s, 1, k] * te.index(
            sign * (1 - 2 * part), x.dtype
        )

    turned = te.compute((*batch, groups, radix, 2, length), twiddled, "twiddled")
    given, s = te.axis(2), te.axis(radix)

    def element(*at: Dim) -> Expr:
        *item, part, q, k = at
        return te.reduce(
            "add", [given, s], weights[given, s, part, q] * turned[(*item, s, given, k)]
        )

    return te.compute((*batch, groups, *gives, length), element, "fourier")


@operator
def multiply(x: Tensor, y: Tensor) -> Tensor:
    """Multiply each signal in `x` by the one complex signal `y`."""

    def element(*at: Dim) -> Expr:
        *item, part, k = at
        if x.shape[-2] == 1:
            return x[(*item, 0, k)] * y[part, k]
        crossed = x[(*item, 1 - part, k)] * y[1, k]
        return x[at] * y[0, k] + crossed * te.index(2 * part - 1, x.dtype)

    return te.compute(replaced(x.shape, x.rank - 2, 2), element, "multiply")


@operator
def frames(x: Tensor, *, count: Dim, size: Dim, step: Dim) -> Tensor:
    """Cut the last axis into frames that are `step` apart."""

    def element(*at: Dim) -> Expr:
        return x[(*at[:-2], at[-2] * step + at[-1])]

    return te.compute((*x.shape[:-1], count, size), element, "frames")


def _joined(x: Tensor) -> Tensor:
    """Merge the last two axes. Unlike a reshape, it leaves free sizes of other axes undivided."""
    *outer, count, size = x.shape

    def element(*at: Dim) -> Expr:
        return x[(*at[:-1], *ix.unflatten(at[-1], (count, size)))]

    return te.compute((*outer, count * size), element, "joined")


joined = Operator("joined", _joined)


@operator
def overlap_add(x: Tensor, *, step: int) -> Tensor:
    """Add up the frames in the last two axes, which start `step` apart. Zeros may follow."""
    *batch, count, size = x.shape
    back = te.axis(ix.ceil_div(size, step))

    def element(*at: Dim) -> Expr:
        *item, frame, i = at
        return te.reduce("add", [back], te.read(x, (*item, frame - back, back * step + i)))

    return _joined(te.compute((*batch, count + back.extent - 1, step), element, "overlap_add"))

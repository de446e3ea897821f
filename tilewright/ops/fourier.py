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
from tilewright.ops.elementwise import elementwise
from tilewright.ops.shapes import broadcast_load, operator, replaced

_EXACT_IN_FLOAT32 = 1 << 24


def _exact(value: Expr, part: Expr, is_real: Expr, is_power_of_two: bool) -> Expr:
    """Zero an imaginary part, or rounding would give its bin a phase on either side of pi."""
    return te.select((part > 0) & is_real, 0, value)


real_bins = elementwise("real_bins", _exact)  # the pass on phases reads its attribute


def _whole(index: Dim) -> Expr:
    return te.index(index, "int32")


def _cosine(a: Expr, b: Expr, n: Dim, quarters: Expr, dtype: str) -> Expr:
    """Return the cosine of `a * b / n` turns and some quarter turns. Neither factor exceeds `n`.

    The angle is reduced in whole numbers, so it loses nothing however large it is, and zeros of the
    cosine are exact. Those numbers are held as floats, which are quicker to divide.
    """
    is_small = 8 * ix.upper(n) ** 2 < _EXACT_IN_FLOAT32
    wide = dtype if is_small and ix.leaves(n) else "float64"  # a fixed table is computed only once
    quarter = te.cast(_whole(n), wide)
    angle = 4 * te.cast(a, wide) * te.cast(b, wide) + quarter * te.cast(quarters, wide)
    angle = angle - 4 * quarter * apply("round", angle * (0.25 / quarter))
    return apply("sin", te.cast((quarter - abs(angle)) * (math.pi / 2 / quarter), dtype))


@operator
def twiddles(*, radix: Dim, length: Dim, dtype: str) -> Tensor:
    """Return the signals `exp(-2 pi i s k / (radix * length))` over `k`, for each `s`."""

    def element(s: Dim, part: Dim, k: Dim) -> Expr:
        return _cosine(_whole(s), _whole(k), radix * length, _whole(part), dtype)

    return te.compute((radix, 2, length), element, "twiddles")


@operator
def chirp(*, n: Dim, length: Dim, turning: Dim, sign: int, dtype: str) -> Tensor:
    """Return the signal `exp(sign pi i t^2 / n)`. From `turning` on, `t` counts from the end."""

    def element(part: Dim, t: Dim) -> Expr:
        time = te.select(guard(t - turning), _whole(length - t), _whole(t))
        return _cosine(time, time, 2 * n, _whole(-sign * part), dtype)

    return te.compute((2, length), element, "chirp")


def _matrix(*, radix: Dim, takes: Shape, gives: Shape, sign: int, dtype: str) -> Tensor:
    """Return the matrix of a transform that `takes` and `gives` signals of some parts and length.

    The result is `[*takes, columns]`, and the columns of one part follow those of the other.
    """
    parts, count = gives

    def element(given: Dim, j: Dim, column: Dim) -> Expr:
        part = te.cast(guard(column - count), "int32")
        k = _whole(column) - part * _whole(count)
        return _cosine(_whole(j), k, radix, sign * (_whole(given) - part), dtype)

    return te.compute((*takes, parts * count), element, "matrix")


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
    if not ix.leaves(*computed.shape):  # as literals, so that vectors run along the signal
        (values,) = evaluate_prim_func(te.prim_func([], [computed]), [])
        weights = Table("matrix", values, x.dtype)

    def twiddled(*at: Dim) -> Expr:
        *item, group, s, part, k = at
        own, other = (x[(*item, s * groups + group, each, k)] for each in (part, 1 - part))
        crossed = other * turns[s, 1, k] * te.index(sign * (1 - 2 * part), x.dtype)
        return own * turns[s, 0, k] + crossed

    turned = te.compute((*batch, groups, radix, 2, length), twiddled, "twiddled")
    given, s = te.axis(2), te.axis(radix)

    def element(*at: Dim) -> Expr:
        *item, part, q, k = at
        term = weights[given, s, part * gives[1] + q] * turned[(*item, s, given, k)]
        return te.reduce("add", [given, s], term)

    return te.compute((*batch, groups, *gives, length), element, "fourier")


@operator
def multiply(x: Tensor, y: Tensor, *, signs: tuple[int, int] = (1, 1)) -> Tensor:
    """Multiply signals by complex ones, which broadcast. A sign of -1 conjugates its operand."""

    def element(*at: Dim) -> Expr:
        *item, part, k = at
        real, imaginary = (broadcast_load(y, (*item, each, k)) for each in (0, 1))
        if x.shape[-2] == 1:
            return x[(*item, 0, k)] * te.select(guard(-part), real, signs[1] * imaginary)
        # With signs s and t, (a + s b i)(c + t d i) is (a c - s t b d) + (s b c + t a d) i.
        own = 1 + part * (signs[0] - 1)
        other = part * signs[1] + (part - 1) * signs[0] * signs[1]
        straight, crossed = x[at] * real, x[(*item, 1 - part, k)] * imaginary
        return straight * te.index(own, x.dtype) + crossed * te.index(other, x.dtype)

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

"""Emits Fourier transforms of any length, in n log n time, for both frontends.

A signal has the shape `[..., parts, length]`, with one part if it is real and two if it is complex.
A length that has only small factors takes a pass for each radix. Any other length becomes a
convolution by Bluestein's algorithm, whose own transforms have such a length. If the length is
free, each run factors it and takes one of the two ways.
"""

from collections.abc import Sequence

from tilewright.frontend import flow, radices
from tilewright.frontend.emitter import Emitter, dtype_of, rank_of, shape_of
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import apply
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim, Shape
from tilewright.ir.sizes import typical
from tilewright.ops import elementwise as ew
from tilewright.ops import fourier
from tilewright.ops.shapes import require

_LONGEST_DENSE = 64  # a free length up to this takes one pass, whose matrix each run computes
_USUAL_SIGNALS = 16  # a free number of signals is planned as no fewer
_BLUESTEIN_COST = 2.3  # in transforms of the padded length


def transform(
    emit: Emitter, x: Value, n: Dim, count: Dim, inverse: bool = False, parts: int = 2
) -> Value:
    """Return `parts` of the first `count` bins of an unscaled transform of `n` points.

    The signal is cut to `n` points, or padded with zeros.
    """
    require(ix.upper(n) > 0, "A transform needs at least one point.")
    emit.check(ix.maximum(1 - n, 0), "A transform needs at least one point")
    given_parts, given = shape_of(x)[-2:]
    x = _resized(emit, x, ix.minimum(given, n))
    gives, sign = (parts, count), 1 if inverse else -1
    if isinstance(n, int):
        result = _of_fixed_length(emit, x, n, gives, sign)
    else:
        result = _of_free_length(emit, x, n, gives, sign)
    if (given_parts, parts) != (1, 2):
        return result
    args = result, emit.arange(2, 0, 2), _is_own_mirror(emit, count, n)
    return emit(fourier.real_bins(*args, is_power_of_two=isinstance(n, int) and n.bit_count() == 1))


def to_real(emit: Emitter, x: Value, n: Dim) -> Value:
    """Return the real inverse of `n` points, given the first half of a Hermitian signal."""
    count = ix.minimum(shape_of(x)[-1], n // 2 + 1)
    args = _resized(emit, x, count), _is_own_mirror(emit, count, n)
    doubled = emit.map(lambda value, is_alone: te.select(is_alone, value, 2 * value), *args)
    return transform(emit, doubled, n, n, inverse=True, parts=1)


def frames(emit: Emitter, x: Value, size: Dim, step: int, window: Value | None) -> Value:
    """Cut the last axis into frames that are `step` apart, and multiply each by any window."""
    require(step > 0, f"Its frames must be at least 1 apart, not {step}.")
    count = ix.maximum((shape_of(x)[-1] - size) // step + 1, 0)
    cut = emit(fourier.frames(x, count=count, size=size, step=step))
    return emit(ew.multiply(cut, emit.cast(window, dtype_of(x)))) if window else cut


def _is_own_mirror(emit: Emitter, count: Dim, n: Dim) -> Value:
    """Mark the lowest bin and, if `n` is even, the middle one."""
    bins, n32 = emit.cast(emit.arange(count), "int32"), emit.number(n, "int32")
    return emit.map(lambda k, n: apply("or", k < 1, apply("eq", 2 * k, n)), bins, n32)


def _resized(emit: Emitter, x: Value, length: Dim) -> Value:
    return emit.relabelled(x, (*shape_of(x)[:-1], length))


def _of_fixed_length(emit: Emitter, x: Value, n: int, gives: Shape, sign: int) -> Value:
    *batch, given_parts, given = shape_of(x)
    total = ix.product(batch)
    signals = max(typical(total), min(ix.upper(total), _USUAL_SIGNALS), 1)
    read, written = (
        max(ix.upper(size), 1) / n for size in (given_parts * given, ix.product(gives))
    )
    direct = radices.plan(n, signals, read, written)
    padded = radices.padded_plan(max(ix.upper(given + gives[1] - 1), 1), signals)
    if direct.cost <= _BLUESTEIN_COST * padded.cost:
        return _passes(emit, x, direct.radices, gives, sign)
    return _bluestein(emit, x, n, padded.radices, gives, sign)


def _of_free_length(emit: Emitter, x: Value, n: Dim, gives: Shape, sign: int) -> Value:
    if ix.upper(n) <= _LONGEST_DENSE:
        return _passes(emit, x, [n], gives, sign)
    divisors, is_whole = radices.divisors(emit, n)

    def direct() -> list[Value]:
        return [_passes(emit, x, radices.as_sizes(emit, divisors), gives, sign)]

    def padded() -> list[Value]:
        factors = radices.covering(emit, shape_of(x)[-1] + gives[1] - 1)
        return [_bluestein(emit, x, n, factors, gives, sign)]

    return flow.branch(emit, is_whole, direct, padded)[0]


def _passes(emit: Emitter, x: Value, factors: Sequence[Dim], gives: Shape, sign: int) -> Value:
    """Transform by a pass for each radix. The first skips padding, and the last unwanted bins."""
    (given_parts, given), (parts, count), dtype = shape_of(x)[-2:], gives, dtype_of(x)

    def needed(size: Dim, step: Dim, radix: Dim) -> Dim:
        if isinstance(step, int) and isinstance(radix, int):
            return ix.ceil_div(ix.upper(size), step)
        return radix

    # Between passes, `x` is [..., groups, parts, length]: the transform of each group of points.
    (length, *later), groups = factors, ix.product(factors[1:])
    takes = given_parts, needed(given, groups, length)
    made = (2, length) if later else gives
    weights = emit(fourier.matrix(radix=length, takes=takes, gives=made, sign=sign, dtype=dtype))
    padded = _resized(emit, x, takes[1] * groups)
    x = emit(fourier.first_pass(padded, weights, groups=groups))
    x = emit(fourier.frames(x, count=made[0], size=made[1], step=made[1]))
    for done, radix in enumerate(later, 1):
        groups = ix.product(later[done:])
        made = (2, radix) if later[done:] else (parts, needed(count, length, radix))
        turns = emit(fourier.twiddles(radix=radix, length=length, dtype=dtype))
        x = emit(fourier.later_pass(x, turns, groups=groups, gives=made, sign=sign))
        x, length = emit(fourier.joined(x)), length * radix
    return _resized(emit, emit.squeeze(x, -3), count)


def _bluestein(
    emit: Emitter, x: Value, n: Dim, factors: Sequence[Dim], gives: Shape, sign: int
) -> Value:
    """Transform by convolving with a chirp, since `2 j k = j^2 + k^2 - (k - j)^2`."""
    (parts, count), size, dtype = gives, ix.product(factors), dtype_of(x)

    def chirp(length: Dim, turning: Dim, sign: int) -> Value:
        return emit(fourier.chirp(n=n, length=length, turning=turning, sign=sign, dtype=dtype))

    def forward(signal: Value, bins: Dim) -> Value:
        return _passes(emit, signal, factors, (2, bins), -1)

    def chirped(signal: Value, conjugation: int) -> Value:
        own = _resized(emit, chirp(n, n, sign), shape_of(signal)[-1])
        return emit(fourier.multiply(signal, own, signs=(conjugation, 1)))

    # The three transforms are alike, even in rank, so that they can share their kernels.
    taps = emit(ew.divide(chirp(size, count, -sign), emit.number(size, dtype)))
    taps = emit.unsqueeze(taps, *range(rank_of(x) - 2))
    spectra = forward(chirped(x, 1), size), forward(taps, size)
    result = chirped(forward(emit(fourier.multiply(*spectra, signs=(-1, -1))), count), -1)
    return emit.slice(result, -2, 0, 1) if parts == 1 else result

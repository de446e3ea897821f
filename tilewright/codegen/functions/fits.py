"""This module derives the constants and polynomials of the elementary functions, in decimals.

A polynomial is a weighted least-squares fit at Chebyshev's points, which is nearly minimax. It has
the fewest terms that reach the accuracy asked for, and takes milliseconds at its first use.
"""

import decimal
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

_CONTEXT = decimal.Context(prec=60)
_POINTS = 48


class Curve(NamedTuple):
    """A curve is a function on an interval, whose series in z begins with the `known` terms.

    An error counts relative to the function's value, or is multiplied by `weight` of that value.
    """

    function: Callable[[Decimal], Decimal]
    low: float
    high: float
    known: tuple[float, ...] = (1,)
    weight: Callable[[Decimal], Decimal] = lambda value: 1 / value


def hypergeometric(above: Sequence[float], below: Sequence[float], z: Decimal) -> Decimal:
    """Return the sum of the generalised hypergeometric series with these parameters."""
    total, term, k = Decimal(0), Decimal(1), 0
    while total + term != total:
        total += term
        term *= z * Decimal(math.prod(a + k for a in above))
        term /= Decimal(math.prod(b + k for b in (*below, 1)))
        k += 1
    return total


with decimal.localcontext(_CONTEXT):
    LN2 = Decimal(2).ln()
    HALF_PI = 3 * hypergeometric((0.5, 0.5), (1.5,), Decimal("0.25")) / 2  # 3 asin(1/2)


def pieces(number: Decimal, *digits: int) -> list[float]:
    """Split a number into a float of so many binary digits for each of `digits`, and the rest."""
    if not digits:
        return [float(number)]
    fraction, power = math.frexp(number)
    first = math.ldexp(round(fraction * 2 ** digits[0]), power - digits[0])
    return [first, *pieces(_CONTEXT.subtract(number, Decimal.from_float(first)), *digits[1:])]


@functools.cache
def fit(curve: Curve, digits: int) -> tuple[float, ...]:
    """Return the coefficients that follow a curve's known ones, for an error under 2^-digits."""
    with decimal.localcontext(_CONTEXT):
        shares = (math.sin(math.pi * (n + 0.5) / (2 * _POINTS)) ** 2 for n in range(_POINTS))
        z = np.array([Decimal(curve.low + (curve.high - curve.low) * share) for share in shares])
        values = np.array(list(map(curve.function, z)))
        weights = np.array(list(map(curve.weight, values)))
        error = (values - sum(Decimal(c) * z**k for k, c in enumerate(curve.known))) * weights
        coefficients = np.array([], object)
        for samples, own in _orthogonal(z, weights * z ** len(curve.known)):
            amount = error @ samples / (samples @ samples)
            error, coefficients = error - amount * samples, [*coefficients, 0] + amount * own
            if max(abs(error)) * 2**digits < 1:
                break
        return tuple(map(float, coefficients))


def _orthogonal(z: np.ndarray, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield orthogonal polynomials of rising degree, as weighted values at z and coefficients."""
    latest = [(weights, np.array([Decimal(1)]))]
    while True:
        yield latest[-1]
        samples, own = z * latest[-1][0], np.array([0, *latest[-1][1]])
        for other, coefficients in latest:
            amount = samples @ other / (other @ other)
            samples -= amount * other
            own[: len(coefficients)] -= amount * coefficients
        latest = [latest[-1], (samples, own)]

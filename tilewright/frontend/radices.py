"""Chooses the radices of a Fourier transform.

Those of a fixed length are planned by an estimate of their cost. For a free length, only the number
of passes is fixed, and each run finds the radices, so that the work follows the run's own length.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from tilewright.frontend.emitter import Emitter
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import reductions

# The costs are in cycles, and were found by measurement.
_LANES = 16
_MULTIPLY_ADD = 1 / 28
_ELEMENT = 1.0  # to store one real number in a pass, and to load and twiddle it in the next
_WEIGHT = 0.15  # to fetch one entry of the first pass's matrix
_PER_TILE = 0.5  # in vectors, which makes narrow tiles cost more
_PASS = 300
_LARGEST_FIRST, _LARGEST_LATER = 512, 64  # later radices' matrices are literals in the code
_USUAL_RADIX, _LARGEST_FREE = 32, 50
_USUAL_LATER = 12  # a later pass of a free radix is scheduled for this one


class Plan(NamedTuple):
    cost: float
    radices: tuple[int, ...]


_NO_PLAN = Plan(math.inf, ())


def plan(n: int, signals: int, takes: float = 2, gives: float = 2) -> Plan:
    """Return the best radices for some signals of `n` points. Their cost is infinite if none fit.

    `takes` and `gives` count the real numbers that are read and written for each point.
    """

    def cost(radix: int, done: int) -> float:
        """Estimate a pass that joins transforms of `done` points."""
        read, written = takes if done == 1 else 2, gives if done * radix == n else 2
        columns = written * radix if done == 1 else done
        vectors = -(-columns // _LANES) + _PER_TILE
        each = written * vectors * _LANES / columns * (read * radix * _MULTIPLY_ADD + _ELEMENT)
        return signals * n * each + (done == 1) * read * written * radix**2 * _WEIGHT + _PASS

    @lru_cache(None)
    def best(done: int) -> Plan:
        if done == n:
            return Plan(0, ())
        most = min(n // done, _LARGEST_FIRST if done == 1 else _LARGEST_LATER)
        rests = {r: best(done * r) for r in range(2, most + 1) if n // done % r == 0}
        plans = (Plan(cost(r, done) + rest.cost, (r, *rest.radices)) for r, rest in rests.items())
        return min(plans, default=_NO_PLAN)

    return best(1) if n > 1 else Plan(0, (1,))


def padded_plan(least: int, signals: int) -> Plan:
    """Return the best plan among those for lengths that are `least` or a little more."""
    step = max(_LANES, 1 << max(least.bit_length() - 5, 0))
    first = least + -least % step
    return min(plan(n, signals) for n in range(first, first + 8 * step, step))


def divisors(emit: Emitter, n: Dim) -> tuple[list[Value], Value]:
    """Return a small divisor of a free length for each pass, and whether they make all of it.

    Each is the least that reaches an even share of the rest, or else the largest. The first should
    also fill a vector.
    """
    mirror = 2 * _LARGEST_FREE  # ranks the divisors that reach the share first, and in reverse

    def rank(rest: Expr, number: Expr, left: int, least: int) -> Expr:
        radix, share = number + 1, apply("max", _root(rest, left), least)
        return te.select(
            apply("rem", rest, radix) > 0, 1, te.select(radix < share, radix, mirror - radix)
        )

    rest, found = emit.number(n), list[Value]()
    for left in range(_pass_count(ix.upper(n), _USUAL_RADIX), 0, -1):
        ranked = partial(rank, left=left, least=1 if found else _LANES)
        ranks = emit.map(ranked, rest, emit.arange(_LARGEST_FREE))
        best = emit(reductions.reduce(ranks, combine="max", axes=(0,)))
        found.append(emit.map(lambda best: apply("min", best, mirror - best), best))
        rest = emit(ew.divide(rest, found[-1]))
    return found, emit(ew.less(rest, emit.number(2)))


def covering(emit: Emitter, least: Dim) -> list[Dim]:
    """Return nearly equal radices, whose product is a free length or a little more."""
    needed = ix.maximum(ix.ceil_div(least, _USUAL_RADIX), 1)
    rest, found = emit.number(needed), list[Value]()
    for left in range(_pass_count(ix.upper(needed), _LARGEST_FREE - 1), 0, -1):
        found.append(emit.map(partial(_root, degree=left), rest))
        rest = emit.map(lambda a, b: (a + b - 1) / b, rest, found[-1])
    return [_USUAL_RADIX, *(_as_size(emit, radix, _USUAL_LATER) for radix in found)]


def _root(n: Expr, degree: int) -> Expr:
    """Return a root, rounded up. The margin keeps one that is whole as it is."""
    root = apply("pow", te.cast(n, "float32"), 1 / degree)
    return te.cast(apply("ceil", root - 1e-3), "int64")


def as_sizes(emit: Emitter, found: Sequence[Value]) -> list[Dim]:
    first, *later = found
    return [_as_size(emit, first, _USUAL_RADIX), *(_as_size(emit, r, _USUAL_LATER) for r in later)]


def _as_size(emit: Emitter, radix: Value, likely: int) -> Dim:
    return emit.found_size(radix, 1, _LARGEST_FREE, [likely])


def _pass_count(n: int, radix: int) -> int:
    return next(count for count in itertools.count(1) if radix**count >= n)

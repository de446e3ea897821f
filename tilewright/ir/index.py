"""Tensor dimensions and loop indices are both integer expressions over symbols with ranges.

Every expression is kept in one normal form, a sum of atoms with integer coefficients, and one that
is constant is a plain `int`. `//` and `%` round down, and vanish wherever the ranges allow.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

from tilewright.errors import one_line


class Index:
    """An index is an integer expression that is not a constant."""

    low: int
    high: int
    leaves: tuple[Symbol, ...]

    def __add__(self, other: Dim) -> Dim:
        return total((self, other))

    def __sub__(self, other: Dim) -> Dim:
        return total((self, other * -1))

    def __rsub__(self, other: Dim) -> Dim:
        return total((other, self * -1))

    def __neg__(self) -> Dim:
        return self * -1

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return _divide(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return _divide(other, self)[1]

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return text(self, {leaf: one_line(leaf.name) for leaf in self.leaves})


Dim: TypeAlias = int | Index
Shape: TypeAlias = tuple[Dim, ...]


class Symbol(Index):
    """A symbol is an integer within `low..high` that is known at run time. It equals only itself.

    `likely` has the sizes that matter for speed, the primary one first. A free dimension whose
    range has a `step` is `step * symbol`, and the symbol is named like `height/32`.
    """

    def __init__(
        self, name: str, low: int, high: int, likely: Sequence[int] = (), step: int = 1
    ) -> None:
        self.name, self.low, self.high, self.likely = name, low, high, tuple(likely)
        self.step, self.leaves = step, (self,)

    @property
    def dimension(self) -> str:
        """Return the name of the free dimension that this symbol stands for."""
        return self.name if self.step == 1 else self.name.rpartition("/")[0]


class Axis(Symbol):
    """An axis is a symbol that runs over `range(extent)`."""

    def __init__(self, name: str, extent: Dim) -> None:
        super().__init__(name, 0, max(upper(extent) - 1, 0))
        self.extent = extent


@dataclass(frozen=True, repr=False)
class Apply(Index):
    op: Literal["//", "%", "min", "max"]
    left: Dim
    right: Dim

    def __post_init__(self) -> None:
        (a, b), (c, d) = bounds(self.left), bounds(self.right)
        if self.op == "//":
            corners = [x // max(y, 1) for x in (a, b) for y in (c, d)]
            low, high = min(corners), max(corners)
        elif self.op == "%":
            low, high = 0, d - 1
        else:
            pick = min if self.op == "min" else max
            low, high = pick(a, c), pick(b, d)
        vars(self).update(low=low, high=high, leaves=leaves(self.left, self.right))


@dataclass(frozen=True, repr=False)
class Product(Index):
    powers: frozenset[tuple[Index, int]]

    def __post_init__(self) -> None:
        low = high = 1
        for factor in self.factors:
            corners = [x * y for x in (low, high) for y in bounds(factor)]
            low, high = min(corners), max(corners)
        vars(self).update(low=low, high=high, leaves=leaves(*self.factors))

    @cached_property
    def factors(self) -> list[Index]:
        return sorted(Counter(dict(self.powers)).elements(), key=repr)


class Sum(Index):
    def __init__(self, terms: dict[Index, int], constant: int) -> None:
        self.terms, self.constant = terms, constant
        low = high = constant
        symbols: tuple[Symbol, ...] = ()
        for atom, k in terms.items():
            low += k * (atom.low if k > 0 else atom.high)
            high += k * (atom.high if k > 0 else atom.low)
            symbols += atom.leaves
        self.low, self.high, self.leaves = low, high, tuple(dict.fromkeys(symbols))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and linear(self) == linear(other)

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))


def bounds(e: Dim) -> tuple[int, int]:
    return (e.low, e.high) if isinstance(e, Index) else (e, e)


def lower(e: Dim) -> int:
    return bounds(e)[0]


def upper(e: Dim) -> int:
    return bounds(e)[1]


def leaves(*es: Dim) -> tuple[Symbol, ...]:
    """Return the symbols in some expressions, in order of first appearance."""
    if len(es) == 1:
        return es[0].leaves if isinstance(es[0], Index) else ()
    return tuple({leaf: None for e in es if isinstance(e, Index) for leaf in e.leaves})


def symbol_of(dim: Dim) -> Symbol | None:
    """Return the symbol of a free dimension, or None for a fixed size or a formula."""
    return next((symbol for symbol in leaves(dim) if dim == symbol.step * symbol), None)


def linear(e: Dim) -> tuple[Mapping[Index, int], int]:
    """Return the coefficient of each atom, and the constant term."""
    if isinstance(e, Sum):
        return e.terms, e.constant
    return ({e: 1}, 0) if isinstance(e, Index) else ({}, int(e))


def from_linear(terms: Mapping[Index, int], constant: int) -> Dim:
    kept = {atom: k for atom, k in terms.items() if k} if 0 in terms.values() else dict(terms)
    if not kept:
        return constant
    if not constant and list(kept.values()) == [1]:
        return next(iter(kept))
    return Sum(kept, constant)


def total(parts: Iterable[Dim]) -> Dim:
    terms: dict[Index, int] = {}
    constant = 0
    for part in parts:
        more, offset = linear(part)
        constant += offset
        for atom, k in more.items():
            terms[atom] = terms.get(atom, 0) + k
    return from_linear(terms, constant)


def product(parts: Iterable[Dim]) -> Dim:
    return math.prod(parts)


def ceil_div(a: Dim, b: int) -> Dim:
    return (a + (b - 1)) // b


def minimum(a: Dim, b: Dim) -> Dim:
    return a if non_negative(b - a) else b if non_negative(a - b) else Apply("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if non_negative(b - a) else a if non_negative(a - b) else Apply("max", a, b)


def non_negative(e: Dim) -> bool:
    """Return whether `e >= 0` can be proved, also where a symbolic extent bounds an axis."""
    if lower(e) >= 0:
        return True
    for leaf in leaves(e):
        if isinstance(leaf, Axis) and isinstance(leaf.extent, Index):
            slope = stride(e, leaf)
            if slope is not None and (upper(slope) <= 0 or lower(slope) >= 0):
                worst = leaf.extent - 1 if upper(slope) <= 0 else 0
                return non_negative(substitute(e, {leaf: worst}))
    return False


def assume(e: Dim, facts: Iterable[Dim]) -> Dim:
    """Return `e` over symbols narrowed so that no fact is negative. Use only its bounds."""
    ranges: dict[Symbol, tuple[int, int]] = {}
    for fact in facts:
        terms, constant = linear(fact)
        if len(terms) == 1 and isinstance(symbol := next(iter(terms)), Symbol):
            (low, high), k = ranges.get(symbol, bounds(symbol)), terms[symbol]
            edge = constant // abs(k)
            ranges[symbol] = (max(low, -edge), high) if k > 0 else (low, min(high, edge))
    return substitute(e, {symbol: Symbol(symbol.name, *r) for symbol, r in ranges.items()})


def stride(e: Dim, symbol: Symbol) -> Dim | None:
    """Return how far `e` moves when `symbol` grows by 1, or None if it is not linear in it."""
    parts: list[Dim] = []
    for atom, k in linear(e)[0].items():
        if symbol in atom.leaves:
            rest = _without(atom, symbol)
            if rest is None or symbol in leaves(rest):
                return None
            parts.append(rest * k)
    return total(parts)


def substitute(e: Dim, values: Mapping[Any, Dim]) -> Dim:
    if not isinstance(e, Index) or values.keys().isdisjoint(e.leaves):
        return e
    match e:
        case Sum():
            return total([e.constant, *(substitute(a, values) * k for a, k in e.terms.items())])
        case Product():
            return product(substitute(factor, values) for factor in e.factors)
        case Apply(op, left, right):
            a, b = substitute(left, values), substitute(right, values)
            if op in ("min", "max"):
                return minimum(a, b) if op == "min" else maximum(a, b)
            return a // b if op == "//" else a % b
    return values[e]


def evaluate(e: Dim, values: Mapping[Any, Any]) -> Any:
    """Return the value of `e`, given an integer or an array of them for each symbol."""
    match e:
        case Sum():
            return sum((evaluate(a, values) * k for a, k in e.terms.items()), e.constant)
        case Product():
            return math.prod(evaluate(factor, values) for factor in e.factors)
        case Apply(op, left, right):
            return _NUMPY[op](evaluate(left, values), evaluate(right, values))
        case Symbol():
            return values[e]
    return e


def concrete(shape: Sequence[Dim], values: Mapping[Any, Any]) -> tuple[int, ...]:
    return tuple(int(evaluate(dim, values)) for dim in shape)


def flatten(indices: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """Return the row-major offset of an element. This undoes `unflatten` exactly."""
    offset: Dim = 0
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    if any(isinstance(f, Apply) and f.op == "%" for a in linear(offset)[0] for f in factors(a)):
        expanded = _expand_remainders(offset)
        return expanded if _divisions(expanded) < _divisions(offset) else offset
    return offset


def unflatten(offset: Dim, shape: Sequence[Dim]) -> tuple[Dim, ...]:
    indices: list[Dim] = []
    for extent in reversed(shape[1:]):
        offset, index = _divide(offset, extent) if extent != 0 else (0, 0)
        indices.append(index)
    if shape:
        indices.append(0 if shape[0] == 1 else offset)
    return tuple(reversed(indices))


def text(e: Dim, names: Mapping[Any, str]) -> str:
    """Return `e` as text. Terms are sorted, so equal expressions print alike."""

    def operand(part: Dim) -> str:
        bare = not isinstance(part, Index) or isinstance(part, Symbol)
        return text(part, names) if bare else f"({text(part, names)})"

    match e:
        case Sum():
            parts = sorted((-abs(k), text(atom, names), k) for atom, k in e.terms.items())
            words = [(k, name if abs(k) == 1 else f"{abs(k)}*{name}") for _, name, k in parts]
            words += [(e.constant, str(abs(e.constant)))] if e.constant else []
            joined = "".join(f" {'-' if k < 0 else '+'} {word}" for k, word in words)
            return joined[3:] if words[0][0] > 0 else f"-{joined[3:]}"
        case Product():
            return "*".join(sorted(text(factor, names) for factor in e.factors))
        case Apply("min" | "max" as op, left, right):
            return f"{op}({text(left, names)}, {text(right, names)})"
        case Apply(op, left, right):
            return f"({operand(left)} {op} {operand(right)})"
        case Symbol():
            return names[e]
    return str(e)


_NUMPY: dict[str, Any] = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum}


def factors(atom: Index) -> list[Index]:
    return atom.factors if isinstance(atom, Product) else [atom]


def _monomial(parts: Sequence[Index]) -> Dim:
    if len(parts) < 2:
        return parts[0] if parts else 1
    if all(isinstance(part, Symbol) for part in parts):
        return _product_of_symbols(*parts)
    return _product_of_symbols.__wrapped__(*parts)


@lru_cache(4096)  # only for symbols, since equal sums may list their symbols in different orders
def _product_of_symbols(*parts: Index) -> Product:
    return Product(frozenset(Counter(parts).items()))


def _without(atom: Index, divisor: Index) -> Dim | None:
    """Return `atom / divisor`, if all the factors of the divisor are among the atom's."""
    rest = list(factors(atom))
    for factor in factors(divisor):
        if factor not in rest:
            return None
        rest.remove(factor)
    return _monomial(rest)


def _multiply(a: Index, b: Dim) -> Dim:
    if b == 1:
        return a
    if isinstance(b, Index) and not (isinstance(a, Sum) or isinstance(b, Sum)):
        return _monomial(factors(a) + factors(b))
    terms, constant = linear(a)
    others, scale = linear(b)
    scaled = from_linear({atom: k * scale for atom, k in terms.items()}, constant * scale)
    if not others:
        return scaled
    crossed = [
        _monomial(factors(x) + factors(y)) * (j * k)
        for x, j in terms.items()
        for y, k in others.items()
    ]
    return total([scaled, (b - scale) * constant, *crossed])


def _divide(e: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Return the quotient and the remainder by a positive divisor."""
    if e == divisor:
        return 1, 0
    if isinstance(divisor, Index):
        return _divide_symbolically(e, divisor)
    if divisor == 1:
        return e, 0
    terms, constant = linear(e)
    whole = from_linear({a: k // divisor for a, k in terms.items() if k % divisor == 0}, 0)
    terms = {atom: k for atom, k in terms.items() if k % divisor}
    rest = from_linear(terms, constant)
    quotient = lower(rest) // divisor
    if quotient == upper(rest) // divisor:
        return whole + quotient, rest - quotient * divisor
    # (g*coarse + fine) // (g*n) is coarse // n when 0 <= fine < g.
    for g in sorted({math.gcd(k, divisor) for k in terms.values()} - {1}, reverse=True):
        fine = from_linear({atom: k for atom, k in terms.items() if k % g}, constant % g)
        if lower(fine) >= 0 and upper(fine) < g:
            coarse, left = _divide((rest - fine) // g, divisor // g)
            return whole + coarse, left * g + fine
    if isinstance(rest, Apply) and rest.op == "//":
        return _divide_quotient(whole, rest, divisor)
    return whole + Apply("//", rest, divisor), Apply("%", rest, divisor)


def _divide_symbolically(e: Dim, divisor: Index) -> tuple[Dim, Dim]:
    """Divide by long division, using the divisor's term of highest degree."""
    lead, scale = max(linear(divisor)[0].items(), key=lambda term: len(factors(term[0])))
    quotients = [(_without(atom, lead), k) for atom, k in linear(e)[0].items() if k % scale == 0]
    whole = total(q * (k // scale) for q, k in quotients if q is not None)
    for quotient in (whole, whole - 1):  # the second suits a row's last element, n*i + n - 1
        rest = e - quotient * divisor
        if non_negative(rest) and non_negative(divisor - 1 - rest):
            return quotient, rest
    if isinstance(rest := e - whole * divisor, Apply) and rest.op == "//":
        return _divide_quotient(whole, rest, divisor)
    return Apply("//", e, divisor), Apply("%", e, divisor)


def _divide_quotient(whole: Dim, e: Apply, divisor: Dim) -> tuple[Dim, Dim]:
    """Divide a quotient again, as one division, and add `whole` to the result.

    If the ranges settle that division, the remainder gets no `%` either. Loops lose the ranges of
    their axes, and the two would then no longer cancel in an offset.
    """
    more = e.left // (e.right * divisor)
    return whole + more, Apply("%", e, divisor) if _divisions(more) else e - more * divisor


def _expand_remainders(e: Dim) -> Dim:
    def expand(atom: Index) -> Dim:
        if isinstance(atom, Apply) and atom.op == "%":
            return _expand_remainders(atom.left) - atom.left // atom.right * atom.right
        return atom

    terms, constant = linear(e)
    return total([constant, *(product(map(expand, factors(a))) * k for a, k in terms.items())])


def _divisions(e: Dim) -> int:
    return len({f for atom in linear(e)[0] for f in factors(atom) if isinstance(f, Apply)})

"""A scalar expression says what a kernel computes for one element.

Expressions form a DAG whose nodes compare by identity. Fusion bounds their depth, so they may be
walked by recursion.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.base.dtypes import HALVES, numpy_type
from tilewright.errors import TilewrightError
from tilewright.ir import index as ix
from tilewright.ir.index import Axis, Dim, Shape, Symbol
from tilewright.ir.types import is_float, itemsize


class Headroom(NamedTuple):
    """Along a dimension of weights, a kernel's products of so many words can be summed in int16."""

    dimension: int
    words: int


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """A buffer is a row-major array. It is `constant` if its contents are known at build time."""

    name: str
    shape: Shape
    dtype: str = "float32"
    constant: bool = False
    headroom: Headroom | None = None  # the kernel is defined only for contents that have it

    def __getitem__(self, indices: Dim | Sequence[Dim]) -> Load:
        where = tuple(indices) if isinstance(indices, Sequence) else (indices,)
        if len(where) != len(self.shape):
            raise TilewrightError(
                f"{self.name} has {len(self.shape)} dimensions but got {len(where)} indices."
            )
        return Load(self, where)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


class Table(Buffer):
    """A table is a buffer of literals. In unrolled loops, products by its 0s and ±1s are free."""

    values: np.ndarray

    def __init__(self, name: str, values: np.ndarray, dtype: str = "float32") -> None:
        super().__init__(name, values.shape, dtype, constant=True)
        vars(self)["values"] = values


_Method: TypeAlias = Callable[["Expr", "Operand"], "Expr"]


def _operator(name: str) -> tuple[_Method, _Method]:
    """Return the method for a binary operation, and the method with its operands swapped."""
    return lambda a, b: apply(name, a, b), lambda a, b: apply(name, b, a)


class Expr:
    dtype: str

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div")
    __and__, __rand__ = _operator("and")
    __rshift__, __rrshift__ = _operator("shr")
    __lt__, __gt__ = _operator("lt")
    __le__, __ge__ = _operator("le")

    @cached_property
    def checked_values(self) -> tuple[Expr, ...]:
        """Return the values from data in this node's indices. Every walk needs them."""
        return tuple(s.value for s in ix.leaves(*indices_of(self)) if isinstance(s, Checked))

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TilewrightError("A tensor expression has no truth value. Use select(cond, a, b).")


Operand: TypeAlias = Expr | float | int


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: float | int
    dtype: str


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    index: Dim
    dtype: str = "int64"


@dataclass(frozen=True, eq=False)
class Guard(Expr):
    """A guard is the condition `index >= 0`. It is affine, so the ranges of loops can decide it."""

    index: Dim
    dtype: str = "bool"


@dataclass(frozen=True, eq=False)
class Load(Expr):
    buffer: Buffer
    indices: tuple[Dim, ...]

    def __post_init__(self) -> None:
        vars(self)["dtype"] = self.buffer.dtype

    @cached_property
    def offset(self) -> Dim:
        return ix.flatten(self.indices, self.buffer.shape)


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """A scalar operation. `select` is lazy: the side not taken reads and checks nothing."""

    name: str
    args: tuple[Expr, ...]
    dtype: str


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """A reduction combines `body` over `axes` by the associative `combine`, in any order."""

    combine: str
    axes: tuple[Axis, ...]
    body: Expr

    def __post_init__(self) -> None:
        vars(self)["dtype"] = self.body.dtype


class Checked(Symbol):
    """A checked index comes from data. Outside `range(extent)`, it fails the run safely.

    The value of a clamped index is known to be in range, provided that the range is not empty.
    """

    def __init__(self, value: Expr, extent: Dim, is_clamped: bool = False) -> None:
        super().__init__("checked", 0, max(ix.upper(extent) - 1, 0))
        self.value, self.extent, self.is_clamped = value, extent, is_clamped


TRUE, FALSE = Const(True, "bool"), Const(False, "bool")
# Networks rarely use these.
UNCOMMON_FUNCTIONS = frozenset(
    {"tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"}
    | {"expm1", "log1p"}
)
# Operations on floats alone, each many times the cost of an addition.
TRANSCENDENTAL = UNCOMMON_FUNCTIONS.union(
    {"exp", "decay", "log", "erf", "tanh", "sin", "cos", "pow", "sqrt"}
)
_SLOW_COST = 12  # roughly the instructions in such an operation, or in one on half floats
_COMPARISONS = frozenset({"lt", "le", "eq", "isnan"})


def const(value: float | int, dtype: str) -> Const:
    with np.errstate(all="ignore"):
        return Const(np.array(value).astype(numpy_type(dtype)).item(), dtype)


def _alike(name: str, operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtypes = sorted({x.dtype for x in operands if isinstance(x, Expr)}) or ["float32"]
    if len(dtypes) > 1:
        raise TilewrightError(f"{name} mixes {' and '.join(dtypes)}. Cast one to the other.")
    return tuple(x if isinstance(x, Expr) else const(x, dtypes[0]) for x in operands)


def apply(name: str, *operands: Operand) -> Expr:
    """Apply a scalar operation by name. Python numbers take the type of the other operands."""
    args = _alike(name, operands)
    if args[0].dtype in HALVES:
        wide = apply(name, *(cast(arg, "float32") for arg in args))
        return wide if name in _COMPARISONS else cast(wide, args[0].dtype)
    if name in TRANSCENDENTAL and not is_float(args[0].dtype):
        raise TilewrightError(f"{name} needs floats, not {args[0].dtype}. Cast its argument.")
    if name == "and" and args[0].dtype == "bool":
        for known, other in (args, args[::-1]):
            if isinstance(known, Const):
                return other if known.value else known
    return Op(name, args, "bool" if name in _COMPARISONS else args[0].dtype)


def cast(value: Expr, dtype: str) -> Expr:
    if isinstance(value, IndexValue) and isinstance(value.index, int):
        return const(value.index, dtype)
    if value.dtype == dtype:
        return value
    if {value.dtype, dtype} & set(HALVES) and "float32" not in (value.dtype, dtype):
        value = cast(value, "float32")
    return Op("cast", (value,), dtype)


def unwidened(e: Expr) -> Expr:
    """Return a value as it is stored, before any cast to a wider type."""
    narrow = e.args[0] if isinstance(e, Op) and e.name == "cast" else e
    return narrow if itemsize(narrow.dtype) < itemsize(e.dtype) else e


def bitcast(value: Expr, dtype: str) -> Expr:
    if "bool" in (value.dtype, dtype):
        return cast(value, dtype)
    return Op("bitcast", (value,), dtype)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    if condition.dtype != "bool":
        raise TilewrightError(f"A condition must be bool, not {condition.dtype}. Cast it.")
    a, b = _alike("select", (then, otherwise))
    if isinstance(condition, Const):
        return a if condition.value else b
    return Op("select", (condition, a, b), a.dtype)


def guard(*indices: Dim) -> Expr:
    """Return the condition that no index is negative, without the tests that ranges decide."""
    condition: Expr = TRUE
    for index in indices:
        if ix.upper(index) < 0:
            return FALSE
        if not ix.non_negative(index):
            condition = apply("and", condition, Guard(index))
    return condition


def inside(indices: Sequence[Dim], shape: Sequence[Dim]) -> Expr:
    return guard(*(edge for i, n in zip(indices, shape, strict=True) for edge in (i, n - 1 - i)))


def identity(combine: str, dtype: str) -> Const:
    """Return the value that a reduction starts from."""
    if combine in ("add", "or", "mul", "and"):
        return const(int(combine in ("mul", "and")), dtype)
    if dtype == "bool":
        return Const(combine == "min", dtype)
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Const(high if combine == "min" else low, dtype)


def indices_of(e: Expr) -> tuple[Dim, ...]:
    if isinstance(e, Load):
        return e.indices
    return (e.index,) if isinstance(e, Guard | IndexValue) else ()


def children(e: Expr) -> tuple[Expr, ...]:
    if isinstance(e, Op):
        return e.args
    if isinstance(e, Reduce):
        return (e.body,)
    return e.checked_values


def nodes(*roots: Expr) -> list[Expr]:
    """Return every node once, each after its children."""
    return list(_visited(roots, {}))


def _visited(roots: Sequence[Expr], seen: dict[Expr, None]) -> dict[Expr, None]:
    # A recursive closure would be a reference cycle, which keeps the collector busy.
    for e in roots:
        if e not in seen:
            _visited(children(e), seen)[e] = None
    return seen


def loads(*roots: Expr) -> list[Load]:
    return [e for e in nodes(*roots) if isinstance(e, Load)]


def symbols(*roots: Expr) -> tuple[Symbol, ...]:
    return ix.leaves(*(index for e in nodes(*roots) for index in indices_of(e)))


def cost(e: Expr) -> int:
    """Estimate the instructions that one evaluation takes, leaving out any reduction."""

    def is_slow(op: Op) -> bool:
        is_fmod = op.name == "rem" and is_float(op.dtype)
        return op.name in TRANSCENDENTAL or op.dtype in HALVES or is_fmod

    def weight(root: Expr) -> int:
        return sum(_SLOW_COST if is_slow(n) else 1 for n in nodes(root) if isinstance(n, Op))

    return weight(e) - sum(weight(n.body) for n in nodes(e) if isinstance(n, Reduce))


def is_movement(e: Expr) -> bool:
    """Return whether `e` only picks an element or a constant by position, as padding does."""
    if isinstance(e, Op) and e.name == "select":
        return not loads(e.args[0]) and all(map(is_movement, e.args[1:]))
    return isinstance(e, Load | Const) and not children(e)


def rewrite(
    root: Expr,
    values: Mapping[Any, Dim] | None = None,
    replace: Callable[[Expr], Expr] = lambda e: e,
) -> Expr:
    """Substitute `values` for symbols, and pass each rebuilt node through `replace`."""
    return _Rewriter(dict(values or {}), replace).visit(root)


class _Rewriter:
    def __init__(self, values: dict[Any, Dim], replace: Callable[[Expr], Expr]) -> None:
        self._values, self._replace, self._done = values, replace, dict[Expr, Expr]()

    def visit(self, e: Expr) -> Expr:
        if e not in self._done:
            self._done[e] = self._replace(self._rebuilt(e))
        return self._done[e]

    def _index(self, i: Dim) -> Dim:
        known = self._values
        for leaf in ix.leaves(i):
            if isinstance(leaf, Checked) and leaf not in known:
                value, extent = self.visit(leaf.value), ix.substitute(leaf.extent, known)
                known[leaf] = Checked(value, extent, leaf.is_clamped)
        return ix.substitute(i, known) if known else i

    def _rebuilt(self, e: Expr) -> Expr:
        index, visit = self._index, self.visit
        match e:
            case Load(buffer, indices):
                return Load(buffer, tuple(map(index, indices)))
            case Op("select", (condition, then, otherwise)):
                settled = visit(condition)
                if isinstance(settled, Const):
                    return visit(then if settled.value else otherwise)
                return select(settled, visit(then), visit(otherwise))
            case Op("and", args):
                return apply("and", *map(visit, args))
            case Op(name, args, dtype):
                return Op(name, tuple(map(visit, args)), dtype)
            case Guard(i):
                return guard(index(i))
            case IndexValue(i):
                return IndexValue(index(i))
            case Reduce(combine, axes, body):
                kept = tuple(a for a in ix.leaves(*map(index, axes)) if isinstance(a, Axis))
                return Reduce(combine, kept, visit(body)) if kept else visit(body)
        return e


def swap(root: Expr, old: Expr, new: Expr) -> Expr:
    """Return `root` with one of its operations, reductions or loads replaced."""
    done = {old: new}
    for e in nodes(root):
        below = tuple(done[child] for child in children(e))
        if below != children(e) and isinstance(e, Op):
            done.setdefault(e, Op(e.name, below, e.dtype))
        elif below != children(e) and isinstance(e, Reduce):
            done.setdefault(e, Reduce(e.combine, e.axes, below[0]))
        done.setdefault(e, e)
    return done[root]


def rewrite_loads(
    root: Expr, replace: Callable[[Load], Expr], values: Mapping[Any, Dim] | None = None
) -> Expr:
    """Replace each load. Loads of the same element share one replacement."""
    shared: dict[tuple[Buffer, Shape], Expr] = {}

    def once(e: Expr) -> Expr:
        if not isinstance(e, Load):
            return e
        if (e.buffer, e.indices) not in shared:
            shared[e.buffer, e.indices] = replace(e)
        return shared[e.buffer, e.indices]

    return rewrite(root, values, once)

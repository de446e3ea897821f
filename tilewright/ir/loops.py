"""Imperative loops: what a schedule lowers to, and the body of an opaque stage."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.ir.expr import Buffer, Expr, IndexValue, Load
from tilewright.ir.index import Dim, Symbol


class Kind(enum.Enum):
    SERIAL = "range"
    PARALLEL = "parallel"
    UNROLLED = "unrolled"
    VECTOR = "vector"
    BLOCK = "blocks"  # of a GPU's grid
    THREAD = "threads"  # of one such block


class Scope(enum.Enum):
    REGISTER = "register"  # small, and on the stack until LLVM lifts it
    THREAD = "thread"  # scratch memory of the running thread
    SHARED = "shared"  # scratch memory that all threads see
    BLOCK = "block"  # what a GPU calls shared memory


@dataclass(frozen=True)
class For:
    """`var` runs over `range(extent)`. A vector loop is `lanes` wide; spare lanes are masked."""

    var: Symbol
    extent: Dim
    body: Body
    kind: Kind = Kind.SERIAL
    lanes: int = 1


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Body


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class Let:
    var: Symbol
    value: Dim
    body: Body


@dataclass(frozen=True)
class Alloc:
    buffer: Buffer
    scope: Scope
    body: Body


@dataclass(frozen=True)
class Store:
    """`target = value`, or with `combine`, `target = combine(target, value)`."""

    target: Load
    value: Expr
    combine: str | None = None


@dataclass(frozen=True)
class Prefetch:
    """A hint, which may point outside its buffer."""

    target: Load


@dataclass(frozen=True)
class Barrier:
    """Every thread of a GPU block waits here for the others."""


Statement: TypeAlias = For | While | If | Let | Alloc | Store | Prefetch | Barrier
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class LoopFunc:
    """A lowered kernel. Buffers are flat, and parallel loops stand only at the top."""

    params: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...]
    body: Body
    # Buffers with room for a whole vector wherever a partial one is read or written.
    padded: frozenset[Buffer] = frozenset()


def statements(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if not isinstance(statement, Store | Prefetch | Barrier):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def expressions(body: Body) -> Iterator[Expr]:
    for statement in statements(body):
        match statement:
            case Store(target, value):
                yield from (target, value)
            case Prefetch(target):
                yield target
            case While(condition) | If(condition):
                yield condition
            case For(_, index) | Let(_, index):
                yield IndexValue(index)


def map_expressions(
    body: Body, change: Callable[[Expr], Expr], allocated: Callable[[Buffer], Buffer] = lambda b: b
) -> Body:
    """The same statements over changed expressions. A store's target must remain a load."""

    def target(load: Load) -> Load:
        changed = change(load)
        assert isinstance(changed, Load)
        return changed

    def visit(s: Statement) -> Statement:
        match s:
            case Store():
                return Store(target(s.target), change(s.value), s.combine)
            case Barrier():
                return s
            case Prefetch():
                return Prefetch(target(s.target))
            case If():
                return If(change(s.condition), block(s.body), block(s.otherwise))
            case While():
                return While(change(s.condition), block(s.body))
            case Alloc():
                return Alloc(allocated(s.buffer), s.scope, block(s.body))
            case For():
                return replace(s, extent=index(s.extent), body=block(s.body))
        return Let(s.var, index(s.value), block(s.body))

    def index(value: Dim) -> Dim:
        changed = change(IndexValue(value))
        assert isinstance(changed, IndexValue)
        return changed.index

    def block(inner: Body) -> Body:
        return tuple(map(visit, inner))

    return block(body)

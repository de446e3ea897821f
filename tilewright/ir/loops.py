"""Imperative loops are what a schedule lowers to, and also the body of an opaque stage."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilewright.ir.expr import Buffer, Expr, IndexValue, Load
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.matrix import WORD, Instruction


class Kind(enum.Enum):
    SERIAL = "range"
    PARALLEL = "parallel"
    UNROLLED = "unrolled"  # written out up to its counter's bound; a shorter extent leaves early
    VECTOR = "vector"
    BLOCK = "blocks"  # of a GPU's grid
    THREAD = "threads"  # of one block of that grid


class Scope(enum.Enum):
    REGISTER = "register"  # small, and on the stack until LLVM moves it to registers
    THREAD = "thread"  # scratch memory of the running thread
    SHARED = "shared"  # scratch memory that all threads see
    BLOCK = "block"  # what a GPU calls shared memory


@dataclass(frozen=True)
class For:
    """A loop runs `var` over `range(extent)`. A vector loop has `lanes`, and masks spare ones."""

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
    """A store sets `target = value`, or `target = combine(target, value)` if `combine` is given."""

    target: Load
    value: Expr
    combine: str | None = None


@dataclass(frozen=True)
class Prefetch:
    """A prefetch is only a hint, so it may point outside its buffer."""

    target: Load
    level: int = 2  # of the cache that it fills


@dataclass(frozen=True)
class Transpose:
    """Transposes, in place, the square of `size` vectors of `size` lanes that starts at `block`."""

    block: Load
    size: int


@dataclass(frozen=True)
class Barrier:
    """Every thread of a GPU block waits here for the others."""


@dataclass(frozen=True)
class AsyncCopy:
    """Starts to copy 16 bytes to a GPU's shared memory. Where `condition` fails, they are zeros."""

    target: Load
    source: Load
    condition: Expr


@dataclass(frozen=True)
class CommitCopies:
    """The copies that a thread has started since its last commit become a group."""


@dataclass(frozen=True)
class AwaitCopies:
    """A thread waits until at most `pending` of its latest groups of copies are unfinished."""

    pending: int


@dataclass(frozen=True)
class LoadMatrices:
    """A warp loads four matrices of 8 rows by 16 bytes. A thread names a row and gets 4 words."""

    target: Load
    row: Load
    is_transposed: bool = False


@dataclass(frozen=True)
class WarpMultiply:
    """A warp sets four totals in each thread, from 4 left words, 2 right ones and 4 addends."""

    instruction: Instruction
    target: Load
    operands: tuple[Expr, ...]


class Role(enum.StrEnum):
    TOTAL = enum.auto()
    LEFT = enum.auto()
    RIGHT = enum.auto()


@dataclass(frozen=True)
class Fragment:
    """A fragment is one operand of a matrix instruction, held in a register of its own."""

    instruction: Instruction
    role: Role
    number: int

    @property
    def dtype(self) -> str:
        return self.instruction.total if self.role is Role.TOTAL else WORD

    @property
    def shape(self) -> tuple[int, int]:
        rows, words, columns = self.instruction.shape
        right = (columns, words) if self.instruction.is_transposed else (words, columns)
        return {Role.TOTAL: (rows, columns), Role.LEFT: (rows, words), Role.RIGHT: right}[self.role]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


@dataclass(frozen=True)
class FragmentZero:
    fragment: Fragment


@dataclass(frozen=True)
class FragmentCopy:
    """Loads or stores a fragment, whose rows lie `stride` elements apart from `place` on."""

    fragment: Fragment
    place: Load
    stride: Dim
    is_store: bool = False


@dataclass(frozen=True)
class FragmentMultiply:
    """Adds the product of `left` and `right` to `fragment`."""

    fragment: Fragment
    left: Fragment
    right: Fragment


FragmentStatement: TypeAlias = FragmentZero | FragmentCopy | FragmentMultiply
WarpStatement: TypeAlias = AsyncCopy | CommitCopies | AwaitCopies | LoadMatrices | WarpMultiply
Compound: TypeAlias = For | While | If | Let | Alloc
Statement: TypeAlias = (
    Compound | Store | Prefetch | Transpose | Barrier | FragmentStatement | WarpStatement
)
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class LoopFunc:
    """A lowered kernel. Its buffers are flat, and parallel loops stand only at the top."""

    params: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...]
    body: Body
    # A partial vector of these buffers may be accessed whole, if its width divides the number.
    padded: Mapping[Buffer, int] = field(default_factory=dict)
    # The last parameter may lie where this one does. The nests that read it are then skipped.
    reusable: Buffer | None = None


def statements(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Compound):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def instruction_of(body: Body) -> Instruction | None:
    """Return the matrix instruction that some loops use. A kernel uses at most one."""
    for statement in statements(body):
        match statement:
            case FragmentMultiply(Fragment(instruction)) | WarpMultiply(instruction):
                return instruction
    return None


def expressions(body: Body) -> Iterator[Expr]:
    for statement in statements(body):
        match statement:
            case For(_, index) | Let(_, index):
                yield IndexValue(index)
            case WarpMultiply(_, target, operands):
                yield from (target, *operands)
            case _:
                yield from (part for part in vars(statement).values() if isinstance(part, Expr))


def stored_buffers(body: Body) -> set[Buffer]:
    return {s.target.buffer for s in statements(body) if isinstance(s, Store)}


def map_expressions(
    body: Body, change: Callable[[Expr], Expr], allocated: Callable[[Buffer], Buffer] = lambda b: b
) -> Body:
    """Return the statements with each expression changed. A store's target must remain a load."""

    def visit(part: Any) -> Any:
        match part:
            case Expr():
                return change(part)
            case tuple():
                return tuple(map(visit, part))
            case Buffer():
                return allocated(part)
            case For(var, extent, inner, kind, lanes):
                return For(var, visit(IndexValue(extent)).index, visit(inner), kind, lanes)
            case Let(var, value, inner):
                return Let(var, visit(IndexValue(value)).index, visit(inner))
        is_statement = isinstance(part, Statement)
        return type(part)(*map(visit, vars(part).values())) if is_statement else part

    return tuple(map(visit, body))

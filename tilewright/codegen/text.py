"""This module writes LLVM IR as text. No name from a model enters it: everything is numbered."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilewright.base.dtypes import HALVES, numpy_type
from tilewright.base.target import Target
from tilewright.ir.types import is_float, itemsize

T = TypeVar("T")
_REGISTER = re.compile(r"%\w+")


@functools.cache
def scalar_type(dtype: str) -> str:
    named = {"bool": "i1", "float32": "float", "float64": "double"}
    return named.get(dtype) or f"i{8 * itemsize(dtype)}"


@functools.cache
def llvm_type(dtype: str, lanes: int = 0) -> str:
    return f"<{lanes} x {scalar_type(dtype)}>" if lanes else scalar_type(dtype)


def in_memory(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def literal(number: float | int, dtype: str) -> str:
    if dtype == "int64" and abs(number) < 1 << 62:
        return str(int(number))
    return _spelled(number, dtype, math.copysign(1, number))


@functools.lru_cache(1024)
def _spelled(number: float | int, dtype: str, sign: float) -> str:
    """Return a literal's text. `sign` is passed only so that the cache tells the zeros apart."""
    if is_float(dtype):
        return f"0x{np.array(number, dtype).astype(np.float64).view(np.uint64):016X}"
    if dtype == "bool":
        return "true" if number else "false"
    if dtype in HALVES:  # LLVM knows them only as integers
        return str(np.array(number).astype(numpy_type(dtype)).view(np.int16))
    half = 1 << (8 * itemsize(dtype) - 1)
    return str((int(number) + half) % (2 * half) - half)


class Value(NamedTuple):
    """A value is a register or a literal. `lanes` is 0 for a scalar, which all lanes share."""

    name: str
    dtype: str
    lanes: int = 0
    number: float | None = None  # of a scalar literal

    def named(self, name: str) -> "Value":
        """Return another value of the same type."""
        return Value(name, self.dtype, self.lanes)

    @staticmethod
    def of(number: float | int, dtype: str = "int64") -> "Value":
        return Value(literal(number, dtype), dtype, 0, number)

    @staticmethod
    @functools.lru_cache(1024)
    def vector(numbers: tuple[int, ...] | range, dtype: str) -> "Value":
        elements = ", ".join(str(Value.of(n, dtype)) for n in numbers)
        return Value(f"<{elements}>", dtype, len(numbers))

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The suffix is how the type is spelled in the name of an intrinsic."""
        bits = 8 * itemsize(self.dtype)
        element = f"f{bits}" if is_float(self.dtype) else scalar_type(self.dtype)
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype, self.lanes)} {self.name}"


class Module:
    def __init__(self, target: Target, is_checked: bool = False) -> None:
        self.target, self.is_checked = target, is_checked
        self.needs_optimizing = True
        self.extensions: set[str] = set()  # the CPU extensions that the code uses
        self.parts: dict[object, None] = {}
        self._constants: dict[str, str] = {}

    def add(self, part: object) -> None:
        """Add a definition, as text or as an object that prints its text at the end."""
        self.parts[part] = None

    def constant(self, numbers: Sequence[float | int], dtype: str) -> str:
        """Return a pointer to a read-only array of these numbers."""
        stored = in_memory(dtype)
        values = ", ".join(str(Value.of(n, stored)) for n in numbers)
        array = f"[{len(numbers)} x {scalar_type(stored)}] [{values}]"
        name = self._constants.setdefault(array, f"@constant.{len(self._constants)}")
        self.add(f"{name} = private unnamed_addr constant {array}, align 64")
        return name

    def __str__(self) -> str:
        attributes = f"nounwind {self.target.function_attributes}"
        if self.extensions:
            attributes += f' "target-features"="+{",+".join(sorted(self.extensions))}"'
        head = [f'target triple = "{self.target.triple}"', f"attributes #0 = {{ {attributes} }}"]
        return "\n".join([*head, *map(str, self.parts), ""])


@dataclass
class _Scope:
    """A scope is the body of a function, a loop or a branch, while it is being written."""

    label: str
    is_loop: bool = False
    lines: list[str] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)  # of the cached results that expire with it


class Function:
    """Writes one LLVM function. A `pure` instruction is emitted once, and a `fresh` one always."""

    def __init__(self, module: Module, signature: str) -> None:
        self.module, self._signature = module, signature
        self._allocas: list[str] = []
        self._scopes = [_Scope("entry")]
        self._lines = self._scopes[0].lines
        self._known: dict[Hashable, Any] = {}
        self._depths: dict[str, int] = {}  # of the scope that defines each register
        self._count, self._block = 0, "entry"

    @property
    def scope(self) -> str:
        """Return the label of the innermost loop or branch."""
        return self._scopes[-1].label

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def fresh(self, instruction: str) -> str:
        return self._define(instruction, len(self._scopes) - 1)

    def pure(self, instruction: str) -> str:
        if (name := self._known.get(instruction)) is None:
            depth = self._hoisted_depth(instruction)
            name = self._known[instruction] = self._define(instruction, depth)
            self._scopes[depth].keys.append(instruction)
        return name

    def once(self, key: Hashable, emit: Callable[[], T]) -> T:
        """Return `emit()`, or its earlier result if still in scope. `emit` must be pure."""
        if (known := self._known.get(key)) is None:
            known = self._known[key] = emit()
            self._scopes[-1].keys.append(key)
        return known

    def _define(self, instruction: str, depth: int) -> str:
        name = self._name("%v")
        self._depths[name] = depth
        self._scopes[depth].lines.append(f"  {name} = {instruction}")
        return name

    def _hoisted_depth(self, instruction: str) -> int:
        """Return the depth just outside the outermost loop that changes none of the operands.

        A load stays, since it may be unsafe outside. So does a vector, for want of registers.
        """
        if "<" in instruction or instruction.startswith("load"):
            return len(self._scopes) - 1
        operands = _REGISTER.findall(instruction)
        depth = max((self._depths.get(name, 0) for name in operands), default=0)
        while depth + 1 < len(self._scopes) and not self._scopes[depth + 1].is_loop:
            depth += 1
        return depth

    def alloca(self, kind: str) -> str:
        name = f"%{self._name('s')}"
        self._allocas.append(f"  {name} = alloca {kind}, align 64")
        return name

    def clear_on_entry(self, pointer: str, size: int) -> None:
        """Fill so many bytes of a stack slot with zeros, once, as the function starts."""
        self.module.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        line = f"  call void @llvm.memset.p0.i64(ptr {pointer}, i8 0, i64 {size}, i1 false)"
        self._allocas += [line] * (line not in self._allocas)

    def element(self, base: str, kind: str, index: object) -> str:
        return base if index == 0 else self.pure(f"getelementptr {kind}, ptr {base}, i64 {index}")

    def read(self, array: str, kind: str, index: int) -> str:
        """Load an element of an array that does not change while this function runs."""
        return self.pure(f"load {kind}, ptr {self.element(array, kind, index)}")

    def call(
        self, returns: str, name: str, *args: object, pure: bool = True, attributes: str = ""
    ) -> str:
        """Call an intrinsic or the C library. Each argument is its type, then one word."""
        types = (
            arg.type if isinstance(arg, Value) else str(arg).rpartition(" ")[0] for arg in args
        )
        self.module.add(f"declare {returns} @{name}({', '.join(types)})")
        instruction = f"call {returns} @{name}({', '.join(map(str, args))}){attributes}"
        if returns == "void":
            self.do(instruction)
            return ""
        return self.pure(instruction) if pure else self.fresh(instruction)

    @contextlib.contextmanager
    def count(self, begin: str, end: str, enters: bool = False) -> Iterator[str]:
        """Emit a loop from `begin` up to `end`. `enters` promises that it runs at least once."""
        body, latch, done, counter = map(self._name, ("loop", "latch", "done", "i"))
        before = self._block
        test = "true" if enters else self.pure(f"icmp slt i64 {begin}, {end}")
        with self._scope(f"br i1 {test}, label %{body}, label %{done}", body, is_loop=True):
            self._depths[f"%{counter}"] = len(self._scopes) - 1
            self.do(f"%{counter} = phi i64 [{begin}, %{before}], [%{counter}.next, %{latch}]")
            yield f"%{counter}"
            self._jump(latch)
            self.do(f"%{counter}.next = add nsw i64 %{counter}, 1")
            again = self.fresh(f"icmp slt i64 %{counter}.next, {end}")
            self.do(f"br i1 {again}, label %{body}, label %{done}")
        self._start(done)

    @contextlib.contextmanager
    def when(self, condition: str, holds: bool = True) -> Iterator[None]:
        body, done = self._name("then"), self._name("done")
        taken, skipped = (body, done) if holds else (done, body)
        with self._scope(f"br i1 {condition}, label %{taken}, label %{skipped}", body):
            yield
        self._jump(done)

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """Emit an endless loop, and yield the label that leaves it."""
        body, done = self._name("loop"), self._name("done")
        with self._scope(f"br label %{body}", body, is_loop=True):
            yield done
            self.do(f"br label %{body}")
        self._start(done)

    def leave(self, condition: str, terminator: str) -> None:
        """If the condition holds, end with this branch or return."""
        out, on = self._name("leave"), self._name("stay")
        self.do(f"br i1 {condition}, label %{out}, label %{on}")
        self._lines.extend((f"{out}:", f"  {terminator}"))
        self._start(on)

    def label(self, name: str) -> None:
        """Start a basic block that may be jumped to from anywhere."""
        self._jump(name)
        self._known.clear()

    def finish(self, terminator: str) -> None:
        lines = [*self._allocas, *self._lines, f"  {terminator}"]
        self.module.add("\n".join([f"define {self._signature} #0 {{", "entry:", *lines, "}"]))

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _jump(self, label: str) -> None:
        self.do(f"br label %{label}")
        self._start(label)

    @contextlib.contextmanager
    def _scope(self, branch: str, label: str, is_loop: bool = False) -> Iterator[None]:
        """Open a scope. Its lines join the outer ones at its end, after all that was hoisted."""
        self._scopes.append(scope := _Scope(label, is_loop))
        self._lines = scope.lines
        self.do(branch)
        self._start(label)
        yield
        self._scopes.pop()
        self._lines = self._scopes[-1].lines
        self._lines += scope.lines
        for key in scope.keys:
            self._known.pop(key, None)

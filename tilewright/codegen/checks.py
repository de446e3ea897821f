"""Emits kernels that check themselves. They are too slow to ship, so only the tests run them.

Memory is poisoned before a kernel gets it, so an element that was never written reads as a NaN.
Before an access outside its buffer, or a counter outside its range, a kernel prints a line and
raises SIGTRAP. If the process handles that signal, the kernel gives up the task and goes on.
"""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.indices import Indices
from tilewright.codegen.memory import SPARE_LANES, Lanes, Memory
from tilewright.codegen.statements import Emitter
from tilewright.codegen.text import Function, Module, Value
from tilewright.ir import index as ix
from tilewright.ir import loops
from tilewright.ir.expr import Buffer
from tilewright.ir.index import Dim
from tilewright.ir.loops import Body, Kind, Scope
from tilewright.ir.types import itemsize

_POISON = "i8 -1"  # a NaN in every type of float
_MESSAGE = b"A checked kernel reached from %ld up to %ld, where there is room for %ld.\n\0"
_ALWAYS = Value.of(True, "bool")


def poison(code: Function, pointer: str, size: Value) -> None:
    """Emit code that fills `size` bytes with poison."""
    code.call("void", "llvm.memset.p0.i64", f"ptr {pointer}", _POISON, size, "i1 false")


def define_report(module: Module) -> None:
    """Define `tw_report`, which a failed check calls."""
    params = "i64 %first, i64 %end, i64 %size"
    code = Function(module, f"internal void @tw_report({params}) noinline cold")
    module.add("declare i32 @dprintf(i32, ptr, ...)")
    message = module.constant(_MESSAGE, "uint8")
    code.fresh(f"call i32 (i32, ptr, ...) @dprintf(i32 2, ptr {message}, {params})")
    code.call("i32", "raise", f"i32 {signal.SIGTRAP:d}", pure=False)
    code.finish("ret void")


def _require(indices: Indices, active: Value, first: Value, end: Value, size: Value) -> None:
    """Emit a check that `range(first, end)` lies within `range(size)`, if `active` holds."""
    math = indices.math
    outside = math.apply("or", math.apply("lt", first, Value.of(0)), math.apply("lt", size, end))
    report = f"call void @tw_report({first}, {end}, {size})"
    math.code.leave(math.apply("and", active, outside).name, f"{report}\n  ret i1 false")


@dataclass(eq=False)
class _Span:
    """The offsets that one check covers, as an LLVM global. Later accesses widen the span."""

    name: str
    first: int
    end: int

    def __str__(self) -> str:
        return f"{self.name} = private constant [2 x i64] [i64 {self.first}, i64 {self.end}]"


class CheckedMemory(Memory):
    """This memory checks each access that the ranges of the counters do not prove safe.

    The accesses of an unrolled tile differ only by constants, so one check serves them all.
    """

    def __init__(self, code: Function, indices: Indices) -> None:
        super().__init__(code, indices)
        # The buffer and offset behind each pointer, and the condition under which they apply.
        self._places: dict[str, tuple[Buffer, Dim, Value]] = {}

    def address(self, buffer: Buffer, offset: Dim) -> str:
        self._places[pointer := super().address(buffer, offset)] = buffer, offset, _ALWAYS
        return pointer

    def touch(self, pointer: str, count: int) -> None:
        buffer, offset, active = self._places[pointer]
        size, constant = self._size(buffer), ix.linear(offset)[1]
        if ix.lower(offset) >= 0 and ix.upper(offset) + count <= ix.lower(size):
            return
        code, base = self.code, self.indices.emit(offset - constant)

        def check() -> _Span:
            span = _Span(f"@span.{len(code.module.parts)}", constant, constant)
            code.module.add(span)
            ends = (Value(code.read(span.name, "i64", n), "int64") for n in range(2))
            first, end = (self.math.apply("add", base, each) for each in ends)
            _require(self.indices, active, first, end, self.indices.emit(size))
            return span

        span = code.once((code.scope, buffer, base, active), check)
        span.first, span.end = min(span.first, constant), max(span.end, constant + count)

    def _size(self, buffer: Buffer) -> Dim:
        return buffer.shape[0] + SPARE_LANES * (buffer in self.stacked)

    def _diverted(self, pointer: str, condition: Value, fill: Sequence[float], dtype: str) -> str:
        either = super()._diverted(pointer, condition, fill, dtype)
        self._places[either] = *self._places[pointer][:2], condition
        return either

    def _masked(self, verb: str, value: Value, buffer: Buffer, offset: Dim, lanes: Lanes) -> Value:
        offsets, size = self.indices.emit(offset), self.indices.emit(self._size(buffer))
        # As unsigned numbers, negative offsets are the largest.
        used = self.math.select(self.mask(lanes), offsets, Value.of(0))._replace(dtype="uint64")
        last = self.math.across_lanes("max", used)._replace(dtype="int64")
        end = self.math.apply("add", last, Value.of(1))
        _require(self.indices, self.math.any(self.mask(lanes)), last, end, size)
        return super()._masked(verb, value, buffer, offset, lanes)


class CheckedEmitter(Emitter):
    """This emitter also checks the counters, since guards and proofs rest on their ranges."""

    memory_type = CheckedMemory

    def body(self, body: Body) -> None:
        for s in body:
            match s:
                case loops.For(var, extent, kind=Kind.SERIAL | Kind.UNROLLED):
                    self._require(0, extent, var.high + 1)
                case loops.Let(var, value):
                    self._require(value - var.low, value - var.low + 1, var.high - var.low + 1)
            super().body((s,))

    def _require(self, *first_end_size: Dim) -> None:
        first, end, size = known = list(map(self.indices.resolve, first_end_size))
        if ix.lower(first) < 0 or ix.upper(end - size) > 0:
            _require(self.indices, _ALWAYS, *map(self.indices.emit, known))

    def _allocate(self, buffer: Buffer, scope: Scope) -> None:
        super()._allocate(buffer, scope)
        if pointer := self.memory.pointers.get(buffer):
            poison(self.code, pointer, self._index(buffer.shape[0] * itemsize(buffer.dtype)))

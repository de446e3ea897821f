"""The model's entry point, which makes all its kernel calls in one native call.

    status tw_run(pool, tensors, dims, weights, arena, scratch, clocks)

`tensors` points to the inputs and then the outputs. The status is 0, or one more than the number
of the call that failed. Unless `clocks` is null, it gets a timespec before and after every call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.codegen.kernel import load_dims
from tilewright.codegen.text import Function, Module
from tilewright.ir.index import Dim, Symbol


@dataclass(frozen=True)
class Place:
    """A position among the caller's tensors, or an offset in bytes into a region."""

    region: Literal["tensors", "weights", "arena"]
    at: int


@dataclass(frozen=True)
class KernelCall:
    kernel: str
    buffers: Sequence[Place]
    symbols: Sequence[Symbol]


@dataclass(frozen=True)
class Copy:
    """An output that repeats an input, a constant or another output."""

    source: Place
    target: Place
    size: Dim


def emit_entry(
    module: Module,
    symbols: tuple[Symbol, ...],
    calls: Sequence[KernelCall],
    copies: Sequence[Copy],
    output_dims: Sequence[Dim],
) -> None:
    _emit_clock(module)
    _emit_shapes(module, symbols, output_dims)
    params = (
        f"ptr %{name}"
        for name in ["pool", "tensors", "dims", "weights", "arena", "scratch", "clocks"]
    )
    # Optimising this gains nothing, and takes time that grows faster than the number of calls.
    code = Function(module, f"i32 @tw_run({', '.join(params)}) noinline optnone")
    indices = load_dims(code, symbols, "%dims")
    buffers = code.alloca(f"[{max((len(c.buffers) for c in calls), default=0)} x ptr]")
    dims = code.alloca(f"[{len(symbols)} x i64]")

    def pointer(place: Place) -> str:
        if place.region == "tensors":
            return code.fresh(f"load ptr, ptr {code.element('%tensors', 'ptr', place.at)}")
        return code.fresh(f"getelementptr i8, ptr %{place.region}, i64 {place.at}")

    code.do("call void @tw_clock(ptr %clocks, i64 0)")
    for number, call in enumerate(calls, 1):
        for n, place in enumerate(call.buffers):
            code.do(f"store ptr {pointer(place)}, ptr {code.element(buffers, 'ptr', n)}")
        for n, symbol in enumerate(call.symbols):
            code.do(f"store {indices.emit(symbol)}, ptr {code.element(dims, 'i64', n)}")
        args = f"ptr %pool, ptr {buffers}, ptr {dims}, ptr %scratch"
        status = code.fresh(f"call i32 @{call.kernel}({args})")
        code.leave(code.fresh(f"icmp ne i32 {status}, 0"), f"ret i32 {number}")
        code.do(f"call void @tw_clock(ptr %clocks, i64 {number})")
    for copy in copies:
        ends = (f"ptr {pointer(place)}" for place in (copy.target, copy.source))
        code.call("void", "llvm.memcpy.p0.p0.i64", *ends, indices.emit(copy.size), "i1 false")
    code.finish("ret i32 0")


def _emit_clock(module: Module) -> None:
    code = Function(module, "internal void @tw_clock(ptr %clocks, i64 %number) noinline")
    with code.when(code.pure("icmp ne ptr %clocks, null")):
        place = code.element("%clocks", "{i64, i64}", "%number")
        code.call("i32", "clock_gettime", "i32 0", f"ptr {place}", pure=False)
    code.finish("ret void")


def _emit_shapes(module: Module, symbols: tuple[Symbol, ...], output_dims: Sequence[Dim]) -> None:
    """`tw_shapes(dims, sizes)` writes the dimensions of all outputs, one after another."""
    code = Function(module, "void @tw_shapes(ptr %dims, ptr %sizes)")
    indices = load_dims(code, symbols, "%dims")
    for n, dim in enumerate(output_dims):
        code.do(f"store {indices.emit(dim)}, ptr {code.element('%sizes', 'i64', n)}")
    code.finish("ret void")

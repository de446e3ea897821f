"""This module emits a lowered CPU kernel as `status kernel(pool, buffers, dims, scratch)`.

Each loop nest at the top becomes a function over a range of tasks, which the pool shares out.
Scratch memory is one shared part, followed by one part for each thread.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from tilewright.base.dtypes import BYTES
from tilewright.base.extensions import flag_of
from tilewright.codegen.checks import CheckedEmitter, define_report, poison
from tilewright.codegen.indices import Indices
from tilewright.codegen.statements import Emitter
from tilewright.codegen.support import run_in_parallel
from tilewright.codegen.text import Function, Module, Value
from tilewright.codegen.vector_math import expand_math
from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.loops import Alloc, Body, For, Kind, LoopFunc, Scope
from tilewright.ir.types import itemsize

ALIGNMENT = 64  # a cache line, and the widest vector
_FRAME = "{ptr, ptr, ptr, i32}"  # buffers, dims, scratch, status
_PARAMS = "ptr %pool", "ptr %buffers", "ptr %dims", "ptr %scratch"
_Offsets = dict[Scope, dict[Buffer, Dim]]


@dataclass(frozen=True)
class Scratch:
    symbols: tuple[Symbol, ...]  # the kernel's
    shared: Dim
    per_thread: Dim

    def at(self, dims: Sequence[Dim]) -> tuple[Dim, Dim]:
        """Return the shared bytes and those of each thread, given the kernel's sizes."""
        sizes = dict(zip(self.symbols, dims, strict=True))
        return ix.substitute(self.shared, sizes), ix.substitute(self.per_thread, sizes)

    def size(self, threads: int, dims: Sequence[int] = ()) -> int:
        shared, own = self.at(dims)
        return ix.upper(shared + own * threads)


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return size + -size % unit


def plan_scratch(func: LoopFunc) -> tuple[_Offsets, Scratch]:
    offsets: _Offsets = {Scope.SHARED: {}, Scope.THREAD: {}}
    sizes: dict[Scope, Dim] = dict.fromkeys(offsets, 0)
    for s in loops.statements(func.body):
        if isinstance(s, Alloc) and s.scope in offsets:
            offsets[s.scope][s.buffer] = sizes[s.scope]
            size = s.buffer.shape[0] * itemsize(s.buffer.dtype)
            sizes[s.scope] += ix.ceil_div(size, ALIGNMENT) * ALIGNMENT
    return offsets, Scratch(func.symbols, sizes[Scope.SHARED], sizes[Scope.THREAD])


def emit_kernel(module: Module, func: LoopFunc, name: str) -> Scratch:
    offsets, scratch = plan_scratch(func)
    # LLVM's optimiser gains a register tile nothing, unless it can take loads out of the loops:
    # those of zero points, or of indices from data.
    has_bytes = any(buffer.dtype in BYTES for buffer in func.params)
    has_lookups = any(map(expr.children, expr.loads(*loops.expressions(func.body))))
    module.needs_optimizing = has_bytes or has_lookups or not _has_register_tile(func)
    code = Function(module, f"i32 @{name}({', '.join(_PARAMS)}) noinline")
    frame = code.alloca(_FRAME)
    for field, value in enumerate(("ptr %buffers", "ptr %dims", "ptr %scratch", "i32 0")):
        code.do(f"store {value}, ptr {_field(code, frame, field)}")
    indices = load_dims(Indices(code), func.symbols, "%dims")
    if module.is_checked:
        _start_checking(code, func, indices, scratch)
    has_float16, has_fma = (
        not {name, "neon"}.isdisjoint(module.target.features) for name in ("f16c", "fma")
    )
    expand = partial(expand_math, has_float16=has_float16, has_fma=has_fma)
    for number, nest in enumerate(top_nests(loops.map_expressions(func.body, expand))):
        task = f"@{name}.{number}"
        _emit_task(module, func, nest, task, offsets, scratch)
        with _unless_in_place(code, func, func.reusable in _buffers_of(nest)):
            if isinstance(nest, For) and nest.kind is Kind.PARALLEL:
                run_in_parallel(code, task, frame, indices.emit(nest.extent))
            else:
                code.do(f"call void {task}(ptr {frame}, i64 0, i64 1, i64 0)")
    code.finish(f"ret i32 {code.fresh(f'load i32, ptr {_field(code, frame, 3)}')}")
    return scratch


def _buffers_of(nest: loops.Statement) -> set[Buffer]:
    return {load.buffer for load in expr.loads(*loops.expressions((nest,)))}


def _unless_in_place(code: Function, func: LoopFunc, applies: bool) -> AbstractContextManager[None]:
    """Open a branch, if it `applies`, that is skipped when the output has its input's memory."""
    if not applies or func.reusable is None:
        return nullcontext()
    ends = func.params.index(func.reusable), len(func.params) - 1
    source, target = (code.read("%buffers", "ptr", n) for n in ends)
    return code.when(code.pure(f"icmp ne ptr {source}, {target}"))


def _start_checking(code: Function, func: LoopFunc, indices: Indices, scratch: Scratch) -> None:
    """Poison the shared scratch memory and the outputs, which may hold stale data."""
    define_report(code.module)
    poison(code, "%scratch", indices.emit(scratch.shared))
    written = loops.stored_buffers(func.body)
    for n, buffer in enumerate(func.params):
        if buffer in written:
            pointer = code.read("%buffers", "ptr", n)
            with _unless_in_place(code, func, True):
                poison(code, pointer, indices.emit(buffer.shape[0] * itemsize(buffer.dtype)))


def emit_dispatch(module: Module, name: str, native: str, portable: str, extension: str) -> None:
    """Emit a kernel that calls `native` if the loader found its extension, and else `portable`."""
    code, flag = Function(module, f"i32 @{name}({', '.join(_PARAMS)})"), flag_of(extension)
    module.add(f"@{flag} = external global i8")
    with code.when(code.pure(f"icmp ne i8 {code.pure(f'load i8, ptr @{flag}')}, 0")):
        code.leave("true", f"ret i32 {code.call('i32', native, *_PARAMS, pure=False)}")
    status = code.fresh(f"call i32 @{portable}({', '.join(_PARAMS)})")
    code.finish(f"ret i32 {status}")


def _has_register_tile(func: LoopFunc) -> bool:
    """Return whether a kernel has a register tile, which LLVM is slow on and does not improve."""
    stores = (s for s in loops.statements(func.body) if isinstance(s, loops.Store))
    terms = (s.value for s in stores if s.combine == "add")
    return any(isinstance(e, expr.Op) and e.name == "mul" and len(set(e.args)) > 1 for e in terms)


def load_dims(indices: Indices, symbols: Sequence[Symbol], array: str) -> Indices:
    """Bind each symbol to its word of an array, and return `indices`."""
    for n, symbol in enumerate(symbols):
        indices.bind(symbol, Value(indices.math.code.read(array, "i64", n), "int64"))
    return indices


def _field(code: Function, frame: str, field: int) -> str:
    return code.pure(f"getelementptr {_FRAME}, ptr {frame}, i32 0, i32 {field}")


def top_nests(body: Body) -> Iterator[loops.Statement]:
    for s in body:
        if isinstance(s, Alloc) and s.scope is Scope.SHARED:
            yield from top_nests(s.body)
        else:
            yield s


def _emit_task(
    module: Module,
    func: LoopFunc,
    nest: loops.Statement,
    name: str,
    offsets: _Offsets,
    scratch: Scratch,
) -> None:
    """Emit a task, which unpacks the frame and calls the nest with `noalias` buffer arguments."""
    code = Function(module, f"internal void {name}(ptr %frame, i64 %begin, i64 %end, i64 %thread)")
    buffers, dims, shared = (
        code.pure(f"load ptr, ptr {_field(code, '%frame', n)}") for n in range(3)
    )
    pointers = {buffer: code.read(buffers, "ptr", n) for n, buffer in enumerate(func.params)}
    sizes = load_dims(Indices(code), func.symbols, dims)
    each = sizes.emit(scratch.per_thread).name
    own = code.element(shared, "i8", code.pure(f"mul i64 %thread, {each}"))
    for scope, base, start in ((Scope.SHARED, shared, 0), (Scope.THREAD, own, scratch.shared)):
        for buffer, at in offsets[scope].items():
            pointers[buffer] = code.element(base, "i8", sizes.emit(start + at).name)
    used = _buffers_of(nest)
    pointers = {buffer: pointer for buffer, pointer in pointers.items() if buffer in used}
    args = "".join(f", ptr {pointer}" for pointer in pointers.values())
    failed = code.fresh(f"call i1 {name}.loops(i64 %begin, i64 %end, ptr {dims}{args})")
    with code.when(failed):
        code.do(f"store atomic i32 1, ptr {_field(code, '%frame', 3)} monotonic, align 4")
    code.finish("ret void")
    _emit_nest(module, func, nest, f"{name}.loops", list(pointers))


def _emit_nest(
    module: Module, func: LoopFunc, nest: loops.Statement, name: str, buffers: list[Buffer]
) -> None:
    params = "".join(f", ptr noalias %buffer{n}" for n in range(len(buffers)))
    code = Function(module, f"internal i1 {name}(i64 %begin, i64 %end, ptr %dims{params}) noinline")
    emitter = (CheckedEmitter if module.is_checked else Emitter)(code, buffers, (nest,))
    load_dims(emitter.indices, func.symbols, "%dims")
    emitter.memory.padded.update(func.padded)
    emitter.fragments.configure((nest,))
    if isinstance(nest, For) and nest.kind is Kind.PARALLEL:
        with code.count("%begin", "%end") as counter:
            emitter.indices.bind(nest.var, Value(counter, "int64"))
            emitter.body(nest.body)
    else:
        emitter.body((nest,))
    emitter.fragments.release((nest,))
    code.finish(f"ret {emitter.has_failed()}")

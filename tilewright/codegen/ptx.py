"""A GPU kernel is PTX for its launches, and a host function that queues them.

That function is called as any kernel is, but with the device's queue in the place of the pool.
A launch takes a pointer for each buffer that it uses, the free dimensions, the address of a flag,
and the status to leave there if a check fails. All of these are 64 bits wide. Arguments beyond
PTX's limit go through a table in scratch memory, which small launches fill just before.
"""

import hashlib
from dataclasses import replace
from itertools import accumulate

from tilewright.base.target import Gpu
from tilewright.codegen.gpu_math import expand_gpu_math
from tilewright.codegen.indices import Indices
from tilewright.codegen.kernel import Scratch, aligned, load_dims, plan_scratch, top_nests
from tilewright.codegen.statements import Emitter
from tilewright.codegen.text import Function, Module, Value
from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer
from tilewright.ir.index import Dim
from tilewright.ir.loops import Alloc, For, LoopFunc, Scope
from tilewright.ir.types import itemsize

# Words of the queue. `queue.ll` lists them all.
WEIGHTS_AT, FLAG_AT, STATUS_AT, SLOTS_AT = 4, 5, 6, 8
_MOST_PARAMS = 512  # every driver takes 4 KiB of parameters
_BANKS_BYTES = 128  # one word in each bank of shared memory


def emit_gpu_kernel(host: Module, device: Module, func: LoopFunc, name: str) -> Scratch:
    offsets, scratch = plan_scratch(func)
    code = Function(host, f"i32 @{name}(ptr %queue, ptr %buffers, ptr %dims, ptr %scratch)")
    sizes = load_dims(Indices(code), func.symbols, "%dims")

    def in_scratch(offset: Dim) -> str:
        return code.pure(f"add i64 {base}, {sizes.emit(offset).name}")

    addresses = {buffer: code.read("%buffers", "i64", n) for n, buffer in enumerate(func.params)}
    base = code.pure("ptrtoint ptr %scratch to i64")
    addresses |= {buffer: in_scratch(offset) for buffer, offset in offsets[Scope.SHARED].items()}
    table_bytes = 0
    for n, launch in enumerate(top_nests(loops.map_expressions(func.body, expand_gpu_math))):
        assert isinstance(launch, For)
        (threads,) = launch.body
        assert isinstance(threads, For)
        used = {load.buffer for load in expr.loads(*loops.expressions(threads.body))}
        buffers = [buffer for buffer in addresses if buffer in used]
        args = [*(addresses[b] for b in buffers), *(sizes.emit(s).name for s in func.symbols)]
        args += code.read("%queue", "i64", FLAG_AT), code.read("%queue", "i64", STATUS_AT)
        args, spilled = _split(args)
        for start in range(0, len(spilled), _MOST_PARAMS - 1):
            part, filler = spilled[start : start + _MOST_PARAMS - 1], _number(name, n, start)
            _emit_filler(device, f"launch_{filler:x}", len(part))
            _enqueue(code, filler, 1, 1, [in_scratch(scratch.shared + 8 * start), *part])
        if spilled:
            args.append(in_scratch(scratch.shared))
            table_bytes = max(table_bytes, aligned(8 * len(spilled)))
        number = _number(name, n)
        _emit_launch(device, f"launch_{number:x}", func, launch, threads, buffers)
        _enqueue(code, number, sizes.emit(launch.extent).name, threads.extent, args)
    code.finish("ret i32 0")
    return replace(scratch, shared=scratch.shared + table_bytes)


def _number(*parts: object) -> int:
    """Return the number by which the queue knows a launch, among all those of a model."""
    return int(hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:15], 16)


def _split(args: list[str]) -> tuple[list[str], list[str]]:
    """Return the arguments that are passed directly, and those that go through the table."""
    if len(args) <= _MOST_PARAMS:
        return args, []
    return args[: _MOST_PARAMS - 1], args[_MOST_PARAMS - 1 :]  # the table's address takes one


def _enqueue(code: Function, number: int, blocks: object, threads: object, args: list[str]) -> None:
    words = [number, blocks, threads, len(args), *args]
    command = code.alloca(f"[{len(words)} x i64]")
    for at, each in enumerate(words):
        code.do(f"store i64 {each}, ptr {code.element(command, 'i64', at)}")
    given = "ptr %queue", f"ptr {command}", f"i64 {len(words)}"
    status = code.call("i32", "tw_queue_launch", *given, pure=False)
    code.leave(code.fresh(f"icmp ne i32 {status}, 0"), f"ret i32 {status}")


def _emit_filler(module: Module, name: str, count: int) -> None:
    """Emit a launch of one thread that stores its arguments in the table."""
    words = "".join(f", i64 %word{n}" for n in range(count))
    code = Function(module, f"ptx_kernel void @{name}(ptr %table{words})")
    for n in range(count):
        code.do(f"store i64 %word{n}, ptr {code.element('%table', 'i64', n)}")
    code.finish("ret void")


def _shared_memory(code: Function, launch: str, buffers: list[Buffer]) -> dict[Buffer, str]:
    """Declare a block's buffers. A size that the launch must request is put in their name."""
    gpu, sizes = code.module.target, (ix.upper(b.shape[0]) * itemsize(b.dtype) for b in buffers)
    assert isinstance(gpu, Gpu)
    *starts, size = accumulate((aligned(n, gpu.vector_bytes) for n in sizes), initial=0)
    if size > gpu.shared_bytes:
        name, kind = f"@{launch}_asks_{size}", "external addrspace(3) global [0 x i8]"
    else:
        name, kind = f"@{launch}_shared", f"internal addrspace(3) global [{size} x i8] poison"
    code.module.add(f"{name} = {kind}, align {_BANKS_BYTES}")
    base = code.pure(f"addrspacecast ptr addrspace(3) {name} to ptr")
    return {b: code.element(base, "i8", at) for b, at in zip(buffers, starts, strict=True)}


def _emit_launch(
    module: Module, name: str, func: LoopFunc, blocks: For, threads: For, buffers: list[Buffer]
) -> None:
    params = [f"ptr noalias %buffer{n}" for n in range(len(buffers))]
    params += [*(f"i64 %dim{n}" for n in range(len(func.symbols))), "ptr %flag", "i64 %status"]
    params, spilled = _split(params)
    params += ["ptr noalias %table"] if spilled else []
    bound = f'"nvvm.maxntid"="{threads.extent}"'
    if loops.instruction_of(threads.body):  # or `ptxas` would spill, to fit more blocks at a time
        bound += ' "nvvm.minctasm"="1"'
    code = Function(module, f"ptx_kernel void @{name}({', '.join(params)}) {bound}")
    for n, (kind, *_, value) in enumerate(map(str.split, spilled)):
        code.do(f"{value} = load {kind}, ptr {code.element('%table', 'i64', n)}")
    emitter = Emitter(code, buffers, threads.body)
    for n, symbol in enumerate(func.symbols):
        emitter.indices.bind(symbol, Value(f"%dim{n}", "int64"))
    for loop, register in ((blocks, "ctaid"), (threads, "tid")):
        own = Value(code.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x"), "uint32")
        emitter.indices.bind(loop.var, emitter.math.cast(own, "int64"))
    statements = loops.statements(threads.body)
    shared = [s.buffer for s in statements if isinstance(s, Alloc) and s.scope is Scope.BLOCK]
    emitter.memory.pointers.update(_shared_memory(code, name, shared))
    emitter.body(threads.body)
    with code.when(emitter.has_failed().name):
        code.do("store i64 %status, ptr %flag, align 8")
    code.finish("ret void")

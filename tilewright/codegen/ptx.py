"""A kernel for a GPU: PTX for its launches, and a host function that queues them.

That function is called as any kernel is, but with the device's queue in the place of the pool.
A launch takes a pointer for each buffer that it uses, the free dimensions, the address of a flag,
and the status to leave there if a check fails. All of these are 64 bits wide.
"""

import hashlib

from tilewright.codegen.kernel import Scratch, load_dims, plan_scratch, top_nests
from tilewright.codegen.statements import Emitter
from tilewright.codegen.text import Function, Module, Value, in_memory, scalar_type
from tilewright.codegen.vector_math import expand_math
from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer
from tilewright.ir.loops import Alloc, For, LoopFunc, Scope

# Words of the queue. `queue.ll` lists them all.
WEIGHTS_AT, FLAG_AT, STATUS_AT, SLOTS_AT = 4, 5, 6, 8


def emit_gpu_kernel(host: Module, device: Module, func: LoopFunc, name: str) -> Scratch:
    offsets, scratch = plan_scratch(func)
    code = Function(host, f"i32 @{name}(ptr %queue, ptr %buffers, ptr %dims, ptr %scratch)")
    sizes = load_dims(code, func.symbols, "%dims")

    def word(array: str, n: int) -> str:
        return code.pure(f"load i64, ptr {code.element(array, 'i64', n)}")

    addresses = {buffer: word("%buffers", n) for n, buffer in enumerate(func.params)}
    base = code.pure("ptrtoint ptr %scratch to i64")
    for buffer, offset in offsets[Scope.SHARED].items():
        addresses[buffer] = code.pure(f"add i64 {base}, {sizes.emit(offset).name}")
    for n, launch in enumerate(top_nests(loops.map_expressions(func.body, expand_math))):
        assert isinstance(launch, For)
        (threads,) = launch.body
        assert isinstance(threads, For)
        used = {load.buffer for load in expr.loads(*loops.expressions(threads.body))}
        buffers = [buffer for buffer in addresses if buffer in used]
        number = int(hashlib.sha256(f"{name} {n}".encode()).hexdigest()[:15], 16)
        _emit_launch(device, f"launch_{number:x}", func, launch, threads, buffers)
        args = [*map(addresses.get, buffers), *(sizes.emit(s).name for s in func.symbols)]
        args += word("%queue", FLAG_AT), word("%queue", STATUS_AT)
        words = [number, sizes.emit(launch.extent).name, threads.extent, len(args), *args]
        command = code.alloca(f"[{len(words)} x i64]")
        for at, each in enumerate(words):
            code.do(f"store i64 {each}, ptr {code.element(command, 'i64', at)}")
        given = "ptr %queue", f"ptr {command}", f"i64 {len(words)}"
        status = code.call("i32", "tw_queue_launch", *given, pure=False)
        code.leave(code.fresh(f"icmp ne i32 {status}, 0"), f"ret i32 {status}")
    code.finish("ret i32 0")
    return scratch


def _emit_launch(
    module: Module, name: str, func: LoopFunc, blocks: For, threads: For, buffers: list[Buffer]
) -> None:
    params = [f"ptr noalias %buffer{n}" for n in range(len(buffers))]
    params += [*(f"i64 %dim{n}" for n in range(len(func.symbols))), "ptr %flag", "i64 %status"]
    bound = f'"nvvm.maxntid"="{threads.extent}"'
    code = Function(module, f"ptx_kernel void @{name}({', '.join(params)}) {bound}")
    emitter = Emitter(code, failed=code.alloca("i1"))
    code.do(f"store i1 false, ptr {emitter.failed}")
    for n, symbol in enumerate(func.symbols):
        emitter.indices.bind(symbol, Value(f"%dim{n}", "int64"))
    for loop, register in ((blocks, "ctaid"), (threads, "tid")):
        own = Value(code.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x"), "uint32")
        emitter.indices.bind(loop.var, emitter.math.cast(own, "int64"))
    memory, statements = emitter.memory, list(loops.statements(threads.body))
    memory.pointers.update((buffer, f"%buffer{n}") for n, buffer in enumerate(buffers))
    written = {s.target.buffer for s in statements if isinstance(s, loops.Store)}
    memory.read_only.update(set(buffers) - written)
    shared = [s.buffer for s in statements if isinstance(s, Alloc) and s.scope is Scope.BLOCK]
    for n, buffer in enumerate(shared):
        kind = f"[{ix.upper(buffer.shape[0])} x {scalar_type(in_memory(buffer.dtype))}]"
        module.add(f"@{name}_{n} = internal addrspace(3) global {kind} poison, align 16")
        memory.pointers[buffer] = code.pure(f"addrspacecast ptr addrspace(3) @{name}_{n} to ptr")
    emitter.body(threads.body)
    with code.when(code.fresh(f"load i1, ptr {emitter.failed}")):
        code.do("store i64 %status, ptr %flag, align 8")
    code.finish("ret void")

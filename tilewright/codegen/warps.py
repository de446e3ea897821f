"""This module emits what feeds and runs a GPU's tensor cores: `cp.async`, `ldmatrix` and `mma`."""

from collections.abc import Callable

from tilewright.codegen.memory import Lanes, Memory
from tilewright.codegen.text import Value, scalar_type
from tilewright.ir import loops
from tilewright.ir.expr import Expr, Load

_GLOBAL, _SHARED = 1, 3  # LLVM's address spaces
_WORDS = 6  # a product's first operands are words of its factors, and the addends follow


def emit_for_warp(s: loops.WarpStatement, memory: Memory, value: Callable[[Expr], Value]) -> None:
    code, resolve = memory.code, memory.indices.resolve

    def pointer(load: Load, space: int) -> str:
        kind, generic = f"ptr addrspace({space})", memory.address(load.buffer, resolve(load.offset))
        return f"{kind} {code.pure(f'addrspacecast ptr {generic} to {kind}')}"

    def assign(target: Load, name: str, *args: object) -> None:
        """Store the four results of a call, which all threads of the warp must make together."""
        kind = f"{{{', '.join([scalar_type(target.dtype)] * 4)}}}"
        results = code.call(kind, f"llvm.{name}", *args, pure=False, attributes=" convergent")
        for n in range(4):
            each = Value(code.pure(f"extractvalue {kind} {results}, {n}"), target.dtype)
            memory.store(target.buffer, resolve(target.offset + n), each, Lanes())

    match s:
        case loops.AsyncCopy(target, source, condition):
            read = memory.math.select(value(condition), *(Value.of(n, "int32") for n in (16, 0)))
            ends = pointer(target, _SHARED), pointer(source, _GLOBAL)
            code.call("void", "llvm.nvvm.cp.async.cg.shared.global.16.s", *ends, read)
        case loops.CommitCopies():
            code.call("void", "llvm.nvvm.cp.async.commit.group")
        case loops.AwaitCopies(pending):
            code.call("void", "llvm.nvvm.cp.async.wait.group", f"i32 {pending}")
        case loops.LoadMatrices(target, row, is_transposed):
            name = f"nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * is_transposed}.b16.p3"
            assign(target, name, pointer(row, _SHARED))
        case loops.WarpMultiply(instruction, target, operands):
            kind = "<2 x half>" if instruction.left == "float16" else "i32"
            values = list(map(value, operands))
            words = (f"{kind} {code.pure(f'bitcast {x} to {kind}')}" for x in values[:_WORDS])
            assign(target, instruction.intrinsic, *words, *values[_WORDS:])

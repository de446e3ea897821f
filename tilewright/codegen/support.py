"""This module compiles the support code that is written in LLVM IR: thread pool, slots, queue."""

import functools
from importlib import resources

from tilewright.base.target import Target
from tilewright.codegen import machine
from tilewright.codegen.text import Function, Module, Value

_PAUSE = {"x86_64": ("llvm.x86.sse2.pause",), "aarch64": ("llvm.aarch64.isb", "i32 15")}
_PARALLEL_AT = 4  # the word of a pool that points to its `tw_parallel`


@functools.cache
def support_code(target: Target) -> bytes:
    return machine.object_code(support_module(target))


def support_module(target: Target) -> Module:
    """Return the support code as a module of its own, since it is the same for every model."""
    module = Module(target)
    for name in ("pool.ll", "slots.ll", "queue.ll"):
        module.add(resources.files(__package__).joinpath(name).read_text())
    code = Function(module, "internal void @tw_pause()")
    code.call("void", *_PAUSE[target.arch])
    code.finish("ret void")
    return module


def run_in_parallel(code: Function, task: str, frame: str, count: Value) -> None:
    """Emit a call through the pool's own function, so that one pool serves every loaded model."""
    function = code.read("%pool", "ptr", _PARALLEL_AT)
    code.do(f"call void {function}(ptr %pool, ptr {task}, ptr {frame}, {count})")

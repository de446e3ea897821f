"""The support code that is written in LLVM's own language: thread pool, slots and queue."""

import functools
from importlib import resources

from tilewright.codegen import machine
from tilewright.codegen.text import Function, Module, Value
from tilewright.target import Target

_PAUSE = {"x86_64": ("llvm.x86.sse2.pause",), "aarch64": ("llvm.aarch64.isb", "i32 15")}
_PARALLEL_AT = 4  # the word of a pool that points to its `tw_parallel`


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


@functools.cache
def support_code(target: Target) -> bytes:
    """An object file of its own, since it is the same for every model."""
    module = Module(target)
    module.add(_source("pool.ll"))
    code = Function(module, "internal void @tw_pause()")
    code.call("void", *_PAUSE[target.arch])
    code.finish("ret void")
    private_anonymous_unreserved = 0x1042 if "darwin" in target.triple else 0x4022
    module.add(_source("slots.ll").replace("MAP_FLAGS", str(private_anonymous_unreserved)))
    module.add(_source("queue.ll"))
    return machine.object_code(module)


def run_in_parallel(code: Function, task: str, frame: str, count: Value) -> None:
    """Through the pool's own code, so that one pool can serve every model in a process."""
    function = code.pure(f"load ptr, ptr {code.element('%pool', 'ptr', _PARALLEL_AT)}")
    code.do(f"call void {function}(ptr %pool, ptr {task}, ptr {frame}, {count})")

"""Adds the thread pool, which is written in `pool.ll`, to a module."""

from importlib import resources

from tilewright.codegen.text import Function, Module

_PAUSE = {"x86_64": ("llvm.x86.sse2.pause",), "aarch64": ("llvm.aarch64.isb", "i32 15")}


def emit_pool(module: Module) -> None:
    module.add(resources.files(__package__).joinpath("pool.ll").read_text())
    code = Function(module, "internal void @tw_pause()")
    code.call("void", *_PAUSE[module.target.arch])
    code.finish("ret void")


def declare_pool(module: Module) -> None:
    """For a kernel that is compiled alone, and linked to a pool that is already loaded."""
    module.add("declare void @tw_parallel(ptr, ptr, ptr, i64)")

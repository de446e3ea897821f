"""This module runs LLVM, to turn the text of a module into an object file or assembly."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm

from tilewright.base.target import Target
from tilewright.codegen.text import Module


def object_code(module: Module) -> bytes:
    with _optimized(module) as parsed:
        return bytes(_machine(module.target, module.is_checked).emit_object(parsed))


def assembly(module: Module) -> str:
    with _optimized(module) as parsed:
        return str(_machine(module.target, module.is_checked).emit_assembly(parsed))


@functools.cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # In LLVM 22 this pass aborts the process on a shuffle of a select with a scalar condition.
    llvm.set_option("tilewright", "--disable-vector-combine")


@functools.cache
def _machine(target: Target, is_checked: bool) -> Any:
    """Return LLVM's code generator. It does not optimise checked kernels, which takes minutes."""
    _start_llvm()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.level, opt=0 if is_checked else 3, reloc="pic", codemodel="small"
    )


@contextlib.contextmanager
def _optimized(module: Module) -> Iterator[Any]:
    # The global context would keep every constant for ever.
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        machine = _machine(module.target, module.is_checked)
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        # The schedule has already decided on unrolling and vectors.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with options, llvm.create_pass_builder(machine, options) as builder:
            in_full = module.needs_optimizing and not module.is_checked
            passes = builder.getModulePassManager() if in_full else _minimal_passes()
            passes.run(parsed, builder)
            # close() frees nothing in llvmlite 0.50, which leaks 70 KB for each module.
            llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
            passes.detach()
        yield parsed


def _minimal_passes() -> Any:
    """Return passes that only promote stack values to registers, in under half of LLVM's time."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    return passes

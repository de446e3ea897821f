"""Prints a model, or one of its tasks, at any stage after the passes."""

from tilewright.base.files import PathLike
from tilewright.codegen import machine
from tilewright.compiler.assembly.assemble import Assembly
from tilewright.compiler.building import stored_knobs
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import find_task
from tilewright.ir.printer import format_loops, format_module, format_prim_func


def listing(compilation: Compilation, stage: str, name: str | None, db: PathLike | None) -> str:
    """Return the text at a stage (fused, loops, llvm or asm), of all tasks or the one named."""
    tasks = compilation.tasks if name is None else [find_task(compilation.tasks, name)]
    if stage == "fused":
        return format_prim_func(tasks[0].func, name) if name else format_module(compilation.fused)
    knobs = stored_knobs(compilation, db)
    loops = {task: task.lower(knobs.get(task, {})) for task in tasks}
    if stage == "loops":
        return "\n\n".join(format_loops(loops[task], task.name) for task in tasks)
    codes = [t.backend.emit(loops[t], t.backend.symbol(t.func))[0][-1] for t in tasks]
    if name is None:
        codes.append(Assembly(compilation.fused, tasks, knobs, compilation.settings).code)
    return "\n".join(map(str if stage == "llvm" else machine.assembly, codes))

"""A model as text, at any stage of its compilation."""

from tilewright.codegen import machine
from tilewright.compiler.building import assemble, schedule_task, stored_knobs
from tilewright.compiler.single import kernel_modules, symbol_of
from tilewright.errors import TilewrightError
from tilewright.files import PathLike
from tilewright.ir import IRModule
from tilewright.ir.printer import format_loops, format_module, format_prim_func
from tilewright.schedule.lower import lower
from tilewright.settings import Settings
from tilewright.tasks import extract_tasks, find_task
from tilewright.transform.pipeline import optimize


def listing(
    module: IRModule, stage: str, name: str | None, settings: Settings, db: PathLike | None
) -> str:
    """`stage` is graph, fused, loops, llvm or asm. `name` picks one task."""
    if stage == "graph":
        if name is not None:
            raise TilewrightError("The imported graph has no tasks yet. Use --stage fused.")
        return format_module(module)
    fused = optimize(module, settings)
    tasks = extract_tasks(fused)
    if name is not None:
        tasks = [find_task(tasks, name)]
    if stage == "fused":
        return format_prim_func(tasks[0].func, name) if name else format_module(fused)
    knobs = stored_knobs(db, tasks, settings).knobs
    loops = (lower(schedule_task(task, knobs.get(task, {}), settings)) for task in tasks)
    if stage == "loops":
        return "\n\n".join(map(format_loops, loops, (task.name for task in tasks)))
    codes = []
    for task, func in zip(tasks, loops, strict=True):
        target = task.own(settings).target
        codes.append(kernel_modules(func, symbol_of(task.func, target), target)[0][-1])
    if name is None:
        codes.append(assemble(fused, tasks, knobs, settings).code)
    return "\n".join(map(str if stage == "llvm" else machine.assembly, codes))

"""`build`: the passes, then a schedule for each kernel, then the model."""

import logging
import warnings
from collections.abc import Container, Mapping, Sequence

from tilewright.compiler.assemble import Assembly
from tilewright.compiler.choices import Choices, best_knobs
from tilewright.compiler.single import Compiled, compile_kernel
from tilewright.database.store import Database
from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.files import PathLike
from tilewright.ir import IRModule
from tilewright.ir.structure import gpu_obstacle
from tilewright.runtime.cuda import UNTRIED
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs, Space, replaying
from tilewright.schedule.lower import AnySchedule
from tilewright.settings import Settings
from tilewright.tasks import Task, extract_tasks
from tilewright.transform.pipeline import optimize

_log = logging.getLogger(__name__)


def build(
    module: IRModule,
    *,
    db: PathLike | None = None,
    threads: int | None = None,
    target: str = "host",
    math: str = "fast",
    strict: bool = False,
    place: Mapping[str, str] | None = None,
) -> Model:
    """Compile a module from the best records in `db`, or without one from analytic defaults.

    A kernel with no record for this many threads is a warning, or with `strict` an error.
    `place` puts nodes, by name or operator type, on "cpu" or "cuda".
    """
    settings = Settings.of(target, threads, math, place)
    fused = optimize(module, settings)
    tasks = extract_tasks(fused)
    say_what_stays_on_the_cpu(tasks, settings)
    knobs, tuned = stored_knobs(db, tasks, settings, strict)
    return Model(assemble(fused, tasks, knobs, settings, tuned).artifact())


def say_what_stays_on_the_cpu(tasks: Sequence[Task], settings: Settings) -> None:
    if settings.gpu:
        _log.warning(UNTRIED)
        if stuck := [f"{t.name} ({why})" for t in tasks if (why := gpu_obstacle(t.func))]:
            message = f"These kernels have no GPU rule, and run on the CPU: {', '.join(stuck)}."
            warnings.warn(message, TilewrightWarning, stacklevel=3)


def stored_knobs(
    db: PathLike | None, tasks: Sequence[Task], settings: Settings, strict: bool = False
) -> Choices:
    if db is not None:
        with Database(db) as database:
            return best_knobs(database, tasks, settings, strict)
    if strict:
        raise TilewrightError("A strict build needs tuning records. Add --from-db, or pass db=.")
    _log.info("Using default schedules. For tuned ones, run `tune` and add --from-db.")
    return Choices({}, ())


def schedule_task(task: Task, knobs: Knobs, settings: Settings) -> AnySchedule:
    return task.rule.apply(task.func, Space(task.own(settings), replaying(knobs)))


def compile_task(task: Task, knobs: Knobs, settings: Settings) -> Compiled:
    return compile_kernel(schedule_task(task, knobs, settings), task.own(settings).target)


def assemble(
    fused: IRModule,
    tasks: Sequence[Task],
    knobs: Mapping[Task, Knobs],
    settings: Settings,
    tuned: Container[Task] | None = None,
) -> Assembly:
    """Unless `tuned` says otherwise, every task that has knobs counts as tuned."""
    kernels = {task: compile_task(task, knobs.get(task, {}), settings) for task in tasks}
    return Assembly(fused, kernels, settings, knobs if tuned is None else tuned)

"""Compiles kernels by way of the cache, and on all cores when many are missing from it."""

import contextlib
import operator
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tilewright.backend import Backend
from tilewright.backend.kernel import Kernel
from tilewright.base.deadline import check_deadline
from tilewright.base.garbage import collecting_seldom
from tilewright.base.progress import announce
from tilewright.base.workers import Workers, worker_count
from tilewright.compiler import cache
from tilewright.compiler.tasks.extraction import Task
from tilewright.ir import PrimFunc
from tilewright.schedule.knobs import Knobs

_SECONDS_PER_PROCESS = 0.5  # of work that is left; starting a process takes about as long
COMPILE_TIMEOUT = 120.0  # seconds, which only a hang should exceed


def compile_job(task: Task, knobs: Knobs, portable: bool = False) -> Callable[[], Kernel]:
    """Return a call that any process can make to compile a task, given all of its knobs."""
    return partial(_compiled, _key(task, knobs, portable), task.backend, portable, task.func, knobs)


def compile_kernels(
    tasks: Sequence[Task], knobs: Mapping[Task, Knobs], portable: bool = False
) -> dict[Task, Kernel]:
    """Compile each task, or its `portable` form, with its knobs or else with its defaults."""
    chosen = {task: task.replay(knobs.get(task, {}))[1].chosen for task in tasks}
    kernels = {task: cache.load(_key(task, chosen[task], portable)) for task in tasks}
    missing = deque(task for task in tasks if kernels[task] is None)
    if missing:
        announce("compiling kernels", lambda: sum(map(bool, kernels.values())), len(tasks))

    def compile_next(run: Callable[[Callable[[], Kernel]], object]) -> None:
        with contextlib.suppress(IndexError):  # another thread has taken the last
            task = missing.popleft()
            kernels[task] = run(compile_job(task, chosen[task], portable))

    def in_another_process() -> None:
        with Workers(1) as workers:
            while missing:
                compile_next(lambda job: workers.map([job], COMPILE_TIMEOUT)[0])

    # LLVM holds one lock for a whole process, so threads alone would gain nothing.
    with ThreadPoolExecutor(worker_count()) as threads:
        start, count, processes = time.perf_counter(), len(missing), 1
        try:
            while missing:
                check_deadline()
                compile_next(operator.call)
                left = len(missing) * (time.perf_counter() - start) / (count - len(missing))
                while processes < min(worker_count(), left // _SECONDS_PER_PROCESS):
                    threads.submit(in_another_process)
                    processes += 1
        finally:
            missing.clear()
    # What failed elsewhere is compiled here, where a real error is raised as itself.
    failed = (task for task in tasks if not isinstance(kernels[task], Kernel))
    return kernels | {task: compile_job(task, chosen[task], portable)() for task in failed}


def _key(task: Task, knobs: Knobs, portable: bool) -> str:
    return cache.key_of(task.key, task.backend.settings, sorted(knobs.items()), portable)


@collecting_seldom()
def _compiled(key: str, backend: Backend, portable: bool, func: PrimFunc, knobs: Knobs) -> Kernel:
    compile_form = backend.compile_portable if portable else backend.compile
    return cache.memoized(key, partial(compile_form, func, knobs))

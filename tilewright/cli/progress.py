"""Shows how tuning is going: a live view on a terminal, and plain lines elsewhere."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar

from tilewright.base.units import format_duration, format_ms
from tilewright.cli.terminal import err, plain, table
from tilewright.tuner.progress import Progress
from tilewright.tuner.search.state import TaskState

_REDRAW, _NEW_LINE = 0.25, 10.0  # seconds between updates: smooth on a terminal, short in a log
_MOST_ROWS, _LEAST_SHARE = 10, 0.005  # of the slowest tasks, and of all tasks' time


@contextlib.contextmanager
def watching() -> Iterator[Callable[[Progress], None]]:
    began, shown_at, stage, states = 0.0, 0.0, "", list[TaskState]()
    # No refresh thread: drawing must never compete with a measurement.
    live = Live(console=err, auto_refresh=False, transient=True) if err.is_interactive else None

    def end_stage() -> None:
        if live and stage:
            err.print(plain(f"{format_duration(began):>6}  {stage}", "dim"))

    def watch(progress: Progress) -> None:
        nonlocal began, shown_at, stage
        states[:] = progress.states or states
        if is_new := progress.stage != stage:
            end_stage()
            began, stage = progress.budget.elapsed, progress.stage
        # A stage's named parts are few and long, so the live view shows each as it begins.
        pause = _NEW_LINE if live is None else 0 if progress.part else _REDRAW
        if is_new or time.monotonic() - shown_at >= pause:
            shown_at = time.monotonic()
            if live:
                live.update(_view(progress), refresh=True)
            else:
                err.print(plain(_status(progress)), soft_wrap=True)

    with live or contextlib.nullcontext():
        yield watch
        end_stage()
    for part in _slowest(states):
        err.print(part)


def _status(progress: Progress) -> str:
    budget, parts = progress.budget, list[str]()
    if states := progress.states:
        parts += [f"{budget.used}{f' of {budget.trials}' * (budget.trials < math.inf)} trials"]
        parts += [f"{failed} failed"] if (failed := sum(len(s.failures) for s in states)) else []
        parts += [f"kernels alone sum to {1e3 * s:.2f} ms"] if (s := progress.kernel_sum) else []
        left = budget.search_time_left
        parts += [f"{format_duration(left)} left"] if 0 < left < math.inf else []
    elif progress.total or progress.done:
        parts += [f"{progress.done + 1}{f' of {progress.total}' * bool(progress.total)}"]
    parts += [progress.part] * bool(progress.part)
    details = f": {', '.join(parts)}" * bool(parts)
    return f"{format_duration(budget.elapsed):>6}  {progress.stage}{details}"


def _slowest(states: Sequence[TaskState]) -> list[RenderableType]:
    """Return a table of the timed tasks that take the longest, and a line on the rest."""
    usual = (state for state in states if state.share == 1 and state.best_seconds)
    seconds = {state: state.expected_seconds * state.calls for state in usual}
    least = _LEAST_SHARE * sum(seconds.values())
    ranked = sorted((s for s in seconds if seconds[s] >= least), key=lambda s: -seconds[s])
    del ranked[_MOST_ROWS:]

    def row(state: TaskState) -> tuple[object, ...]:
        counts = f"{state.calls:.3g}", len(state.search.seen)
        return state.task.name, *counts, format_ms(1e3 * state.expected_seconds), state.shapes

    if not ranked:
        return []
    parts: list[RenderableType]
    parts = [table(("task", ">calls", ">trials", ">best", "shapes"), map(row, ranked))]
    if others := len(states) - len(ranked):
        untimed = sum(state.best_seconds is None for state in states)
        parts += [plain(f"and {others} more task(s){f', {untimed} untimed' * bool(untimed)}")]
    return parts


def _view(progress: Progress) -> Group:
    parts = [*_slowest(progress.states), plain(_status(progress))]
    if progress.states or progress.total:
        done = progress.budget.share_spent if progress.states else progress.done / progress.total
        parts.append(ProgressBar(1, done, width=60))
    return Group(*parts)

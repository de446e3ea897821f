"""Shows how tuning is going: a live table on a terminal, and plain lines elsewhere."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar

from tilewright.base.units import format_duration
from tilewright.cli.terminal import err, plain, table
from tilewright.tuner.search.state import TaskState
from tilewright.tuner.tuning import Progress

_REDRAW, _NEW_LINE = 0.25, 10.0  # seconds between updates: smooth on a terminal, short in a log


@contextlib.contextmanager
def watching() -> Iterator[Callable[[Progress], None]]:
    shown_at, shown_phase = -math.inf, ""
    last: Progress | None = None
    # No refresh thread: drawing must never compete with a measurement.
    live = Live(console=err, auto_refresh=False) if err.is_interactive else None

    def watch(progress: Progress) -> None:
        nonlocal shown_at, shown_phase, last
        last = progress if progress.states else last
        due = time.monotonic() - shown_at > (_REDRAW if live else _NEW_LINE)
        if due or progress.phase != shown_phase:
            shown_at, shown_phase = time.monotonic(), progress.phase
            if live:
                live.update(_panel(progress), refresh=True)
            else:
                err.print(plain(_status(progress)), soft_wrap=True)

    with live or contextlib.nullcontext():
        yield watch
    if last and not live:
        for name, calls, trials, best, _ in map(_row, last.states):
            line = f"{name}: best {best} ms, {calls} calls, {trials} trials"
            err.print(plain(line), soft_wrap=True)


def _status(progress: Progress) -> str:
    budget, seconds = progress.budget, progress.kernel_sum
    parts = [f"{budget.used}{f'/{budget.trials}' if budget.trials < math.inf else ''} trials"]
    parts += [f"{progress.failed} failed"] * bool(progress.failed)
    parts += [f"kernels alone sum to {1e3 * seconds:.2f} ms"] if seconds else []
    left = budget.seconds_left if progress.phase == "searching" else 0
    parts += [f"{format_duration(left)} left"] if 0 < left < math.inf else []
    return f"{progress.phase}: {', '.join(parts)}"


def _row(state: TaskState) -> tuple[object, ...]:
    task, best = state.task, state.best_seconds
    shown = "-" if best is None else f"{1e3 * best:.3f}"
    return task.name, task.calls, len(state.search.seen), shown, task.signature


def _panel(progress: Progress) -> Group:
    ranked = sorted(progress.states, key=lambda s: -(s.best_seconds or 0) * s.calls * s.share)
    rows = map(_row, ranked[: max(err.height - 5, 3)])
    budget = progress.budget
    done = max(budget.used / budget.trials, budget.elapsed / budget.seconds)
    return Group(
        table(("task", ">calls", ">trials", ">best ms", "shapes"), rows),
        ProgressBar(1, min(done, 1), width=60),
        plain(f"\n{_status(progress)}"),
    )

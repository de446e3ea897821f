"""Shows how tuning is going: a live table on a terminal, and plain lines elsewhere."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar

from tilewright.cli.terminal import err, plain, table
from tilewright.tuner.contest import Contest
from tilewright.tuner.tuning import Progress
from tilewright.units import format_duration

_REDRAW, _NEW_LINE = 0.25, 10.0  # seconds


@contextlib.contextmanager
def watching() -> Iterator[Callable[[Progress], None]]:
    shown_at, shown_phase = -math.inf, ""
    last: Progress | None = None
    # No refresh thread: drawing must never compete with a measurement.
    live = Live(console=err, auto_refresh=False) if err.is_interactive else None

    def watch(progress: Progress) -> None:
        nonlocal shown_at, shown_phase, last
        last = progress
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
        for name, calls, trials, best, _ in map(_row, last.contests):
            err.print(
                plain(f"{name}: best {best} ms, {calls} calls, {trials} trials"), soft_wrap=True
            )


def _status(progress: Progress) -> str:
    budget, estimate = progress.budget, progress.estimate
    parts = [f"{budget.used}{f'/{budget.trials}' if budget.trials < math.inf else ''} trials"]
    parts += [f"{progress.failed} failed"] * bool(progress.failed)
    parts += [f"model about {1e3 * estimate:.2f} ms"] if estimate else []
    left = budget.seconds_left if progress.phase == "searching" else 0
    parts += [f"{format_duration(left)} left"] if 0 < left < math.inf else []
    return f"{progress.phase}: {', '.join(parts)}"


def _row(contest: Contest) -> tuple[object, ...]:
    task, best = contest.task, contest.best_seconds
    shown = "-" if best is None else f"{1e3 * best:.3f}"
    return task.name, task.calls, len(contest.search.seen), shown, task.signature


def _panel(progress: Progress) -> Group:
    ranked = sorted(progress.contests, key=lambda c: -(c.best_seconds or 0) * c.task.calls)
    rows = map(_row, ranked[: max(err.height - 5, 3)])
    budget = progress.budget
    done = max(budget.used / budget.trials, budget.elapsed / budget.seconds)
    return Group(
        table(("task", ">calls", ">trials", ">best ms", "shapes"), rows),
        ProgressBar(1, min(done, 1), width=60),
        plain(f"\n{_status(progress)}"),
    )

"""Shows on a terminal what a long compilation is doing, in one line that is erased at the end.

The compiler only announces its phases. A thread draws them, and imports Rich once there is a need.
"""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tilewright.errors import escape_controls, one_line

_QUIET_SECONDS = 2.0  # a compilation that ends sooner shows nothing
_REDRAW_SECONDS = 0.1

# The phases so far of the compilation that this thread shows, if it shows one.
_phases: ContextVar[list[Callable[[], str]] | None] = ContextVar("phases", default=None)


def announce(phase: str, done: Callable[[], int] | None = None, total: int = 0) -> None:
    """Name the phase that begins now. Another thread may call `done` to count its parts."""
    if phases := _phases.get():
        phases.append(lambda: f"{phase} ({done()} of {total})" if done else phase)


@contextlib.contextmanager
def showing(title: str) -> Iterator[None]:
    """Show the phases that are announced in the block, if it is slow and stderr is a terminal."""
    try:
        is_terminal = sys.stderr.isatty()
    except (AttributeError, ValueError):  # a service may have removed or closed it
        is_terminal = False
    if not is_terminal:
        yield
        return
    phases: list[Callable[[], str]] = [lambda: "starting"]
    token, ended = _phases.set(phases), threading.Event()
    thread = threading.Thread(target=_draw, args=(title, phases, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        _phases.reset(token)


def _draw(title: str, phases: list[Callable[[], str]], ended: threading.Event) -> None:
    if ended.wait(_QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.control import Control
    from rich.segment import ControlType
    from rich.text import Text

    # Rich's `Live` would replace the program's streams, and a killed process would leave the cursor
    # hidden. Here the cursor waits at the start of the line, so other output overwrites it.
    console, erase = Console(file=sys.stderr), Control((ControlType.ERASE_IN_LINE, 2))
    if not console.is_interactive:
        return
    title = escape_controls(one_line(title))
    with contextlib.suppress(OSError, ValueError):  # the terminal has gone
        for spinner in itertools.cycle("|/-\\"):
            line = Text(f"{spinner} Tilewright: {phases[-1]()}, for {title}")
            line.truncate(console.width - 1, overflow="crop")
            with console:
                console.control(erase)
                console.print(line, end="")
                console.control(Control(ControlType.CARRIAGE_RETURN))
            if ended.wait(_REDRAW_SECONDS):
                break
        console.control(erase)

"""Asks a database what was tuned, and caches each answer until the database is written to."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tilewright.base.files import PathLike, default_database
from tilewright.compiler import cache

if TYPE_CHECKING:
    from tilewright.compiler.tasks.extraction import Task
    from tilewright.database.records import ModelEntry
    from tilewright.database.store import Database
    from tilewright.schedule.knobs import Knobs

T = TypeVar("T")

_CLOCK_TICK = 2.0  # seconds, within which a file system may give two writes the same time
_log = logging.getLogger(__name__)


class Records:
    def __init__(self, given: PathLike | None) -> None:
        """Use the database that was named, or else the default one if that exists."""
        self._name: str | None = os.fspath(given or default_database())
        if "://" not in self._name:
            self._name = None
            with contextlib.suppress(FileNotFoundError):  # the current folder has been deleted
                path = Path(given or default_database()).expanduser().absolute()
                self._name = str(path) if given or path.is_file() else None

    def models(self) -> list["ModelEntry"]:
        if self._name is None:
            return []
        return _answer(self._name, "models", lambda database: database.models())

    def knobs(self, key: str, tasks: Callable[[], Sequence["Task"]]) -> dict[int, "Knobs"]:
        """Return the knobs of the tasks that have records, by position. `key` names the tasks."""

        def ask(database: "Database") -> dict[int, "Knobs"]:
            from tilewright.compiler.tasks.records import recorded_knobs

            found = recorded_knobs(database, own := tasks())
            return {n: dict(sorted(found[t].items())) for n, t in enumerate(own) if t in found}

        # The file may have been deleted since a session opened, which must not stop the session.
        if self._name is None or not ("://" in self._name or Path(self._name).exists()):
            return {}
        return _answer(self._name, key, ask)


def _answer(name: str, question: str, ask: Callable[["Database"], T]) -> T:
    key, stamp = cache.key_of("answer", name, question), _stamp(name)
    last: tuple[object, T] | None = cache.load(key)
    if last and stamp and last[0] == stamp:
        return last[1]
    from tilewright.database.connection import Unavailable
    from tilewright.database.store import Database  # slow to import

    try:
        with Database(name) as database:
            answer = ask(database)
    except Unavailable as error:
        if last is None:
            raise
        _log.warning("%s Until then, sessions use the records that they last found.", error)
        return last[1]
    cache.store(key, (stamp, answer))
    return answer


def _stamp(name: str) -> object:
    """Return a stamp of a database's files that any write will change, or None if there is none.

    The file is not opened, since closing it would drop this process's SQLite locks.
    """
    statuses = []
    for path in () if "://" in name else (name, f"{os.path.realpath(name)}-wal"):
        with contextlib.suppress(OSError):
            statuses.append(Path(path).stat())
    if any(time.time() - status.st_ctime < _CLOCK_TICK for status in statuses):
        return None
    return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]

"""Stores trials without ever waiting for the database.

During an outage, trials go to a spare SQLite file, which is merged in when the database is back.
If tuning ends first, the file is left for `db merge`.
"""

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from tilewright.database.connection import Unavailable
from tilewright.database.records import Machine, Record, TaskEntry
from tilewright.database.store import Database, insert_new, insert_trial
from tilewright.database.transfer import contents, merge_rows
from tilewright.errors import TilewrightWarning

PAUSE = 20.0  # seconds between attempts, each of which may have to time out
_log = logging.getLogger(__name__)


class Outbox:
    def __init__(self, database: Database, tasks: Mapping[Machine, Sequence[TaskEntry]]) -> None:
        self._database, self._tasks = database, tasks
        self._spare: Database | None = None
        self._next_attempt = 0.0
        self._register(database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if (spare := self._spare) and not failure:
                merge_rows(self._database, lambda: contents(spare))
                self._discard_spare()
        finally:
            if self._spare:
                self._spare.close()
                warnings.warn(
                    f"Some trials have not reached {self._database.name}. To add them, run this "
                    f"with the same --db: tilewright db merge {self._spare.name}",
                    TilewrightWarning,
                    stacklevel=2,
                )

    def add(self, machine: Machine, record: Record) -> None:
        if time.monotonic() >= self._next_attempt:
            try:
                return self._deliver(machine, record)
            except Unavailable as error:
                self._next_attempt = time.monotonic() + PAUSE
                self._spare = self._spare or self._open_spare(error)
        assert self._spare is not None
        return self._spare.add(machine, record)

    def _register(self, database: Database) -> None:
        for machine, tasks in self._tasks.items():
            database.register(machine, tasks)

    def _deliver(self, machine: Machine, record: Record) -> None:
        with self._database.transaction(writes=True) as connection:
            for table, row in contents(self._spare) if self._spare else ():
                insert_new(connection, table, row)
            insert_trial(connection, machine, record)
        self._discard_spare()

    def _open_spare(self, cause: Unavailable) -> Database:
        handle, path = tempfile.mkstemp(prefix="tilewright-unsaved-", suffix=".db")
        os.close(handle)
        spare = Database(path, create=True)
        self._register(spare)
        _log.info("%s Tuning goes on, and its trials wait in %s.", cause, path)
        return spare

    def _discard_spare(self) -> None:
        if spare := self._spare:
            self._spare = None
            spare.close()
            Path(spare.name).unlink()
            _log.info("The database is back, and has every trial.")

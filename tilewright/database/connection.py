"""Opens a database, checks that it is Tilewright's, upgrades it, and retries through outages."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, TypeVar

import sqlalchemy as sa
import tenacity

from tilewright.base.files import PathLike
from tilewright.database import engines
from tilewright.database.tables import REVISION, VERSION_TABLE, metadata
from tilewright.errors import TilewrightError

T = TypeVar("T")

RETRY_SECONDS = 120.0  # for an unavailable database, long enough for a server to restart
_log = logging.getLogger(__name__)


class Unavailable(TilewrightError):
    """The database cannot be used now, and may be later."""


class Connection:
    def __init__(self, location: PathLike, create: bool = False, upgrade: bool = False) -> None:
        """Open a database. Without `create` or `upgrade`, only a copy of an old file changes."""
        self._copy: tempfile.TemporaryDirectory[str] | None = None
        self._engine, self.name = engines.open_engine(location)
        self.file = engines.file_of(self._engine)
        if self.file and not create and not self.file.exists():
            raise TilewrightError(
                f"There is no database at {self.name}. Run `tune` first, or name one with --db."
            )
        try:
            self._prepare(create, upgrade)  # not retried: a wrong password should fail at once
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()
        if self._copy:
            self._copy.cleanup()

    def transact(self, work: Callable[[sa.Connection], T], writes: bool = False) -> T:
        """Do `work` in one transaction. Writers take turns.

        After a lost connection `work` is retried, though it may have been committed. So it must be
        idempotent: choose the rows' ids beforehand, and add them with `insert_new`.
        """

        def note(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 2:  # the first failure may be only a stale connection
                _log.info("Waiting up to %.0f s for the database %s.", RETRY_SECONDS, self.name)

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=tenacity.wait_exponential(0.05, max=5),
            stop=tenacity.stop_after_delay(RETRY_SECONDS),
            before_sleep=note,
            reraise=True,
        )
        def attempt() -> T:
            with self.transaction(writes) as connection:
                return work(connection)

        return attempt()

    @contextlib.contextmanager
    def transaction(self, writes: bool = False) -> Iterator[sa.Connection]:
        """Open a transaction that is not retried."""
        with self._explaining("write" if writes else "read"), self._engine.begin() as connection:
            engines.begin(connection, writes)
            yield connection

    def compact(self) -> None:
        """Reclaim the space of deleted rows in a file. PostgreSQL does that by itself."""
        if self.file:
            with self._explaining("compact"), self._engine.connect() as connection:
                connection.exec_driver_sql("VACUUM")

    @contextlib.contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).partition("\n")[0].rstrip(".")
            if self.file and "not a database" in cause:
                raise self._not_ours() from error
            remedy = (
                "Check the path, that the file and its folder are writable, and the free space"
                if self.file
                else "Check the URL, the user's rights, and that the server is up and has room"
            )
            raise (Unavailable if engines.is_transient(error) else TilewrightError)(
                f"Cannot {verb} the database {self.name}: {cause}. {remedy}."
            ) from error

    def _prepare(self, create: bool, upgrade: bool) -> None:
        with self.transaction() as connection:
            if self._is_current(connection, create):
                return
        from alembic import command, config  # slow to import, and seldom needed

        if self.file and not (create or upgrade):  # it may be read-only, or used by an old release
            self._copy = tempfile.TemporaryDirectory(prefix="tilewright-")
            copy = str(Path(self._copy.name, "copy.db"))
            with self._explaining("read"), self._engine.connect() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (copy,))
            self._engine.dispose()
            self._engine = engines.open_engine(copy)[0]
        with self.transaction(writes=True) as connection:
            if not self._is_current(connection, create):
                settings = config.Config(attributes={"connection": connection})
                folder = str(Path(__file__).with_name("migrations"))
                settings.set_main_option("script_location", folder.replace("%", "%%"))
                command.upgrade(settings, "head")

    def _is_current(self, connection: sa.Connection, create: bool) -> bool:
        names = set(sa.inspect(connection).get_table_names())
        if VERSION_TABLE not in names:
            # A server's database may be shared with other applications. A file may not.
            if not create or (names if self.file else names & metadata.tables.keys()):
                raise self._not_ours()
            return False
        revision = connection.scalar(sa.select(sa.table(VERSION_TABLE, sa.column("version_num"))))
        if str(revision) > REVISION:
            raise TilewrightError(
                f"The database {self.name} is from a newer Tilewright (schema {revision}). "
                "Upgrade Tilewright to use it."
            )
        return bool(revision == REVISION)

    def _not_ours(self) -> TilewrightError:
        return TilewrightError(
            f"{self.name} is not a Tilewright database, and was left as it is. "
            "Name another with --db."
        )

"""Opens a database, makes sure that it is ours, and brings its schema up to date."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tilewright.database.tables import REVISION, VERSION_TABLE
from tilewright.errors import TilewrightError
from tilewright.files import PathLike

_PATIENCE = 30  # seconds to wait for another writer


class Connection:
    def __init__(self, location: PathLike, create: bool) -> None:
        text = os.fspath(location)
        try:
            path = str(Path(text).expanduser())
            url = sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=path)
            self._sqlite = url.get_backend_name() == "sqlite"
            options: dict[str, Any] = {"timeout": _PATIENCE, "isolation_level": None}
            self._engine = sa.create_engine(url, connect_args=options if self._sqlite else {})
        except (sa.exc.ArgumentError, ImportError, ValueError) as error:
            raise TilewrightError(
                f"The database URL cannot be used ({type(error).__name__}). Check its form, "
                "dialect://user:password@host/name, and that its driver is installed."
            ) from error
        self.name = str(url.database) if self._sqlite else url.set(query={}).render_as_string()
        if self._sqlite and not create and not Path(self.name).exists():
            raise TilewrightError(
                f"There is no database at {self.name}. Run `tune` first, or name one with --db."
            )
        try:
            self._prepare(create)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def transaction(self, writes: bool = False) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if self._sqlite:
                    # A writer that began as a reader would fail at once instead of waiting.
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
        except sa.exc.DBAPIError as error:
            if "not a database" in str(error.orig):
                raise self._foreign() from error
            raise TilewrightError(
                f"Cannot {'write' if writes else 'read'} the database {self.name}: {error.orig}. "
                "Check its path, permissions and free space, or name another with --db."
            ) from error

    def _prepare(self, create: bool) -> None:
        with self.transaction() as connection:
            if self._is_current(connection, create):
                return
        from alembic import command, config  # slow to import, and seldom needed

        with self.transaction(writes=True) as connection:
            if not self._is_current(connection, create):
                settings = config.Config(attributes={"connection": connection})
                folder = str(Path(__file__).with_name("migrations"))
                settings.set_main_option("script_location", folder.replace("%", "%%"))
                command.upgrade(settings, "head")

    def _is_current(self, connection: sa.Connection, create: bool) -> bool:
        names = sa.inspect(connection).get_table_names()
        if VERSION_TABLE not in names:
            if not create or (names and self._sqlite):
                raise self._foreign()
            return False
        revision = connection.scalar(sa.select(sa.table(VERSION_TABLE, sa.column("version_num"))))
        if str(revision) > REVISION:
            raise TilewrightError(
                f"The database {self.name} is from a newer Tilewright (schema {revision}). "
                "Upgrade Tilewright to use it."
            )
        return bool(revision == REVISION)

    def _foreign(self) -> TilewrightError:
        return TilewrightError(
            f"{self.name} is not a Tilewright database, and was left as it is. "
            "Name another with --db."
        )

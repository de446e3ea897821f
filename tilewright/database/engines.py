"""All that differs between SQLite and PostgreSQL: addresses, locks, and which errors pass."""

import os
import re
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tilewright.errors import TilewrightError
from tilewright.files import PathLike

_TURN = 30  # seconds to wait for another writer
# libpq's. Without them, a server that has vanished from the network is awaited for hours.
_TIMEOUTS = {"connect_timeout": "10", "keepalives_idle": "20", "tcp_user_timeout": "30000"}
# A mistyped URL must not pass for a path, which messages print in full.
_MEANT_AS_URL = re.compile(r"://|\bpostgres\w*(\+\w+)?:|\bpassword=", re.IGNORECASE)
_LOCK = int.from_bytes(b"tilewrit")


def open_engine(location: PathLike) -> tuple[sa.Engine, str]:
    """An engine, and a name for messages: the file's path, or the URL without its password."""
    url = _parse(os.fspath(location))
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        options = {"timeout": _TURN, "isolation_level": None}  # `begin` does the driver's work
        url = sa.URL.create("sqlite", database=url.database)
        return sa.create_engine(url, connect_args=options), str(url.database)
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise TilewrightError("A database is an SQLite file or a postgresql:// URL. Name one.")
    name = url.set(query={}).render_as_string(hide_password=True)
    url = url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query})
    try:
        return sa.create_engine(url), name
    except ImportError as error:
        raise TilewrightError(
            "PostgreSQL needs psycopg. Install it: pip install 'tilewright[postgres]'"
        ) from error


def _parse(text: str) -> sa.URL:
    if not _MEANT_AS_URL.search(text):
        return sa.URL.create("sqlite", database=os.path.expanduser(text))  # noqa: PTH111
    try:
        # After a second @, the rest of the password would be taken for the host, and shown.
        if not re.match(r"[^/]*://[^:/]*:.*@.*@", text):
            return sa.make_url(text.strip())
    except (sa.exc.ArgumentError, ValueError):
        pass  # its message may quote the password
    raise TilewrightError(
        "The database URL is malformed. Write it like postgresql://user:password@host:5432/name, "
        "with %40 for any @ in the password."
    )


def file_of(engine: sa.Engine) -> Path | None:
    return Path(str(engine.url.database)) if engine.name == "sqlite" else None


def begin(connection: sa.Connection, writes: bool) -> None:
    """Writers take turns, and a reader sees one moment throughout."""
    if connection.dialect.name == "sqlite":
        # A writer that began as a reader would fail at once instead of waiting.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
    elif writes:
        connection.exec_driver_sql(
            f"SET LOCAL lock_timeout = '{_TURN}s';"
            # A writer that was suspended or cut off must not hold up the team for ever.
            "SET LOCAL idle_in_transaction_session_timeout = '2min';"
            f"SELECT pg_advisory_xact_lock({_LOCK})"
        )
    else:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")


def may_pass(error: sa.exc.DBAPIError) -> bool:
    """Whether the server is out of reach or the database busy, so that waiting may help."""
    cause: Any = error.orig
    if hasattr(cause, "sqlite_errorname"):
        return bool(cause.sqlite_errorname == "SQLITE_BUSY")
    return error.connection_invalidated or (
        # No state means that no connection was made. The other is the lock's timeout.
        isinstance(error, sa.exc.OperationalError) and cause.sqlstate in (None, "55P03")
    )

"""Hides how SQLite and PostgreSQL differ in addresses, locks and transient errors."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa

from tilewright.base.files import PathLike
from tilewright.errors import TilewrightError

_LOCK_TIMEOUT = 30  # seconds to wait for another writer
_DEFAULTS = {
    # Without these, libpq waits for hours on a server that has vanished from the network.
    "connect_timeout": "10",
    "keepalives_idle": "20",
    "tcp_user_timeout": "30000",
    "client_encoding": "utf8",  # or else a server in the C locale returns bytes
}
# A mistyped URL must not be taken for a path, since messages would then show its password.
_MEANT_AS_URL = re.compile(r"://|\bpostgres\w*(\+\w+)?:|\bpassword=", re.IGNORECASE)
# After an unescaped @, the rest of a password would be taken for the host, and shown.
_AT_IN_PASSWORD = re.compile(r"[^/]*://[^:/]*:(.*@.*|.*[?&]password=.*)@")
_SEVERAL_HOSTS = re.compile(r"([^/]*://(?:[^:/]*(?::[^@]*)?@)?+)([^/?]*,[^/?]*)(.*)")
_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)]|(?P<name>[^:[\]]+))(?::(?P<port>\d+))?")
_LOCK = int.from_bytes(b"tilewrit")


def open_engine(location: PathLike) -> tuple[sa.Engine, str]:
    """Return an engine and its name for messages: a path, or a URL without its password."""
    url, hosts = _parse(os.fspath(location))
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        options = {"timeout": _LOCK_TIMEOUT, "isolation_level": None}  # `begin` starts transactions
        url = sa.URL.create("sqlite", database=url.database)
        return sa.create_engine(url, connect_args=options), str(url.database)
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise TilewrightError("A database is an SQLite file or a postgresql:// URL. Name one.")
    name = url.set(query={}).render_as_string(hide_password=True)
    if hosts:
        front = sa.URL.create(url.drivername, url.username, url.password)
        name = f"{front.render_as_string(hide_password=True)}{hosts}/{url.database or ''}"
    url = url.set(drivername="postgresql+psycopg", query={**_DEFAULTS, **url.query})
    try:
        return sa.create_engine(url, connect_args=_host_lists(hosts) if hosts else {}), name
    except sa.exc.ArgumentError:  # as for lists of hosts and ports that differ in length
        raise _malformed() from None
    except ImportError as error:
        raise TilewrightError(
            "PostgreSQL needs psycopg. Install it: pip install 'tilewright[postgres]'"
        ) from error


def _parse(text: str) -> tuple[sa.URL, str]:
    """Return the URL and, separately, any list of hosts, which SQLAlchemy cannot parse."""
    if not _MEANT_AS_URL.search(text):
        return sa.URL.create("sqlite", database=os.path.expanduser(text)), ""  # noqa: PTH111
    text, hosts = text.strip(), ""
    if _AT_IN_PASSWORD.match(text):
        raise _malformed()
    if several := _SEVERAL_HOSTS.fullmatch(text):
        text, hosts = several[1] + several[3], several[2]
    try:
        return sa.make_url(text), hosts
    except (sa.exc.ArgumentError, ValueError):
        raise _malformed() from None  # its message may quote the password


def _host_lists(hosts: str) -> dict[str, str]:
    """Turn `a:1,b:2` into libpq's lists of hosts and ports. An empty port is the default one."""
    found = [match for host in hosts.split(",") if (match := _HOST.fullmatch(host))]
    if len(found) <= hosts.count(","):
        raise _malformed()
    return {
        "host": ",".join(unquote(match["ipv6"] or match["name"]) for match in found),
        "port": ",".join(match["port"] or "" for match in found),
    }


def _malformed() -> TilewrightError:
    return TilewrightError(
        "The database URL is malformed. Write it like postgresql://user:password@host:5432/name, "
        "with %40 for any @ in the password, and commas between several hosts."
    )


def file_of(engine: sa.Engine) -> Path | None:
    return Path(str(engine.url.database)) if engine.name == "sqlite" else None


def begin(connection: sa.Connection, writes: bool) -> None:
    """Begin a transaction. Writers take turns, and a reader sees one snapshot throughout."""
    if connection.dialect.name == "sqlite":
        # A writer that began as a reader would fail at once instead of waiting.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
    elif writes:
        connection.exec_driver_sql(
            # The server's default level may be stricter. The snapshot would then be taken before
            # the wait for the lock, and miss the previous writer's rows.
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}s';"
            # A writer that was suspended or cut off must not hold up the team for ever.
            "SET LOCAL idle_in_transaction_session_timeout = '2min';"
            f"SELECT pg_advisory_xact_lock({_LOCK})"
        )
    else:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")


def is_transient(error: sa.exc.DBAPIError) -> bool:
    """Return whether the server is out of reach or the database busy, so that waiting may help."""
    cause: Any = error.orig
    if hasattr(cause, "sqlite_errorname"):
        return bool(cause.sqlite_errorname == "SQLITE_BUSY")
    return error.connection_invalidated or (
        # No SQLSTATE means that no connection was made, and 55P03 is a lock timeout.
        isinstance(error, sa.exc.OperationalError) and cause.sqlstate in (None, "55P03")
    )

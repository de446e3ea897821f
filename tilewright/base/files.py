"""Writes files atomically, and turns errors of the file system into messages."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import TilewrightError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only if the block ends normally.

    The new file keeps the permissions of the old one.
    """
    final = Path(os.path.realpath(path))
    draft = final.parent / f".{final.name[:64]}.{secrets.token_hex(4)}.part"
    try:
        if final.exists() and not final.is_file():
            raise OSError(0, "it is not a regular file")
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or its system has no modes
                os.fchmod(file.fileno(), final.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
    except OSError as error:
        raise TilewrightError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Name a file in a folder that exists, is writable and has room."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def reading(path: PathLike, remedy: str = "Check the path") -> Iterator[None]:
    """Report an `OSError` in the block as a failure to read `path`."""
    try:
        yield
    except OSError as error:
        raise TilewrightError(f"Cannot read {path}: {error.strerror}. {remedy}.") from error


def file_digest(path: Path) -> str:
    with reading(path, "Make it readable, or delete it"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def default_database() -> str:
    return os.environ.get("TILEWRIGHT_DB") or "tilewright.db"

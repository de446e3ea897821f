"""Files are written whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import TilewrightError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a draft that takes the place of `path` only if the block ends normally."""
    final = Path(os.path.realpath(path))
    draft = final.parent / f".{final.name[:64]}.{secrets.token_hex(4)}.part"
    try:
        if final.exists() and not final.is_file():
            raise OSError(0, "it is not a regular file")
        with draft.open("xb") as file:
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


def default_database() -> str:
    return os.environ.get("TILEWRIGHT_DB") or "tilewright.db"

"""Keeps compiled code on disk, keyed by all that it depends on.

An entry is a file that appears by a rename, so processes need no lock. One that is damaged, or
that another user could have written, is a miss. Nothing that goes wrong here is an error.
"""

import contextlib
import hashlib
import os
import pickle
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from tilewright.base.version import release
from tilewright.errors import TilewrightError

LARGEST = 1 << 30  # bytes on disk, beyond which the least recently used entries go
LARGEST_BUILDS = 8 << 30  # likewise, for the whole models that sessions keep
_SHARDS = 64  # each holds its share of the bytes, so a write has few files to look through
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr((release(), *parts)).encode()).hexdigest()


def load(key: str) -> Any:
    """Return the value that is stored under a key, or None."""
    with contextlib.suppress(OSError), (path := _path(key)).open("rb") as file:
        if _is_private(os.fstat(file.fileno())):
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, data):
                with contextlib.suppress(OSError):
                    os.utime(path)  # the least recently used go first
                return pickle.loads(data)
    return None


def store(key: str, value: object) -> None:
    path, data = _path(key), pickle.dumps(value)
    with contextlib.suppress(OSError):
        path.parents[1].mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        path.parent.mkdir(stat.S_IRWXU, exist_ok=True)
        _make_room(path.parent, LARGEST // _SHARDS - len(data))
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(_checksum(key, data) + data)
        Path(draft.name).replace(path)


def builds(key: str) -> list[Path]:
    """Return the `.tw` files that are stored under a key."""
    with contextlib.suppress(OSError):
        if _is_private((folder := _root() / "builds").stat()):
            return sorted(folder.glob(f"{key}-*.tw"))
    return []


def store_build(key: str, name: str, size: int, save: Callable[[Path], None]) -> None:
    with contextlib.suppress(OSError, TilewrightError):
        (folder := _root() / "builds").mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        _make_room(folder, LARGEST_BUILDS - size)
        save(folder / f"{key}-{name}.tw")


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _root() -> Path:
    root = os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright")
    return Path(os.path.expanduser(root))  # noqa: PTH111


def _path(key: str) -> Path:
    return _root() / "kernels" / f"{int(key, 16) % _SHARDS:02}" / key


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _make_room(shard: Path, room: int) -> None:
    """Delete the oldest files of a shard, until the rest fit in so many bytes."""
    files = []
    for entry in os.scandir(shard):
        with contextlib.suppress(FileNotFoundError):  # another process may be doing the same
            files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, name in sorted(files, reverse=True):
        if (room := room - size) < 0:
            Path(name).unlink(missing_ok=True)

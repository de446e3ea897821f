"""Keeps compiled code on disk, keyed by all that it depends on.

An entry is a file that appears by a rename, so processes need no lock, and a fork strands nothing.
An entry that is damaged, or that another user could have written, is a miss. No fault here fails a
build. A file is deleted only if both its name and its contents show that it is an entry.
"""

import contextlib
import hashlib
import os
import pickle
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import platformdirs

from tilewright.base.version import release
from tilewright.errors import TilewrightError
from tilewright.runtime.artifact import MAGIC, Artifact, parse_artifact

T = TypeVar("T")

LARGEST = 1 << 30  # bytes on disk, beyond which the least recently used entries go
LARGEST_BUILDS = 8 << 30  # likewise, for whole builds, packed weights and copies of models
_SHARDS = 64  # each holds its share of the bytes, so a write has few files to look through
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY = re.compile(r"[0-9a-f]{64}")
_BUILD = re.compile(r"[0-9a-f]{64}(-[0-9a-f]{64}\.tw|\.copy)")
_COPY_MAGIC = b"Tilewright's copy of a model\n"
_DRAFT = ".tilewright-draft-"
_ABANDONED_AFTER = 3600  # seconds without a write, after which a draft's process must have died


def key_of(*parts: object) -> str:
    """Return a key of these parts that changes with every change to Tilewright's source."""
    return lasting_key_of(release(), *parts)


def lasting_key_of(*parts: object) -> str:
    """Return a key that is the same in every release."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def load(key: str) -> Any:
    """Return the value that is stored under a key, or None."""
    with contextlib.suppress(OSError), _opened(_path(key)) as file:
        checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(key, data):
            return pickle.loads(data)
    return None


def store(key: str, value: object) -> None:
    with contextlib.suppress(OSError, RecursionError):
        path, data = _path(key), pickle.dumps(value)
        path.parents[1].mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        path.parent.mkdir(stat.S_IRWXU, exist_ok=True)
        _make_room(path.parent, LARGEST // _SHARDS - len(data), _ENTRY, _is_entry)
        with _creating(path.parent, lambda: path) as file:
            file.write(_checksum(key, data) + data)


def memoized(key: str, compute: Callable[[], T]) -> T:
    """Return the value that is stored under a key, or else compute and store it."""
    value: T | None = load(key)
    if value is None:
        store(key, value := compute())
    return value


def load_build(model_key: str, build_key: str) -> Artifact | None:
    with contextlib.suppress(OSError, TilewrightError):
        with _opened(path := _build_path(model_key, build_key)) as file:
            artifact = parse_artifact(file, path)
        if artifact.manifest.source == path.name:
            return artifact
    return None


def store_build(model_key: str, build_key: str, artifact: Artifact) -> None:
    with contextlib.suppress(OSError):
        path = _build_path(model_key, build_key)
        _make_room_in_builds(artifact.weights.size)
        # The file's name goes into its manifest, so that its checksum covers its keys.
        named = replace(artifact, manifest=replace(artifact.manifest, source=path.name))
        with _creating(path.parent, lambda: path) as file:
            named.write(file)


@contextlib.contextmanager
def opened_copy(key: str) -> Iterator[BinaryIO]:
    """Open a copy of a model's files, which the caller must check. A miss is an `OSError`."""
    with _opened(_copy_path(key)) as file:
        file.seek(len(_COPY_MAGIC))
        yield file


@contextlib.contextmanager
def creating_copy(key: Callable[[], str], size: int) -> Iterator[BinaryIO]:
    """Open a new copy, whose key is asked for once it is written. A failure is an `OSError`."""
    _make_room_in_builds(size)
    with _creating(_builds(), lambda: _copy_path(key())) as file:
        file.write(_COPY_MAGIC)
        yield file


def load_weight(key: str, into: np.ndarray) -> bool:
    """Read a packed weight into some bytes, and return whether the cache has it whole."""
    with contextlib.suppress(OSError), _opened(_copy_path(key)) as file:
        header = file.read(len(_COPY_MAGIC) + _CHECKSUM_BYTES)
        file.readinto(into.data)
        return header == _COPY_MAGIC + _checksum(key, into.data)
    return False


def store_weights(weights: Mapping[str, np.ndarray]) -> None:
    """Store the bytes of packed weights, unless they are more than the cache may hold."""
    if not 0 < (size := sum(weight.size for weight in weights.values())) <= LARGEST_BUILDS:
        return
    with contextlib.suppress(OSError):
        _make_room_in_builds(size)
        for key, weight in weights.items():
            with _creating(_builds(), partial(_copy_path, key)) as file:
                file.write(_COPY_MAGIC + _checksum(key, weight.data))
                file.write(weight.data)


def _root() -> Path:
    """Return the cache's folder. For a user who has no home and names none, raise `OSError`."""
    try:
        root = os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright")
        return Path(root).expanduser()
    except RuntimeError as error:
        raise OSError("There is no home folder.") from error


def _path(key: str) -> Path:
    return _root() / "kernels" / f"{int(key, 16) % _SHARDS:02}" / key


def _builds() -> Path:
    return _root() / "builds"


def _build_path(model_key: str, build_key: str) -> Path:
    return _builds() / f"{model_key}-{build_key}.tw"


def _copy_path(key: str) -> Path:
    return _builds() / f"{key}.copy"


def _checksum(key: str, data: bytes | memoryview) -> bytes:
    (hashed := hashlib.sha256(key.encode())).update(data)
    return hashed.digest()


def _is_entry(path: Path) -> bool:
    with path.open("rb") as file:
        checksum, digest = file.read(_CHECKSUM_BYTES), hashlib.sha256(path.name.encode())
        return checksum == hashlib.file_digest(file, lambda: digest).digest()


def _is_build_or_copy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_COPY_MAGIC)).startswith((MAGIC, _COPY_MAGIC))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    """Open an entry that no other user could have written, and mark it as used."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(path)
        with contextlib.suppress(OSError):
            os.utime(path)
        yield file


@contextlib.contextmanager
def _creating(folder: Path, path: Callable[[], Path]) -> Iterator[BinaryIO]:
    """Open a private draft, which becomes `path()` only if the block ends normally."""
    handle, draft = tempfile.mkstemp(prefix=_DRAFT, dir=folder)
    try:
        with os.fdopen(handle, "wb") as file:
            yield file
        Path(draft).replace(path())
    finally:
        Path(draft).unlink(missing_ok=True)


def _make_room_in_builds(size: int) -> None:
    (folder := _builds()).parent.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    folder.mkdir(stat.S_IRWXU, exist_ok=True)
    _make_room(folder, LARGEST_BUILDS - size, _BUILD, _is_build_or_copy)


def _make_room(
    folder: Path, room: int, names: re.Pattern[str], is_own: Callable[[Path], bool]
) -> None:
    """Delete the entries that were used least recently, until the rest fit in so many bytes."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may be doing the same
            status = entry.stat(follow_symlinks=False)
            if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
                continue
            if names.fullmatch(entry.name):
                entries.append((status.st_mtime, status.st_size, entry.name))
            elif entry.name.startswith(_DRAFT) and time.time() - status.st_mtime > _ABANDONED_AFTER:
                (folder / entry.name).unlink()
    for _, size, name in sorted(entries, reverse=True):
        with contextlib.suppress(OSError):
            if size <= room:
                room -= size
            elif is_own(folder / name):
                (folder / name).unlink()
                room = 0  # all that are older go too

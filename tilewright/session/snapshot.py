"""Copies files, so that nothing that happens to them afterwards reaches a session.

Large files are copied once into the cache, where later sessions find them by their contents. A copy
stays open, so it survives being deleted. It is read by offset, so forked processes can share it.
"""

import contextlib
import hashlib
import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from tilewright.base.files import reading
from tilewright.base.weights import require_within
from tilewright.compiler import cache
from tilewright.errors import TilewrightError

Files = Mapping[str, Path | bytes]

_CHUNK = 1 << 16  # bytes that are read at a time
_MOST_IN_MEMORY = 4 << 20  # bytes


class Snapshot:
    """Holds the contents of named files end to end, and the digest of each file."""

    def __init__(self, files: Files) -> None:
        self.digests: dict[str, str] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        self._files = files
        self._copy = self._on_disk() or self._in_memory()

    def checked(self) -> "Snapshot":
        """Return this snapshot, or a new one if something has written to the cache's copy."""
        if isinstance(self._copy, bytes) or all(map(self._is_intact, self.digests)):
            return self
        with contextlib.suppress(TilewrightError):
            if (again := Snapshot(self._files)).digests == self.digests:
                return again
        raise TilewrightError(
            "The session's model has changed, and so has its copy in the cache. Open a new session."
        )

    def contents(self, name: str) -> bytes:
        start, end = self._spans[name]
        return self._copy[start:end]

    def read(self, tensor: str, location: str, offset: int, size: int) -> np.ndarray:
        start, end = self._spans[location]
        require_within(location, end - start, tensor, offset, size)
        return np.frombuffer(self._copy[start + offset : start + offset + size], np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        intact = self.checked()
        return Snapshot, ({name: intact.contents(name) for name in self._spans},)

    def _on_disk(self) -> "_OpenFile | None":
        size = 0
        with contextlib.suppress(OSError):  # the copy to memory will report it
            size = sum(f.stat().st_size for f in self._files.values() if isinstance(f, Path))
        for keep in (self._in_cache, self._in_temporary_file) if size > _MOST_IN_MEMORY else ():
            with contextlib.suppress(OSError):
                return keep()
        return None

    def _in_cache(self) -> "_OpenFile":
        def key() -> str:
            return cache.lasting_key_of(*self.digests.values())

        size = self._scan(len)
        with contextlib.suppress(OSError), cache.opened_copy(key()) as file:
            start, chunks = file.tell(), (c for f in self._files.values() for c in _chunks(f))
            if all(chunk == file.read(len(chunk)) for chunk in chunks):
                return _OpenFile(file, start)
        # The files may change meanwhile, so the key is that of what was really written.
        with cache.creating_copy(key, size) as draft:
            return self._written_to(draft)

    def _in_temporary_file(self) -> "_OpenFile":
        with tempfile.TemporaryFile() as file:
            return self._written_to(file)

    def _written_to(self, file: IO[bytes]) -> "_OpenFile":
        start = file.tell()
        self._scan(file.write)
        file.flush()
        return _OpenFile(file, start)

    def _in_memory(self) -> bytes:
        contents = {n: f if isinstance(f, bytes) else _contents(f) for n, f in self._files.items()}
        self._files = contents
        self._scan(len)
        self._files = {}  # or they would be held twice
        return b"".join(contents.values())

    def _scan(self, take: Callable[[bytes], object]) -> int:
        """Pass each chunk of the files to `take`, note their digests, and return the total size."""
        end = 0
        for name, file in self._files.items():
            start, digest = end, hashlib.sha256()
            for chunk in _chunks(file):
                digest.update(chunk)
                take(chunk)
                end += len(chunk)
            self._spans[name], self.digests[name] = (start, end), digest.hexdigest()
        return end

    def _is_intact(self, name: str) -> bool:
        (start, end), digest = self._spans[name], hashlib.sha256()
        with contextlib.suppress(OSError):
            for at in range(start, end, _CHUNK):
                digest.update(self._copy[at : min(at + _CHUNK, end)])
        return digest.hexdigest() == self.digests[name]


class _OpenFile:
    """Gives slices of a file, counted from `start`."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        self._handle, self._start = os.dup(file.fileno()), start
        weakref.finalize(self, os.close, self._handle).atexit = False

    def __getitem__(self, span: slice) -> bytes:
        at, end, parts = self._start + span.start, self._start + span.stop, []
        while part := os.pread(self._handle, end - at, at):  # one call gives at most 2 GiB
            parts.append(part)
            at += len(part)
        return b"".join(parts)


def _chunks(file: Path | bytes) -> Iterator[bytes]:
    with file.open("rb", buffering=0) if isinstance(file, Path) else io.BytesIO(file) as stream:
        while chunk := stream.read(_CHUNK):
            yield chunk


def _contents(path: Path) -> bytes:
    with reading(path, "Check the path of the model"):
        return path.read_bytes()

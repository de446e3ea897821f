"""Copies files, so that nothing that happens to them afterwards reaches a session."""

import hashlib
import io
import mmap
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from tilewright.base.files import reading
from tilewright.base.weights import require_within

_CHUNK = 1 << 20  # bytes that are copied at a time
_MOST_IN_MEMORY = 4 << 20  # bytes


class Snapshot:
    """Holds named files, and the digest of each copy.

    Large ones go to a temporary file that has no name, so no process can change it, and it is gone
    with the last that uses it. It is read through a mapping, which a fork shares no position in.
    """

    def __init__(self, files: Mapping[str, Path | bytes]) -> None:
        self.digests: dict[str, str] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        self._data: bytes | mmap.mmap = self._on_disk(files) or self._in_memory(files)

    def contents(self, name: str) -> bytes:
        return self._between(*self._spans[name])

    def read(self, tensor: str, location: str, offset: int, size: int) -> np.ndarray:
        start, end = self._spans[location]
        require_within(location, end - start, tensor, offset, size)
        return np.frombuffer(self._between(start + offset, start + offset + size), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, ({name: self.contents(name) for name in self._spans},)

    def _between(self, start: int, end: int) -> bytes:
        data = self._data[start:end]
        if isinstance(self._data, mmap.mmap):  # or its pages would count as the process's memory
            self._data.madvise(mmap.MADV_DONTNEED)
        return data

    def _on_disk(self, files: Mapping[str, Path | bytes]) -> mmap.mmap | None:
        try:
            sizes = (len(f) if isinstance(f, bytes) else f.stat().st_size for f in files.values())
            if sum(sizes) <= _MOST_IN_MEMORY:
                return None
            with tempfile.TemporaryFile() as store:
                for name, file in files.items():
                    self._append(store, name, file)
                store.flush()
                return mmap.mmap(store.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # there is no room, or the copy to memory will say what else
            return None

    def _in_memory(self, files: Mapping[str, Path | bytes]) -> bytes:
        store = io.BytesIO()
        for name, file in files.items():
            with reading(file if isinstance(file, Path) else name, "Check the path of the model"):
                self._append(store, name, file)
        return store.getvalue()

    def _append(self, store: IO[bytes], name: str, file: Path | bytes) -> None:
        start, digest = store.tell(), hashlib.sha256()
        with file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as original:
            while chunk := original.read(_CHUNK):
                digest.update(chunk)
                store.write(chunk)
        self._spans[name], self.digests[name] = (start, store.tell()), digest.hexdigest()

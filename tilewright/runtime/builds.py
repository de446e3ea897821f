"""Keeps the builds of one model in memory, and makes one for inputs that none of them serves.

Sessions, ONNX's backend, a model's variants and `torch.compile` all get their builds here.
Finding a build takes no lock, so threads go on with earlier builds while one thread compiles.
"""

import concurrent.futures.thread  # noqa: F401 (see `register_at_fork`)
import logging  # noqa: F401 (likewise)
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Build = TypeVar("Build")

# A fork waits for a compilation, whose locks the child would never see released. The handlers that
# were registered last run first, so the modules whose locks a compilation needs are imported above.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


@dataclass
class _Entry(Generic[Build]):
    key: object
    build: Build
    used_at: float


class Builds(Generic[Build]):
    """Holds the `most` builds that were used last. Builds are made while `lock` is held.

    A build is found by a key, which holds all that must be equal in its inputs. Where a build takes
    a range of inputs, several share a key, and the caller's `serves` picks among them.
    """

    def __init__(self, most: int, lock: AbstractContextManager[Any] = _compiling) -> None:
        self._most, self._lock = most, lock
        self._entries: list[_Entry[Build]] = []  # replaced as a whole, since readers take no lock

    def find(self, key: object, serves: Callable[[Build], bool] | None = None) -> Build | None:
        for entry in self._entries:
            if entry.key == key and (serves is None or serves(entry.build)):
                entry.used_at = time.monotonic()
                return entry.build
        return None

    def get(
        self, key: object, make: Callable[[], Build], serves: Callable[[Build], bool] | None = None
    ) -> Build:
        """Return a build that is held, or else the one that `make` loads or compiles."""
        if (build := self.find(key, serves)) is not None:
            return build
        with self._lock:
            if (build := self.find(key, serves)) is None:
                new = _Entry(key, build := make(), time.monotonic())
                others = sorted(self._entries, key=lambda entry: -entry.used_at)
                self._entries = [new, *others][: self._most]
        return build

    def items(self) -> list[tuple[Any, Build]]:
        return [(entry.key, entry.build) for entry in self._entries]

    def drop(self, key: object) -> None:
        with self._lock:
            self._entries = [entry for entry in self._entries if entry.key != key]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle none of the builds, since they are for this machine."""
        return Builds, (self._most,)

"""Keeps the process's thread pools. All models share them, so that they do not fight over cores."""

import os
import weakref

from tilewright.base.host import usable_cores
from tilewright.runtime.native import Library, Pool


class PoolRegistry:
    """Lends pools of one size, as many as fit the cores. If none is idle, a run is serial.

    A list's `pop` and `append` are atomic, so there is no lock that a fork could leave held.
    """

    def __init__(self, library: Library, threads: int) -> None:
        self._library, self._threads = library, threads
        self._serial = Pool(library, 1)  # it has no state, so any number of runs may use it
        self.reset()

    def reset(self) -> None:
        count = max(usable_cores() // self._threads, 1) if self._threads > 1 else 0
        self._idle: list[Pool | None] = [None] * count

    def take(self) -> Pool:
        try:
            if self._idle:
                return self._idle.pop() or Pool(self._library, self._threads)
        except IndexError:  # another thread has just taken the last
            pass
        return self._serial

    def give_back(self, pool: Pool) -> None:
        if pool is not self._serial:
            self._idle.append(pool)


_registries: weakref.WeakValueDictionary[int, PoolRegistry] = weakref.WeakValueDictionary()


def pool_registry(library: Library, threads: int) -> PoolRegistry:
    """Return the registry for a thread count. Its threads end when no model refers to it."""
    known = _registries.get(threads)
    return known or _registries.setdefault(threads, PoolRegistry(library, threads))


def _after_fork() -> None:
    for registry in _registries.values():
        registry.reset()


os.register_at_fork(after_in_child=_after_fork)

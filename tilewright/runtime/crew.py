"""The thread pools of a process. All models share them, so that they do not fight over cores."""

import os
import weakref

from tilewright.runtime.native import Library, Pool
from tilewright.target import usable_cores


class Crew:
    """As many pools of one size as the cores hold. A run that finds none idle works alone.

    Taking from a list and giving back are atomic, so there is no lock for a fork to strand.
    """

    def __init__(self, library: Library, threads: int) -> None:
        self._library, self._threads = library, threads
        self._alone = Pool(library, 1)  # it has no state, so any number of runs may use it
        self.reset()

    def reset(self) -> None:
        count = max(usable_cores() // self._threads, 1) if self._threads > 1 else 0
        self._idle: list[Pool | None] = [None] * count

    def take(self) -> Pool:
        try:
            return self._idle.pop() or Pool(self._library, self._threads)
        except IndexError:
            return self._alone

    def give_back(self, pool: Pool) -> None:
        if pool is not self._alone:
            self._idle.append(pool)


_crews: weakref.WeakValueDictionary[int, Crew] = weakref.WeakValueDictionary()


def crew_of(library: Library, threads: int) -> Crew:
    """Its threads end when the last model lets go of it."""
    return _crews.get(threads) or _crews.setdefault(threads, Crew(library, threads))


def _after_fork() -> None:
    for crew in _crews.values():
        crew.reset()


os.register_at_fork(after_in_child=_after_fork)

"""Puts off Python's full garbage collections while a model is compiled."""

import contextlib
import gc
from collections.abc import Iterator

_SELDOM = 1000  # younger collections between two full ones


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Put off full collections, which walk the whole IR and would take a quarter of the time."""
    *young, old = gc.get_threshold()
    gc.set_threshold(young[0], young[1], max(old, _SELDOM))
    try:
        yield
    finally:
        if old < _SELDOM:  # else an enclosing call, or another thread, restores it
            gc.set_threshold(young[0], young[1], old)

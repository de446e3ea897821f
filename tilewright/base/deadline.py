"""Stops a block of work at a deadline. Long loops check it, as they would notice Ctrl-C."""

import contextlib
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)  # on the monotonic clock


class OutOfTime(BaseException):
    """The deadline has passed. It is no `Exception`, so nothing takes it for a model's fault."""


def check_deadline() -> None:
    if time.monotonic() > _deadline.get():
        raise OutOfTime


@contextlib.contextmanager
def stopping_after(seconds: float) -> Iterator[None]:
    """Abandon the block once so many seconds have passed, and go on after it."""
    token = _deadline.set(min(time.monotonic() + seconds, _deadline.get()))
    try:
        yield
    except OutOfTime:
        pass
    finally:
        _deadline.reset(token)

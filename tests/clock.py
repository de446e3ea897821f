"""A clock for the timing loops, which then make little more than their fewest rounds."""

import time
from types import SimpleNamespace

_PACE = 200

# Deadlines and pauses pass quickly, but what is measured takes its real time.
HURRIED = SimpleNamespace(
    monotonic=lambda: time.monotonic() * _PACE,
    sleep=lambda seconds: time.sleep(seconds / _PACE),
    perf_counter=time.perf_counter,
)

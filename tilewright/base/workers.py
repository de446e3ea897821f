"""Runs jobs in worker processes, which are replaced after a crash or hang and die with us."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

from tilewright.base.host import usable_cores
from tilewright.errors import DeviceFault

T = TypeVar("T")

_MOST_WORKERS = 8  # each takes a few hundred MB, and more would seldom be kept busy
_POLL = 0.5  # seconds, after which a waiting caller gets to look at its own clock
# BLAS threads that spin after the evaluator has run would disturb the timing.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def worker_count() -> int:
    return min(usable_cores(), _MOST_WORKERS)


@dataclass(frozen=True)
class Failure:
    reason: str
    detail: str


def _python() -> list[str]:
    return [sys.executable, "-P"]


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches the tuner alone.
            self._process = subprocess.Popen(
                [*_python(), "-c", f"from {__name__} import _serve; _serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.connection = Connection(ours.detach())

    def stop(self) -> str:
        """End the process, and return how it ended."""
        self._process.kill()
        self._process.communicate()
        self.connection.close()
        status = self._process.returncode
        return signal.strsignal(-status) or "" if status < 0 else f"exit status {status}"


class Workers:
    def __init__(self, count: int) -> None:
        self._workers = [_Worker() for _ in range(count)]
        self._busy: dict[int, tuple[float, float]] = {}  # by worker: timeout and deadline

    def __len__(self) -> int:
        return len(self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def map(self, jobs: Sequence[Callable[[], T]], timeout: float) -> list[T | Failure]:
        """Run picklable jobs side by side, each within `timeout` seconds.

        A single job always goes to the same worker, so that what it caches serves the next.
        """
        results: dict[int, T | Failure] = {}
        waiting, running = list(enumerate(jobs)), dict[int, int]()
        while waiting or running:
            for n in range(len(self)):
                if waiting and n not in running:
                    running[n], job = waiting.pop(0)
                    self.start(n, job, timeout)
            results.update((running.pop(n), result) for n, result in self.finished())
        return [results[number] for number in range(len(jobs))]

    def start(self, n: int, job: Callable[[], object], timeout: float) -> None:
        """Give a job to a worker that is idle."""
        self._send(n, job)
        self._busy[n] = timeout, time.monotonic() + timeout

    def finished(self) -> list[tuple[int, Any]]:
        """Wait briefly for jobs to end. Return the worker and the result or `Failure` of each."""
        left = min(deadline for _, deadline in self._busy.values()) - time.monotonic()
        ready = wait([self._workers[n].connection for n in self._busy], min(max(left, 0), _POLL))
        results = {}
        for n, (timeout, deadline) in self._busy.items():
            if self._workers[n].connection in ready:
                results[n] = self._receive(n)
            elif time.monotonic() >= deadline:
                self._replace(n)
                results[n] = Failure("timeout", f"no result within {timeout:.0f} s")
        self._busy = {n: limits for n, limits in self._busy.items() if n not in results}
        return list(results.items())

    def _send(self, n: int, job: Callable[[], object]) -> None:
        try:
            self._workers[n].connection.send(job)
        except OSError:  # it died while idle, which is no fault of this job
            self._replace(n)
            self._workers[n].connection.send(job)

    def _receive(self, n: int) -> Any:
        try:
            result = self._workers[n].connection.recv()
        except (EOFError, OSError):
            return Failure("crash", self._replace(n))
        if isinstance(result, Failure) and result.reason == "crash":  # its GPU context is lost
            self._replace(n)
        return result

    def _replace(self, n: int) -> str:
        ending = self._workers[n].stop()
        self._workers[n] = _Worker()
        return ending


def _serve(descriptor: int) -> None:
    """Run the jobs that arrive on a socket. This is the main function of a worker."""

    def die_with_parent() -> None:
        # The pipe closes however the parent ends, and this thread runs even if a kernel hangs.
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=die_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            job = connection.recv()
            try:
                result = job()
            except Exception as error:
                reason = "crash" if isinstance(error, DeviceFault) else "error"
                result = Failure(reason, f"{type(error).__name__}: {error}"[:2000])
            connection.send(result)

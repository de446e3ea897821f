"""Runs in a Dask worker, and passes jobs to child processes, where kernels may crash."""

import contextlib
import fcntl
import functools
import hashlib
import os
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.base.host import usable_cores
from tilewright.base.target import Target, host
from tilewright.base.workers import Workers, worker_count
from tilewright.options.settings import Settings
from tilewright.tuner.executors.interface import Job


@dataclass(frozen=True)
class RemoteWorker:
    """Describes a Dask worker's machine."""

    machine: str
    target: Target
    cores: int
    room: int

    def mismatch(self, settings: Settings) -> str | None:
        """Return why this machine cannot measure for these settings, or None if it can."""
        own, wanted = self.target, settings.target
        runs = own.arch == wanted.arch and set(wanted.features) <= set(own.features)
        if not runs or wanted.cpu not in (own.cpu, wanted.level):
            return f"its CPU is {own.cpu}@{own.level}"
        if lacking := [name for name in wanted.extensions if name not in own.extensions]:
            return f"it does not offer {', '.join(lacking)}"
        if self.cores < settings.threads:
            return f"it has {self.cores} core(s)"
        return None


def describe() -> RemoteWorker:
    return RemoteWorker(_machine(), host(), usable_cores(), worker_count())


def run(job: Job) -> list[Any]:
    with _machine_lock():
        return _workers().map(job.calls, job.timeout)


def stop_workers() -> None:
    """End the child processes, which hold much memory. The next job starts new ones."""
    with _machine_lock():
        if _workers.cache_info().currsize:
            _workers().close()
            _workers.cache_clear()


@functools.cache
def _workers() -> Workers:
    return Workers(worker_count())


def _machine() -> str:
    """Identify this machine by its boot id, which containers on the same cores share."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    own = boot.read_text().strip() if boot.exists() else socket.gethostname()
    return os.environ.get("TILEWRIGHT_MACHINE") or own


@contextlib.contextmanager
def _machine_lock() -> Iterator[None]:
    """Keep all other jobs off this machine. The lock is released if the process dies."""
    name = hashlib.sha256(_machine().encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), f"tilewright-{name}.lock")
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
    with path.open() as lock:  # only for reading, as it may be another user's
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield

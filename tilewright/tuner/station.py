"""What runs in a Dask worker. It passes jobs on to child processes, where kernels may crash."""

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite

from tilewright.settings import Settings
from tilewright.target import Target, host, usable_cores
from tilewright.tuner.fleet import Errand, worker_count
from tilewright.tuner.workers import Workers


@dataclass(frozen=True)
class Station:
    """A Dask worker, as it describes itself."""

    machine: str
    target: Target
    cores: int
    room: int
    release: str

    def objection(self, settings: Settings) -> str | None:
        """Why it cannot measure for these settings. A level admits every CPU that has it."""
        own, wanted = self.target, settings.target
        if self.release != release():
            return f"it runs {self.release}, not {release()}"
        runs = own.arch == wanted.arch and set(wanted.features) <= set(own.features)
        if not runs or wanted.cpu not in (own.cpu, wanted.level):
            return f"its CPU is {own.cpu} ({own.level})"
        if self.cores < settings.threads:
            return f"it has {self.cores} core(s)"
        return None


def describe() -> Station:
    return Station(_machine(), host(), usable_cores(), worker_count(), release())


def run(errand: Errand) -> list[Any]:
    with _machine_to_ourselves():
        return _workers().map(errand.jobs, errand.timeout)


def rest() -> None:
    """End the child processes, which hold much memory. The next errand starts new ones."""
    with _machine_to_ourselves():
        if _workers.cache_info().currsize:
            _workers().close()
            _workers.cache_clear()


@functools.cache
def release() -> str:
    """Knobs mean the same code only under the same source, whatever its version number says."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.ll")]):
        digest.update(path.read_bytes())
    python = ".".join(platform.python_version_tuple()[:2])
    return f"Tilewright {digest.hexdigest()[:8]} (llvmlite {llvmlite.__version__}, Python {python})"


@functools.cache
def _workers() -> Workers:
    return Workers(worker_count())


def _machine() -> str:
    """Containers on one host have their own names, but share its kernel and its cores."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    own = boot.read_text().strip() if boot.exists() else socket.gethostname()
    return os.environ.get("TILEWRIGHT_MACHINE") or own


@contextlib.contextmanager
def _machine_to_ourselves() -> Iterator[None]:
    """Against other tuners' errands, in this worker or its neighbours. Death releases the lock."""
    name = hashlib.sha256(_machine().encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), f"tilewright-{name}.lock")
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
    with path.open() as lock:  # only for reading, as it may be another user's
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield

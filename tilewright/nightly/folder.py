"""Manages the output folder. One night holds it at a time, and a build enters it by a rename."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from tilewright.base.units import format_duration
from tilewright.errors import TilewrightError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Folder:
    path: Path

    def build(self, name: str) -> Path:
        return self.path / f"{name}.tw"

    def draft(self, name: str) -> Path:
        return self._drafts / f"{name}.tw"

    def publish(self, name: str) -> Path:
        with self._writing():
            return self.draft(name).replace(self.build(name))

    @contextlib.contextmanager
    def held(self, timeout: float) -> Iterator[None]:
        """Lock the folder. The system frees the lock when the process ends, even by SIGKILL."""
        lock = filelock.FileLock(self.path / ".lock")
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            self._acquire(lock, timeout)
        try:
            with self._writing():
                shutil.rmtree(self._drafts, ignore_errors=True)  # of a night that was killed
                self._drafts.mkdir()
            yield
        finally:
            shutil.rmtree(self._drafts, ignore_errors=True)
            lock.release()

    @property
    def _drafts(self) -> Path:
        return self.path / ".drafts"

    def _acquire(self, lock: filelock.BaseFileLock, timeout: float) -> None:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            return
        _log.info("Another night has %s. Waiting up to %s.", self.path, format_duration(timeout))
        try:
            lock.acquire(timeout, poll_interval=0.5)
        except filelock.Timeout as error:
            raise TilewrightError(
                f"Another night is still writing to {self.path}, so this one did nothing. "
                "Start it later, or name another `output`."
            ) from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TilewrightError(
                f"Cannot write to {self.path}: {error.strerror}. "
                "Set `output` to a folder that is writable and has room."
            ) from error

"""A fleet of Dask workers.

Dask carries the errands, and the choice of worker is made here: its own scheduling knows neither
which workers share a machine nor when to stop waiting for one. The errand of a worker that dies
goes to another.
"""

import contextlib
import logging
import math
import pickle
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import distributed

from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.settings import Settings
from tilewright.tuner import station
from tilewright.tuner.fleet import Errand
from tilewright.tuner.station import Station
from tilewright.tuner.workers import Failure

T = TypeVar("T")

GRACE = 20.0  # seconds for a nanny to restart the last worker
_CONNECT, _INTRODUCTION, _ROLL_CALL = 10.0, 60.0, 0.5  # seconds
_WHOLE_MODEL = 3600.0
_MOST_DEATHS = 3  # of workers under one errand, before the errand is blamed
_log = logging.getLogger(__name__)


class Cluster:
    def __init__(self, address: str, settings: Settings) -> None:
        self.settings, self._address = settings, address
        # By its address, each worker is in one of these three.
        self._asked: dict[str, Any] = {}  # the future of its description
        self._stations: dict[str, Station] = {}
        self._refused: dict[str, str] = {}  # and why
        self._running: dict[str, tuple[Errand, Any]] = {}
        self._waiting: list[Errand] = []
        self._deaths: Counter[Errand] = Counter()
        self._called_at = self._staffed_at = -math.inf
        self._client = _connect(address)
        try:
            with self._connected():
                self._find_first()
        except BaseException:
            self._client.close()
            raise

    def close(self) -> None:
        with contextlib.suppress(TilewrightError), self._connected():
            self._abandon()
            for worker in self._stations:
                distributed.fire_and_forget(self._submit(worker, station.rest))
        self._client.close()

    def room(self, timed: bool) -> int:
        worker = self._free_worker()
        return self._stations[worker].room if worker and not self._waiting else 0

    def start(self, errand: Errand) -> None:
        self._waiting.append(errand)
        with self._connected():
            self._dispatch()

    def collect(self, waits: bool = True) -> list[tuple[Errand, list[Any]]]:
        with self._connected():
            if waits:
                self._wait()
            over = self._finished()
            self._call_roll()
            self._dispatch()
        if self._stations:
            self._staffed_at = time.monotonic()
        elif time.monotonic() - self._staffed_at > GRACE and not over:
            raise self._nobody()
        return over

    def call(self, job: Callable[[], T]) -> T:
        self._abandon()
        self.start(Errand([job], _WHOLE_MODEL))
        while not (over := self.collect()):
            pass
        ((_, (result,)),) = over
        if isinstance(result, Failure):
            raise TilewrightError(
                f"A worker could not time the whole model: {result.detail}. Every trial is kept. "
                "Check that the workers have memory for several copies of the model."
            )
        return cast(T, result)

    def _find_first(self) -> None:
        """Others join as they answer."""
        deadline = time.monotonic() + _INTRODUCTION
        self._call_roll()
        while not self._stations:
            if not self._asked or time.monotonic() > deadline:
                raise self._nobody()
            self._wait()
            self._call_roll()
        self._staffed_at = time.monotonic()
        # Default schedules follow the sizes of the caches, and are what scores are relative to.
        theirs, target = next(iter(self._stations.values())).target, self.settings.target
        if theirs.cpu == target.cpu:
            target = replace(target, l2_bytes=theirs.l2_bytes, l3_bytes=theirs.l3_bytes)
            self.settings = replace(self.settings, target=target)

    def _call_roll(self) -> None:
        """Notice who has come, who has answered and who has gone."""
        for worker in [worker for worker, future in self._asked.items() if future.done()]:
            if found := self._result(worker, self._asked.pop(worker)):
                self._admit(worker, found)
        if time.monotonic() - self._called_at < _ROLL_CALL:
            return
        present, self._called_at = self._client.nthreads().keys(), time.monotonic()
        for worker in {*self._asked, *self._stations, *self._refused} - present:
            self._drop(worker, "it is gone")
            del self._refused[worker]
        for worker in present - {*self._asked, *self._stations, *self._refused}:
            self._asked[worker] = self._submit(worker, station.describe)

    def _admit(self, worker: str, found: Station) -> None:
        if objection := found.objection(self.settings):
            _log.info("Not using the worker %s: %s.", worker, objection)
            self._refused[worker] = objection
        else:
            _log.info("Using the worker %s: %d core(s).", worker, found.cores)
            self._stations[worker] = found

    def _drop(self, worker: str, reason: str) -> None:
        self._refused[worker] = reason
        self._asked.pop(worker, None)
        if self._stations.pop(worker, None):
            warnings.warn(f"Lost the worker {worker}: {reason}.", TilewrightWarning, stacklevel=2)
        if worker in self._running:
            errand, _ = self._running.pop(worker)
            self._waiting.append(errand)
            self._deaths[errand] += 1
            if self._deaths[errand] == _MOST_DEATHS:
                raise TilewrightError(
                    f"{_MOST_DEATHS} workers were lost over the same job. Every finished trial is "
                    "kept. Check their logs and their memory."
                )

    def _free_worker(self) -> str | None:
        busy = {self._stations[worker].machine for worker in self._running}
        return next((w for w, found in self._stations.items() if found.machine not in busy), None)

    def _dispatch(self) -> None:
        while self._waiting and (worker := self._free_worker()):
            errand = self._waiting.pop(0)
            self._running[worker] = errand, self._submit(worker, partial(station.run, errand))

    def _abandon(self) -> None:
        """Dask cancels a task when its future is dropped. One that has begun keeps its lock."""
        self._waiting.clear()
        self._running.clear()

    def _submit(self, worker: str, job: Callable[[], object]) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # a model's weights
            return self._client.submit(
                lambda blob: pickle.loads(blob)(),  # so the scheduler needs no Tilewright
                pickle.dumps(job),
                key=f"tilewright-{uuid.uuid4().hex}",
                workers=[worker],
            )

    def _wait(self) -> None:
        futures = [*self._asked.values(), *(future for _, future in self._running.values())]
        if not futures:
            return time.sleep(_ROLL_CALL)
        with contextlib.suppress(TimeoutError), self._client.as_current():
            distributed.wait(futures, _ROLL_CALL, "FIRST_COMPLETED")
        return None

    def _finished(self) -> list[tuple[Errand, list[Any]]]:
        over = []
        for worker, (errand, future) in list(self._running.items()):
            if future.done() and (results := self._result(worker, future)):
                del self._running[worker]
                over.append((errand, results))
        return over

    def _result(self, worker: str, future: Any) -> Any:
        """A finished job's result. None if it is still to be had, or the worker was dropped."""
        if future.status == "error":
            error = future.exception()
            return self._drop(worker, f"{type(error).__name__}: {error}")
        try:
            return future.result(_CONNECT)
        except TimeoutError:  # it may have died just now, with the result in its memory
            return None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except TilewrightError:
            raise
        except Exception as error:  # Dask has many ways to say it, some of them plain `Exception`
            if self._client.status == "running" and not isinstance(error, _CUT_OFF):
                raise
            raise TilewrightError(
                f"Lost the scheduler at {self._address}. Every finished trial is kept. "
                "Restart it, and run the same command to continue."
            ) from error

    def _nobody(self) -> TilewrightError:
        reasons = self._refused | dict.fromkeys(self._asked, "it has not answered")
        return TilewrightError(
            f"No worker at {self._address} can measure for {self.settings.target.cpu} on "
            f"{self.settings.threads} thread(s). Start `dask worker {self._address}` on such a "
            "machine, with this Tilewright installed, or change --target or --threads."
            + "".join(f"\n  {worker}: {reason}" for worker, reason in sorted(reasons.items()))
        )


_CUT_OFF = OSError, distributed.CancelledError


def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, timeout=_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise TilewrightError(
            f"Cannot reach a scheduler at {address}: {str(error).rstrip('.')}. Give the address "
            "that `dask scheduler` prints, like tcp://host:8786, and for tls:// the certificates."
        ) from error

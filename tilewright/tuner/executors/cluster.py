"""Runs the tuner's jobs on Dask workers.

Dask carries the jobs, and the choice of worker is made here: its own scheduling knows neither
which workers share a machine nor when to stop waiting for one. The job of a worker that dies
goes to another.

No function is sent by value, since Dask would pickle its bytecode, which crashes another Python.
What is sent is source text for the built-in `eval`, and the scheduler needs no Tilewright for that.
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

from tilewright.base.deadline import check_deadline
from tilewright.base.version import release
from tilewright.base.workers import Failure
from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.options.settings import Settings
from tilewright.tuner.executors import remote
from tilewright.tuner.executors.interface import Job
from tilewright.tuner.executors.remote import RemoteWorker

T = TypeVar("T")

GRACE = 20.0  # seconds for a nanny to restart the last worker
_CONNECT, _HANDSHAKE, _POLL = 10.0, 60.0, 0.5  # seconds; a handshake imports all of Tilewright
_WHOLE_MODEL = 3600.0  # seconds for building and timing it, which only a hang exceeds
_MOST_DEATHS = 3  # a job is given up after this many workers have died running it
_log = logging.getLogger(__name__)

# A worker's first job. Its answer is a pickled `RemoteWorker`, or the reason for refusing it.
_HANDSHAKE_SCRIPT = """
import pickle, platform
try:
    from tilewright.base.version import release
    from tilewright.tuner.executors.remote import describe
    answer = pickle.dumps(describe()) if release() == ours else f"it runs {release()}, not {ours}"
except Exception as error:
    answer = f"its Python {platform.python_version()} has no {ours}: {error}"
"""


class Cluster:
    def __init__(self, address: str, settings: Settings) -> None:
        self.settings, self._address = settings, address
        # Each worker's address is a key of one of these three.
        self._asked: dict[str, Any] = {}  # the future of its handshake
        self._workers: dict[str, RemoteWorker] = {}
        self._refused: dict[str, str] = {}  # the reason
        self._running: dict[str, tuple[Job, Any]] = {}
        self._waiting: list[Job] = []
        self._deaths: Counter[Job] = Counter()
        self._polled_at = self._had_workers_at = -math.inf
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
            for worker in self._workers:
                distributed.fire_and_forget(self._submit(worker, remote.stop_workers))
        self._client.close()

    def room(self, timed: bool) -> int:
        worker = self._free_worker()
        return self._workers[worker].room if worker and not self._waiting else 0

    def start(self, job: Job) -> None:
        self._waiting.append(job)
        with self._connected():
            self._dispatch()

    def collect(self) -> list[tuple[Job, list[Any]]]:
        with self._connected():
            self._wait()
            over = self._finished()
            self._poll_workers()
            self._dispatch()
        if self._workers:
            self._had_workers_at = time.monotonic()
        elif time.monotonic() - self._had_workers_at > GRACE and not over:
            raise self._no_worker()
        return over

    def call(self, function: Callable[[], T]) -> T:
        self._abandon()
        self.start(Job([function], _WHOLE_MODEL))
        while not (over := self.collect()):
            check_deadline()
        ((_, (result,)),) = over
        if isinstance(result, Failure):
            raise TilewrightError(
                f"A worker could not time the whole model: {result.detail}. Every trial is kept. "
                "Check that the workers have memory for several copies of the model."
            )
        return cast(T, result)

    def _find_first(self) -> None:
        """Wait for the first usable worker. Others join as they answer."""
        deadline = time.monotonic() + _HANDSHAKE
        self._poll_workers()
        while not self._workers:
            if not self._asked or time.monotonic() > deadline:
                raise self._no_worker()
            self._wait()
            self._poll_workers()
        self._had_workers_at = time.monotonic()
        # Default schedules follow the sizes of the caches, and are what scores are relative to.
        theirs, target = next(iter(self._workers.values())).target, self.settings.target
        if theirs.cpu == target.cpu:
            target = replace(target, l2_bytes=theirs.l2_bytes, l3_bytes=theirs.l3_bytes)
            self.settings = replace(self.settings, target=target)

    def _poll_workers(self) -> None:
        """Admit the workers that have answered, greet new ones, and drop those that left."""
        for worker in [worker for worker, future in self._asked.items() if future.done()]:
            if answer := self._result(worker, self._asked.pop(worker)):
                self._admit(worker, answer)
        if time.monotonic() - self._polled_at < _POLL:
            return
        present, self._polled_at = self._client.nthreads().keys(), time.monotonic()
        for worker in {*self._asked, *self._workers, *self._refused} - present:
            self._drop(worker, "it is gone")
            del self._refused[worker]
        for worker in present - {*self._asked, *self._workers, *self._refused}:
            self._asked[worker] = self._evaluate(
                worker, "exec(script) or answer", script=_HANDSHAKE_SCRIPT, ours=release()
            )

    def _admit(self, worker: str, answer: bytes | str) -> None:
        if isinstance(answer, str):
            return self._refuse(worker, answer)
        found: RemoteWorker = pickle.loads(answer)
        if reason := found.mismatch(self.settings):
            return self._refuse(worker, reason)
        _log.info("Using the worker %s: %d core(s).", worker, found.cores)
        self._workers[worker] = found
        return None

    def _refuse(self, worker: str, reason: str) -> None:
        _log.info("Not using the worker %s: %s.", worker, reason)
        self._refused[worker] = reason

    def _drop(self, worker: str, reason: str) -> None:
        self._refused[worker] = reason
        self._asked.pop(worker, None)
        if self._workers.pop(worker, None):
            warnings.warn(f"Lost the worker {worker}: {reason}.", TilewrightWarning, stacklevel=2)
        if worker in self._running:
            job, _ = self._running.pop(worker)
            self._waiting.append(job)
            self._deaths[job] += 1
            if self._deaths[job] == _MOST_DEATHS:
                raise TilewrightError(
                    f"{_MOST_DEATHS} workers were lost over the same job. Every finished trial is "
                    "kept. Check their logs and their memory."
                )

    def _free_worker(self) -> str | None:
        busy = {self._workers[worker].machine for worker in self._running}
        return next((w for w, found in self._workers.items() if found.machine not in busy), None)

    def _dispatch(self) -> None:
        while self._waiting and (worker := self._free_worker()):
            job = self._waiting.pop(0)
            self._running[worker] = job, self._submit(worker, partial(remote.run, job))

    def _abandon(self) -> None:
        """Drop all futures, so Dask cancels their tasks. A running task keeps its lock."""
        self._waiting.clear()
        self._running.clear()

    def _submit(self, worker: str, call: Callable[[], object]) -> Any:
        return self._evaluate(worker, "__import__('pickle').loads(call)()", call=pickle.dumps(call))

    def _evaluate(self, worker: str, expression: str, **names: str | bytes) -> Any:
        key = f"tilewright-{uuid.uuid4().hex}"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # a model's weights
            return self._client.submit(eval, expression, names, key=key, workers=[worker])

    def _wait(self) -> None:
        futures = [*self._asked.values(), *(future for _, future in self._running.values())]
        if not futures:
            return time.sleep(_POLL)
        with contextlib.suppress(TimeoutError), self._client.as_current():
            distributed.wait(futures, _POLL, "FIRST_COMPLETED")
        return None

    def _finished(self) -> list[tuple[Job, list[Any]]]:
        over = []
        for worker, (job, future) in list(self._running.items()):
            if future.done() and (results := self._result(worker, future)):
                del self._running[worker]
                over.append((job, results))
        return over

    def _result(self, worker: str, future: Any) -> Any:
        """Return a finished job's result, or None if it failed or cannot be fetched yet."""
        if future.status == "error":
            error = future.exception()
            return self._drop(worker, f"{type(error).__name__}: {error}")
        try:
            return future.result(_CONNECT)
        except TimeoutError:  # the worker may have died just now, with the result in its memory
            return None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except TilewrightError:
            raise
        except Exception as error:  # Dask reports a lost connection in many ways, even as this
            if self._client.status == "running" and not isinstance(error, _DISCONNECTS):
                raise
            raise TilewrightError(
                f"Lost the scheduler at {self._address}. Every finished trial is kept. "
                "Restart it, and run the same command to continue."
            ) from error

    def _no_worker(self) -> TilewrightError:
        reasons = self._refused | dict.fromkeys(self._asked, "it has not answered")
        return TilewrightError(
            f"No worker at {self._address} can measure for {self.settings.target.name} on "
            f"{self.settings.threads} thread(s). Start `dask worker {self._address}` on such a "
            "machine, with this Python and Tilewright, or change --target or --threads."
            + "".join(f"\n  {worker}: {reason}" for worker, reason in sorted(reasons.items()))
        )


_DISCONNECTS = OSError, distributed.CancelledError


def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, timeout=_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise TilewrightError(
            f"Cannot reach a scheduler at {address}: {str(error).rstrip('.')}. Give the address "
            "that `dask scheduler` prints, like tcp://host:8786, and for tls:// the certificates."
        ) from error

"""Lets engines take turns at a job. Each has its own process, with its own heap and threads."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.jobs import ROOT
from tilewright.bench.timing import time_in_turn

Opener = Callable[[Any, int], Callable[[Any], Any]]  # gives an engine for a job and its threads
Turn = Callable[[], tuple[float, list[Any]]]  # gives the seconds and the answers of a job
OURS, REFERENCE = "Tilewright", "ONNX Runtime"
_PAUSE = 0.25  # seconds, after which the last engine's threads have stopped spinning
# It imports a checkout's Tilewright first, and then these benchmarks.
_SERVE = f"""
import sys, tilewright
sys.path.insert(0, {str(ROOT)!r})
from benchmarks.jobs.turns import serve
serve()
"""


def serve() -> None:
    """Open the engine that the standard input names, and take a turn for each byte that follows."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an engine prints must not mix with the replies.
    opener, job, threads = pickle.load(requests)
    engine = opener(job, threads)
    engine(job.warm_up)  # It compiles and allocates.
    pickle.dump("ready", replies)
    replies.flush()
    while requests.read(1):
        time.sleep(_PAUSE)
        start = time.perf_counter()
        answers = [job.answer(engine(batch), batch) for batch in job.batches]
        pickle.dump((time.perf_counter() - start, answers), replies)
        replies.flush()


@contextmanager
def served(opener: Opener, job: Any, threads: int, checkout: Path = ROOT) -> Iterator[Turn]:
    """Start an engine's process, and give the function that has it take a turn."""
    paths = filter(None, [str(checkout.resolve()), os.environ.get("PYTHONPATH")])
    env, pipe = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, subprocess.PIPE
    command = sys.executable, "-P", "-c", _SERVE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as server:

        def ask(request: bytes) -> Any:
            try:
                server.stdin.write(request)
                server.stdin.flush()
                return pickle.load(server.stdout)
            except (BrokenPipeError, EOFError):
                sys.exit(f"The process of {opener.__name__} ended with status {server.wait()}.")

        ask(pickle.dumps((opener, job, threads)))
        yield partial(ask, b"\n")


def medians(
    turns: dict[str, Turn], rounds: int, check: Callable[[str, dict[str, Any]], None]
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return each engine's seconds and last answers. `check` sees those after every turn."""
    latest = {}

    def timer(who: str) -> float:
        seconds, latest[who] = turns[who]()
        check(who, latest)
        return seconds

    times = time_in_turn([partial(timer, who) for who in turns], rounds=rounds)
    return dict(zip(turns, np.median(times, axis=0), strict=True)), latest

"""Times whole jobs on real text, in float32, beside ONNX Runtime, OpenVINO and CTranslate2.

    python -m benchmarks.jobs [NAME ...] [--threads 1] [--rounds 3] [--against CHECKOUT]
    python -m benchmarks.jobs --memory [NAME ...]

The engines take turns, and each time is the median of the rounds. Tokenising is not timed, and
pooling is. Tilewright runs untuned, and every answer must be close to ONNX Runtime's. The other
checkout is told nothing of what is read, and gets the same file as the peers.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks import engines
from benchmarks.samples import Feed
from benchmarks.workloads import JOBS, PROMPTS, Job, prompt
from tilewright.bench.peers import output_error
from tilewright.bench.timing import time_in_turn

Opener = Callable[[Job, int], engines.Engine]
Turn = Callable[[], tuple[float, list[np.ndarray]]]  # gives the seconds and the answers of a job
_OURS, _REFERENCE, _OTHER = "Tilewright", "ONNX Runtime", "The other checkout"
_PEERS = {
    _REFERENCE: engines.onnxruntime,
    "OpenVINO": engines.openvino,
    "CTranslate2": engines.ctranslate2,
}
_PAUSE = 0.25  # seconds, after which the last engine's threads have stopped spinning
_TOLERANCE = 1e-4  # of the largest answer
_LENGTHS = 1000, 2000, 4000
_ROOM = 4096
_HERE = Path(__file__).resolve().parents[1]
# It imports a checkout's Tilewright first, and then these benchmarks.
_SERVE = f"""
import sys, tilewright
sys.path.insert(0, {str(_HERE)!r})
from benchmarks.jobs import serve
serve()
"""


def serve() -> None:
    """Open the engine that the standard input names, and take a turn for each byte that follows."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an engine prints must not mix with the replies.
    opener, job, threads = pickle.load(requests)
    engine = opener(job, threads)
    engine(max(job.batches, key=lambda feed: feed["input_ids"].size))  # It compiles and allocates.
    pickle.dump("ready", replies)
    replies.flush()
    while requests.read(1):
        time.sleep(_PAUSE)
        start = time.perf_counter()
        answers = [job.answer(engine(feed), feed) for feed in job.batches]
        pickle.dump((time.perf_counter() - start, answers), replies)
        replies.flush()


@contextmanager
def _served(opener: Opener, job: Job, threads: int, checkout: Path = _HERE) -> Iterator[Turn]:
    """Give an engine's turn. Each has its own process, so none shares another's heap or threads."""
    env, pipe = os.environ | {"PYTHONPATH": str(checkout.resolve())}, subprocess.PIPE
    command = sys.executable, "-P", "-c", _SERVE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as server:

        def ask(request: bytes) -> Any:
            server.stdin.write(request)
            server.stdin.flush()
            try:
                return pickle.load(server.stdout)
            except EOFError:
                sys.exit(f"The process of {opener.__name__} ended with status {server.wait()}.")

        ask(pickle.dumps((opener, job, threads)))
        yield partial(ask, b"\n")


def _check(who: str, answers: list[np.ndarray], expected: list[np.ndarray]) -> None:
    if [x.shape for x in answers] != [x.shape for x in expected]:
        sys.exit(f"{who}'s answers have other shapes than {_REFERENCE}'s.")
    if not (error := output_error(answers, expected)) <= _TOLERANCE:
        sys.exit(f"{who}'s answers are {error:.0e} from {_REFERENCE}'s.")


def _medians(turns: dict[str, Turn], rounds: int) -> dict[str, float]:
    """Return each engine's seconds, and check every turn. The reference takes the first."""
    latest = {}

    def timer(who: str) -> float:
        seconds, latest[who] = turns[who]()
        _check(who, latest[who], latest[_REFERENCE])
        return seconds

    times = time_in_turn([partial(timer, who) for who in turns], rounds=rounds)
    return dict(zip(turns, np.median(times, axis=0), strict=True))


def _speed(name: str, args: argparse.Namespace) -> list[str]:
    job, openers = JOBS[name](), _PEERS | {_OURS: engines.tilewright}
    if name in PROMPTS:
        del openers["CTranslate2"]
    servers = {who: _served(opener, job, args.threads) for who, opener in openers.items()}
    if args.against:
        servers[_OTHER] = _served(engines.tilewright_untold, job, args.threads, args.against)
    with ExitStack() as stack:
        turns = {who: stack.enter_context(server) for who, server in servers.items()}
        seconds = _medians(turns, args.rounds)
    fastest = min(seconds[who] for who in _PEERS if who in seconds)
    cells = [f"{seconds[who]:.3f}" if who in seconds else "" for who in (_OURS, *_PEERS)]
    cells = [f"{job.share:.0%}", *cells, f"{fastest / seconds[_OURS]:.2f}"]
    if args.against:
        cells += [f"{seconds[_OTHER]:.3f}", f"{seconds[_OURS] / seconds[_OTHER]:.3f}"]
    return cells


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def _peak(file: Path, short: Feed, long: Feed) -> float:
    """Return the megabytes by which a long prompt raises the peak memory above a short one's."""
    session = tw.InferenceSession(file)
    session.run(None, short)  # This brings the weights into memory.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    loaded = _megabytes("VmRSS")
    session.run(None, long)
    return _megabytes("VmHWM") - loaded


def _memory(name: str, args: argparse.Namespace) -> list[str]:
    """Build once for all lengths, since a session would compile anew within the longest run."""
    short, *others = (prompt(PROMPTS[name], tokens) for tokens in (8, *_LENGTHS))
    dims = {"sequence_length": (1, _ROOM), "past_sequence_length": (0, _ROOM)}
    if "position_ids" not in short.batches[0]:  # Then the mask's length has a name of its own.
        dims["total_sequence_length"] = 1, _ROOM
    with tempfile.TemporaryDirectory() as folder:
        module, file = tw.from_onnx(short.path, dims=dims, **short.keywords), Path(folder, "a.tw")
        tw.build(module, threads=args.threads).save(file)
        return [f"{_alone(_peak, file, *short.batches, *job.batches):.0f}" for job in others]


def _alone(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new process, so that no earlier memory lingers."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {' '.join(JOBS)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--memory", action="store_true", help="measure a prompt's peak memory")
    args = parser.parse_args()
    known = PROMPTS if args.memory else JOBS
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"{unknown[0]} is not one of: {' '.join(known)}.")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1.")
    if args.against and args.memory:
        parser.error("--memory measures this checkout alone. Leave --against out.")
    if args.against and not (args.against / "tilewright").is_dir():
        parser.error(f"{args.against} is not a checkout of Tilewright.")
    headings = ["Tokens", *(f"{who}, s" for who in (_OURS, *_PEERS)), "Fastest peer over ours"]
    headings += [f"{_OTHER}, s", "Ours over it"] if args.against else []
    if args.memory:
        headings = [f"{tokens:,} tokens, MB" for tokens in _LENGTHS]
    print(f"| Job | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}", flush=True)
    for name in args.names or known:
        cells = (_memory if args.memory else _speed)(name, args)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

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
# It imports the other checkout's Tilewright first, and then these benchmarks.
_SERVE = f"""
import sys, tilewright
sys.path.insert(0, {str(Path(__file__).resolve().parents[1])!r})
from benchmarks.jobs import serve
serve()
"""


def _warmed(job: Job, engine: engines.Engine) -> Turn:
    """Run the largest batch, so that the engine compiles and allocates, and return its turn."""
    engine(max(job.batches, key=lambda feed: feed["input_ids"].size))

    def turn() -> tuple[float, list[np.ndarray]]:
        time.sleep(_PAUSE)
        start = time.perf_counter()
        answers = [job.answer(engine(feed), feed) for feed in job.batches]
        return time.perf_counter() - start, answers

    return turn


def serve() -> None:
    """Read a job from the standard input, and take a turn at it for each byte that follows."""
    job, threads = pickle.load(sys.stdin.buffer)
    turn = None
    while sys.stdin.buffer.read(1):
        # It compiles in its own first turn, which disturbs no other engine's.
        turn = turn or _warmed(job, engines.tilewright_untold(job, threads))
        pickle.dump(turn(), sys.stdout.buffer)
        sys.stdout.buffer.flush()


@contextmanager
def _in_checkout(checkout: Path, job: Job, threads: int) -> Iterator[Turn]:
    """Give a turn that another checkout takes, and times, in a process of its own."""
    env, pipe = os.environ | {"PYTHONPATH": str(checkout.resolve())}, subprocess.PIPE
    command = sys.executable, "-P", "-c", _SERVE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as other:
        pickle.dump((job, threads), other.stdin)

        def turn() -> tuple[float, list[np.ndarray]]:
            other.stdin.write(b"\n")
            other.stdin.flush()
            return pickle.load(other.stdout)

        yield turn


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
    turns = {who: _warmed(job, start(job, args.threads)) for who, start in openers.items()}
    with ExitStack() as stack:
        if args.against:
            turns[_OTHER] = stack.enter_context(_in_checkout(args.against, job, args.threads))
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
    """Call a function in a new process, so that no engine's threads or memory linger."""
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
        cells = _alone(_memory if args.memory else _speed, name, args)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Times whole jobs on real text and speech, beside ONNX Runtime, OpenVINO and CTranslate2.

    python -m benchmarks.jobs [NAME ...] [--threads 1] [--rounds 3] [--against CHECKOUT]
    python -m benchmarks.jobs --memory [NAME ...]

The engines take turns, and each time is the median of the rounds. Pooling and the search are timed,
but not tokenising or spectrograms. Tilewright runs untuned. In float32 its outputs must be close to
ONNX Runtime's, and its tokens the same. The other checkout runs only the jobs that generate no
tokens. It is told nothing of what is read, and gets the same file as the peers.

Exporting Whisper, T5 and the plain decoders needs `optimum-cli`, as `benchmarks.decoders` says.
"""

import argparse
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.jobs import engines, generators, memory
from benchmarks.jobs.decodings import DECODINGS, Tokens
from benchmarks.jobs.turns import OURS, REFERENCE, medians, served
from benchmarks.jobs.workloads import JOBS, PROMPTS
from tilewright.bench.peers import output_error

_OTHER, _CT2 = "The other checkout", "CTranslate2"
_PEERS = {REFERENCE: engines.onnxruntime, "OpenVINO": engines.openvino, _CT2: engines.ctranslate2}
_TOLERANCE = 1e-4  # of the largest answer


class _Table(NamedTuple):
    names: Collection[str]
    headings: list[str]
    cells: Callable[[str, argparse.Namespace], list[str]]


def _check_outputs(who: str, latest: dict[str, Any]) -> None:
    answers, expected = latest[who], latest[REFERENCE]
    if [x.shape for x in answers] != [x.shape for x in expected]:
        sys.exit(f"{who}'s answers have other shapes than {REFERENCE}'s.")
    if not (error := output_error(answers, expected)) <= _TOLERANCE:
        sys.exit(f"{who}'s answers are {error:.0e} from {REFERENCE}'s.")


def _time_headings(peers: Collection[str]) -> list[str]:
    return [*(f"{who}, s" for who in (OURS, *peers)), "Fastest peer over ours"]


def _time_cells(seconds: dict[str, float], peers: Collection[str]) -> list[str]:
    fastest = min(seconds[who] for who in peers if who in seconds)
    cells = [f"{seconds[who]:.3f}" if who in seconds else "" for who in (OURS, *peers)]
    return [*cells, f"{fastest / seconds[OURS]:.2f}"]


def _job_cells(name: str, args: argparse.Namespace) -> list[str]:
    job, openers = JOBS[name](), _PEERS | {OURS: engines.tilewright}
    if name in PROMPTS:
        del openers[_CT2]
    servers = {who: served(opener, job, args.threads) for who, opener in openers.items()}
    if args.against:
        servers[_OTHER] = served(engines.tilewright_untold, job, args.threads, args.against)
    with ExitStack() as stack:
        turns = {who: stack.enter_context(server) for who, server in servers.items()}
        seconds, _ = medians(turns, args.rounds, _check_outputs)
    cells = [f"{job.share:.0%}", *_time_cells(seconds, _PEERS)]
    if args.against:
        cells += [f"{seconds[_OTHER]:.3f}", f"{seconds[OURS] / seconds[_OTHER]:.3f}"]
    return cells


def _texts(answers: list[Tokens]) -> Tokens:
    return [tokens for batch in answers for tokens in batch]


def _agreement(found: Tokens, expected: Tokens) -> float:
    """Return the share of both sides' tokens that lie in the stretches that they have in common."""
    matchers = (SequenceMatcher(None, *pair, False) for pair in zip(found, expected, strict=True))
    common = sum(block.size for each in matchers for block in each.get_matching_blocks())
    return 2 * common / sum(map(len, found + expected))


def _decoding_cells(name: str, args: argparse.Namespace) -> list[str]:
    job = generators.with_builds(DECODINGS[name](), args.threads)
    openers = {REFERENCE: generators.onnxruntime, OURS: generators.tilewright}
    openers |= {_CT2: generators.ctranslate2} if len(job.files) > 1 else {}
    is_exact = job.precision == "float32"

    def check(who: str, latest: dict[str, Any]) -> None:
        if is_exact and who == OURS and latest[who] != latest[REFERENCE]:
            sys.exit(f"In {name}, {who}'s tokens are not {REFERENCE}'s.")

    with ExitStack() as stack:
        turns = {
            who: stack.enter_context(served(x, job, args.threads)) for who, x in openers.items()
        }
        untimed = None if is_exact else turns.pop(REFERENCE)()[1]  # It gives float32's tokens.
        seconds, latest = medians(turns, args.rounds, check)
    expected = _texts(untimed or latest[REFERENCE])
    shares = (
        f"{_agreement(_texts(latest[who]), expected):.1%}" if who in latest else ""
        for who in (OURS, _CT2)
    )
    return [str(sum(map(len, expected))), *_time_cells(seconds, (REFERENCE, _CT2)), *shares]


def _tables(args: argparse.Namespace) -> Sequence[_Table]:
    if args.memory:
        lengths = [f"{tokens:,} tokens, MB" for tokens in memory.LENGTHS]
        beams = [
            "Peak, 1 beam, MB",
            "4 beams",
            "Ratio",
            "Above the weights, MB",
            "4 beams",
            "Ratio",
        ]
        return (
            _Table(PROMPTS, lengths, lambda name, args: memory.prompt_cells(name, args.threads)),
            _Table(["whisper"], beams, lambda _, args: memory.whisper_cells(args.threads)),
        )
    if args.against:
        headings = ["Tokens", *_time_headings(_PEERS), f"{_OTHER}, s", "Ours over it"]
        return [_Table(JOBS, headings, _job_cells)]
    same = [f"Our tokens that are {REFERENCE}'s in float32", f"{_CT2}'s"]
    return (
        _Table(JOBS, ["Tokens", *_time_headings(_PEERS)], _job_cells),
        _Table(
            DECODINGS, ["New tokens", *_time_headings((REFERENCE, _CT2)), *same], _decoding_cells
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    every = "\n".join([*JOBS, *DECODINGS])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a job, or its start:\n{every}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--memory", action="store_true", help="measure peak memory")
    args = parser.parse_args()
    tables = _tables(args)
    known = [name for table in tables for name in table.names]
    if unknown := [x for x in args.names if not any(name.startswith(x) for name in known)]:
        parser.error(f"{unknown[0]} is not one of: {' '.join(known)}.")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1.")
    if args.against and args.memory:
        parser.error("--memory measures this checkout alone. Leave --against out.")
    if args.against and not (args.against / "tilewright").is_dir():
        parser.error(f"{args.against} is not a checkout of Tilewright.")
    for names, headings, cells in tables:
        if chosen := [name for name in names if name.startswith(tuple(args.names or [""]))]:
            print(f"| Job | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}", flush=True)
            for name in chosen:
                print(f"| {name} | {' | '.join(cells(name, args))} |", flush=True)
            print()


if __name__ == "__main__":
    main()

"""Whole jobs under `torch.compile`, beside eager mode: `encode` and `generate`.

    python -m benchmarks.compiled [--threads N] [NAME ...]
    python -m benchmarks.compiled --manual  # runs the recipes in docs/pytorch.md

Each row comes from a new process with an empty cache, and its second start from another process on
that cache. The timed calls have sizes that no earlier call had. A result that differs from eager
mode's is an error, and so is a build during the timing.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.samples import paragraphs
from tilewright import TilewrightWarning
from tilewright.bench.timing import latencies
from tilewright.torch_backend.builds import Builder

_SENTENCES, _NEW_TOKENS, _ROUNDS = 300, 32, 5


class Job(NamedTuple):
    module: torch.nn.Module  # whose `forward` is compiled
    call: Callable[[Any], torch.Tensor]
    first: list[Any]  # the inputs of the calls that compile
    timed: Any


def encode() -> Job:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    texts = [sentence for paragraph in paragraphs() for sentence in paragraph.split(". ")]
    call = partial(model.encode, convert_to_tensor=True)
    return Job(model, call, [texts[:_SENTENCES]], texts[_SENTENCES : 2 * _SENTENCES])


def generate(name: str, **options: Any) -> Job:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(paragraphs()[:9])).input_ids
    options |= {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False}

    def call(length: int) -> torch.Tensor:
        ids = torch.tensor([tokens[:length]])
        return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)

    return Job(model, call, [11, 17], 23)


_GPT, _SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
JOBS = {
    "encode": encode,
    "distilgpt2": partial(generate, _GPT),
    "distilgpt2-static": partial(generate, _GPT, cache_implementation="static"),
    "smollm2": partial(generate, _SMOL),
    "smollm2-static": partial(generate, _SMOL, cache_implementation="static"),
}


@contextlib.contextmanager
def _counting_builds() -> Iterator[list[None]]:
    builds, build = list[None](), Builder.build
    with mock.patch.object(Builder, "build", lambda *args: builds.append(None) or build(*args)):
        yield builds


def _peak_mb() -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def _start(name: str, freeze: bool, threads: int, times: bool) -> dict[str, float]:
    torch.set_num_threads(threads)
    module, call, first, timed = JOBS[name]()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, which loading may have set
    wanted, eager, before = [*map(call, [*first, timed])], module.forward, _peak_mb()
    ours = torch.compile(eager, backend="tilewright", dynamic=True, options={"freeze": freeze})

    def run(forward: Callable[..., Any], given: Any = timed) -> torch.Tensor:
        module.forward = forward
        return call(given)

    with _counting_builds() as builds:
        start = time.perf_counter()
        found = [run(ours, given) for given in first]
        figures = {"start": time.perf_counter() - start, "builds": len(builds)}
        torch.testing.assert_close([*found, run(ours)], wanted, atol=1e-5, rtol=0)
        figures["memory"] = _peak_mb() - before
        if times:
            figures |= latencies(
                {"eager": partial(run, eager), "ours": partial(run, ours)}, _ROUNDS
            )
    assert len(builds) == figures["builds"], "New sizes caused a build."
    return figures | {"weights": sum(x.nbytes for x in module.parameters()) / 1e6}


def row(name: str, freeze: bool, threads: int) -> str:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TILEWRIGHT_CACHE=cache),
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes,
    ):
        cold, warm = processes.map(partial(_start, name, freeze, threads), [True, False])
    return (
        f"| {name} | {'`freeze`' if freeze else 'Default'} | {cold['eager']:.2f} "
        f"| {cold['eager'] / cold['ours']:.2f} | {cold['builds']} "
        f"| {cold['start']:.0f}, {warm['start']:.0f} "
        f"| {cold['memory']:.0f} | {cold['weights']:.0f} |"
    )


def run_manual() -> None:
    warnings.simplefilter("error", TilewrightWarning)
    page = Path(__file__).parents[1] / "docs" / "pytorch.md"
    for recipe in re.findall(r"(?s)```py\n(.*?)```", page.read_text()):
        with _counting_builds() as builds:
            exec(recipe, {})
        assert builds, f"This recipe built nothing:\n{recipe}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--manual", action="store_true")
    options = parser.parse_args()
    if options.manual:
        run_manual()
        return
    print("| Job | Mode | Eager, s | Ratio | Builds | Starts, s | More memory, MB | Weights, MB |")
    for name in options.names or JOBS:
        for freeze in False, True:
            print(row(name, freeze, options.threads), flush=True)


if __name__ == "__main__":
    main()

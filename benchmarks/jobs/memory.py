"""Measures the peak memory of jobs, each in a new process that loads saved builds."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks.jobs import generators
from benchmarks.jobs.decodings import Decoding, whisper
from benchmarks.jobs.workloads import PROMPTS, prompt
from benchmarks.samples import Feed

LENGTHS = 1000, 2000, 4000
_ROOM = 4096


def _alone(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new process, so that no earlier memory lingers."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(function, *args).result()


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def _prompt_peak(file: Path, short: Feed, long: Feed) -> float:
    """Return the megabytes by which a long prompt raises the peak memory above a short one's."""
    session = tw.InferenceSession(file)
    session.run(None, short)  # This brings the weights into memory.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    loaded = _megabytes("VmRSS")
    session.run(None, long)
    return _megabytes("VmHWM") - loaded


def prompt_cells(name: str, threads: int) -> list[str]:
    """Build once for all lengths, since a session would compile anew within the longest run."""
    short, *others = (prompt(PROMPTS[name], tokens) for tokens in (8, *LENGTHS))
    dims = {"sequence_length": (1, _ROOM), "past_sequence_length": (0, _ROOM)}
    if "position_ids" not in short.batches[0]:  # Then the mask's length has a name of its own.
        dims["total_sequence_length"] = 1, _ROOM
    with tempfile.TemporaryDirectory() as folder:
        module, file = tw.from_onnx(short.path, dims=dims, **short.keywords), Path(folder, "a.tw")
        tw.build(module, threads=threads).save(file)
        return [f"{_alone(_prompt_peak, file, *short.batches, *x.batches):.0f}" for x in others]


def _decoding_peak(job: Decoding, threads: int) -> tuple[float, float]:
    """Return the process's peak in megabytes, and the part that the runs add to the weights."""
    engine = generators.tilewright(job, threads)
    loaded = _megabytes("RssAnon")
    for batch in job.batches:
        engine(batch)
    peak = _megabytes("VmHWM")
    return peak, peak - loaded - _megabytes("RssFile")  # Weights are mapped, and come in on use.


def whisper_cells(threads: int) -> list[str]:
    jobs = (generators.with_builds(whisper(beams), threads) for beams in (1, 4))
    peaks = zip(*(_alone(_decoding_peak, job, threads) for job in jobs), strict=True)
    return [
        cell for one, four in peaks for cell in (f"{one:.0f}", f"{four:.0f}", f"{four / one:.2f}")
    ]

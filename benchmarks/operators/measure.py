"""Builds, checks and times one case, in a process that may crash, hang or run out of memory."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime

import tilewright as tw
from benchmarks.operators.case import Case, problem
from tilewright.bench.timing import Timer, paired_ratio, time_in_turn

_NEWEST_OPSET = 28  # that ONNX Runtime opens
_TURN = 0.002  # seconds
_MOST_SECONDS, _MOST_BYTES = 120, 4 << 30


@dataclass(frozen=True)
class Method:
    threads: int = 1
    seconds: float = 0.1  # of timing, for each case
    cpu_time: bool = False

    def clock(self) -> float:
        return time.process_time() if self.cpu_time else time.perf_counter()


@dataclass
class Result:
    name: str
    form: str
    ours: float | None = None  # seconds
    theirs: float | None = None
    ratio: float | None = None
    build: float | None = None
    failure: str = ""  # a wrong result, or why there is none
    refusal: str = ""  # why ONNX Runtime cannot run the case


def measure_apart(case: Case, form: str, method: Method) -> Result:
    """Measure a case in a fork of this process, which has nothing to import."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(sender, case, form, method))
    child.start()
    sender.close()
    deadline = time.monotonic() + _MOST_SECONDS
    try:
        while not receiver.poll(0.05):
            if time.monotonic() > deadline:
                return Result(case.name, form, failure=f"no result in {_MOST_SECONDS} s")
            if _resident_bytes(child.pid) > _MOST_BYTES:
                return Result(case.name, form, failure=f"over {_MOST_BYTES >> 30} GB")
        return receiver.recv()
    except EOFError:
        child.join()
        return Result(case.name, form, failure=f"crashed with status {child.exitcode}")
    finally:
        child.kill()
        child.join()
        receiver.close()


def measure(case: Case, form: str, method: Method) -> Result:
    result, alone = Result(case.name, form), None
    try:
        if form == "between":
            model, feeds, _ = problem(case, "alone")
            alone = _session(model, 1).run(None, feeds)[0]
        model, feeds, dims = problem(case, form, alone)
        theirs = partial(_session(model, method.threads).run, None, feeds)
        # On several threads, ONNX Runtime's scatters lose updates to the same place.
        expected = theirs() if method.threads == 1 else _session(model, 1).run(None, feeds)
    except Exception as error:  # ONNX Runtime's errors have no common class
        result.refusal = _brief(error)
        if form == "between":
            return result
        model, feeds, dims = problem(case, form)
    try:
        start = method.clock()
        built = tw.build(tw.from_onnx(model, dims=dims), threads=method.threads)
        result.build = method.clock() - start
        ours = partial(built.run, feeds)
        found = ours()
    except Exception as error:
        result.failure = _brief(error)
        return result
    if result.refusal:
        result.ours = float(np.median(_times([ours], method)))
        return result
    # After a convolution, a few values fall on the other side of a rounding or a comparison.
    spared = 0.002 if form in ("between", "last") else 0
    faults = (mismatch(*pair, case.tolerance, spared) for pair in zip(found, expected, strict=True))
    result.failure = next(filter(None, faults), "")
    del found, expected
    times = _times([ours, theirs], method)
    result.ours, result.theirs = np.median(times, axis=0).tolist()
    result.ratio = paired_ratio(times[:, 1], times[:, 0])
    return result


def mismatch(
    found: np.ndarray, expected: np.ndarray, tolerance: float | None, spared: float = 0
) -> str:
    """Say how a result is wrong, if more than the share `spared` of its elements are."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"gives {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    if np.array_equal(found, expected):
        return ""
    x, y = found.astype(np.float64), expected.astype(np.float64)
    if tolerance is None:
        is_alike = np.allclose([x.mean(), x.std()], [y.mean(), y.std()], atol=0.1 * y.std())
        return "" if is_alike else "draws from another distribution"
    if found.dtype.kind == "f":
        largest = np.abs(y).max(where=np.isfinite(y), initial=0)
        limit = largest * max(tolerance, 4 * np.finfo(found.dtype).eps)
    else:
        limit = int(found.dtype.name in ("int8", "uint8"))  # a tie may be rounded either way
    share = 1 - np.isclose(x, y, rtol=0, atol=limit, equal_nan=True).mean()
    return f"{share:.2%} of a result is wrong" if share > spared else ""


def _times(runs: Sequence[Callable[[], object]], method: Method) -> np.ndarray:
    """Return the times by round and run. With CPU time, a busy machine makes no fewer rounds."""
    timers, end = [_timer(run, method) for run in runs], method.clock() + method.seconds
    return time_in_turn(timers, math.inf, is_settled=lambda _: method.clock() > end)


def _timer(run: Callable[[], object], method: Method) -> Timer:
    """Return a timer whose turns first warm the caches, unless a single run is long."""

    def seconds_of(calls: int) -> float:
        start = method.clock()
        for _ in range(calls):
            run()
        return (method.clock() - start) / calls

    if seconds_of(1) > 5 * _TURN:
        return partial(seconds_of, 1)
    calls = math.ceil(_TURN / max(min(seconds_of(1) for _ in range(3)), 1e-6))

    def turn() -> float:
        seconds_of(math.ceil(calls / 2))
        return seconds_of(calls)

    return turn


def _session(model: onnx.ModelProto, threads: int) -> onnxruntime.InferenceSession:
    """Open a model. An operator that is too new for ONNX Runtime is replaced by its body."""
    if model.opset_import[0].version > _NEWEST_OPSET:
        newest = [("", model.graph.node[-1].op_type)]
        typed = onnx.shape_inference.infer_shapes(model)
        model = onnx.inliner.inline_selected_functions(typed, newest, inline_schema_functions=True)
        model.opset_import[0].version = _NEWEST_OPSET
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _send_result(sender: Connection, case: Case, form: str, method: Method) -> None:
    sender.send(measure(case, form, method))


def _resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__

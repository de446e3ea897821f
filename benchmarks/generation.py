"""Times decoders beside ONNX Runtime and, if `llama-bench` is on the path, llama.cpp.

    python -m benchmarks.generation [NAME ...] [--threads 1 2] [--trials 0]

ONNX Runtime has its inputs and outputs bound, and shares one buffer for the past and the present
where its own attention operator can. All take turns, and each figure is a median of the rounds.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import tilewright as tw
from benchmarks.decoders import DECODERS, Decoder, gguf_twin
from tilewright.backend.peaks import measure_peaks
from tilewright.bench.error import PooledError
from tilewright.bench.timing import Timer, run_timer, time_in_turn
from tilewright.runtime.model import blank_state, manifest_of, repeatable

PAST, ROOM = "past_sequence_length", 1023
CASES = (64, 1), (1000, 1), (0, 256)  # the tokens of context, and the new ones
_GREEDY, _ROUNDS = 24, 3
_RESIDENT = """
import sys, numpy as np, tilewright as tw
model = tw.load(sys.argv[1])
state = model.new_state()
for n in range(1000):
    feed = {"input_ids": [[n]], "attention_mask": [[1] * (n + 1)], "position_ids": [[n]]}
    model.run({info.name: np.array(feed[info.name]) for info in model.inputs}, state)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmRSS" in line))
"""


def _feed(model: tw.Model, past: int, ids: np.ndarray) -> dict[str, np.ndarray]:
    total = past + len(ids)
    rows = {"input_ids": ids, "attention_mask": np.ones(total, np.int64)}
    rows["position_ids"] = np.arange(past, total)
    return {info.name: rows[info.name][None] for info in model.inputs}


def _bound(session: Any, feed: dict, past: dict, shares: bool) -> Callable[[], object]:
    import onnxruntime

    value, binding = onnxruntime.OrtValue.ortvalue_from_numpy, session.io_binding()
    shapes = [array.shape for array in session.run(None, feed | past)]
    room = [(0, 0), (0, 0), (0, feed["input_ids"].shape[1] * shares), (0, 0)]
    held = {n: value(x) for n, x in (feed | {n: np.pad(x, room) for n, x in past.items()}).items()}
    for name, given in held.items():
        binding.bind_ortvalue_input(name, given)
    for output, shape in zip(session.get_outputs(), shapes, strict=True):
        twin = held.get(output.name.replace("present", "past_key_values")) if shares else None
        held[output.name] = twin or value(np.zeros(shape, "float32"))
        binding.bind_ortvalue_output(output.name, held[output.name])
    return lambda: session.run_with_iobinding(binding) or held


def _llama_cpp(decoder: Decoder, threads: int, past: int, new: int) -> Timer:
    work = ("-p", 0, "-n", 16, "-d", past) if new == 1 else ("-p", new, "-n", 0)
    flags = "-m", gguf_twin(decoder.repo), "-t", threads, *work, "-r", 3, "-o", "json"

    def turn() -> float:
        done = subprocess.run(["llama-bench", *map(str, flags)], capture_output=True, check=True)
        return new / float(np.median(json.loads(done.stdout)[0]["samples_ts"]))

    return turn


def _same_tokens(decoder: Decoder, model: tw.Model, session: Any) -> str:
    """Say how often our greedy token is ONNX Runtime's, when both go on from its."""
    import tokenizers

    words = tokenizers.Tokenizer.from_pretrained(decoder.repo).encode("The best way to learn is")
    ids, state, past = np.array(words.ids), model.new_state(), blank_state(model, {})
    same, error = 0, PooledError()
    for _ in range(_GREEDY):
        feed = _feed(model, state.length, ids)
        (ours,), (theirs, *present) = model.run(feed, state), session.run(None, feed | past)
        names = (
            out.name.replace("present", "past_key_values") for out in session.get_outputs()[1:]
        )
        ids, past = theirs[0, -1:].argmax(-1), dict(zip(names, present, strict=True))
        same += ids[0] == ours[0, -1].argmax()
        error.add([ours], [theirs])
    return f"{same} of {_GREEDY} greedy tokens the same, logits {error.value:.0e} apart"


def _looked_up(decoder: Decoder) -> int:
    """Return the bytes of float tables beside a packed head, of which a token reads one row."""
    if not decoder.is_packed:
        return 0
    graph = onnx.load(decoder.path(), load_external_data=False).graph
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    return sum(4 * math.prod(each.dims) for each in graph.initializer if each.name in tables)


def measure(decoder: Decoder, threads: int, trials: int) -> None:
    import onnxruntime

    options, random = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(decoder.path(), options)
    dims = {"batch_size": 1, "sequence_length": (1, 512), PAST: (0, ROOM)}
    state = {"past_key_values.*": "present.*"}
    module = tw.from_onnx(decoder.path(), dims=dims, state=state)
    with tempfile.TemporaryDirectory() as folder:
        db = f"{folder}/a.db" if trials else None
        tuned = (
            f", tuned in {tw.tune(module, trials=trials, db=db, threads=threads).seconds:.0f} s"
            if db
            else ""
        )
        (model := tw.build(module, db=db, threads=threads)).save(file := f"{folder}/a.tw")
        resident = int(subprocess.check_output([sys.executable, "-c", _RESIDENT, file])) * 1024
    weights = manifest_of(model).weight_bytes
    cache = sum(array.nbytes for array in blank_state(model, {PAST: 1}).values())
    print(
        f"\n{decoder.name} on {threads} thread(s){tuned}: {weights / 1e6:.0f} MB of weights, "
        f"{(resident - weights - 1000 * cache) / 1e6:.0f} MB resident beyond them and the cache, "
        f"{_same_tokens(decoder, model, session)}"
    )
    streamed = weights - _looked_up(decoder)
    for past, new in CASES:
        feed = _feed(model, past, random.integers(1000, 20000, new))
        blank = blank_state(model, {PAST: past}).items()
        earlier = {name: random.standard_normal(x.shape, "float32") for name, x in blank}
        shares = "position_ids" not in feed
        runs = repeatable(model, feed | earlier), _bound(session, feed, earlier, shares)
        timers = [run_timer(run, pauses=True) for run in runs]
        if decoder.is_packed and shutil.which("llama-bench"):
            timers.append(_llama_cpp(decoder, threads, past, new))
        times = time_in_turn(timers, rounds=_ROUNDS)
        ours, ratios = np.median(times[:, 0]), np.median(times[:, 1:] / times[:, :1], axis=0)
        peers = map("{:.2f}× {}".format, ratios, ("ONNX Runtime", "llama.cpp"))
        read = (streamed + past * cache) / ours / measure_peaks(threads).bytes
        print(
            f"  {new} new after {past}: {new / ours:.0f} tokens/s, {', '.join(peers)}"
            + f", {read:.0%} of the bandwidth" * (new == 1),
            flush=True,
        )


def main() -> None:
    formatter = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(DECODERS)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--trials", type=int, default=0)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in args.names or DECODERS:
        for threads in args.threads:
            measure(DECODERS[name], threads, args.trials)


if __name__ == "__main__":
    main()

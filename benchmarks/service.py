"""A service on MiniLM that gets real sentences of mixed lengths from four threads.

    python -m benchmarks.service

Each runtime takes its turns in processes of its own, through the same `InferenceSession` code,
untuned. ONNX Runtime runs with its default threads, and also with one for each request.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.models import MODELS
from benchmarks.samples import paragraphs, tokenizer

_ROUNDS = 3
_SERVICE = """
import importlib, json, sys, time
start = time.perf_counter()
from concurrent.futures import ThreadPoolExecutor
import numpy as np

runtime, requests = importlib.import_module(sys.argv[1]), json.load(sys.stdin)
options = runtime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = runtime.InferenceSession(sys.argv[3], options)

def answer(ids):
    began, ids = time.perf_counter(), np.array([ids])
    session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    return time.perf_counter() - began

answer(requests[0])
first = time.perf_counter() - start
with ThreadPoolExecutor(4) as threads:
    list(threads.map(answer, requests[:40]))
    began = time.perf_counter()
    times = list(threads.map(answer, requests))
    rate = len(times) / (time.perf_counter() - began)
resident = int(next(line for line in open("/proc/self/status") if "VmRSS" in line).split()[1])
print(json.dumps([rate, *1e3 * np.quantile(times, (0.5, 0.99)), first, resident * 1024e-6]))
"""


def main() -> None:
    (encoder := tokenizer("minilm")).no_padding()
    texts = [s for text in paragraphs()[:170] for s in (*re.split(r"(?<=\.) ", text), text)]
    requests = [encoded.ids for encoded in encoder.encode_batch(texts[:600])]
    runtimes = {
        "Tilewright": ("tilewright", "0"),
        "ONNX Runtime": ("onnxruntime", "0"),
        "ONNX Runtime, 1 thread a request": ("onnxruntime", "1"),
    }
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"TILEWRIGHT_CACHE": folder, "ORT_DISABLE_TELEMETRY": "1"}
        env["TILEWRIGHT_DB"] = str(Path(folder, "none.db"))

        def turn(*args: str) -> list[float]:
            command = [sys.executable, "-c", _SERVICE, *args, MODELS["minilm"].path()]
            return json.loads(
                subprocess.check_output(command, input=json.dumps(requests), env=env, text=True)
            )

        rows = {"Tilewright, from an empty cache": turn(*runtimes["Tilewright"])}
        rounds = [[turn(*args) for args in runtimes.values()] for _ in range(_ROUNDS)]
    rows |= zip(runtimes, np.median(rounds, axis=0), strict=True)
    lengths = np.quantile(list(map(len, requests)), (0, 0.5, 1))
    print(
        "{} requests of {:.0f} to {:.0f} tokens, {:.0f} in the median.\n".format(
            len(requests), *lengths[[0, 2, 1]]
        )
    )
    print("| | Requests/s | Median, ms | 99th percentile, ms | First answer, s | Resident, MB |")
    print(f"|---|{'--:|' * 5}")
    for name, row in rows.items():
        print("| {} | {:.0f} | {:.1f} | {:.0f} | {:.2f} | {:.0f} |".format(name, *row))


if __name__ == "__main__":
    main()

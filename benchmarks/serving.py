"""The cost of a call on a tiny model, and what many calls and loads leave behind."""

import os
import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np

import tilewright as tw
from tests.networks import Net


def _held() -> str:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return f"{resident / 1e6:.1f} MB, {len(list(Path('/proc/self/task').iterdir()))} threads"


def main(path: str) -> None:
    net = Net()
    tw.build(tw.from_onnx(net.model(net.Relu(net.linear(net.input(1, 16), 16, 8))))).save(path)
    feeds = {"x": np.ones((1, 16), np.float32)}

    def load_run_close() -> None:
        with tw.load(path) as model:
            model.run(feeds)

    for _ in range(20):
        load_run_close()
    print(f"At first: {_held()}")
    with tw.load(path) as model:
        times = timeit.repeat(lambda: model.run(feeds), number=10_000, repeat=100)
    print(f"After a million calls of {100 * statistics.median(times):.1f} µs: {_held()}")
    for _ in range(1000):
        load_run_close()
    print(f"After a thousand loads: {_held()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/tiny.tw")

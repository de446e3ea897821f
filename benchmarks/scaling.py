"""Import and build time of a long chain of layers, at 2,000 nodes and at 20,000."""

import os
import tempfile
import time

import tilewright as tw
from tests.networks import Net


def _seconds(nodes: int) -> tuple[float, float]:
    net = Net()
    x = net.input(4, 16)
    for _ in range(nodes // 5):
        x = net.Softmax(net.Add(net.Relu(net.linear(x, 16, 16)), x))
    model, start = net.model(x), time.perf_counter()
    module = tw.from_onnx(model)
    imported = time.perf_counter()
    tw.build(module)
    return imported - start, time.perf_counter() - imported


if __name__ == "__main__":
    for nodes in (2_000, 20_000):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TILEWRIGHT_CACHE"] = cache
            print("{:,} nodes: import {:.1f} s, build {:.1f} s".format(nodes, *_seconds(nodes)))

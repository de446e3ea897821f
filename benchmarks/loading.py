"""What `tw.load` costs in time and memory, for builds of about 100 MB and 400 MB.

    python -m benchmarks.loading [CHECKOUT ...]

Each other checkout of Tilewright that is named builds and loads the same models, for comparison.
The files are in the page cache. Memory is the proportional set size, summed over the processes.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw

WIDTH, LAYERS, PROCESSES, REPEATS = 2048, (6, 24), 4, 7
BUILDER = """
import sys, tilewright as tw
tw.build(tw.from_onnx(sys.argv[1]), threads=1).save(sys.argv[2])
"""
# It prints its times, then waits with the model loaded until its input is closed.
SERVER = f"""
import os, sys, time, numpy as np, tilewright as tw
load, x = tw.load, np.ones((1, {WIDTH}), "float32")
path, forks = sys.argv[1], int(sys.argv[2])
def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start
model, loading = timed(lambda: load(path))
for _ in range(forks):
    if not os.fork():
        break
running = min(timed(lambda: model(x))[1] for _ in range(5))
os.write(1, f"{{os.getpid()}} {{loading}} {{running}}\\n".encode())
sys.stdin.read()
"""


def save_model(path: Path, layers: int) -> None:
    random = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(random.random((WIDTH, WIDTH), "float32") / WIDTH, f"w{n}")
        for n in range(layers)
    ]
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(layers)]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [1, WIDTH]) for n in (0, layers)
    )
    model = helper.make_model(helper.make_graph(nodes, "products", [first], [last], weights))
    onnx.save(model, path)


def proportional_megabytes(process: int) -> float:
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def serve(checkout: str, path: Path, apart: int = 1, forks: int = 0) -> tuple[float, float, float]:
    """Return the seconds of a load and of a run, and the megabytes of all the processes."""
    command = [sys.executable, "-P", "-c", SERVER, str(path), str(forks)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = os.environ | {"PYTHONPATH": checkout}
    servers = [subprocess.Popen(command, env=env, **pipes) for _ in range(apart)]
    said = [server.stdout.readline().split() for server in servers for _ in range(1 + forks)]
    megabytes = sum(proportional_megabytes(int(words[0])) for words in said)
    for server in servers:
        server.communicate()
    return float(said[0][1]), float(said[0][2]), megabytes


def main() -> None:
    print(
        f"| Build | Checkout | Load, ms | Run, ms | MB, 1 process | MB, {PROCESSES} forked "
        f"| MB, {PROCESSES} apart |\n| --: | --- | --: | --: | --: | --: | --: |"
    )
    for layers in LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            source, path = Path(folder, "model.onnx"), Path(folder, "model.tw")
            save_model(source, layers)
            for checkout in (str(Path(tw.__file__).parents[1]), *sys.argv[1:]):
                command = [sys.executable, "-P", "-c", BUILDER, str(source), str(path)]
                subprocess.run(command, env=os.environ | {"PYTHONPATH": checkout}, check=True)
                samples = [serve(checkout, path) for _ in range(REPEATS)]
                loading, running, alone = map(statistics.median, zip(*samples, strict=True))
                forked = serve(checkout, path, forks=PROCESSES - 1)[2]
                apart = serve(checkout, path, apart=PROCESSES)[2]
                print(
                    f"| {path.stat().st_size / 1e6:.0f} MB | {checkout} | {loading * 1e3:.0f} "
                    f"| {running * 1e3:.1f} | {alone:.0f} | {forked:.0f} | {apart:.0f} |"
                )


if __name__ == "__main__":
    main()

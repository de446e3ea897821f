"""Loading and running survive what may happen to the address space and to the file.

Each test runs in a process of its own, because a failure would kill it.
"""

import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net, feeds, onnxruntime_outputs

PRELUDE = """
import ctypes, mmap, os, pathlib, threading
import numpy as np
import tilewright as tw

x, y = np.load("x.npy"), np.load("y.npy")
def check(model):
    np.testing.assert_allclose(model(x)[0], y, rtol=1e-4, atol=1e-6)
"""


def classifier(seed):
    net = Net(seed=seed)
    hidden = net.Sin(net.linear(net.input(64, 96), 96, 256))  # which calls the C library
    return net.model(net.Softmax(net.linear(hidden, 256, 48)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("loading")
    for seed in (0, 1):
        tw.build(tw.from_onnx(classifier(seed)), threads=2).save(made / f"{seed}.tw")
    inputs = feeds(classifier(0))
    np.save(made / "x.npy", inputs["x"])
    np.save(made / "y.npy", *onnxruntime_outputs(classifier(0), inputs))
    return made


def run_script(folder, script):
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_code_links_when_the_free_pages_lie_gigabytes_apart(folder):
    script = """
stride, holes, load = 3 << 30, 64, tw.load
reserved = mmap.mmap(-1, stride * holes, mmap.MAP_PRIVATE, mmap.PROT_READ)
start = np.frombuffer(reserved, np.uint8).ctypes.data
for n in range(holes):
    ctypes.CDLL(None).munmap(ctypes.c_void_p(start + n * stride), (1 + n % 4) * mmap.PAGESIZE)
for model in [load("0.tw") for _ in range(20)]:
    check(model)
os._exit(0)  # before the reservation is unmapped, with all that now lies in its holes
"""
    run_script(folder, script)


def test_a_model_keeps_its_results_whatever_is_written_to_its_file(folder):
    script = """
path, ours, other = pathlib.Path("served.tw"), *(open(f"{n}.tw", "rb").read() for n in (0, 1))
path.write_bytes(ours)
model = tw.load(path)
for contents in (other, ours[:100], b""):
    path.write_bytes(contents)
    check(model)

def rewrite():
    for _ in range(200):
        path.write_bytes(other)

(writer := threading.Thread(target=rewrite)).start()
while writer.is_alive():
    check(model)

model.save(path)
assert path.read_bytes() == ours
check(model)
"""
    run_script(folder, script)


def test_a_file_that_is_cut_short_while_it_is_read_is_refused(folder):
    script = """
from tilewright.runtime import artifact

pathlib.Path("cut.tw").write_bytes(contents := open("0.tw", "rb").read())
allocate = artifact.allocate
artifact.allocate = lambda size: os.truncate("cut.tw", len(contents) - size // 2) or allocate(size)
np.testing.assert_raises_regex(tw.TilewrightError, "cut short", tw.load, "cut.tw")
"""
    run_script(folder, script)

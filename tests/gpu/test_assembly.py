"""NVIDIA's assembler takes every kernel, and keeps each one's values in registers."""

import itertools
import os
import re
import subprocess
from pathlib import Path

import pytest

import tilewright as tw
from benchmarks.models import MODELS
from tests.gpu import architectures
from tests.gpu.device import TOOLKIT
from tests.networks import Net
from tests.programs import program
from tilewright.compiler.compilation import Compilation
from tilewright.options.settings import Settings
from tilewright.schedule.knobs import ALGORITHM, DIRECT, replaying


def imported(name):
    if os.environ.get("PUBLISHED_MODELS"):  # which must be downloaded
        return tw.from_onnx(MODELS[name].path(), dims=MODELS[name].dims)
    return tw.from_onnx(getattr(architectures, name)())


@pytest.mark.parametrize(
    ("name", "archs"), [("resnet50", ["sm_90"]), ("minilm", ["sm_80", "sm_90"])]
)
def test_ptxas_assembles_every_kernel_without_spills(name, archs):
    """The PTX for the first architecture is assembled for each, as a later GPU's driver would."""
    settings = Settings.of(f"cuda:{archs[0]}")
    tasks = Compilation(imported(name), settings).tasks
    assert len(tasks) > 5
    for task in tasks:
        assert task.device == "cuda"
        options = task.schedule()[1].options.get(ALGORITHM, [DIRECT])
        kernels = (task.backend.compile(task.func, {ALGORITHM: each}) for each in options)
        for kernel, arch in itertools.product(kernels, archs):
            assert_assembles(kernel.device_code, arch, task.name)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_largest_tiles_on_the_tensor_cores_do_not_spill(dtype):
    net = Net()
    x = net.input(1, 4096, 4096, dtype=dtype)
    model = net.model(net.MatMul(x, x), net.attention(x, x, x, 32, 128, dtype=dtype))
    for task in Compilation(tw.from_onnx(model), Settings.of("cuda:sm_90")).tasks:
        name = task.schedule()[1].options[ALGORITHM][0]
        ranked = task.schedule(replaying({ALGORITHM: name}))[1].options[f"{name}.tiles"]
        for tiles in ranked[: int(os.environ.get("ASSEMBLED_TILES", "2"))]:
            kernel = task.backend.compile(task.func, {ALGORITHM: name, f"{name}.tiles": tiles})
            assert_assembles(kernel.device_code, "sm_90", f"{task.name} {tiles}")


def assert_assembles(ptx, arch, name):
    Path("a.ptx").write_text(ptx)
    line = program("ptxas", TOOLKIT / "bin"), "-v", f"-arch={arch}", "a.ptx"
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    in_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", done.stderr)
    assert in_memory == ["0"] * 3 * ptx.count(".entry"), f"{name}: {done.stderr}"

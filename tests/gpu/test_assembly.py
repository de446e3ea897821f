"""NVIDIA's assembler takes every kernel, and keeps each one's values in registers."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import tilewright as tw
from benchmarks.models import MODELS
from tests.gpu import architectures
from tests.gpu.device import TOOLKIT
from tests.programs import program
from tilewright.compiler.building import compile_task
from tilewright.settings import Settings
from tilewright.tasks import extract_tasks
from tilewright.transform.pipeline import optimize


def imported(name):
    if os.environ.get("PUBLISHED_MODELS"):  # which must be downloaded
        return tw.from_onnx(MODELS[name].path(), dims=MODELS[name].dims)
    return tw.from_onnx(getattr(architectures, name)())


@pytest.mark.parametrize(
    ("name", "arch"), [("resnet50", "sm_90"), ("minilm", "sm_90"), ("minilm", "sm_80")]
)
def test_ptxas_assembles_every_kernel_without_spills(name, arch):
    ptxas, settings = program("ptxas", TOOLKIT / "bin"), Settings.of(f"cuda:{arch}")
    tasks = extract_tasks(optimize(imported(name), settings))
    assert len(tasks) > 5
    for task in tasks:
        assert task.on_gpu
        Path("a.ptx").write_text(ptx := compile_task(task, {}, settings).ptx)
        done = subprocess.run(
            [ptxas, "-v", f"-arch={arch}", "a.ptx"], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        in_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", done.stderr)
        assert in_memory == ["0"] * 3 * ptx.count(".entry"), f"{task.name}: {done.stderr}"

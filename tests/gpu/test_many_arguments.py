"""Kernels with more arguments than a launch can take."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.gpu.device import TOOLKIT
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tests.programs import program
from tilewright.codegen import ptx
from tilewright.compiler.assembly import kernels
from tilewright.runtime.model import manifest_of


def most_parameters(code):
    return max(entry.count(".param") for entry in re.findall(r"(?s)\.entry .*?\)", "".join(code)))


def test_a_concat_of_600_inputs_assembles_and_runs(gpu):
    net = Net()
    model = net.model(net.Concat(*(net.input(2, name=f"x{n}") for n in range(600)), axis=0))
    built, inputs = tw.build(tw.from_onnx(model), target=gpu), feeds(model)
    (code,) = manifest_of(built).gpu.code
    assert most_parameters([code]) == 512
    Path("a.ptx").write_text(code)
    ptxas = program("ptxas", TOOLKIT / "bin")
    subprocess.run([ptxas, "-O0", f"-arch={gpu.removeprefix('cuda:')}", "a.ptx"], check=True)
    np.testing.assert_array_equal(built.run(inputs)[0], np.concatenate(list(inputs.values())))


def test_buffers_sizes_and_checks_may_all_go_through_the_table(gpu, monkeypatch):
    monkeypatch.setattr(ptx, "_MOST_PARAMS", 3)
    monkeypatch.setattr(kernels, "worker_count", lambda: 1)  # A patch does not reach a worker.
    monkeypatch.setenv("TILEWRIGHT_CACHE", "own")  # The shared one has kernels for the real limit.
    model = networks.encoder(2, "tokens")
    built = tw.build(tw.from_onnx(model, dims={"tokens": (1, 16)}), target=gpu)
    assert most_parameters(manifest_of(built).gpu.code) == 3
    for inputs in (feeds(model, tokens=n) for n in (3, 9)):
        assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))
    with pytest.raises(tw.TilewrightError, match="index is out of range"):
        built.run(inputs | {"ids": inputs["ids"] + 50})

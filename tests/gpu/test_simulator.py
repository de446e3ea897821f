"""The simulator notices the mistakes that it is there to find."""

import ctypes
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.base.workers import Workers
from tilewright.compiler.compilation import Compilation
from tilewright.options.settings import Settings
from tilewright.runtime.cuda import Memory, open_device
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample
from tilewright.tuner.measure.trial import Workload, runner_of


def error_of_a_product(old, new):
    """With its PTX changed."""
    net, settings = Net(), Settings.of("cuda:sm_90")
    model = net.model(net.MatMul(net.input(64, 48), net.weight(48, 64)))
    (task,) = Compilation(tw.from_onnx(model), settings).tasks
    kernel, sample = task.backend.compile(task.func, {}), Sample.of(task.func)
    ptx, count = re.subn(old, new, kernel.device_code)
    assert count
    work = Workload("", task.func, task.backend)
    return sample.error(runner_of(work, "", sample, replace(kernel, device_code=ptx)).run())


def read_from_the_host():
    with open_device("sm_90").current():
        memory = Memory(64)
        return ctypes.string_at(memory.address, 1)


@pytest.fixture
def in_a_worker(simulated, monkeypatch):
    """A fault spoils its process."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    with Workers(1) as workers:
        yield lambda *job: workers.map([partial(*job)], 120)[0]


def test_a_missing_barrier_gives_a_wrong_result(simulated):
    assert error_of_a_product("ret;", "ret;") <= ERROR_BUDGET < error_of_a_product(r"bar\..*", "")


def test_stray_accesses_are_faults(in_a_worker):
    for shift, status in [(4, "MISALIGNED_ADDRESS"), (4096, "ILLEGAL_ADDRESS")]:
        moved = r"(st\.global\.v4\S+\s+\[%rd\d+)[^]]*", rf"\1+{shift}"
        assert status in in_a_worker(error_of_a_product, *moved).detail
    assert in_a_worker(read_from_the_host).detail == "Segmentation fault"

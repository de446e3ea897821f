"""The simulator notices the mistakes that it is there to find."""

import ctypes
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.compiler.building import compile_task
from tilewright.runtime.cuda import Memory, open_device
from tilewright.settings import Settings
from tilewright.tasks import extract_tasks
from tilewright.transform.pipeline import optimize
from tilewright.tuner.measure import Bench, runner_of
from tilewright.tuner.sample import ERROR_BUDGET, Sample
from tilewright.tuner.workers import Workers


def error_of_a_product(old, new):
    """With its PTX changed."""
    net, settings = Net(), Settings.of("cuda:sm_90")
    model = net.model(net.MatMul(net.input(64, 48), net.weight(48, 64)))
    (task,) = extract_tasks(optimize(tw.from_onnx(model), settings))
    compiled = compile_task(task, {}, settings)
    ptx, count = re.subn(old, new, compiled.ptx)
    assert count
    bench = Bench("", task.func, task.own(settings), False)
    return runner_of(bench, "", Sample.of(task.func), replace(compiled, ptx=ptx)).error()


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

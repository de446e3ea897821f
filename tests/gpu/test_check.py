"""`make gpu-check` gives every part's result, and fails for a wrong one."""

import sys
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import gpu as benchmark
from benchmarks.networks import Bert
from tests.gpu import check, machine
from tests.gpu.device import tally
from tilewright.torch_backend.devices import run_on_cpu


def test_a_part_that_fails_or_crashes_leaves_the_later_results(capfd):
    scripts = {"a": "exit 3", "b": "kill -KILL $$", "c": "echo real: $REAL_GPU"}
    commands = {name: ["sh", "-c", script] for name, script in scripts.items()}
    assert not check.check(commands, 60)
    printed, summary = capfd.readouterr().out.split("=== 1 of 3 parts passed\n")
    assert "real: 1\n=== c: passed" in printed
    outcomes = [line.partition(" after")[0] for line in summary.splitlines()]
    assert outcomes == ["a: FAILED", "b: CRASHED (Killed)", "c: passed"]
    assert check.check({"c": commands["c"]}, 60)


def test_a_part_that_hangs_is_ended_though_it_ignores_the_interrupt(monkeypatch):
    monkeypatch.setattr(check, "_GRACE", 0.05)
    assert check.outcome_of(["sh", "-c", "trap '' INT; sleep 600"], 0.05) == "TIMED OUT"


def test_every_test_and_benchmark_for_a_real_gpu_is_a_part(monkeypatch):
    files = {path.stem.removeprefix("test_") for path in Path(__file__).parent.glob("test_*.py")}
    asked = []
    monkeypatch.setattr(sys, "argv", ["check"])
    monkeypatch.setattr(check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(check, "check", lambda commands, _: asked.extend(commands))
    with pytest.raises(SystemExit, match="1"):
        check.main()
    assert set(asked) == {"machine", *benchmark.WORK, *files} - {"check", "simulator"}


def test_all_unmet_requirements_are_named_at_once():
    assert not list(machine.unmet(machine.requirements()))
    old, missing = machine.unmet(["pytest<1", "no-such-package>=2", "other; python_version<'3'"])
    assert old == f"pytest is {pytest.__version__}, and pytest<1 is needed."
    assert missing == "no-such-package>=2 is missing."


@pytest.fixture
def setup(simulated, monkeypatch):
    """PyTorch cannot use the simulator, so its side of a comparison runs eagerly on the CPU."""
    monkeypatch.setattr(benchmark, "_by_events", partial(timeit.timeit, number=1))
    monkeypatch.setattr(benchmark, "_ROUNDS", 1)
    monkeypatch.setattr(benchmark, "_REPEATS", 1)
    monkeypatch.setattr(benchmark, "run_in_stream", run_on_cpu)
    monkeypatch.setattr(torch, "compile", lambda module, mode: module)
    torch.manual_seed(0)
    return benchmark.Setup(simulated, "a.db", {"trials": 1}, "cpu")


def test_a_product_that_is_quick_but_wrong_fails_its_timing(setup, monkeypatch, capsys):
    work = {"small": (torch.float32, partial(benchmark.matmul, size=32))}
    assert benchmark.report(setup, work)

    def without_barriers(*args, compile_kernels=benchmark.compile_kernels):
        ((task, kernel),) = compile_kernels(*args).items()
        return {task: replace(kernel, device_code=kernel.device_code.replace("bar.", "// "))}

    monkeypatch.setattr(benchmark, "compile_kernels", without_barriers)
    assert not benchmark.report(setup, work)
    assert capsys.readouterr().out.count("WRONG") == 1


@pytest.mark.filterwarnings("ignore:There is no record")
def test_a_network_is_timed_on_the_gpu_and_compared_with_float32(setup):
    before = tally("replayed graphs")
    row = benchmark.network(setup, torch.float16, Bert(64, 1, 9), torch.randint(9, (1, 8)))
    assert tally("replayed graphs") > before
    assert 1e-4 < row.error < 1e-2  # the rounding of float16, which a float32 run would not have

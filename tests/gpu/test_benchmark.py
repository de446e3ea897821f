import timeit
from functools import partial

import torch

from benchmarks import gpu as benchmark
from benchmarks.networks import Bert
from tilewright.torch_backend.devices import run_on_cpu


def test_the_comparisons_of_gpu_check_run_in_miniature(simulated, monkeypatch):
    monkeypatch.setattr(benchmark, "_by_events", partial(timeit.timeit, number=1))
    monkeypatch.setattr(benchmark, "_ROUNDS", 1)
    monkeypatch.setattr(benchmark, "run_in_stream", run_on_cpu)
    monkeypatch.setattr(torch, "compile", lambda module, mode: module)
    setup = benchmark.Setup(simulated, "a.db", {"trials": 4}, "cpu")
    for row in [
        benchmark.matmul(setup, torch.float16, 32),
        benchmark.network(setup, torch.float16, Bert(64, 1, 9), torch.randint(9, (1, 8))),
    ]:
        assert min(row.ours, row.theirs) > 0 < row.error < 0.01

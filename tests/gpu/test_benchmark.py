import timeit
from functools import partial

from benchmarks import gpu as benchmark
from tilewright.tuner.sample import ERROR_BUDGET


def test_the_comparisons_of_gpu_check_run_in_miniature(simulated, monkeypatch):
    monkeypatch.setattr(benchmark, "_by_events", partial(timeit.timeit, number=1))
    monkeypatch.setattr(benchmark, "race", partial(benchmark.race, rounds=1))
    for bout, sizes in [(benchmark.matmul, (32,)), (benchmark.encoder, (8, 1))]:
        ours, theirs, error = bout(simulated, "a.db", {"trials": 8}, *sizes, peer="cpu")
        assert min(ours, theirs) > 0 <= error <= ERROR_BUDGET

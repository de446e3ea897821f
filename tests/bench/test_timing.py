import numpy as np
import pytest

from tilewright.bench import timing


@pytest.mark.parametrize("count", [2, 3, 7])
def test_builds_a_hundredth_apart_are_told_apart_on_a_noisy_clock(
    count, monkeypatch, stopped_clock
):
    random, truth = np.random.default_rng(0), 1 + 0.01 * np.arange(count)
    drift = random.uniform(1, 1.5, (1000, 1))
    clock = iter((truth * drift * random.lognormal(0, 0.04, (1000, count))).flat)
    monkeypatch.setattr(timing, "run_timer", lambda *_: lambda: next(clock))
    times = timing.latencies(dict.fromkeys(map(str, truth)), seconds=600)
    assert np.diff(np.log(list(times.values()))) == pytest.approx(0.01, abs=0.005)

"""`tune` keeps to its time, keeps what it has measured, and builds what it prints.

The clock is imagined: only builds, passes, runs and trials move it.
"""

import sqlite3
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.commands import result, run
from tests.networks import Net, encoder, feeds
from tests.plans import imagine_times
from tilewright.base import deadline
from tilewright.cli import progress
from tilewright.compiler.assembly.assemble import Assembly
from tilewright.compiler.compilation import Compilation
from tilewright.runtime.model import manifest_of
from tilewright.tuner import budget, trials
from tilewright.tuner.precision import candidates, effects, planning, survey
from tilewright.tuner.tuning import Tuning

OPTIONS = {"db": "t.db", "threads": 1}


def network(seed=0):
    net = Net(seed=seed)
    x = net.input(4, 64)
    parts = [net.Mul(net.linear(net.Add(x, float(n)), 64, 32), 0.1**n) for n in range(3)]
    return net.model(net.Sum(*parts))


def draws(start=0):
    return [feeds(network(), seed) for seed in range(start, start + 8)]


@pytest.fixture
def timed(monkeypatch):
    """Return a call that tunes on the imagined clock, and gives the result and its seconds."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    for module in (deadline, budget, candidates, survey, effects):
        monkeypatch.setattr(module, "time", clock)

    def charge(owner, name, seconds):
        real = getattr(owner, name)

        def charged(*args, **keywords):
            found = real(*args, **keywords)
            clock.now += seconds
            return found

        monkeypatch.setattr(owner, name, charged)

    charge(Compilation, "_cut", 2)
    charge(Assembly, "artifact", 3)
    charge(effects.Probe, "error", 0.3)
    charge(trials.Trials, "_conclude", 1)

    def tune(module, **asked):
        start = clock.now = time.monotonic()
        return tw.tune(module, **asked, **OPTIONS), clock.now - start

    return tune


def built(module, **asked):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(no record|no plan)")
        return manifest_of(tw.build(module, **asked, **OPTIONS))


@pytest.mark.parametrize("limit", [0.1, 6, 15, 30, 70])
def test_any_time_is_kept_to_and_gives_what_builds(timed, monkeypatch, limit):
    imagine_times(monkeypatch)
    module = tw.from_onnx(network())
    tuned, seconds = timed(module, time=limit, inputs=draws(), error=0.01)
    assert limit - 10 <= seconds <= limit + 10 and tuned.trials
    manifest = built(module, error=0.01)
    assert manifest.error == tuned.error and bool(manifest.precisions) == (limit >= 15)
    assert not built(module).precisions


@pytest.mark.parametrize("limit", [0.1, 25])
def test_schedules_alone_keep_to_the_time_too(timed, limit):
    module = tw.from_onnx(encoder())
    _, seconds = timed(module, time=limit)
    assert limit - 10 <= seconds <= limit + 10
    assert any(kernel.tuned for kernel in built(module).kernels)


def test_several_targets_share_the_time(timed):
    tuned, seconds = timed(tw.from_onnx(encoder()), time=30, target=["host", "x86-64-v3"])
    assert 20 <= seconds <= 40 and tuned.seconds < 22


def test_an_import_that_takes_too_long_is_an_error(timed, monkeypatch):
    module = tw.from_onnx(network())
    monkeypatch.setattr(budget, "_OVERRUN", -1)
    monkeypatch.setattr(budget, "_OVERRUN_SHARE", -10)
    with pytest.raises(tw.TilewrightError, match="ran out while the model was being imported"):
        timed(module, time=0.5)


def test_with_little_time_large_tasks_get_more_than_their_defaults(monkeypatch):
    def search(limit):
        seen, compilation = [], Compilation(tw.from_onnx(encoder()))
        limits = budget.Budget(len(compilation.tasks), limit)
        Tuning(limits, f"{limit}.db", watch=seen.append).run(compilation, times_the_model=False)
        states = next(each.states for each in seen if each.states)
        return [state.trials for state in sorted(states, key=lambda state: state.task.flops)]

    monkeypatch.setattr(trials, "_USUAL_TRIAL", 1e4)
    monkeypatch.setattr(trials, "_TRIALS_FOR_PACE", 100)
    assert set(search(1e9)) == {1}
    hurried = search(1e3)
    assert hurried[0] == 0 and max(hurried) > 1


def test_short_runs_go_on_from_each_other_and_measure_nothing_twice(timed, monkeypatch, caplog):
    builds, probed = imagine_times(monkeypatch), []
    real = survey.layer_effects
    monkeypatch.setattr(survey, "layer_effects", lambda *x: (real(*x), probed.append(x[2]))[0])
    module, asked = tw.from_onnx(network()), {"inputs": draws(), "error": 0.01, "trials": 1}
    first, _ = timed(module, time=40, **asked)
    assert "The time ran out before these were measured" in caplog.text
    caplog.clear()
    whole, _ = timed(module, **asked)
    assert "time ran out" not in caplog.text and whole.tuned_ms <= first.tuned_ms
    assert len(probed) == len(set(probed)) == 4 and builds.count(["int16"] * 3) == 1

    def stages(model=module, **changes):
        seen = []
        with monkeypatch.context() as patch:
            patch.setattr(Tuning, "show", lambda _, stage, *more: seen.append(stage))
            timed(model, **asked | changes)
        return seen[: seen.index("preparing the tasks")]

    assert stages() == ["reading the samples"]
    assert not any("layer" in x or "variant" in x for x in stages(error=0.3, measure="max"))
    assert "timing each variant" in stages(inputs=draws(1))
    assert "timing each variant" in stages(tw.from_onnx(network(seed=1)))
    monkeypatch.setattr(planning, "release", lambda: "another")
    assert "timing each variant" in stages()


def test_a_short_run_on_new_samples_loses_no_plan_and_mixes_no_measures(timed, monkeypatch):
    imagine_times(monkeypatch)
    module, asked = tw.from_onnx(network()), {"error": 0.05, "trials": 1}
    timed(module, inputs=draws(), **asked)
    first = built(module, error=0.05).precisions
    for start, limit in enumerate((0.1, 5, 12), 1):
        tuned, _ = timed(module, inputs=draws(start), time=limit, **asked)
        assert not tuned.complete and built(module, error=0.05).error == tuned.error
        assert built(module, error=0.05).precisions == first

    in_max, _ = timed(module, inputs=draws(4), time=0.1, error=0.02, measure="max")
    assert (built(module, error=0.02).measure, built(module, error=0.02).error) == (
        "max",
        in_max.error,
    )
    own, _ = timed(module, inputs=draws(5), time=0.1, error=1e9, metric=lambda *_: 0)
    assert own.measure == "metric" and not built(module, error=1e9).precisions
    assert built(module, error=0.05, measure="l2").precisions == first


def test_an_interrupted_run_keeps_its_measurements_and_no_sample(monkeypatch):
    builds, inputs = imagine_times(monkeypatch), draws()
    onnx.save(network(), "m.onnx")
    module, asked = tw.from_onnx("m.onnx"), {"inputs": inputs, "error": 0.01, "trials": 1}

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(survey, "layer_effects", interrupt)
        tw.tune(module, **asked, **OPTIONS)
    run("tilewright db export e.jsonl --db t.db")
    assert result("tilewright db import e.jsonl --db moved.db")["measurements"] == 1
    tw.tune(module, **asked, db="moved.db", threads=1)
    assert builds.count(["int16"] * 3) == 1
    stored, first = Path("moved.db").read_bytes(), inputs[0]["x"].ravel()
    assert first[:2].tobytes() not in stored and f"{first[0]:.6f}"[:-1].encode() not in stored

    tw.tune(module, **asked | {"inputs": draws(1)}, db="moved.db", threads=1)
    with sqlite3.connect("moved.db") as connection:
        rows = "SELECT id FROM measurements ORDER BY tuned_at"
        before = connection.execute(rows).fetchall()
        run("tilewright db prune --db moved.db")
        assert len(before) == 2 and connection.execute(rows).fetchall() == before[1:]


def test_each_stage_shows_its_own_progress(monkeypatch):
    imagine_times(monkeypatch)
    monkeypatch.setattr(progress, "_NEW_LINE", 0)
    onnx.save(network(), "m.onnx")
    np.savez("in.npz", x=np.stack([feed["x"] for feed in draws()]))
    said = run("tune m.onnx --inputs in.npz --error 0.01 --trials 2 --threads 1").stderr
    for line in (
        "strict build: 8 of 8",
        "reach: 3 of 3",
        "variant: 2 of 4, int8",
        ": 2 of 2 trials",
    ):
        assert line in said
    assert all(
        "searching schedules" in line for line in said.splitlines() if " of 2 trials" in line
    )
    assert "4x64" in said and " - " not in said

"""A budget may be in the terms of the model's task, and every command keeps to that measure."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.commands import result, run
from tests.networks import Net, feeds
from tests.plans import imagine_times
from tilewright.cli.tune_summary import say_summary
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of

OPTIONS = {"db": "t.db", "threads": 1}
DEFINITIONS = {
    "top1": lambda a, b: np.mean(a.argmax(1) != b.argmax(1)),
    "cosine": lambda a, b: 1 - min((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))),
    "max": lambda a, b: abs(a - b).max(),
}


def network(rows=64):
    net = Net()
    x = net.input(rows, 64)
    return net.model(net.Add(net.linear(x, 64, 32), net.Mul(net.linear(x, 64, 32), 0.02)))


def draws(count, start=0, rows=64):
    return [feeds(network(rows), seed) for seed in range(start, start + count)]


def built(module, **asked):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no record")
        return tw.build(module, **asked, **OPTIONS)


def error_of(model, module, inputs, measure):
    strict = tw.build(module, math="strict")
    both = (np.float64(np.vstack([m.run(feed)[0] for feed in inputs])) for m in (model, strict))
    return DEFINITIONS[measure](*both)


def save(inputs):
    Path("in").mkdir()
    for number, feed in enumerate(inputs):
        np.savez(f"in/{number:02}.npz", **feed)


def test_each_measure_bounds_fresh_inputs_and_the_curve_shows_the_others(monkeypatch):
    imagine_times(monkeypatch)
    module, inputs = tw.from_onnx(network()), draws(24)
    for measure, budget in {"top1": 0.04, "cosine": 4e-4, "max": 0.1}.items():
        tuned = tw.tune(module, trials=1, inputs=inputs, error=budget, measure=measure, **OPTIONS)
        model = built(module, error=budget)
        assert tuned.measure == manifest_of(model).measure == measure
        assert 0 < tuned.error == manifest_of(model).error <= budget < tuned.curve[-1]["error"]
        assert 0.1 * budget < error_of(model, module, draws(40, 100), measure) <= 1.15 * budget
        (point,) = (point for point in tuned.curve if point["ms"] == tuned.tuned_ms)
        for name in DEFINITIONS:
            assert point[name] == pytest.approx(error_of(model, module, inputs, name), rel=1e-4)

    # The last tuning was in `max`, where 0.01 is tight. In `cosine` it admits any plan.
    assert "int4_weights" in manifest_of(built(module, error=0.05, measure="cosine")).precisions
    assert manifest_of(built(module, error=0.05, measure="cosine")).error < 0.05
    assert manifest_of(built(module, error=0.05)).precisions != {"int4_weights": 2}


def test_too_few_samples_for_a_budget_are_told_how_many_are_needed(monkeypatch, caplog, capsys):
    imagine_times(monkeypatch, {"float32": 1, "int16": 0.5})
    module, asked = tw.from_onnx(network(1)), {"error": 0.1, "measure": "top1", "trials": 1}
    few = tw.tune(module, inputs=draws(12, rows=1), **asked, **OPTIONS)
    assert few.tuned_ms == few.curve[0]["ms"] and "At least 36 such samples" in caplog.text
    assert "2.00 times as fast errs by 0 on these 12 samples" in caplog.text
    caplog.clear()
    enough = tw.tune(module, inputs=draws(37, rows=1), **asked, **OPTIONS)
    assert enough.tuned_ms == enough.curve[0]["ms"] / 2 and "samples" not in caplog.text

    say_summary(enough, Settings.of())
    said = capsys.readouterr().out
    assert "Precision gives 2.00×, and schedules 1.00×" in said and "looser --error" in said
    built(module, error=0.5)
    assert "An error of 0.5 gives no faster plan than 0.1 does" in caplog.text


def test_the_commands_a_config_and_a_night_take_the_measure(monkeypatch):
    imagine_times(monkeypatch, {"float32": 1, "int8": 0.5})
    onnx.save(network(), "m.onnx")
    save(draws(8))
    Path("c.toml").write_text('inputs = "in"\nerror = 0.3\nmeasure = "Max"\nthreads = 1')
    tuned = result("tune m.onnx --config c.toml --trials 1")
    assert tuned["measure"] == "max" and {"l2", "top1", "cosine"} < tuned["curve"][0].keys()
    run("tilewright db export e.jsonl")
    run("tilewright db import e.jsonl --db moved.db")
    assert "The max error was" in run("build --db moved.db").stdout
    assert "Give one with --error" in run("build --db moved.db --measure l2", 1).stderr
    figures = result("tilewright bench model.tw --inputs in")["measures"]
    assert figures == pytest.approx({name: tuned["curve"][-1][name] for name in figures})
    run("tilewright report")
    assert '<th class="number">top1</th>' in Path("report.html").read_text()

    Path("n.toml").write_text(
        f'{Path("c.toml").read_text()}\ntrials = 1\n[[model]]\npath = "m.onnx"'
    )
    (night,) = result("tilewright nightly n.toml")["models"]
    module, published = tw.from_onnx("m.onnx"), tw.load("out/m.tw")
    assert manifest_of(published).measure == night["measure"] == "max"
    assert night["error"] == pytest.approx(error_of(published, module, draws(8)[1::2], "max"))


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"measure": "top-1", "error": 0.1}, "Did you mean 'top1'"),
        ({"measure": "top1"}, "Give one with --error"),
        ({"measure": "max", "error": 0.1, "metric": max}, "Give only one"),
    ],
)
def test_a_measure_that_cannot_be_meant_is_refused(asked, cause):
    with pytest.raises(tw.TilewrightError, match=cause):
        tw.tune(tw.from_onnx(network()), inputs=draws(8), **asked)

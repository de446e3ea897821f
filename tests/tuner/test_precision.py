"""Plans stay within their budgets, are stored with their weights, and serve nothing else."""

import json
import logging
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.commands import result, run
from tests.networks import Net, feeds
from tilewright.bench.error import PooledError
from tilewright.bench.samples import Samples
from tilewright.runtime.model import manifest_of
from tilewright.tuner.measure import validation
from tilewright.tuner.precision import planning
from tilewright.tuner.precision.knapsack import Moves, Option

DIMS = {"n": "1:8@4"}
# What each variant takes of a layer's time, on an imagined machine.
COSTS = {"float32": 1, "float16_weights": 0.8, "int16": 0.6, "int8": 0.4, "int4_weights": 0.2}


def network(seed=0):
    """The second of its two branches hardly matters to the output."""
    net = Net(seed=seed)
    x = net.input("n", 64)
    return net.model(net.Add(net.linear(x, 64, 32), net.Mul(net.linear(x, 64, 32), 0.02)))


def draws(count, start=0):
    return [feeds(network(), seed, n=1 + seed % 8) for seed in range(start, start + count)]


def error_of(model, reference, inputs):
    error = PooledError()
    for feed in inputs:
        error.add(model.run(feed), reference.run(feed))
    return error.value


@pytest.fixture
def imagined_times(monkeypatch):
    """Speed is no subject for tests, so each layer's time follows from its variant."""

    def timed(_, builds):
        def seconds(build):
            names = [build.precision.variants.get(layer, "float32") for layer in build.layers]
            return np.array([COSTS[name] for name in names]) / 1e3

        return [seconds(build) for build, _ in builds]

    monkeypatch.setattr(planning.Planner, "_timed", timed)
    monkeypatch.setattr(
        planning, "layer_seconds", lambda c, times: dict(zip(c.layers, times, strict=True))
    )
    monkeypatch.setattr(planning, "promising", lambda *_: list(COSTS)[1:])
    monkeypatch.setattr(validation, "_SECONDS", 0)


def test_a_plan_meets_its_budget_and_is_tied_to_its_weights(imagined_times):
    onnx.save(network(), "m.onnx")
    module, options = tw.from_onnx("m.onnx", dims=DIMS), {"db": "t.db", "threads": 1}
    tuned = tw.tune(module, trials=10, inputs=iter(draws(24)), error=0.005, **options)
    errors, times = ([point[key] for point in tuned.curve] for key in ("error", "ms"))
    assert errors == sorted(errors) and times == sorted(times, reverse=True) and len(times) > 2
    assert 0 < tuned.error <= 0.005

    strict, fresh = tw.build(module, math="strict"), draws(40, start=100)
    with pytest.warns(tw.TilewrightWarning, match="no record"):
        within, loose = (tw.build(module, error=error, **options) for error in (0.005, 1))
    assert manifest_of(within).precisions == {"int16": 1, "int4_weights": 1}
    assert 0.0005 < error_of(within, strict, fresh) <= 1.15 * 0.005
    assert manifest_of(loose).precisions == {"int4_weights": 2}

    def built(flags=""):
        return result(f"build --db moved.db {flags}")["precisions"]

    run("tilewright db export e.jsonl --db t.db")
    assert "int4_weights" in Path("e.jsonl").read_text()
    assert result("tilewright db import e.jsonl --db moved.db")["plans"] == 1
    assert built() == manifest_of(within).precisions
    np.savez("all.npz", x=np.stack([feeds(network(), seed, n=4)["x"] for seed in range(9)]))
    said = result("tilewright bench model.tw --inputs all.npz")
    assert said["samples"] == 9 and 0.0005 < said["error"] < 0.006
    run("tilewright report --db moved.db")
    assert all(word in Path("report.html").read_text() for word in ("Time against", "int4_weights"))
    assert built("--precision float32") == {}
    onnx.save(network(seed=1), "m.onnx")
    assert "only for other weights" in run("build --db moved.db -o new.tw").stderr
    assert manifest_of(tw.load("new.tw")).precisions == {}

    tw.tune(tw.from_onnx("m.onnx", dims=DIMS), trials=1, **options)
    run("tilewright db prune --db t.db")
    assert result("tilewright db export e.jsonl --db t.db")["plans"] == 0


def test_a_plan_whose_error_varies_too_much_is_not_confirmed(imagined_times):
    """One held-out sample in four errs by 1, so their mean is within the budget, but by luck."""

    def metric(found, expected):
        return float(len(expected[0]) == 8 and np.abs(found[0] - expected[0]).max() > 1e-5)

    module = tw.from_onnx(network(), dims=DIMS)
    tuned = tw.tune(module, trials=2, inputs=draws(8), error=0.3, metric=metric, threads=1)
    assert tuned.error == 0


def test_held_out_samples_make_it_back_off_to_float32(imagined_times, caplog):
    """The metric forgives everything on the samples that choose, which have an odd length."""

    def metric(found, expected):
        return np.abs(found[0] - expected[0]).max() * (len(expected[0]) % 2 == 0)

    module = tw.from_onnx(network(), dims=DIMS)
    with caplog.at_level(logging.WARNING):
        tuned = tw.tune(module, trials=2, inputs=draws(8), error=1e-6, metric=metric, threads=1)
    assert tuned.tuned_ms == tuned.curve[0]["ms"] and len(tuned.curve) > 1
    assert "stays float32" in caplog.text


def test_a_night_publishes_only_within_its_budget():
    """It is timed for real, so it may or may not find a plan that is faster."""
    onnx.save(network(), "m.onnx")
    Path("samples").mkdir()
    for number, feed in enumerate(draws(8)):
        np.savez(f"samples/{number}.npz", **feed)
    entry = 'path = "m.onnx"\ndims = {n = "1:8@4"}\ninputs = "samples"\nerror = "1%"\ntrials = 2'
    Path("night.toml").write_text(f"threads = 1\n[[model]]\n{entry}")
    (model,) = result("tilewright nightly night.toml")["models"]
    assert model["status"] == "published" and "held-out" in model["reference"]
    strict = tw.build(tw.from_onnx("m.onnx", dims=DIMS), math="strict")
    assert error_of(tw.load("out/m.tw"), strict, draws(8)[1::2]) == pytest.approx(
        model["error"], abs=1e-6
    )
    assert result("tilewright db export e.jsonl")["plans"] == 1
    assert json.loads(Path("e.jsonl").read_text().splitlines()[-1])["curve"]["samples"] == 8


def test_moves_come_in_order_of_error_for_time_and_skip_what_is_beaten():
    options = {
        "a": [Option("fine", 2, 0.1), Option("poor", 2.5, 0.9), Option("coarse", 4, 1.0)],
        "b": [Option("fine", 1, 0.3)],
    }
    moves = Moves(options)
    assert [moves.plan(n) for n in (1, 2, 3)] == [
        {"a": "fine"},
        {"a": "fine", "b": "fine"},
        {"a": "coarse", "b": "fine"},
    ]
    assert moves.errors == pytest.approx([0, 0.1, 0.1**0.5, 1.09**0.5])
    assert (moves.within(0.5), moves.savings[-1]) == (2, 5)


def test_the_error_is_that_of_the_worst_output_pooled():
    error = PooledError()
    error.add(
        [np.float32([3, -np.inf]), np.int64([1, 2])], [np.float32([3, -np.inf]), np.int64([1, 2])]
    )
    error.add([np.float32([4.5]), np.int64([1, 2])], [np.float32([4]), np.int64([1, 2])])
    assert error.value == pytest.approx(0.1)
    error.add([np.float32([]), np.int64([1, 0, 0, 4])], [np.float32([]), np.int64([1, 2, 3, 4])])
    assert error.value == 0.25
    error.add([np.float32([np.nan]), np.int64([])], [np.float32([1]), np.int64([])])
    assert error.value == np.inf


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"y": np.ones((2, 64), "float32")}, "no input 'y'"),
        ({"x": np.ones((2, 63), "float32")}, "must have the shape"),
        ({"x": np.ones((2, 64))}, "must be float32"),
        ({"x": np.full((2, 64), np.nan, "float32")}, "holds NaN"),
        (draws(1)[0], "at least 8 different samples.*there are 7"),
    ],
)
def test_a_bad_sample_is_named(sample, cause):
    Path("in").mkdir()
    for number, feed in enumerate([*draws(7), sample]):
        np.savez(f"in/s{number}.npz", **feed)
    named = cause if "samples" in cause else f"s7.npz.*{cause}"
    with pytest.raises(tw.TilewrightError, match=named):
        tw.tune(tw.from_onnx(network(), dims=DIMS), inputs="in", error=0.01)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("shape", [(300, 1, 4096), (300, 4096)])
def test_stacked_samples_are_read_one_at_a_time(save, shape):
    net = Net()
    model, x = tw.build(tw.from_onnx(net.model(net.Neg(net.input(1, 4096))))), net.weight(*shape)
    save("all.npz", x=x)
    tracemalloc.start()
    with Samples("all.npz", model) as samples:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(samples) == 300 and peak < x.nbytes / 4
        np.testing.assert_equal(samples[7], ({"x": x[7].reshape(1, -1)}, [-x[7].reshape(1, -1)]))


def test_a_precision_needs_no_samples_and_says_what_it_does_not_know():
    onnx.save(network(), "m.onnx")
    said = run("build m.onnx --dim n=4 --precision int4")
    assert "error was not measured" in said.stderr and "2 in int4" in said.stdout
    assert "Add --from-db" in run("build m.onnx --dim n=4 --error 0.01", 1).stderr
    assert "--inputs" in run("tune m.onnx --dim n=4 --error 0.01", 1).stderr
    with pytest.raises(tw.TilewrightError, match="Did you mean 'int8'"):
        tw.build(tw.from_onnx(network(), dims=DIMS), precision="uint8")

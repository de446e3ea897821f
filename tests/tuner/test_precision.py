"""Plans stay within their budgets, are stored with their weights, and serve nothing else."""

import json
import logging
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.commands import result, run
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tests.plans import imagine_times, l2_error
from tilewright.base.target import host
from tilewright.bench.error import PooledError
from tilewright.bench.samples import Samples
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.plans import plan_key
from tilewright.database.store import Database
from tilewright.database.tables import plans
from tilewright.nightly.budget_check import BudgetCheck
from tilewright.runtime.model import artifact_of, manifest_of
from tilewright.tuner.precision.knapsack import Moves, Option
from tilewright.tuner.precision.reach import Disturbances

DIMS = {"n": "1:8@4"}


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
    return imagine_times(monkeypatch)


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


def planned(module, inputs, error, **options):
    """Return what `tune` gave, and a function that builds within any error."""
    options |= {"db": "t.db", "threads": 1}

    def build(error):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no record")
            return tw.build(module, error=error, **options)

    return tw.tune(module, trials=2, inputs=inputs, error=error, **options), build


def test_every_point_is_what_build_gives_with_the_margin(imagined_times):
    """Two layers have equal weights, and the output has an offset, a mask and noise."""
    net = Net()
    x, y, weights = net.input(4, 64), net.input(4, 64), net.weight(64, 32, fan_in=64)
    both = net.Add(net.MatMul(x, weights), net.Mul(net.MatMul(y, weights.copy()), 0.01))
    noisy = net.Add(both, net.RandomUniformLike(both, low=100.0, high=100.1))
    model = net.model(net.Where(np.arange(32) > 0, noisy, -1e9))
    module, inputs = tw.from_onnx(model), [feeds(model, seed) for seed in range(8)]
    tuned, build = planned(module, inputs, 0.003)
    assert manifest_of(build(0.003)).precisions == {"int16": 1, "int4_weights": 1}
    assert len(tuned.curve) > 2 and tuned.curve[-1]["error"] > 0.05
    with Samples(inputs, tw.build(module, math="strict")) as samples:
        for point in tuned.curve[1:]:
            built = build(point["error"])
            bounds = [l2_error(built, samples, range(0, 8, 2)).value / 0.9]
            for half in range(0, 8, 2), range(1, 8, 2):
                each = [l2_error(built, samples, [n]).value for n in half]
                middle = max(l2_error(built, samples, half).value, np.mean(each))
                bounds.append(middle + 2 * np.std(each, ddof=1) / 2)
            assert point["error"] == pytest.approx(max(bounds))
            assert point["l2"] == pytest.approx(l2_error(built, samples).value)
            assert point["error"] == manifest_of(built).error


def test_a_branch_that_no_sample_takes_stays_exact(imagined_times, caplog):
    net = Net()
    x, is_rare = net.input(4, 64), net.input(name="rare", dtype="bool")
    rare, usual = (net.graph(lambda: [net.linear(x, 64, 32)]) for _ in range(2))
    model = net.model(net.If(is_rare, then_branch=rare, else_branch=usual))
    inputs = [feeds(model, seed) | {"rare": np.array(seed == 8)} for seed in range(9)]
    built = planned(tw.from_onnx(model), inputs[:8], 1)[1](1)
    assert manifest_of(built).precisions == {"int4_weights": 1}
    assert "stay in float32" in caplog.text
    assert_close(built.run(inputs[8]), onnxruntime_outputs(model, inputs[8]))


def test_only_layers_whose_every_use_shows_in_both_halves_are_reached():
    net, expected = Net(), []
    x, flags = net.input(4, 32), net.input(4, name="flags")
    # Each of these is 1 in some samples: in none, in the choosing ones, in 0 and 1, in 5 to 7.
    never, choosing, once, late = net.Split(flags, outputs=4, num_outputs=4)
    taken = np.zeros((8, 4), "float32")
    taken[::2, 1] = taken[:2, 2] = taken[5:, 3] = 1

    def layer(x, is_reached=False):
        expected.append(is_reached)
        return net.MatMul(x, net.weight(32, 32))

    def turns(flag, is_reached):
        body = net.graph(lambda _, go, y: [go, layer(y, is_reached)], "int64", "bool", "float32")
        return net.Loop(net.Cast(net.Squeeze(flag), to=7), True, x, body=body)

    outputs = [layer(x, True), turns(never, False), turns(late, True), layer(net.Mul(x, never))]
    outputs += [net.Mul(layer(x), gate) for gate in (never, choosing, once)]
    outputs.append(net.Add(layer(x), -1e30))
    shared = net.Identity(net.weight(32, 32))
    outputs += [net.MatMul(x, shared), net.Mul(net.MatMul(net.Neg(x), shared), never)]
    for gates in ((late, late), (late, never)):  # the two products of each pair are merged
        source = net.Add(x, net.weight(32))
        heads = (net.Reshape(net.linear(source, 32, 32), [4, 2, 16]) for _ in gates)
        outputs += map(net.Mul, heads, gates)
    model = net.model(*outputs)
    compilation = Compilation(tw.from_onnx(model))
    inputs = [feeds(model, seed) | {"flags": taken[seed]} for seed in range(8)]
    with Samples(inputs, compilation.build({})) as samples:
        disturbances = Disturbances(compilation, compilation.layers, samples)
        witnesses = [disturbances.reach(layer).witnesses for layer in compilation.layers]
    assert list(map(bool, witnesses)) == [*expected, False, True, False]
    assert list(filter(None, witnesses)) == [[0], [6], [6]]


def test_the_error_covers_the_state_that_a_sample_leaves(imagined_times):
    """The output hardly depends on the layer, but the next run's would."""
    net = Net()
    x, before = net.input(4, 64), net.input(4, 32, name="before")
    after = net.Add(net.linear(x, 64, 32), before)
    model = net.model(net.Add(net.Mul(after, 1e-3), net.weight(32)), after)
    module = tw.from_onnx(model, state={"before": after})
    inputs = [{"x": feeds(model, seed)["x"]} for seed in range(8)]
    assert manifest_of(planned(module, inputs, 0.003)[1](0.003)).precisions == {"int16": 1}


def test_each_target_of_a_build_follows_its_own_plan(imagined_times):
    module, targets = tw.from_onnx(network(), dims=DIMS), ["host", "x86-64-v3"]
    tuned, _ = planned(module, draws(8), 0.005)
    with pytest.warns(tw.TilewrightWarning, match="no plan|no record"):
        built = tw.build(module, db="t.db", threads=1, error=0.005, target=targets)
    ours, other = (each.manifest for each in artifact_of(built).targets)
    assert ours.precisions and ours.error == tuned.error
    assert not other.precisions and other.error is None


@pytest.mark.skipif(host().arch != "x86_64", reason="the target is an x86 level")
def test_without_vnni_the_seven_bit_variants_are_tried_after_int16(monkeypatch):
    builds, net = imagine_times(monkeypatch, None), Net()
    model = net.model(net.linear(net.input(40, 64), 64, 32))
    inputs = [feeds(model, seed) for seed in range(8)]
    _, build = planned(tw.from_onnx(model), inputs, 0.04, target="x86-64-v3")
    assert builds[:3] == [[], ["int16"], ["int7_rotated"]] and ["int8"] not in builds
    assert manifest_of(build(0.04)).precisions.keys() < {"int7", "int7_rotated"}


def test_a_plan_is_tied_to_all_that_the_model_computes():
    def key(alpha=0.1, swapped=False, **options):
        net = Net()
        x, y = net.input("n", 32), net.input("n", 32)
        hidden = net.LeakyRelu(net.linear(x, 32, 32), alpha=alpha)
        model = net.model(net.Sub(*(hidden, y)[:: -1 if swapped else 1]))
        onnx.save(model, "m.onnx")
        module = tw.from_onnx("m.onnx" if options else model, dims=DIMS, **options)
        return plan_key(Compilation(module))

    keys = [key(), key(alpha=0.2), key(swapped=True), key(state={}), key(state={"y": "Sub_3:0"})]
    assert len(set(keys)) == len(keys) and key() == keys[0]


def test_a_plan_of_an_earlier_release_is_kept_but_not_used(imagined_times):
    onnx.save(network(), "m.onnx")
    _, build = planned(tw.from_onnx("m.onnx", dims=DIMS), draws(8), 1)
    assert manifest_of(build(1)).precisions
    with Database("t.db") as database, database.transaction(True) as connection:
        curve = connection.execute(plans.select()).one().curve
        del curve["version"]
        connection.execute(plans.update().values(curve=curve))
    with pytest.warns(tw.TilewrightWarning, match="another release.*tune.* again"):
        assert not manifest_of(build(1)).precisions
    assert result("tilewright db export e.jsonl --db t.db")["plans"] == 1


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


def test_a_night_with_a_budget_reports_the_error_of_what_it_publishes():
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
    assert json.loads(Path("e.jsonl").read_text().splitlines()[-2])["curve"]["samples"] == 8


def test_a_night_refuses_a_build_that_is_over_its_budget_on_the_held_out_samples():
    module = tw.from_onnx(network(), dims={"n": 4})
    inputs, narrow = (
        [feeds(network(), k, n=4) for k in range(8)],
        tw.build(module, precision="int8"),
    )
    error = error_of(narrow, strict := tw.build(module, math="strict"), inputs[1::2])
    with Samples(inputs, strict) as samples:
        assert BudgetCheck(samples, 1.01 * error).check(narrow) == error
        with pytest.raises(tw.TilewrightError, match=r"error is .*, over"):
            BudgetCheck(samples, 0.99 * error).check(narrow)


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
        np.testing.assert_equal(samples[7], ([{"x": x[7].reshape(1, -1)}], [-x[7].reshape(1, -1)]))


def test_a_precision_needs_no_samples_and_says_what_it_does_not_know():
    onnx.save(network(), "m.onnx")
    said = run("build m.onnx --dim n=4 --precision int4")
    assert "error was not measured" in said.stderr and "2 in int4" in said.stdout
    assert "Add --from-db" in run("build m.onnx --dim n=4 --error 0.01", 1).stderr
    assert "--inputs" in run("tune m.onnx --dim n=4 --error 0.01", 1).stderr
    with pytest.raises(tw.TilewrightError, match="Did you mean 'int8'"):
        tw.build(tw.from_onnx(network(), dims=DIMS), precision="uint8")

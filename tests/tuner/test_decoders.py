"""A merged decoder is tuned, planned, timed and checked from samples that hold no state."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import decoders
from tests.commands import result, run
from tests.plans import imagine_times
from tilewright.bench.inputs import made_up_runs
from tilewright.bench.runs import runs_of
from tilewright.bench.samples import Samples
from tilewright.bench.steps import split
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.precision import promising
from tilewright.runtime.model import manifest_of
from tilewright.tuner.budget import Budget
from tilewright.tuner.measure.usage import usages, usual_keys
from tilewright.tuner.precision.savings import layer_seconds
from tilewright.tuner.precision.timing import time_builds
from tilewright.tuner.tuning import Tuning

STATE = "--state past_key_values.*=present.*"


def sample(seed, tokens=5, source=7):
    random = np.random.default_rng(seed)
    return {
        "input_ids": random.integers(0, decoders.WORDS, (1, tokens)),
        "encoder_hidden_states": random.standard_normal((1, source, decoders.WIDTH), "float32"),
        "encoder_attention_mask": np.ones((1, source), np.int64),
    }


@pytest.fixture(scope="module")
def compilation():
    return Compilation(tw.from_onnx(decoders.translator(), state=decoders.STATE))


def test_steps_lead_and_the_first_run_counts_once_for_all_of_them(compilation):
    with Samples([sample(0, tokens=41)], compilation.build({})) as samples:
        runs = samples.representative()
    shapes = [(run.feed["input_ids"].shape, run.share) for run in runs]
    assert shapes == [((1, 1), 1 / 2), ((4, 1), 1 / 2), ((1, 40), 1 / 40), ((1, 1), 0)]
    step, beams, first = (usages(compilation, [run]) for run in runs[:3])
    every = usages(compilation, runs)
    assert all(every[key].calls >= 1 / 2 for key in step | beams)
    assert (rare := first.keys() - step - beams.keys()) and all(every[k].calls < 0.5 for k in rare)
    (task,) = (t for t in compilation.tasks if t.key in beams and "beams" in t.signature)
    sizes = {s.name: n for s, n in beams[task.key].cases[0].dims(task.func).items()}
    assert (sizes["beams"], sizes["stored sources"]) == (4, 1)


def test_the_first_trials_go_to_the_kernels_that_the_samples_call(compilation):
    model, seen = compilation.build({}), []
    runs = runs_of(model, split(model, sample(0)))
    tuning = Tuning(Budget.of(6, None), watch=seen.append, runs=runs)
    tuning.run(compilation, times_the_model=False)
    tried = {state.task.key for each in seen for state in each.states if state.trials}
    assert len(tried) == 6 and tried <= usages(compilation, runs).keys()


def test_plans_are_timed_on_both_branches(compilation):
    model = compilation.build({})
    runs = runs_of(model, split(model, sample(0)))
    (seconds,) = time_builds([lambda: model], runs)
    step, _, first = (run.profiler(model)() > 0 for run in runs)
    assert (first & ~step).any() and seconds[step | first].all()


def test_a_layer_that_is_stored_in_halves_still_has_its_time():
    model = decoders.decoder()
    for tensor in (x for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT):
        if (array := onnx.numpy_helper.to_array(tensor)).ndim == 2:
            tensor.raw_data = array.astype("float16").astype("float32").tobytes()
    halved = Compilation(tw.from_onnx(model, dims=decoders.DIMS, state=decoders.STATE))
    calls = np.ones(len(manifest_of(halved.build({})).calls))
    assert halved.layers and set(layer_seconds(halved, calls)) == set(halved.layers)
    offered = promising(halved.layers[0], halved.settings.target)
    assert "int8_weights" in offered and "float16_weights" not in offered


def test_made_up_feeds_take_the_cached_branch_first_and_then_the_other(compilation):
    model = compilation.build({})
    step, *_, first = made_up_runs(model)
    assert [run.feed["use_cache_branch"].item() for run in (step, first)] == [True, False]
    assert usual_keys(compilation) == set(usages(compilation, [step]))
    assert usages(compilation, [first]).keys() - usual_keys(compilation)


def test_the_commands_take_samples_without_a_state(compilation, monkeypatch, caplog):
    imagine_times(monkeypatch, {"float32": 1, "int16": 0.5})
    onnx.save(decoders.translator(), "m.onnx")
    Path("samples").mkdir()
    for seed in range(8):
        np.savez(f"samples/{seed}.npz", **sample(seed, source=4 + seed))
    said = run(f"tune m.onnx {STATE} --inputs samples --trials 2 --error 0.02 --threads 1")
    assert "stay in float32" not in said.stderr + caplog.text
    run("build --from-db")
    layers = len(compilation.layers) - 2  # these sources are too short for cross-attention to gain
    assert manifest_of(tw.load("model.tw")).precisions == {"int16": layers}
    timing = result("tilewright bench model.tw --inputs samples")
    assert timing["samples"] == 8 and 0 < timing["error"] < 0.02 and timing["step"]["ms"]
    ran = result("tilewright run model.tw --inputs samples/0.npz")
    assert ran["shapes"] == {"logits": [1, 5, decoders.WORDS]}


def test_a_night_checks_the_step_too():
    onnx.save(decoders.translator(), "m.onnx")
    np.savez("in.npz", **sample(0))
    entry = 'path = "m.onnx"\nstate = {"past_key_values.*" = "present.*"}\ninputs = "in.npz"'
    Path("night.toml").write_text(f"threads = 1\n[[model]]\n{entry}\ntrials = 1")
    (model,) = result("tilewright nightly night.toml")["models"]
    assert (model["status"], model["reference"]) == ("published", "ONNX Runtime")

"""A model that keeps a state gives what ONNX Runtime gives when the state is fed back by hand."""

import copy
import functools
import logging
import pickle
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import decoders
from tests.commands import result, run
from tests.decoders import DIMS, STATE, decoder, feed
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tests.programs import program
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.library.linking import Linker
from tilewright.runtime.model import artifact_of, blank_state, manifest_of

STREAMING = {"state": {"*_in": "*_out"}, "dims": {"frames": (1, 9), "batch": (1, 4)}}


@functools.cache
def built(form="plain", shared=2, batch=1):
    dims = DIMS | {"batch_size": (1, batch)}
    return tw.build(tw.from_onnx(decoder(form, shared), dims=dims, state=STATE), threads=2)


def advanced(model, *steps, seed=0):
    state = model.new_state()
    for tokens in steps:
        model.run(feed(model, state.length, tokens, seed=seed), state)
    return state


def next_logits(model, state):
    return model.run(feed(model, state.length, 1), state)


@pytest.mark.parametrize(
    ("form", "shared", "batch"),
    [("plain", 2, 1), ("plain", 4, 3), ("merged", 1, 1), ("grouped", 2, 1)],
)
def test_a_decoder_appends_in_place_and_agrees(form, shared, batch):
    model, source = built(form, shared, batch), decoder(form, shared)
    manifest, state = manifest_of(model), model.new_state()
    assert (manifest.state, manifest.carried) == (manifest.caches[:4], [])
    assert [info.name for info in model.outputs] == ["logits"]
    past = blank_state(model, {"batch_size": batch})
    for tokens in (5, 1, 1, 56, 1, 1, 3, 70, 1):
        inputs = feed(model, state.length, tokens, batch)
        logits, *present = onnxruntime_outputs(source, inputs | past)
        past = dict(zip(past, present, strict=True))
        assert_close(model.run(inputs, state=state), [logits])
    assert state.length == 139
    assert_close(list(state.arrays().values()), present)


@pytest.mark.parametrize("form", ["plain", "merged", "grouped"])
def test_no_kernel_copies_the_cache_and_every_weight_is_stored_once(form):
    compilation = Compilation(tw.from_onnx(source := decoder(form), dims=DIMS, state=STATE))
    outputs = (buffer for task in compilation.tasks for buffer in task.func.outputs)
    assert not [b for b in outputs if "past" in str(b.shape) and decoders.DEPTH in b.shape]
    tokens, prompts = (
        [t for t in compilation.tasks if t.is_primary == own] for own in (True, False)
    )
    assert prompts
    assert not [s for task in tokens for s in task.func.symbols if s.name == "sequence_length"]
    matrices = (tensor for tensor in source.graph.initializer if len(tensor.dims) == 2)
    stored = sum(len(data) for data in {tensor.raw_data for tensor in matrices})
    assert manifest_of(compilation.build({})).weight_bytes < 1.1 * stored


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_that_a_half_type_holds_exactly_are_stored_in_it(dtype):
    source = decoder("merged", 1, trained_in=dtype)
    model = tw.build(tw.from_onnx(source, dims=DIMS, state=STATE))
    halved = manifest_of(model).weight_bytes
    assert halved < 0.55 * manifest_of(built("merged", 1)).weight_bytes
    inputs = feed(model, 0, 5)
    expected = onnxruntime_outputs(source, inputs | blank_state(model, {}))[:1]
    assert_close(model.run(inputs, model.new_state()), expected)

    # One weight that is a single bit off keeps its whole matrix in float32.
    last = [each for each in source.graph.initializer if len(each.dims) == 2][-1]
    (values := np.frombuffer(last.raw_data, "uint32").copy())[-1] ^= 1
    last.raw_data = values.tobytes()
    model = tw.build(tw.from_onnx(source, dims=DIMS, state=STATE))
    assert manifest_of(model).weight_bytes == halved + 2 * values.size


def test_states_are_independent_and_can_be_copied_cut_and_reset():
    model = built()
    state, other = advanced(model, 6), advanced(model, 9, seed=1)
    twins = state.copy(), copy.deepcopy(state), pickle.loads(pickle.dumps(state))
    expected = next_logits(model, state)
    next_logits(model, other)
    model.run(feed(model, 7, 20, seed=2), state)
    state.truncate(6)
    for each in (state, *twins, model.new_state(advanced(model, 6).arrays())):
        np.testing.assert_array_equal(next_logits(model, each), expected)
        assert each.length == 7
    state.reset()
    np.testing.assert_array_equal(next_logits(model, state), next_logits(model, model.new_state()))
    for length in (-1, 2, 0.5, True):
        with pytest.raises(tw.TilewrightError, match="from 0 to 1"):
            state.truncate(length)


def test_a_failed_run_leaves_the_state_as_it_was_and_a_full_one_says_so():
    model = built("grouped")
    state = advanced(model, 80, 70)
    before, inputs = state.arrays(), feed(model, 150, 2)
    masked = inputs["attention_mask"] * (np.arange(152) > 0)
    wrong = {"out of range": {"input_ids": inputs["input_ids"] + 99}}
    wrong |= {"own rows": {"attention_mask": masked}, "agree": {"attention_mask": masked[:, 1:]}}
    for problem, changed in wrong.items():
        with pytest.raises(tw.TilewrightError, match=problem):
            model.run(inputs | changed, state)
    np.testing.assert_equal(state.arrays(), before)
    model.run(inputs, state)
    with pytest.raises(tw.TilewrightError, match=r"is full: it has 152 rows.*Truncate or reset"):
        next_logits(model, state)
    assert state.copy().length == 152


def test_a_state_moves_to_another_build_of_its_model():
    state, expected = advanced(built(), 5), next_logits(built(), advanced(built(), 5))
    assert_close(next_logits(wider := built("plain", 2, 3), state), expected)
    state.select([0, 0])
    with pytest.raises(tw.TilewrightError, match="another model"):
        next_logits(built(), state)
    wider.run(feed(wider, 6, 1, 2), state)
    assert state.lengths == [7, 7]


def test_a_run_needs_its_own_models_state():
    model = built()
    with pytest.raises(tw.TilewrightError, match="new_state"):
        model.run(feed(model, 0, 1))
    with pytest.raises(tw.TilewrightError, match="another model"):
        model.run(feed(model, 0, 1), advanced(built("plain", 4, 3), 2))
    with pytest.raises(tw.TilewrightError, match="Did you mean"):
        model.new_state({"past_key_values.0.keys": 0})


def test_other_states_carry_over_from_zeros():
    source, random = decoders.streaming(), np.random.default_rng(0)
    model = tw.build(tw.from_onnx(source, **STREAMING))
    state, given = model.new_state(), blank_state(model, {"batch": 2})
    for frames in (4, 1, 2):
        x = {"x": random.standard_normal((frames, 2, 8), "float32")}
        given["h_in"], total, given["window_in"] = onnxruntime_outputs(source, x | given)
        assert_close(model.run(x, state), [total])
    assert state.length == 0
    with pytest.raises(tw.TilewrightError, match="agree"):
        model.run({"x": np.zeros((1, 3, 8), "float32")}, state)


def test_a_branch_that_gives_an_empty_constant_leaves_that_state_as_it_was():
    net = Net()
    x, kept = net.input(2, 3), net.input(2, 3, name="past")
    arms = {
        "then_branch": net.graph(lambda: [net.Add(x, kept), np.zeros((0, 3), "float32")]),
        "else_branch": net.graph(lambda: [x, net.Neg(x)]),
    }
    y, present = net.If(net.input(1, name="later", dtype="bool"), outputs=2, **arms)
    model = tw.build(tw.from_onnx(net.model(y, present), state={"past": present}))
    state, ones = model.new_state(), np.ones((2, 3), "float32")
    each = [model(n * ones, np.array([n > 1]), state=state)[0][0, 0] for n in (1, 5, 7)]
    assert each == [1, 4, 6]


@pytest.mark.parametrize(
    ("state", "dims", "problem"),
    [
        ({"past_key_value.*": "present.*"}, DIMS, "No input matches"),
        ({"past_key_values.*": "presents.*"}, DIMS, "Did you mean 'present.0.key'"),
        ({"past_key_values.*": "present"}, DIMS, r"as many \*"),
        ({"input_ids": "logits"}, DIMS, "type and rank"),
        (STATE, {"sequence_length": 1, "past_sequence_length": 4}, "that grows a range"),
        (["a=b"], DIMS, "maps inputs to outputs"),
    ],
)
def test_a_wrong_tie_is_explained(state, dims, problem):
    with pytest.raises(tw.TilewrightError, match=problem):
        tw.from_onnx(decoder(), dims=dims, state=state)


def test_the_commands_offer_tune_and_recall_a_state():
    onnx.save(decoder(), "m.onnx")
    assert "--state 'past_key_values.*=present.*'" in run("tilewright tasks m.onnx").stderr
    flags = "--state past_key_values.*=present.* --dim sequence_length=1:8 --threads 1"
    assert result(f"tune m.onnx {flags} --dim past_sequence_length=0:40 --trials 30")["failed"] == 0
    assert result("build --from-db")["missing"] == 0
    model = tw.load("model.tw")
    assert_close(next_logits(model, advanced(model, 5)), next_logits(built(), advanced(built(), 5)))
    (peer,) = result("tilewright bench model.tw --against onnxruntime")["against"]
    assert peer["error"] < 1e-4


@pytest.mark.parametrize("precision", ["float16", "int8", "int4"])
def test_narrow_weights_are_shared_by_a_token_and_a_prompt(precision, caplog):
    caplog.set_level(logging.ERROR)
    module = tw.from_onnx(decoder("merged"), dims=DIMS, state=STATE)
    model, exact = tw.build(module, precision=precision), built("merged")
    table = 4 * decoders.WORDS * decoders.WIDTH
    assert manifest_of(model).weight_bytes - table < 0.6 * manifest_of(exact).weight_bytes
    (ours,), (theirs,) = (next_logits(each, advanced(each, 9)) for each in (model, exact))
    assert np.linalg.norm(ours - theirs) < (0.3 if precision == "int4" else 0.03) * np.linalg.norm(
        theirs
    )


def test_a_decoder_is_tuned_within_an_error_on_prompts():
    module = tw.from_onnx(decoder(), dims={"sequence_length": (1, 8)}, state=STATE)
    prompts = [feed(built(), 0, 2 + n % 5, seed=n) for n in range(8)]
    assert tw.tune(module, trials=2, inputs=prompts, error=0.05, threads=1).error <= 0.05


C_PROGRAM = """
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "libnet.h"
#include "libvoice.h"

static int step(net_context *context, net_state *state, int tokens, int64_t id) {
    int64_t ids[80];
    for (int n = 0; n < tokens; n++) ids[n] = id;
    net_tensor input = {ids, sizeof ids, {1, tokens}}, output = {NULL, 0, {0}};
    if (net_run_with_state(context, state, &input, &output)) return -1;
    printf("%.9g\\n", ((float *)output.data)[0]);
    free(output.data);
    return 0;
}

int main(void) {
    net_context *context = net_create(0);
    net_state *state = net_state_create();
    assert(!step(context, state, 5, 1) && !step(context, state, 1, 2));
    net_state *copy = net_state_copy(state);
    assert(step(context, state, 1, 999) && net_state_length(state) == 6);
    assert(!step(context, state, 80, 3) && !step(context, state, 80, 3));
    assert(step(context, state, 1, 3) && strstr(net_error(context), "is full"));
    assert(net_state_truncate(state, 167) && !net_state_truncate(state, 6));
    assert(!step(context, state, 1, 4) && !step(context, copy, 1, 4));
    assert(step(context, NULL, 1, 4) && strstr(net_error(context), "keeps a state"));
    net_state_destroy(copy);
    net_state_destroy(state);
    net_destroy(context);

    voice_context *other = voice_create(1);
    voice_state *first = voice_state_create(), *second = NULL;
    float x[16] = {1, 2, 3}, y[16];
    for (int n = 0; n < 3; n++) {
        voice_tensor input = {x, sizeof x, {1, 2, 8}}, output = {y, sizeof y, {0}};
        assert(!voice_run_with_state(other, n < 2 ? first : second, &input, &output));
        if (n == 0) second = voice_state_copy(first);
        printf("%.9g\\n", y[0]);
    }
    voice_state_destroy(first);
    voice_state_destroy(second);
    voice_destroy(other);
    return 0;
}
"""


def test_a_state_works_from_c():
    model, voice = built(), tw.build(tw.from_onnx(decoders.streaming(), **STREAMING))
    for name, each in (("net", model), ("voice", voice)):
        Linker(Path(f"lib{name}.so"), manifest_of(each).arch).write(artifact_of(each))
    Path("main.c").write_text(C_PROGRAM)
    flags = "-std=c99", "-Wall", "-Werror", "-I.", "-L.", "-Wl,-rpath,.", "-lnet", "-lvoice"
    subprocess.run([program("cc"), "main.c", *flags], check=True)
    found = np.array(subprocess.check_output("./a.out").split(), "float32")

    state, heard = model.new_state(), voice.new_state()
    steps = (5, 1), (1, 2), (80, 3), (80, 3)
    expected = [model(np.full((1, n), word), state=state)[0].flat[0] for n, word in steps]
    state.truncate(6)
    expected += [model(np.array([[4]]), state=state)[0].flat[0]] * 2
    x = np.pad(np.float32([1, 2, 3]), (0, 13)).reshape(1, 2, 8)
    first, second = (voice(x, state=heard)[0].flat[0] for _ in range(2))
    np.testing.assert_array_equal(found, [*expected, first, second, second])


def test_keys_and_values_may_be_gathered_in_a_model_with_a_cache():
    net = Net()
    x = net.input(1, "tokens", 16)
    seen = net.Concat(net.input(1, "past", 16, name="past"), x, axis=1)
    many = net.Resize(x, "", np.float32([1, 4, 1]))
    scores = net.MatMul(net.Tanh(many), net.Transpose(many, perm=[0, 2, 1]))
    source = net.model(net.MatMul(net.Softmax(scores), many), seen)
    dims = {"tokens": (1, 5), "past": (0, 20)}
    model = tw.build(tw.from_onnx(source, dims=dims, state={"past": seen}))
    for tokens in (1, 3):
        inputs = feeds(source, tokens=tokens, past=0)
        found = model.run({"x": inputs["x"]}, model.new_state())
        assert_close(found, onnxruntime_outputs(source, inputs)[:1])

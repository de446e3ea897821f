"""The items of a state can be selected, may differ in length, and drive a merged decoder."""

import functools
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import tilewright as tw
from tests import decoders
from tests.decoders import DIMS, STATE, decoder, translator
from tests.generation import UNREAD, Reference, follow_a_history, step
from tests.networks import Net, assert_close, onnxruntime_outputs
from tests.programs import program
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.library.linking import Linker
from tilewright.frontend.loading import import_model
from tilewright.ir.attention import attention_of
from tilewright.options.config import Options
from tilewright.runtime.model import artifact_of, blank_state, manifest_of

SOURCES = {
    "plain": functools.partial(decoder, "plain", has_mask=True),
    "merged": functools.partial(decoder, "merged", has_mask=True),
    "grouped": functools.partial(decoder, "grouped"),
    "translator": translator,
    "transcriber": functools.partial(translator, False, "cached_length"),
}


@functools.cache
def built(form, **dims):
    return tw.build(tw.from_onnx(SOURCES[form](), dims=DIMS | dims, state=STATE), threads=2)


def reference(form, lengths=(3, 7, 1), seed=0):
    is_encoded = form in ("translator", "transcriber")
    sources = [9 + 31 * n for n in range(len(lengths))] * is_encoded
    lengths = [2] * len(lengths) if is_encoded else lengths
    return Reference(SOURCES[form](), lengths, sources, form != "grouped", seed)


def started(form, steps=2, **keywords):
    model, expected = built(form), reference(form, **keywords)
    state = model.new_state()
    for _ in range(steps):
        step(model, state, expected)
    return model, state, expected


@pytest.mark.parametrize("form", SOURCES)
def test_any_history_of_runs_selections_and_cuts_agrees(form):
    state = follow_a_history(model := built(form), expected := reference(form), form, 40)
    found = state.arrays()
    assert found.keys() == expected.past.keys()
    assert_close(list(found.values()), [expected.past[name] for name in found])
    step(model, model.new_state(found), expected)


def test_selecting_moves_neither_a_cross_attention_cache_nor_a_common_prefix():
    model, state, expected = started("translator", 6, lengths=[1])
    shared = state._shared
    for rows in ([0, 0, 0, 0], [1, 1, 3, 0]):
        state.select(rows), expected.select(rows)
        step(model, state, expected)
    assert state._shared is shared
    assert {len(store) for store in shared.stores} == {1}
    store = state._caches.stacks[0].stores[0]
    store[:7] = marked = np.arange(4, dtype="float32").reshape(4, 1, 1)
    state.select([3, 2, 1, 0])
    assert (store[:7] == marked).all()
    restored = model.new_state(started("translator", lengths=[1])[1].arrays())
    restored.select([0, 0, 0])
    assert {len(store) for store in model.new_state(restored.arrays())._shared.stores} == {1}


@pytest.mark.parametrize(
    "form", [(True,), (True, "encoder_sequence_length_out"), (False, "cached_length")]
)
def test_the_beams_of_one_input_are_rows_of_one_attention(form):
    tasks = Compilation(tw.from_onnx(translator(*form), dims=DIMS, state=STATE)).tasks
    found = (attention_of(t.func.stages, t.func.outputs) for t in tasks if not t.func.is_opaque)
    assert "beams" in {str(axis.extent) for parts in filter(None, found) for axis in parts.rows}


def test_a_fixed_batch_is_selected_within_its_size():
    sizes = {"batch_size": decoders.HEADS, "encoder_sequence_length": 102}
    model, expected = built("translator", **sizes), reference("translator", [1] * 4)
    state = model.new_state()
    for rows in ([2, 2, 0, 1], [3, 0, 0, 1], [0, 1, 2, 3]):
        step(model, state, expected)
        state.select(rows), expected.select(rows)
    with pytest.raises(tw.TilewrightError, match=r"batch of 4:4.*--dim batch_size=1:4"):
        state.select([0])


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([0, 3], "no item 3. Give numbers from 0 to 2"),
        ([-1], "no item -1"),
        ([2**70], "no item 1180"),
        ([0.0], "list of item numbers"),
        ([[0], [1]], "list of item numbers"),
        ([0, [1]], "list of item numbers"),
        (1, "list of item numbers"),
        ([True, False, True], "flatnonzero"),
        ([0] * 1025, "batch_size=1:1025"),
    ],
)
def test_a_bad_selection_leaves_the_state_as_it_was(rows, problem):
    model, state, expected = started("translator")
    with pytest.raises(tw.TilewrightError, match=problem):
        state.select(rows)
    step(model, state, expected)


def test_selecting_nothing_resets_and_an_empty_state_has_nothing_to_select():
    model, state, _ = started("plain")
    state.select([])
    assert (state.length, state.lengths) == (0, [])
    with pytest.raises(tw.TilewrightError, match="Run the model on it first"):
        state.select([0])
    step(model, state, reference("plain", [4]))


def test_other_states_are_selected_along_their_own_batch_axes():
    source, random = decoders.streaming(), np.random.default_rng(0)
    model = tw.build(tw.from_onnx(source, state={"*_in": "*_out"}, dims={"batch": (1, 4)}))
    state, given = model.new_state(), blank_state(model, {"batch": 3})
    for rows in ([2, 2, 0, 1], [3, 1], [1, 0]):
        x = {"x": random.standard_normal((1, given["h_in"].shape[1], 8), "float32")}
        given["h_in"], total, given["window_in"] = onnxruntime_outputs(source, x | given)
        assert_close(model.run(x, state), [total])
        state.select(rows)
        given = {name: array[:, rows] for name, array in given.items()}
        assert state.lengths == [0] * len(rows)


@pytest.mark.parametrize(
    ("x", "past"), [((2, 5), (2, 2, 5)), ((2, 3, 5), (2, 3, 5)), ((1, 2, 5), (2, 1, 5))]
)
def test_a_state_whose_batch_axis_is_in_doubt_is_not_selected(x, past):
    net = Net()
    total = net.Add(net.ReduceSum(net.input(*x)), net.input(*past, name="past"))
    model = tw.build(tw.from_onnx(net.model(total, net.Neg(total)), state={"past": total}))
    model(np.ones(x, "float32"), state=(state := model.new_state()))
    with pytest.raises(tw.TilewrightError, match="which axis of the state is the batch"):
        state.select([1, 0])


def test_arrays_that_disagree_make_no_state():
    model = tw.build(
        tw.from_onnx(decoders.streaming(), state={"*_in": "*_out"}, dims={"batch": (1, 4)})
    )
    for shape, problem in (((3, 2, 8), "sizes that agree"), ((3,), "must have the shape")):
        with pytest.raises(tw.TilewrightError, match=problem):
            model.new_state({"h_in": np.zeros((1, 3, 8), "f"), "window_in": np.zeros(shape, "f")})


def test_beams_start_from_the_arrays_of_an_uneven_batch():
    model, state, expected = started("grouped")
    state = model.new_state(state.arrays())
    for rows in ([0, 0, 2, 2], [1, 1, 3, 2]):
        state.select(rows), expected.select(rows)
        step(model, state, expected)


def test_what_only_the_first_branch_needs_is_left_out_of_later_runs():
    source, name = translator(), "encoder_hidden_states"
    for node in (x for arm in source.graph.node[0].attribute for x in arm.g.node):
        node.input[:] = ["rounded" if each == name else each for each in node.input]
    source.graph.node.insert(0, helper.make_node("Round", [name], ["rounded"]))
    model = tw.build(tw.from_onnx(source, dims=DIMS, state=STATE))
    follow_a_history(model, Reference(source, [1, 1], [5, 9]), 0, 4)


@pytest.mark.parametrize("form", ["merged", "translator"])
def test_a_flag_that_contradicts_the_state_is_an_error(form):
    model, state, expected = started(form)
    feeds, logits, _ = expected.run()
    with pytest.raises(tw.TilewrightError, match=r"'use_cache_branch' is \[False\].*reset\(\)"):
        model.run(feeds | {"use_cache_branch": np.array([False])}, state)
    first = reference(form).run()[0] | {"use_cache_branch": np.array([True])}
    with pytest.raises(tw.TilewrightError, match=r"is \[True\], but the state has 0 rows"):
        model.run(first, model.new_state())
    assert_close(model(*feeds.values(), state=state), [logits])


@pytest.mark.parametrize("form", SOURCES)
@pytest.mark.parametrize("lengths", [(3, 7, 1), (2,)])
def test_a_state_that_meets_a_new_input_asks_for_a_reset(form, lengths):
    model, state, expected = started(form)
    feeds = reference(form, lengths, seed=1).run()[0]
    feeds.pop("use_cache_branch", None)
    with pytest.raises(tw.TilewrightError, match=r"For a new input, reset\(\) the state"):
        model.run(feeds, state)
    step(model, state, expected)


def test_an_input_that_a_run_does_not_read_may_be_anything_but_a_new_text():
    model, state, expected = started("transcriber")
    original = expected.encoded["encoder_hidden_states"]
    state.select([2, 2]), expected.select([2, 2])
    for given in (original, original[:0], np.zeros((1, 1, 1), "float32"), original * np.nan):
        feeds, logits, _ = expected.run()
        assert_close(model.run(feeds | {"encoder_hidden_states": given}, state), [logits])
    with pytest.raises(tw.TilewrightError, match="'encoder_hidden_states' is missing, and a first"):
        model.run({"input_ids": feeds["input_ids"]}, model.new_state())


def test_a_mask_that_misplaces_an_item_of_grouped_attention_is_an_error():
    model, state, expected = started("grouped")
    feeds, logits, _ = expected.run()
    for mask in (np.ones_like(expected.mask), expected.mask * (np.arange(9) > 0)):
        with pytest.raises(tw.TilewrightError, match=r"state\.lengths"):
            model.run(feeds | {"attention_mask": mask}, state)
    assert_close(model.run(feeds, state), [logits])


def test_samples_of_one_length_leave_the_batch_and_every_text_free():
    onnx.save(translator(), "m.onnx")
    sample = {name: x.shape for name, x in reference("translator").run()[0].items()}
    module = import_model("m.onnx", Options(state=STATE), lambda _: [sample] * 3)
    shapes = (param.type.shape[:2] for param in module.main.params[:3])
    assert {(size.low, size.high >= 1024) for shape in shapes for size in shape} == {(1, True)}


def test_a_saved_merged_decoder_is_driven_by_its_state_too():
    built("translator").save("m.tw")
    model, expected = tw.load("m.tw"), reference("translator")
    state = model.new_state()
    for rows in ([0, 0, 2, 2], [1, 0]):
        step(model, state, expected)
        state.select(rows), expected.select(rows)


C_PROGRAM = """
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include "libnet.h"

static int64_t number(void) {
    int64_t value = -1;
    return fread(&value, sizeof value, 1, stdin) ? value : -1;
}

/* Follows the commands on its input, and prints a line for each. */
int main(void) {
    net_context *context = net_create(0);
    net_state *state = net_state_create();
    for (int64_t command, values[64]; (command = number()) >= 0; puts("")) {
        if (command == 0) {
            net_tensor inputs[NET_INPUT_COUNT] = {{0}}, output = {0};
            for (int n = 0; n < NET_INPUT_COUNT; n++) {
                if (!(inputs[n].bytes = number())) continue;
                for (int d = 0; d < net_input(n)->rank; d++) inputs[n].shape[d] = number();
                assert(fread(inputs[n].data = malloc(inputs[n].bytes), inputs[n].bytes, 1, stdin));
            }
            if (net_run_with_state(context, state, inputs, &output))
                printf("%s", net_error(context));
            int64_t each = output.shape[1] * output.shape[2];
            for (int n = 0; output.data && n < output.shape[0]; n++)
                printf("%.9g ", ((float *)output.data)[n * each + each - 1]);
        } else if (command == 1) {
            int64_t count = number();
            for (int n = 0; n < count; n++) values[n] = number();
            if (net_state_select(state, values, count)) printf("%s", net_error(NULL));
            net_state_lengths(state, values);
            for (int n = 0; n < net_state_items(state); n++) printf(" %d", (int)values[n]);
        } else {
            net_state *copy = net_state_copy(state);
            net_state_destroy(state);
            assert(!net_state_truncate(state = copy, number()));
        }
    }
    net_state_destroy(state);
    net_destroy(context);
    return 0;
}
"""


def lines_from_c(model, commands):
    Linker(Path("libnet.so"), manifest_of(model).arch).write(artifact_of(model))
    Path("main.c").write_text(C_PROGRAM)
    flags = "-std=c99", "-Wall", "-Werror", "-I.", "-L.", "-Wl,-rpath,.", "-lnet"
    subprocess.run([program("cc"), "main.c", *flags], check=True)

    def tensor(x):
        return np.int64([0] if x is None else [x.nbytes, *x.shape]).tobytes() + (
            b"" if x is None else x.tobytes()
        )

    def encoded(command):
        if isinstance(command, dict):
            return bytes(8) + b"".join(tensor(command.get(info.name)) for info in model.inputs)
        return np.int64(
            [2, command] if isinstance(command, int) else [1, len(command), *command]
        ).tobytes()

    given = b"".join(map(encoded, commands))
    return subprocess.check_output("./a.out", input=given).decode().splitlines()


@pytest.mark.parametrize("form", ["grouped", "translator", "transcriber"])
def test_c_selects_as_python_does(form):
    model, expected, commands, wanted = built(form), reference(form), [], []
    state = model.new_state()
    for action in (
        [0, 0, 1, 1, 2, 2],
        [1, 1, 3, 2, 4, 4],
        [0, 1, 2, 2, 5, 4],
        7,
        [4, 0, 5],
        [2, 2, 1],
        [1],
    ):
        for _ in range(2):
            feeds = expected.run()[0]
            commands.append({k: x for k, x in feeds.items() if k not in UNREAD or not state.length})
            wanted.append(model.run(feeds, state)[0][:, -1, -1])
        for each in (state, expected):
            each.truncate(action) if isinstance(action, int) else each.select(action)
        commands.append(action)
        wanted.append([] if isinstance(action, int) else state.lengths)
    other = reference(form, [2], seed=1).run()[0]
    commands += [
        [1],
        [0] * 3,
        {k: x for k, x in other.items() if k != "use_cache_branch"},
        other,
        [],
    ]
    *lines, bad, _, new, flagged, emptied = lines_from_c(model, commands)
    for line, numbers in zip(lines, wanted, strict=True):
        np.testing.assert_array_equal(np.array(line.split(), "float32"), numbers)
    assert bad.endswith(f"no item 1. Give numbers from 0 to 0. {state.lengths[0]}")
    assert "reset the state first" in new
    assert ("'use_cache_branch' is false" in flagged) == (form != "grouped")
    assert not emptied


def test_c_selects_other_states_too():
    source, random = decoders.streaming(), np.random.default_rng(0)
    model = tw.build(tw.from_onnx(source, state={"*_in": "*_out"}, dims={"batch": (1, 4)}))
    first, second = ({"x": random.standard_normal((1, n, 8), "float32")} for n in (3, 4))
    model.run(first, state := model.new_state())
    state.select([2, 2, 0, 1])
    *_, lengths, line = lines_from_c(model, [first, [2, 2, 0, 1], second])
    assert lengths.split() == ["0"] * 4
    assert np.float32(line) == model.run(second, state)[0].flat[3]

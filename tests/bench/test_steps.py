"""A decoder's sample is run as generation would run it: a first run, and then a step."""

import functools

import numpy as np
import pytest

import tilewright as tw
from tests import decoders
from tests.networks import assert_close
from tests.plans import l2_error
from tilewright.bench.error import PooledError
from tilewright.bench.measures import errors_on
from tilewright.bench.runs import results, runs_of
from tilewright.bench.samples import Samples
from tilewright.bench.steps import split

IDS = np.arange(1, 13).reshape(2, 6)


@functools.cache
def built(form, precision=None, **dims):
    model = decoders.translator() if form == "translator" else decoders.decoder(form, has_mask=True)
    return tw.build(tw.from_onnx(model, dims=dims, state=decoders.STATE), precision=precision)


def translation(tokens, source=6):
    hidden = np.random.default_rng(0).standard_normal((1, source, decoders.WIDTH), "float32")
    mask = np.ones((1, source), np.int64)
    ids = IDS[:1, :tokens]
    return {"input_ids": ids, "encoder_hidden_states": hidden, "encoder_attention_mask": mask}


def logits_in_one_run(model, sample):
    return model.run(sample, model.new_state())[0]


@pytest.mark.parametrize(
    ("form", "mask", "lasts"),
    [
        ("plain", [[1] * 6, [0, 0, 0, 1, 1, 1]], [5, 5]),
        ("grouped", [[1, 1, 1, 0, 0, 0], [1] * 6], [2, 5]),
    ],
)
def test_the_step_takes_each_items_last_real_token(form, mask, lasts):
    model, sample = built(form), {"input_ids": IDS, "attention_mask": np.array(mask)}
    first, step = feeds = split(model, sample)
    assert first["input_ids"].shape == (2, 5)
    assert step["input_ids"].tolist() == IDS[[0, 1], lasts, None].tolist()
    expected = logits_in_one_run(model, sample)[[0, 1], lasts, None]
    assert_close(results(model, feeds)[:1], [expected])
    assert [run.profiler(model)().any() for run in runs_of(model, feeds)] == [True, True]


@pytest.mark.parametrize("flag", [{}, {"use_cache_branch": np.array([False])}])
def test_a_source_as_long_as_the_tokens_is_not_cut(flag):
    model, sample = built("translator"), translation(6, source=6) | flag
    expected = logits_in_one_run(model, sample)
    found = results(model, split(model, sample))
    assert_close([found[0], found[-1]], [expected[:, -1:], expected[:, :-1]])
    sizes = [array.size for array in found[1:-1]]
    assert sorted(sizes) == [0] * 4 + [6 * decoders.WIDTH] * 4  # no cross-attention cache is kept


@pytest.mark.parametrize(("tokens", "lengths"), [(1, [1] * 6), ((1, 3), [3, 2, 1])])
def test_tokens_that_are_too_many_for_one_run_take_several(tokens, lengths):
    model, sample = built("translator", sequence_length=tokens), translation(6)
    feeds = split(model, sample)
    assert [feed["input_ids"].size for feed in feeds] == lengths
    expected = logits_in_one_run(built("translator"), sample)
    assert_close(results(model, feeds)[:1], [expected[:, -1:]])


def test_a_single_token_is_repeated_and_a_step_stays_as_it_is():
    model, mask = built("grouped"), np.array([[1, 0, 0], [1, 1, 1]])
    first, step = split(model, {"input_ids": IDS[:, :3], "attention_mask": mask})
    assert first["attention_mask"].tolist() == mask.tolist()
    assert (step["input_ids"].tolist(), step["attention_mask"].sum(1).tolist()) == (
        [[1], [9]],
        [2, 4],
    )

    model = built("translator")
    model.run(translation(3), state := model.new_state())
    held = translation(1) | state.arrays() | {"use_cache_branch": np.array([True])}
    assert split(model, held) == [held]
    longer = held | translation(3)
    assert_close(results(model, split(model, longer))[:1], [model.run(longer)[0][:, -1:]])


def test_a_mask_with_a_range_of_its_own_is_cut_too():
    model = built("grouped", total_sequence_length=(1, 100))
    sample = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
    feeds = split(model, sample)
    assert [feed["attention_mask"].shape[1] for feed in feeds] == [5, 6]
    assert_close(results(model, feeds)[:1], [logits_in_one_run(model, sample)[:, -1:]])


def test_a_step_that_the_model_refuses_leaves_one_run(caplog):
    model = built("plain", past_sequence_length=(0, 3))
    with Samples([{"input_ids": IDS, "attention_mask": np.ones_like(IDS)}], model) as samples:
        assert len(samples[0][0]) == 1 and "stays one run" in caplog.text


@pytest.mark.parametrize("mask", [IDS[:, :4], np.tile(IDS, 2), IDS[0], IDS[:1], IDS[:0]])
def test_a_mask_of_the_wrong_shape_is_not_cut_to_fit(mask):
    with pytest.raises(tw.TilewrightError, match=r"Sample 1 does not suit.*attention_mask"):
        Samples([{"input_ids": IDS, "attention_mask": mask}], built("plain"))[0]


def test_a_narrowed_build_steps_on_its_own_cache():
    exact, narrow, sample = built("translator"), built("translator", "int8"), translation(5)
    first, step = split(exact, sample)
    logits = []
    for model in narrow, exact:
        model.run(first, state := model.new_state())
        logits.append(model.run(step, state))
    seen = []
    with Samples([sample], exact) as samples:
        errors_on(narrow, samples, [], lambda *both: seen.append(both) or 0)
        assert l2_error(narrow, samples, [0]).value >= PooledError().add(*logits) > 0
    np.testing.assert_equal(seen[0], logits)
    assert [found[0].shape[1] for found, _ in seen] == [1, 4]

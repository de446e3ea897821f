"""Which knobs a build takes from a database."""

import logging
from dataclasses import replace

import pytest

import tilewright as tw
from tests.database.records import record
from tests.kernels import tasks_of
from tests.tuner.test_search import AVX2, candidate_of, product, taught
from tilewright.compiler.tasks.records import NoRecords, best_knobs, measured_knobs
from tilewright.database.records import Machine


def test_a_kernel_without_a_record_borrows_nothing_from_a_similar_one():
    tuned, near = tasks = [task for rows in (40, 48) for task in tasks_of(product(rows), AVX2)]
    with taught(tuned, unroll=16) as database:
        with pytest.warns(tw.TilewrightWarning, match="They get their defaults"):
            knobs = best_knobs(database, tasks, AVX2, needs_records=False)
        with pytest.raises(tw.TilewrightError, match=f"for these kernels: '{near.name}'"):
            best_knobs(database, tasks, AVX2, needs_records=True)
    assert {task: each["direct.unroll"] for task, each in knobs.items()} == {tuned: 16}


@pytest.mark.parametrize("lacking", [["unroll"], ["panels_outside"], ["warm", "unroll"]])
def test_a_knob_that_a_record_lacks_takes_the_value_that_was_measured(lacking):
    (task,) = tasks_of(product(), AVX2)
    measured = candidate_of(task, unroll=16, panels_outside=True, warm=True)
    assert all(name in measured.deltas for name in lacking)
    kept = {k: v for k, v in measured.knobs.items() if k.removeprefix("direct.") not in lacking}
    old = record(1, knobs=kept, fingerprint=measured.fingerprint)
    assert measured_knobs(task, old) == measured.knobs


def test_a_record_with_an_unknown_knob_is_skipped_with_a_note(caplog):
    (task,) = tasks_of(product(), AVX2)
    with taught(task, unroll=16) as database, caplog.at_level(logging.INFO, "tilewright"):
        later = candidate_of(task, unroll=8).knobs | {"direct.instruction": "amx"}
        database.add(task.backend.machine, record(0.1, task=task.key, knobs=later))
        assert best_knobs(database, [task], AVX2, needs_records=True)[task]["direct.unroll"] == 16
    assert "is skipped: this kernel offers no 'direct.instruction=amx'" in caplog.text


def free_product(said):
    (task,) = tasks_of(product("n"), AVX2, dims={"n": said})
    return task


@pytest.mark.parametrize(
    ("tuned", "built"),
    [("1:512", "1:1024"), ("1:8", "1:4096"), ("1:99@40,7", "0:300@40,7"), ("1:999", "1:512")],
)
def test_a_record_serves_any_range_that_holds_the_sizes_that_it_was_timed_at(tuned, built):
    old, new = free_product(tuned), free_product(built)
    with taught(old, unroll=16) as database:
        own, other = (best_knobs(database, [t], AVX2, needs_records=True)[t] for t in (old, new))
    assert own["direct.unroll"] == 16
    assert own.items() < other.items()
    tiles = [
        task.replay(knobs)[0].nests[-1].loops[-3:] for task, knobs in ((old, own), (new, other))
    ]
    assert [loop.step for loop in tiles[0]] == [loop.step for loop in tiles[1]]


@pytest.mark.parametrize(
    ("tuned", "built"), [("1:512", "1:256"), ("1:512@16", "1:999"), ("1:512", "1:999@16")]
)
def test_a_record_serves_no_other_sizes(tuned, built):
    with taught(free_product(tuned), unroll=16) as database, pytest.raises(NoRecords):
        best_knobs(database, [free_product(built)], AVX2, needs_records=True)


def test_a_wider_range_keeps_the_record_until_its_own_search_has_begun():
    old, new = free_product("1:64"), free_product("1:512")
    with taught(old, unroll=16) as database:
        database.register(new.backend.machine, [new.entry])
        for score, unroll, expected in ((1, 2, 16), (0.99, 4, 16), (0.9, 8, 8)):
            knobs = candidate_of(new, unroll=unroll).knobs
            database.add(new.backend.machine, record(score, task=new.key, knobs=knobs))
            assert best_knobs(database, [new], AVX2, True)[new]["direct.unroll"] == expected


def test_records_serve_a_cpu_whose_code_comes_to_use_more_features():
    richer = replace(AVX2.target, features=(*AVX2.target.features, "avxvnni"))
    (old,), (new,) = (tasks_of(product(), replace(AVX2, target=t)) for t in (AVX2.target, richer))
    assert new.backend.machine.id == "x86-64-v3-1-534cac03"  # as every release has stored it
    with taught(old, unroll=16) as database:
        assert best_knobs(database, [new], AVX2, needs_records=True)[new]["direct.unroll"] == 16
    stored = Machine("x86-64-v3", " ".join(richer.features), 4)
    assert old.backend.serving([stored, replace(stored, features="sse2")]) == [stored]

"""Which knobs a build takes from a database."""

import logging
from dataclasses import replace

import pytest

import tilewright as tw
from tests.database.records import record
from tests.kernels import tasks_of
from tests.tuner.test_search import AVX2, candidate_of, product, taught
from tilewright.compiler.tasks.records import best_knobs, measured_knobs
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


def test_records_serve_a_cpu_whose_code_comes_to_use_more_features():
    richer = replace(AVX2.target, features=(*AVX2.target.features, "avxvnni"))
    (old,), (new,) = (tasks_of(product(), replace(AVX2, target=t)) for t in (AVX2.target, richer))
    assert new.backend.machine.id == "x86-64-v3-1-534cac03"  # as every release has stored it
    with taught(old, unroll=16) as database:
        assert best_knobs(database, [new], AVX2, needs_records=True)[new]["direct.unroll"] == 16
    stored = Machine("x86-64-v3", " ".join(richer.features), 4)
    assert old.backend.serving([stored, replace(stored, features="sse2")]) == [stored]

import ctypes
import json
import os
import sqlite3
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.kernels import tasks_of
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.base.target import host
from tilewright.base.workers import Failure, Workers
from tilewright.codegen import machine
from tilewright.codegen.text import Function, Module
from tilewright.compiler.compilation import Compilation
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of
from tilewright.schedule.knobs import DEFAULTS, replaying
from tilewright.tuner import trials
from tilewright.tuner.budget import Budget
from tilewright.tuner.executors.interface import Job
from tilewright.tuner.measure.sample import row_error
from tilewright.tuner.search.candidates import resolve
from tilewright.tuner.search.descent import Search
from tilewright.tuner.tuning import Tuning


def rows(query):
    with sqlite3.connect("tilewright.db") as connection:
        return connection.execute(query).fetchall()


def tuned_kernels(model):
    return [kernel.tuned for kernel in manifest_of(model).kernels]


def one_product():
    net = Net()
    return net.model(net.linear(net.input(40, 64), 64, 96))


def test_tuning_again_continues_and_the_build_is_right():
    model = networks.encoder()
    module = tw.from_onnx(model)
    first, second = (tw.tune(module, trials=n, threads=2, seed=1) for n in (12, 9))
    assert [(r.tasks, r.trials, r.failed) for r in (first, second)] == [(9, 12, 0), (9, 9, 0)]
    assert rows("SELECT count(*), count(DISTINCT task || fingerprint) FROM trials") == [(21, 21)]
    # The validation adds verdicts, and leaves each score as it was measured.
    assert rows("SELECT max(abs(score - seconds / baseline_seconds)) < 1e-9 FROM trials") == [(1,)]
    assert set(rows("SELECT count(*) FROM trials WHERE verdict = 'confirmed' GROUP BY task")) == {
        (1,)
    }
    built = tw.build(module, db="tilewright.db", threads=2, strict=True)
    assert all(tuned_kernels(built))
    assert_close(built.run(feeds(model)), onnxruntime_outputs(model, feeds(model)))


def test_a_build_says_what_it_has_no_record_for():
    module = tw.from_onnx(networks.mlp())
    tw.tune(module, trials=1, threads=1)
    build = partial(tw.build, db="tilewright.db", threads=1)
    with pytest.warns(
        tw.TilewrightWarning, match="no record for these kernels: 'matmul.1', 'softmax'"
    ):
        assert tuned_kernels(build(module)) == [True, False, False]
    with pytest.raises(tw.TilewrightError, match="no record for these kernels"):
        build(module, strict=True)
    with pytest.raises(tw.TilewrightError, match="no record for this model"):
        build(tw.from_onnx(networks.mlp(rows=21)))

    tw.tune(module, trials=2, threads=1)
    with pytest.warns(tw.TilewrightWarning, match=r"tuned for 1 thread\(s\), not 2"):
        assert all(tuned_kernels(build(module, threads=2)))
    with pytest.raises(tw.TilewrightError, match=r"tuned for 1 thread"):
        build(module, threads=2, strict=True)
    with warnings.catch_warnings(action="error"):
        build(module)


(_PRODUCT,) = tasks_of(one_product())
USUAL_UNROLL = resolve(_PRODUCT, DEFAULTS).knobs["direct.unroll"]
OTHER_UNROLL = {2: 4, 4: 2}[USUAL_UNROLL]


def test_a_stale_record_is_not_built_from_but_seeds_the_search():
    module = tw.from_onnx(one_product())
    tw.tune(module, trials=1, threads=1)
    rows("""UPDATE trials SET rule_version = 0, knobs = '{"direct.unroll": 16, "gone": 1}'""")
    with pytest.raises(tw.TilewrightError, match="no record"):
        tw.build(module, db="tilewright.db", threads=1)
    tw.tune(module, trials=2, threads=1)
    tried = rows("SELECT knobs FROM trials WHERE rule_version > 0 ORDER BY measured_at")
    assert [json.loads(knobs)["direct.unroll"] for (knobs,) in tried] == [USUAL_UNROLL, 16]


def test_a_small_space_is_searched_to_its_end_and_no_further():
    net = Net()
    result = tw.tune(tw.from_onnx(net.model(net.Relu(net.input(256)))), trials=500, threads=1)
    assert 1 < result.trials < 10


def test_a_task_that_has_converged_stays_so_in_the_next_run():
    compilation = Compilation(tw.from_onnx(one_product()), Settings.of(threads=1))

    def search(budget):
        shown = []
        Tuning(budget, watch=shown.append).run(compilation, times_the_model=False)
        return [each for each in shown if each.states][-1]

    search(Budget.of(5, None))
    rows("UPDATE trials SET score = CASE rowid WHEN 2 THEN 0.5 WHEN 4 THEN 0.498 ELSE 1 END")
    idle = search(Budget(5, np.inf, patience=3, counts_earlier_runs=True))
    assert (idle.budget.used, idle.states[0].search.since_progress) == (0, 3)
    assert search(Budget(1, np.inf, patience=4, counts_earlier_runs=True)).budget.used == 1


def faulty_object(symbol, instruction):
    module = Module(host())
    code = Function(module, f"i32 @{symbol}(ptr %pool, ptr %buffers, ptr %dims, ptr %scratch)")
    if instruction == "spin":
        with code.forever():
            pass
    elif instruction:
        code.do(instruction)
    code.finish("ret i32 0")
    return machine.object_code(module)


FAULTS = {1: "store volatile i32 0, ptr null", OTHER_UNROLL: "spin", 8: ""}


def sabotaged_compile(task, knobs):
    """Runs in a worker. For some knobs it gives code that crashes, hangs or writes nothing."""
    compiled, unroll = task.backend.compile(task.func, knobs), knobs.get("direct.unroll")
    if unroll == 16:
        os.abort()
    if unroll in FAULTS:
        return replace(compiled, code=faulty_object(compiled.symbol, FAULTS[unroll]))
    return compiled


def test_faulty_candidates_are_recorded_and_never_chosen(monkeypatch):
    def with_faults_first(resolve, seed, *_):
        return Search(resolve, seed, hints=[replaying({"direct.unroll": n}) for n in (*FAULTS, 16)])

    def impatient_with_a_hang(calls, timeout, timed=False):
        kernel = calls[0].args[2] if timed else None
        hangs = kernel and kernel.code == faulty_object(kernel.symbol, "spin")
        return Job(calls, 0.5 if hangs else timeout, timed)

    monkeypatch.setattr(trials, "compile_job", partial(partial, sabotaged_compile))
    monkeypatch.setattr(trials, "Job", impatient_with_a_hang)
    monkeypatch.setattr("tilewright.tuner.search.warm_start.Search", with_faults_first)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    model = one_product()
    result = tw.tune(tw.from_onnx(model), trials=5, threads=2)
    assert (result.trials, result.failed) == (5, 4)
    failures = rows(
        """SELECT json_extract(knobs, '$."direct.unroll"'), failure, score, detail
        FROM trials WHERE failure NOT NULL ORDER BY 1"""
    )
    reasons = {1: "crash", OTHER_UNROLL: "timeout", 8: "wrong", 16: "compile"}
    assert [row[:3] for row in failures] == [(*each, None) for each in reasons.items()]
    assert failures[0][3] == "Segmentation fault"
    built = tw.build(tw.from_onnx(model), db="tilewright.db", threads=2)
    assert_close(built.run(feeds(model)), onnxruntime_outputs(model, feeds(model)))


def test_a_worker_that_fails_is_replaced_and_the_others_go_on(no_shortcuts):
    with Workers(2) as workers:
        jobs = [partial(ctypes.string_at, 0), partial(int, "x"), partial(pow, 2, 5), os.getpid]
        crash, error, power, pid = workers.map(jobs, timeout=120)
        assert (crash, error.reason, power) == (Failure("crash", "Segmentation fault"), "error", 32)
    assert not Path(f"/proc/{pid}").exists()


def test_a_budget_is_trials_or_time_or_the_first_of_both():
    limits = [(b.trials, b.seconds) for b in map(Budget.of, (None, None, 7), (None, "1h30m", 2.5))]
    assert limits == [(500, np.inf), (np.inf, 5400), (7, 2.5)]
    for bad in [(0, None), (2.5, None), (None, "soon"), (None, -1)]:
        with pytest.raises(tw.TilewrightError):
            Budget.of(*bad)


def test_a_result_is_judged_row_by_row():
    expected = np.array([[1000, 1], [1, 1], [1, 1], [np.nan, np.inf]], "float32")
    assert row_error(expected, expected) == 0
    assert row_error(expected + np.float32([[0], [0.25], [0], [0]]), expected) == 0.25
    assert row_error(np.nan_to_num(expected), expected) == np.inf
    assert row_error(expected * np.float32([[np.nan], [1], [1], [1]]), expected) == np.inf

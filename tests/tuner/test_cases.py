"""With samples, kernels and models are timed as the samples run them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import networks
from tests.commands import result, run
from tests.networks import Net, feeds
from tilewright.bench.inputs import sample_inputs
from tilewright.bench.runs import Run
from tilewright.bench.samples import Samples
from tilewright.compiler.compilation import Compilation
from tilewright.tuner import trials
from tilewright.tuner.measure import trial, validation
from tilewright.tuner.measure.case import Case
from tilewright.tuner.measure.usage import usages


def padded(lengths, tokens):
    mask = (np.arange(tokens) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": 7 * mask, "mask": mask}


def test_the_median_sample_leads_a_light_and_a_heavy_one_and_single_items_get_a_batch():
    dims = {"batch": (1, 16), "tokens": (1, 32)}
    model = tw.build(tw.from_onnx(networks.encoder("batch", "tokens"), dims=dims))
    for rows, expected in (2, [18, 6, 30]), (1, [9, 3, 15, 8 * 9]):
        given = (padded([n] * rows, 16) for n in np.random.default_rng(0).permutation(16) + 1)
        with Samples(given, model) as samples:
            assert [run.feed["mask"].sum() for run in samples.representative()] == expected


def test_sizes_from_data_and_tables_are_found_past_products_branches_and_loops():
    net = Net()
    x, flag = net.input("rows", 8), net.input(name="flag", dtype="bool")
    scores = net.ReduceMax(net.MatMul(x, np.eye(8, 16, dtype="float32")), [1], keepdims=0)
    kept = net.Gather(x, net.Reshape(net.NonZero(net.Greater(scores, 0.5)), [-1]))
    arms = {
        "then_branch": net.graph(lambda: [net.linear(kept, 8, 24)]),
        "else_branch": net.graph(lambda: [net.linear(x, 8, 40)]),
    }
    body = net.graph(lambda _, go, h: [go, net.Erf(h), net.Neg(h)], "int64", "bool", "float32")
    looped = net.Loop(net.Gather(net.Shape(kept), 0), "", x, body=body, outputs=2)
    model = net.model(net.If(flag, **arms), net.NonZero(net.Greater(looped[1], 0.0)))
    compilation = Compilation(tw.from_onnx(model, dims={"rows": (1, 64)}))
    x = np.zeros((11, 8), "float32")
    x[[2, 3, 7], 0] = 1
    found = usages(compilation, [Run({"x": x, "flag": np.array(True)})])

    def usage(node):
        (task,) = (task for task in compilation.tasks if node in task.nodes)
        return found.get(task.key)

    def nodes(graph, op):
        return [node.name for node in graph.node if node.op_type == op]

    taken, other = (usage(*nodes(arm, "MatMul")) for arm in arms.values())
    assert (3 in taken.cases[0].sizes, other) == (True, None)
    assert usage(*nodes(body, "Erf")).calls == 3
    tables = (x.ravel() for each in found.values() for x in each.cases[0].tables.values())
    assert [3, 2, 3, 7] in (table[:4].tolist() for table in tables)  # a count, and the rows


def test_a_candidate_is_timed_on_its_cases_and_still_checked_at_small_sizes(monkeypatch):
    net = Net()
    model = net.model(net.Gather(net.input(200, 8), net.input("n", dtype="int64")))
    (task,) = Compilation(tw.from_onnx(model, dims={"n": (1, 512)})).tasks
    position = [buffer.dtype for buffer in task.func.inputs].index("int64")
    timed, checked, worst_error = [], [], trial.worst_error
    monkeypatch.setattr(
        trial, "time_against", lambda r, *_: timed.append(r._arrays[position]) or trial.Timing(1, 1)
    )
    monkeypatch.setattr(
        trial, "worst_error", lambda r, *rest: checked.append(*r._dims) or worst_error(r, *rest)
    )
    cases = [Case((150,), {position: np.arange(150) + first}) for first in (0, 50)]
    kernel = task.backend.compile(task.func, {})
    trial.measure(trial.Workload(task.key, task.func, task.backend, 0, cases), kernel, kernel, 1)
    assert ([rows[-1] for rows in timed], checked) == ([149, 199], [150, 150, 1, 13])


@pytest.fixture
def timed(monkeypatch):
    """The workloads of the trials, and the runs that whole builds are timed on."""
    works, given, time_calls = [], [], validation._time_calls
    monkeypatch.setattr(
        trials, "Workload", lambda *a: works.append(trial.Workload(*a)) or works[-1]
    )
    monkeypatch.setattr(validation, "_time_calls", lambda *a: given.extend(a[1]) or time_calls(*a))
    caller = Run.caller
    monkeypatch.setattr(Run, "caller", lambda run, model: given.append(run) or caller(run, model))
    return works, given


def test_samples_change_what_is_timed_and_no_key(timed):
    dims = {"batch": (1, 16), "tokens": (1, 32)}
    module = tw.from_onnx(networks.encoder("batch", "tokens"), dims=dims)
    tuned = tw.tune(module, trials=20, threads=1, inputs=iter([padded([2, 5, 11], 11)]))
    assert tuned.failed == 0
    assert all({3, 11} & set(case.sizes) or 18 in case.sizes for w in timed[0] for case in w.timed)
    assert {run.feed["mask"].sum() for run in timed[1]} == {18}
    tw.build(module, db="tilewright.db", threads=1, strict=True)
    with pytest.raises(tw.TilewrightError, match=r"Sample 1 does not suit.*out of range"):
        tw.tune(module, inputs=[padded([2], 2) | {"ids": np.array([[0, 50]])}])
    with pytest.raises(tw.TilewrightError, match="no sample"):
        tw.tune(module, inputs=[])


@pytest.mark.parametrize(
    ("rows", "flags", "batch"),
    [(1, "", [1, 1024]), (1, "--dim width=8", [1, 1024]), (3, "--dim width=1:9", None)],
)
def test_single_samples_leave_the_batch_free_and_later_commands_find_the_records(
    rows, flags, batch
):
    net = Net()
    onnx.save(model := net.model(net.Softmax(net.input("batch", "width"))), "m.onnx")
    Path("samples").mkdir()
    for seed in range(2):
        np.savez(f"samples/{seed}.npz", **feeds(model, seed, batch=rows, width=8))
    run(f"tune m.onnx --trials 2 --inputs samples {flags}")
    for named in "", f"m.onnx {flags}":
        run(f"build {named} --from-db --strict")
        assert result("tilewright info model.tw")["dims"].get("batch") == batch
    run(f"tilewright bench m.onnx --from-db --inputs samples/0.npz {flags}")
    run(f"tilewright show m.onnx --from-db --stage loops {flags}")


def test_a_model_that_needs_a_batch_of_one_keeps_it():
    net = Net()
    onnx.save(model := net.model(net.Relu(net.Reshape(net.input("batch", 8), [1, 8]))), "m.onnx")
    np.savez("in.npz", **feeds(model, batch=1))
    run("tune m.onnx --trials 1 --inputs in.npz")
    run("build m.onnx --from-db --strict")
    assert tw.load("model.tw").inputs[0].shape == [1, 8]


def test_a_padded_model_is_timed_at_its_real_rows_and_without_samples_at_all_of_them(timed):
    dims = {"batch": "1:16@4", "tokens": "1:32@24,5"}
    module = tw.from_onnx(networks.encoder("batch", "tokens"), dims=dims, padding="mask")

    def sizes_timed(**options):
        timed[0].clear()
        assert tw.tune(module, trials=24, threads=1, **options).failed == 0
        return {tuple(case.sizes) for work in timed[0] for case in work.timed}

    real = sizes_timed(db="a.db", inputs=[padded([2, 5, 11], 11)])
    assert real == {(3, 11), (3, 11, 18), (18,)}
    assert sizes_timed(db="b.db") == {(4, 24), (4, 24, 96), (96,), (4, 5), (4, 5, 20), (20,)}
    tw.build(module, db="a.db", threads=1, strict=True)


def test_a_made_up_mask_of_any_name_has_no_padding():
    model = networks.encoder(2, 16)
    model.graph.input[1].name = model.graph.node[0].input[0] = "valid"
    assert sample_inputs(tw.build(tw.from_onnx(model, padding="valid")))["valid"].all()


def test_drawn_tables_are_valid_at_every_likely_size():
    dims = {"batch": (1, 4), "tokens": (1, 20)}
    module = tw.from_onnx(networks.encoder("batch", "tokens"), dims=dims, padding="mask")
    tasks = [task for task in Compilation(module).tasks if len(task.func.symbols) == 3]
    assert tasks
    for task in tasks:
        kernel, work = task.backend.compile(task.func, {}), (task.key, task.func, task.backend)
        assert isinstance(trial.measure(trial.Workload(*work), kernel, kernel, 1), trial.Timing)

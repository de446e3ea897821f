"""The commands with a GPU as their target: where there is one, and where there is none."""

import gc
import json
import sqlite3
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.commands import result, run, run_alone
from tests.networks import assert_close, feeds, onnxruntime_outputs
from tilewright.runtime import cuda
from tilewright.runtime.cuda import UNTRIED, open_device
from tilewright.schedule.knobs import replaying
from tilewright.tuner import trials
from tilewright.tuner.search.descent import Search


def rows(query):
    with sqlite3.connect("tilewright.db") as connection:
        return connection.execute(query).fetchall()


def test_each_task_is_tuned_for_its_device_and_the_build_remembers_where(gpu, mlp_file):
    Path("a.toml").write_text(f'target = "{gpu}"\nplace = {{ Softmax = "cpu" }}')
    tuned = result("tune mlp.onnx --config a.toml --trials 8 --threads 1")
    assert (tuned["tasks"], tuned["trials"], tuned["failed"]) == (3, 8, 0)
    kept = rows("SELECT DISTINCT rule, cpu, features FROM trials JOIN targets t ON target = t.id")
    on_gpu = "gpu-contraction", gpu.removeprefix("cuda:"), open_device("sm_80").label
    assert (on_gpu in kept, sorted(rule for rule, *_ in kept)) == (True, [on_gpu[0], "rows"])

    assert f"(3 tuned), 2 of them for {gpu}" in run("build --from-db --strict").stdout
    inputs = feeds(networks.mlp())
    np.savez("in.npz", **inputs)
    run("tilewright run model.tw --inputs in.npz")
    assert_close(list(np.load("out.npz").values()), onnxruntime_outputs(networks.mlp(), inputs))
    run("tilewright report")
    assert "blocks" in Path("report.html").read_text()


def test_a_night_publishes_a_build_for_the_gpu(gpu, mlp_file):
    Path("n.toml").write_text(f'target = "{gpu}"\ntrials = 4\n[[model]]\npath = "mlp.onnx"')
    (model,) = result("tilewright nightly n.toml")["models"]
    assert (model["status"], model["trials"]) == ("published", 4)
    kernels = result("tilewright bench out/mlp.tw --per-kernel")["kernels"]
    assert [kernel["of_peak_flops"] for kernel in kernels] == [None] * 3


def straying_compile(task, knobs):
    """Runs in a worker. With this knob it gives code that writes where it may not."""
    compiled = task.backend.compile(task.func, knobs)
    if knobs.get("threads") != 32:
        return compiled
    stray = "{ .reg .b64 %far; mov.b64 %far, 64; st.global.b64 [%far], %far; } ret;"
    return replace(compiled, device_code=compiled.device_code.replace("ret;", stray))


def test_a_worker_is_replaced_after_a_device_fault(gpu, monkeypatch):
    def with_the_fault_first(resolve, seed, *_):
        return Search(resolve, seed, hints=[replaying({"threads": 32})])

    monkeypatch.setattr(trials, "compile_job", partial(partial, straying_compile))
    monkeypatch.setattr("tilewright.tuner.search.warm_start.Search", with_the_fault_first)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    net = networks.Net()
    tw.tune(tw.from_onnx(net.model(net.Relu(net.input(255)))), target=gpu)
    found = rows("SELECT knobs ->> 'threads', failure, detail FROM trials ORDER BY measured_at")
    assert [row[:2] for row in found] == [(128, None), (32, "crash"), (64, None)]
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in found[1][2]


def test_building_and_showing_need_no_gpu(mlp_file, monkeypatch):
    gc.collect()  # freeing what earlier tests left needs the GPU
    monkeypatch.setattr(cuda, "_device", lambda: pytest.fail("The GPU was opened."))
    assert UNTRIED in " ".join(run("build mlp.onnx --target cuda:sm_90").stderr.split())
    split = "mlp.onnx --target cuda:sm_80 --place Softmax=cpu"
    shown = run(f"tilewright show {split}").stdout
    assert (shown.count("device_copy("), shown.count("@ cuda:0:sm_80 = call_tir")) == (2, 2)
    assert ".target sm_80" in run(f"tilewright show {split} --stage asm").stdout
    tasks = json.loads(run(f"tilewright tasks {split} --json").stdout)["tasks"]
    assert [task["rule"] for task in tasks] == ["gpu-contraction", "gpu-contraction", "rows"]


def test_tuning_and_running_without_a_gpu_say_so(mlp_file, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    tw.build(tw.from_onnx(mlp_file), target="cuda:sm_90").save("a.tw")
    for line in ("tune mlp.onnx --target cuda:sm_90", "tilewright bench a.tw"):
        assert "Use a machine with an NVIDIA GPU" in " ".join(run_alone(line, 1).stderr.split())
    assert not Path("tilewright.db").exists()
    with pytest.raises(tw.TilewrightError, match="Drop --scheduler"):
        tw.tune(tw.from_onnx(mlp_file), target="cuda:sm_90", scheduler="tcp://127.0.0.1:1")

import os
import pty
import shutil
import signal
import sqlite3
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import networks
from tests.commands import command, result, run
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tests.waiting import wait_until
from tilewright.base.host import usable_cores

CONFIGS = Path(__file__).parents[2] / "configs"


def stored_trials():
    with (
        suppress(sqlite3.OperationalError),
        sqlite3.connect("file:tilewright.db?mode=rw", uri=True) as db,
    ):
        return db.execute("SELECT task, fingerprint FROM trials").fetchall()
    return []


def test_the_main_job_from_tuning_to_running(no_shortcuts):
    model = networks.encoder("batch", "seq")
    onnx.save(model, "model.onnx")
    tuned = result("tune model.onnx --trials 10 --dim seq=9 --threads 3")
    times = {"seconds", "default_ms", "tuned_ms", "kernels_ms"}
    of_plans = {"measure", "error", "plan_ms", "complete", "curve"}
    assert tuned.keys() == {"tasks", "trials", "failed", "timed", *times, *of_plans}
    assert (tuned["tasks"], tuned["trials"], tuned["failed"]) == (9, 10, 0)
    assert (
        result("build --from-db --strict").items()
        >= {"output": "model.tw", "kernels": 9, "tuned": 9, "missing": 0}.items()
    )
    assert result("tilewright db stats").items() >= {"trials": 10, "tasks": 9, "targets": 1}.items()

    inputs = feeds(model, batch=1, seq=9)
    np.savez("in.npz", **inputs)
    run("tilewright run model.tw --inputs in.npz -o out.npz")
    assert_close(list(np.load("out.npz").values()), onnxruntime_outputs(model, inputs))

    bench = result("tilewright bench model.tw --against onnxruntime --per-kernel --inputs in.npz")
    assert bench["threads"] == min(3, usable_cores()) and bench["against"][0]["error"] < 1e-4
    assert sum(kernel["share"] for kernel in bench["kernels"]) == pytest.approx(1)

    model.doc_string = "retrained"
    onnx.save(model, "model.onnx")
    assert "has changed since it was tuned" in run("build --db tilewright.db").stderr
    shutil.copy("model.onnx", "other.onnx")
    run("tilewright tune other.onnx --time 0.1s --dim seq=9")
    assert "other.onnx" in run("build --from-db", status=1).stderr


def test_progress_is_plain_lines_in_a_pipe_and_a_table_on_a_terminal(mlp_file):
    piped = run("tune mlp.onnx --trials 4")
    assert "searching schedules: 0 of 4 trials" in piped.stderr and "\x1b" not in piped.stderr
    assert "matmul+relu " in piped.stderr and "The whole model, on" in piped.stdout

    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command("tune mlp.onnx --trials 4"), stdout=theirs, stderr=theirs, env=environment
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"shapes" in shown and b"kernels alone sum to" in shown


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_loses_no_trial_and_leaves_no_worker(mlp_file, sent, status):
    line = "tune mlp.onnx --seed 1 --trials"
    with subprocess.Popen(command(f"{line} 5000"), stderr=subprocess.PIPE, text=True) as tuner:
        wait_until(lambda: len(stored_trials()) >= 5)
        workers = Path(f"/proc/{tuner.pid}/task/{tuner.pid}/children").read_text().split()
        finished = stored_trials()
        tuner.send_signal(sent)
        assert "Traceback" not in tuner.communicate()[1]
    assert tuner.returncode == status and workers

    def is_gone(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
        return True

    wait_until(lambda: all(map(is_gone, workers)))
    kept = stored_trials()
    assert set(finished) <= set(kept)
    run(f"{line} 4")
    assert len(set(stored_trials())) == len(kept) + 4


def test_a_build_without_records_says_so(mlp_file):
    assert "default schedules" in run("build mlp.onnx -o a.tw").stderr
    assert not Path("tilewright.db").exists()


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("graph", "softmax("),
        ("fused", "call_tir("),
        ("loops", "in vector("),
        ("llvm", "@tw_infer"),
        ("asm", "tw_infer:"),
    ],
)
def test_every_stage_can_be_shown(mlp_file, stage, expected):
    assert expected in run(f"tilewright show mlp.onnx --stage {stage}").stdout


def test_names_stay_text_in_the_terminal():
    net = Net()
    model = net.model(net.Relu(net.input(4)))
    model.graph.node[0].name = "[bold red]\x1b[2J[/]"
    onnx.save(model, "model.onnx")
    assert r"[bold red]\x1b[2J[/]" in run("tilewright tasks model.onnx").stdout


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("tune absent.onnx", 1, "No such file"),
        ("tune mlp.onnx --target pentium9", 1, "no target 'pentium9'"),
        ("tune mlp.onnx --db mlp.onnx", 1, "not a Tilewright database"),
        ("tune mlp.onnx --shape y=1x2", 1, "no input 'y'"),
        ("tune mlp.onnx --shape x=big", 2, "1x3x224x224"),
        ("tune mlp.onnx --time soon", 2, "1h30m"),
        ("tune mlp.onnx --trials 0", 2, "--trials"),
        ("build", 2, "--from-db"),
        ("build --from-db", 1, "no database"),
        ("build mlp.onnx -o mlp.onnx", 1, "also an input"),
        ("build mlp.onnx -o no/folder/a.tw", 1, "Cannot write"),
        ("tilewright run mlp.onnx --inputs in.npz", 1, "not a built model"),
        ("tilewright show mlp.onnx --task matmull", 1, "Did you mean 'matmul.1'"),
        ("tilewright bench mlp.onnx --against onnxrt", 1, "Did you mean 'onnxruntime'"),
    ],
)
def test_a_mistake_gets_plain_words_and_changes_no_file(mlp_file, line, status, message):
    before = mlp_file.read_bytes()
    assert message in run(line, status).stderr
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


@pytest.mark.parametrize("preset", ["quick.toml", "thorough.toml"])
def test_a_preset_tunes_and_builds(preset):
    net = Net()
    onnx.save(net.model(net.Relu(net.input(256))), "model.onnx")
    shutil.copy(CONFIGS / preset, preset)
    assert result(f"tune model.onnx --config {preset}")["trials"] > 1
    assert result(f"build --from-db --strict --config {preset}")["tuned"] == 1

import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import networks
from tests.commands import run
from tests.networks import Net
from tilewright.nightly.folder import Folder
from tilewright.nightly.night import run_night, share
from tilewright.nightly.plan import read_plan
from tilewright.options.config import Options
from tilewright.runtime.model import artifact_of


def configure(*models, top=""):
    tables = "".join(f"[[model]]\n{model}\n" for model in models)
    Path("n.toml").write_text(f"trials = 3\nthreads = 1\n{top}\n{tables}")


def night():
    summary = run_night(read_plan(Path("n.toml"), Options()), time.monotonic())
    assert json.loads(Path("out/summary.json").read_text()) == summary
    return summary["exit_status"], {model["name"]: model for model in summary["models"]}


def scaling(factor, redundant_products=0):
    net = Net()
    x = net.input(64, 256)
    for _ in range(redundant_products):
        x = net.MatMul(x, np.eye(256, dtype="float32"))
    net.nodes.append(onnx.helper.make_node("Mul", [x, net._name(factor)], ["y"]))
    return net.model("y")


def test_a_broken_model_stops_no_other_and_shared_kernels_are_tuned_once(mlp_file):
    Path("bad.onnx").write_text("not a model")
    configure('path = "bad.onnx"', 'path = "mlp.onnx"', 'path = "mlp.onnx"\nname = "twin é"')
    done = run("tilewright nightly n.toml --json", status=1)
    bad, first, twin = json.loads(done.stdout)["models"]
    assert (bad["status"], bad["output"]) == ("failed", None)
    assert "not an ONNX model" in bad["problem"]
    assert [(m["status"], m["trials"]) for m in (first, twin)] == [
        ("published", 3),
        ("published", 0),
    ]
    model = networks.mlp()
    inputs = networks.feeds(model)
    expected = networks.onnxruntime_outputs(model, inputs)
    networks.assert_close(tw.load("out/twin é.tw").run(inputs), expected)
    assert "twin é" in Path("out/report.html").read_text()


def test_a_build_that_may_hold_known_faults_is_replaced_by_a_slower_one():
    Path("out").mkdir()
    old = artifact_of(tw.build(tw.from_onnx(scaling(2.0)), threads=1))
    replace(old, manifest=replace(old.manifest, guards_remainders=False)).save("out/m.tw")
    onnx.save(scaling(2.0, redundant_products=12), "m.onnx")
    configure('path = "m.onnx"')
    status, models = night()
    assert (status, models["m"]["status"]) == (0, "published")


def test_the_last_build_stays_through_a_regression_and_a_mismatch_but_not_a_new_model():
    Path("out").mkdir()
    tw.build(tw.from_onnx(scaling(2.0)), threads=1).save("out/m.tw")
    before = Path("out/m.tw").read_bytes()
    onnx.save(scaling(2.0, redundant_products=12), "m.onnx")
    configure('path = "m.onnx"')
    status, models = night()
    assert (status, models["m"]["status"]) == (3, "regression")

    x = np.ones((64, 256), "float32")
    np.savez("samples.npz", x=x, y=3 * x)
    configure('path = "m.onnx"\ninputs = "samples.npz"')
    status, models = night()
    assert (status, Path("out/m.tw").read_bytes()) == (1, before)
    assert "does not match the sample outputs" in models["m"]["problem"]

    onnx.save(scaling(3.0, redundant_products=12), "m.onnx")
    status, models = night()
    assert (status, models["m"]["status"], models["m"]["changed"]) == (0, "published", True)
    np.testing.assert_allclose(tw.load("out/m.tw")(x)[0], 3 * x)


def test_a_night_with_no_time_still_writes_its_outputs(mlp_file):
    configure('path = "mlp.onnx"', top='time = "1s"')
    status, models = night()
    assert status == 1
    assert "Raise the night's `time`" in models["mlp"]["problem"]


def test_a_second_night_leaves_the_first_alone(mlp_file):
    configure('path = "mlp.onnx"', top='time = "1s"')
    folder = Folder(Path("out"))
    with folder.held(timeout=0):
        folder.draft("mlp").write_text("under way")
        with pytest.raises(tw.TilewrightError, match="Another night"):
            night()
        assert folder.publish("mlp").read_text() == "under way"


def test_every_model_gets_a_turn_however_long_the_others_take():
    now = 0
    for left in range(10, 0, -1):
        aim, limit = share(now, 1000, left, least=50)
        assert now + 50 <= aim <= limit <= 1000
        now = limit

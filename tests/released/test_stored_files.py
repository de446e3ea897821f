"""What a user stored with the release d9e84fc opens whole, and its records keep serving."""

import json
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.commands import result
from tests.gpu.device import attach
from tests.networks import assert_close
from tests.released.models import ONNX, block
from tilewright.base.target import resolve_target
from tilewright.compiler.building import load_compilation
from tilewright.compiler.tasks import find_task
from tilewright.database.store import Database
from tilewright.nightly.plan import read_plan
from tilewright.options.config import Options, read_options
from tilewright.runtime.artifact import read_artifact
from tilewright.schedule.knobs import replaying

TARGET = "x86-64-v3"


@pytest.fixture(autouse=True)
def stored(in_own_folder):
    with tarfile.open(Path(__file__).with_name("d9e84fc.tar.xz")) as archive:
        archive.extractall(filter="data")


@pytest.fixture
def runs_here():
    if "avx2" not in resolve_target("host").features:
        pytest.skip("the files hold AVX2 code")


def assert_gives_the_stored_outputs(model, name):
    expected = list(np.load(f"{name}-outputs.npz").values())
    found = model.run(dict(np.load(f"{name}.npz")))
    if expected[0].dtype == "float16":  # the release rounded softmax after each of four steps
        np.testing.assert_allclose(found[0], expected[0], rtol=4 * np.finfo("float16").eps)
    else:
        assert_close(found, expected)


def strict_build(name, db):
    options = read_options(Path(f"{name}.toml"))
    module = tw.from_onnx(f"{name}.onnx", dims=options.dims)
    with warnings.catch_warnings(action="error"):
        return tw.build(module, db=db, threads=options.threads, target=options.target, strict=True)


@pytest.mark.parametrize("name", ONNX)
def test_a_build_runs_and_can_be_saved_again(runs_here, name):
    tw.load(f"{name}.tw").save("again.tw")
    for path in (f"{name}.tw", "again.tw"):
        assert_gives_the_stored_outputs(tw.load(path), name)


def test_a_build_for_a_gpu_runs(runs_here, monkeypatch):
    attach(monkeypatch)
    assert_gives_the_stored_outputs(tw.load("mlp-cuda.tw"), "mlp")


@pytest.mark.parametrize("name", ONNX)
def test_a_strict_build_finds_every_record(runs_here, name):
    assert_gives_the_stored_outputs(strict_build(name, "tuning.db"), name)


def test_the_records_of_a_pytorch_module_serve(runs_here):
    module, args = block()
    options = {"db": "tuning.db", "threads": 2, "target": TARGET, "strict": True}
    with torch.no_grad():
        assert_close(
            tw.build(tw.from_torch(module, args), **options)(*args), [module(*args).numpy()]
        )


def test_the_database_and_its_export_hold_the_same_rows():
    added = result("tilewright db import export.jsonl --db imported.db")
    assert added == {"models": 8, "tasks": 68, "targets": 1, "trials": 514, "nights": 1, "plans": 0}
    stored = list(map(json.loads, Path("export.jsonl").read_text().splitlines()[1:]))
    for db in ("tuning.db", "imported.db"):
        result(f"tilewright db export again.jsonl --db {db}")
        again = list(map(json.loads, Path("again.jsonl").read_text().splitlines()[1:]))
        for old, new in zip(stored, again, strict=True):
            moved = {"path"} if db == "tuning.db" else set()  # it names the folder it was made in
            assert all(new[key] == value for key, value in old.items() if key not in moved)
    built = result("build encoder.onnx --config encoder.toml --db imported.db --strict")
    assert built["tuned"] == built["kernels"] == 7


def test_the_nightly_config_is_read():
    (entry,) = read_plan(Path("nightly.toml"), Options()).model
    assert (entry.name, entry.trials, entry.target) == ("nightly", 4, TARGET)


def test_reading_a_database_leaves_it_as_it_was_and_tuning_upgrades_it(runs_here):
    before = Path("tuning.db").read_bytes()
    result("tilewright db merge tuning.db --db merged.db")
    assert Path("tuning.db").read_bytes() == before
    tw.tune(tw.from_onnx("mlp.onnx"), trials=1, db="tuning.db", threads=2, target=TARGET)
    assert result("tilewright db stats --db tuning.db")["trials"] == 514 + 1


@pytest.mark.parametrize("name", ["cnn", "encoder", "resampling"])
def test_stored_knobs_still_give_their_schedules_and_stored_names_their_tasks(name):
    options = read_options(Path(f"{name}.toml"))
    tasks = load_compilation(f"{name}.onnx", options).tasks
    with Database("tuning.db") as database:
        for task in tasks:
            records = database.best(task.key, task.backend.machine, task.rule.version, False)
            again = [task.schedule(replaying(r.knobs))[0].fingerprint() for r in records]
            assert again == [record.fingerprint for record in records] != []
    kernels = read_artifact(f"{name}.tw").manifest.kernels
    assert [find_task(tasks, kernel.name) for kernel in kernels] == tasks

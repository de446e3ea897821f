"""What a user stored with a release opens whole, and the records of unchanged kernels serve."""

import json
import re
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import decoders
from tests.commands import result
from tests.gpu.device import attach
from tests.networks import assert_close
from tests.released.models import ONNX, block
from tilewright.base.target import missing_on_host, resolve_target
from tilewright.compiler.building import load_compilation
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import find_task
from tilewright.database.store import Database
from tilewright.nightly.plan import read_plan
from tilewright.options.config import Options, read_options
from tilewright.options.settings import Settings
from tilewright.runtime.artifact import read_artifact
from tilewright.runtime.model import manifest_of
from tilewright.schedule.knobs import replaying
from tilewright.tuner.search.warm_start import _hints

TARGET = "x86-64-v3"
FREE = "encoder", "selection", "decoder"  # builds with free sizes, or sizes from data
# The models in which a kernel has been defined anew since each release.
_CHANGED = "block", "cnn", "encoder", "resampling", "selection"
CHANGED = {"d9e84fc": ("quantized", "halves", *_CHANGED), "ac64921": _CHANGED}
ROWS = {"d9e84fc": {"tasks": 68, "trials": 514}, "ac64921": {"tasks": 58, "trials": 467}}
since_ac64921 = pytest.mark.parametrize("release", ["ac64921"], indirect=True)


@pytest.fixture(autouse=True, params=CHANGED)
def release(request, in_own_folder):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(filter="data")
    return request.param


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


def loaded(path, name):
    """A build with free sizes may hold unguarded remainders, and says so. Others are silent."""
    silence = warnings.catch_warnings(action="error")
    with pytest.warns(tw.TilewrightWarning, match="Build it again") if name in FREE else silence:
        return tw.load(path)


def imported(name):
    if name == "block":
        return tw.from_torch(*block())
    return tw.from_onnx(f"{name}.onnx", dims=read_options(Path(f"{name}.toml")).dims)


def strict_build(name):
    module = imported(name)
    with warnings.catch_warnings(action="error"):
        return tw.build(module, db="tuning.db", threads=2, target=TARGET, strict=True)


@pytest.mark.parametrize("name", ONNX)
def test_a_build_runs_and_can_be_saved_again(runs_here, name):
    loaded(f"{name}.tw", name).save("again.tw")
    for path in (f"{name}.tw", "again.tw"):
        assert_gives_the_stored_outputs(loaded(path, name), name)


@since_ac64921
def test_builds_with_a_state_a_plan_or_several_targets_run(runs_here):
    assert_gives_the_stored_outputs(loaded("mlp-fleet.tw", "mlp"), "mlp")
    assert_gives_the_stored_outputs(tw.load("wide.tw"), "wide")
    state = (model := loaded("decoder.tw", "decoder")).new_state()
    for tokens, expected in zip((5, 1), np.load("decoder-outputs.npz").values(), strict=True):
        assert_close(model.run(decoders.feed(model, state.length, tokens), state), [expected])


@since_ac64921
def test_a_plan_is_kept_but_not_used(runs_here):
    assert result("tilewright db import plans.jsonl --db imported.db")["plans"] == 1
    for db in ("plans.db", "imported.db"):
        with pytest.warns(tw.TilewrightWarning, match="another release.*Run `tune"):
            built = tw.build(imported("wide"), db=db, error=0.05, threads=2, target=TARGET)
        assert not manifest_of(built).precisions


def test_a_build_for_a_gpu_runs(runs_here, monkeypatch):
    attach(monkeypatch)
    manifest = read_artifact("mlp-cuda.tw").manifest
    if missing_on_host(manifest.arch, tuple(manifest.features)):
        pytest.skip("the file opens, but its host code is for a CPU with AVX-512")
    assert_gives_the_stored_outputs(tw.load("mlp-cuda.tw"), "mlp")


@pytest.mark.parametrize("name", [*ONNX, "block"])
def test_a_strict_build_takes_the_records_of_unchanged_kernels_alone(runs_here, release, name):
    if name in CHANGED[release]:
        with pytest.raises(tw.TilewrightError, match="no record"):
            strict_build(name)
    elif name == "block":
        module, args = block()
        assert_close(strict_build(name)(*args), [module(*args).detach().numpy()])
    else:
        assert_gives_the_stored_outputs(strict_build(name), name)


def test_the_records_serve_a_wider_range(runs_here):
    module = tw.from_onnx("encoder.onnx", dims={"batch": 1, "tokens": "0:64"})
    built = tw.build(module, db="tuning.db", threads=2, target=TARGET)
    assert_gives_the_stored_outputs(built, "encoder")
    untuned = [kernel.name for kernel in manifest_of(built).kernels if not kernel.tuned]
    assert untuned == ["mask", "spans", "attention"]


@pytest.mark.parametrize("release", ["d9e84fc"], indirect=True)
def test_the_records_of_changed_kernels_feed_the_warm_start():
    settings = Settings.of(TARGET, threads=2)
    tasks = [t for name in CHANGED["d9e84fc"] for t in Compilation(imported(name), settings).tasks]
    with Database("tuning.db") as database:
        new = [task for task in tasks if not database.fingerprints(*task.record_key)]
        assert any(list(_hints(database, task, database.tasks())) for task in new)


def test_the_database_and_its_export_hold_the_same_rows(release):
    added = result("tilewright db import export.jsonl --db imported.db")
    assert (
        added
        == {"models": 8, "targets": 1, "nights": 1, "plans": 0, "measurements": 0} | ROWS[release]
    )
    stored = list(map(json.loads, Path("export.jsonl").read_text().splitlines()[1:]))
    for db in ("tuning.db", "imported.db"):
        result(f"tilewright db export again.jsonl --db {db}")
        again = list(map(json.loads, Path("again.jsonl").read_text().splitlines()[1:]))
        for old, new in zip(stored, again, strict=True):
            moved = {"path"} if db == "tuning.db" else set()  # it names the folder it was made in
            assert all(new[key] == value for key, value in old.items() if key not in moved)
    built = result("build encoder.onnx --config encoder.toml --db imported.db")
    assert (built["tuned"], built["kernels"]) == (6, 9)


def test_the_nightly_config_is_read():
    (entry,) = read_plan(Path("nightly.toml"), Options()).model
    assert (entry.name, entry.trials, entry.target) == ("nightly", 4, TARGET)


def test_reading_a_database_leaves_it_as_it_was_and_tuning_upgrades_it(runs_here, release):
    before = Path("tuning.db").read_bytes()
    result("tilewright db merge tuning.db --db merged.db")
    assert Path("tuning.db").read_bytes() == before
    tw.tune(tw.from_onnx("mlp.onnx"), trials=1, db="tuning.db", threads=2, target=TARGET)
    assert result("tilewright db stats --db tuning.db")["trials"] == ROWS[release]["trials"] + 1


@pytest.mark.parametrize("name", ["cnn", "encoder"])
def test_stored_knobs_give_their_schedules_and_stored_names_their_tasks(runs_here, name):
    options = read_options(Path(f"{name}.toml"))
    tasks = load_compilation(f"{name}.onnx", options).tasks
    kernels = manifest_of(loaded(f"{name}.tw", name)).kernels
    if name == "encoder":
        tasks = [task for task in tasks if task.name not in ("mask", "spans", "attention")]
        kernels = [kernel for kernel in kernels if not re.search("attention|peak", kernel.name)]
    revised = ("concat", "global_average_pool") if name == "cnn" else ()  # both are channels-first
    with Database("tuning.db") as database:
        for task in (task for task in tasks if task.name not in revised):
            records = database.best(task.key, task.backend.machine, task.rule.version, False)
            # Winograd and Strassen now measure their tiles, which their fingerprints show.
            records = [r for r in records if r.knobs.get("algorithm", "direct") == "direct"]
            again = [task.schedule(replaying(r.knobs))[0].fingerprint() for r in records]
            assert again == [record.fingerprint for record in records] != []
    assert [find_task(tasks, kernel.name) for kernel in kernels] == tasks

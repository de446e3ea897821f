"""A session runs the model that it was opened on, from a cached build only if that is the same."""

import gc
import multiprocessing
import os
import pickle
import shutil
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.session.products import assert_multiplies_by, product, saved, weights
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.reuse import records
from tilewright.database.connection import Unavailable
from tilewright.database.records import ModelEntry, Record
from tilewright.database.store import Database
from tilewright.frontend import custom
from tilewright.frontend.onnx.reader import ModelFile
from tilewright.ir import te
from tilewright.runtime.model import manifest_of
from tilewright.session import reading, snapshot

OLD, NEW = weights(0), weights(1)
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_a_function(w):
    """The product, with its weights as a constant inside a function of the model."""
    model = product(w)
    constant = helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(w))
    body = [constant, *model.graph.node]
    model.functions.append(helper.make_function("own", "F", ["x"], ["y"], body, model.opset_import))
    del model.graph.initializer[:], model.graph.node[:]
    model.graph.node.append(helper.make_node("F", ["x"], ["y"], domain="own"))
    model.opset_import.add(domain="own", version=1)
    return model


@pytest.mark.parametrize("make", [product, in_a_function])
def test_a_build_is_found_by_the_contents_of_the_weights(make, compiled):
    for folder, w in {"a": OLD, "b": NEW, "copy": OLD}.items():
        path = saved(folder, make(w))
        os.utime(f"{folder}/m.data", (1, 1))
        assert_multiplies_by(tw.InferenceSession(path), w)
    assert len(compiled) == 2


def overwrite():
    NEW.tofile("a/m.data")
    Path("a/m.onnx").write_bytes(b"other")


def swap():
    shutil.rmtree("a")
    saved("a", product(NEW))


@pytest.mark.parametrize("kept", ["in memory", "in the cache", "without it", "without any folder"])
@pytest.mark.parametrize("change", [overwrite, swap, lambda: shutil.rmtree("a")])
def test_a_session_and_its_pickle_keep_their_weights(change, kept, monkeypatch):
    if kept != "in memory":
        monkeypatch.setattr(snapshot, "_MOST_IN_MEMORY", 0)
    if kept.startswith("without"):
        Path("builds").write_text("not a folder")
    if kept == "without any folder":
        monkeypatch.setattr(tempfile, "tempdir", "/dev/null")
    session = tw.InferenceSession(saved("a", product(OLD)))
    change()
    assert_multiplies_by(pickle.loads(pickle.dumps(session)), OLD)
    assert_multiplies_by(session, OLD, rows=2000)  # too many for the first build


def test_sessions_share_a_copy_in_the_cache_and_survive_what_happens_to_it(monkeypatch):
    def copies():
        return {path: path.stat().st_ino for path in Path("builds").glob("*.copy")}

    def damage():
        for path in copies():
            path.write_bytes(path.read_bytes().replace(OLD.tobytes(), NEW.tobytes()))

    monkeypatch.setattr(snapshot, "_MOST_IN_MEMORY", 0)
    first, made = tw.InferenceSession(saved("a", product(OLD))), copies()
    second = tw.InferenceSession(saved("b", product(OLD)))
    assert copies() == made and len(made) == 2
    damage()
    shutil.rmtree("b")
    with pytest.raises(tw.TilewrightError, match="Open a new session"):
        assert_multiplies_by(second, OLD)
    assert_multiplies_by(first, OLD)
    damage()
    later = tw.InferenceSession("a/m.onnx")
    for folder in ("a", "builds"):
        shutil.rmtree(folder)
    assert_multiplies_by(later, OLD)


def test_a_new_model_is_parsed_once_and_is_not_held_after_its_first_run(monkeypatch, tmp_path):
    def noted(file, data):
        files.append(weakref.ref(file))
        return parse(file, data)

    files, parse = [], ModelFile._parse
    monkeypatch.setattr(ModelFile, "_parse", noted)
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    session = tw.InferenceSession(product(OLD).SerializeToString())
    copy = pickle.dumps(session)
    assert_multiplies_by(session, OLD)
    gc.collect()
    assert [file() for file in files] == [None]
    assert_multiplies_by(pickle.loads(copy), OLD, rows=2000)


def test_faulty_weight_files_are_refused():
    path = saved("a", product(OLD))
    Path("a/m.data").write_bytes(OLD.tobytes()[:-1])
    with pytest.raises(tw.TilewrightError, match="too short"):
        assert_multiplies_by(tw.InferenceSession(path), OLD)
    with pytest.raises(tw.TilewrightError, match="Pass the model's path"):
        tw.InferenceSession(Path(path).read_bytes())
    Path("a/m.data").rename("m.data")
    with pytest.raises(tw.TilewrightError, match="is missing"):
        tw.InferenceSession(path)
    Path("a/m.data").symlink_to("../m.data")
    with pytest.raises(tw.TilewrightError, match="outside the model's folder"):
        tw.InferenceSession(path)


def run_in_forks(work, count):
    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * count


@forks
def test_forked_workers_make_their_first_runs_at_once(monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_IN_MEMORY", 0)
    session, start = tw.InferenceSession(saved("a", product(OLD))), multiprocessing.Barrier(3)
    shutil.rmtree("a")
    run_in_forks(lambda: (start.wait(60), assert_multiplies_by(session, OLD)), 3)


@forks
def test_a_fork_in_the_middle_of_a_compilation_can_compile(monkeypatch):
    session, build = tw.InferenceSession(saved("a", product(OLD))), Compilation.build
    began = threading.Event()
    monkeypatch.setattr(Compilation, "build", lambda *a, **k: began.set() or build(*a, **k))
    (thread := threading.Thread(target=assert_multiplies_by, args=(session, OLD))).start()
    assert began.wait(60)
    run_in_forks(lambda: assert_multiplies_by(session, OLD, rows=2000), 1)
    thread.join()


@pytest.mark.parametrize("name", ["example.Scale", "Neg"])
def test_a_build_is_found_by_what_its_registered_operators_compute(name, compiled, monkeypatch):
    def run():
        return tw.InferenceSession(data).run(None, {"x": np.ones((1, 32), "float32")})[0][0, 0]

    monkeypatch.setattr(custom, "ONNX", {})
    model, (domain, _, op), factor = product(weights(0, 32)), name.rpartition("."), [2.0]
    model.graph.node[0].CopyFrom(helper.make_node(op, ["x"], ["y"], domain=domain))
    model.opset_import.add(domain="example", version=1)
    data = model.SerializeToString()
    tw.register_op(onnx=name)(lambda x: te.compute(x.shape, lambda i, j: x[i, j] * factor[0]))
    assert run() == 2
    factor[0] = 3.0  # the function is the same
    assert run() == 3
    factor[0] = 2.0
    tw.register_op(onnx="example.Unrelated")(lambda x: x)
    assert (run(), len(compiled)) == (2, 2)
    del custom.ONNX[name]
    if domain:
        with pytest.raises(tw.TilewrightError, match="not supported"):
            tw.InferenceSession(data)
    else:
        assert run() == -1


def add_record(module, score, pick):
    """Store a trial of a module's only task, with one of the options of its widest knob."""
    (task,) = Compilation(module).tasks
    space = task.schedule()[1]
    knob = max(space.options, key=lambda name: len(space.options[name]))
    knobs = {knob: space.options[knob][pick]}
    with Database("tilewright.db", create=True) as database:
        database.register(task.backend.machine, [task.entry])
        record = Record(task.key, task.rule.name, task.rule.version, knobs, "", True, score=score)
        database.add(task.backend.machine, record)
        if source := module.source:
            database.remember_model(ModelEntry(source.path, source.digest, source.options))


@pytest.mark.parametrize("trusts_times", [False, True])
def test_only_a_change_to_its_own_records_costs_a_build(trusts_times, compiled, monkeypatch):
    def builds_after_opening(path="a/m.onnx"):
        assert_multiplies_by(tw.InferenceSession(path), OLD)
        return [manifest_of(each).kernels[0].tuned for each in compiled]

    monkeypatch.setattr(records, "_CLOCK_TICK", 0 if trusts_times else 1e9)
    own = tw.from_onnx(saved("a", product(OLD)), dims={"n": 2})
    other = tw.from_onnx(product(weights(0, 8)), dims={"n": 2})
    assert builds_after_opening() == [False]
    add_record(other, 0.5, 0)
    assert builds_after_opening() == [False]
    add_record(own, 0.5, 0)
    assert builds_after_opening() == [False, True]
    add_record(other, 0.4, 1)
    add_record(own, 0.9, 1)  # it does not win
    with monkeypatch.context() as patch:
        patch.delattr(reading, "imported")
        assert builds_after_opening(saved("copy", product(OLD))) == [False, True]
    add_record(own, 0.1, 1)
    assert builds_after_opening() == [False, True, True]


def test_a_session_outlives_its_database(compiled, monkeypatch, caplog):
    add_record(tw.from_onnx(path := saved("a", product(OLD)), dims={"n": 2}), 0.5, 0)
    assert_multiplies_by(session := tw.InferenceSession(path, db="tilewright.db"), OLD)

    def unavailable(*_):
        raise Unavailable("The server is down.")

    monkeypatch.setattr(records, "_stamp", lambda name: None)
    with monkeypatch.context() as patch:
        patch.setattr(Database, "__init__", unavailable)
        assert_multiplies_by(tw.InferenceSession(path), OLD)
    assert len(compiled) == 1 and "The server is down" in caplog.text
    Path("tilewright.db").unlink()
    assert_multiplies_by(session, OLD, rows=3)
    with pytest.raises(tw.TilewrightError, match="There is no database"):
        tw.InferenceSession(path, db="tilewright.db")


def test_other_threads_need_another_build(compiled):
    onnx.save(product(OLD), "m.onnx")
    for threads in (1, 3, 1):
        assert_multiplies_by(tw.InferenceSession("m.onnx", tw.SessionOptions(threads)), OLD)
    assert [each.threads for each in compiled] == [1, 3]

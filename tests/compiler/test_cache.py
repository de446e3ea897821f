"""Compiled kernels are kept, and whatever is wrong with the cache only costs time."""

import os
import pwd
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilewright as tw
from tests import networks
from tests.networks import assert_close, feeds, onnxruntime_outputs
from tilewright.backend import Backend
from tilewright.base.workers import Failure, Workers
from tilewright.compiler import cache
from tilewright.compiler.assembly import kernels
from tilewright.runtime.model import artifact_of


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled_here(monkeypatch):
    """The kernels that this process compiles."""
    funcs, compile_kernel = [], Backend.compile

    def counting(backend, func, knobs):
        funcs.append(func)
        return compile_kernel(backend, func, knobs)

    monkeypatch.setattr(Backend, "compile", counting)
    return funcs


def objects(**options):
    return artifact_of(tw.build(tw.from_onnx(networks.mlp()), **options)).objects


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_second_build_compiles_nothing_unless_its_options_differ(compiled_here):
    assert objects(threads=1) == objects(threads=1) and len(compiled_here) == 3
    assert objects(threads=1, target="x86-64") != objects(threads=1) and len(compiled_here) == 6


def test_the_tuner_fills_it(compiled_here):
    module = tw.from_onnx(networks.mlp())
    tw.tune(module, trials=3, threads=1)
    tw.build(module, db="tilewright.db", threads=1, strict=True)
    assert not compiled_here


def test_only_its_owner_may_read_it(folder):
    objects()
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")} == {0o600, 0o700}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, _: path.write_bytes(b""),
        lambda path, _: path.write_bytes(path.read_bytes()[:-9] + b"corrupted"),
        lambda path, other: path.write_bytes(other),
        lambda path, _: path.chmod(0o666),
    ],
    ids=["empty", "damaged", "of another key", "writable by others"],
)
def test_an_entry_that_cannot_be_trusted_is_compiled_again(folder, compiled_here, spoil):
    first, paths = objects(), entries(folder)
    contents = [path.read_bytes() for path in paths]
    for path, other in zip(paths, contents[1:] + contents[:1], strict=True):
        spoil(path, other)
    assert objects() == first == objects() and len(compiled_here) == 6


def test_a_folder_that_cannot_be_written_changes_nothing(folder):
    folder.write_text("not a folder")
    assert objects() == objects()


def test_it_stays_within_its_bound_under_many_writers(folder, monkeypatch):
    monkeypatch.setattr(cache, "LARGEST", 64 * 5000)
    keys = [cache.key_of(n) for n in range(2000)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(cache.store, keys, [bytes(1000)] * len(keys)))
    assert 0.5 < sum(path.stat().st_size for path in entries(folder)) / cache.LARGEST < 1.1


def test_the_least_recently_used_entry_goes_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "LARGEST", 64 * 2500)
    used, idle, new = keys = [f"{64 * n:064x}" for n in range(3)]  # of one shard
    for age, key in ((0, used), (1, idle)):
        cache.store(key, bytes(1000))
        os.utime(next(folder.rglob(f"*/*/{key}")), (age, age))
    cache.load(used)
    cache.store(new, bytes(1000))
    assert [cache.load(key) is not None for key in keys] == [True, False, True]


def test_it_deletes_only_what_it_wrote(folder, monkeypatch):
    key, later = (f"{64 * n:064x}" for n in (1, 2))  # of one shard
    artifact = artifact_of(tw.build(tw.from_onnx(networks.mlp())))
    cache.store(key, b"old")
    cache.store_build(key, key, artifact)
    own = [folder / "kernels/00" / key, folder / f"builds/{key}-{key}.tw"]
    own.append(Path(tempfile.mkstemp(prefix=cache._DRAFT, dir=folder / "builds")[1]))
    names = "kernels/00/notes", f"kernels/00/{0:064}", f"builds/{0:064}-{0:064}.tw", "builds/a.tar"
    for name in names:
        (folder / name).write_bytes(bytes(100))
    artifact.save(folder / "builds/release.tw")
    foreign = [folder / name for name in (*names, "builds/release.tw")]
    for path in own + foreign:
        os.utime(path, (1, 1))
    monkeypatch.setattr(cache, "LARGEST", 0)
    monkeypatch.setattr(cache, "LARGEST_BUILDS", 0)
    cache.store(later, b"new")
    cache.store_build(later, later, artifact)
    assert [path for path in own + foreign if path.exists()] == foreign


def test_a_build_serves_only_under_its_own_keys_and_only_its_owner(folder):
    one, other = cache.key_of(1), cache.key_of(2)
    (folder / "builds").mkdir(0o755, parents=True)
    cache.store_build(one, one, artifact_of(tw.build(tw.from_onnx(networks.mlp()))))
    (path,) = (folder / "builds").iterdir()
    assert cache.load_build(one, one) and stat.S_IMODE(path.stat().st_mode) == 0o600
    path.with_name(f"{one}-{other}.tw").hardlink_to(path)
    assert cache.load_build(one, other) is None
    path.chmod(0o666)
    assert cache.load_build(one, one) is None


@pytest.mark.parametrize("named", ["", "~/cache"])
def test_a_user_without_a_home_does_without_it(named, monkeypatch, mlp_file):
    monkeypatch.setenv("TILEWRIGHT_CACHE", named)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    inputs = feeds(model := networks.mlp())
    found = tw.InferenceSession(mlp_file).run(None, inputs)
    assert_close(found, onnxruntime_outputs(model, inputs))
    assert list(Path().resolve().iterdir()) == [mlp_file]


@pytest.mark.parametrize("workers_fail", [False, True])
def test_many_kernels_compile_side_by_side_and_need_no_worker(workers_fail, monkeypatch):
    monkeypatch.setattr(kernels, "worker_count", lambda: 2)
    monkeypatch.setattr(kernels, "_SECONDS_PER_PROCESS", 1e-3)
    sent, send = [], Workers.map

    def noting(workers, jobs, timeout):
        sent.extend(jobs)
        return [Failure("crash", "Killed")] if workers_fail else send(workers, jobs, timeout)

    monkeypatch.setattr(Workers, "map", noting)
    model = networks.cnn(size=14)
    found = tw.build(tw.from_onnx(model)).run(feeds(model))
    assert sent
    assert_close(found, onnxruntime_outputs(model, feeds(model)))

"""A build that leaves its machine tells nothing of that machine, and fits the one that loads it."""

import ctypes
import pickle
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import tilewright as tw
from tests import networks
from tests.commands import result, run
from tests.programs import program
from tilewright.base.host import usable_cores
from tilewright.base.target import host
from tilewright.cli.options import protect
from tilewright.compiler.building import with_source
from tilewright.compiler.library.linking import Linker
from tilewright.runtime import model as runtime
from tilewright.runtime.model import artifact_of, manifest_of


@pytest.fixture
def built(monkeypatch, tmp_path):
    """A build of `payroll/m.onnx`, which has external weights, saved as `out/m.tw`."""
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    for folder in ("payroll", "out"):
        Path(folder).mkdir()
    onnx.save(networks.mlp(), "payroll/m.onnx", save_as_external_data=True, location="m.data")
    (model := tw.build(tw.from_onnx("payroll/m.onnx"))).save("out/m.tw")
    return model


def test_no_form_of_a_build_names_a_folder(built, tmp_path):
    program("cc")
    Linker(tmp_path / "out/libnet.so", host().arch).write(artifact_of(built))
    fleet = tw.build(tw.from_onnx("payroll/m.onnx"), target=["x86-64", "x86-64-v2"])
    fleet.save("out/fleet.tw")
    for data in (pickle.dumps(fleet), *(path.read_bytes() for path in Path("out").iterdir())):
        assert b"payroll" not in data and tmp_path.name.encode() not in data


def test_the_source_is_found_where_it_lay_or_beside_the_build_if_it_is_the_same(built):
    def found():
        return Path(manifest_of(with_source(tw.load("out/m.tw"), Path("out/m.tw"))).source)

    onnx.save(networks.cnn(), "m.onnx")  # only its name is the same
    assert found().samefile("payroll/m.onnx")
    for name in ("m.onnx", "m.data"):
        shutil.copy(f"payroll/{name}", "out")
    shutil.copy("m.onnx", "payroll")
    assert found().samefile("out/m.onnx")
    Path("out/m.onnx").unlink()
    with pytest.warns(tw.TilewrightWarning, match="has changed"):
        assert found().samefile("payroll/m.onnx")
    shutil.rmtree("cache")
    with pytest.raises(tw.TilewrightError, match="--source"):
        found()


def test_a_build_is_not_written_over_the_weights_of_its_model(built):
    with pytest.raises(tw.TilewrightError, match="also an input"):
        protect(Path("payroll/m.data"), "payroll/m.onnx")


def test_a_folder_is_refused_as_the_output(built):
    assert "not a regular file" in run("build payroll/m.onnx -o .", 1).stderr


def test_a_private_file_stays_private_when_it_is_replaced(built):
    Path("out/m.tw").chmod(0o600)
    built.save("out/m.tw")
    assert Path("out/m.tw").stat().st_mode & 0o777 == 0o600


def test_bench_takes_the_source_by_name(built):
    Path("payroll").rename("moved")
    bench = result("tilewright bench out/m.tw --against onnxruntime --source moved/m.onnx")
    assert bench["against"][0]["error"] < 1e-4


@pytest.mark.parametrize(("given", "cores", "taken"), [(4, 1, 1), (2, 8, 2), (None, 7, 7)])
def test_threads_that_are_left_open_fit_the_machine(given, cores, taken, monkeypatch):
    (model := tw.build(tw.from_onnx(networks.mlp()), threads=given)).save("m.tw")
    assert model.threads == (given or usable_cores())
    pickles = [pickle.dumps(each) for each in (model, tw.load("m.tw"), tw.load("m.tw", threads=5))]
    monkeypatch.setattr(runtime, "usable_cores", lambda: cores)
    assert tw.load("m.tw").threads == taken
    assert [pickle.loads(data).threads for data in pickles] == [taken, taken, 5]


@pytest.mark.parametrize("given", [None, 1, 32])
def test_a_c_library_fits_the_machine_too(given):
    program("cc")
    model = tw.build(tw.from_onnx(networks.mlp()), threads=given)
    Linker(path := Path("libnet.so").absolute(), host().arch).write(artifact_of(model))
    library, before = ctypes.CDLL(path), set(Path("/proc/self/task").iterdir())
    library.net_create.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.net_create(0))
    started = set(Path("/proc/self/task").iterdir()) - before
    library.net_destroy(context)
    assert 1 + len(started) == min(usable_cores(), given or 1024)


GRAPHS = {
    "fixed": "(float[4] x) => (float[4] y) { y = Relu(x) }",
    "fixed, in a loop": """(float[5,1,4] x, float[1,3,4] w, float[1,3,3] r) => (float[5,1,1,3] y) {
        y = RNN<hidden_size=3>(x, w, r) }""",
    "free": "(float[n] x) => (float[n] y) { y = Relu(x) }",
    "from data": "(float[8] x) => (int64[1,1] y) { z = NonZero(x) y = ReduceSum(z) }",
}


@pytest.mark.parametrize("sizes", GRAPHS)
def test_an_earlier_release_s_build_with_free_sizes_says_to_build_it_again(sizes):
    graph = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g {GRAPHS[sizes]}')
    dims = {"n": (1, 9)} if sizes == "free" else {}
    artifact = artifact_of(tw.build(tw.from_onnx(graph, dims=dims)))
    artifact.save("new.tw")
    replace(artifact, manifest=replace(artifact.manifest, guards_remainders=False)).save("old.tw")
    with warnings.catch_warnings(record=True, action="always") as caught:
        tw.load("new.tw")
        tw.load("old.tw").save("again.tw")
        tw.InferenceSession(Path("again.tw").read_bytes())
    told = [each.category for each in caught if "Build it again" in str(each.message)]
    assert told == [tw.TilewrightWarning] * (0 if "fixed" in sizes else 2)
    if sizes == "free":
        assert caught[0].filename == __file__
        assert "Build it again" in run("tilewright info old.tw").stderr

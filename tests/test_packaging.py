"""The package as users get it: built from a git URL, installed elsewhere, with no compiler."""

import itertools
import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from http.client import HTTPConnection
from pathlib import Path

import llvmlite
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import tilewright as tw
from tests.programs import program
from tilewright.base.version import VERSION

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_every_dependency_has_a_floor_and_test_lowest_installs_just_that():
    lines = runpy.run_path(str(ROOT / ".ci/lowest.py"))["lowest_requirements"](PROJECT)
    pins = {pin.name: pin for pin in map(Requirement, lines)}
    extras = (PROJECT["optional-dependencies"][n] for n in ("cluster", "cuda", "postgres", "torch"))
    for need in map(Requirement, itertools.chain(PROJECT["dependencies"], *extras)):
        (floor,) = (bound.version for bound in need.specifier if bound.operator == ">=")
        wanted = "" if need.name == "cuda-bindings" else f"=={floor}"  # torch decides that one
        assert (pins[need.name].specifier, pins[need.name].extras) == (wanted, need.extras)
    assert "pytest" in pins


def test_llvmlite_is_capped_at_the_release_under_test():
    (need,) = (r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "llvmlite")
    tested = Version(llvmlite.__version__)
    assert tested in need.specifier
    assert f"{tested.major}.{tested.minor + 1}" not in need.specifier


@pytest.fixture
def source(tmp_path):
    """A git repository with the working tree's package."""
    program("git")
    folder = tmp_path / "source"
    for name in ("tilewright", "runtime"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *words], cwd=folder, check=True)
    return folder


def pip(verb, *words):
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    subprocess.run([sys.executable, "-m", "pip", verb, "-q", *offline, *words], check=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_runtime_alone_serves_a_build_with_numpy_and_llvmlite(source, mlp_file, origin):
    runtime = tomllib.loads((source / "runtime/pyproject.toml").read_text())["project"]
    assert set(runtime["dependencies"]) <= set(PROJECT["dependencies"])
    package = f"git+{source.as_uri()}#subdirectory=runtime"
    if origin == "wheel":
        pip("wheel", source / "runtime")
        (package,) = Path().glob("*.whl")
    pip("install", "--target", "site", package)
    assert Path(f"site/tilewright_runtime-{VERSION}.dist-info").exists()
    for name in (Requirement(line).name for line in runtime["dependencies"]):
        for folder in Path(sysconfig.get_path("purelib")).glob(f"{name}*"):
            Path("site", folder.name).symlink_to(folder)
    (model := tw.build(tw.from_onnx(mlp_file))).save("m.tw")
    python, options = [sys.executable, "-S"], {"env": {"PYTHONPATH": "site"}, "text": True}

    serving = [*python, ROOT / "examples/serving/serve.py", "m.tw", "127.0.0.1", "0"]
    with subprocess.Popen(serving, stdout=subprocess.PIPE, **options) as server:
        try:
            connection = HTTPConnection("127.0.0.1", int(server.stdout.readline().split()[-1]))
            connection.request("POST", "/", json.dumps({"x": [[1] * 48] * 20}))
            (found,) = json.load(connection.getresponse()).values()
        finally:
            server.kill()
    assert found == model(np.ones((20, 48), "float32"))[0].tolist()
    for code in ("tw.build", "tw.InferenceSession('mlp.onnx')"):
        script = f"import tilewright as tw; tw.load('m.tw'); {code}"
        done = subprocess.run([*python, "-c", script], capture_output=True, **options)
        assert "pip install tilewright" in done.stderr


def test_it_installs_from_a_git_url_and_works_outside_the_checkout(source, mlp_file, tmp_path):
    pip("install", "--target", site := tmp_path / "site", f"git+{source.as_uri()}")
    shutil.rmtree(source)

    def run(*words):
        # -S keeps the checkout's own editable install out of sight.
        env = {"PATH": "", "PYTHONPATH": f"{site}{os.pathsep}{sysconfig.get_path('purelib')}"}
        return subprocess.check_output([sys.executable, "-S", *words], env=env, text=True)

    assert run("-c", "import tilewright; print(tilewright.__file__)").startswith(str(site))
    run(site / "bin/tune", "mlp.onnx", "--trials", "3")
    assert "3 kernels (3 tuned)" in run(site / "bin/build", "--from-db")

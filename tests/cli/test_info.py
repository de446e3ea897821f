import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.commands import result, run
from tests.networks import Net
from tilewright.options.config import read_options
from tilewright.runtime.npz import read_arrays


def test_an_onnx_file_shows_its_open_dimensions_and_all_unsupported_operators():
    net = Net()
    x = net.input("rows\nof text", None, 3, name="a\nb")
    onnx.save(net.model(net.Unheard(net.Unseen(net.Unheard(x)))), "m.onnx")
    facts, printed = result("tilewright info m.onnx"), run("tilewright info m.onnx").stdout
    assert facts["open_dims"] == ["rows\nof text", "a\nb.1"]
    assert {name: len(at) for name, at in facts["unsupported"].items()} == {
        "Unheard": 2,
        "Unseen": 1,
    }
    assert "Unheard (2×" in printed
    assert not {"a\nb", "rows\nof"} & {
        printed[n : n + k] for n in range(len(printed)) for k in (3, 7)
    }


def test_a_build_shows_how_it_was_made(mlp_file):
    tw.build(tw.from_onnx(mlp_file), precision="int16", threads=3).save("m.tw")
    printed = run("tilewright info m.tw").stdout
    for fact in (
        "float32  [20, 48]",
        "This CPU runs it",
        "in int16",
        "not measured",
        "--threads 3",
    ):
        assert fact in printed


@pytest.mark.parametrize(("system", "name"), [("darwin", "macOS"), ("win32", "Windows")])
@pytest.mark.parametrize("code", ["import tilewright.cli.main", "tilewright.load"])
def test_another_system_is_told_that_linux_is_needed(system, name, code):
    script = f"import sys, tilewright; sys.platform = {system!r}; {code}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode
    assert f"needs Linux, and this is {name}" in done.stderr


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (r"db = 'C:\data\a.db'", "Windows path"),
        (r'db = "data\my.db"', "with / in the place"),
        (r'db = "data\new.db"', "control character"),
    ],
)
def test_a_windows_path_that_cannot_be_followed_is_explained(line, problem):
    Path("a.toml").write_text(line)
    with pytest.raises(tw.TilewrightError, match=problem):
        read_options(Path("a.toml"))


def test_an_npz_from_another_tool_gives_the_same_arrays():
    array = np.arange(6, dtype="float32").reshape(2, 3)
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("__MACOSX/", "__MACOSX/._x.npy", ".DS_Store"):
            archive.writestr(name, "")
        with archive.open("x", "w") as file:
            np.lib.format.write_array(file, np.asfortranarray(array.astype(">f4")), (2, 0))
    ((name, found),) = read_arrays("a.npz").items()
    assert (name, found.dtype, found.tolist()) == ("x", array.dtype, array.tolist())

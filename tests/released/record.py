"""Stores what a user of one release would have, for later releases to open.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python -P tests/released/record.py OUTPUT.tar.xz

The files are made in /tmp/stored, since a database and a build hold the path of their model.
"""

import contextlib
import runpy
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnx
import torch

import tilewright as tw
from tests import decoders, networks

FOLDER = Path("/tmp/stored")
TARGET = "x86-64-v3"
_CONFIG = f"""version = 1
db = "tuning.db"
trials = 60
time = "2m"
seed = 0
threads = 2
target = "{TARGET}"
math = "fast"
"""
_NIGHTLY = f"""db = "tuning.db"
output = "out"
time = "10m"
regression = 0.05
trials = 4
threads = 2
target = "{TARGET}"

[[model]]
name = "nightly"
path = "mlp.onnx"
inputs = "mlp.npz"
tolerance = 1e-4
"""


def command(line: str) -> None:
    main = "from tilewright.cli.main import main; main()"
    subprocess.run([sys.executable, "-P", "-c", main, *line.split()], check=True)


def record_onnx(name: str, proto: onnx.ModelProto, dims: dict) -> None:
    onnx.save(proto, f"{name}.onnx")
    sizes = ", ".join(f'{key} = "{size}"' for key, size in dims.items())
    Path(f"{name}.toml").write_text(f"{_CONFIG}dims = {{ {sizes} }}\n")
    command(f"tune {name}.onnx --config {name}.toml")
    command(f"build {name}.onnx --strict --config {name}.toml -o {name}.tw")
    feeds = networks.feeds(proto, batch=1, tokens=13)
    np.savez(f"{name}.npz", **feeds)
    np.savez(f"{name}-outputs.npz", *tw.load(f"{name}.tw").run(feeds))


def record_torch(module: torch.nn.Module, args: tuple) -> None:
    tw.tune(tw.from_torch(module, args), trials=30, db="tuning.db", threads=2, target=TARGET)
    options = {"db": "compile.db", "trials": 30, "threads": 2}
    with torch.no_grad():
        torch.compile(module, backend="tilewright", options=options)(*args)


def record_plan(proto: onnx.ModelProto) -> None:
    onnx.save(proto, "wide.onnx")
    Path("samples").mkdir()
    for seed in range(12):
        np.savez(f"samples/{seed}.npz", x=np.sign(networks.feeds(proto, seed)["x"]))
    Path("wide.toml").write_text(f"{_CONFIG.replace('tuning.db', 'plans.db')}error = 0.05\n")
    command("tune wide.onnx --config wide.toml --inputs samples")
    command("build wide.onnx --config wide.toml --from-db -o wide.tw")
    command("db export plans.jsonl --db plans.db")
    shutil.move("samples/0.npz", "wide.npz")
    shutil.rmtree("samples")
    np.savez("wide-outputs.npz", *tw.load("wide.tw").run(dict(np.load("wide.npz"))))


def record_state() -> None:
    module = tw.from_onnx(decoders.decoder(), dims=decoders.DIMS, state=decoders.STATE)
    (model := tw.build(module, threads=2, target=TARGET)).save("decoder.tw")
    state = model.new_state()
    logits = [model.run(decoders.feed(model, state.length, n), state)[0] for n in (5, 1)]
    np.savez("decoder-outputs.npz", *logits)


def main(output: Path) -> None:
    models = runpy.run_path(str(Path(__file__).with_name("models.py")))
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    with contextlib.chdir(FOLDER):
        for name, (define, dims) in models["ONNX"].items():
            record_onnx(name, define(), dims)
        record_torch(*models["block"]())
        record_plan(models["wide"]())
        record_state()
        Path("nightly.toml").write_text(_NIGHTLY)
        command("nightly nightly.toml")
        command("db export export.jsonl --db tuning.db")
        command("build mlp.onnx --target cuda:sm_80 -o mlp-cuda.tw")
        command(f"build mlp.onnx --target {TARGET} --target x86-64-v2 -o mlp-fleet.tw")
    Path(FOLDER, "out", "report.html").unlink()
    with tarfile.open(output, "w:xz") as archive:
        archive.add(FOLDER, ".")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

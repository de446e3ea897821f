"""`--read` and `--padding` reach every command, and whatever a command stores."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.commands import result, run
from tests.frontend.test_reading import MASK, N, named, tower
from tests.networks import Net, assert_close, feeds
from tests.runtimes import plain_outputs

FLAGS = "--read states[:,1:] --padding mask"


@pytest.fixture
def saved():
    """Saves a model and a padded feed, and returns the feed with the file's own outputs."""
    net = Net()
    x = tower(net, (3, N))
    onnx.save(model := named(net, pooled=net.Gather(x, 0, axis=1), states=x), "m.onnx")
    np.savez("in.npz", **(inputs := feeds(model) | {"mask": MASK[:3]}))
    return inputs, dict(zip(("pooled", "states"), plain_outputs(model, inputs), strict=True))


def test_the_flags_go_from_tuning_through_an_export_to_a_run_and_its_peers(saved):
    run(f"tune m.onnx --trials 8 --threads 1 {FLAGS}")
    run("tilewright db export a.jsonl")
    run("tilewright db import a.jsonl --db other.db")
    run("build --db other.db --strict")
    assert "--read 'states[:,1:]' --padding mask" in " ".join(
        run("tilewright info model.tw").stdout.split()
    )
    run("tilewright run model.tw --inputs in.npz")
    expected = np.where(MASK[:3, :, None], saved[1]["states"], 0)[:, 1:]
    assert_close(list(np.load("out.npz").values()), [expected])
    for model in "model.tw", f"m.onnx --from-db --threads 1 {FLAGS}":
        bench = result(f"tilewright bench {model} --against onnxruntime --inputs in.npz")
        assert bench["against"][0]["error"] < 1e-4

    Path("c.toml").write_text('read = "states[:,1:]"\npadding = "mask"\nthreads = 1')
    run("build m.onnx --config c.toml --from-db --strict -o libm.so")
    (header,) = (path.read_text() for path in Path().glob("*.h"))
    assert "states" in header and "pooled" not in header
    run("build m.onnx --from-db --threads 1")  # a named model is never cut unasked
    assert_close(tw.load("model.tw").run(saved[0]), list(saved[1].values()))


@pytest.mark.parametrize("has_outputs", [False, True])
def test_a_night_checks_what_is_read_and_replaces_a_build_that_reads_otherwise(saved, has_outputs):
    def night(lines):
        Path("n.toml").write_text(f'trials = 1\nthreads = 1\n[[model]]\npath = "m.onnx"\n{lines}')
        return json.loads(run("tilewright nightly n.toml --json").stdout)["models"][0]

    np.savez("in.npz", **saved[0], **(saved[1] if has_outputs else {}))
    model = night('inputs = "in.npz"\nread = ["states[:, 1:]"]\npadding = "mask"')
    reference = "the sample outputs" if has_outputs else "ONNX Runtime"
    assert (model["status"], model["reference"]) == ("published", reference)
    if not has_outputs:
        assert "another read or padding" in str(night('read = ["states[:, 1:]"]'))

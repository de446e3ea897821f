"""One build for several kinds of CPU runs the best that the machine can."""

import json
import pickle
from pathlib import Path

import pytest

import tilewright as tw
from tests import networks
from tests.commands import result, run
from tests.compiler.test_library import on_x86, run_example
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tests.programs import program
from tilewright.base.target import host
from tilewright.runtime import model as runtime
from tilewright.runtime.model import artifact_of, manifest_of

pytestmark = on_x86
FLEET = ["x86-64-v2", "neoverse-n1", "sapphirerapids", "x86-64-v3"]


@pytest.mark.parametrize("cpu", ["x86-64-v2", "x86-64-v3", "sapphirerapids"])
def test_the_loader_picks_by_what_the_cpu_has(monkeypatch, mlp_file, cpu):
    artifact = artifact_of(tw.build(tw.from_onnx(mlp_file), target=FLEET))
    present = next(t.manifest.features for t in artifact.targets if t.manifest.cpu == cpu)

    def missing(arch, needed):
        return [arch] if arch != "x86_64" else [name for name in needed if name not in present]

    monkeypatch.setattr("tilewright.base.target.missing_on_host", missing)
    assert manifest_of(runtime.Model(artifact)).cpu == cpu


def test_equal_weights_are_stored_once_and_every_target_survives_a_save():
    net = Net()
    source = net.model(net.Gather(net.weight(4000, 64), net.input(3, dtype="int64")))
    tw.build(tw.from_onnx(source), target=FLEET).save("a.tw")
    assert Path("a.tw").stat().st_size < 1.2 * 4000 * 64 * 4
    pickle.loads(pickle.dumps(loaded := tw.load("a.tw"))).save("b.tw")
    assert Path("a.tw").read_bytes() == Path("b.tw").read_bytes()
    assert_close(loaded.run(feeds(source)), onnxruntime_outputs(source, feeds(source)))
    with pytest.raises(tw.TilewrightError, match="some CPUs, or one GPU"):
        tw.build(tw.from_onnx(source), target=["host", "cuda:sm_90"])


def test_the_commands_tune_build_and_describe_each_target(mlp_file):
    flags, inputs = "--target x86-64 --target x86-64-v2", feeds(networks.mlp())
    assert list(result(f"tune mlp.onnx {flags} --trials 3")["targets"]) == ["x86-64", "x86-64-v2"]
    assert result("build --from-db --strict")["tuned"] == 6
    done = run(f"build --from-db {flags} --target x86-64-v4")
    assert "on x86-64-v4" in done.stderr
    targets = result("tilewright info model.tw")["targets"]
    assert [(t["cpu"], t["tuned"]) for t in targets] == [
        ("x86-64", 3),
        ("x86-64-v2", 3),
        ("x86-64-v4", 0),
    ]
    assert "It needs x86-64-v4" in run("tilewright info model.tw").stdout

    run(f"build --from-db {flags} --target x86-64-v3 -o libnet.so")
    expected = onnxruntime_outputs(networks.mlp(), inputs)
    for emulator in (
        (),
        *((program("qemu-x86_64"), "-cpu", cpu) for cpu in ("core2duo", "Nehalem")),
    ):
        assert_close(run_example(inputs, expected, emulator=emulator), expected)
    assert (
        "one architecture" in run("build mlp.onnx --target host --target generic -o a.so", 1).stderr
    )


def test_a_night_publishes_every_target_and_is_judged_by_the_one_that_runs_here(mlp_file):
    targets = json.dumps(["x86-64-v2", "host", "neoverse-n1"])
    Path("n.toml").write_text(f"trials = 6\ntarget = {targets}\n[[model]]\npath = 'mlp.onnx'")
    (night,) = result("tilewright nightly n.toml")["models"]
    assert (night["status"], night["target"]) == ("published", host().cpu)
    tuned = {each["cpu"]: each["tuned"] for each in result("tilewright info out/mlp.tw")["targets"]}
    assert tuned == {host().cpu: 3, "x86-64-v2": 3, "neoverse-n1": 0}

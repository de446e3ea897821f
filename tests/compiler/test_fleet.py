"""One build for several kinds of CPU runs the best that the machine can."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.commands import result, run
from tests.compiler.test_library import on_x86, run_example
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tests.programs import program
from tilewright.base.target import host, resolve_target
from tilewright.compiler.library.linking import Linker
from tilewright.runtime import choice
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

    monkeypatch.setattr(choice, "missing_on_host", missing)
    assert manifest_of(runtime.Model(artifact)).cpu == cpu


def telling_their_targets(names):
    """Return a build whose error for a bad index is the name of the CPU whose code ran."""
    net = Net()
    source = net.model(net.Gather(net.weight(4, 2), net.input(1, dtype="int64")))
    first, *others = (
        replace(t, manifest=replace(t.manifest, errors=[t.manifest.cpu] * len(t.manifest.errors)))
        for t in artifact_of(tw.build(tw.from_onnx(source), target=names)).targets
    )
    artifact = replace(first, others=tuple(others))
    Linker(Path("libnet.so"), first.manifest.arch).write(artifact)
    return artifact


def chosen_in_c(**options):
    return run_example({"x": np.int64([9])}, [np.zeros((1, 2), "float32")], **options).split()[-1]


def test_python_and_c_choose_alike_here():
    own = host()
    rival = "icelake-server" if own.cpu.startswith("znver") else "znver4"
    artifact = telling_their_targets(["x86-64", f"{rival}@{own.level}", "host"])
    with pytest.raises(tw.TilewrightError) as error:
        runtime.Model(artifact)(np.int64([9]))
    expected = own.cpu if own.cpu in choice.CPU_NUMBERS else rival
    assert chosen_in_c() == str(error.value) == expected


@pytest.mark.parametrize(
    ("arch", "fleet", "machines"),
    [
        (
            "x86_64",
            ["x86-64-v2", "icelake-server", "haswell", "znver2", "znver3"],
            # QEMU's name, LLVM's name, and the target that it should get
            [
                ("EPYC-Milan", "znver3", "znver3"),
                ("EPYC-Rome", "znver2", "znver2"),
                ("Icelake-Server", "icelake-server@x86-64-v3", "haswell"),
                ("Nehalem", "nehalem", "x86-64-v2"),
            ],
        ),
        (
            "aarch64",
            ["generic", "neoverse-v2", "neoverse-n1"],
            [
                ("neoverse-n1", "neoverse-n1", "neoverse-n1"),
                ("cortex-a53", "cortex-a53", "generic"),
            ],
        ),
    ],
)
def test_python_and_c_choose_alike_on_other_cpus(arch, fleet, machines, monkeypatch):
    def missing(_, needed):
        return [name for name in needed if name not in machine.features]

    artifact = telling_their_targets(fleet)
    compiler, libraries = "cc", ()
    if arch == "aarch64":
        compiler, libraries = "aarch64-linux-gnu-gcc", ("-L", "/usr/aarch64-linux-gnu")
    monkeypatch.setattr(choice, "missing_on_host", missing)
    monkeypatch.setattr(choice, "host", lambda: machine)
    for emulated, name, expected in machines:
        machine, emulator = resolve_target(name), (program(f"qemu-{arch}"), "-cpu", emulated)
        in_c = chosen_in_c(compiler=compiler, emulator=(*emulator, *libraries))
        assert in_c == manifest_of(runtime.Model(artifact)).cpu == expected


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

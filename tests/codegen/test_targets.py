import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

import tilewright as tw
from tests import networks
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.base.target import host, missing_on_host, resolve_target
from tilewright.compiler.building import recall_fleet
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.listing import listing
from tilewright.database.records import Machine
from tilewright.database.store import Database
from tilewright.options.config import Options
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of

FMA = {  # each captures the register that it adds to
    "x86-64-v3": r"vfmadd\w+ps\s.*%ymm(\d+)",
    "x86-64-v4": r"vfmadd\w+ps\s.*%zmm(\d+)",
    "neoverse-n1": r"fmla\s+v(\d+)\.4s",
}


def hot_loop(module, task, target):
    text = listing(Compilation(module, Settings.of(target, 1)), "asm", task, None)
    loops = (m[2] for m in re.finditer(r"(?s)(\.LBB\w+):((?:(?!\.LBB\w+:).)*?)\1\n", text))
    return max(loops, key=lambda body: len(re.findall(FMA[target], body)))


@pytest.mark.parametrize("target", FMA)
def test_the_hot_loop_holds_full_width_accumulators_without_spills(target, unchecked):
    net = Net()
    module = tw.from_onnx(net.model(net.linear(net.input(120, 256), 256, 384)))
    hot = hot_loop(module, "matmul", target)
    sums = Counter(re.findall(FMA[target], hot))
    assert len(sums) >= 0.75 * resolve_target(target).registers
    assert min(sums.values()) > 1 and sums.total() >= 48  # the loop is unrolled
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|\bst[rp]\s+q", hot)


def test_a_select_around_a_product_leaves_its_sums_in_registers(unchecked):
    net = Net()
    product = net.linear(net.input(8, 256), 256, 384)
    model = net.model(net.Where(net.input(8, 1, name="kept", dtype="bool"), product, 0.0))
    hot = hot_loop(tw.from_onnx(model), "matmul", "x86-64-v4")
    assert "vfmadd" in hot and not re.search(r"mm\d+, -?\d*\(%r[sb]p\)", hot)


@pytest.mark.parametrize("width", [14, "width"])
def test_the_hot_loop_of_a_convolution_divides_nothing(width, unchecked):
    net = Net()
    model = net.model(net.conv(net.input(1, 32, 14, width), 32, 64, 5, 5))
    module = tw.from_onnx(model, dims={"width": (8, 40)} if width == "width" else {})
    hot = hot_loop(module, "conv", "x86-64-v4")
    assert "vfmadd" in hot and not re.search(r"\b(i?div|mul)[lqx]", hot)


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "neoverse-n1"])
@pytest.mark.parametrize(
    "model", [networks.cnn(size=14), networks.encoder()], ids=["cnn", "encoder"]
)
def test_a_build_for_another_cpu_runs_or_is_refused(target, model):
    tw.build(tw.from_onnx(model), target=target).save("model.tw")
    other = resolve_target(target)
    if missing_on_host(other.arch, other.features):
        with pytest.raises(tw.TilewrightError, match=f"built for {target}.*--target host"):
            tw.load("model.tw")
    else:
        assert_close(
            tw.load("model.tw").run(feeds(model)), onnxruntime_outputs(model, feeds(model))
        )


def test_an_unknown_cpu_gets_a_suggestion():
    with pytest.raises(tw.TilewrightError, match="Did you mean 'neoverse-n1'"):
        resolve_target("neoverse_n1")


def test_the_host_can_be_named():
    assert resolve_target(host().cpu) == host()


def test_no_name_from_the_model_reaches_the_llvm_text():
    net = Net()
    module = tw.from_onnx(net.model(net.Relu(net.input(4, name='"; ret void } @marker'))))
    assert "marker" not in listing(Compilation(module), "llvm", None, None)


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_every_cpu_that_llvm_knows_is_a_target(arch):
    code = (
        "import llvmlite.binding as llvm; llvm.initialize_all_targets();"
        f"llvm.Target.from_triple('{arch}-linux-gnu').create_target_machine(cpu='help')"
    )
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    # Those with an underscore are other compilers' spellings, which no host reports.
    names = set(re.findall(r"(?m)^ +([a-z0-9-]+) +- Select the", said)) - {"generic"}
    assert len(names) > 80
    net = Net()
    module = tw.from_onnx(net.model(net.Relu(net.input(4))))
    for name in sorted(names):
        assert resolve_target(name).arch == arch
        assert resolve_target(resolve_target(name).name) == resolve_target(name)
    for name in sorted(names)[::12]:
        assert f'"tune-cpu"="{name}"' in listing(
            Compilation(module, Settings.of(name)), "llvm", None, None
        )
        assert manifest_of(tw.build(module, target=name)).cpu == name


def test_a_cpu_can_be_named_with_another_level_of_its_architecture():
    masked = resolve_target("sapphirerapids@x86-64-v3")
    assert (masked.cpu, masked.vector_bytes) == ("sapphirerapids", 32)
    assert masked.features == resolve_target("x86-64-v3").features
    assert resolve_target("generic@x86-64-v2").name == "generic@x86-64-v2"
    assert resolve_target("haswell@x86-64-v3").name == "haswell"
    with pytest.raises(tw.TilewrightError, match="After 'neoverse-v3@', write one of: generic"):
        resolve_target("neoverse-v3@x86-64-v3")


@pytest.mark.skipif(host().arch != "x86_64", reason="only x86-64 has several levels")
@pytest.mark.parametrize("cpu", ["generic", "cannonlake"])
def test_records_from_an_unknown_or_masked_cpu_serve_on_another_machine(cpu, mlp_file, monkeypatch):
    there = replace(resolve_target("x86-64-v2"), cpu=cpu)
    with monkeypatch.context() as patch:
        patch.setattr("tilewright.base.target.host", lambda: there)
        tw.tune(tw.from_onnx(mlp_file), trials=3, db="a.db", threads=1)
    with Database("a.db") as database:
        ((entry,), (listed,)) = database.models(), database.stats()["by_target"]
        assert entry.options["target"] == listed["target"] == f"{cpu}@x86-64-v2"
        assert database.machines() == [Machine(cpu, " ".join(there.features), 1)]
        # Databases from before levels could be named remember only the CPU.
        database.remember_model(replace(entry, options={**entry.options, "target": cpu}))
    (recalled,) = recall_fleet(None, Options(), "a.db")
    module = recalled.module
    assert recalled.settings.target == there
    for name in (listed["target"], listed["cpu"]):
        built = manifest_of(tw.build(module, db="a.db", threads=1, target=name, strict=True))
        assert (built.cpu, tuple(built.features)) == (cpu, there.features)

import re
from collections import Counter

import pytest

import tilewright as tw
from tests import networks
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.compiler.listing import listing
from tilewright.settings import Settings
from tilewright.target import host, missing_on_host, resolve_target

FMA = {  # each captures the register that it adds to
    "x86-64-v3": r"vfmadd\w+ps\s.*%ymm(\d+)",
    "x86-64-v4": r"vfmadd\w+ps\s.*%zmm(\d+)",
    "neoverse-n1": r"fmla\s+v(\d+)\.4s",
}


def hot_loop(module, task, target):
    text = listing(module, "asm", task, Settings.of(target, 1), None)
    loops = (m[2] for m in re.finditer(r"(?s)(\.LBB\w+):((?:(?!\.LBB\w+:).)*?)\1\n", text))
    return max(loops, key=lambda body: len(re.findall(FMA[target], body)))


@pytest.mark.parametrize("target", FMA)
def test_the_hot_loop_holds_full_width_accumulators_without_spills(target):
    net = Net()
    module = tw.from_onnx(net.model(net.linear(net.input(120, 256), 256, 384)))
    hot = hot_loop(module, "matmul", target)
    sums = Counter(re.findall(FMA[target], hot))
    assert len(sums) >= 0.75 * resolve_target(target).registers
    assert min(sums.values()) > 1 and sums.total() >= 48  # the loop is unrolled
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|\bst[rp]\s+q", hot)


@pytest.mark.parametrize("width", [14, "width"])
def test_the_hot_loop_of_a_convolution_divides_nothing(width):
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
    assert "marker" not in listing(module, "llvm", None, Settings.of(), None)

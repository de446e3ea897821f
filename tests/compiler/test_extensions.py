"""A build that uses an extension runs natively where it finds it, and else portably."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.compiler.test_library import on_x86, run_example
from tests.networks import Net, assert_close, feeds
from tests.programs import program
from tests.runtimes import plain_outputs
from tilewright.base import extensions, target
from tilewright.base.dtypes import numpy_type
from tilewright.bench.kernels import time_kernels
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.library.linking import Linker
from tilewright.errors import TilewrightWarning
from tilewright.options.settings import Settings
from tilewright.runtime.model import artifact_of, manifest_of
from tilewright.schedule.knobs import ALGORITHM


def quantized_layers():
    net = Net()
    weights = [net.random.integers(-64, 64, s, "int8") for s in ((70, 37), (24, 20, 3, 3))]
    rows, image = net.input("n", 70, dtype="uint8"), net.input(1, 20, 7, 7, dtype="int8")
    image = net.ConvInteger(image, weights[1], np.int8(3), pads=[1] * 4)
    model = net.model(net.MatMulInteger(rows, weights[0], np.uint8(9)), image)
    inputs = {name: x * 5 for name, x in feeds(model, n=21).items()}
    return model, inputs, plain_outputs(model, inputs)


def bfloat16_layer():
    net, kind = Net(), numpy_type("bfloat16")
    w, x = net.weight(70, 37).astype(kind), net.weight(21, 70).astype(kind)
    wide = (net.Cast(each, to=1) for each in (net.input("n", 70, dtype=kind), w))
    return net.model(net.MatMul(*wide)), {"x": x}, [x.astype("float32") @ w.astype("float32")]


def built_on(instruction, model, settings):
    compilation = Compilation(tw.from_onnx(model, dims={"n": (1, 64)}), settings)
    built = compilation.build({task: {ALGORITHM: instruction} for task in compilation.tasks})
    assert {kernel.instruction for kernel in manifest_of(built).kernels} == {instruction}
    return built


@on_x86
@pytest.mark.parametrize(
    ("instruction", "extension", "make"),
    [
        ("sdot", "dotprod", quantized_layers),
        ("smmla", "i8mm", quantized_layers),
        ("bfdot", "bf16", bfloat16_layer),
    ],
)
def test_an_arm_instruction_and_its_portable_form_agree_under_emulation(
    instruction, extension, make
):
    model, inputs, expected = make()
    compiler = program("aarch64-linux-gnu-gcc")
    built = built_on(instruction, model, Settings.of("neoverse-v2", 2))
    Linker(Path("libnet.so"), "aarch64").write(artifact_of(built))
    for cpu in ("max", "cortex-a53"):
        emulator = program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu
        found = run_example(inputs, expected, compiler, emulator)
        (assert_close if make is bfloat16_layer else np.testing.assert_equal)(found, expected)
        words = [f"{'x'.join(map(str, x.shape))}:in{n}" for n, x in enumerate(inputs.values())]
        outputs = [f"out{n}" for n in range(len(expected))]
        said = subprocess.run(
            [*emulator, "./a.out", *words, *outputs], capture_output=True, text=True
        )
        assert (f"does not offer {extension}" in said.stderr) == (cpu != "max")


@on_x86
@pytest.mark.parametrize(
    ("instruction", "extension"), [("vnni_int8_256", "avxvnni"), ("amx_uint8", "amx-int8")]
)
def test_a_cpu_without_the_extension_warns_and_gives_the_same(monkeypatch, instruction, extension):
    model, inputs, expected = quantized_layers()
    level = target.resolve_target("x86-64-v2")
    settings = replace(Settings.of(threads=2), target=replace(level, extensions=(extension,)))
    built = built_on(instruction, model, settings)
    assert manifest_of(built).extensions == [extension]
    built.save("m.tw")
    monkeypatch.setattr("tilewright.runtime.model.host", lambda: level)
    with pytest.warns(TilewrightWarning, match=f"does not offer {extension}.*Build it here"):
        np.testing.assert_equal(tw.load("m.tw").run(inputs), expected)
    Linker(Path("libnet.so"), "x86_64").write(artifact_of(built))
    nehalem = program("qemu-x86_64"), "-cpu", "Nehalem"
    np.testing.assert_equal(run_example(inputs, expected, emulator=nehalem), expected)
    np.testing.assert_equal(run_example(inputs, expected), expected)  # natively, if this CPU can


@pytest.mark.parametrize("is_granted", [False, True])
def test_a_refusal_of_amx_counts_as_its_absence(monkeypatch, is_granted):
    present = dict.fromkeys(("avx512vnni", "amx-int8"), True)
    monkeypatch.setattr(extensions.llvm, "get_host_cpu_features", lambda: present)
    monkeypatch.setattr(extensions, "request_tiles", lambda: is_granted)
    found = extensions.host_extensions.__wrapped__("x86-64-v4")
    assert found == ("avx512vnni", *["amx-int8"] * is_granted)


@on_x86
def test_a_kernel_is_measured_against_the_peak_of_its_instruction():
    model, inputs, _ = quantized_layers()
    built = built_on("pmaddwd_128", model, Settings.of("x86-64-v2", 1))
    times = time_kernels(built, inputs)
    peak = times.peaks.instructions["pmaddwd_128"]
    for row in times.kernels:
        assert row.instruction == "pmaddwd_128"
        assert row.of_peak_flops == pytest.approx(row.gflops * 1e9 / peak)

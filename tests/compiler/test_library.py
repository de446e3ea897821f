"""`build --emit so`, from C and C++, here and under an emulator of another CPU."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import networks
from tests.commands import run, run_alone
from tests.networks import Net, assert_close, feeds
from tests.programs import program
from tests.random_sequences import Transformer
from tilewright.base.target import host, resolve_target
from tilewright.compiler.library.linking import Linker
from tilewright.runtime.model import artifact_of

EXAMPLE = Path(__file__).parents[2] / "examples/run_model.c"
STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic", "-I.", "-L.", "-Wl,-rpath,."
FREE = {"b": (1, 8), "n": (1, 64)}
on_x86 = pytest.mark.skipif(host().arch != "x86_64", reason="the emulated CPUs are chosen for x86")


def emit(model, name="net", target="host", **options):
    built = tw.build(tw.from_onnx(model, **options), target=target, threads=2)
    Linker(Path(f"lib{name}.so"), resolve_target(target).arch).write(artifact_of(built))


def run_example(inputs, like, compiler="cc", emulator=()):
    subprocess.run([program(compiler), "-std=c99", EXAMPLE, *STRICT, "-lnet"], check=True)
    for n, array in enumerate(inputs.values()):
        array.tofile(f"in{n}")
    words = [f"{'x'.join(map(str, a.shape))}:in{n}" for n, a in enumerate(inputs.values())]
    words += [f"out{n}" for n in range(len(like))]
    done = subprocess.run([*emulator, "./a.out", *words], capture_output=True, text=True)
    if done.returncode:
        return done.stderr
    return [np.fromfile(f"out{n}", a.dtype).reshape(a.shape) for n, a in enumerate(like)]


def test_a_library_skips_padding():
    net = Transformer(
        1,
        batch="batch",
        tokens="tokens",
        mask_type="int64",
        pattern="all",
        mixer=None,
        head="tokens",
    )
    emit(net.proto, dims=net.dims, padding="mask")
    (whole,) = networks.onnxruntime_outputs(net.proto, inputs := net.feed("right", batch=4))
    expected = [whole * np.float32(inputs["mask"][..., None])]
    inputs["ids"][inputs["mask"] == 0] = 1 << 20  # which fails the run if it is looked up
    assert_close(run_example(inputs, expected), expected)


def test_the_example_gives_what_python_gives_and_needs_only_the_c_library():
    model = networks.encoder("b", "n")
    onnx.save(model, "m.onnx")
    run("build m.onnx --dim b=1:8 --dim n=1:64 --emit so -o libnet.so")
    inputs = feeds(model, b=3, n=13)
    expected = tw.build(tw.from_onnx(model, dims=FREE)).run(inputs)
    np.testing.assert_array_equal(run_example(inputs, expected), expected)
    assert "input ids: int64 b n" in subprocess.check_output("./a.out", text=True)

    assert "outside 1:64" in run_example(feeds(model, b=1, n=65), expected)
    assert "agree" in run_example(inputs | {"mask": inputs["mask"][:2]}, expected)
    assert "out of range" in run_example(inputs | {"ids": inputs["ids"] + 50}, expected)

    listing = subprocess.check_output([program("readelf"), "-d", "libnet.so"], text=True)
    needed = set(re.findall(r"NEEDED.*\[(.*?)[.-]", listing))
    assert needed <= {"libc", "libm", "libpthread", "ld"}


def test_an_error_gives_the_sizes_of_the_run():
    net = Net()
    model = net.model(net.Add(net.Tile(net.input("n"), [2]), net.input("m")))
    emit(model, dims={"n": (2, 9), "m": (2, 9)})
    inputs = feeds(model, n=3, m=5)
    assert "m = 5, 2*n = 6, n = 3. Check" in run_example(inputs, [inputs["x"]])


def test_two_libraries_link_into_one_cpp_program_and_names_stay_text():
    name = '*/ #error "é\\ ??/'
    for library, factor in (("double", 2.0), ("triple", 3.0)):
        net = Net()
        emit(net.model(net.Mul(net.input(name=name), factor)), library)
    Path("both.cpp").write_text("""
        #include <cstdio>
        #include "libdouble.h"
        #include "libtriple.h"
        int main() {
            float x = 7, y, z;
            double_tensor a{&x, 4, {}}, b{&y, 4, {}};
            triple_tensor c{&y, 4, {}}, d{&z, 4, {}}, cramped{&z, 3, {}};
            auto first = double_create(0);
            auto second = triple_create(1);
            if (double_run(first, &a, &b) || triple_run(second, &c, &d)) return 1;
            if (!triple_run(second, &c, &cramped)) return 2;
            std::printf("%g|%s|%s", z, triple_input(0)->name, triple_error(second));
            double_destroy(first);
            triple_destroy(second);
        }
    """)
    subprocess.run([program("g++"), "both.cpp", *STRICT, "-ldouble", "-ltriple"], check=True)
    result, found, error = subprocess.check_output("./a.out", text=True).split("|")
    assert (result, found) == ("42", name)
    assert "room for 3 bytes" in error


@on_x86
@pytest.mark.parametrize(
    ("model", "dims"), [(networks.cnn(size=14), {}), (networks.encoder("b", "n"), FREE)]
)
def test_an_arm_library_agrees_under_emulation(model, dims):
    compiler = program("aarch64-linux-gnu-gcc")
    emit(model, target="neoverse-n1", dims=dims)
    inputs = feeds(model, b=2, n=21)
    expected = networks.onnxruntime_outputs(model, inputs)
    emulator = program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"
    assert_close(run_example(inputs, expected, compiler, emulator), expected)


@on_x86
def test_an_old_cpu_runs_its_own_level_and_refuses_a_later_one():
    model, nehalem = networks.mlp(), (program("qemu-x86_64"), "-cpu", "Nehalem")
    inputs = feeds(model)
    expected = networks.onnxruntime_outputs(model, inputs)
    emit(model, target="x86-64-v2")
    assert_close(run_example(inputs, expected, emulator=nehalem), expected)
    emit(model, target="x86-64-v3")
    assert "this CPU lacks avx" in run_example(inputs, expected, emulator=nehalem)


def test_without_a_linker_the_error_says_so_and_nothing_is_written(mlp_file):
    bare = os.environ | {"PATH": "", "CC": ""}
    assert "needs a linker" in run_alone("build mlp.onnx --emit so", 1, env=bare).stderr
    failing = os.environ | {"CC": "false"}
    assert "failed" in run_alone("build mlp.onnx -o libnet.so", 1, env=failing).stderr
    assert [path.name for path in Path().iterdir()] == ["mlp.onnx"]

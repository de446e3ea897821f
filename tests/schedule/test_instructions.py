"""Products on each matrix instruction equal their definitions: portably, natively and emulated."""

import os
import random
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.kernels import guarded_kernel, tasks_of
from tests.networks import Net
from tests.programs import program
from tests.schedule.test_any_schedule import Case
from tilewright.base.dtypes import numpy_type
from tilewright.base.target import host, resolve_target
from tilewright.codegen import machine
from tilewright.codegen.text import Module
from tilewright.ir.matrix import INSTRUCTIONS
from tilewright.options.settings import Settings
from tilewright.schedule.cpu import instructions
from tilewright.schedule.knobs import ALGORITHM, replaying
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample, row_error

SEEDS = range(int(os.environ.get("INSTRUCTION_SEEDS", "2")))
BARE = replace(host(), features=(), extensions=())  # it has no instruction, so all code is portable
SPLIT = "amx_bfloat16"


class EmulatedTiles(Module):
    def __str__(self):
        self.extensions.clear()
        return re.sub(r"@llvm\.x86\.(?=t|ldt)", "@emulated_", super().__str__())


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("amx") / "tiles.o", Path(__file__).with_name("tiles.c")
    flags = "-O2", "-fPIC", "-fno-strict-aliasing", "-fno-stack-protector", "-c"
    subprocess.run([program("cc"), *flags, source, "-o", path], check=True)
    return path.read_bytes()


@pytest.fixture
def all_offered(monkeypatch):
    monkeypatch.setattr(instructions, "_SLOWEST_OFFER", np.inf)


def having(name, threads=1, **options):
    """The host, as if it had one instruction."""
    extensions = (INSTRUCTIONS[name].features.split()[0],)
    target = replace(host(), extensions=extensions, vector_bytes=16, registers=32)
    return replace(Settings.of(threads=threads, **options), target=target)


class Operands:
    """Random operands of the kinds that an instruction takes."""

    def __init__(self, net, instruction):
        self.net, self.is_exact = net, instruction.is_exact
        kinds = {"float16": ["float16"], "bfloat16": ["bfloat16"]}.get(instruction.left)
        kinds = kinds + ["float32", "float16"] * (instruction.name == SPLIT) if kinds else None
        self.left = net.pick(kinds or ["uint8", "int8"])
        self.right = self.left if kinds else net.pick(["int8", "int8", "uint8"])
        # Weights lie around `middle`, within the headroom that the instruction needs.
        self.reach = 64 // instruction.words if instruction.needs_headroom else 128
        self._unsigned_middle = 64 if instruction.needs_headroom else 128
        self.zeros = [
            np.array(net.pick([0, 5]), kind) for kind in (self.left, self.right) if not kinds
        ]

    def input(self, *shape):
        return self.net.input(*shape, dtype=numpy_type(self.left))

    @property
    def middle(self):
        return self._unsigned_middle * (self.right == "uint8")

    def weight(self, *shape):
        if self.is_exact:
            codes = self.net.random.integers(-self.reach, self.reach, shape)
            return (codes + self.middle).astype(self.right)
        return self.net.weight(*shape, fan_in=100).astype(numpy_type(self.right))


def matmul(net, make):
    depth, width = net.pick([3, 64, 70, 530, 1100]), net.pick([5, 16, 37, 100])
    args = make.input(net.size(1, 3), net.size(1, 7, 25, 50), depth), make.weight(depth, width)
    if make.is_exact:
        return net.MatMulInteger(*args, *make.zeros)
    return net.pick([net.Identity, net.Relu, net.Erf])(net.MatMul(*args))


def convolution(net, make):
    groups, rank = net.pick([1, 1, 2]), net.pick([1, 2, 2])
    depth, filters = net.pick([3, 8, 64, 70]), groups * net.pick([16, 21, 40])
    x = make.input(net.pick([1, 2]), *(net.size(5, 8, 53) for _ in range(rank)), groups * depth)
    x = net.Transpose(x, perm=[0, rank + 1, *range(1, rank + 1)])
    w = make.weight(filters, depth, *(net.pick([1, 3]) for _ in range(rank)))
    window = {"pads": [net.pick([0, 1])] * 2 * rank, "strides": [net.pick([1, 2])] * rank}
    if not make.is_exact:
        return net.Conv(x, w, group=groups, **window)
    zeros = make.zeros[0], np.array(make.middle, make.right)
    return net.ConvInteger(x, w, *(make.zeros if groups == 1 else zeros), group=groups, **window)


def two_activations(net, make):
    heads, depth, queries, keys = 2, net.pick([5, 32]), net.size(7, 29, 40), net.size(17, 50)
    if make.is_exact:
        right = net.Transpose(make.input(heads, keys, depth), perm=[0, 2, 1])
        return net.MatMulInteger(make.input(heads, queries, depth), right, make.zeros[0])
    q, k = net.input(1, queries, heads * depth), net.input(1, keys, heads * depth)
    return net.attention(q, k, net.Tanh(k), heads, depth)


GENERAL = {
    name: row for name, row in INSTRUCTIONS.items() if not (row.is_for_codes or row.is_for_warps)
}
CASES = [
    (name, family)
    for name, row in GENERAL.items()
    for family in (matmul, convolution, two_activations)
    if family is not two_activations or row.left == "int16" or name == SPLIT
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "family"), CASES)
def test_a_sampled_schedule_equals_the_definition(all_offered, tiles, name, family, seed):
    instruction, number = INSTRUCTIONS[name], seed + len(SEEDS) * [*GENERAL].index(name)
    net, pick = Case(number), random.Random(number).choice
    settings = having(name, threads=pick([1, 2, 3]))
    model = net.model(family(net, Operands(net, instruction)))
    tasks = tasks_of(model, settings, dims=net.dims)
    (task,) = (task for task in tasks if name in task.schedule()[1].options.get(ALGORITHM, ()))

    def choose(knob, options, usual):
        return name if knob == ALGORITHM else pick([usual, pick(options)])

    knobs = task.schedule(choose)[1].chosen
    forms = [guarded_kernel(task, knobs, Module(BARE, is_checked=True))]
    if instruction.feature_of(host()):
        forms.append(guarded_kernel(task, knobs, Module(host())))
    if instruction.tiles:
        alone = replace(task, backend=replace(task.backend, settings=replace(settings, threads=1)))
        emulated = EmulatedTiles(settings.target, is_checked=True)
        forms.append(guarded_kernel(alone, knobs, emulated, [tiles]))
    sizes = {symbol: pick(range(symbol.low, symbol.high + 1)) for symbol in task.func.symbols}
    sample = Sample.of(task.func, sizes, seed)
    for run in forms:
        for each in (sample, *sample.harder):
            found = run(each.inputs, each.unwritten_outputs(), each.dims)
            assert each.error(found) <= ERROR_BUDGET, f"{task.func}\n{knobs} {sizes}"


def product_task(left, right, settings, rows=128, depth=256, columns=128, weight=1):
    net = Net()
    x, w = (
        net.input(rows, depth, dtype=numpy_type(left)),
        np.full((depth, columns), weight, numpy_type(right)),
    )
    (task,) = tasks_of(
        net.model((net.MatMul if "float" in left else net.MatMulInteger)(x, w)), settings
    )
    return task


@pytest.mark.parametrize("name", GENERAL)
def test_llvm_selects_the_instruction_itself(all_offered, name):
    row = INSTRUCTIONS[name]
    on_x86 = "x86-64-v4" if row.needs_headroom else "graniterapids"
    settings = Settings.of("neoverse-v2" if "aarch64" in row.intrinsic else on_x86, 1)
    kinds = ("uint8", "int8") if row.is_exact else (row.left, row.right)
    task = product_task(*kinds, settings)
    (module,), _ = task.backend.emit(task.lower({ALGORITHM: name}), "kernel")
    mnemonic = re.search(r"pmadd|v?pdp\w+|dpbf16ps|tdp\w+|sdot|smmla|bfdot", row.intrinsic)[0]
    assert mnemonic in machine.assembly(module)


@pytest.mark.parametrize(
    ("target", "left", "right", "default", "offered"),
    [
        ("x86-64-v2", "uint8", "int8", "pmaddwd_128", None),
        ("x86-64-v3", "uint8", "int8", "pmaddwd_256", None),
        ("x86-64-v4", "int8", "int8", "pmaddwd_512", None),
        ("neoverse-n1", "uint8", "int8", "sdot", None),
        ("neoverse-v2", "int8", "int8", "smmla", "sdot"),
        ("neoverse-v2", "bfloat16", "bfloat16", "bfdot", "direct"),
        ("sapphirerapids", "float32", "float32", "direct", "amx_bfloat16"),
        ("sapphirerapids", "float16", "float16", "direct", "amx_bfloat16"),
        ("graniterapids", "float16", "float16", "direct", "amx_float16"),
    ],
)
def test_the_default_is_the_quickest_instruction_that_has_run(
    target, left, right, default, offered
):
    task = product_task(left, right, Settings.of(target, 1), rows=48, depth=128, weight=100)
    space = task.schedule()[1]
    assert space.chosen[ALGORITHM] == default
    assert offered is None or offered in space.options[ALGORITHM]


def test_strict_math_and_levels_get_no_instruction_that_rounds_or_may_be_missing():
    for settings in (Settings.of("sapphirerapids", math="strict"), Settings.of("x86-64-v4")):
        options = product_task("float32", "float32", settings).schedule()[1].options
        assert not set(options[ALGORITHM]) & set(INSTRUCTIONS)
    for level in ("x86-64-v3", "x86-64-v4", "generic"):
        assert resolve_target(level).extensions == ()


def test_split_operands_carry_infinities_and_nan_as_float32_does(tiles):
    task, random = (
        product_task("float32", "float32", having(SPLIT), 40, 64, 48),
        np.random.default_rng(0),
    )
    x, w = (random.standard_normal(shape).astype("float32") for shape in ((40, 64), (64, 48)))
    x[0, 3], x[1, 4], x[2, 5], x[3, 6:8], x[4, 9] = np.inf, -np.inf, np.nan, np.inf, 1e38
    x[5, 10], x[6, 10], w[10, 0], w[11, 1], w[3, 2], w[3, 3] = 0, 1, np.inf, np.nan, 0, 1
    x[7, 10], w[9] = np.inf, w[9] / 8
    with np.errstate(all="ignore"):
        expected = (x[:, :, None].astype(float) * w).sum(1).astype("float32")
    knobs = task.schedule(replaying({ALGORITHM: SPLIT}))[1].chosen
    assert knobs[ALGORITHM] == SPLIT
    modules = [Module(BARE), EmulatedTiles(having(SPLIT).target), Module(host())]
    for module in modules:
        (found,) = guarded_kernel(task, knobs, module, [tiles])([x, w], [expected])
        assert row_error(found, expected) < ERROR_BUDGET / 2

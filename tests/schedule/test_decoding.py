"""Sampled schedules of a decoder's kernels equal their definitions, within guard zones."""

import random
from dataclasses import replace

import pytest

from tests.decoders import DIMS, STATE, decoder
from tests.frontend.test_blockwise import n_bits
from tests.frontend.test_microsoft import Microsoft
from tests.kernels import guarded_kernel, tasks_of
from tests.schedule.test_instructions import BARE, having
from tilewright.base.target import host
from tilewright.codegen import machine
from tilewright.codegen.text import Module
from tilewright.ir.matrix import INSTRUCTIONS
from tilewright.options.settings import Settings
from tilewright.schedule.cpu import instructions
from tilewright.schedule.knobs import ALGORITHM
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample

FOR_CODES = [name for name, row in INSTRUCTIONS.items() if row.takes_codes]


def check(task, pick, knobs, module=None):
    sizes = {symbol: pick(range(symbol.low, symbol.high + 1)) for symbol in task.func.symbols}
    sample, run = Sample.of(task.func, sizes), guarded_kernel(task, knobs, module)
    for each in (sample, *sample.harder):
        found = run(each.inputs, each.unwritten_outputs(), each.dims)
        assert each.error(found) <= ERROR_BUDGET, f"{task.func}\n{knobs} {sizes}"


@pytest.mark.parametrize(
    ("form", "shared", "seed"), [("plain", 4, 0), ("plain", 1, 1), ("grouped", 2, 2)]
)
def test_attention_to_a_cache_and_products_on_shared_panels(form, shared, seed):
    pick, settings = random.Random(seed).choice, Settings.of(threads=3)
    if shape := [None, (16, 32), (64, 32)][seed]:
        # No CPU has the host's matrix instructions beside these vectors.
        target = replace(settings.target, vector_bytes=shape[0], registers=shape[1], extensions=())
        settings = replace(settings, target=target)
    tasks = tasks_of(
        decoder(form, shared), settings, dims=DIMS | {"batch_size": 1 + seed}, state=STATE
    )
    assert any("positions" in task.schedule()[1].chosen for task in tasks)
    for task in (task for task in tasks if task.rule.name in ("attention", "contraction")):
        usual, space = task.schedule()[1], task.schedule(lambda _, options, __: pick(options))[1]
        assert all(usual.options.get(name, own) == own for name, own in space.options.items())
        check(task, pick, space.chosen)


def packed_task(settings, rows, seed):
    net, pick = Microsoft(), random.Random(seed).choice
    bits, block = pick([(4, 32), (4, 16), (4, 64), (2, 32)])
    x, zeros = net.input(rows, 130), pick([None, "packed"])
    y = n_bits(net, x, 130, pick([32, 70]), bits, block, zeros, accuracy_level=4)[0]
    tasks = tasks_of(net.model(y), settings, dims={rows: (1, 40)} if rows == "n" else {})
    return next(task for task in tasks if task.rule.name == "groups")


@pytest.mark.parametrize("rows", [1, "n"])
@pytest.mark.parametrize("name", [*FOR_CODES, "direct"])
def test_a_product_by_codes(monkeypatch, name, rows):
    monkeypatch.setattr(instructions, "_SLOWEST_OFFER", float("inf"))
    row, pick = INSTRUCTIONS.get(name), random.Random(name).choice
    task = packed_task(having(name, threads=2) if row else Settings.of(), rows, f"{name}{rows}")
    knobs = task.schedule(lambda knob, own, _: name if knob == ALGORITHM else pick(own))[1].chosen
    assert name in task.schedule()[1].options[ALGORITHM]
    target = host() if not row or row.feature_of(host()) else BARE
    check(task, pick, knobs, Module(target, is_checked=target is BARE))


@pytest.mark.parametrize("name", FOR_CODES)
def test_llvm_selects_the_instruction_for_codes(monkeypatch, name):
    monkeypatch.setattr(instructions, "_SLOWEST_OFFER", float("inf"))
    task = packed_task(Settings.of("neoverse-v2" if name == "sdot" else "graniterapids", 1), 1, 0)
    (module,), _ = task.backend.emit(task.lower({ALGORITHM: name}), "kernel")
    assert {"vnni": "vpdpbusd"}.get(word := name.partition("_")[0], word) in machine.assembly(
        module
    )

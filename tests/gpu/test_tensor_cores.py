"""Products and attention on the tensor cores equal their definitions, on awkward sizes."""

import os
import random

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw
from tests import networks
from tests.gpu.device import IS_REAL, tally
from tests.networks import Net, assert_close, feeds
from tests.random_sequences import PADDINGS, Transformer
from tests.schedule import test_instructions as products
from tests.schedule.test_any_schedule import Case
from tilewright.base.dtypes import numpy_type
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.precision import with_precision
from tilewright.ir.matrix import INSTRUCTIONS
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of
from tilewright.schedule.knobs import ALGORITHM, DIRECT
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample, row_error
from tilewright.tuner.measure.trial import Workload, runner_of, worst_error

SEEDS = range(int(os.environ.get("INSTRUCTION_SEEDS", "1")))
ROWS = [name for name, row in INSTRUCTIONS.items() if row.is_for_warps]
FLOATS = {"mma_tf32": torch.float32, "mma_float16": torch.float16, "mma_bfloat16": torch.bfloat16}


def offered(task):
    return task.schedule()[1].options.get(ALGORITHM, [None])[0]


def on_tensor_cores(compilation):
    return compilation.build({t: {ALGORITHM: offered(t)} for t in compilation.tasks if offered(t)})


def check_a_sampled_schedule(task, name, pick):
    schedule, space = task.schedule(
        lambda knob, options, _: name if knob == ALGORITHM else pick(options)
    )
    compiled = task.backend.compile(task.func, space.chosen)
    assert compiled.instruction == name
    sizes = {s: pick(range(s.low, s.high + 1)) for s in task.func.symbols}
    sample, work = Sample.of(task.func, sizes), Workload("", task.func, task.backend)
    error = worst_error(runner_of(work, key := object(), sample, compiled), key, sample, compiled)
    assert error <= ERROR_BUDGET, f"{task.func}\n{space.chosen} {sizes}"
    return schedule


def two_inputs(net, make):
    """Either operand may lie either way round."""
    rows, depth, columns = net.size(8, 40, 77), net.pick([24, 64, 136, 131]), net.pick([9, 48, 136])

    def matrix(dtype, *shape):
        if net.pick([True, False]):
            return net.input(2, *shape, dtype=numpy_type(dtype))
        return net.Transpose(net.input(2, *shape[::-1], dtype=numpy_type(dtype)), perm=[0, 2, 1])

    operands = matrix(make.left, rows, depth), matrix(make.right, depth, columns)
    return net.MatMul(*(net.Cast(x, to=6) if make.is_exact else x for x in operands))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", [products.matmul, products.convolution, two_inputs])
@pytest.mark.parametrize("name", ROWS)
def test_a_sampled_product_equals_the_definition(gpu, name, family, seed):
    number, row = seed * len(ROWS) + ROWS.index(name), INSTRUCTIONS[name]
    net = Case(number)
    make = products.Operands(net, row)
    make.left, make.right = row.left, row.right
    make.zeros = [np.array(net.pick([0, 5]), row.left), np.array(0, row.right)] * row.is_exact
    module = tw.from_onnx(net.model(family(net, make)), dims=net.dims)
    (task,) = filter(offered, Compilation(module, Settings.of(gpu)).tasks)
    assert family is not two_inputs or offered(task) == name
    check_a_sampled_schedule(task, offered(task), random.Random(number).choice)


class Attend(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, q, k, v, *mask):
        return scaled_dot_product_attention(q, k, v, *mask, enable_gqa=True, **self.options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mask", ["none", "causal", "given"])
@pytest.mark.parametrize("name", FLOATS)
def test_attention_is_one_launch_that_equals_the_definition(gpu, name, mask, seed):
    pick = random.Random(f"{name} {mask} {seed}").choice
    queries, keys, depth, width = (
        pick([7, 40, 70]),
        pick([19, 64, 150]),
        *pick([(20, 12), (64, 64)]),
    )
    heads = pick([1, 2, 4])
    shapes = (2, 4, queries, depth), (2, heads, keys, depth), (2, heads, keys, width)
    inputs = [torch.randn(shape).to(FLOATS[name]) for shape in shapes]
    inputs += [torch.rand(2, 1, queries, keys) < 0.5] * (mask == "given")
    module = tw.from_torch(Attend(is_causal=mask == "causal").eval(), tuple(inputs))
    (task,) = filter(offered, Compilation(module, Settings.of(gpu)).tasks)
    schedule = check_a_sampled_schedule(task, name, pick)
    assert (len(schedule.launches), schedule.writes) == (1, list(task.func.outputs))


@pytest.mark.parametrize("scale", ["scores", "query", "both"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_that_is_spelled_out_is_one_launch_at_any_length(gpu, scale, dtype):
    net = Net()
    q, k, v = (net.input(1, length, 32, dtype=dtype) for length in ("m", "n", "n"))
    model = net.model(
        net.attention(
            q, k, v, 2, 16, net.input(1, 1, 1, "n", dtype=dtype, name="mask"), scale, dtype
        )
    )
    module = tw.from_onnx(model, dims={"m": (1, 50), "n": (1, 140)})
    (task,) = filter(offered, Compilation(module, Settings.of(gpu)).tasks)
    schedule = check_a_sampled_schedule(task, offered(task), random.Random(scale).choice)
    assert len(schedule.launches) == 1


def test_attention_keeps_masked_rows_and_nan_as_pytorch_does(gpu):
    q, k, v = (torch.randn(1, 2, 40, 16) for _ in range(3))
    mask = torch.rand(40, 40) < 0.5
    mask[3], mask[5, :35], q[0, 0, 7, 0] = False, False, torch.nan
    module = tw.from_torch(Attend().eval(), (q, k, v, mask))
    (found,) = on_tensor_cores(Compilation(module, Settings.of(gpu)))(q, k, v, mask)
    assert not found[0, :, 3].any() and np.isnan(found[0, 0, 7]).all()
    assert row_error(found, Attend()(q, k, v, mask).numpy()) <= ERROR_BUDGET / 10


TOKENS = 150
QUERY, KEY = np.ogrid[:TOKENS, :TOKENS]
ITEM = np.arange(2).reshape(2, 1, 1, 1)
# What each mask admits, and the share of the tiles of 32×16 that hold any of it.
MASKS = {
    "causal": (KEY <= QUERY, 0.6),
    "window": ((KEY <= QUERY) & (KEY > QUERY - 20), 0.36),
    "padding on either side": (np.where(ITEM, KEY < 33, KEY >= 111), 0.35),
    "holes": (np.isin(KEY, (47, 48, 90)), 0.4),
}
SPELLINGS = {
    "booleans": lambda admits: admits,
    "infinities": lambda admits: np.where(admits, 0, -np.inf).astype("float32"),
    "lowest": lambda admits: np.where(admits, 0, np.finfo("float32").min).astype("float32"),
    "ten thousand": lambda admits: np.where(admits, 0, -1e4).astype("float32"),
}


def attending(gpu, module, tiles):
    """Return a build whose attention is one launch with these tiles."""
    compilation = Compilation(module, Settings.of(gpu))
    (task,) = filter(offered, compilation.tasks)
    return compilation.build({task: {ALGORITHM: offered(task), f"{offered(task)}.tiles": tiles}})


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_skips_the_tiles_of_keys_that_a_mask_hides(gpu, spelling):
    inputs = [*torch.randn(3, 2, 1, TOKENS, 8)]

    def spelled(admits):
        whole = np.broadcast_to(admits, (2, 1, TOKENS, TOKENS)).copy()
        return torch.from_numpy(SPELLINGS[spelling](whole))

    def work(mask):
        before = tally("multiplied fragments")
        (found,) = built(*inputs, mask)
        assert row_error(found, Attend()(*inputs, mask).numpy()) <= ERROR_BUDGET / 10
        return tally("multiplied fragments") - before

    built = attending(gpu, tw.from_torch(Attend().eval(), (*inputs, spelled(True))), "32x16")
    unmasked = work(spelled(True))
    for admits, share in MASKS.values():
        done = work(spelled(admits))
        assert IS_REAL or done / unmasked == pytest.approx(share)
    # Rows with no key, alone and as whole blocks. A small penalty would round their scores.
    if spelling != "ten thousand":
        work(spelled((KEY <= QUERY) & (QUERY != 5) & (QUERY // 32 != 2)))


@pytest.mark.parametrize("tiles", ["16x64", "128x16"])
def test_causal_attention_is_right_with_any_tiles_and_does_less(gpu, tiles):
    inputs, work = [*torch.randn(3, 1, 2, TOKENS, 16).half()], []
    for module in (Attend(is_causal=True), Attend()):
        before = tally("multiplied fragments")
        (found,) = attending(gpu, tw.from_torch(module.eval(), tuple(inputs)), tiles)(*inputs)
        assert row_error(found, module(*(x.float() for x in inputs)).numpy()) < 1e-3
        work.append(tally("multiplied fragments") - before)
    assert IS_REAL or work[0] < work[1]


@pytest.mark.parametrize(("dtype", "sweeps"), [("float32", 1), ("float16", 1), ("float32", 2)])
def test_attention_that_edits_its_weights_skips_padding_at_any_length(gpu, dtype, sweeps):
    net = Net()
    q, k, mask = (net.input(2, *x, dtype=dtype) for x in [("m", 16), ("n", 16), (1, "n")])
    weights = net.Softmax(net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), mask))
    weights = net.Where(net.IsNaN(weights), np.zeros((), dtype), weights)
    model = net.model(net.MatMul(net.Mul(weights, weights) if sweeps > 1 else weights, k))
    module = tw.from_onnx(model, dims={"m": (1, 50), "n": (1, 300)})
    built = attending(gpu, module, "16x64")
    defined, depth = tw.build(module, math="strict"), 8 if dtype == "float32" else 16
    for keys, first, end, tiles in [
        (300, 0, 300, 5),
        (300, 70, 190, 2),
        (65, 64, 65, 1),
        (9, 0, 0, 1),
    ]:
        inputs = feeds(model, m=16, n=keys)
        inputs["z"][..., :first], inputs["z"][..., end:], inputs["x"][1, 3] = (
            -np.inf,
            -np.inf,
            np.nan,
        )
        before = tally("multiplied fragments")
        (found,), (expected,) = built.run(inputs), defined.run(inputs)
        assert row_error(found, expected) <= (1e-5 if dtype == "float32" else 2e-3)
        # Both products have so many fragments in a tile. Split operands take 3 terms, or 2.
        terms = 3 * sweeps + 3 if dtype == "float32" else sweeps + 2
        done = tally("multiplied fragments") - before
        assert IS_REAL or done == 2 * tiles * terms * (64 * 16 // 8 // depth)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCE_SEEDS", "2"))))
def test_a_masked_transformer_gives_what_the_strict_build_gives(gpu, seed):
    net = Transformer(seed, layers=1, most=70)
    module = tw.from_onnx(net.proto, dims=net.dims)
    compilation, defined = Compilation(module, Settings.of(gpu)), tw.build(module, math="strict")
    for built in (compilation.build({}), on_tensor_cores(compilation)):
        for inputs in map(net.feed, net.rng.sample(PADDINGS, 2)):
            assert_close(built.run(inputs), defined.run(inputs))


def test_three_tf32_products_keep_infinities_and_a_long_sum_of_one_sign(gpu):
    net, rng = Net(), np.random.default_rng(0)
    model = net.model(net.MatMul(net.input(16, 8192), net.input(8192, 16)))
    a, b = (rng.uniform(0.6, 0.8, shape).astype("float32") for shape in [(16, 8192), (8192, 16)])
    a[1, 5], a[2, 9], a[3, 0], b[5, 1], b[9, 2] = np.inf, -np.inf, np.nan, 1, 0
    compilation = Compilation(tw.from_onnx(model), Settings.of(gpu))
    knobs = {ALGORITHM: "mma_tf32", "mma_tf32.depth_parts": 1}
    (found,) = compilation.build(dict.fromkeys(compilation.tasks, knobs))(a, b)
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,kj", a.astype(float), b.astype(float)).astype("float32")
    assert row_error(found, expected) <= ERROR_BUDGET / 10


@pytest.mark.parametrize(
    "model", [networks.encoder(batch=2), networks.cnn()], ids=["encoder", "cnn"]
)
def test_a_whole_model_is_right_and_meets_no_bank_conflict(simulated, model):
    before = tally("bank conflicts")
    built = on_tensor_cores(Compilation(tw.from_onnx(model), Settings.of(simulated)))
    assert_close(built.run(feeds(model)), networks.onnxruntime_outputs(model, feeds(model)))
    assert "mma_tf32" in {kernel.instruction for kernel in manifest_of(built).kernels}
    assert tally("bank conflicts") == before


@pytest.mark.parametrize(
    ("precision", "name", "error"),
    [
        ("float16", "mma_float16", 2e-3),
        ("bfloat16", "mma_bfloat16", 2e-2),
        ("int8", "mma_uint8_int8", 5e-2),
    ],
)
def test_a_precision_reaches_its_instruction(gpu, precision, name, error):
    net = Net()
    model = net.model(net.linear(net.Relu(net.linear(net.input(40, 64), 64, 96)), 96, 32))
    compilation = with_precision(Compilation(tw.from_onnx(model), Settings.of(gpu)), precision)
    built = on_tensor_cores(compilation)
    assert [kernel.instruction for kernel in manifest_of(built).kernels].count(name) == 2
    (found,), (expected,) = (
        built.run(feeds(model)),
        networks.onnxruntime_outputs(model, feeds(model)),
    )
    assert ERROR_BUDGET < row_error(found, expected) < error


def test_only_the_tuner_picks_tensor_cores_and_strict_math_has_none_for_floats():
    module = tw.from_onnx(networks.encoder())
    fast, strict = (
        Compilation(module, Settings.of("cuda:sm_90", math=m)) for m in ("fast", "strict")
    )
    assert {task.schedule()[1].chosen[ALGORITHM] for task in filter(offered, fast.tasks)} == {
        DIRECT
    }
    assert not any(map(offered, strict.tasks))

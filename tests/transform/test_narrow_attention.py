"""An attention is a layer that a plan can narrow, and keeps its promises in int16."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw
from tests import decoders
from tests.kernels import guarded_kernel
from tests.networks import Net
from tests.random_sequences import Transformer
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.compiler.precision import promising, with_precision
from tilewright.compiler.tasks.bands import bands_of
from tilewright.ir import evaluate
from tilewright.ir.narrow_attention import KEY_BLOCK
from tilewright.ir.traverse import bindings
from tilewright.options.settings import Settings
from tilewright.transform.quantization.attention import AttentionLayer
from tilewright.transform.quantization.narrow import SELECTOR
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample
from tilewright.tuner.precision.savings import layer_seconds

HEADS, DEPTH, ERROR = 2, 16, 1e-3
DIMS = {"batch": (1, 2), "n": (1, 60), "keys": (1, 2000)}


def attention(penalty=None, scale="scores", depth=DEPTH, dims=DIMS, settings=None):
    net = Net()
    sizes = {"q": "n", "k": "keys", "v": "keys"}
    qkv = [net.input("batch", n, HEADS * depth, name=name) for name, n in sizes.items()]
    seen = penalty and net.input("batch", 1, "n", "keys", name="seen", dtype="bool")
    y = net.attention(*qkv, HEADS, depth, seen and net.Where(seen, 0.0, penalty), scale)
    return Compilation(tw.from_onnx(net.model(y), dims=dims), settings or Settings.of(threads=2))


def attentions(compilation):
    return [layer for layer in compilation.layers if isinstance(layer, AttentionLayer)]


def narrowed(compilation):
    layers = attentions(compilation)
    assert layers
    return compilation.narrowed(Precision(dict.fromkeys(layers, "int16")))


def both_builds(compilation):
    return compilation.build({}), narrowed(compilation).build({})


def feed(n, keys, batch=2):
    draw, sizes = np.random.default_rng(0).standard_normal, {"q": n, "k": keys, "v": keys}
    return {name: draw((batch, size, HEADS * DEPTH), "float32") for name, size in sizes.items()}


def distance(found, expected):
    return np.linalg.norm(found - np.float64(expected)) / np.linalg.norm(np.float64(expected))


@pytest.fixture(scope="module")
def plain():
    return both_builds(attention())


@pytest.mark.parametrize(("n", "keys"), [(1, 1), (13, 77), (60, KEY_BLOCK + 1), (25, 2000)])
def test_it_errs_little_at_any_size(plain, n, keys):
    (wide,), (narrow,) = (model.run(feed(n, keys)) for model in plain)
    assert 0 < distance(narrow, wide) < ERROR


@pytest.mark.parametrize("factors", [(1e30, 1e-30, 1e-37), (1e-33, 1e33, 1e34), (0, 1, 1e-20)])
def test_it_is_as_accurate_at_any_magnitude(plain, factors):
    inputs = {
        name: x * np.float32(f) for (name, x), f in zip(feed(20, 500).items(), factors, strict=True)
    }
    (wide,), (narrow,) = (model.run(inputs) for model in plain)
    assert distance(narrow, wide) < ERROR


@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows_where_every_code_is_the_largest(plain, sign):
    inputs = {name: np.ones_like(x) for name, x in feed(20, 2000).items()}
    inputs["k"][:, ::100] *= 0.99  # the weights then depend on the scores' sign
    inputs["v"][:, ::100] *= -1
    (wide,), (narrow,) = (model.run(inputs | {"q": inputs["q"] * 9 * sign}) for model in plain)
    np.testing.assert_allclose(narrow, wide, rtol=ERROR)


@pytest.mark.parametrize("name", "qkv")
def test_a_nan_reaches_the_results_that_it_does_in_float32(plain, name):
    inputs = feed(20, 500)
    inputs[name][1, 7, :DEPTH] = np.nan
    (wide,), (narrow,) = (model.run(inputs) for model in plain)
    assert np.isnan(wide).any() and np.array_equal(np.isnan(narrow), np.isnan(wide))


@pytest.mark.parametrize(("penalty", "scale"), [(-1e30, "scores"), (-np.inf, "both")])
def test_masked_keys_and_other_items_change_no_bit(penalty, scale):
    wide, narrow = both_builds(attention(penalty, scale))
    inputs, keys = feed(30, 500), np.arange(500)
    seen = np.tile(
        (keys >= 3) & (keys <= 390 + np.arange(30)[:, None]) & (keys != 50), (2, 1, 1, 1)
    )
    seen[1, :, 5] = False
    (expected,), (clean,) = (model.run(inputs | {"seen": seen}) for model in (wide, narrow))
    assert (
        distance(clean, expected) < ERROR and distance(clean[1, 5] + 1, expected[1, 5] + 1) < ERROR
    )
    for poison in (np.nan, np.inf, 3e38):
        spoiled = {name: x.copy() for name, x in inputs.items()}
        for name, x in spoiled.items():
            x[1] = poison
            x[0, slice(11, None) if name == "q" else (keys < 3) | (keys > 400)] = poison
        spoiled["v"][0, 50], spoiled["k"][0, 50] = poison, 1e20
        (found,) = narrow.run(spoiled | {"seen": seen})
        np.testing.assert_array_equal(found[0, :11], clean[0, :11])


@pytest.mark.parametrize("seed", range(6))
def test_sampled_schedules_equal_the_definition(seed):
    pick, settings = random.Random(seed).choice, Settings.of(threads=1 + seed % 3)
    width, registers = [(16, 32), (32, 16), (64, 32)][seed // 2]
    settings = settings.with_targets(
        replace(settings.target, vector_bytes=width, registers=registers)
    )
    dims = DIMS | [{"keys": (1, 900)}, {"keys": 2 * KEY_BLOCK + 3, "n": 29}, {"keys": 37}][seed % 3]
    whole = attention([None, -1e30][seed % 2], "query", pick([16, 21, 40]), dims, settings)
    (task,) = (task for task in narrowed(whole).tasks if task.func.narrow)
    knobs = task.schedule(lambda _, options, __: pick(options))[1].chosen
    sizes = {symbol: pick(range(symbol.low, symbol.high + 1)) for symbol in task.func.symbols}
    sample, run = Sample.of(task.func, sizes), guarded_kernel(task, knobs)
    for each in (sample, *sample.harder):
        found = run(each.inputs, each.unwritten_outputs(), each.dims)
        assert replace(each, leeway=0).error(found) <= ERROR_BUDGET, f"{knobs} {sizes}"


def test_a_build_is_much_nearer_to_its_definition_than_to_float32(plain):
    inputs = feed(20, 900)
    (wide,), (narrow,) = (model.run(inputs) for model in plain)
    defined = evaluate(narrowed(attention()).fused, *inputs.values())
    assert distance(narrow, defined) < distance(narrow, wide) / 10


class Causal(torch.nn.Module):
    def forward(self, q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True)


def imported(form, dtype, inputs):
    if form == "torch":
        return tw.from_torch(Causal().eval(), tuple(map(torch.from_numpy, inputs)))
    net = Net(23)
    qkv = [net.input(*x.shape, dtype=dtype) for x in inputs]
    heads = {"q_num_heads": HEADS, "kv_num_heads": HEADS}

    def in_a_branch():
        arms = (lambda: [net.attention(*qkv, HEADS, DEPTH)], lambda: [qkv[0]])
        then, otherwise = map(net.graph, arms)
        is_taken = net.Less(net.ReduceMin(qkv[0], keepdims=0), 0.0)
        return net.If(is_taken, then_branch=then, else_branch=otherwise)

    y = {
        "operator": lambda: net.Attention(*qkv, is_causal=1, softcap=5.0, **heads),
        "microsoft": lambda: net.MultiHeadAttention(*qkv, num_heads=HEADS, domain="com.microsoft"),
        "branch": in_a_branch,
    }[form]()
    return tw.from_onnx(net.model(y))


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, "float32") for form in ("operator", "microsoft", "branch", "torch")),
        ("operator", "float16"),
    ],
)
def test_attention_is_a_layer_however_it_is_written(form, dtype):
    inputs = [x.astype(dtype) for x in feed(40, 40).values()]
    whole = Compilation(imported(form, dtype, inputs))
    (wide,), (narrow,) = (model(*inputs) for model in both_builds(whole))
    assert 0 < distance(narrow, wide) < ERROR


def test_the_tuner_s_check_passes_it_and_nothing_much_worse():
    narrow = narrowed(attention(-1e30, dims={"batch": 1, "n": 30, "keys": 400}))
    (task,) = (task for task in narrow.tasks if task.func.narrow)
    sample, run = Sample.of(task.func), guarded_kernel(task, {})
    (found,) = run(sample.inputs, sample.unwritten_outputs(), sample.dims)
    assert sample.error([found]) <= ERROR_BUDGET < sample.error([found * 1.002])


@pytest.fixture(scope="module")
def transformer():
    given = {"tokens": 40, "heads": 2, "depth": 16, "layers": 2, "head": "mean", "pattern": "all"}
    net = Transformer(0, **given)
    return Compilation(tw.from_onnx(net.proto, dims=net.dims)), net.feed("right")


def test_attentions_follow_the_layers_of_weights_and_only_plans_narrow_them(transformer):
    whole, _ = transformer
    assert [layer.key for layer in whole.layers[-2:]] == ["attention.0", "attention.1"]
    assert whole.layers[-1].name.startswith("Softmax") and whole.layers[-1].shape.endswith("40×16")
    assert promising(whole.layers[-1], Settings.of("x86-64-v3").target) == ["int16"]
    assert not any(task.func.narrow for task in with_precision(whole, "int16").tasks)


def test_a_run_selects_the_attention_to_narrow_or_disturb(transformer):
    whole, inputs = transformer
    layers = [whole.layers[0], *attentions(whole)]
    uses = [use for layer in whole.layers for use in layer.uses]
    probe, disturbed = whole.probe(layers, "int16"), whole.disturbed(uses[-3:] + uses[:-3])
    (last,) = whole.narrowed(Precision({layers[2]: "int16"})).build({}).run(inputs)
    for model in (disturbed.build({}), probe.build({})):
        found = [model.run({SELECTOR: np.array(n)} | inputs)[0] for n in (-1, 0, 1, 2)]
        assert len({y.tobytes() for y in found}) == 4
    assert distance(found[3], last) < distance(found[3], found[0]) / 10


def test_a_decoder_narrows_its_prompts_and_each_band_s_time_is_its_layer_s():
    whole = Compilation(tw.from_onnx(decoders.decoder(), dims=decoders.DIMS, state=decoders.STATE))
    narrow = narrowed(whole)
    forms = {task.name: task.func.narrow for task in narrow.tasks if task.rule.name == "attention"}
    assert forms == {"attention": False, "attention.prompt": True}
    kernels = filter(None, (narrow.fused.kernel(b.node) for b in bindings(narrow.fused.main.body)))
    calls = np.array([func.narrow for func in kernels for _ in bands_of(narrow.fused)[func]])
    seconds = {layer: own for layer, own in layer_seconds(narrow, calls).items() if own}
    assert seconds == dict.fromkeys(attentions(whole), 2)


def test_a_single_query_does_not_show_that_an_attention_is_reached():
    whole = attention(dims=DIMS | {"n": "1:60@1,60"})
    model = whole.disturbed(whole.layers[0].uses).build({})
    for n in (1, 2):
        plain, disturbed = (model.run({SELECTOR: np.array(x)} | feed(n, 9)) for x in (-1, 0))
        assert np.array_equal(plain, disturbed) == (n == 1)


def test_attention_of_a_few_queries_or_of_a_merged_decoder_s_steps_is_no_layer():
    merged = Compilation(tw.from_onnx(decoders.translator(), state=decoders.STATE))
    assert [layer.position for layer in attentions(merged)] == [4, 5, 6, 7]
    assert not attention(dims=DIMS | {"n": 4}).layers

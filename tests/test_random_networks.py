"""One build of a random network is right at every size, in any order, on any schedule."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.generation import UNREAD, RandomDecoder, follow_a_history
from tests.kernels import without_extensions
from tests.networks import assert_close, onnxruntime_outputs
from tests.random_networks import RandomNetwork, RandomSteps
from tests.random_sequences import PADDINGS, Transformer
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.ir import evaluate
from tilewright.options.settings import Settings
from tilewright.transform import pipeline
from tilewright.transform.quantization.attention import AttentionLayer
from tilewright.transform.quantization.variants import VARIANTS

SEEDS = range(*map(int, os.environ.get("NETWORK_SEEDS", "8").split(":")))


def compiled(net, **options):
    settings = Settings.of(threads=net.pick([1, 2, 3]))
    # The widths and register files of NEON, AVX2 and AVX-512, compiled for the host.
    width, registers = net.pick([(16, 32), (32, 16), (64, 32)])
    settings = settings.with_targets(
        replace(settings.target, vector_bytes=width, registers=registers)
    )
    return Compilation(tw.from_onnx(net.proto, dims=net.dims, state=net.state, **options), settings)


def built(compilation, seed):
    """A build in which each kernel has its default schedule or a random one."""
    rng = random.Random(seed)

    def knobs(task):
        return task.schedule(lambda _, options, __: rng.choice(options))[1].chosen

    return compilation.build({task: knobs(task) for task in compilation.tasks if rng.randrange(3)})


@pytest.mark.parametrize("seed", [*SEEDS, *(seed + 1_000_000 for seed in SEEDS)])
def test_free_sizes(seed):
    model = built(compilation := compiled(net := RandomNetwork(seed)), seed)
    for inputs in map(net.feed, net.sizes()):
        assert_close(model.run(inputs), onnxruntime_outputs(net.proto, inputs))
    # A NaN reaches no output that does not depend on it.
    (x := inputs["x"]).flat[net.rng.randrange(x.size)] = np.nan
    expected = evaluate(compilation.module, x)
    expected = expected if isinstance(expected, tuple) else [expected]
    spared = [(a[~np.isnan(b)], b[~np.isnan(b)]) for a, b in zip(model(x), expected, strict=True)]
    assert_close(*zip(*spared, strict=True))


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_free_sizes_in_kernels_as_users_get_them(seed, unchecked):
    test_free_sizes(seed + 5_000_000)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_session_which_is_told_no_sizes(seed):
    net = RandomNetwork(seed + 2_000_000)
    session = tw.InferenceSession(net.proto.SerializeToString())
    for inputs in map(net.feed, net.sizes()):
        assert_close(session.run(None, inputs), onnxruntime_outputs(net.proto, inputs))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_state(seed):
    model = built(compiled(net := RandomNetwork(seed + 3_000_000, has_state=True)), seed)
    runs = list(map(net.feed, net.sizes()))
    past = runs[0]["past"]
    state = model.new_state({"past": past})
    for inputs in runs:
        *expected, past = onnxruntime_outputs(net.proto, inputs | {"past": past})
        assert_close(model.run({"x": inputs["x"]}, state), expected)
    assert_close([state.arrays()["past"]], [past])


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_beams_and_uneven_batches(seed):
    model = built(compiled(net := RandomDecoder(seed), **net.options), seed)
    follow_a_history(model, net.reference, seed, 12, net.is_fixed)


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_beams_in_kernels_as_users_get_them(seed, unchecked):
    test_beams_and_uneven_batches(seed + 8_000_000)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_narrow_precisions(seed):
    nets = (RandomNetwork(4_000_000 + 100 * seed + n) for n in range(100))
    check_narrowed(*next((n, c) for n in nets if (c := compiled(n)).layers), seed)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_steps_of_few_rows(seed):
    model = built(compilation := compiled(net := RandomSteps(seed + 7_000_000)), seed)
    assert any(".few" in task.name for task in compilation.tasks)
    for inputs in map(net.feed, net.sizes()):
        assert_close(model.run(inputs), onnxruntime_outputs(net.proto, inputs))
    check_narrowed(net, compilation, seed)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_bytes_without_vnni(seed):
    nets = (RandomNetwork(9_000_000 + 100 * seed + n) for n in range(100))
    sevens = [variant for variant in VARIANTS.values() if variant.headroom]
    for net in (next(n for n in nets if compiled(n).layers), RandomSteps(seed + 9_000_000)):
        compilation = compiled(net)
        bare = compilation.retargeted(without_extensions(compilation.settings))
        check_narrowed(net, bare, seed, sevens)


def check_narrowed(net, compilation, seed, variants=None):
    """A build with a random variant for each layer agrees with its own definition."""
    variants = variants or VARIANTS.values()
    suited = {x: [v.name for v in variants if v.suits(x)] for x in compilation.layers}
    narrow = compilation.narrowed(Precision({x: net.pick(v) for x, v in suited.items() if v}))
    model = built(narrow, seed)
    for inputs in map(net.feed, net.sizes()):
        wide, expected = onnxruntime_outputs(net.proto, inputs), evaluate(narrow.fused, inputs["x"])
        for a, b, c in zip(model.run(inputs), expected, wide, strict=True):
            # A value at a tie may round either way. That is far less than all the roundings.
            allowed = 1e-4 * np.linalg.norm(b) + np.linalg.norm(b - c) / 2
            assert a.shape == b.shape and np.linalg.norm(a - b) <= allowed


def read_of(net):
    """Draws what a caller says of a transformer's output, and the function that cuts it so."""
    if net.head != "tokens":
        return {}, lambda y, _: y
    text, cut = net.pick(
        [("", ...), ("", ...), ("[:, -1:]", np.s_[:, -1:]), ("[:, ::3]", np.s_[:, ::3])]
    )
    padding = net.pick([None, "mask", "mask"])

    def returned(y, mask):
        return (np.where(mask[..., None], y, np.float32(0)) if padding else y)[cut]

    return {"read": f"y{text}", "padding": padding}, returned


@pytest.mark.parametrize("seed", [2 * seed + n for seed in SEEDS for n in range(2)])
def test_padded_batches(seed):
    options, returned = read_of(net := Transformer(seed))
    model = built(compiled(net, **options), seed)
    for inputs in map(net.feed, PADDINGS):
        (whole,) = onnxruntime_outputs(net.proto, inputs)
        assert_close(model.run(inputs), [returned(whole, inputs["mask"])])


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_padded_batches_in_kernels_as_users_get_them(seed, unchecked):
    test_padded_batches(seed + 6_000_000)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_padded_batches_in_narrow_precisions(seed, monkeypatch):
    """Skipping rows changes no result by nearly as much as the narrow types do."""
    net = Transformer(seed + 7_000_000, heads=2, depth=16, layers=2, most=20)
    options, returned = read_of(net)
    compilation = compiled(net, **options)
    suited = {x: [v.name for v in VARIANTS.values() if v.suits(x)] for x in compilation.layers}
    plan = Precision({x: net.pick(v) for x, v in suited.items() if v})
    model = built(compilation.narrowed(plan), seed)
    monkeypatch.setattr(pipeline, "skip_unread", lambda module, _: module)
    dense = compilation.narrowed(plan).build({})
    for inputs in map(net.feed, PADDINGS):
        wide = returned(*onnxruntime_outputs(net.proto, inputs), inputs["mask"])
        (a,), (b,) = model.run(inputs), dense.run(inputs)
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b) + np.linalg.norm(b - wide)


def with_narrow_attention(net, seed, **options):
    compilation = compiled(net, **options)
    layers = [layer for layer in compilation.layers if isinstance(layer, AttentionLayer)]
    return built(compilation.narrowed(Precision(dict.fromkeys(layers, "int16"))), seed)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_padded_batches_with_narrow_attention(seed):
    net = Transformer(seed + 9_000_000, tokens="tokens", most=500, depth=20, layers=2)
    options, returned = read_of(net)
    model = with_narrow_attention(net, seed, **options)
    for inputs in map(net.feed, PADDINGS):
        wide = returned(*onnxruntime_outputs(net.proto, inputs), inputs["mask"])
        assert np.linalg.norm(model.run(inputs)[0] - wide) <= 1e-3 * np.linalg.norm(wide)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_decoders_with_narrow_attention(seed):
    net = RandomDecoder(seed + 10_000_000)
    model = with_narrow_attention(net, seed, **net.options)
    state = model.new_state()
    for tokens in (1, 1, 3 if net.reference.pads_left else 1):
        feeds, logits, is_token = net.reference.run(tokens)
        (found,) = model.run({name: x for name, x in feeds.items() if name != UNREAD[0]}, state)
        logits, is_token = (x[:, -found.shape[1] :] for x in (logits, is_token))
        error = np.linalg.norm((found - logits)[is_token])
        assert error <= 2e-3 * np.linalg.norm(logits[is_token])

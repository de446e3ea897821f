"""`pmaddubsw` runs on just those weights that prove it safe, and its sums are then exact."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat

import tilewright as tw
from tests.frontend.test_quantiser import OPTIONS, SIGNED, UNSIGNED, Samples, saved
from tests.kernels import tasks_of, without_extensions
from tests.networks import Net, feeds
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.compiler.precision import promising, with_precision
from tilewright.ir.matrix import INSTRUCTIONS, needs_headroom
from tilewright.options.settings import Settings
from tilewright.schedule.knobs import ALGORITHM
from tilewright.transform.quantization.variants import VARIANTS

AVX2, VNNI = Settings.of("x86-64-v3", 1), Settings.of("cascadelake", 1)
HERE = without_extensions(Settings.of(threads=1))
natively = pytest.mark.skipif(not needs_headroom(HERE.target), reason="needs pmaddubsw")


def summed_words(task):
    """The most words that any of a task's options sums in 16 bits."""
    rows = map(INSTRUCTIONS.get, task.schedule()[1].options.get(ALGORITHM, ()))
    return max((row.words for row in rows if row and row.needs_headroom), default=0)


def defaults(tasks):
    return [name for task in tasks if (name := task.schedule()[1].chosen.get(ALGORITHM))]


def product(weights, kind="uint8"):
    net = Net()
    return net.model(net.MatMulInteger(net.input(5, len(weights), dtype=kind), weights))


def at_the_bound(words, depth=64):
    """Each 16-bit sum of so many words has weights that total 128, or -128 in odd columns."""
    return np.full((depth, 24), 64 // words, "int8") * np.int8([1, -1] * 12)


@natively
@pytest.mark.parametrize("kind", ["uint8", "int8"])
@pytest.mark.parametrize("words", [1, 2, 4])
def test_sums_are_exact_at_the_bound_and_just_past_it(words, kind):
    limits = np.iinfo(kind)
    x = np.random.default_rng(0).choice([limits.min, limits.max], (5, 64)).astype(kind)
    x[0], x[1] = limits.min, limits.max
    for column, excess in ((0, 0), (22, 1), (23, -1)):
        weights = at_the_bound(words)
        weights[62, column] += excess
        compilation = Compilation(tw.from_onnx(product(weights, kind)), HERE)
        (task,) = compilation.tasks
        assert summed_words(task) == (words // 2 if excess else words)
        np.testing.assert_array_equal(compilation.build({})(x)[0], x.astype(int) @ weights)


@natively
@pytest.mark.parametrize("depth", [3, 6, 70])
def test_only_neighbours_are_summed_even_where_the_depth_is_padded(depth):
    """Any other two of these weights could saturate."""
    weights = np.int8([[127, -128], [-128, 127]] * 35)[:depth].repeat(8, 1)
    compilation = Compilation(tw.from_onnx(product(weights)), HERE)
    (task,) = compilation.tasks
    name = next(n for n in task.schedule()[1].options[ALGORITHM] if "pmaddubsw_x1" in n)
    x = np.uint8([[255] * 70, [255, 0] * 35, [0, 255] * 35, [1] * 70, [0] * 70])[:, :depth]
    built = compilation.build({task: {ALGORITHM: name}})
    np.testing.assert_array_equal(built(x)[0], x.astype(int) @ weights)


@natively
def test_a_depth_that_is_cut_into_heads_is_exact_whether_or_not_they_hold_whole_sums():
    for size in (6, 8):
        net, weights = Net(), np.int8([[127], [-128], [-128], [127]] * size).repeat(16, 1)
        heads = net.Transpose(net.input(4, 5, size, dtype="uint8"), perm=[1, 0, 2])
        model = net.model(net.MatMulInteger(net.Reshape(heads, [5, 4 * size]), weights))
        x = np.random.default_rng(0).choice([0, 255], (4, 5, size)).astype("uint8")
        (found,) = Compilation(tw.from_onnx(model), HERE).build({})(x)
        np.testing.assert_array_equal(found, np.hstack(x).astype(int) @ weights)


def test_the_proof_is_part_of_a_key_only_where_a_target_needs_it():
    models = [product(at_the_bound(4) * np.int8(factor)) for factor in (1, 2, 4, 5)]
    assert len({tasks_of(model, AVX2)[0].key for model in models}) == 4
    others = VNNI, Settings.of("x86-64"), Settings.of("neoverse-n1"), Settings.of("cuda:sm_90")
    keys = {tasks_of(model, settings)[0].key for model in models for settings in others}
    assert keys == {tasks_of(models[-1], AVX2)[0].key}


def test_each_target_of_a_build_has_the_kernels_that_it_would_have_alone():
    module = tw.from_onnx(product(at_the_bound(1)))
    for first, second in ((AVX2, VNNI), (VNNI, AVX2)):
        (moved,) = Compilation(module, first).retargeted(second).tasks
        assert moved.key == Compilation(module, second).tasks[0].key


@pytest.mark.parametrize(("level", "bits"), [("v2", 128), ("v3", 256), ("v4", 512)])
@pytest.mark.parametrize("words", [1, 2, 4])
def test_the_default_uses_all_the_headroom_in_the_widest_vectors(level, bits, words):
    tasks = tasks_of(product(at_the_bound(words).repeat(2, 1)), Settings.of(f"x86-64-{level}"))
    assert defaults(tasks) == [f"pmaddubsw_x{words}_{bits}"]


def two_layers():
    net = Net(13)
    x = net.Relu(net.conv(net.input(2, 32, 5, 5), 32, 32, 3, 3, pads=[1] * 4))
    return net.model(net.MatMul(net.Reshape(x, [25, 64]), net.weight(64, 48)))


@pytest.mark.parametrize(
    ("form", "activations", "weights"),
    [
        (QuantFormat.QDQ, SIGNED, SIGNED),
        (QuantFormat.QDQ, UNSIGNED, UNSIGNED),
        (QuantFormat.QOperator, UNSIGNED, SIGNED),
        (None, UNSIGNED, UNSIGNED),
    ],
)
def test_a_file_with_a_reduced_range_has_headroom_and_keeps_its_results(form, activations, weights):
    model, options = two_layers(), {"weight_type": weights, **OPTIONS}
    if form is None:
        quantization.quantize_dynamic(saved(model), "q.onnx", **options)
    else:
        arguments = saved(model), "q.onnx", Samples(model), form
        quantization.quantize_static(*arguments, activation_type=activations, **options)
    compilation = Compilation(tw.from_onnx(onnx.load("q.onnx")), HERE)
    assert [name[:9] for name in defaults(compilation.retargeted(AVX2).tasks)] == ["pmaddubsw"] * 2
    direct = {task: {ALGORITHM: "direct"} for task in compilation.tasks}
    found, expected = (compilation.build(knobs).run(feeds(model)) for knobs in ({}, direct))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("variant", "words"), [("int7", 2), ("int7_rotated", 4)])
def test_a_variant_of_seven_bits_has_its_headroom_whatever_the_weights(variant, words):
    net = Net()
    weights = np.hstack([np.ones((64, 8), "float32"), net.weight(64, 8) ** 5, net.weight(64, 32)])
    layers = net.MatMul(net.input(9, 64), weights), net.conv(net.input(1, 32, 6, 6), 32, 32, 3, 3)
    compilation = Compilation(tw.from_onnx(net.model(*layers)), AVX2)
    suited = list(filter(VARIANTS[variant].suits, compilation.layers))
    tasks = compilation.narrowed(Precision(dict.fromkeys(suited, variant))).tasks
    assert defaults(tasks).count(f"pmaddubsw_x{words}_256") == len(suited) > 0


def test_seven_bits_replace_eight_in_plans_only_without_vnni_and_never_by_name():
    compilation = Compilation(tw.from_onnx(two_layers()), AVX2)
    eights, sevens = {"int8", "int8_rotated"}, {"int7", "int7_rotated"}
    for target, expected in (("znver3", sevens), ("znver4", eights), ("neoverse-n1", eights)):
        found = promising(compilation.layers[1], Settings.of(target).target)
        assert set(found) & (eights | sevens) == expected
    assert list(with_precision(compilation, "int8").precision.variants.values()) == ["int8_rotated"]

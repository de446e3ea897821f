"""Which kernels get a form for each band of a size, and what those forms share."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.decoders import DIMS, STATE, WIDTH, WORDS, decoder, feed
from tests.kernels import tasks_of
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.base.target import resolve_target
from tilewright.compiler.compilation import Compilation
from tilewright.ir.structure import contraction
from tilewright.options.settings import Settings
from tilewright.runtime.model import blank_state, manifest_of

AVX512 = Settings.of("x86-64-v4", threads=1)


def layer(*rows, width=256):
    net = Net()
    return net.model(net.Relu(net.linear(net.input(*rows, width), width, width)))


def algorithms(task):
    space = task.schedule()[1]
    return space.chosen["algorithm"], space.options["algorithm"]


def test_a_size_that_is_likely_to_be_1_or_large_has_two_bands_on_one_copy_of_the_weights():
    model, dims = layer("n"), {"n": "0:300@200,1"}
    one, many = tasks_of(model, dims=dims)
    assert (one.func.symbols, one.is_primary) == ((), False)
    assert (many.name, many.func.symbols[0].likely) == ("matmul+relu.many", (200,))
    built = tw.build(tw.from_onnx(model, dims=dims))
    assert manifest_of(built).weight_bytes < 1.2 * 4 * 256 * 256
    for n in (1, 0, 2, 300):
        assert_close(built.run(inputs := feeds(model, n=n)), onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize(
    ("rows", "said"), [(["n"], "1:300"), (["n"], "1:300@1,8"), (["n", 64], "1:300@1,200")]
)
def test_one_form_serves_where_no_likely_size_gives_few_rows_and_another_many(rows, said):
    (task,) = tasks_of(layer(*rows), dims={"n": said})
    assert not (task.func.is_band or task.func.shares_layout)


def test_a_state_leaves_the_algorithms_of_other_kernels_alone():
    net = Net()
    cache = net.Concat(net.input(1, "past", 8, name="past"), net.input(1, "new", 8), axis=1)
    image = net.conv(net.input(1, 32, 28, 28, name="image"), 32, 32, 3, 3)
    text = net.linear(net.input(1, 256, 512, name="text"), 512, 512)
    model = net.model(cache, image, text)
    options = {"dims": {"past": "0:99", "new": "1:9"}, "state": {"past": cache}}
    products = (t for t in tasks_of(model, AVX512, **options) if t.rule.name == "contraction")
    assert sorted(algorithms(task)[0][:8] for task in products) == ["strassen", "winograd"]


def test_a_band_gets_its_own_weights_only_for_a_method_that_gains_much():
    model, dims = layer(1, "n", width=512), {"n": "1:512@256,1"}
    assert "strassen" in algorithms(*tasks_of(model, AVX512, dims={"n": "1:512@256"}))[1]
    assert algorithms(tasks_of(model, AVX512, dims=dims)[1])[1] == ["direct"]
    with_amx = replace(AVX512, target=resolve_target("sapphirerapids"))
    one, many = (algorithms(task)[1] for task in tasks_of(model, with_amx, dims=dims))
    assert one == ["direct"]
    assert any(name.startswith("amx") for name in many)


def test_a_fragment_lies_in_one_shared_panel_however_narrow_the_vectors_are():
    net, random = Net(), np.random.default_rng(0)
    weights = random.integers(-99, 99, (32, 40), "int8")
    model = net.model(net.MatMulInteger(net.input("n", 32, dtype="uint8"), weights))
    settings = Settings.of(threads=1)
    narrow = settings.with_targets(replace(settings.target, vector_bytes=16))
    built = Compilation(tw.from_onnx(model, dims={"n": "1:40@1,40"}), narrow).build({})
    for x in (random.integers(0, 255, (n, 32), "uint8") for n in (1, 7)):
        np.testing.assert_array_equal(built(x)[0], x.astype("int32") @ weights)


@pytest.mark.parametrize("form", ["plain", "grouped"])
def test_a_prompt_s_attention_is_tiled_along_tokens_where_heads_share_keys(form):
    tasks = tasks_of(decoder(form), AVX512, dims=DIMS, state=STATE)
    task = next(task for task in tasks if task.name.startswith("attention.prompt"))
    products = [nest for nest in task.schedule()[0].nests[-1].walk() if contraction(nest.stage)]
    tiles = [x for nest in products for x in nest.loops if x.axis in nest.stage.axes[:-1]]
    assert [str(x.axis.extent) for x in tiles if x.step > 1] == ["sequence_length"] * 2


def test_a_tied_table_is_stored_once_where_no_size_has_bands():
    source, dims = decoder(), DIMS | {"sequence_length": 1}
    module = tw.from_onnx(source, dims=dims, state=STATE)
    sharing = [task for task in tasks_of(source, dims=dims, state=STATE) if task.func.shares_layout]
    assert len(sharing) == 2
    assert all((WIDTH, WORDS) in [b.shape for b in task.func.inputs] for task in sharing)
    model = tw.build(module)
    inputs = feed(model, 0, 1)
    expected = onnxruntime_outputs(source, inputs | blank_state(model, {}))
    assert_close(model.run(inputs, model.new_state()), expected[:1])


@pytest.mark.parametrize("target", ["host", "x86-64-v2"])
def test_every_count_of_rows_is_right_in_the_code_that_users_get(unchecked, target):
    if resolve_target("host").arch != resolve_target(target).arch:
        pytest.skip("it runs the code")
    model = networks.encoder(1, "n")
    built = tw.build(tw.from_onnx(model, dims={"n": "1:64"}), target=target)
    for n in range(1, 31):
        assert_close(built.run(inputs := feeds(model, n=n)), onnxruntime_outputs(model, inputs))

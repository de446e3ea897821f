"""Which kernels get a form for each band of a size, and what those forms share."""

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.decoders import DIMS, STATE, WIDTH, WORDS, decoder, feed
from tests.kernels import tasks_of
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.base.target import resolve_target
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.ir import index as ix
from tilewright.ir.sizes import sampled
from tilewright.ir.structure import contraction
from tilewright.options.settings import Settings
from tilewright.runtime.model import blank_state, manifest_of, profile
from tilewright.schedule.layout import LINE

AVX512 = Settings.of("x86-64-v4", threads=1)


def layer(*rows, width=256):
    net = Net()
    return net.model(net.Relu(net.linear(net.input(*rows, width), width, width)))


def algorithms(task):
    space = task.schedule()[1]
    return space.chosen["algorithm"], space.options["algorithm"]


def forms_run(model, inputs, kind="matmul"):
    """The names of the kernels of one kind that a run launches."""
    manifest = manifest_of(model)
    seconds = profile(model, [inputs[info.name] for info in model.inputs])
    names = (manifest.kernels[n].name for n, s in zip(manifest.calls, seconds, strict=True) if s)
    return {name for name in names if kind in name}


def test_a_head_on_the_last_token_goes_by_its_batch():
    options = {"read": "logits[:, -1:]", "padding": "attention_mask", "state": STATE}
    tasks = tasks_of(decoder(has_mask=True), dims=DIMS | {"batch_size": (1, 16)}, **options)
    heads = [t.name for t in tasks if WORDS in t.func.outputs[0].shape and "matmul" in t.name]
    assert [".few" in name for name in heads] == [False, True]


def test_the_attention_of_a_decoder_of_single_tokens_is_one_kernel():
    tasks = tasks_of(decoder(shared=4), dims=DIMS | {"sequence_length": 1}, state=STATE)
    assert sum("positions" in task.schedule()[1].chosen for task in tasks) == 1


def test_a_size_that_is_likely_to_be_1_or_large_has_three_bands_on_one_copy_of_the_weights():
    model, dims = layer("n"), {"n": "0:300@200,1"}
    one, few, many = tasks_of(model, dims=dims)
    assert (one.func.symbols, one.is_primary, few.is_primary) == ((), False, False)
    assert (many.name, many.func.symbols[0].likely) == ("matmul+relu.many", (200,))
    built = tw.build(tw.from_onnx(model, dims=dims))
    assert manifest_of(built).weight_bytes < 1.2 * 4 * 256 * 256
    for n in (1, 0, 2, 300):
        assert_close(built.run(inputs := feeds(model, n=n)), onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize(
    "variant", [None, "int8", "int16", "bfloat16", "float16_weights", "int4", "int4_weights"]
)
def test_a_product_s_form_goes_by_its_rows_however_items_and_tokens_make_them_up(variant):
    source = layer("items", "tokens", width=96)

    def built(**dims):
        whole = Compilation(tw.from_onnx(source, dims=dims))
        chosen = dict.fromkeys(whole.layers if variant else (), variant)
        return whole.narrowed(Precision(chosen)).build({})

    model, by_row = built(items="1:40@1,8", tokens="1:40@1,40"), built(items=1, tokens=1)
    assert manifest_of(model).weight_bytes == manifest_of(by_row).weight_bytes
    splits = [*((n, 1) for n in range(1, 18)), (1, 2), (1, 16), (1, 17), (2, 4), (5, 3), (3, 6)]
    splits += (8, 8), (5, 13)
    most = {"int4": 32, "int4_weights": 16}.get(variant, 64)
    for items, tokens in splits:
        ((name, x),) = (inputs := feeds(source, items=items, tokens=tokens)).items()
        rows = [by_row.run({name: row})[0] for row in x.reshape(-1, 1, 1, 96)]
        assert_close(model.run(inputs), [np.reshape(rows, x.shape)])
        (form,) = forms_run(model, inputs)
        assert form.partition(".")[2] == (
            "" if len(rows) == 1 else "few" if len(rows) <= most else "many"
        )


def test_one_row_of_a_free_batch_runs_the_very_products_of_a_fixed_batch():
    def products(batch):
        tasks = tasks_of(decoder(), dims=DIMS | {"batch_size": batch}, state=STATE)
        return {t.key for t in tasks if t.name.startswith("matmul") and t.is_primary}

    assert products("1:64@1,8") == products(1) != set()


@pytest.mark.parametrize("tokens", [1, (1, 4), (1, 80)])
def test_each_form_of_a_decoder_s_products_is_timed_at_rows_that_it_serves(tokens):
    dims = DIMS | {"batch_size": "1:99@1,8", "sequence_length": tokens}
    tasks = tasks_of(decoder(), dims=dims, state=STATE)
    counts = defaultdict(set)
    for task in (task for task in tasks if task.name.startswith("matmul")):
        rows = ix.product(axis.extent for axis in contraction(task.func.stages[-1]).rows)
        band = next((word for word in ("few", "prompt", "many") if word in task.name), "one")
        counts[band].update(count for (count,) in sampled(rows))
    one, few, rest = counts.values()
    assert (one, min(few), max(few) <= 64 < min(rest)) == ({1}, 2, True)


@pytest.mark.parametrize("variant", [None, "int8", "int4"])
def test_many_items_of_one_token_share_a_tile(variant):
    dims = {"items": "1:99@1,8", "tokens": "1:200@1,128"}
    whole = Compilation(tw.from_onnx(layer("items", "tokens"), dims=dims))
    narrow = whole.narrowed(Precision(dict.fromkeys(whole.layers if variant else (), variant)))
    task = next(t for t in narrow.tasks if "matmul" in t.name and t.name.endswith("many"))
    loops = task.schedule()[0].nests[-1].loops
    assert {str(loop.axis.extent) for loop in loops if ix.leaves(loop.axis.extent)} == {
        "items*tokens"
    }


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3"])
@pytest.mark.parametrize("width", [384, 256])  # whose tiles read one panel, and several
@pytest.mark.parametrize(
    ("said", "rows"), [*(("1:200@1,200", n) for n in (2, 5, 9, 16, 41)), ("1:200", 3)]
)
def test_few_rows_prefetch_each_line_of_the_weights_before_they_read_it(target, width, said, rows):
    tasks = tasks_of(layer("n", width=width), Settings.of(target, threads=1), dims={"n": said})
    task = tasks[len(tasks) // 2]  # the form for few rows, or the only one
    schedule = task.replay({"direct.panels_outside": True})[0]
    (nest,), (layout,) = schedule.nests, schedule.layouts.values()
    (row, column), (depth,) = nest.stage.axes, nest.stage.reduce_axes
    steps, offsets = (
        {loop.axis: loop.step for loop in nest.loops},
        nest.partial_prefetch or nest.prefetch,
    )
    turns = range(0, width, steps[column]), range(0, rows, steps[row]), range(width)
    fetched, missed = set(), set()
    for first, top, k in itertools.product(*turns):
        point = {task.func.symbols[0]: rows, column: first, row: top, depth: k}
        fetched.update(ix.evaluate(offset, point) // LINE for _, offset in offsets)
        read = range(first, min(first + steps[column], width), 8)
        missed |= {layout.offset((k, n), (width, width)) // LINE for n in read} - fetched
    # Only the first weights come unannounced.
    assert max(missed) < min(fetched) < width * width // LINE // 3


@pytest.mark.parametrize("variant", ["int8", "int8_weights", "int4"])
def test_weights_that_are_decoded_as_they_stream_give_the_same_sums_with_avx2(unchecked, variant):
    if "avx2" not in resolve_target("host").features:
        pytest.skip("it runs the code")
    module, settings = (
        tw.from_onnx(layer("n", width=96), dims={"n": "1:70@1,70"}),
        Settings.of("x86-64-v3"),
    )
    whole = Compilation(module, settings)
    model = whole.narrowed(Precision(dict.fromkeys(whole.layers, variant))).build({})
    x = np.random.default_rng(0).standard_normal((70, 96), "float32")
    (expected,) = model(x)
    for n in range(1, 17):
        assert_close(model(x[:n]), [expected[:n]])


@pytest.mark.parametrize(
    ("rows", "said"), [(["n"], "1:300"), (["n"], "1:300@1,8"), (["n", 64], "1:300@1,200")]
)
def test_one_form_serves_where_no_likely_size_gives_few_rows_and_another_many(rows, said):
    (task,) = tasks_of(layer(*rows), dims={"n": said})
    assert not (task.func.is_band or task.func.shares_layout)


def test_a_few_samples_of_a_large_image_are_gathered_where_they_lie():
    net = Net()
    model = net.model(net.GridSample(net.input(1, 16, "h", 20), net.input(1, "n", 3, 2)))
    module = tw.from_onnx(model, dims={"h": "1:40@20", "n": "0:200"})
    compilation = Compilation(module, Settings.of(threads=1))
    assert [t.schedule()[1].chosen["along_channels"] for t in compilation.tasks] == [False, True]
    built, forms = compilation.build({}), []
    for sizes in {"h": 40, "n": 2}, {"h": 1, "n": 9}, {"h": 40, "n": 200}:
        inputs = feeds(model, **sizes)
        assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))
        forms += forms_run(built, inputs, "sample")
    assert ["few" in name for name in forms] == [True, False, False]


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
    assert algorithms(tasks_of(model, AVX512, dims=dims)[-1])[1] == ["direct"]
    with_amx = replace(AVX512, target=resolve_target("sapphirerapids"))
    one, few, many = (algorithms(task)[1] for task in tasks_of(model, with_amx, dims=dims))
    assert one == few == ["direct"]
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
    source, dims = decoder(), DIMS | {"sequence_length": 1, "batch_size": 1}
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

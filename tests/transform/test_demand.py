"""Work that no output needs is left out, and what remains gives the graph's own results."""

import logging

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

import tilewright as tw
from tests import decoders
from tests.frontend.test_microsoft import Microsoft
from tests.kernels import tasks_of
from tests.networks import Net, assert_agrees, assert_close, feeds, onnxruntime_outputs
from tests.random_sequences import PADDINGS, SPELLINGS, WORDS, Transformer, token_mask
from tilewright.compiler.compilation import Compilation
from tilewright.ir import index as ix
from tilewright.ir.attention import attention_of
from tilewright.ir.sizes import typical
from tilewright.options.settings import Settings

PLAIN = {"batch": "batch", "tokens": "tokens", "most": 70, "mask_type": "int64", "heads": 2}
PLAIN |= {"depth": 16, "layers": 2, "pattern": "all", "bias": None, "mixer": None}
PLAIN |= {"spelling": "product", "penalty": -1e30, "is_flat": False, "shares_keys": False}


def transformer(**given):
    return Transformer(**PLAIN | given)


def compiled(net, settings=None, **options):
    return Compilation(tw.from_onnx(net.proto, dims=net.dims, **options), settings)


def products(tasks):
    return [task for task in tasks if task.rule.name == "contraction"]


def spans(tasks):
    found = (
        attention_of(t.func.stages, t.func.outputs) for t in tasks if t.rule.name == "attention"
    )
    return [parts and parts.span for parts in found]


def squares(tasks):
    """Returns the kernels that store a value for each pair of tokens."""
    return [t.name for t in tasks if [*map(str, t.func.outputs[0].shape)].count("tokens") > 1]


def with_bad_padding(inputs, name="ids", mask="mask"):
    """A run fails if it looks up one of these padded tokens."""
    return inputs | {name: np.where(inputs[mask], inputs[name], 1 << 20)}


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("head", "rows"), [("first", 1), ("two", 2), ("last", 1), ("last token", 1)]
)
def test_the_last_layer_computes_only_the_rows_that_the_head_reads(head, rows, is_flat):
    net = transformer(head=head, is_flat=is_flat, batch=3, tokens=40, layers=1)
    compilation = compiled(net, Settings.of(math="strict"))
    sizes = [ix.product(task.func.outputs[0].shape) for task in products(compilation.tasks)]
    assert sizes[:4] == [3 * 40 * 96, 3 * rows * 32, 3 * rows * 128, 3 * rows * 32]
    inputs = net.feed("right")
    assert_close(compilation.build({}).run(inputs), onnxruntime_outputs(net.proto, inputs))


@pytest.mark.parametrize("form", ["plain", "merged", "grouped"])
def test_a_decoder_s_head_computes_only_the_last_position(form):
    source, options = decoders.decoder(form), {"dims": decoders.DIMS, "state": decoders.STATE}
    compilation = Compilation(tw.from_onnx(source, read="logits[:, -1:]", **options))
    shapes = [task.func.outputs[0].shape for task in products(compilation.tasks)]
    assert {shape[1:] for shape in shapes if decoders.WORDS in shape} == {(1, decoders.WORDS)}
    models = compilation.build({}), tw.build(tw.from_onnx(source, **options))
    states = [model.new_state() for model in models]
    for length, tokens in ((0, 19), (19, 1), (20, 5)):
        cut, whole = (
            m.run(decoders.feed(m, length, tokens), s) for m, s in zip(models, states, strict=True)
        )
        assert_close(cut, [whole[0][:, -1:]])


def test_a_slice_moves_up_through_windows():
    net = Net()
    x = net.input(1, 8, "frames")
    for _ in range(2):
        x = net.Relu(net.conv(x, 8, 8, 3, pads=[2, 0]))
    model, dims = net.model(net.Gather(x, -1, axis=2)), {"frames": (1, 200)}
    first = tasks_of(model, dims=dims)[0]
    assert typical(ix.product(first.func.outputs[0].shape)) == 3 * 8
    assert_agrees(model, *(feeds(model, frames=n) for n in (1, 2, 3, 200)), dims=dims)


def test_an_index_out_of_range_fails_in_a_row_that_a_slice_drops():
    net = Net()
    x = net.linear(net.Gather(net.weight(9, 16), net.input(12, dtype="int64")), 16, 16)
    model = tw.build(tw.from_onnx(net.model(net.Slice(x, [0], [1]))))
    with pytest.raises(tw.TilewrightError, match="out of range"):
        model(np.arange(12))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_mask_is_found_however_it_is_spelled_and_is_not_stored(spelling):
    net = transformer(spelling=spelling, pattern="causal", penalty=-1e4, head="tokens", most=999)
    tasks = compiled(net).tasks
    assert spans(tasks) and all(spans(tasks))
    assert not squares(tasks)


def single_attention(kind, tokens="tokens"):
    net = Microsoft() if kind == "MultiHeadAttention" else Net(opset=23)
    q, k, v = (net.input(1, tokens, 32) for _ in range(3))
    if kind == "MultiHeadAttention":
        return net.model(net.ms.MultiHeadAttention(q, k, v, num_heads=2, unidirectional=1))
    heads = {"q_num_heads": 2, "kv_num_heads": 2}
    if kind == "causal":
        return net.model(net.Attention(q, k, v, is_causal=1, **heads))
    mask = net.input(tokens, tokens, name="bias", dtype=kind)
    return net.model(net.Attention(q, k, v, mask, **heads))


@pytest.mark.parametrize("kind", ["causal", "bool", "float32", "MultiHeadAttention"])
def test_the_fused_operators_skip_masked_keys(kind):
    model, dims = single_attention(kind), {"tokens": (1, 1200)}
    tasks = tasks_of(model, dims=dims)
    assert [bool(span) for span in spans(tasks)] == [True]
    assert not squares(tasks)
    built = tw.build(tw.from_onnx(model, dims=dims), threads=2)
    for tokens in (1, 13, 1100):
        inputs, seen = feeds(model, tokens=tokens), np.tri(tokens, dtype=bool)
        if "bias" in inputs:
            inputs["bias"] = seen if kind == "bool" else np.where(seen, inputs["bias"], -np.inf)
        assert_close(built.run(inputs), onnxruntime_outputs(model, inputs))
    # By the definition, a weight of zero times this would spoil every row.
    inputs["z"][0, -1] = np.nan
    assert np.isfinite(built.run(inputs)[0][0, :-48]).all()


def biased_attention(tokens):
    net = Net()
    q, k, v = (net.input(1, tokens, 16) for _ in range(3))
    return net.model(net.attention(q, k, v, 1, 16, net.input(tokens, tokens, name="bias")))


def test_rows_whose_keys_are_all_masked_give_the_definition_s_result():
    model, lowest = biased_attention(150), np.finfo("float32").min
    inputs = feeds(model)
    bias = inputs["bias"] = np.float32(np.where(np.tri(150), 0, lowest))
    bias[3], bias[70], bias[149] = lowest, -np.inf, np.nan
    bias[20, :100], bias[20, 100:] = -np.inf, lowest  # masked twice, and once
    bias[40], bias[40, 140] = -1e9, -1e8
    (found,) = assert_agrees(model, inputs).run(inputs)
    np.testing.assert_allclose(found[0, 3], inputs["z"][0].mean(0), atol=1e-6)
    np.testing.assert_allclose(found[0, 40], inputs["z"][0, 140], atol=1e-6)
    assert np.isnan(found[0, [70, 149]]).all() and np.isnan(found).sum() == 2 * 16


def test_a_mild_penalty_masks_nothing():
    model = biased_attention(150)
    inputs = feeds(model)
    inputs["bias"] = np.float32(np.where(np.tri(150), 0, -200))
    inputs["x"][0, :, 0], inputs["y"][0, -1, 0] = 10, 100  # the last key wins in every row
    assert_agrees(model, inputs)
    assert not any(spans(compiled(transformer(penalty=-200.0)).tasks))


def test_strict_math_lets_a_huge_score_pass_a_mask():
    model = biased_attention(150)
    inputs = feeds(model)
    inputs["bias"] = np.float32(np.where(np.tri(150), 0, -1e4))
    inputs["x"][0, :, 0], inputs["y"][0, -1, 0] = 100, 1000
    found = tw.build(tw.from_onnx(model), math="strict").run(inputs)
    assert_close(found, onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_long_attention_s_memory_for_scores_does_not_grow(is_masked):
    def scratch(tokens):
        net = Net(opset=23)
        x = [net.input(1, 1, "tokens", 16) for _ in range(3)]
        model = net.model(net.Attention(*x, is_causal=is_masked))
        task = tasks_of(model, Settings.of(threads=1), dims={"tokens": (1, tokens)})[-1]
        return task.backend.compile(task.func, {}).scratch.size(1, [tokens])

    packed = 3 * 16 * 4  # keys, their transpose and values
    assert scratch(8192) - scratch(4096) <= 4096 * packed


@pytest.mark.parametrize(
    "given",
    [
        *({"head": head} for head in ("first", "last token", "mean", "weighted", "product", "max")),
        {"head": "first", "is_flat": True, "spelling": "where", "mask_type": "bool"},
        {"head": "mean", "bias": "slopes", "counts_positions": True, "pattern": "causal"},
        {"head": "mean", "bias": "table", "batch": 1, "tokens": 40, "mask_type": "float32"},
    ],
    ids=str,
)
def test_padding_that_no_output_depends_on_is_skipped_unasked(given):
    net = transformer(**given)
    model = compiled(net).build({})
    inputs = net.feed("right", batch=4, tokens=40)
    assert_close(model.run(with_bad_padding(inputs)), onnxruntime_outputs(net.proto, inputs))
    for inputs in map(net.feed, PADDINGS):
        assert_close(model.run(inputs), onnxruntime_outputs(net.proto, inputs))


def notes(caplog, module):
    with caplog.at_level(logging.INFO, "tilewright"):
        caplog.clear()
        model = tw.build(module)
    return model, [
        record.getMessage() for record in caplog.records if "adding" in record.getMessage()
    ]


def test_padding_that_an_output_holds_is_skipped_only_when_asked(caplog):
    net = transformer(head="tokens")
    (whole,) = onnxruntime_outputs(net.proto, inputs := net.feed("left", batch=4, tokens=40))
    model, (note,) = notes(caplog, tw.from_onnx(net.proto, dims=net.dims))
    assert "add --padding mask." in note
    assert_close(model.run(inputs), [whole])

    model, none = notes(caplog, tw.from_onnx(net.proto, dims=net.dims, padding="mask"))
    expected = whole * np.float32(inputs["mask"][..., None])
    assert not none
    assert_close(model.run(with_bad_padding(inputs)), [expected])
    assert not model.run(inputs | {"mask": 0 * inputs["mask"]})[0].any()
    session = tw.InferenceSession(net.proto.SerializeToString(), padding="mask")
    assert_close(session.run(None, with_bad_padding(inputs)), [expected])


def test_a_note_names_the_node_that_needs_the_padding(caplog):
    net = transformer(head="tokens", mixer="mean")
    model, (note,) = notes(caplog, tw.from_onnx(net.proto, dims=net.dims, padding="mask"))
    last = [node.name for node in net.nodes if node.op_type == "ReduceMean"][-1]
    assert (
        note == f"In some layers, the padding of 'mask' is still computed, for the node {last!r}."
    )
    (whole,) = onnxruntime_outputs(net.proto, inputs := net.feed("right"))
    assert_close(model.run(inputs), [whole * np.float32(inputs["mask"][..., None])])
    caplog.clear()
    tw.InferenceSession(net.proto.SerializeToString(), padding="mask").run(None, inputs)
    assert note in caplog.messages


def test_an_empty_batch_and_empty_texts():
    net = transformer(head="tokens", spelling="where")
    dims = {"batch": (0, 4), "tokens": (0, 70)}
    model = tw.build(tw.from_onnx(net.proto, dims=dims, padding="mask"))
    for shape in ((0, 5), (3, 0)):
        assert model(*np.zeros((2, *shape), "int64"))[0].shape == (*shape, 24)


@pytest.mark.parametrize("head", ["tokens", "first"])
def test_a_dynamically_quantised_file_skips_padding_only_when_asked(head):
    net = transformer(head=head)
    onnx.save(onnx.shape_inference.infer_shapes(net.proto), "wide.onnx")
    quantize_dynamic("wide.onnx", "narrow.onnx", reduce_range=True)
    inputs = net.feed("right", batch=4, tokens=40)
    (wide,), (theirs,) = (
        onnxruntime_outputs(onnx.load(f"{n}.onnx"), inputs) for n in ("wide", "narrow")
    )
    own = tw.build(tw.from_onnx("narrow.onnx", dims=net.dims))
    with pytest.raises(tw.TilewrightError, match="out of range"):
        own.run(with_bad_padding(inputs))
    asked = tw.build(tw.from_onnx("narrow.onnx", dims=net.dims, padding="mask"))
    (found,) = asked.run(with_bad_padding(inputs))
    is_read = inputs["mask"][..., None] if head == "tokens" else 1
    errors = [np.linalg.norm((each - wide) * is_read) for each in (found, theirs)]
    assert errors[0] <= 1.5 * errors[1] < np.linalg.norm(wide) / 4


@pytest.mark.parametrize("read", ["logits", "logits[:, -1:]"])
def test_a_decoder_skips_the_padding_of_its_prompts(read):
    source = decoders.decoder(has_mask=True)
    options = {"dims": decoders.DIMS | {"batch_size": (1, 4)}, "state": decoders.STATE}
    models = [
        tw.build(tw.from_onnx(source, **options, **more))
        for more in ({"read": read, "padding": "attention_mask"}, {})
    ]
    states, mask = [model.new_state() for model in models], np.zeros((3, 0), "int64")
    for tokens in (30, 1, 1, 20, 1):
        new = token_mask(np.random.default_rng(tokens), 3, tokens, "left")
        inputs = decoders.feed(models[0], mask.shape[1], tokens, batch=3)
        inputs["attention_mask"] = mask = np.concatenate([mask, new], axis=1)
        (whole,) = models[1].run(inputs, states[1])
        if mask.shape == new.shape:  # later padding lies between tokens, where it is computed
            inputs["input_ids"][~new] = 1 << 20
        expected = whole * np.float32(new[..., None])
        assert_close(
            models[0].run(inputs, states[0]), [expected if read == "logits" else expected[:, -1:]]
        )


def test_grouped_attention_skips_the_padding_of_its_prompts():
    source, dims = decoders.decoder("grouped"), decoders.DIMS | {"batch_size": (1, 4)}
    models = [
        tw.build(tw.from_onnx(source, dims=dims, read="logits", padding=p))
        for p in ("attention_mask", None)
    ]
    inputs = feeds(
        source, batch_size=3, sequence_length=30, past_sequence_length=0, total_sequence_length=30
    )
    mask = inputs["attention_mask"] = np.int64(token_mask(np.random.default_rng(0), 3, 30, "right"))
    whole = models[1].run(inputs)[0]
    found = models[0].run(with_bad_padding(inputs, "input_ids", "attention_mask"))[0]
    assert_close([found], [whole * np.float32(mask[..., None])])


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(WORDS, 32)
        layer = torch.nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
        self.layers = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids, mask):
        return self.layers(self.words(ids), src_key_padding_mask=mask == 0)[:, 0]


@pytest.mark.parametrize("is_free", [False, True])
def test_a_pytorch_classifier_skips_its_padding(is_free):
    torch.manual_seed(0)
    module, mask = Classifier().eval(), token_mask(np.random.default_rng(0), 3, 30, "right")
    args = torch.randint(WORDS, (3, 30)), torch.tensor(np.int64(mask))
    sizes = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("tokens", max=64)}
    model = tw.build(
        tw.from_torch(module, args, dynamic_shapes=(sizes, sizes) if is_free else None)
    )
    inputs = with_bad_padding({"ids": args[0].numpy(), "mask": args[1].numpy()})
    assert_close(model.run(inputs), [module(*args).detach().numpy()])


def test_a_new_token_skips_the_masked_blocks_of_a_cache():
    source = decoders.decoder(has_mask=True)
    model = tw.build(tw.from_onnx(source, dims=decoders.DIMS, state=decoders.STATE), threads=2)
    sizes = {"sequence_length": 1, "past_sequence_length": 140, "total_sequence_length": 141}
    inputs = feeds(source, batch_size=1, **sizes) | {
        "attention_mask": np.int64([np.arange(141) > 70])
    }
    expected = onnxruntime_outputs(source, inputs)[:1]
    past = {name: inputs.pop(name) for name in list(inputs) if name.startswith("past")}
    for cache in past.values():
        cache[:, :, :64] = np.nan
    assert_close(model.run(inputs, model.new_state(past)), expected)


def wide_rows():
    """Returns a net, rows whose products are worth packing, and the mask as floats."""
    net = Net()
    x = net.input("batch", "tokens", 16)
    keep = net.Cast(net.input("batch", "tokens", name="mask", dtype="int64"), to=1)
    return net, net.linear(net.gelu(net.linear(x, 16, 512)), 512, 16), keep


def assert_packs_and_agrees(model):
    dims, each = {"batch": (1, 4), "tokens": (1, 90)}, []
    for padding in PADDINGS:
        mask = token_mask(np.random.default_rng(0), 3, 90, padding)
        each.append(feeds(model, batch=3, tokens=90) | {"mask": np.int64(mask)})
    assert any("needed_rows" in task.name for task in tasks_of(model, dims=dims))
    assert_agrees(model, *each, dims=dims)


@pytest.mark.parametrize("head", ["each", "sum", "product", "log"])
def test_a_skipped_row_makes_no_nan_under_a_factor_of_zero(head):
    net, y, keep = wide_rows()
    y = net.Log(net.Softmax(y)) if head == "log" else net.Div(y, net.ReduceL2(y, [2]))
    masked = net.Mul(y, net.Unsqueeze(keep, [2]))
    results = {"each": masked, "product": net.MatMul(net.Unsqueeze(keep, [1]), y)}
    assert_packs_and_agrees(net.model(results.get(head) or net.ReduceSum(masked, [1])))


@pytest.mark.parametrize("queries", [1, 90])
def test_a_skipped_row_makes_no_nan_among_keys_and_values(queries):
    net, y, keep = wide_rows()
    unit = net.Div(y, net.ReduceL2(y, [2]))
    bias = net.Mul(net.Sub(1.0, net.Unsqueeze(keep, [1, 2])), -1e30)
    mixed = net.attention("x", unit, unit, 2, 8, bias)
    assert_packs_and_agrees(net.model(net.Slice(mixed, [0], [queries], [1])))


def test_a_mask_by_a_minimum_counts_beside_another():
    net, y, keep = wide_rows()
    places = net.Range(0, net.Gather(net.Shape(y), 1), 1)
    ceiling = net.Where(net.Less(net.Unsqueeze(places, [1]), places), -1e30, 1e30)
    scores = net.Min(net.MatMul("x", net.Transpose(y, perm=[0, 2, 1])), ceiling)
    weights = net.Softmax(net.Add(scores, net.Mul(net.Sub(1.0, net.Unsqueeze(keep, [1])), -1e20)))
    assert_packs_and_agrees(net.model(net.MatMul(weights, y)))


def test_cuts_of_two_axes_that_were_flattened():
    net = transformer(is_flat=True, head="tokens", layers=1)
    (whole,) = onnxruntime_outputs(net.proto, inputs := net.feed("right", batch=3))
    assert_close(compiled(net, read="y[1:, :4]").build({}).run(inputs), [whole[1:, :4]])

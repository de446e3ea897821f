"""`read` cuts outputs as NumPy does, and `padding` zeroes just the axes that are the tokens."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests import decoders
from tests.networks import Net, assert_close, encoder, feeds
from tests.runtimes import plain_outputs
from tilewright.bench.reading import as_returned
from tilewright.ir import evaluate

N = 4  # the batch, the tokens and every width, so that no size tells them apart
MASK = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 1, 1], [0, 0, 0, 0]])


def named(net, **outputs):
    for name, value in outputs.items():
        net.nodes.append(onnx.helper.make_node("Identity", [value], [name]))
    return net.model(*outputs)


def results(module, inputs):
    found = evaluate(module, *(inputs[param.name] for param in module.main.params))
    return dict(zip(module.main.output_names, found, strict=True))


def negation(*names, shape=("batch", "tokens", 3)):
    net = Net()
    x = net.input(*shape)
    return named(net, **{name: net.Neg(x) for name in names or ["y"]})


def spelled(item):
    if not isinstance(item, slice):
        return "..." if item is ... else str(item)
    return ":".join("" if n is None else str(n) for n in (item.start, item.stop, item.step))


BOUNDS = st.none() | st.integers(-7, 7)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, 3, -1, -2, 99]))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(SLICES | st.integers(-2, 1), min_size=1, max_size=3), st.integers(0, 5), st.data())
def test_any_cut_is_numpys_at_any_free_size(items, dots, data):
    items = [*items[:dots], ..., *items[dots:]] if dots <= len(items) else items
    read = f"y[{', '.join(map(spelled, items))}]"
    module = tw.from_onnx(negation(), dims={"batch": (0, 9), "tokens": (1, 9)}, read=read)
    least = 2 * any(isinstance(item, int) for item in items)
    shape = data.draw(st.integers(least, 9)), data.draw(st.integers(max(least, 1), 9)), 3
    x = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    np.testing.assert_array_equal(results(module, {"x": x})["y"], -x[tuple(items)], strict=True)


def test_a_build_reads_the_last_token_and_checks_an_index_at_run_time():
    read = ["a[:, -1:]", "b[:, 2, ::-1]", "c[:, 3:]"]
    module = tw.from_onnx(negation(*"abcd"), dims={"batch": 2, "tokens": (1, 9)}, read=read)
    assert module.main.body.result.type.fields[0].shape == (2, 1, 3)
    built, x = tw.build(module), np.arange(18, dtype="float32").reshape(2, 3, 3)
    assert_close(built.run({"x": x}), [-x[:, -1:], -x[:, 2, ::-1], -x[:, 3:]])
    with pytest.raises(tw.TilewrightError, match="index is out of range"):
        built.run({"x": x[:, :2]})


@pytest.mark.parametrize("name", ["a.b/c:0", "two words", "y[0]", "y[0][:]x", " y"])
def test_an_output_may_have_any_name(name):
    model = negation("y", name, shape=(2, 3))
    for read, shape in (name, (2, 3)), (f"{name}[1]", (3,)):
        main = tw.from_onnx(model, read=read).main
        assert (main.output_names, main.body.result.type.fields[0].shape) == ((name,), shape)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read": "logit[0]"}, "no output 'logit'.*Did you mean 'logits'.*'logits', 'other'"),
        ({"read": "logits[0, 0, 0, 0]"}, "4 indices, but the output has 3 axes"),
        ({"read": "logits[..., -4]"}, "index -4 on axis 2, whose size is at most 3"),
        ({"read": ["logits", "logits[0]"]}, "read twice"),
        ({"read": "logits[::0]"}, "step is 0"),
        ({"read": "logits[..., ...]"}, "more than one"),
        ({"read": "logits[print(1)]"}, "has the index 'print.1.'. Give integers"),
        ({"read": "logits[]"}, "has the index ''"),
        ({"read": "logits[0][0]"}, "one pair of brackets"),
        ({"read": "logits[0"}, "one pair of brackets"),
        ({"read": [0]}, "Give a list such as"),
        ({"padding": "mask"}, "no input 'mask'.*It takes: 'x'"),
        ({"padding": True}, "no input True"),
        ({"padding": "x"}, r"Name an input of \[batch, tokens\]"),
    ],
)
def test_a_mistake_is_explained(options, message):
    model = negation("logits", "other")
    with pytest.raises(tw.TilewrightError, match=message):
        tw.from_onnx(model, **options)


def test_a_state_stays_whole():
    model, options = decoders.decoder("grouped"), {"dims": decoders.DIMS, "state": decoders.STATE}
    module = tw.from_onnx(model, read="logits[:, -1]", padding="attention_mask", **options)
    assert module.main.output_names == tuple(output.name for output in model.graph.output)
    with pytest.raises(tw.TilewrightError, match="tied to a state"):
        tw.from_onnx(model, read="present.0.key[0]", **options)
    whole, cut = tw.build(tw.from_onnx(model, **options)), tw.build(module)
    states = whole.new_state(), cut.new_state()
    for length, tokens in (0, 5), (5, 1):
        feed = decoders.feed(whole, length, tokens)
        (logits,) = whole.run(feed, state=states[0])
        assert_close(cut.run(feed, state=states[1]), [logits[:, -1]])


def test_an_input_that_nothing_reads_is_still_taken_and_a_default_can_still_be_fed():
    net = Net()
    x, unread, scale = net.input(2, 3), net.input(2), net.input(name="scale")
    net.constants.append(onnx.numpy_helper.from_array(np.float32(2), scale))
    model = named(net, a=net.Mul(x, scale), b=net.Neg(unread))
    built, inputs = tw.build(tw.from_onnx(model, read="a[1]")), feeds(model)
    assert_close(built.run(inputs), [inputs["x"][1] * inputs["scale"]])
    del inputs["scale"]
    assert_close(built.run(inputs), [inputs["x"][1] * 2])


def tower(net, shape, prefix="", masking="broadcast", dtype="int64", mask_shape=None, added=None):
    """An encoder's layer on its own ids and mask, which enters the scores in one of four ways."""
    ids = net.input(*shape, name=f"{prefix}ids", dtype="int64")
    mask = net.Cast(net.input(*mask_shape or shape, name=f"{prefix}mask", dtype=dtype), to=1)
    x = net.Gather(net.weight(50, N), ids)
    x = net.Add(x, added) if added else x
    if masking == "gathered":
        places = np.arange(np.prod(shape)).reshape(shape)
        mask = net.Gather(net.Reshape(mask, [-1]), places)
    if masking == "summed":
        mask = net.Cast(net.Less(np.arange(N, dtype="float32"), net.ReduceSum(mask, [1])), to=1)
    bias = None if masking == "unused" else net.Mul(net.Sub(net.Unsqueeze(mask, [1, 2]), 1.0), 1e4)
    return net.attention(*(net.linear(x, N, N) for _ in "qkv"), 2, N // 2, bias)


def assert_zeroed(model, axes, padding="mask", batch=N, dims=None):
    """`axes` gives the batch's axis and the tokens' axes of each output that has them."""
    random, inputs = np.random.default_rng(0), {}
    for value in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        own = MASK[:batch] if "mask" in value.name else random.integers(1, 50, (batch, N))
        own = random.random((batch, N, N)) if value.name == "features" else own
        inputs[value.name] = (own * MASK[:batch] if value.name == padding else own).astype(dtype)
    found = results(module := tw.from_onnx(model, padding=padding, dims=dims), inputs)
    whole = dict(zip(found, plain_outputs(model, inputs), strict=True))
    compared = as_returned(module.reading, inputs, whole)
    for (name, ours), theirs, peer in zip(found.items(), whole.values(), compared, strict=True):
        first, *others = axes.get(name, [None])
        for axis in others:
            np.moveaxis(theirs, (first, axis), (0, 1))[MASK[:batch] == 0] = 0
        np.testing.assert_allclose(ours, theirs, atol=2e-3, err_msg=name)
        np.testing.assert_array_equal(peer, theirs, err_msg=name)


@pytest.mark.parametrize(
    ("shape", "mask_shape", "masking", "dtype"),
    [
        ((N, N), None, "broadcast", "int64"),
        ((1, N), None, "broadcast", "bool"),
        ((N, N), None, "gathered", "float32"),
        ((N, N), None, "summed", "int32"),
        ((N, N), None, "unused", "int64"),
        (("batch", "tokens"), None, "broadcast", "int64"),
        (("a", "b"), ("c", "d"), "broadcast", "int64"),
        (("a", "b"), ("c", "d"), "unused", "int64"),
        ((None, None), None, "broadcast", "int64"),
    ],
)
def test_only_the_tokens_are_zeroed_whatever_the_sizes(shape, mask_shape, masking, dtype):
    net = Net()
    x = tower(net, shape, "", masking, dtype, mask_shape)
    pooled = net.Gather(x, 0, axis=1)
    flat = net.linear(net.Reshape(x, [-1, N]), N, N)
    outputs = {
        "states": x,
        "tokens_first": net.Transpose(x, perm=[1, 0, 2]),
        "tokens_last": net.Transpose(x, perm=[0, 2, 1]),
        "by_head": net.Transpose(net.Reshape(x, [0, 0, 2, 2]), perm=[0, 2, 1, 3]),
        "unflattened": net.Reshape(flat, net.Shape(x)),
        "pairs": net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])),
        "labels": net.ArgMin(net.Add(x, np.arange(N, 0, -1, "float32") * 9), axis=2, keepdims=0),
        "pooled": pooled,
        "outer": net.Mul(net.Unsqueeze(pooled, [1]), net.Unsqueeze(pooled, [2])),
        "mixed": net.MatMul(net.weight(N, N), x),
        "sorted": net.TopK(x, [N], axis=1, outputs=2)[0],
        "later": net.Slice(x, [1], [N], [1]),
        "earlier": net.Slice(x, [0], [-1], [1]),
    }
    axes = {"tokens_first": (1, 0), "tokens_last": (0, 2), "by_head": (0, 2), "pairs": (0, 1, 2)}
    axes |= dict.fromkeys(("states", "unflattened", "labels"), (0, 1))
    model = named(net, **outputs)
    sizes = (
        (size.dim_param or f"{value.name}.{axis}", size)
        for value in model.graph.input
        for axis, size in enumerate(value.type.tensor_type.shape.dim)
    )
    dims = {name: (1, 8) for name, size in sizes if not size.dim_value}
    assert_zeroed(model, axes, batch=1 if shape[0] == 1 else N, dims=dims)


@pytest.mark.parametrize(
    ("masking", "padding"), [("broadcast", "mask"), ("gathered", "mask"), ("unused", "ids")]
)
def test_the_tokens_of_another_text_are_not_zeroed(masking, padding):
    net = Net()
    other, own = tower(net, (N, N), "other_", masking), tower(net, (N, N), "", masking)
    crossed = net.attention(other, own, own, 2, 2)
    assert_zeroed(named(net, other=other, own=own, crossed=crossed), {"own": (0, 1)}, padding)


@pytest.mark.parametrize(("batch", "axis"), [(1, 0), (N, 0), (N, 1)])
def test_a_text_that_is_joined_to_the_masked_one_is_not_zeroed(batch, axis):
    net = Net()
    both = net.Concat(tower(net, (batch, N)), tower(net, (batch, N), "other_"), axis=axis)
    _, other = net.Split(net.Tanh(both), axis=axis, num_outputs=2, outputs=2)
    assert_zeroed(named(net, other=other), {}, batch=batch)


def test_tokens_are_followed_through_windows_loops_and_running_sums():
    net = Net()
    x = tower(net, (N, N))
    filtered = net.conv(net.Transpose(x, perm=[0, 2, 1]), N, N, 3, pads=[2, 0])
    weights = net.weight(2, 3 * N, N), net.weight(2, 3 * N, N)
    options = {"hidden_size": N, "direction": "bidirectional", "outputs": 2}
    every, last = net.GRU(net.Transpose(x, perm=[1, 0, 2]), *weights, **options)
    outputs = {"filtered": filtered, "every": every, "last": last, "sums": net.CumSum(x, 1)}
    outputs["channels"] = net.conv(x, N, N, 3, pads=[1, 1])  # the tokens are its input's channels
    assert_zeroed(named(net, **outputs), {"filtered": (0, 2), "every": (2, 0), "sums": (0, 1)})


@pytest.mark.parametrize("form", ["plain", "merged", "grouped"])
@pytest.mark.parametrize("tokens", [(1, 8), 3, 1])
def test_a_decoders_new_tokens_take_the_masks_last_columns(form, tokens):
    model, new = decoders.decoder(form), 1 if tokens == 1 else 3
    if form != "grouped":
        shape = "batch_size", "total_sequence_length"
        model.graph.input.append(onnx.helper.make_tensor_value_info("attention_mask", 7, shape))
    dims = {"batch_size": 2, "sequence_length": tokens, "past_sequence_length": (0, 8)}
    inputs = feeds(model, batch_size=2, sequence_length=new, past_sequence_length=3)
    mask = np.array([[1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 0]])[:, : 3 + new]
    inputs |= {"attention_mask": mask, "use_cache_branch": np.array([True])}
    options = {"dims": dims, "state": decoders.STATE}
    whole = results(tw.from_onnx(model, **options), inputs)
    found = results(tw.from_onnx(model, padding="attention_mask", **options), inputs)
    whole["logits"][mask[:, -new:] == 0] = 0
    assert_close(list(found.values()), list(whole.values()))


def test_a_build_zeroes_before_it_cuts():
    model = encoder("batch", "tokens")
    name, dims = model.graph.output[0].name, {"batch": (1, 4), "tokens": (1, 16)}
    module = tw.from_onnx(model, dims=dims, read=f"{name}[:, -2:]", padding="mask")
    assert module.padding == "mask"
    inputs = feeds(model, batch=N, tokens=N) | {"mask": MASK}
    (states,) = plain_outputs(model, inputs)
    assert_close(tw.build(module).run(inputs), [(states * MASK[..., None].astype("f"))[:, -2:]])


@pytest.mark.parametrize("cut", ["[1]", "[:, ::-1, 2]", "[1:, -1, 1:3]", "[..., 0]", "[2, 1, 0]"])
def test_a_peers_outputs_are_cut_and_zeroed_alike(cut):
    net = Net()
    model = named(net, y=net.Transpose(tower(net, (N, N)), perm=[1, 0, 2]))
    module, inputs = tw.from_onnx(model, read=f"y{cut}", padding="mask"), feeds(model)
    inputs["mask"] = np.maximum(MASK, [0, 1, 0, 0])
    compared = as_returned(module.reading, inputs, {"y": plain_outputs(model, inputs)[0]})
    assert_close(list(results(module, inputs).values()), compared)


def test_a_pytorch_module_is_read_by_the_names_of_its_inputs_and_outputs():
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(50, N)

        def forward(self, ids, attention_mask):
            x = self.table(ids)[:, None]
            keys = attention_mask.bool()[:, None, None]
            x = torch.nn.functional.scaled_dot_product_attention(x, x, x, keys)[:, 0]
            return {"states": x, "pooled": x[:, 0], "unread": -x}

    model, args = Tagger().eval(), (torch.arange(12).reshape(3, N), torch.tensor(MASK[:3]))
    module = tw.from_torch(model, args, read=["pooled", "states[:, 1:]"], padding="attention_mask")
    with torch.no_grad():
        whole = model(*args)
    expected = (whole["states"] * args[1][..., None])[:, 1:], whole["pooled"]
    assert_close(tw.build(module)(*(x.numpy() for x in args)), [x.numpy() for x in expected])


def test_positions_that_all_items_share_do_not_join_two_texts():
    net = Net()
    x, z, places = (net.input(rows, "tokens", 8) for rows in ("batch", "batch", 1))
    keep = net.Cast(net.input("batch", "tokens", name="mask", dtype="int64"), to=1)
    bias = net.Mul(net.Sub(1.0, net.Unsqueeze(keep, [1, 2])), -1e30)
    model = net.model(net.attention(net.Add(z, places), net.Add(x, places), x, 2, 4, bias))
    inputs = feeds(model, batch=3, tokens=7)
    module = tw.from_onnx(model, dims={"batch": (1, 4), "tokens": (1, 9)}, padding="mask")
    assert_close(tw.build(module).run(inputs), plain_outputs(model, inputs))


def positions(net, batch):
    return net.Gather(net.weight(50, N), net.input(batch, N, name="positions", dtype="int64"))


@pytest.mark.parametrize("batch", [1, N])
@pytest.mark.parametrize(
    ("masking", "padding"),
    [("broadcast", "mask"), ("gathered", "mask"), ("summed", "mask"), ("unused", "ids")],
)
def test_positions_that_two_texts_share_do_not_join_them(masking, padding, batch):
    net = Net()
    places = positions(net, batch)
    other, own = (tower(net, (batch, N), name, masking, added=places) for name in ("other_", ""))
    learned = net.Add(places, net.weight(N, N))
    outputs = {"other": other, "own": own, "crossed": net.attention(other, own, own, 2, 2)}
    outputs["learned"] = net.attention(learned, own, own, 2, 2)
    outputs["both"] = net.Add(own, other)
    # Ids cannot tell another text that is added token by token from their own types or positions.
    zeroed = ["own", "both"] if padding == "ids" else ["own"]
    assert_zeroed(named(net, **outputs), dict.fromkeys(zeroed, (0, 1)), padding, batch)


@pytest.mark.parametrize("batch", [1, N])
def test_a_mask_that_nothing_reads_belongs_to_neither_of_two_texts(batch):
    net = Net()
    places = positions(net, batch)
    other, own = (tower(net, (batch, N), name, "unused", added=places) for name in ("other_", ""))
    assert_zeroed(named(net, other=other, own=own), {}, batch=batch)


@pytest.mark.parametrize("batch", [1, N])
def test_texts_that_share_positions_stay_apart_in_one_batch(batch):
    net = Net()
    places = positions(net, batch)
    texts = (tower(net, (batch, N), name, added=places) for name in ("", "other_"))
    _, other = net.Split(net.Tanh(net.Concat(*texts, axis=0)), num_outputs=2, outputs=2)
    assert_zeroed(named(net, other=other), {}, batch=batch)


def test_a_sequence_that_the_model_makes_is_not_the_masked_text():
    net = Net()
    places = positions(net, N)
    own = tower(net, (N, N), added=places)
    outputs = {"own": own}
    for ids in "ids", net.input(N, N, name="other_ids", dtype="int64"):
        mixed = net.MatMul(net.weight(N, N), net.Gather(net.weight(50, N), ids))
        outputs[f"from_{ids}"] = net.Add(mixed, places)
    assert_zeroed(named(net, **outputs), {"own": (0, 1)})


def test_a_text_keeps_its_values_if_it_has_a_mask_of_its_own():
    net = Net()
    other, own = tower(net, (N, N), "other_"), tower(net, (N, N))
    kept = net.Mul(own, net.Unsqueeze(net.Cast("mask", to=1), [2]))
    score = net.ReduceSum(net.Mul(kept, other), [1, 2])
    assert_zeroed(named(net, other=other, score=score), {})


def test_a_text_is_zeroed_before_its_mask_applies_and_after_features_join_it():
    net = Net()
    own = tower(net, (N, N), added=positions(net, N))
    early = net.Gather(net.weight(50, N), "ids")
    late = net.Add(own, net.input(N, N, N, name="features"))
    assert_zeroed(named(net, early=early, late=late), {"early": (0, 1), "late": (0, 1)})


def test_a_build_computes_the_rows_of_a_second_text_that_shares_positions():
    net = Net()
    places = positions(net, 1)
    other, own = (tower(net, (1, N), name, added=places) for name in ("other_", ""))
    model = net.model(other, own)
    inputs = feeds(model) | {"mask": MASK[:1], "other_mask": np.ones((1, N), "int64")}
    theirs, ours = plain_outputs(model, inputs)
    built = tw.build(tw.from_onnx(model, padding="mask"))
    assert_close(built.run(inputs), [theirs, ours * MASK[:1, :, None].astype("f")])

"""Small decoders with a key-value cache, written as the usual exporters write them."""

from functools import partial

import numpy as np
from onnx import helper

from tests.networks import Net
from tilewright.base.dtypes import numpy_type

WORDS, HEADS, DEPTH, LAYERS = 70, 4, 16, 2
WIDTH = HEADS * DEPTH
STATE = {"past_key_values.*": "present.*"}
DIMS = {"sequence_length": (1, 80), "past_sequence_length": (0, 150)}


def _named(net, value, name):
    net.nodes.append(helper.make_node("Identity", [value], [name]))
    return name


class _Net(Net):
    def __init__(self, heads=HEADS, depth=DEPTH, trained_in="float32"):
        super().__init__()
        self.heads, self.depth, self.width = heads, depth, heads * depth
        self._trained_in = numpy_type(trained_in)

    def weight(self, *shape, **keywords):
        return super().weight(*shape, **keywords).astype(self._trained_in).astype("float32")


def _by_head(net, x, heads=None):
    return net.Transpose(net.Reshape(x, [0, 0, heads or net.heads, net.depth]), perm=[0, 2, 1, 3])


def _attended(net, q, k, v, hidden):
    keys = net.Mul(net.Transpose(k, perm=[0, 1, 3, 2]), 0.5)
    scores = net.MatMul(net.Mul(q, 0.5), keys)
    weights = net.Softmax(net.Add(scores, net.Where(hidden, -1e30, 0.0)) if hidden else scores)
    return net.Reshape(net.Transpose(net.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, net.width])


def _plain_attention(net, qkv, past, shared):
    """Optimum's form: a `Concat` for the cache, and an `Expand` for the shared heads."""

    def repeated(x):
        wide = net.Expand(net.Unsqueeze(x, [2]), [1, 1, net.heads // shared, 1, 1])
        return net.Reshape(wide, [0, net.heads, -1, net.depth])

    q, *new = map(partial(_by_head, net), qkv, (net.heads, shared, shared))
    present = [net.Concat(*pair, axis=2) for pair in zip(past, new, strict=True)] if past else new
    k, v = map(repeated, present) if shared < net.heads else present
    tokens, total = (net.Gather(net.Shape(x), 2) for x in (q, k))
    places = net.Unsqueeze(net.Range(net.Sub(total, tokens), total, 1), [1])
    hidden = net.Less(places, net.Range(0, total, 1))
    if any(each.name == "attention_mask" for each in net.inputs):
        hidden = net.Or(hidden, net.Unsqueeze(net.Equal("attention_mask", 0), [1, 2]))
    return [_attended(net, q, k, v, hidden), *present]


def _grouped_attention(net, qkv, past, shared):
    """The model builder's form, which takes its lengths from the mask."""
    lasts = net.Cast(net.Sub(net.ReduceSum("attention_mask", [1], keepdims=0), 1), to=6)
    total = net.Cast(net.Gather(net.Shape("attention_mask"), 1), to=6)
    angles = np.outer(np.arange(256), 0.7 ** np.arange(net.depth // 2)).astype("float32")
    heads = {"num_heads": net.heads, "kv_num_heads": shared, "do_rotary": 1}
    args = net.Concat(*qkv, axis=2), "", "", *past, lasts, total, np.cos(angles), np.sin(angles)
    return net.GroupQueryAttention(*args, outputs=3, domain="com.microsoft", **heads)


def decoder(form="plain", shared=2, has_mask=False, **sizes):
    """A decoder with a tied embedding. The form is "plain", "merged" or "grouped"."""
    net, names = _Net(**sizes), [f"{n}.{part}" for n in range(LAYERS) for part in ("key", "value")]
    ids = net.input("batch_size", "sequence_length", name="input_ids", dtype="int64")
    if has_mask or form == "grouped":
        net.input("batch_size", "total_sequence_length", name="attention_mask", dtype="int64")
    shape = "batch_size", shared, "past_sequence_length", net.depth
    past = [net.input(*shape, name=f"past_key_values.{name}") for name in names]
    table = net._name(net.weight(WORDS, net.width))
    sizes = net.width, shared * net.depth, shared * net.depth, net.width
    weights = [
        [net._name(net.weight(net.width, n, fan_in=net.width)) for n in sizes]
        for _ in range(LAYERS)
    ]
    attend = _grouped_attention if form == "grouped" else _plain_attention

    def body(past):
        x, present = net.Gather(table, ids), []
        for n, (*qkv, out) in enumerate(weights):
            mixed, *own = attend(
                net, [net.MatMul(x, w) for w in qkv], past[2 * n : 2 * n + 2], shared
            )
            x, present = net.Tanh(net.Add(net.MatMul(mixed, out), x)), present + own
        return [net.MatMul(x, net.Transpose(table)), *present]

    if form == "merged":
        arms = {
            "then_branch": net.graph(lambda: body(past)),
            "else_branch": net.graph(lambda: body([])),
        }
        results = net.If(
            net.input(1, name="use_cache_branch", dtype="bool"), outputs=1 + len(past), **arms
        )
    else:
        results = body(past)
    outputs = "logits", *(f"present.{name}" for name in names)
    return net.model(*(_named(net, *pair) for pair in zip(results, outputs, strict=True)))


def translator(has_mask=True, past_source="encoder_sequence_length", **sizes):
    """A merged decoder with cross-attention, whose cached branch gives empty constants for that."""
    net = _Net(**sizes)
    ids = net.input("batch_size", "sequence_length", name="input_ids", dtype="int64")
    source = "batch_size", "encoder_sequence_length"
    encoded = net.input(*source, net.width, name="encoder_hidden_states")
    mask = has_mask and net.input(*source, name="encoder_attention_mask", dtype="int64")
    lengths = {"decoder": "past_sequence_length", "encoder": past_source}
    names = [f"{n}.{x}.{y}" for n in range(LAYERS) for x in lengths for y in ("key", "value")]
    shapes = (("batch_size", net.heads, lengths[name.split(".")[1]], net.depth) for name in names)
    past = [net.input(*x, name=f"past_key_values.{y}") for x, y in zip(shapes, names, strict=True)]
    table = net._name(net.weight(WORDS, net.width))
    weights = [
        [net._name(net.weight(net.width, net.width, fan_in=net.width)) for _ in range(8)]
        for _ in range(LAYERS)
    ]

    def body(past):
        x, present = net.Gather(table, ids), []
        hidden = mask and net.Unsqueeze(net.Equal(mask, 0), [1, 2])
        for n, (*qkv, out, q, k, v, last) in enumerate(weights):
            own, cross = past[4 * n : 4 * n + 2], past[4 * n + 2 : 4 * n + 4]
            mixed, *own = _plain_attention(net, [net.MatMul(x, w) for w in qkv], own, net.heads)
            x = net.Tanh(net.Add(net.MatMul(mixed, out), x))
            cross = cross or [_by_head(net, net.MatMul(encoded, w)) for w in (k, v)]
            mixed = _attended(net, _by_head(net, net.MatMul(x, q)), *cross, hidden)
            x = net.Tanh(net.Add(net.MatMul(mixed, last), x))
            empties = (np.zeros((0, net.heads, 1, net.depth), "float32") for _ in cross)
            present += [*own, *(empties if past else cross)]
        return [net.MatMul(x, net.Transpose(table)), *present]

    arms = {
        "then_branch": net.graph(lambda: body(past)),
        "else_branch": net.graph(lambda: body([])),
    }
    flag = net.input(1, name="use_cache_branch", dtype="bool")
    results = net.If(flag, outputs=1 + len(past), **arms)
    outputs = "logits", *(f"present.{name}" for name in names)
    return net.model(*(_named(net, *pair) for pair in zip(results, outputs, strict=True)))


def feed(model, length, tokens, batch=1, seed=0):
    """The inputs of a built decoder for so many new tokens, after so many earlier ones."""
    every = {
        "input_ids": np.random.default_rng([seed, length]).integers(0, WORDS, (batch, tokens)),
        "attention_mask": np.ones((batch, length + tokens), np.int64),
        "use_cache_branch": np.array([length > 0]),
    }
    return {info.name: every[info.name] for info in model.inputs}


def streaming():
    """A recurrent layer and a window of the last frames, both of which just carry over."""
    net = Net()
    x, h = net.input("frames", "batch", 8), net.input(1, "batch", 8, name="h_in")
    window = net.Concat(net.input(3, "batch", 8, name="window_in"), x, axis=0)
    y, last = net.GRU(
        x, net.weight(1, 24, 8), net.weight(1, 24, 8), "", "", h, hidden_size=8, outputs=2
    )
    total = net.Add(net.ReduceSum(window, [0]), y)
    kept = net.Slice(window, [-3], [1 << 30], [0])
    return net.model(_named(net, last, "h_out"), total, _named(net, kept, "window_out"))

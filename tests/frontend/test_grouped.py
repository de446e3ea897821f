"""GroupQueryAttention with empty, growing, static and shared caches, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import decoders
from tests.networks import Net, assert_close
from tests.runtimes import plain_outputs, session
from tilewright.ir import evaluate

HEADS, SHARED, DEPTH = 4, 2, 16
DIMS = {"batch": (1, 3), "tokens": (1, 8), "new": (0, 8), "past": (0, 16), "total": (1, 24)}
STATE = {"past_*": "present_*"}
SHAPES = {
    "q": ["batch", "tokens", HEADS * DEPTH],
    **dict.fromkeys("kv", ("batch", "new", SHARED * DEPTH)),
    **dict.fromkeys(("past_k", "past_v"), ("batch", SHARED, "past", DEPTH)),
    "lasts": ["batch"],
    "total": [],
    "ids": ["batch", "tokens"],
    "bias": [1, HEADS, "tokens", "total"],
}


def feed(tokens, past, lengths, new=None, extras=(), seed=0):
    """Inputs for items of these lengths. The rows of the past that they do not use hold NaN."""
    random, new = np.random.default_rng(seed), tokens if new is None else new
    sizes = dict(zip(DIMS, (len(lengths), tokens, new, past, max(lengths)), strict=True))
    given = {
        name: random.standard_normal([sizes.get(n, n) for n in shape], "float32")
        for name, shape in SHAPES.items()
    }
    for item, length in enumerate(lengths):
        given["past_k"][item, :, max(length - new, 0) :] = np.nan
        given["past_v"][item, :, max(length - new, 0) :] = np.nan
    given["lasts"], given["total"] = np.int32(lengths) - 1, np.array(max(lengths), "int32")
    given["ids"] = random.integers(20, size=(len(lengths), tokens))
    return {name: x for name, x in given.items() if name in extras or name not in ("ids", "bias")}


def layer(given, free=True, **attrs):
    """A model of one node for such inputs. `free` may rename their dimensions, or fix them."""
    net, names = Net(), free if isinstance(free, dict) else {}
    for name, x in given.items():
        shape = [names.get(n, n) for n in SHAPES[name]] if free else x.shape
        net.input(*shape, name=name, dtype=x.dtype)
    *first, ids, bias = (name if name in given else "" for name in SHAPES)
    angles = net.weight(32, DEPTH // 2)
    attrs = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1, **attrs}
    args = *first, np.cos(angles), np.sin(angles), ids, bias
    net.GroupQueryAttention(*args, outputs=3, domain="com.microsoft", **attrs)
    net.nodes[-1].output[:] = outputs = "y", "present_k", "present_v"
    return with_float_outputs(net.model(*outputs))


def with_float_outputs(model):
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


# Each gives the tokens, the rows of the past, the items' lengths, and perhaps the new keys.
RUNS = {
    "first prompt": (4, 0, [4]),
    "first token": (1, 0, [1, 1]),
    "padded prompt": (4, 0, [4, 2, 1]),
    "ragged step": (1, 5, [6, 3]),
    "later prompt": (3, 2, [5]),
    "prompt into a static cache": (3, 8, [3, 2]),
    "step in a static cache": (1, 8, [5, 2]),
    "full static cache": (2, 6, [6]),
    "shared cache": (1, 5, [5], 0),
    "prompt on a shared static cache": (3, 7, [2, 3], 0),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("attrs", [{}, {"causal": 0, "softcap": 1.5}], ids=["causal", "open"])
def test_fixed_sizes(run, attrs):
    given = feed(*RUNS[run], extras=("ids", "bias"))
    model = layer(given, free=False, **attrs)
    assert_close(evaluate(tw.from_onnx(model), *given.values()), plain_outputs(model, given))


@pytest.mark.parametrize("extras", [(), ("ids", "bias")])
def test_one_build_takes_every_kind_of_cache(extras):
    feeds = [feed(*run, extras=extras) for run in RUNS.values()]
    model = layer(feeds[0], k_quant_type="NONE", v_quant_type="NONE", kv_cache_bit_width=0)
    dims = {name: span for name, span in DIMS.items() if extras or name != "total"}
    built, reference = tw.build(tw.from_onnx(model, dims=dims)), session(model)
    for given in feeds:
        assert_close(built.run(given), reference.run(None, given))
    for run, why in ((1, 3, [6]), "exceed its cache"), ((2, 3, [4], 1), "a new key"):
        with pytest.raises(tw.TilewrightError, match=why):
            built.run(feed(*run, extras=extras))


@pytest.mark.parametrize("rows", [0, 8], ids=["growing", "static"])
def test_a_state_follows_the_cache_through_several_steps(rows):
    given = feed(3, rows, [3])
    names = {"batch": 1, "new": "tokens", "past": rows or "past"}
    model = layer(given, names, local_window_size=3)
    dims = {name: DIMS[name] for name in ("tokens", "past") if name == "tokens" or not rows}
    built, reference = tw.build(tw.from_onnx(model, dims=dims, state=STATE)), session(model)
    state, past, length = built.new_state(), {n: given[n] for n in ("past_k", "past_v")}, 0
    for tokens in 3, 1, 2, 1:
        given = feed(tokens, 0, [length := length + tokens], seed=length) | past
        y, *present = reference.run(None, given)
        found = built.run({n: x for n, x in given.items() if n not in past}, state=state)
        assert_close([*found, *state.arrays().values()], [y, *present])
        past = dict(zip(past, present, strict=True))
    assert rows or state.length == length


@pytest.mark.parametrize("rows", [0, 12], ids=["growing", "static"])
def test_a_session_generates_from_its_first_prompt_on(rows):
    model, length = with_float_outputs(decoders.decoder("grouped")), 0
    ours, reference = tw.InferenceSession(model.SerializeToString()), session(model)
    names = [each.name for each in reference.get_inputs()[2:]]
    present = [np.zeros((1, 2, rows, decoders.DEPTH), "float32")] * len(names)
    for tokens in 5, 1, 1:
        length += tokens
        given = {"input_ids": np.arange(tokens)[None], "attention_mask": np.ones((1, length), int)}
        given |= dict(zip(names, present, strict=True))
        _, *present = expected = reference.run(None, given)
        assert_close(ours.run(None, given), expected)


def test_the_default_scale_follows_a_free_depth():
    given = feed(2, 0, [2])
    model = layer(given, {HEADS * DEPTH: "width", SHARED * DEPTH: "half", DEPTH: "d"}, do_rotary=0)
    dims = dict.fromkeys(("width", "half", "d"), (1, 128)) | DIMS
    del dims["total"]
    found = evaluate(tw.from_onnx(model, dims=dims), *given.values())
    assert_close(found, plain_outputs(model, given))

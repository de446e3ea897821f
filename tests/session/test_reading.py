"""A session returns what `read` and `padding` ask for, and keeps such builds apart."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.test_reading import MASK, N, named, negation, tower
from tests.networks import Net, assert_close, feeds
from tests.runtimes import plain_outputs


def test_each_way_of_reading_has_its_own_cached_build(compiled):
    net = Net()
    x = tower(net, ("batch", "tokens"))
    model = named(net, states=x, pooled=net.Gather(x, 0, axis=1))
    inputs = feeds(model, batch=3, tokens=N) | {"mask": MASK[:3]}
    states, pooled = plain_outputs(model, inputs)
    zeroed = np.where(MASK[:3, :, None], states, 0)
    ways = [
        ({}, [states, pooled]),
        ({"padding": "mask"}, [zeroed, pooled]),
        ({"read": "states[:, -1:]"}, [states[:, -1:]]),
        ({"read": ["states[:, 0]"], "padding": "mask"}, [zeroed[:, 0]]),
    ]
    for keywords, expected in ways * 2:
        session = pickle.loads(
            pickle.dumps(tw.InferenceSession(model.SerializeToString(), **keywords))
        )
        assert_close(session.run(None, inputs), expected)
    assert len(compiled) == len(ways)
    with pytest.raises(tw.TilewrightError, match="no output 'pooled'"):
        session.run(["pooled"], inputs)


def test_it_describes_what_it_returns_and_refuses_a_mistake_when_it_opens():
    model = negation(*"abcd").SerializeToString()
    session = tw.InferenceSession(model, read=["a[:, -1:]", "b[0, ..., :2]", "c[1:, :4]"])
    assert [(y.name, y.shape) for y in session.get_outputs()] == [
        ("a", ["batch", 1, 3]),
        ("b", ["tokens", 2]),
        ("c", [None, None, 3]),
    ]
    for tokens in 5, 0, 1:
        x = np.ones((2, tokens, 3), "float32")
        assert_close(session.run(None, {"x": x}), [-x[:, -1:], -x[0, ..., :2], -x[1:, :4]])
    for keywords in {"read": "e"}, {"read": "a[0, 0, 3]"}, {"padding": "y"}, {"padding": "x"}:
        with pytest.raises(tw.TilewrightError):
            tw.InferenceSession(model, **keywords)


def test_an_output_is_cut_beside_one_whose_rank_depends_on_the_run():
    net = Net()
    x = net.input("batch", 3)
    model = named(net, a=net.Squeeze(x), b=net.Neg(x), c=net.Abs(x)).SerializeToString()
    session = tw.InferenceSession(model, read=["a", "b[:, 1]"])
    for x in np.ones((1, 3), "float32"), np.ones((2, 3), "float32"):
        assert_close(session.run(None, {"x": x}), [x.squeeze(), -x[:, 1]])
    with pytest.raises(tw.TilewrightError, match="rank that depends on the run"):
        tw.InferenceSession(model, read="a[0]").run(None, {"x": x})


def test_a_built_model_cannot_be_read_in_another_way():
    tw.build(tw.from_onnx(negation(shape=(2, 3)))).save("m.tw")
    with pytest.raises(tw.TilewrightError, match="outputs are fixed"):
        tw.InferenceSession("m.tw", read="y[0]")

"""Splits into as many parts as the run finds, which is how `repeat_interleave` is exported."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.frontend.test_ranks import assert_evaluates_alike, exported
from tests.frontend.test_torch import Function
from tests.networks import Net, assert_agrees, assert_close, feeds
from tilewright.ir import evaluate


def tokens(count):
    random = np.random.default_rng(count)
    return {
        "x": random.standard_normal((2, count, 3), "float32"),
        "n": random.integers(4, size=count),
    }


def repeated(x, n):
    return x.repeat_interleave(n, 1)


def test_an_exported_repeat_takes_a_count_for_each_of_any_number_of_tokens():
    model = exported(repeated, tokens(5), x=".t.", n="t")
    nothing = tokens(3) | {"n": np.zeros(3, "int64")}
    assert_agrees(model, tokens(1), tokens(40), nothing, dims={"t": (1, 64)})
    assert_evaluates_alike(model, tokens(40), t=40)


def test_a_traced_repeat_does_too():
    free = torch.export.Dim("t", max=64)
    examples = tuple(map(torch.from_numpy, tokens(5).values()))
    module = tw.from_torch(Function(repeated), examples, dynamic_shapes=[{1: free}, {0: free}])
    for x, n in (tokens(2).values(), tokens(40).values()):
        assert_close(evaluate(module, x, n), [x.repeat(n, 1)])
    with pytest.raises(tw.TilewrightError, match="count of repeats is negative"):
        evaluate(module, tokens(2)["x"], np.array([3, -1]))


def ends_of(net, parts):
    picked = (net.SequenceAt(parts, n) for n in (0, -1))
    return net.model(net.SequenceLength(parts), net.ConcatFromSequence(parts, axis=1), *picked)


def test_the_sizes_of_a_split_may_be_an_input_of_a_free_length():
    net = Net()
    x, sizes = net.input(2, "t"), net.input("p", dtype="int64")
    model = ends_of(net, net.SplitToSequence(x, sizes, axis=1))
    each = (feeds(model, t=sum(p), p=1) | {"y": np.array(p)} for p in ([3], [2, 0, 4, 1]))
    module = assert_evaluates_alike(model, *each, t=(1, 9), p=(1, 50))
    for wrong in [2, 2], [4, -1]:
        with pytest.raises(tw.TilewrightError, match="do not add up to t"):
            evaluate(module, np.ones((2, 3), "float32"), np.array(wrong))


@pytest.mark.parametrize("is_fed", [False, True])
def test_a_free_axis_splits_into_parts_of_one_size_and_a_rest(is_fed):
    net = Net()
    x, each = net.input(2, "t"), net.input(dtype="int64")
    model = ends_of(net, net.SplitToSequence(x, each if is_fed else 3, axis=1))
    given = (feeds(model, t=t) | {"y": np.array(4)} for t in (2, 6, 8))
    assert_evaluates_alike(model, *given, t=(1, 9))

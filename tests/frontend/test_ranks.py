"""Tensors whose rank depends on the run: squeezed free sizes, and branches of unequal rank."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import tilewright as tw
from tests.frontend.test_torch import Function
from tests.networks import Net, assert_agrees, assert_close, feeds, onnxruntime_outputs
from tilewright.ir import evaluate
from tilewright.ir.graph import If

HITS = [{"x": np.float32(x)} for x in ([1, 0, 2, 3], [0, 0, 3, 0], [0, 0, 0, 0])]


def assert_evaluates_alike(model, *inputs, **dims):
    module = tw.from_onnx(model, dims=dims)
    for given in inputs:
        assert_close(evaluate(module, *given.values()), onnxruntime_outputs(model, given))
    return module


def exported(function, inputs, **axes):
    """Return what PyTorch's tracing exporter writes. An input's free axes are named as in "n.w"."""
    free = {name: {d: c for d, c in enumerate(own) if c != "."} for name, own in axes.items()}
    args, file = tuple(map(torch.from_numpy, inputs.values())), io.BytesIO()
    options = {"input_names": list(inputs), "dynamic_axes": free, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Function(function), args, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def rows(*counts):
    random = np.random.default_rng(0)
    return [{"x": random.standard_normal((n, 3, 4), "float32")} for n in counts]


def branches(module):
    return sum(isinstance(binding.node, If) for binding in module.main.body.bindings)


CONSUMERS = {
    "sum": lambda net, s: net.Reshape(net.ReduceSum(s, [0], keepdims=0), [-1]),
    "transpose": lambda net, s: net.Reshape(net.Transpose(s), [-1]),
    "softmax": lambda net, s: net.Flatten(net.Softmax(s, axis=0), axis=1),
    "shape": lambda net, s: net.Shape(s),
    "own_shape": lambda net, s: net.Reshape(net.Add(s, net.ConstantOfShape(net.Shape(s))), [-1]),
    "product": lambda net, s: net.Reshape(net.linear(s, 4, 5), [-1, 5]),
    "gemm": lambda net, s: net.Gemm(net.Squeeze(net.ReduceSum("x", [2])), net.weight(4, 5)),
    "broadcast": lambda net, s: net.Add(s, net.weight(2, 1, 1, 4)),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_what_follows_a_squeeze_of_several_free_sizes_sees_the_true_rank(consumer):
    net = Net()
    model = net.model(CONSUMERS[consumer](net, net.Squeeze(net.input("n", 1, "t", 4))))
    each = (feeds(model, n=n, t=t) for n in (1, 3) for t in (1, 2))
    assert_evaluates_alike(model, *each, n=(1, 4), t=(1, 4))


def test_the_paths_join_with_the_free_size_and_leave_other_nodes_out():
    net = Net()
    x = net.input("n", 1, 4)
    squeezed, other = net.Squeeze(x), net.Exp(x)
    joined = net.Reshape(net.Softmax(squeezed, axis=0), [-1, 4])
    model = net.model(net.linear(joined, 4, 3), other)
    built = assert_agrees(model, feeds(model, n=1), feeds(model, n=3), dims={"n": (1, 4)})
    assert [output.shape for output in built.outputs] == [["n", 3], ["n", 1, 4]]
    outside = {b.origin for b in tw.from_onnx(model, dims={"n": (1, 4)}).main.body.bindings}
    assert {("Exp_1",), ("MatMul_4",)} <= outside


def test_squeezed_hits_index_rows_however_many_they_are():
    net = Net()
    hits = net.Squeeze(net.NonZero(net.input(4)))
    model = net.model(net.ReduceSum(net.Gather(net.weight(4, 3), hits), keepdims=0), net.Size(hits))
    assert_agrees(model, *HITS)


def test_a_path_that_the_model_cannot_take_fails_only_the_runs_that_take_it():
    net = Net()
    hit = net.Squeeze(net.NonZero(net.input(4)))
    model = net.model(net.Concat(net.Unsqueeze(hit, [0]), [7], axis=0))
    built = assert_agrees(model, HITS[1])
    with pytest.raises(tw.TilewrightError, match=r"'Concat_3'.*cannot be joined"):
        built.run(HITS[0])


def test_a_build_never_gives_an_output_the_wrong_rank():
    net = Net()
    model = net.model(net.Relu(net.Squeeze(net.input("n", 1, 4))))
    built = assert_agrees(model, feeds(model, n=3), dims={"n": (1, 4)})
    assert not branches(tw.from_onnx(model, dims={"n": (1, 4)}))
    with pytest.raises(tw.TilewrightError, match=r"'Relu_1:0' would be float32\[4\].*n = 1"):
        built.run(feeds(model, n=1))


def test_a_squeeze_may_end_a_function_or_a_loops_body():
    squeeze = helper.make_node("Squeeze", ["a"], ["b"])
    function = helper.make_function(
        "own", "Drop", "a", "b", [squeeze], [helper.make_opsetid("", 18)]
    )
    net = Net()
    hits = net.Drop(net.NonZero(net.input(4)), domain="own")
    shared = net.Unsqueeze(net.NonZero("x"), [0])
    repeats = net.graph(lambda i, on: [on, net.Squeeze(shared)], "int64", "bool")
    model = net.model(net.Shape(hits), net.Shape(net.Loop(2, True, body=repeats)))
    model.functions.append(function)
    assert_evaluates_alike(model, *HITS)


def test_rows_whose_rank_could_change_between_turns_fail_the_run_and_not_silently():
    net = Net()
    x = net.input(4)
    body = net.graph(lambda i, on: [on, net.Squeeze(net.NonZero(x))], "int64", "bool")
    module = tw.from_onnx(net.model(net.Loop(2, True, body=body)))
    with pytest.raises(tw.TilewrightError, match=r"would be int64\[\]"):
        evaluate(module, HITS[1]["x"])


SQUEEZED = {
    "sum": lambda x: x.squeeze(0).sum(0).reshape(-1),
    "view": lambda x: (y := x.squeeze(0)).reshape(y.shape[0], -1),
    "twice": lambda x: (x.squeeze(0) * x.exp().squeeze(0)).cumsum(0).reshape(-1, 4),
    "stack": lambda x: torch.stack([x.squeeze(0)] * 2, 1).reshape(2, -1),
}


@pytest.mark.parametrize("name", SQUEEZED)
def test_the_branch_that_pytorch_exports_for_a_squeeze_takes_a_free_size(name):
    each = rows(3, 1)
    module = assert_evaluates_alike(exported(SQUEEZED[name], each[0], x="n.."), *each, n=(1, 4))
    assert branches(module) == 1


@pytest.mark.parametrize("name", ["sum", "twice"])
def test_a_traced_squeeze_drops_a_free_size_of_one(name):
    function, each = SQUEEZED[name], [torch.from_numpy(given["x"]) for given in rows(3, 1)]
    free = [{0: torch.export.Dim.DYNAMIC}]
    module = tw.from_torch(Function(function), each[:1], dynamic_shapes=free)
    for x in each:
        assert_close(evaluate(module, x.numpy()), [function(x).numpy()])


def uneven_branches(net):
    x = net.input(2, 3)
    arms = {"then_branch": net.graph(lambda: [net.ReduceSum(x, [0], keepdims=0)])}
    arms["else_branch"] = net.graph(lambda: [net.Neg(x)])
    return net.If(net.input(dtype="bool"), **arms)


def test_branches_may_differ_in_rank_until_a_later_node_settles_it():
    net = Net()
    model = net.model(net.ReduceMax(uneven_branches(net), keepdims=0))
    assert_evaluates_alike(model, *(feeds(model) | {"y": np.array(on)} for on in (True, False)))
    net = Net()
    with pytest.raises(tw.TilewrightError, match=r"float32\[3\] or float32\[2, 3\]"):
        tw.from_onnx(net.model(uneven_branches(net)))


def test_a_session_gives_each_output_the_rank_that_the_run_finds():
    net = Net()
    x = net.input("n", 1, 4)
    hits = net.Squeeze(net.NonZero(net.Reshape(net.Greater(x, 0.0), [-1])))
    model = net.model(net.Squeeze(x), net.Neg(x), hits)
    session = tw.InferenceSession(model.SerializeToString())
    for x in [[[0, 1, 0, 0]]], [[[1, 1, 0, 0]]], [[[0, 1, 0, 0]], [[0, 0, 0, 0]]]:
        given = {"x": np.float32(x)}
        assert_close(session.run(None, given), onnxruntime_outputs(model, given))

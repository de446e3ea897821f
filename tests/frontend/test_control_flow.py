import numpy as np
import pytest

import tilewright as tw
from tests.kernels import tasks_of
from tests.networks import Net, assert_agrees, feeds

STEP = "int64", "bool", "float32"


def test_branches_see_outer_values_and_may_differ_in_shape():
    net = Net()
    x, flag = net.input(4, 16), net.input(dtype="bool")
    outer = net.Relu(x)
    then = net.graph(lambda: [net.linear(outer, 16, 24)])
    otherwise = net.graph(lambda: [net.Slice(outer, [1], [3])])
    model = net.model(net.Softmax(net.If(flag, then_branch=then, else_branch=otherwise)))
    assert_agrees(model, *(feeds(model) | {"y": np.array(flag)} for flag in (True, False)))


def test_a_loop_ends_on_data_and_its_state_may_grow():
    net = Net()
    x, count = net.input(1, 8), net.input(dtype="int64")

    def step(turn, going, seen):
        row = net.Tanh(net.linear(net.ReduceSum(seen, [0]), 8, 8))
        return net.Less(turn, 4), net.Concat(seen, row, axis=0), net.Add(row, x)

    model = net.model(*net.Loop(count, True, x, body=net.graph(step, *STEP), outputs=2))
    built = assert_agrees(model, *(feeds(model) | {"y": np.array(n)} for n in (1, 3, 99)))
    assert [a.shape for a in built.run(feeds(model) | {"y": np.array(0)})] == [(1, 8), (0, 1, 8)]


def test_kernels_inside_nested_bodies_are_tuned():
    net = Net()

    def step(turn, going, x):
        odd = net.Cast(net.Mod(turn, 2), to=9)
        then, otherwise = (
            net.graph(lambda: [net.linear(x, 32, 32)]),
            net.graph(lambda: [net.Tanh(x)]),
        )
        return going, net.If(odd, then_branch=then, else_branch=otherwise)

    model = net.model(net.Loop(5, "", net.input(12, 32), body=net.graph(step, *STEP)))
    assert {task.name: task.calls for task in tasks_of(model)}["matmul"] == 5
    assert tw.tune(tw.from_onnx(model), trials=10, db="a.db").failed == 0
    tw.build(tw.from_onnx(model), db="a.db", strict=True)
    assert_agrees(model)


@pytest.mark.parametrize(
    ("kind", "gates", "attrs"),
    [
        ("RNN", 1, {"activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.9}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_a_recurrent_layer_honours_lengths_in_both_directions(kind, gates, attrs):
    net = Net()
    x, lengths = net.input("steps", 3, 5), net.input(3, dtype="int32")
    weights = (net.weight(2, gates * 9, *shape, fan_in=9) for shape in ([5], [9]))
    given = x, *weights, net.weight(2, gates * 18), lengths, net.weight(2, 3, 9)
    form = {"direction": "bidirectional", "hidden_size": 9, "outputs": 2 + (kind == "LSTM")}
    model = net.model(*getattr(net, kind)(*given, **form, **attrs))
    each = (feeds(model, steps=n) | {"y": np.int32([n, 1, n - 1])} for n in (2, 7))
    assert_agrees(model, *each, dims={"steps": (1, 50)})


def test_sizes_from_data_flow_through_later_operators():
    net = Net()
    x = net.input(30, 8)
    chosen = net.Greater(net.ReduceMax(x, [1], keepdims=0), 1.5)
    rows = net.Compress(x, chosen, axis=0)
    again = net.GatherND(x, net.Transpose(net.NonZero(chosen)))  # as many, by another count
    both = net.linear(net.Add(rows, again), 8, 16)
    model = net.model(both, net.Concat(net.Shape(both), [7], axis=0), net.ReduceSum(rows, [0]))
    assert_agrees(model, feeds(model), feeds(model, 1), {"x": np.zeros((30, 8), "float32")})


def test_sizes_that_turn_out_not_to_fit_fail_the_run():
    net = Net()
    x, shape = net.input(6), net.input(2, dtype="int64")
    built = tw.build(tw.from_onnx(net.model(net.Add(net.Reshape(x, shape), net.weight(3)))))
    assert built(np.ones(6, "float32"), np.array([-1, 3]))[0].shape == (2, 3)
    for bad, message in ([4, 3], "cannot be reshaped"), ([3, 2], "broadcast"), ([7, 1], "outside"):
        with pytest.raises(tw.TilewrightError, match=message):
            built(np.ones(6, "float32"), np.array(bad))


def test_a_loop_runs_even_if_only_the_shape_of_its_result_is_used():
    net = Net()
    body = net.graph(lambda turn, going: (going, turn), "int64", "bool")
    model = net.model(net.Shape(net.Loop(net.input(dtype="int64"), "", body=body)))
    assert tw.build(tw.from_onnx(model))(np.array(3))[0].tolist() == [3]


def test_a_model_that_refuses_made_up_inputs_is_still_tuned():
    net = Net()
    x = net.Reshape(net.linear(net.input(8, 32), 32, 32), net.input(2, dtype="int64"), allowzero=1)
    result = tw.tune(tw.from_onnx(net.model(x)), trials=12, db="a.db")
    assert (result.trials, result.failed) == (12, 0)
    assert 0 < result.tuned_ms == result.kernels_ms  # the whole model was not timed

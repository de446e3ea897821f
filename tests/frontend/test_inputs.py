"""A model's inputs: the names of their dimensions, and their defaults."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import networks
from tests.commands import run
from tests.kernels import tasks_of
from tests.networks import Net, assert_agrees, assert_close, feeds, onnxruntime_outputs
from tilewright import onnx_backend
from tilewright.options.dims import read_dim


def shapes_of(declared, **options):
    net = Net()
    model = net.model(*(net.Neg(net.input(*shape, name=name)) for name, shape in declared.items()))
    params = tw.from_onnx(model, **options).main.params
    return [[d if isinstance(d, int) else str(d) for d in param.type.shape] for param in params]


@pytest.mark.parametrize("name", ["None", "-1", "?", "", "unk", "*", "Dynamic", -1, None])
def test_dimensions_with_a_placeholder_for_a_name_are_independent(name):
    image = {"x": [name, 3, name, name]}
    assert shapes_of(image, shapes={"x": (2, 3, 4, 5)}) == [[2, 3, 4, 5]]
    assert shapes_of(image, dims={"x.2": 7, "x.3": (1, 9)}) == [[1, 3, 7, "x.3"]]
    assert shapes_of(image) == [[1, 3, "x.2", "x.3"]]


@pytest.mark.parametrize("name", ["None", "batch"])
def test_dimensions_of_one_name_agree_unless_they_are_given_different_sizes(name):
    pair = {"x": [name, 4], "y": [2, name]}
    assert shapes_of(pair) == [[1, 4], [2, 1]]
    assert shapes_of(pair, dims={name: (1, 8)}) == [[name, 4], [2, name]]
    assert shapes_of(pair, shapes={"x": (5, 4)}) == [[5, 4], [2, 5]]
    assert shapes_of(pair, dims={"y.1": (1, 8)}) == [["y.1", 4], [2, "y.1"]]
    assert shapes_of(pair, dims={name: 3, "y.1": "2 * x.0"}) == [[3, 4], [2, 6]]
    assert shapes_of(pair, shapes={"x": (5, 4), "y": (2, 7)}) == [[5, 4], [2, 7]]


def test_an_unnamed_dimension_follows_another_whatever_the_input_is_called():
    declared = {name: [None] for name in ("input.1", "/a/b:0", "my-state", "z")}
    dims = {"z.0": "'my-state.0'+1", "my-state.0": "/a/b:0.0//2", "/a/b:0.0": "input.1.0"}
    assert shapes_of(declared, dims=dims | {"input.1.0": 8}) == [[8], [8], [4], [5]]
    with pytest.raises(tw.TilewrightError, match="follow only from each other"):
        shapes_of(declared, dims=dims | {"input.1.0": "z.0"})


@pytest.mark.parametrize("text", ["1.5", "1:x", "2x", "a b", "a/ b + ", "-1"])
def test_text_that_is_neither_a_size_nor_a_formula_is_refused(text):
    with pytest.raises(tw.TilewrightError, match="is not a size"):
        read_dim(text)


def test_a_run_holds_tied_dimensions_to_one_size():
    net = Net()
    model = net.model(net.Add(net.input(None, 4), net.input(2, None, 4)))
    x, y = net.weight(3, 4), net.weight(2, 3, 4)
    built = assert_agrees(model, {"x": x, "y": y}, dims={"x.0": (1, 8), "y.1": "x.0"})
    with pytest.raises(tw.TilewrightError, match="sizes that agree"):
        built(x[:1], y)


def listing_its_weights(model):
    for w in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims))
    return model


def test_weights_that_are_listed_as_inputs_give_the_same_kernels():
    old = listing_its_weights(networks.cnn(size=14))
    assert [t.key for t in tasks_of(old)] == [t.key for t in tasks_of(networks.cnn(size=14))]


@pytest.fixture
def scaled():
    """The default factor is one that the compiler would drop, and the default axes are needed."""
    net = Net()
    product = net.Mul(net.MatMul(net.input(2, 3), net.weight(3, 4)), 1.0)
    return listing_its_weights(net.model(net.Unsqueeze(product, [0])))


def test_a_feed_replaces_a_default_for_that_run_alone(scaled):
    given = feeds(scaled)
    each = [{name: given[name] for name in names} for names in (["x", "c1"], ["x", "c0"], ["x"])]
    expected = [onnxruntime_outputs(scaled, inputs) for inputs in each]
    built, prepared = tw.build(tw.from_onnx(scaled)), onnx_backend.prepare(scaled)
    for inputs, wanted in zip(each, expected, strict=True):
        assert_close(prepared.run(inputs), wanted)
    scaled.graph.Clear()
    for inputs, wanted in zip(each, expected, strict=True):
        assert_close(built.run(inputs), wanted)
    assert [info.name for info in built.inputs] == ["x"]
    assert_close(built(given["x"]), expected[-1])
    with pytest.raises(tw.TilewrightError, match=r"default of 'c2' cannot be replaced.*run time"):
        built.run({"x": given["x"], "c2": np.array([1])})
    with pytest.raises(tw.TilewrightError, match=r"'c0' has the shape \[3, 4\]"):
        built.run({"x": given["x"], "c0": given["x"]})


def test_a_saved_model_refuses_a_new_default_with_a_remedy_that_works(scaled):
    onnx.save(scaled, "m.onnx")
    inputs = {name: value for name, value in feeds(scaled).items() if name != "c2"}
    tw.build(tw.from_onnx("m.onnx")).save("m.tw")
    with pytest.raises(tw.TilewrightError, match="default of 'c0', 'c1'") as refusal:
        tw.load("m.tw").run(inputs)
    run(f"build m.onnx -o m.tw {str(refusal.value).splitlines()[-1]}")
    assert_close(tw.load("m.tw").run(inputs), onnxruntime_outputs(scaled, inputs))

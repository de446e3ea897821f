import logging

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import fuzzing
from tests.networks import Net, assert_close, encoder, feeds, mlp, onnxruntime_outputs
from tilewright.base.dtypes import numpy_type
from tilewright.runtime.model import manifest_of


def save_with_external_weights(folder):
    folder.mkdir()
    onnx.save(
        mlp(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    return folder / "m.onnx", folder / "m.data"


def input_shapes(module):
    return [list(param.type.shape) for param in module.main.params]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated or not an ONNX model"),
        (lambda data: b"", "truncated or not an ONNX model"),
        (lambda data: b"<html>Not found</html>", "truncated or not an ONNX model"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_model_is_named(mlp_file, damage, message):
    mlp_file.write_bytes(damage(mlp_file.read_bytes()))
    with pytest.raises(tw.TilewrightError, match=f"mlp.onnx.*{message}"):
        tw.from_onnx(mlp_file)


def test_a_missing_file_is_named():
    with pytest.raises(tw.TilewrightError, match=r"absent\.onnx: No such file"):
        tw.from_onnx("absent.onnx")


def test_all_unsupported_operators_are_named_at_once():
    net = Net()
    model = net.model(net.Optional(net.Mystery(net.Optional(net.input(3, 3)), domain="acme")))
    with pytest.raises(tw.TilewrightError, match=r"(?s)Optional \(2×.*acme\.Mystery \(1×"):
        tw.from_onnx(model)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda net, x: net.MatMul(x, net.weight(5, 2)), "'MatMul_0'.*cannot be multiplied"),
        (lambda net, x: net.Add(x, "nowhere"), "'nowhere' is used, but nothing defines"),
        (lambda net, x: net.Softmax(x, axis=7), "no axis 7"),
        (lambda net, x: net.Softmax(x, colour="red"), "colour"),
        (lambda net, x: net.Unsqueeze(x, net.input(1, dtype="int64")), "known only at run time"),
        (lambda net, x: net.Neg(net.Add(x, "Neg_1:0")), "'Add_0'.*has a cycle"),
        (lambda net, x: net.Concat(x, net.weight(2, 2), axis=0), "cannot be joined"),
        (lambda net, x: net.ConstantOfShape([2**20, 2**20]), "limits are 64 GiB"),
        (lambda net, x: net.Reshape(x, [12] + [1] * 20), "16 dimensions"),
        (lambda net, x: net.Cast(x, to=onnx.TensorProto.STRING), "strings are not supported"),
    ],
)
def test_a_faulty_node_is_named(node, message):
    net = Net()
    with pytest.raises(tw.TilewrightError, match=message):
        tw.from_onnx(net.model(node(net, net.input(3, 4))))


def test_external_weights_are_read_and_hashed(tmp_path):
    path, data = save_with_external_weights(tmp_path / "model")
    module, inputs = tw.from_onnx(path), feeds(mlp())
    assert_close(tw.build(module).run(inputs), onnxruntime_outputs(mlp(), inputs))
    data.write_bytes(data.read_bytes()[::-1])
    assert tw.from_onnx(path).source.digest != module.source.digest


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "bool"])
def test_external_weights_of_narrow_types_are_read(dtype):
    net, weight = Net(), np.array([[0, 1], [1, 1]], numpy_type(dtype))
    model = net.model(net.Add(net.Cast(weight, to=1), net.input()))
    onnx.save(model, "m.onnx", save_as_external_data=True, size_threshold=0)
    assert tw.build(tw.from_onnx("m.onnx"))(np.float32(2))[0].tolist() == [[2, 3], [3, 3]]


def test_a_model_linked_from_a_download_cache_loads(tmp_path):
    files = save_with_external_weights(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for file in files:
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert (
        tw.from_onnx(tmp_path / "snapshot/m.onnx").source.digest
        == tw.from_onnx(files[0]).source.digest
    )


def test_faulty_external_weights_are_refused(tmp_path):
    path, data = save_with_external_weights(tmp_path / "model")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(tw.TilewrightError, match="too short"):
        tw.from_onnx(path)
    data.rename(tmp_path / "m.data")
    with pytest.raises(tw.TilewrightError, match="is missing"):
        tw.from_onnx(path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(tw.TilewrightError, match="outside the model's folder"):
        tw.from_onnx(path)


def test_an_open_leading_dimension_becomes_one_with_a_note(caplog):
    with caplog.at_level(logging.INFO, "tilewright"):
        assert input_shapes(tw.from_onnx(encoder("batch", "seq"), dims={"seq": 9})) == [[1, 9]] * 2
    assert "--dim batch=1" in caplog.text


def test_one_shape_settles_the_dimensions_that_inputs_share():
    assert (
        input_shapes(tw.from_onnx(encoder("batch", "seq"), shapes={"ids": (2, 5)})) == [[2, 5]] * 2
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"sq": 4}}, "no open dimension 'sq'. Did you mean 'seq'"),
        ({"shapes": {"id": (1, 4)}}, "no input 'id'. Did you mean 'ids'"),
        ({"shapes": {"ids": (4,)}}, "does not fit"),
        ({"shapes": {"ids": (1, 4)}, "dims": {"seq": 5}}, "does not fit"),
        ({"dims": {"seq": (9, 2)}}, "from low to high"),
        ({"dims": {"seq": "long"}}, "'long', which has no size"),
    ],
)
def test_faulty_sizes_are_refused_with_a_remedy(options, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.from_onnx(encoder("batch", "seq"), **options)


def test_a_large_fill_is_computed_by_a_kernel_and_not_stored():
    net = Net()
    built = tw.build(tw.from_onnx(net.model(net.Add(net.ConstantOfShape([2**30]), net.input()))))
    assert manifest_of(built).weight_bytes < 1000


def test_mutated_files_are_built_or_refused(tmp_path):
    tw.build(tw.from_onnx(fuzzing.specimen())).save("good.tw")
    # Mutations that the first check refuses, or that change nothing, would test little.
    assert 4 <= sum(fuzzing.try_model(seed, tmp_path) for seed in range(40)) <= 20
    for seed in range(40):
        fuzzing.try_artifact(seed, (tmp_path / "good.tw").read_bytes(), tmp_path)

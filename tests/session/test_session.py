"""`InferenceSession` acts as ONNX Runtime's class does."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests import networks
from tests.networks import Net, assert_close, feeds, onnxruntime_outputs
from tilewright.compiler.compilation import Compilation
from tilewright.runtime.model import manifest_of


def small(rows="n", batch="b"):
    net = Net()
    x = net.Add(net.input(batch, rows, 8), net.input(batch, rows, 1))
    model = net.model(net.linear(x, 8, 5), net.Neg(x))
    onnx.helper.set_model_props(model, {"labels": "é\nb"})
    return model


def agrees(session, model, inputs):
    assert_close(session.run(None, inputs), onnxruntime_outputs(model, inputs))


def test_it_describes_a_model_as_onnx_runtime_does_from_a_path_bytes_or_a_build():
    onnx.save(model := small(rows=None), "m é.onnx")
    tw.build(tw.from_onnx(small(), dims={"b": (1, 4), "n": 3})).save("m.tw")
    theirs = onnxruntime.InferenceSession("m é.onnx")

    def described(args):
        return [(arg.name, arg.type, arg.shape) for arg in args]

    for given in ("m é.onnx", Path("m é.onnx"), model.SerializeToString()):
        ours = tw.InferenceSession(
            given, providers=["CUDAExecutionProvider"], provider_options=[{}]
        )
        assert described(ours.get_inputs()) == described(theirs.get_inputs())
        assert [x[:2] for x in described(ours.get_outputs())] == [
            x[:2] for x in described(theirs.get_outputs())
        ]
        assert ours.get_providers() == ["CPUExecutionProvider"]
    for given in ("m.tw", Path("m.tw").read_bytes()):
        ours = tw.InferenceSession(given)
        assert described(ours.get_inputs())[0] == ("x", "tensor(float)", ["b", 3, 8])
        assert (
            ours.get_modelmeta().custom_metadata_map == theirs.get_modelmeta().custom_metadata_map
        )
        agrees(ours, small(), feeds(small(), b=2, n=3))


def test_it_finds_the_size_behind_a_name_that_an_exporter_made_up():
    net = Net()
    model = net.model(net.linear(net.input("b", 8), 8, 5))
    made_up = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, ["b", "Add_dim_1"])
    model.graph.output[0].type.CopyFrom(made_up)
    for runtime in tw, onnxruntime:
        assert runtime.InferenceSession(model.SerializeToString()).get_outputs()[0].shape == [
            "b",
            5,
        ]


def test_one_build_serves_new_sizes_within_what_the_model_can_take(compiled):
    session = tw.InferenceSession((model := networks.encoder("b", "n")).SerializeToString())
    for batch, tokens in ((1, 9), (17, 1), (3, 64)):
        agrees(session, model, feeds(model, b=batch, n=tokens))
    assert [manifest_of(each).dims for each in compiled] == [{"b": [1, 1024], "n": [1, 64]}]


def test_sizes_that_a_build_cannot_take_get_another(compiled):
    session = tw.InferenceSession((model := small()).SerializeToString())
    usual, broadcast = (
        feeds(model, b=2, n=3),
        feeds(model, b=2, n=3) | {"y": np.ones((1, 3, 1), "f")},
    )
    for inputs in (usual, broadcast, usual, feeds(model, b=0, n=2), feeds(model, b=1, n=9000)):
        agrees(session, model, inputs)
    assert len(compiled) == 4


def test_it_takes_the_feeds_and_options_that_onnx_runtime_takes(compiled):
    net = Net()
    x, scale, rate = net.input("n", 2), net.input(2, name="scale"), net.input(dtype="int64")
    model = net.model(first := net.Mul(x, scale), second := net.Add(rate, 1))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2, 3]), "scale"))
    for options in (onnxruntime.SessionOptions(), tw.SessionOptions()):
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 3, False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = tw.InferenceSession(model.SerializeToString(), options)
        found = session.run([second, first], {"x": [[1, 2]], "z": 4})
        assert (found[0].tolist(), found[1].tolist(), compiled[-1].threads) == (5, [[2, 6]], 3)
    assert [arg.name for arg in session.get_overridable_initializers()] == ["scale"]
    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((1, 2), "float32"))
    assert session.run([first], {"x": value, "z": np.int64(0), "scale": [7, 8]})[0].tolist() == [
        [7, 8]
    ]
    wrong = {
        "no output 'out'": (["out"], {}),
        "missing: 'z'": (None, {"x": [[1, 2]]}),
        "must be float32": (None, {"x": np.ones((1, 2)), "z": 0}),
        "must have the shape": (None, {"x": [1, 2], "z": 0}),
        "equal lengths": (None, {"x": [[1], [2, 3]], "z": 0}),
    }
    for problem, args in wrong.items():
        with pytest.raises(tw.TilewrightError, match=problem):
            session.run(*args)
    assert len(compiled) == 2


def test_threads_share_one_compilation_and_are_served_during_the_next(compiled, monkeypatch):
    session = tw.InferenceSession((model := small()).SerializeToString())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: agrees(session, model, feeds(model, b=1, n=n)), range(1, 9)))
        assert len(compiled) == 1
        began, go_on, build = threading.Event(), threading.Event(), Compilation.build
        waiting = lambda *a, **k: began.set() or (go_on.wait(60) and build(*a, **k))  # noqa: E731
        monkeypatch.setattr(Compilation, "build", waiting)
        slow = pool.submit(agrees, session, model, feeds(model, b=1, n=9000))
        assert began.wait(60)
        agrees(session, model, feeds(model, b=2, n=5))
        go_on.set()
        slow.result()


def test_the_sizes_that_were_tuned_are_built_from_their_records(compiled):
    onnx.save(model := small(), "m.onnx")
    tw.tune(tw.from_onnx("m.onnx", dims={"b": 1, "n": 6}), trials=3)
    compiled.clear()
    session = tw.InferenceSession("m.onnx")
    for rows in (5, 6, 7):
        agrees(session, model, feeds(model, b=1, n=rows))
    assert [all(k.tuned for k in manifest_of(each).kernels) for each in compiled] == [False, True]


SECOND_PROCESS = """
import sys, tilewright as tw
(y, _) = tw.InferenceSession("m.onnx").run(None, {"x": [[[1] * 8]], "y": [[[0]]]})
print(y.sum(), "onnx" in sys.modules)
"""


def test_a_second_process_starts_from_the_cache_until_the_weights_change(monkeypatch, tmp_path):
    def start():
        total, compiles = subprocess.check_output([sys.executable, "-c", SECOND_PROCESS]).split()
        return float(total), compiles == b"True"

    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    onnx.save(small(), "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    total, _ = start()
    assert start() == (total, False)
    (build,) = Path("cache/builds").iterdir()
    build.write_bytes(build.read_bytes()[:-9])
    assert start() == (total, True)
    (2 * np.fromfile("w", "float32")).tofile("w")
    assert start() == (pytest.approx(2 * total), True)


def test_an_unsupported_model_fails_as_the_session_opens():
    net = Net()
    with pytest.raises(tw.TilewrightError, match="Unheard"):
        tw.InferenceSession(net.model(net.Unheard(net.input(1))).SerializeToString())
    with pytest.raises(tw.TilewrightError, match="Check the path"):
        tw.InferenceSession("absent.onnx")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_model_and_a_session_go_to_worker_processes(method):
    model, inputs = tw.build(tw.from_onnx(networks.mlp()), threads=2), feeds(networks.mlp())
    expected = model.run(inputs)
    model.save("m.tw")
    session = tw.InferenceSession("m.tw")
    with multiprocessing.get_context(method).Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(model.run, [inputs]), expected)
        np.testing.assert_array_equal(pool.apply(session.run, [None, inputs]), expected)

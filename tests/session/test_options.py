"""An option that would change the result is honoured or refused, be it ours or ONNX Runtime's."""

import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from tests.session.products import assert_multiplies_by, product, saved, weights

OLD, NEW = weights(0), weights(1)
DATA = product(OLD).SerializeToString()
wrapped = onnxruntime.OrtValue.ortvalue_from_numpy


@pytest.fixture(params=[tw, onnxruntime], ids=["ours", "theirs"])
def options(request):
    return request.param.SessionOptions()


def test_an_added_initializer_replaces_a_weight_as_it_was_at_the_opening(options):
    assert_multiplies_by(tw.InferenceSession(DATA, options), OLD)
    value, unused = wrapped(w := NEW.copy()), wrapped(OLD)
    options.add_initializer("w", value)
    options.add_initializer("of another model", unused)
    session = tw.InferenceSession(DATA, options)
    w[:] = 0
    assert_multiplies_by(pickle.loads(pickle.dumps(session)), NEW)
    with pytest.raises(tw.TilewrightError, match="same type and shape"):
        tw.InferenceSession(product(weights(0, 8)).SerializeToString(), options)


@pytest.mark.parametrize(
    ("method", "args"),
    [
        ("add_external_initializers", (["w"], [wrapped(NEW)])),
        ("add_external_initializers_from_files_in_memory", (["m.data"], [NEW], [NEW.nbytes])),
    ],
)
def test_external_initializers_are_honoured_if_they_can_be_read(options, method, args):
    path = saved("a", product(OLD))
    getattr(options, method)(*args)
    if isinstance(options, tw.SessionOptions):
        assert_multiplies_by(tw.InferenceSession(path, options), NEW)
        assert_multiplies_by(tw.InferenceSession(Path(path).read_bytes(), options), NEW)
    else:
        with pytest.raises(tw.TilewrightError, match=method):
            tw.InferenceSession(path, options)


def test_a_config_entry_names_the_folder_of_the_weights(options):
    path, _ = saved("a", product(OLD)), saved("b", product(NEW))
    assert_multiplies_by(tw.InferenceSession(path, options), OLD)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "b")
    for model in (path, Path(path).read_bytes()):
        assert_multiplies_by(tw.InferenceSession(model, options), NEW)


@pytest.mark.parametrize(("kind", "key"), [("name", "n"), ("denotation", "DATA_BATCH")])
def test_an_override_fixes_a_dimension(options, kind, key):
    getattr(options, f"add_free_dimension_override_by_{kind}")(key, 2)
    session = tw.InferenceSession(DATA, options)
    assert [x.shape for x in (*session.get_inputs(), *session.get_outputs())] == [[2, 32], [2, 16]]
    assert_multiplies_by(session, OLD)
    with pytest.raises(tw.TilewrightError, match="must have the shape"):
        assert_multiplies_by(session, OLD, rows=3)


@pytest.mark.parametrize(
    "key", ["session.set_denormal_as_zero", "optimization.enable_gelu_approximation"]
)
def test_an_entry_that_changes_the_arithmetic_is_refused(options, key):
    options.add_session_config_entry(key, "0")
    tw.InferenceSession(DATA, options)
    options.add_session_config_entry(key, "1")
    with pytest.raises(tw.TilewrightError, match=key):
        tw.InferenceSession(DATA, options)


def test_reading_their_options_leaves_no_trace(monkeypatch, capfd):
    path, options = saved("a", product(OLD)), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.enable_profiling = "optimized.onnx", True
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    monkeypatch.setattr(onnxruntime, "InferenceSession", tw.InferenceSession)
    assert tw.InferenceSession(path, options).get_session_options() is options
    assert (options.optimized_model_filepath, options.enable_profiling) == ("optimized.onnx", True)
    assert [each.name for each in Path().iterdir()] == ["a"] and not capfd.readouterr().err


def test_the_weights_of_a_built_model_cannot_be_replaced():
    tw.build(tw.from_onnx(product(OLD), dims={"n": 2})).save("m.tw")
    assert_multiplies_by(tw.InferenceSession("m.tw", onnxruntime.SessionOptions()), OLD)
    (options := tw.SessionOptions()).add_initializer("w", NEW)
    with pytest.raises(tw.TilewrightError, match="add_initializer"):
        tw.InferenceSession("m.tw", options)


def test_a_keyword_of_build_is_refused_and_those_of_onnx_runtime_are_not():
    tw.InferenceSession(DATA, disabled_optimizers=["ConstantFolding"], enable_fallback=0)
    with pytest.raises(tw.TilewrightError, match="no math="):
        tw.InferenceSession(DATA, math="strict")


def test_providers_in_the_place_of_the_options_are_refused():
    with pytest.raises(tw.TilewrightError, match="providers="):
        tw.InferenceSession(DATA, ["CPUExecutionProvider"])


def test_run_options_that_would_change_the_result_are_refused():
    session, feeds = tw.InferenceSession(DATA), {"x": np.ones((1, 32), "float32")}
    session.run(None, feeds, options := onnxruntime.RunOptions())
    options.terminate = True
    with pytest.raises(tw.TilewrightError, match="terminate"):
        session.run(None, feeds, options)
    file, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    file.set_parameters({"w": wrapped(NEW)})
    file.export_adapter("a.onnx_adapter")
    adapter.Load("a.onnx_adapter")
    (options := onnxruntime.RunOptions()).add_active_adapter(adapter)
    with pytest.raises(tw.TilewrightError, match="add_active_adapter"):
        session.run(None, feeds, options)


class Labelled(tw.InferenceSession):
    def __init__(self, label, path):
        super().__init__(path, onnxruntime.SessionOptions())
        self.label, self.path = label, path


class Reopened(Labelled):
    def __getstate__(self):
        return {"path": self.path}

    def __setstate__(self, state):
        self.__init__("reopened", state["path"])


@pytest.mark.parametrize(("kind", "label"), [(Labelled, "first"), (Reopened, "reopened")])
def test_a_subclass_pickles_as_itself_and_in_its_own_way(kind, label):
    session = pickle.loads(pickle.dumps(kind("first", saved("a", product(OLD)))))
    assert (type(session), session.label) == (kind, label)
    assert_multiplies_by(session, OLD)


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_new_options_read_back_onnx_runtimes_defaults(kind):
    ours, theirs = getattr(tw, kind)(), getattr(onnxruntime, kind)()
    names = [n for n in dir(theirs) if n[0] != "_" and not callable(getattr(theirs, n))]
    assert names
    for name in names:
        assert getattr(ours, name) == getattr(value := getattr(theirs, name), "value", value), name

"""`patch_onnxruntime` makes a library's sessions ours, except those that we cannot run."""

import copy
import multiprocessing
import pickle
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession, IOBinding
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

import tilewright as tw
from tests import decoders, networks
from tests.networks import Net, assert_close
from tests.runtimes import plain_outputs
from tests.session.products import assert_multiplies_by, product, saved, weights
from tilewright.compiler.compilation import Compilation
from tilewright.runtime.model import manifest_of

pytestmark = pytest.mark.filterwarnings("error::tilewright.TilewrightWarning")
W = weights(0)
MODEL = product(W).SerializeToString()


class Reopening(InferenceSession):
    """A library's subclass, which pickles only its path."""

    def __init__(self, path):
        super().__init__(path, providers=["AzureExecutionProvider", "CPUExecutionProvider"])
        self.path, self.runs = path, 0

    def run(self, *args):
        self.runs += 1
        return super().run(*args)

    def __getstate__(self):
        return self.path

    def __setstate__(self, path):
        self.__init__(path)


def is_ours(session):
    return isinstance(session, tw.InferenceSession)


@pytest.fixture
def patched():
    with tw.patch_onnxruntime():
        yield


@pytest.fixture
def break_compiler(monkeypatch):
    return lambda: monkeypatch.setattr(Compilation, "build", lambda *a, **k: 1 / 0)


def test_every_reference_and_subclass_is_patched_until_the_end_of_the_block(compiled):
    onnx.save(product(W), "m.onnx")
    earlier = InferenceSession("m.onnx")
    with tw.patch_onnxruntime():

        class Later(onnxruntime.InferenceSession):
            pass

        kinds = InferenceSession, Reopening, Later
        sessions = [kind("m.onnx") for kind in kinds]
    for kind, session in zip(kinds, sessions, strict=True):
        assert is_ours(session) and isinstance(session, kind) and not is_ours(kind("m.onnx"))
        assert_multiplies_by(session, W)
        for name in "_model_path", "_model_bytes", "_providers", "_provider_options":
            assert getattr(session, name) == getattr(earlier, name)
        assert isinstance(session.get_session_options(), onnxruntime.SessionOptions)
        assert not hasattr(session, "_unheard")
    assert (len(compiled), sessions[1].runs, is_ours(earlier)) == (1, 1, False)


def test_the_last_patch_holds_in_all_threads_and_each_is_undone_alone():
    def padding():
        with ThreadPoolExecutor(1) as pool:
            session = pool.submit(InferenceSession, MODEL).result()
        return session._runner.builds.source.reads.padding if is_ours(session) else "theirs"

    outer = tw.patch_onnxruntime()
    with pytest.raises(KeyError), tw.patch_onnxruntime("x"):
        assert padding() == "x"
        raise KeyError
    assert padding() is None
    with tw.patch_onnxruntime("x"):
        outer.undo()
        assert padding() == "x"
    assert padding() == "theirs"
    with pytest.raises(tw.TilewrightError, match="name of an input"):
        tw.patch_onnxruntime(True)


def test_another_wrapper_of_the_constructor_sees_only_the_librarys_sessions(patched, monkeypatch):
    seen, construct = [], InferenceSession.__init__
    monkeypatch.setattr(InferenceSession, "__init__", lambda *a: seen.append(construct(*a)))
    assert is_ours(InferenceSession(MODEL)) and len(seen) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_copy_stays_ours_without_the_patch_and_a_fork_keeps_the_patch():
    onnx.save(product(W), "m.onnx")
    with tw.patch_onnxruntime():
        sessions = InferenceSession("m.onnx"), Reopening("m.onnx")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert is_ours(pool.apply(InferenceSession, ["m.onnx"]))
    for session in sessions:
        for twin in pickle.loads(pickle.dumps(session)), copy.deepcopy(session):
            assert type(twin) is type(session)
            assert_multiplies_by(twin, W)


def test_a_library_makes_its_own_binding_even_after_the_block():
    with tw.patch_onnxruntime():
        session = InferenceSession(MODEL)
    x = np.ones((2, 32), "float32")
    for binding in IOBinding(session), session.io_binding():
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        (y,) = binding.get_outputs()
        assert isinstance(y, onnxruntime.OrtValue) and isinstance(binding, IOBinding)
        assert_close([y.numpy()], [x @ W])
    assert is_ours(session)


def test_padding_is_only_for_models_that_have_such_a_mask():
    net, encoder = Net(), networks.encoder("b", "n")
    square = net.model(net.Neg(net.input(1, 2, 2, name="mask")))
    with tw.patch_onnxruntime(padding="mask"):
        padded, other = (InferenceSession(m.SerializeToString()) for m in (encoder, square))
        assert_multiplies_by(InferenceSession(MODEL), W)
    inputs = {"ids": np.array([[5, 7, 9], [0, 5, 2]]), "mask": np.array([[1, 1, 0], [0, 1, 1]])}
    (states,) = plain_outputs(encoder, inputs)
    assert_close(padded.run(None, inputs), [states * np.float32(inputs["mask"][..., None])])
    assert other.run(None, {"mask": np.ones((1, 2, 2), "float32")})[0].sum() == -4


def test_a_decoder_that_is_fed_its_cache_is_built_for_steps_and_takes_padded_prompts(compiled):
    model = decoders.decoder(has_mask=True, trained_in="bfloat16")
    with tw.patch_onnxruntime(padding="attention_mask"):
        ours = InferenceSession(model.SerializeToString())
    names, steps = [x.name for x in ours.get_inputs() if "past" in x.name], []
    for session in ours, InferenceSession(model.SerializeToString()):
        ids, mask = np.array([[0, 0, 3], [4, 5, 6]]), np.array([[0, 0, 1], [1, 1, 1]])
        past = [np.zeros((2, 2, 0, decoders.DEPTH), "float32")] * len(names)
        for _ in range(3):
            feed = {"input_ids": ids, "attention_mask": mask} | dict(zip(names, past, strict=True))
            logits, *past = session.run(None, feed)
            steps.append(logits[:, -1])
            ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    assert_close(steps[:3], steps[3:])
    (manifest,) = map(manifest_of, compiled)
    assert any(".few" in kernel.name for kernel in manifest.kernels)
    assert manifest.weight_bytes < 0.6 * sum(len(x.raw_data) for x in model.graph.initializer)


def test_what_we_cannot_open_stays_on_onnx_runtime_with_one_warning(patched):
    def options(**attributes):
        made = onnxruntime.SessionOptions()
        for name, value in attributes.items():
            setattr(made, name, value)
        return made

    net, denormal = Net(), options()
    strings = net.model(net.StringNormalizer(net.input(1, dtype="object"))).SerializeToString()
    denormal.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    cases = {
        "StringNormalizer": [strings],
        "CUDAExecutionProvider": [MODEL, None, [("CUDAExecutionProvider", {})]],
        "enable_gelu_approximation": [MODEL, denormal],
        "optimized_model_filepath": [MODEL, options(optimized_model_filepath="o.onnx")],
    }
    for cause, args in cases.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            session = InferenceSession(*args)
        (warning,) = (each for each in caught if each.category is tw.TilewrightWarning)
        assert cause in str(warning.message) and warning.filename == __file__
        assert type(session) is InferenceSession
    assert_multiplies_by(session, W)
    assert Path("o.onnx").exists()
    with pytest.raises(NoSuchFile):
        InferenceSession("absent.onnx")
    with pytest.raises(tw.TilewrightError, match="StringNormalizer"):
        tw.InferenceSession(strings)


def test_a_later_shape_falls_back_on_the_model_as_it_was_opened(patched, break_compiler):
    session = Reopening(path := saved("model", product(W)))
    held, binding = super(Reopening, session).run, IOBinding(session)
    x, y = np.ones((2, 32), "float32"), np.empty((2, 16), "float32")
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    assert_multiplies_by(session, W)
    shutil.rmtree("model")
    break_compiler()
    with pytest.warns(tw.TilewrightWarning, match="m.onnx stays.*ZeroDivision") as caught:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda rows: assert_multiplies_by(session, W, rows), (5000, 0, 5001)))
        session.run_with_iobinding(binding)
        assert_close([y, *held(None, {"x": x})], [x @ W, x @ W])
    assert (len(caught), type(session), session._model_path) == (1, Reopening, path)


def test_a_bound_run_of_a_pickled_session_falls_back_with_its_replaced_weights(
    patched, break_compiler
):
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(2 * W)
    options.add_initializer("w", value)
    session = pickle.loads(pickle.dumps(InferenceSession(MODEL, options)))
    binding, x = session.io_binding(), np.ones((2, 32), "float32")
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    break_compiler()
    with pytest.warns(tw.TilewrightWarning, match="stays on ONNX Runtime"):
        session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [x @ W * 2])


def test_a_bad_feed_is_an_error_and_no_reason_to_fall_back(patched):
    session = InferenceSession(networks.encoder("b", "n").SerializeToString())
    ones = np.ones((1, 3), "int64")
    wrong = {
        "missing": {"ids": ones},
        "must be int64": {"ids": ones, "mask": np.ones((1, 3))},
        "out of range": {"ids": ones * 99, "mask": ones},
        "broadcast|agree|equal": {"ids": ones, "mask": np.ones((1, 4), "int64")},
    }
    for problem, feed in wrong.items():
        with pytest.raises(tw.TilewrightError, match=problem):
            session.run(None, feed)
    assert is_ours(session)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_falls_back_for_a_gpu_or_for_a_method_that_we_lack(patched):
    (session := InferenceSession(MODEL)).set_providers(["CPUExecutionProvider"])
    binding = IOBinding(session)
    with pytest.warns(tw.TilewrightWarning, match="asks for CUDA"):
        session.set_providers(["CUDAExecutionProvider"])
    binding.bind_output("y")
    assert (type(session), type(binding)) == (InferenceSession, IOBinding)
    assert_multiplies_by(session, W)
    with pytest.warns(tw.TilewrightWarning, match="end_profiling"):
        assert InferenceSession(MODEL).end_profiling() == ""

import gc
import gzip
import os
import platform
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.networks import assert_close, feeds, onnxruntime_outputs
from tests.waiting import wait_until
from tilewright.base.host import usable_cores
from tilewright.runtime.native import addresses

ENCODER = networks.encoder(2, 40)


@pytest.fixture(scope="module")
def model():
    return tw.build(tw.from_onnx(ENCODER), threads=3)


@pytest.fixture
def saved(model):
    model.save("model.tw")
    return Path("model.tw")


def threads_alive():
    gc.collect()
    return set(Path("/proc/self/task").iterdir())


@pytest.mark.parametrize("threads", [None, 1, 7])
def test_a_saved_model_gives_the_same_outputs_on_any_threads(model, saved, threads):
    loaded, inputs = tw.load(saved, threads=threads), feeds(ENCODER)
    assert loaded.threads == (threads or min(3, usable_cores()))
    np.testing.assert_array_equal(loaded(*inputs.values()), model.run(inputs))


def test_loading_needs_no_tool_and_imports_nothing_heavy(saved):
    code = (
        "import sys, numpy, tilewright as tw; ids = numpy.ones((2, 40), 'int64');"
        "tw.load('model.tw')(ids, ids); print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env={"PATH": ""}, capture_output=True, text=True, check=True
    )
    assert not set(done.stdout.split()) & {"onnx", "optuna", "sqlalchemy", "torch", "tilewright.ir"}


def test_strided_and_read_only_inputs_just_work(model):
    inputs = feeds(ENCODER)
    awkward = {
        "ids": np.asfortranarray(inputs["ids"]),
        "mask": np.repeat(inputs["mask"], 2, 1)[:, ::2],
    }
    awkward["ids"].flags.writeable = False
    np.testing.assert_array_equal(model.run(awkward), model.run(inputs))


def test_the_caller_owns_the_outputs(model):
    (first,) = model.run(feeds(ENCODER))
    kept = first.copy()
    model.run(feeds(ENCODER, seed=1))
    np.testing.assert_array_equal(first, kept)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: {"idz": f["ids"], "mask": f["mask"]}, "no input 'idz'. Did you mean 'ids'"),
        (lambda f: {"ids": f["ids"]}, "missing: 'mask'"),
        (lambda f: f | {"ids": f["ids"][:1]}, r"shape \[2, 40\], but has \[1, 40\]"),
        (lambda f: f | {"ids": f["ids"].astype("int32")}, r"astype\('int64'\)"),
        (lambda f: list(f.values()), "dict of arrays"),
        (
            lambda f: f | {"ids": f["ids"] + 10**12},
            "out of range for a dimension of 50, at 'Gather_",
        ),
        (lambda f: f | {"ids": np.full((2, 40), 50)}, "out of range"),
        (lambda f: f | {"ids": np.full((2, 40), -51)}, "out of range"),
    ],
)
def test_a_faulty_feed_is_refused_and_the_model_still_runs(model, change, message):
    inputs = feeds(ENCODER)
    with pytest.raises(tw.TilewrightError, match=message):
        model.run(change(inputs))
    assert_close(model.run(inputs), onnxruntime_outputs(ENCODER, inputs))


def test_free_sizes_must_be_in_range_and_agree():
    model = tw.build(tw.from_onnx(networks.encoder(1, "n"), dims={"n": (2, 9)}))
    with pytest.raises(tw.TilewrightError, match="'n' = 10, outside 2:9"):
        model(*np.ones((2, 1, 10), "int64"))
    with pytest.raises(tw.TilewrightError, match="'n' = 4, where another has 3"):
        model(np.ones((1, 3), "int64"), np.ones((1, 4), "int64"))


def test_each_run_is_checked_and_sized_whatever_ran_before(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.context._MOST_PLANS", 3)
    net = networks.Net()
    proto = net.model(net.Neg(net.input("n", 2)))
    model = tw.build(tw.from_onnx(proto, dims={"n": (0, 9)}))
    session = tw.InferenceSession(proto.SerializeToString())
    for run in (model.run, lambda feeds: session.run(None, feeds)):
        for n in (3, 5, 3, 1, 9, 5, 2, 3):
            x = np.arange(2 * n, dtype=np.float32).reshape(n, 2)
            unaligned = np.frombuffer(bytearray(1) + x.tobytes(), x.dtype, offset=1).reshape(n, 2)
            for same in (x, np.asfortranarray(x), unaligned, x.view(np.matrix), memoryview(x)):
                np.testing.assert_array_equal(run({"x": same})[0], -x)
            for wrong in (x.view(np.int32), x.astype(">f4"), x.ravel(), x[:, :1], None):
                with pytest.raises(tw.TilewrightError, match="'x' must"):
                    run({"x": wrong})


def test_large_outputs_outlive_the_model_and_later_runs():
    net = networks.Net()
    x = net.input(40_000)
    proto = net.model(net.Neg(x), net.NonZero(x))
    model = tw.build(tw.from_onnx(proto))
    given = [np.float32(np.arange(40_000) % n == 0) for n in (1, 2, 3, 1000)]
    results = [model(x) for x in given]
    del model
    for x, (negated, places) in zip(given, results, strict=True):
        assert negated.ctypes.data % 64 == 0
        assert negated.flags.carray and places.flags.carray
        np.testing.assert_array_equal(negated, -x)
        np.testing.assert_array_equal(places, np.nonzero(x))


def test_an_output_s_memory_is_used_again_only_after_its_last_view():
    net = networks.Net()
    model = tw.build(tw.from_onnx(net.model(net.Neg(net.input(200, 200)))))
    x = np.ones((200, 200), np.float32)
    (y,) = model(x)
    address, row = y.ctypes.data, y[3]
    del y
    (other,) = model(2 * x)
    np.testing.assert_array_equal(row, -1)
    del row
    assert model(3 * x)[0].ctypes.data == address
    np.testing.assert_array_equal(other, -2)


def test_an_array_s_address_is_the_one_that_numpy_gives():
    whole = np.zeros((4, 6), np.int16)
    arrays = [whole, whole[1:, 2:], whole[::-1], np.zeros(0), np.frombuffer(b"ab", np.uint8)]
    assert addresses([*arrays, None]) == [*(x.ctypes.data for x in arrays), 0]


def test_any_damage_to_the_file_is_found(saved):
    data, random = saved.read_bytes(), np.random.default_rng(0)
    places = [*range(80), *random.integers(len(data), size=120)]
    flipped = (data[:n] + bytes([data[n] ^ 0x10]) + data[n + 1 :] for n in places)
    for damaged in (*flipped, b"", data[:50], data[:-1], data + b"\0"):
        saved.write_bytes(damaged)
        with pytest.raises(tw.TilewrightError, match=r"damaged|not a built model|Upgrade"):
            tw.load(saved)


def test_a_file_of_a_newer_format_says_so(saved):
    data = saved.read_bytes()
    saved.write_bytes(data[:12] + struct.pack("<I", 99) + data[16:])
    with pytest.raises(tw.TilewrightError, match=r"format 99.*Upgrade"):
        tw.load(saved)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")
def test_a_file_of_format_1_runs_and_can_be_saved_again():
    """It was built by the last commit that wrote that format."""
    packed = Path(__file__).with_name("format1.tw.gz").read_bytes()
    Path("old.tw").write_bytes(gzip.decompress(packed))
    tw.load("old.tw").save("new.tw")
    x = np.linspace(-1, 1, 16, dtype="float32").reshape(2, 8)
    powers = np.exp(x * np.arange(8))
    for name in ("old.tw", "new.tw"):
        np.testing.assert_allclose(tw.load(name)(x)[0], powers / powers.sum(1)[:, None], rtol=1e-5)


def test_a_failed_save_leaves_the_old_file_and_no_draft(model, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    Path("model.tw").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tw.TilewrightError, match="No space left"):
        model.save("model.tw")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("model.tw", "old")]


def test_runs_from_many_threads_do_not_disturb_one_another(model):
    inputs = [feeds(ENCODER, seed) for seed in range(6)]
    expected = list(map(model.run, inputs))
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(model.run, inputs * 40)), expected * 40)


def test_a_forked_child_can_run_the_model(model):
    inputs = feeds(ENCODER)
    expected = model.run(inputs)
    if (child := os.fork()) == 0:
        os._exit(int(not np.array_equal(model.run(inputs), expected)))
    assert os.waitpid(child, 0)[1] == 0


def test_models_share_threads_that_sleep_when_idle_and_end_on_closing(saved):
    before = threads_alive()
    with tw.load(saved, threads=5) as model, tw.load(saved, threads=5) as other:
        model.run(feeds(ENCODER))
        other.run(feeds(ENCODER))
        workers = threads_alive() - before
        assert len(workers) == 4
        wait_until(
            lambda: all((w / "stat").read_text().rpartition(") ")[2][0] == "S" for w in workers)
        )
    wait_until(lambda: not workers & threads_alive())

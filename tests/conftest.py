import gc
import os
import signal
import sys
import time

import onnx
import pytest
import threadpoolctl
from hypothesis import settings

from tests import clock, forking, networks
from tilewright.base import workers
from tilewright.bench import timing

# Without bytecode, each process that a test starts would compile all of Tilewright again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TILEWRIGHT_CHECKED", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
REAL_PYTHON = workers._python
gc.set_threshold(1_000_000)  # until the tests are collected: importing makes little garbage


def pytest_collection_finish():
    """Keep the collector from walking all of torch and onnx again and again.

    Young objects are still collected often, which is cheapest while they are in the CPU's cache.
    """
    gc.freeze()
    gc.set_threshold(1000, 10, 100)


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """Idle BLAS threads spin, on cores that the tests of other processes need."""
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


@pytest.fixture(autouse=True, scope="session")
def kernel_cache(tmp_path_factory, worker_id):
    """It starts empty, and all the processes of one run share it."""
    own = tmp_path_factory.getbasetemp()
    os.environ["TILEWRIGHT_CACHE"] = str((own if worker_id == "master" else own.parent) / "cache")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILEWRIGHT_DB", raising=False)


@pytest.fixture(autouse=True, scope="session")
def shortcuts():
    """Timing loops are short, and workers are forks that have nothing to import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "time", clock.HURRIED)
        patch.setattr(workers, "_python", forking.python)
        yield


@pytest.fixture
def no_shortcuts(monkeypatch):
    """Timing loops take their full time, and workers start as they do for users."""
    monkeypatch.setattr(timing, "time", time)
    monkeypatch.setattr(workers, "_python", REAL_PYTHON)


@pytest.fixture
def stopped_clock(monkeypatch):
    """No timing loop runs out of time, so made-up times give the same result on a busy machine."""
    monkeypatch.setattr(clock.HURRIED, "monotonic", lambda: 0)


@pytest.fixture(autouse=True)
def failed_checks():
    """Counts the kernels that fail a check of their own. Any of them fails the test."""
    failures = []
    before = signal.signal(signal.SIGTRAP, lambda *_: failures.append(True))
    yield failures
    signal.signal(signal.SIGTRAP, before)
    assert not failures, "A kernel failed one of its own checks; see its line on stderr."


@pytest.fixture
def unchecked(monkeypatch):
    """Kernels are compiled as users get them."""
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "0")


@pytest.fixture
def mlp_file(tmp_path):
    onnx.save(networks.mlp(), tmp_path / "mlp.onnx")
    return tmp_path / "mlp.onnx"

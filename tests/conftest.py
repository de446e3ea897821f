import gc
import os

import onnx
import pytest
from hypothesis import settings

from tests import networks

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Keep the collector from walking all of torch and onnx again and again."""
    gc.freeze()
    gc.set_threshold(20000)


@pytest.fixture(autouse=True, scope="session")
def kernel_cache(tmp_path_factory, worker_id):
    """It starts empty, and all the processes of one run share it."""
    own = tmp_path_factory.getbasetemp()
    os.environ["TILEWRIGHT_CACHE"] = str((own if worker_id == "master" else own.parent) / "cache")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILEWRIGHT_DB", raising=False)


@pytest.fixture
def mlp_file(tmp_path):
    onnx.save(networks.mlp(), tmp_path / "mlp.onnx")
    return tmp_path / "mlp.onnx"

import os

import onnx
import pytest
from hypothesis import settings

from tests import networks

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILEWRIGHT_DB", raising=False)


@pytest.fixture
def mlp_file(tmp_path):
    onnx.save(networks.mlp(), tmp_path / "mlp.onnx")
    return tmp_path / "mlp.onnx"

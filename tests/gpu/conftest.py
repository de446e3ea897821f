import pytest

from tests.gpu.device import IS_REAL, attach


@pytest.fixture
def gpu(monkeypatch):
    """The name of its target."""
    return attach(monkeypatch)


@pytest.fixture
def simulated(gpu):
    if IS_REAL:
        pytest.skip("only the simulator can tell")
    return gpu

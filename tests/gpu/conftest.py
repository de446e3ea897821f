import pytest

import tilewright as tw
from tests.gpu.device import IS_REAL, attach
from tests.networks import Net


@pytest.fixture
def gpu(monkeypatch):
    """Attach the GPU, and return the name of its target."""
    return attach(monkeypatch)


@pytest.fixture
def simulated(gpu):
    if IS_REAL:
        pytest.skip("only the simulator can tell")
    return gpu


@pytest.fixture
def doubling(gpu):
    """Return a build for the GPU that doubles a matrix of 4×8."""
    net = Net()
    return tw.build(tw.from_onnx(net.model(net.Mul(net.input(4, 8), 2.0))), target=gpu)

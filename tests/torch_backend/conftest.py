import pytest
import torch

from tilewright.torch_backend.builds import Builder


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The modules that torch.compile has had built."""
    torch.compiler.reset()
    torch.manual_seed(0)
    made, build = [], Builder.build
    monkeypatch.setattr(Builder, "build", lambda b, r: made.append(r.module()) or build(b, r))
    with torch.no_grad():
        yield made


@pytest.fixture
def loaded(monkeypatch, builds):
    """The builds themselves, compiled or from the cache."""
    made, build = [], Builder.build
    monkeypatch.setattr(Builder, "build", lambda b, r: made.append(build(b, r)) or made[-1])
    return made

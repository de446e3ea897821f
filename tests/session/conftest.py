import pytest

from tilewright.compiler import cache
from tilewright.compiler.compilation import Compilation


@pytest.fixture(autouse=True)
def compiled(monkeypatch, tmp_path):
    """The builds that are compiled. Their cache starts empty, and that of kernels stays."""
    built, build = [], Compilation.build
    monkeypatch.setattr(cache, "_builds", lambda: tmp_path / "builds")
    monkeypatch.setattr(
        Compilation, "build", lambda *a, **k: built.append(build(*a, **k)) or built[-1]
    )
    return built

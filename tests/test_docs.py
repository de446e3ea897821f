import re
import runpy
from pathlib import Path

import onnx
import pytest

from tests import networks
from tilewright.config import read_options
from tilewright.frontend import custom

DOCS = Path(__file__).parents[1] / "docs"


def blocks(language, page="usage.md"):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())


@pytest.mark.parametrize("page", [p.name for p in sorted(DOCS.glob("*.md")) if blocks("python", p)])
def test_the_code_on_a_page_runs_from_top_to_bottom(page, monkeypatch):
    for table in ("ONNX", "TORCH"):
        monkeypatch.setattr(custom, table, {})
    onnx.save(networks.encoder("batch_size", "sequence_length"), "model.onnx")
    Path("page.py").write_text("\n".join(blocks("python", page)))
    runpy.run_path("page.py")


def test_the_example_config_is_valid():
    Path("a.toml").write_text(*blocks("toml"))
    assert read_options(Path("a.toml")).dims["sequence_length"] == [1, 512]


def test_the_page_of_operators_is_what_the_code_gives():
    written = runpy.run_path(str(DOCS / "operators.py"))["page"]()
    assert (DOCS / "operators.md").read_text() == written, "run: python docs/operators.py"

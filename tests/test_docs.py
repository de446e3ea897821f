import re
import runpy
from pathlib import Path

import onnx
import pytest

from tests import networks
from tests.commands import run
from tilewright.frontend import custom
from tilewright.options.config import read_options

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


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="the page is of a later onnx")
def test_the_page_of_operators_is_what_the_code_gives():
    written = runpy.run_path(str(DOCS / "operators.py"))["page"]()
    assert (DOCS / "operators.md").read_text() == written, "run: python docs/operators.py"


def test_the_walkthrough_shows_what_the_commands_print(unchecked):
    Path("model.py").write_text(blocks("python", "walkthrough.md")[0])
    runpy.run_path("model.py")
    shown = blocks("console", "walkthrough.md")
    assert shown
    for block in shown:
        line, _, excerpt = block.removeprefix("$ ").partition("\n")
        printed = " ".join(run(line).stdout.split())
        # A "..." that stands alone skips lines, and one within a line skips the rest of an operand.
        parts = re.split(r"(?m)^\.\.\.$", excerpt)
        words = (["[^ ].{0,40}?" if w == "..." else re.escape(w) for w in p.split()] for p in parts)
        assert re.fullmatch(".*".join(map(" ".join, words)), printed), line


def test_the_files_that_contributors_are_sent_to_exist():
    for page in ("walkthrough.md", "architecture.md"):
        for name in re.findall(r"`(\w+/[\w/]+\.(?:py|ll|h))`", (DOCS / page).read_text()):
            found = (root / name for root in (DOCS.parent, DOCS.parent / "tilewright"))
            assert any(path.exists() for path in found) or "merge_relus" in name, name

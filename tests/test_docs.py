import re
from pathlib import Path

import onnx
import pytest

from tests import networks
from tilewright.config import read_options
from tilewright.frontend.onnx.operators import TRANSLATIONS

DOCS = Path(__file__).parents[1] / "docs"


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / "usage.md").read_text())


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.splitlines()[-1][:24])
def test_an_example_runs(code):
    onnx.save(networks.encoder("batch_size", "sequence_length"), "model.onnx")
    exec(code, {})


def test_the_example_config_is_valid():
    Path("a.toml").write_text(*blocks("toml"))
    assert read_options(Path("a.toml")).dims["sequence_length"] == [1, 512]


def test_the_page_of_operators_lists_what_is_supported():
    listed = (DOCS / "operators.md").read_text().split("\n\n")[2]
    assert re.findall(r"\w+", listed) == sorted(TRANSLATIONS)

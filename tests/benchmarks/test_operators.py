import re
from pathlib import Path

import numpy as np

from benchmarks.operators.case import Node
from benchmarks.operators.cases import CASES
from benchmarks.operators.measure import mismatch
from tilewright.frontend.onnx.operators import TRANSLATIONS


def test_every_supported_operator_has_a_case():
    page = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    bodies = page.partition("### Through their function bodies")[2].partition("###")[0]
    supported = {*TRANSLATIONS, *re.findall(r"`(\w+)`", bodies)}
    nodes = [x for case in CASES for x in case.walk() if isinstance(x, Node)]
    assert {f"{node.domain}.{node.op}".lstrip(".") for node in nodes} == supported


def test_cases_have_distinct_names():
    assert len({case.name for case in CASES}) == len(CASES)


def test_one_wrong_element_is_a_mismatch():
    right = np.linspace(-1, 1, 10_000, dtype=np.float32)
    assert not mismatch(right + np.float32(5e-5), right, 1e-4)
    for value in (2e-4, np.nan):
        wrong = right.copy()
        wrong[17] += value
        assert mismatch(wrong, right, 1e-4)
    assert mismatch(right.astype(np.float64), right, 1e-4)
    assert mismatch(np.arange(4) + 1, np.arange(4), 1e-4)

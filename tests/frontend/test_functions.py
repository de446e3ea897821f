"""Operators that are defined by the function bodies in the installed onnx."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.ir import evaluate


def test_an_opset_that_onnx_does_not_know_is_refused_only_where_a_body_is_needed(monkeypatch):
    def imported(operator):
        net = Net()
        model = net.model(getattr(net, operator)(net.input(2)))
        model.opset_import[0].version = 23
        return tw.from_onnx(model)

    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 22)
    assert evaluate(imported("Relu"), np.float32([-1, 2]))[0].tolist() == [0, 2]
    with pytest.raises(tw.TilewrightError, match="Softsign of opset 23 needs a later onnx"):
        imported("Softsign")

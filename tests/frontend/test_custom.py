import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import tilewright as tw
from tests.commands import run, run_alone
from tests.networks import Net, assert_close, feeds
from tilewright.frontend import custom
from tilewright.ir import Constant, TensorType, te

PLUGIN = Path(__file__).parents[2] / "examples/custom_ops.py"


@pytest.fixture
def example(monkeypatch):
    for table in ("ONNX", "TORCH"):
        monkeypatch.setattr(custom, table, {})
    return runpy.run_path(str(PLUGIN))


def test_a_plugin_s_operator_is_fused_tuned_and_built():
    net = Net()
    points = net.weight(30, 20)
    model = net.model(net.Sqrt(net.L1Distance(net.input(9, 20), points, domain="example")))
    onnx.save(model, "m.onnx")
    assert "example.L1Distance" in run("tilewright tasks m.onnx", 1).stderr
    assert "no plugin" in run("tilewright tasks m.onnx --plugin nowhere.py", 1).stderr
    Path("n.toml").write_text(f'plugins = ["{PLUGIN}"]\ntrials = 3\n[[model]]\npath = "m.onnx"')
    night = run_alone("tilewright nightly n.toml --json")  # a plugin stays in its process
    assert json.loads(night.stdout)["models"][0]["failed"] == 0
    built = run_alone(f"build --from-db --strict --plugin {PLUGIN} --json")
    assert json.loads(built.stdout)["kernels"] == 1
    x = feeds(model)["x"]
    assert_close(tw.load("model.tw")(x), [abs(x[:, None] - points).sum(-1) ** 0.5])


def test_a_torch_operator_gets_its_attributes(example):
    @torch.library.custom_op("example::gated_mlp", mutates_args=())
    def gated(
        x: torch.Tensor, g: torch.Tensor, u: torch.Tensor, d: torch.Tensor, beta: float = 1.0
    ) -> torch.Tensor:
        return (x @ g * torch.sigmoid(beta * x @ g) * (x @ u)) @ d

    gated.register_fake(lambda x, *_, **__: torch.empty_like(x))

    class Block(torch.nn.Module):
        def forward(self, x):
            return gated(x, *weights, 1.7) + x

    x, weights = torch.randn(5, 16), torch.randn(3, 16, 16).unbind()
    assert_close(tw.build(tw.from_torch(Block().eval(), (x,)))(x), [Block()(x).numpy()])


def test_a_lone_expression_is_a_function(example):
    a, b = np.eye(3, 8, dtype="float32"), np.zeros((5, 8), "float32")
    function = tw.build(tw.from_te(example["l1_distance"], a, Constant(b)))
    np.testing.assert_array_equal(function.run({"a": a})[0], np.ones((3, 5)))


@pytest.mark.parametrize(
    "element",
    [
        lambda x, i: x[i + 1],
        lambda x, i: x[i - 1],
        lambda x, i: te.select(x[i] > 0, x[2 * i], 0),
        lambda x, i: te.reduce("add", [k := te.axis(2)], x[i + k]),
        lambda x, i: te.select(
            te.inside([i], [7]), te.reduce("add", [k := te.axis(2)], x[i + k]), 0
        ),
    ],
)
def test_a_definition_that_reads_out_of_bounds_is_refused(element):
    with pytest.raises(tw.TilewrightError, match="out of bounds"):
        tw.from_te(lambda x: te.compute(x.shape, lambda i: element(x, i)), TensorType((8,)))


def test_an_error_in_a_definition_is_quoted():
    with pytest.raises(tw.TilewrightError, match="'lambda' raised IndexError"):
        tw.from_te(lambda x: x.shape[1], TensorType((8,)))

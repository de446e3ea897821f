"""PyTorch's recurrent layers run as loops."""

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import tilewright as tw
from tilewright.ir import evaluate
from tilewright.ir.graph import While

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def loops(module):
    return sum(isinstance(binding.node, While) for binding in module.main.body.bindings)


def assert_like_eager(found, layer, *inputs):
    with torch.no_grad():
        eager = pytree.tree_leaves(layer(*inputs))
    torch.testing.assert_close(list(map(torch.tensor, found)), eager)


@pytest.mark.parametrize(
    ("kind", "form", "shape", "states"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}, (6, 2, 3), ()),
        (nn.LSTM, {"proj_size": 4, "batch_first": True}, (2, 6, 3), [(1, 2, 4), (1, 2, 5)]),
        (nn.LSTM, {"proj_size": 2, "bias": False, "num_layers": 2}, (6, 3), ()),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}, (6, 2, 3), [(4, 2, 5)]),
        (nn.RNN, {"bias": False, "batch_first": True}, (2, 6, 3), ()),
        (nn.RNN, {"nonlinearity": "relu"}, (6, 3), [(1, 5)]),
    ],
)
def test_each_layer_and_direction_is_one_loop(kind, form, shape, states):
    torch.manual_seed(0)
    layer, first = kind(3, 5, **form).eval(), tuple(map(torch.randn, states))
    inputs = torch.randn(shape), *([first] if len(first) > 1 else first)
    module = tw.from_torch(layer, inputs)
    assert loops(module) == layer.num_layers * (1 + layer.bidirectional)
    found = evaluate(module, *(x.numpy() for x in pytree.tree_leaves(inputs)))
    assert_like_eager(found, layer, *inputs)


def test_the_length_and_the_batch_may_be_free():
    layer = nn.LSTM(3, 20, bidirectional=True, batch_first=True).eval()
    free = [{0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("time", max=200)}]
    built = tw.build(tw.from_torch(layer, (torch.randn(2, 150, 3),), dynamic_shapes=free))
    for x in torch.randn(7, 33, 3), torch.randn(1, 1, 3):
        assert_like_eager(built(x.numpy()), layer, x)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_program_that_is_already_exported_is_not_unrolled():
    layer, x = nn.GRU(3, 5).eval(), torch.randn(4, 2, 3)
    module = tw.from_torch(torch.export.export(layer, (x,)))
    assert loops(module) == 1
    assert_like_eager(evaluate(module, x.numpy()), layer, x)

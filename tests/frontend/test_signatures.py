import pytest

import tilewright as tw
from tests.networks import Net


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        (lambda net, x: net.Relu(x, slope=2), "attribute 'slope' is not supported"),
        (lambda net, x: net.MaxPool(x, kernel_shape=[2], hop=2), "attribute 'hop' is not"),
        (lambda net, x: net.Conv(x), "lacks its input 1"),
        (lambda net, x: net.Gather("", [0]), "lacks its input 0"),
        (lambda net, x: net.Concat(x, x), "lacks its attribute 'axis'"),
        (lambda net, x: net.Softmax(x, x), "has 2 inputs, and can have at most 1"),
        (lambda net, x: net.Slice(x, [0, 0], [1]), "form that is not supported. Check"),
    ],
)
def test_a_malformed_node_is_described_in_the_models_terms(node, problem):
    net = Net()
    with pytest.raises(tw.TilewrightError, match=problem):
        tw.from_onnx(net.model(node(net, net.input(1, 2, 4))))

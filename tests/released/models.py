"""The models that the stored files of a release were made from. A change here orphans those."""

import numpy as np
import torch

from tests import networks
from tests.networks import Net


def selection():
    net = Net()
    x, boxes, scores = net.input(4, 300), net.input(1, 50, 4), net.input(1, 2, 50)
    kept = net.NonMaxSuppression(boxes, scores, [10], np.float32([0.5]))
    distinct = net.Unique(net.Round(x), outputs=4)
    return net.model(*net.TopK(x, [5], outputs=2), *distinct, kept, net.CumSum(x, np.int64(1)))


def resampling():
    net = Net()
    x = net.conv(net.input(1, 3, 12, 12), 3, 8, 3, 3, pads=[1] * 4)
    x = net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="nearest")
    x = net.InstanceNormalization(x, net.weight(8), net.weight(8))
    x = net.ConvTranspose(x, net.weight(8, 4, 2, 2), strides=[2, 2])
    x = net.Resize(x, "", "", [1, 4, 20, 20], mode="linear")
    return net.model(net.AveragePool(x, kernel_shape=[2, 2]), net.ReduceSum(x, [2, 3]))


def quantized():
    net = Net()
    x, scale, zero = net.DynamicQuantizeLinear(net.input(6, 32), outputs=3)
    weights = net.random.integers(-127, 128, (32, 16)).astype("int8")
    y = net.Mul(net.Cast(net.MatMulInteger(x, weights, zero), to=1), scale)
    step = 0.05, np.uint8(128)
    return net.model(net.DequantizeLinear(net.QuantizeLinear(net.Div(y, 100.0), *step), *step))


def masked_attention():
    net = Net(opset=23)
    x = net.input(1, 2, 12, 16)
    mask = net.Greater(net.input(12, 12), -1.0)
    return net.model(net.Attention(x, x, x, mask), net.Attention(x, x, x, is_causal=1))


def halves():
    net = Net()
    x = net.Relu(net.MatMul(net.input(6, 32, dtype="float16"), np.float16(net.weight(32, 24))))
    x = net.LayerNormalization(x, np.float16(net.weight(24)), np.float16(net.weight(24)))
    return net.model(net.Softmax(x))


# Each file's graph, and the sizes of its open dimensions.
ONNX = {
    "mlp": (networks.mlp, {}),
    "cnn": (networks.cnn, {}),
    "encoder": (
        lambda: networks.encoder("batch", "tokens", "both"),
        {"batch": 1, "tokens": "1:64"},
    ),
    "selection": (selection, {}),
    "resampling": (resampling, {}),
    "quantized": (quantized, {}),
    "masked_attention": (masked_attention, {}),
    "halves": (halves, {}),
}


def wide():
    """Its product gains from a narrower type. Weights of few values keep the archive small."""
    net = Net()
    weights = np.float32(net.random.choice([-0.07, 0.03, 0.05], (256, 256)))
    return net.model(net.Relu(net.MatMul(net.input(64, 256), weights)))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = torch.nn.LayerNorm(32), torch.nn.Linear(32, 96)
        self.conv = torch.nn.Conv2d(2, 8, 3, padding=1)

    def forward(self, x, mask):
        q, k, v = self.project(self.norm(x)).view(1, 10, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return torch.nn.functional.interpolate(self.conv(mixed).relu(), scale_factor=2.0)


def block():
    """A PyTorch module and its arguments."""
    torch.manual_seed(0)
    return Block().eval(), (torch.randn(1, 10, 32), torch.ones(10, 10, dtype=torch.bool).tril())

"""ResNet-50 and MiniLM with blank weights, and without the layers that only repeat others.

Their kernels are those of the published models.
"""

from functools import partial

import numpy as np

from tests.networks import Net


class Blank(Net):
    def weight(self, *shape, fan_in=1):
        values = np.zeros(shape, "float32")
        values.flat[0] = 2 + len(self.constants)  # so that no two are taken for one
        return values


def resnet50():
    net = Blank()
    x = net.Relu(net.conv(net.input(1, 3, 224, 224), 3, 64, 7, 7, strides=[2, 2], pads=[3] * 4))
    x, channels = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width in (64, 128, 256, 512):
        for block in range(2):
            strides = [2 if width > 64 and not block else 1] * 2
            y = net.Relu(net.conv(x, channels, width, 1, 1))
            y = net.Relu(net.conv(y, width, width, 3, 3, strides=strides, pads=[1] * 4))
            y = net.conv(y, width, 4 * width, 1, 1)
            x = x if block else net.conv(x, channels, 4 * width, 1, 1, strides=strides)
            x, channels = net.Relu(net.Add(y, x)), 4 * width
    pooled = net.Flatten(net.GlobalAveragePool(x))
    return net.model(net.Gemm(pooled, net.weight(1000, 2048), net.weight(1000), transB=1))


def minilm(tokens=128, width=384):
    net = Blank()
    norm = partial(net.spelled_layer_norm, width=width, epsilon=1e-12)
    ids, mask, kinds = (net.input(1, tokens, dtype="int64") for _ in range(3))
    mask = net.Mul(
        net.Sub(1.0, net.Cast(net.Unsqueeze(mask, [1, 2]), to=1)), np.finfo("float32").min
    )
    x = net.Add(net.Gather(net.weight(30522, width), ids), net.Gather(net.weight(2, width), kinds))
    x = norm(net.Add(x, net.weight(1, tokens, width)))
    for _ in range(2):
        mixed = net.attention(*(net.linear(x, width, width) for _ in "qkv"), 12, 32, mask)
        x = norm(net.Add(net.linear(mixed, width, width), x))
        hidden = net.gelu(net.linear(x, width, 4 * width))
        x = norm(net.Add(net.linear(hidden, 4 * width, width), x))
    return net.model(x)

"""BERT and ResNet-50 with random weights, for a benchmark that may download nothing."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEAD = 64


class _EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projections, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.projections(x).unflatten(-1, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first(x + self.mix(attended))
        return self.second(x + self.feed(x))


class Bert(nn.Module):
    def __init__(self, width: int = 768, layers: int = 12, words: int = 30522) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.randn(512, width))
        self.layers = nn.Sequential(nn.LayerNorm(width), *map(_EncoderLayer, [width] * layers))

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.words(ids) + self.places[: ids.shape[1]])


def _convolution(channels: int, filters: int, size: int, stride: int = 1) -> nn.Module:
    plain = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
    return nn.Sequential(plain, nn.BatchNorm2d(filters))


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(_convolution(channels, width, 1), nn.ReLU()),
            *(_convolution(width, width, 3, stride), nn.ReLU()),
            _convolution(width, 4 * width, 1),
        )
        is_alike = channels == 4 * width
        self.shortcut = nn.Identity() if is_alike else _convolution(channels, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.shortcut(x)).relu()


def resnet50() -> nn.Module:
    layers, channels = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if width > 64 and not block else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))

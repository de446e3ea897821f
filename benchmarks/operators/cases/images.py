"""Cases of convolutions, pools and resampling."""

from typing import Any

import numpy as np

from benchmarks.operators.case import (
    Case,
    Node,
    Tensor,
    codes,
    image,
    integers,
    normal,
    uniform,
    weight,
)

SHAPE = "1 64 h56 w56"
X, PHOTO = image(SHAPE), image("1 3 h720 w1280")
TWICE, SMALL, HALVE = [1.0, 1.0, 2.0, 2.0], [1, 3, 224, 224], {"strides": [2, 2]}


def _conv(name: str, x: str, w: str, **others: Any) -> Case:
    taps = [int(size) for size in w.split()[2:]]
    steps = others.get("dilations", [1] * len(taps))
    if "auto_pad" not in others:
        others.setdefault("pads", [(k - 1) * d // 2 for k, d in zip(taps, steps, strict=True)] * 2)
    return Case(name, image(x), weight(w), **others)


def _pool(name: str, x: str, size: int, **others: Any) -> Case:
    rank = len(x.split()) - 2
    others.setdefault("pads", [(size - 1) // 2] * 2 * rank)
    return Case(name, image(x), kernel_shape=[size] * rank, **others)


def _warp(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[1:-1]), indexing="ij")
    return np.stack(axes[::-1], -1) + random.normal(0, 0.02, shape)


def _regions(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    corners = random.uniform(0, 30, (shape[0], 2))
    return np.hstack([corners, corners + random.uniform(4, 19, corners.shape)])


def _maxima(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return a position in each 2×2 window of an image that has twice this height and width."""
    _, channel, row, column = np.indices(shape)
    down, right = random.integers(0, 2, (2, *shape))
    return 2 * shape[3] * (2 * (channel * shape[2] + row) + down) + 2 * column + right


NORMAL = Node("GroupNormalization", X, weight("64"), weight("64"), num_groups=16)
GRID = Tensor("1 h128 w128 2", _warp)
REGIONS = normal("1 256 h50 w50"), Tensor("n100 4", _regions), integers("n100", 1)
CASES = [
    _conv("Conv", SHAPE, "64 64 3 3"),
    _conv("Conv/1x1", "1 256 h28 w28", "128 256 1 1"),
    _conv("Conv/stem", "1 3 h224 w224", "64 3 7 7", **HALVE),
    _conv("Conv/patches", "1 3 h224 w224", "384 3 16 16", strides=[16, 16], pads=[0] * 4),
    _conv("Conv/to_rgb", "1 32 h128 w128", "3 32 3 3"),
    _conv("Conv/gray", "1 1 h512 w512", "1 1 5 5"),
    _conv("Conv/dilated", "1 128 h32 w32", "128 128 3 3", dilations=[6, 6]),
    _conv("Conv/groups", "1 128 h56 w56", "128 4 3 3", group=32),
    _conv("Conv/same", "1 32 h128 w128", "64 32 3 3", auto_pad="SAME_UPPER", **HALVE),
    _conv("Conv/depthwise", "1 144 h56 w56", "144 1 3 3", group=144, last=True),
    _conv("Conv/depthwise_7", "1 96 h56 w56", "96 1 7 7", group=96, last=True),
    _conv("Conv/depthwise_31", "1 128 h56 w56", "128 1 31 31", group=128),
    _conv("Conv/depthwise_21x1", "1 64 h64 w64", "64 1 21 1", group=64),
    _conv("Conv/depthwise_strided", "1 240 h28 w28", "240 1 5 5", group=240, **HALVE),
    _conv("Conv/depthwise_1d", "1 256 t500", "256 1 31", group=256, last=True),
    _conv("Conv/1d", "1 128 t2000", "128 128 7"),
    _conv("Conv/filter_bank", "1 1 t32000", "80 1 251"),
    _conv("Conv/frames", "1 1 t16000", "258 1 256", strides=[128]),
    _conv("Conv/digits", "64 1 h28 w28", "6 1 5 5"),
    _conv("Conv/3d", "1 16 d16 h32 w32", "32 16 3 3 3"),
    Case("Conv/after_norm", Node("Gelu", NORMAL), weight("64 64 3 3"), pads=[1] * 4),
    _conv("ms.FusedConv", SHAPE, "64 64 3 3", activation="Relu"),
    _conv("ConvTranspose", "1 128 h28 w28", "128 64 4 4", **HALVE),
    _conv("ConvTranspose/2x2", "1 128 h28 w28", "128 64 2 2", **HALVE),
    _conv("ConvTranspose/depthwise", SHAPE, "64 1 4 4", group=64, **HALVE),
    _conv("ConvTranspose/to_rgb", "1 64 h64 w64", "64 3 4 4", **HALVE),
    _conv("ConvTranspose/1d", "1 256 t200", "256 128 16", strides=[8]),
    _conv("ConvTranspose/3d", "1 64 d16 h16 w16", "64 32 3 3 3", strides=[2] * 3),
    Case("ms.ConvTransposeWithDynamicPads", X, weight("64 32 4 4"), [1] * 4, **HALVE),
    Case("DeformConv", X, weight("64 64 3 3"), normal("1 18 h56 w56"), pads=[1] * 4, version=22),
    Case("Col2Im", normal("n1 576 784"), [28, 28], [3, 3], pads=[1] * 4),
    _pool("MaxPool", "1 64 h112 w112", 3, last=True, **HALVE),
    _pool("MaxPool/2x2", "1 64 h112 w112", 2, **HALVE),
    _pool("MaxPool/indices", "1 64 h112 w112", 2, outputs=2, **HALVE),
    _pool("MaxPool/5", "1 128 h40 w40", 5, last=True),
    _pool("MaxPool/13", "1 512 h20 w20", 13),
    _pool("MaxPool/gray_31", "1 1 h512 w512", 31),
    _pool("MaxPool/1d", "1 64 t16000", 5, strides=[2]),
    _pool("MaxPool/1d_101", "1 1 t100000", 101),
    _pool("MaxPool/3d", "1 32 d16 h56 w56", 3, strides=[2] * 3),
    _pool("AveragePool", "1 192 h35 w35", 3, last=True),
    _pool("AveragePool/2x2", "1 128 h56 w56", 2, **HALVE),
    _pool("AveragePool/rgb_11", "1 3 h256 w256", 11, count_include_pad=1),
    _pool("AveragePool/1d_25", "1 7 t4000", 25),
    _pool("AveragePool/3d", "1 32 d16 h56 w56", 2, strides=[2] * 3),
    _pool("LpPool", SHAPE, 3, **HALVE),
    Case("MaxUnpool", X, Tensor(SHAPE, _maxima, "int64"), kernel_shape=[2, 2], **HALVE),
    Case("Upsample", X, TWICE, version=9),
    Case("Resize", X, None, TWICE, last=True),
    Case("Resize/linear", X, None, TWICE, mode="linear", last=True),
    Case("Resize/cubic", image("1 3 h256 w256"), None, TWICE, mode="cubic"),
    Case("Resize/shrink", PHOTO, None, None, SMALL, mode="linear"),
    Case("Resize/antialias", PHOTO, None, None, SMALL, mode="cubic", antialias=1),
    Case("Resize/uint8", codes("1 h720 w1280 3"), None, None, [1, 360, 640, 3], mode="linear"),
    Case("Resize/1d", image("1 64 t2000"), None, [1.0, 1.0, 4.0], mode="linear"),
    Case("Resize/3d", image("1 8 d16 h32 w32"), None, [*TWICE, 2.0], mode="linear"),
    Case("GridSample", image("1 32 h128 w128"), GRID),
    Case("GridSample/rgb", image("1 3 h128 w128"), GRID, mode="cubic", padding_mode="reflection"),
    Case("GridSample/points", normal("8 32 h80 w80"), uniform("8 t300 4 2", -1, 1)),
    Case("GridSample/3d", image("1 4 d32 h32 w32"), Tensor("1 d32 h32 w32 3", _warp)),
    Case("ms.GridSample", image("1 32 h128 w128"), GRID, mode="nearest"),
    Case("AffineGrid", normal("1 2 3"), [1, 3, 256, 256]),
    Case("RoiAlign", *REGIONS, output_height=7, output_width=7, sampling_ratio=2),
    Case("RoiAlign/adaptive", *REGIONS, output_height=7, output_width=7),
]

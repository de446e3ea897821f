"""Writes files for the libraries whose weights are not among the models that the benchmarks fetch.

The networks have the published ones' inputs, outputs and kinds of layer, and seeded random weights.
They show that a library's own code runs on Tilewright, and say nothing of its published models.
"""

import shutil
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from torch import nn
from torch.nn.functional import interpolate, max_pool2d

from benchmarks.models import FOLDER

_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_MINILM = "Xenova/all-MiniLM-L6-v2"


@cache
def stand_ins() -> Path:
    """Return a folder that holds the files under the names that the libraries look for."""
    if (folder := FOLDER / "stand-ins").exists():
        return folder
    draft = folder.with_suffix(".part")
    for each in (faces := draft / "models" / "buffalo_l", draft / "minilm"):
        each.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    _export(_Segmenter(), draft / "u2netp.onnx", 320)
    _export(_Detector(), faces / "detector.onnx", 640, {2: "height", 3: "width"})
    _export(_recogniser(), faces / "recogniser.onnx", 112, {0: "batch"})
    names = "config.json tokenizer.json tokenizer_config.json special_tokens_map.json"
    for name in ("onnx/model.onnx", *names.split()):
        shutil.copy(hf_hub_download(_MINILM, name), draft / "minilm" / Path(name).name)
    kokoro = shutil.copy(hf_hub_download(_KOKORO, "onnx/model.onnx"), draft / "kokoro-v1.0.onnx")
    onnx.save(_with_plain_excitation(onnx.load(kokoro)), draft / "kokoro-plain.onnx")
    style = np.random.default_rng(0).normal(0, 0.1, 256).astype("float32")
    with (draft / "voices-v1.0.bin").open("wb") as file:
        np.savez(file, af_heart=np.tile(style, (510, 1, 1)))
    return draft.rename(folder)


def _with_plain_excitation(kokoro: onnx.ModelProto) -> onnx.ModelProto:
    """Excite Kokoro by its pitch alone, and without phases, so that waveforms can be compared.

    It takes sines of angles above 10,000, and then the phases of rounding errors. So even ONNX
    Runtime's own waveform changes wholly if the voice changes in its last digit.
    """
    nodes = {x.name.removeprefix("/decoder/decoder/generator/"): x for x in kokoro.graph.node}
    nodes["m_source/l_linear/MatMul"].input[0] = nodes["m_source/l_sin_gen/Div"].output[0]
    nodes["Concat_3"].input[1] = nodes["Concat_3"].input[0]  # the magnitudes
    return kokoro


def _export(model: nn.Module, path: Path, side: int, free: dict[int, str] | None = None) -> None:
    """Export a network after one pass in training mode, which keeps its activations alive."""
    images = torch.randn(2, 3, side, side)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    names = {"input_names": ["image"], "dynamic_axes": {"image": free or {}}}
    torch.onnx.export(model.eval(), (images[:1],), path, opset_version=17, dynamo=False, **names)


def _layer(channels: int, filters: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channels, filters, 3, stride, dilation, dilation)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), nn.ReLU())


def _resized(x: torch.Tensor, like: torch.Tensor, mode: str = "bilinear") -> torch.Tensor:
    return interpolate(x, like.shape[2:], mode=mode)


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        last = nn.Conv2d(width, width, 3, padding=1)
        super().__init__(nn.BatchNorm2d(width), _layer(width, width), last, nn.PReLU(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class _Segmenter(nn.Module):
    """A U-Net with a mask from each level, as rembg's U²-Net has."""

    def __init__(self, levels: int = 5, width: int = 32) -> None:
        super().__init__()
        self.down = nn.ModuleList(_layer(width if n else 3, width) for n in range(levels))
        self.middle = _layer(width, width, dilation=2)
        self.up = nn.ModuleList(_layer(2 * width, width) for _ in range(levels))
        self.sides = nn.ModuleList(nn.Conv2d(width, 1, 3, padding=1) for _ in range(levels))
        self.joined = nn.Conv2d(levels, 1, 1)

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, skips, masks = image, [], []
        for layer in self.down:
            skips.append(layer(x))
            x = max_pool2d(skips[-1], 2, ceil_mode=True)
        x = self.middle(x)
        for layer, side, skip in zip(self.up, self.sides, reversed(skips), strict=True):
            x = layer(torch.cat([_resized(x, skip), skip], 1))
            masks.append(_resized(side(x), image))
        return tuple(mask.sigmoid() for mask in (self.joined(torch.cat(masks, 1)), *masks))


class _Detector(nn.Module):
    """A feature pyramid with scores, boxes and five points at three strides, as SCRFD has."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.stem = nn.Sequential(_layer(3, 24, 2), _layer(24, width, 2), _Residual(width))
        stages = (nn.Sequential(_layer(width, width, 2), _Residual(width)) for _ in range(3))
        self.stages, self.head = nn.ModuleList(stages), _layer(width, width)
        self.ends = nn.ModuleList(nn.Conv2d(width, 2 * n, 3, padding=1) for n in (1, 4, 10))
        nn.init.constant_(self.ends[1].bias, 4)  # so that boxes have an area

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        levels = [self.stem(image)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        for n in 2, 1:
            levels[n] = levels[n] + _resized(levels[n + 1], levels[n], "nearest")
        features = [self.head(level) for level in levels[1:]]
        scores, boxes, points = (
            [end(x).permute(0, 2, 3, 1).reshape(-1, end.out_channels // 2) for x in features]
            for end in self.ends
        )
        return *(x.sigmoid() for x in scores), *boxes, *points


def _recogniser() -> nn.Module:
    """Return a residual network from a face to 512 numbers, as ArcFace is."""
    pairs = pairwise((64, 64, 128, 256, 512))
    stages = (nn.Sequential(_layer(a, b, 2), _Residual(b), _Residual(b)) for a, b in pairs)
    return nn.Sequential(_layer(3, 64), *stages, nn.Flatten(), nn.Linear(512 * 7 * 7, 512))

"""Sizes that PyTorch computes in floating point, and the pixels that `F.interpolate` picks."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.frontend.test_torch import Function
from tilewright.ir.evaluator import evaluate

NEAR_ONE = {"scale_factor": 1.03}  # too little to change a size of 30
SCALED = [
    {"scale_factor": (0.6, 1.2)},
    {"scale_factor": (2.05, 1.1)},
    {"scale_factor": (1.7, 4.3)},  # large enough for another of PyTorch's kernels
    {"scale_factor": 0.7, "recompute_scale_factor": True},
    NEAR_ONE,
]
SIZED = [{"size": (1, 110)}, {"size": (82, 74)}]
MODES = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "bilinear"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "bicubic"},
]
FIXED_MODES = [
    {"mode": "area"},
    {"mode": "bilinear", "antialias": True},
    {"mode": "bicubic", "antialias": True, "align_corners": True},
]


def assert_like_eager(function, *inputs, **options):
    module = tw.from_torch(Function(function), inputs[:1], **options)
    for x in inputs:
        found = list(map(torch.from_numpy, evaluate(module, x.numpy())))
        torch.testing.assert_close(found, function(x), atol=3e-5, rtol=0)


def image(*shape):
    return torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))


def test_every_mode_gives_eager_sizes_and_pixels():
    forms = [mode | size for mode in MODES[:2] for size in SCALED + SIZED]
    forms += [mode | size for mode in MODES[2:] + FIXED_MODES for size in (SCALED[0], NEAR_ONE)]
    assert_like_eager(lambda x: [F.interpolate(x, **form) for form in forms], image(1, 10, 30))


def test_free_sizes_give_them_too():
    forms = [mode | size for mode in MODES[:3:2] for size in (SCALED[0], NEAR_ONE)]
    forms.append(MODES[0] | SIZED[1])
    free = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    inputs = image(1, 10, 30), image(1, 40, 90)
    assert_like_eager(
        lambda x: [F.interpolate(x, **form) for form in forms], *inputs, dynamic_shapes=[free]
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_the_pixels_of_a_volume_depend_on_its_layout_as_in_eager_mode(layout):
    def function(x):
        return [F.interpolate(x, None, (2.2, 1.15, 0.6), mode) for mode in ("nearest", "trilinear")]

    assert_like_eager(function, image(4, 4, 6, 10).contiguous(memory_format=layout))


def test_ranges_have_eager_lengths_and_values():
    def function(x):
        ends = (0, 1, 0.1), (1, 1.3, 0.1), (0.5, -2.2, -0.3), (0, 4.2, 0.6), (-3.5, 3, 1.5)
        ranges = [torch.arange(*each) for each in ends]
        ranges += [torch.arange(*ends[-1], dtype=kind) for kind in (torch.int32, torch.int64)]
        ranges += [torch.linspace(0, 7, 50, dtype=torch.uint8), torch.linspace(0, 99, 34).long()]
        return [x + each for each in (*ranges, torch.linspace(0.1, 7, 23), torch.linspace(3, 4, 1))]

    assert_like_eager(function, torch.zeros(1))


FREE_IMAGE = [{2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}]


def test_antialiasing_takes_free_sizes_on_either_side():
    def function(x):
        sizes = (6, 9), (x.shape[2] // 2 + 1, x.shape[3] + 3)
        forms = {"mode": "bilinear"}, {"mode": "bicubic", "align_corners": True}
        return [F.interpolate(x, size, antialias=True, **form) for size in sizes for form in forms]

    inputs = image(1, 16, 20), image(1, 6, 9), image(1, 3, 70)
    assert_like_eager(function, *inputs, dynamic_shapes=FREE_IMAGE)


def test_a_nan_reaches_no_further_than_an_antialiasing_filter():
    def function(x):
        return F.interpolate(x, (3, 4), mode="bilinear", antialias=True)

    batch = torch.where(torch.eye(63).reshape(63, 1, 7, 9) > 0, torch.nan, 1)
    (found,) = evaluate(tw.from_torch(Function(function), (batch,)), batch.numpy())
    is_clean = ~function(batch).isnan()  # PyTorch multiplies by a few zero weights of its own
    torch.testing.assert_close(torch.from_numpy(found)[is_clean], function(batch)[is_clean])


def test_adaptive_pools_give_eager_values_and_positions_at_free_sizes():
    def function(x):
        pools = F.adaptive_max_pool1d(x[0], 4, True), F.adaptive_max_pool2d(x, (3, 5), True)
        pools += (F.adaptive_max_pool3d(x, (2, 1, 3), True),)
        return [*(y for pair in pools for y in pair), F.adaptive_avg_pool3d(x, (2, 3, 4))]

    ties, missing = (2 * image(3, 7, 11)).round(), image(3, 4, 3)
    missing[0, 1, 1:3, 1] = torch.nan
    built = tw.build(tw.from_torch(Function(function), (ties,), dynamic_shapes=FREE_IMAGE))
    for x in ties, missing, torch.full((1, 3, 2, 6), -torch.inf):
        found = list(map(torch.from_numpy, built(x.numpy())))
        torch.testing.assert_close(found, function(x), equal_nan=True)

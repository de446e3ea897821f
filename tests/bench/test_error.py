"""The `l2` measure lets no mask, offset or larger output hide an error."""

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net
from tests.plans import l2_error
from tilewright.bench.error import PooledError
from tilewright.bench.samples import Samples

LOWEST = np.finfo("float32").min
# Each row has a mean of 0, as has each row of the difference. The error is 0.125.
ROWS = np.float32([[3, -3, 1, -1], [2, 0, -2, 0]])
NEAR = ROWS * 1.125


def error(found, expected):
    return PooledError().add([np.asarray(found)], [np.asarray(expected)])


def beside(rows, value):
    return np.pad(rows, ((0, 1), (1, 0)), constant_values=value)  # a column and a whole row


@pytest.mark.parametrize("mask", [-np.inf, LOWEST, -1e9, -65504, -9990, np.inf, np.nan])
@pytest.mark.parametrize("offset", [0, 1000, -1000])
def test_masked_elements_and_offsets_hide_nothing(mask, offset):
    assert error(beside(NEAR + offset, mask), beside(ROWS + offset, mask)) == pytest.approx(0.125)


def test_each_row_may_have_an_offset_of_its_own():
    offsets = np.float32([[-1e5], [-1.2e5]])
    assert error(NEAR + offsets, ROWS + offsets) == pytest.approx(0.125)


def test_an_error_that_is_an_offset_counts_too():
    assert error(ROWS + 1, ROWS) == pytest.approx((8 / 28) ** 0.5)


@pytest.mark.parametrize("size", [1e-30, 1e5, 1e30])
def test_large_and_small_values_are_no_masks(size):
    found = np.where(ROWS < 0, NEAR, ROWS)
    assert error(found * size, ROWS * size) == pytest.approx(0.125 / 2**0.5, rel=1e-5)


def test_negative_values_that_spread_widely_are_no_masks():
    expected = -np.geomspace(1, 1e7, 30, dtype="float32")
    assert error(np.where(expected < -9e6, 1.5 * expected, expected), expected) > 0.3


@pytest.mark.parametrize(
    ("found", "expected", "value"),
    [
        ([[3], [4.5]], [[3], [4]], 0.1),
        (4.4, 4, 0.1),
        ([2, 2, 2, 2.4], [2, 2, 2, 2], 0.1),
        ([0, 0], [0, 0], 0),
        ([0, 1e-9], [0, 0], np.inf),
        ([-np.inf, LOWEST], [LOWEST, LOWEST], 0),
        ([1, 2, 0], [1, 2, -1e9], np.inf),
        ([1, 2, np.nan], [1, 2, -np.inf], np.inf),
        ([1, 2, -np.inf], [1, 2, 3], np.inf),
        ([1, 2, 3], [1, 2, np.nan], np.inf),
        ([1, 2, -np.inf], [1, 2, np.inf], np.inf),
        ([1, 2], [1, 2, 3], np.inf),
    ],
)
def test_the_corners_of_the_measure(found, expected, value):
    assert error(np.float32(found), np.float32(expected)) == pytest.approx(value, rel=1e-5)


def test_a_large_output_hides_no_other():
    assert PooledError().add([ROWS * 1e9, NEAR], [ROWS * 1e9, ROWS]) == pytest.approx(0.125)


@pytest.mark.parametrize("offset", [0, 50, -1000])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_padded_positions_count_in_no_error(dtype, offset):
    def error(tokens, **keywords):
        def built(factor):
            net = Net()
            x, _ = net.input(1, tokens), net.input(1, tokens, name="mask", dtype="int64")
            y = net.Cast(net.Add(net.Mul(x, factor), float(offset)), to=1 if "f" in dtype else 7)
            return tw.build(module := tw.from_onnx(net.model(y), **keywords)), module.reading

        x, mask = np.arange(tokens, dtype="float32")[None], np.arange(tokens)[None] < 6
        with Samples([{"x": x, "mask": mask.astype(np.int64)}], *built(1.0)) as samples:
            return l2_error(built(1.3)[0], samples, [0]).value

    assert error(32, padding="mask") == pytest.approx(error(6)) != 0

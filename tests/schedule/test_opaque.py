"""Scans and scatters agree with NumPy under any schedule, and the tuner checks those schedules."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import guarded_kernel, tasks_of
from tests.networks import Net, assert_agrees, assert_close, feeds, onnxruntime_outputs
from tilewright.backend import backends_for
from tilewright.base.workers import Failure
from tilewright.ir import Symbol, te
from tilewright.ir.script import Script
from tilewright.ops import reductions, scattering
from tilewright.options.settings import Settings
from tilewright.tuner.measure.trial import Timing, Workload, measure

COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def results(define, arrays, seed, **attrs):
    """Yield a kernel's result with its default schedule, as users get it, and with drawn ones."""
    pick = random.Random(seed).choice
    free = {n: Symbol(f"n{n}", 0, 2 * n) for x in arrays for n in x.shape if n > 2 and seed % 2}
    inputs = [te.placeholder([free.get(n, n) for n in x.shape], x.dtype.name) for x in arrays]
    func = te.prim_func(inputs, [define(*inputs, **attrs)])
    settings = Settings.of(threads=pick([1, 3]))
    settings = settings.with_targets(replace(settings.target, vector_bytes=pick([16, 32, 64])))
    for is_drawn in (False, True, True):
        backend = backends_for(replace(settings, is_checked=is_drawn))["cpu"]
        knobs = {name: pick(of) for name, of in backend.replay(func, {})[1].options.items()}
        run = guarded_kernel(SimpleNamespace(func=func, backend=backend), knobs if is_drawn else {})
        found = run(arrays, [np.full_like(arrays[0], 99)], [s.high // 2 for s in func.symbols])
        yield found[0]


@pytest.mark.parametrize("seed", range(12))
def test_a_scan_along_any_axis(seed):
    pick, random_numbers = random.Random(seed).choice, np.random.default_rng(seed)
    shape, axis = pick([(5, 3, 37), (9, 150), (2, 7, 3), (6, 1100), (4, 1, 16)]), seed % 3 - 1
    dtype = pick(["float32", "float32", "float64", "float16", "int32", "int64"])
    x = random_numbers.uniform(-1.9, 1.9, shape).astype(dtype)
    combine, exclusive, reverse = pick(["add", "mul"]), pick([False, True]), pick([False, True])
    terms = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1].astype(float)
    start = np.full_like(terms[:1], COMBINE[combine].identity)
    totals = COMBINE[combine].accumulate(np.concatenate([start, terms]))
    totals = (totals[:-1] if exclusive else totals[1:])[:: -1 if reverse else 1]
    expected = np.moveaxis(totals, 0, axis).astype("float32" if dtype == "float16" else dtype)
    form = {"combine": combine, "axis": axis, "exclusive": exclusive, "reverse": reverse}
    for found in results(reductions.cumulative.define, [x], seed, **form):
        np.testing.assert_array_equal(found, expected.astype(dtype))


@pytest.mark.parametrize("seed", range(12))
def test_a_scatter_keeps_the_order_of_repeated_indices(seed):
    pick, random_numbers = random.Random(seed).choice, np.random.default_rng(seed)
    shape, axis = pick([(5, 3, 37), (4, 6, 150), (6, 7, 3), (3, 4, 16)]), seed // 2 % 3
    combine, dtype = pick([None, *COMBINE]), pick(["float32", "int64", "uint8"])
    sizes = (*shape[:axis], 9, *shape[axis + 1 :])
    x, updates = (random_numbers.uniform(0, 3, each).astype(dtype) for each in (shape, sizes))
    by_rows = seed < 6
    indices = random_numbers.integers(-shape[axis], shape[axis], (9, 1) if by_rows else sizes)
    places = indices.reshape(9, *[1] * (2 - axis)) if by_rows else indices
    expected = x.copy()
    for at in np.ndindex(*sizes):
        there = (*at[:axis], np.broadcast_to(places, sizes)[at], *at[axis + 1 :])
        expected[there] = COMBINE[combine](expected[there], updates[at]) if combine else updates[at]
    define = (scattering.scatter_nd if by_rows else scattering.scatter_elements).define
    for found in results(define, [x, indices, updates], seed, axis=axis, combine=combine):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("width", [1, 40], ids=["rows", "elements"])
def test_a_bad_index_of_a_scatter_fails_the_run(width):
    net = Net()
    x, indices, updates = net.input(6, 40), net.input(30, width, dtype="int64"), net.input(30, 40)
    model = net.model(net.ScatterElements(x, net.Expand(indices, [30, 40]), updates))
    built, given = tw.build(tw.from_onnx(model)), feeds(model)
    given["y"] %= 6
    assert_close(built.run(given), onnxruntime_outputs(model, given))
    given["y"][-1, -1] = 1 << 40
    with pytest.raises(tw.TilewrightError, match="out of range"):
        built.run(given)


@pytest.mark.parametrize("seed", range(2))
def test_points_in_lockstep_keep_their_own_variables_and_branches(seed):
    def weighted_peaks(x):
        result, script = te.placeholder(x.shape), Script()
        points, (column,) = te.grid(x.shape[1:])
        peak, weight = script.variable(x[0, column]), script.variable(te.const(0, "float32"))
        with script.each(x.shape[0]) as (row,):
            script.set(weight, 1, "add")
            with script.when(peak < x[row, column]):
                script.set(peak, x[row, column])
            script.set(result[row, column], peak * weight)
        return script.define([result], points)

    x = np.random.default_rng(seed).standard_normal((7, 45), "float32")
    expected = np.maximum.accumulate(x) * np.arange(1, 8, dtype="float32")[:, None]
    for found in results(weighted_peaks, [x], seed):
        np.testing.assert_array_equal(found, expected)


def test_scans_and_scatters_take_the_layout_of_a_convolution():
    net = Net()
    sums = net.CumSum(net.conv(net.input(1, 20, 6, 7), 20, 20, 1, 1), 2)
    places = np.random.default_rng(0).integers(7, size=(1, 20, 6, 7))
    mixed = net.ScatterElements(sums, places, net.Tanh(sums), axis=3, reduction="add")
    model = net.model(net.conv(mixed, 20, 20, 1, 1))
    opaque = [task.func for task in tasks_of(model) if task.func.is_opaque]
    assert [func.outputs[0].shape for func in opaque] == [(1, 6, 7, 20)] * 2
    assert_agrees(model)


def scan_of_columns(**attrs):
    net = Net()
    return net.model(net.CumSum(net.input(40, 100), 0, **attrs))


def test_a_scan_is_searched():
    result = tw.tune(tw.from_onnx(scan_of_columns()), trials=3, db="a.db", threads=1)
    assert result.trials > 1 and result.failed == 0


def test_a_wrong_schedule_of_an_opaque_kernel_fails_its_trial():
    (task,), (other,) = (tasks_of(scan_of_columns(reverse=n)) for n in (0, 1))
    right, wrong = (each.backend.compile(each.func, {}) for each in (task, other))
    work = Workload(task.key, task.func, task.backend)
    assert isinstance(measure(work, right, right, 1), Timing)
    assert isinstance(measure(work, wrong, wrong, 1), Failure)

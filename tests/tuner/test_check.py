"""The check of a candidate catches what tame data would hide, in bounded memory."""

import logging
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from tests import networks
from tests.kernels import tasks_of
from tests.networks import Net
from tests.tuner.test_trials import state_after
from tilewright.base.workers import Failure
from tilewright.ir import expr
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.schedule.lowering import tile
from tilewright.tuner import tuning
from tilewright.tuner.budget import Budget
from tilewright.tuner.measure import reference
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample
from tilewright.tuner.measure.trial import Workload, measure


def compiled(task):
    return task.backend.compile(task.func, {})


def verdict(task, candidate):
    result = measure(Workload(task.key, task.func, task.backend), compiled(task), candidate, best=0)
    return result.reason if isinstance(result, Failure) else "right"


def with_terms(task, change):
    """The task's kernel, compiled with a fault in each term of its sum."""
    *before, stage = task.func.stages
    body = stage.reduction.body
    faulty = replace(stage, value=expr.swap(stage.value, body, change(body)))
    func = replace(task.func, stages=(*before, faulty))
    return task.backend.compile(func, {})


@pytest.mark.parametrize("rescaled", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        lambda term: expr.apply("min", expr.apply("max", term * 2, -32768), 32767) / 2,
        lambda term: expr.cast(expr.cast(term * 2, "int16"), "int32") / 2,
    ],
    ids=["saturation", "overflow"],
)
def test_a_product_of_bytes_that_narrows_its_terms_is_wrong(fault, rescaled):
    """One product of bytes fits in 16 bits, and the sum of two need not."""
    net = Net()
    x, w = net.input(8, 64, dtype="uint8"), net.random.integers(-128, 128, (64, 24), "int8")
    scales = net.weight(24) ** 2, np.zeros(24, "int8"), 0.5, np.uint8(128)
    y = net.QLinearMatMul(x, 0.1, np.uint8(0), w, *scales) if rescaled else net.MatMulInteger(x, w)
    (task,) = (task for task in tasks_of(net.model(y)) if task.rule.name == "contraction")
    assert verdict(task, compiled(task)) == "right"
    assert verdict(task, with_terms(task, fault)) == "wrong"


def test_a_long_sum_in_one_accumulator_is_wrong(monkeypatch):
    net = Net()
    (task,) = tasks_of(net.model(net.ReduceSum(net.input(200_000, 8), [0])))
    assert verdict(task, compiled(task)) == "right"
    monkeypatch.setattr(tile, "PLAIN_CHUNK", 1 << 30)
    assert verdict(task, compiled(task)) == "wrong"


@pytest.mark.parametrize("pole", ["Sqrt", "Log"])
def test_the_few_elements_at_a_pole_do_not_make_a_right_kernel_wrong(pole):
    """Keras takes a variance so. With a mean that is drawn apart, some come out near zero."""
    net = Net()
    x, mean = net.input(512, 32, 256), net.input(512, 1, 256)
    variance = net.Sub(net.ReduceMean(net.Mul(x, x), [1]), net.Mul(mean, mean))
    y = getattr(net, pole)(net.Add(net.Relu(variance), 1e-6))
    (task,) = tasks_of(net.model(net.Reciprocal(y) if pole == "Sqrt" else y))
    assert verdict(task, compiled(task)) == "right"
    assert verdict(task, with_terms(task, lambda term: term * 1.00003)) == "wrong"


def test_one_wrong_element_away_from_a_pole_is_found():
    net = Net()
    x, y = net.input(256, 256), net.input(256, 256)
    (task,) = tasks_of(net.model(net.Div(x, net.Sub(net.Mul(x, x), net.Mul(y, y)))))
    sample = Sample.of(task.func)
    ((piece, exact),) = sample.expected
    poles = sample.poles(piece, exact)
    assert 0 < poles.mean() <= 0.01
    assert sample.error([np.where(poles, 2 * exact, exact)]) == 0
    faulty = exact.copy()
    faulty.flat[np.argmax(abs(exact) * ~poles)] *= 2
    assert sample.error([faulty]) > ERROR_BUDGET


def test_integers_reach_both_limits_of_their_type_and_indices_stay_in_range():
    net = Net()
    picked = net.Gather(net.input(9, 40, dtype="int16"), net.input(30, dtype="int64"))
    (task,) = tasks_of(net.model(net.Neg(picked)))
    (harder,) = Sample.of(task.func).harder
    values, indices = sorted(harder.inputs, key=lambda x: x.itemsize)
    assert (values.min(), values.max()) == (-32768, 32767)
    assert 0 <= indices.min() < indices.max() < 9


@pytest.mark.parametrize("model", [networks.cnn(2, 14), networks.encoder(2, "n")])
def test_a_reference_in_pieces_equals_the_whole(model, monkeypatch):
    monkeypatch.setattr(reference, "_WORKING_ELEMENTS", 12000)
    counts = []
    for task in tasks_of(model, dims={"n": "1:40@23"} if len(model.graph.input) > 1 else {}):
        sample = Sample.of(task.func)
        dims = dict(zip(task.func.symbols, sample.dims, strict=True))
        (whole,) = evaluate_prim_func(task.func, sample.inputs, dims, precise=True)
        assert sum(values.size for _, values in sample.expected) == whole.size
        assert sample.error([whole]) < 1e-6
        counts.append(len(sample.expected))
    assert sum(count > 2 for count in counts) >= 4


def test_the_reference_of_a_large_kernel_takes_less_memory_than_its_output(monkeypatch):
    monkeypatch.setattr(reference, "_WORKING_ELEMENTS", 1 << 18)
    monkeypatch.setattr(reference, "_CHECKED_ELEMENTS", 1 << 16)
    net = Net()
    y = net.gelu(net.conv(net.input(256, 4, 260), 4, 128, 5))
    task = max(tasks_of(net.model(y)), key=lambda task: task.flops)
    tracemalloc.start()
    sample = Sample.of(task.func)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sample.outputs[0].nbytes / 2
    (first, _), *_, (last, _) = sample.expected
    assert (first.box[0].start, last.box[0].stop) == (0, 256)


def test_the_work_of_a_reference_is_bounded_however_small_the_output(monkeypatch):
    monkeypatch.setattr(reference, "_WORKING_ELEMENTS", 1 << 12)
    net = Net()
    (task,) = tasks_of(net.model(net.MatMul(net.input(64, 512), net.input(512, 64))))
    every = reference.pieces_of(task.func, {})
    monkeypatch.setattr(reference, "_EVALUATED_ELEMENTS", 1 << 15)
    some = reference.pieces_of(task.func, {})
    assert len(some) < len(every) / 10 and (some[0], some[-1]) == (every[0], every[-1])


def test_a_task_whose_trials_fail_is_named_with_the_cause(caplog):
    state, _ = state_after(
        lambda _: Failure("error", "MemoryError: 9 GiB"), budget := Budget.of(2, None)
    )
    with caplog.at_level(logging.WARNING, "tilewright"):
        tuning._log_ending(budget, [state])
    message = caplog.messages[-1]
    assert f"2 of 2 trials of {state.task.name} " in message
    assert "MemoryError: 9 GiB. It is untuned" in message

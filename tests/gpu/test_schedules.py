"""Any sampled GPU schedule, on awkward sizes, equals the definition."""

import random

import pytest

import tilewright as tw
from tests.schedule.test_any_schedule import FAMILIES, SEEDS, Case
from tilewright.compiler.single import compile_kernel
from tilewright.schedule.knobs import Space
from tilewright.settings import Settings
from tilewright.tasks import extract_tasks
from tilewright.transform.pipeline import optimize
from tilewright.tuner.measure import Bench, runner_of
from tilewright.tuner.sample import ERROR_BUDGET, Sample


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sampled_gpu_schedule_equals_the_definition(gpu, family, seed):
    net, pick, settings = Case(seed), random.Random(seed).choice, Settings.of(gpu)
    module = tw.from_onnx(net.model(family(net)), dims=net.dims)
    tasks = [task for task in extract_tasks(optimize(module, settings)) if task.on_gpu]
    assert tasks
    for task in tasks:
        own, domains = task.own(settings), {}
        for attempt in range(2):
            space = Space(own, lambda _, options, usual, n=attempt: pick(options) if n else usual)
            compiled = compile_kernel(task.rule.apply(task.func, space), own.target)
            for name, options in space.options.items():
                assert domains.setdefault(name, list(options)) == list(options), "Optuna needs this"
            sizes = {s: pick(range(s.low, s.high + 1)) for s in task.func.symbols}
            sample, bench = Sample.of(task.func, sizes, seed), Bench("", task.func, own, False)
            error = runner_of(bench, object(), sample, compiled).error()
            assert error <= ERROR_BUDGET, f"{task.func}\n{space.chosen} {sizes}"

"""Any sampled GPU schedule, on awkward sizes, equals the definition."""

import random

import pytest

import tilewright as tw
from tests.schedule.test_any_schedule import FAMILIES, SEEDS, Case
from tilewright.compiler.compilation import Compilation
from tilewright.options.settings import Settings
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample
from tilewright.tuner.measure.trial import Workload, runner_of, worst_error


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sampled_gpu_schedule_equals_the_definition(gpu, family, seed):
    net, pick, settings = Case(seed), random.Random(seed).choice, Settings.of(gpu)
    module = tw.from_onnx(net.model(family(net)), dims=net.dims)
    tasks = [task for task in Compilation(module, settings).tasks if task.device == "cuda"]
    assert tasks
    for task in tasks:
        domains = {}
        for attempt in range(2):
            space = task.schedule(
                lambda _, options, usual, n=attempt: pick(options) if n else usual
            )[1]
            compiled = task.backend.compile(task.func, space.chosen)
            for name, options in space.options.items():
                assert domains.setdefault(name, list(options)) == list(options), "Optuna needs this"
            sizes = {s: pick(range(s.low, s.high + 1)) for s in task.func.symbols}
            sample, work = Sample.of(task.func, sizes, seed), Workload("", task.func, task.backend)
            runner = runner_of(work, key := object(), sample, compiled)
            error = worst_error(runner, key, sample, compiled)
            assert error <= ERROR_BUDGET, f"{task.func}\n{space.chosen} {sizes}"

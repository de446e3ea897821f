"""How trials are run and ended, with made-up times."""

import itertools
import logging
from types import SimpleNamespace

import pytest

from tests.kernels import tasks_of
from tests.tuner.test_search import product
from tilewright.bench import timing
from tilewright.bench.noise import NoiseMonitor
from tilewright.database.outbox import Outbox
from tilewright.database.store import Database
from tilewright.options.settings import Settings
from tilewright.tuner.budget import Budget
from tilewright.tuner.executors.interface import Job
from tilewright.tuner.executors.local import LocalExecutor
from tilewright.tuner.measure.trial import Timing, time_against
from tilewright.tuner.search.state import CONVERGED
from tilewright.tuner.search.warm_start import start_tasks
from tilewright.tuner.trials import Trials


class Scripted:
    """An executor that compiles nothing. A kernel is its knobs, and `timing` is given the task."""

    def __init__(self, timing):
        self.timing, self.jobs = timing, []

    def room(self, timed):
        return 0 if self.jobs else 1

    def start(self, job):
        self.jobs.append(job)

    def collect(self):
        job = self.jobs.pop()
        if job.timed:
            return [(job, [self.timing(job.calls[0].args[0])])]
        return [(job, [Kernel(call.args[-1]) for call in job.calls])]


class Kernel(dict):
    weight_bytes = 0


def state_after(timing, budget):
    """The state of a product's task, and the records of these trials, which are also stored."""
    with Database("a.db", create=True) as database:
        (state,) = start_tasks(database, tasks_of(product(), Settings.of(threads=1)), seed=0)
        records = [record for _, record in Trials(Scripted(timing), [state], budget).run()]
        machine = state.task.backend.machine
        with Outbox(database, {machine: [state.task.entry]}) as outbox:
            for record in records:
                outbox.add(machine, record)
    return state, records


def test_candidates_take_turns_with_the_default_and_are_scored_against_the_baseline():
    ratios = itertools.chain([0.5], itertools.repeat(1.2))
    for _ in ("from nothing", "from the database"):
        state, records = state_after(lambda _: Timing(next(ratios), 1e-3), Budget.of(4, None))
        later = [(r.score, r.seconds, r.baseline_seconds) for r in records if r.departures]
        assert len(later) >= 3 and set(later) == {(0.6, 1.2e-3, 2e-3)}
        assert state.reference == state.search.default.knobs


def test_a_task_is_left_when_it_no_longer_improves():
    budget = Budget(100, 1e9, patience=10)
    assert state_after(lambda _: Timing(1, 1e-3), budget)[0].ending == CONVERGED
    assert budget.used <= budget.patience + 3  # one more batch was under way


@pytest.mark.parametrize("advantage", ["slower", "improving"])
def test_trials_go_to_the_task_where_they_should_save_most(advantage):
    """The favoured task is the smaller one, so its size does not speak for it."""
    tasks = [tasks_of(product(rows), Settings.of(threads=1))[0] for rows in (48, 40)]
    gains = (0.97**n for n in itertools.count())

    def timing(work):
        if work.key != tasks[1].key:
            return Timing(1, 1e-3)
        return Timing(1, 8e-3) if advantage == "slower" else Timing(next(gains), 1e-3)

    with Database("a.db", create=True) as database:
        other, favoured = states = start_tasks(database, tasks, seed=0)
    list(Trials(Scripted(timing), states, Budget.of(30, None)).run())
    assert 1 < other.trials < 0.7 * favoured.trials


class Steady:
    def __init__(self, seconds):
        self.seconds, self.turns = seconds, 0

    def time(self, repeats):
        self.turns += 1
        return self.seconds


def test_a_clear_loser_is_dropped_after_three_rounds(monkeypatch, stopped_clock):
    monkeypatch.setattr(timing, "BUSY", 1e9)
    loser, contender = Steady(0.03), Steady(0.02)
    assert [time_against(each, Steady(0.02), 1).ratio for each in (loser, contender)] == [1.5, 1]
    assert loser.turns == 1 + 3 < contender.turns


@pytest.mark.parametrize(
    ("pace", "waited", "said"), [(1.1, 0.01, []), (1, 0.5, ["is busy"]), (1.5, 0, ["drifting"])]
)
def test_an_unfit_machine_is_named_once(caplog, pace, waited, said):
    monitor = NoiseMonitor()
    with caplog.at_level(logging.WARNING, "tilewright"):
        for seconds in [1, *[pace] * 40]:
            monitor.note("task", seconds, waited)
    assert all(words in line for words, line in zip(said, caplog.messages, strict=True))


class Recording(list):
    """Workers whose calls end one at a time. It notes which were busy together."""

    def __init__(self, count):
        super().__init__(range(count))
        self.busy, self.together = {}, []

    def start(self, worker, job, timeout):
        self.busy[worker] = job

    def finished(self):
        self.together.append(sorted(self.busy.values()))
        return [self.busy.popitem()]


@pytest.mark.parametrize(("threads", "beside"), [(4, None), (3, 1), (1, 3)])
def test_only_cores_that_the_measurement_leaves_compile_meanwhile(threads, beside):
    workers = Recording(4)
    executor = LocalExecutor(threads, workers, cores=4)
    executor.start(Job(["measure"], 1, timed=True))
    assert bool(executor.room(timed=False)) == bool(beside)
    if beside:
        executor.start(Job(["compile"] * 6, 1))
        executor.collect()
        assert workers.together[0] == [*["compile"] * beside, "measure"]


@pytest.mark.parametrize(
    ("queued", "times"),
    [(0.5, ([4, 4, 0.9, 4, 4], [3, 3, 1, 3, 3])), (0, ([4, 4, 0.9], [1, 1, 1]))],
    ids=["another program", "a virtual machine's host"],
)
def test_on_a_busy_machine_the_least_disturbed_turns_decide(
    monkeypatch, stopped_clock, queued, times
):
    monkeypatch.setattr(
        timing, "RunQueueWait", lambda: SimpleNamespace(share=queued, idle_threads=())
    )
    ours, theirs = map(itertools.cycle, times)
    runners = (SimpleNamespace(time=lambda _, each=each: next(each)) for each in (ours, theirs))
    assert time_against(*runners, 1).ratio == 0.9

"""How trials are run and ended, with made-up times."""

import itertools
import logging
from types import SimpleNamespace

import pytest

from tests.kernels import tasks_of
from tests.tuner.test_search import product
from tilewright.compiler.kin import entry_of
from tilewright.database.outbox import Outbox
from tilewright.database.store import Database
from tilewright.settings import Settings
from tilewright.tuner import measure
from tilewright.tuner.budget import Budget
from tilewright.tuner.conditions import Lookout
from tilewright.tuner.contest import AT_ROOFLINE, CONVERGED
from tilewright.tuner.fleet import Errand, ThisMachine
from tilewright.tuner.measure import Timing
from tilewright.tuner.opening import open_contests
from tilewright.tuner.peaks import Peaks
from tilewright.tuner.trials import Trials


class Scripted:
    """A fleet that compiles nothing. A kernel is its knobs, and `timing` says how it does."""

    def __init__(self, timing):
        self.timing, self.errands = timing, []

    def room(self, timed):
        return 0 if self.errands else 1

    def start(self, errand):
        self.errands.append(errand)

    def collect(self, waits):
        errand = self.errands.pop()
        if errand.timed:
            return [(errand, [self.timing(errand.jobs[0].args[2])])]
        return [(errand, [Kernel(job.args[2]) for job in errand.jobs])]


class Kernel(dict):
    weight_bytes = 0


def contest_after(timing, budget):
    with Database("a.db", create=True) as database:
        (contest,) = open_contests(database, tasks_of(product()), Settings.of(threads=1), seed=0)
    return contest, [record for _, record in Trials(Scripted(timing), [contest], budget).run()]


def test_one_lucky_time_loses_first_place_and_timing_it_again_is_not_counted():
    seen = []

    def timing(kernel):
        seen.append(kernel)
        is_second = len(seen) > 1 and kernel is seen[1]
        return Timing(0.9 if len(seen) == 2 else 1.2 if is_second else 1, 1e-3, 0, 0)

    contest, records = contest_after(timing, budget := Budget.of(12, None))
    assert [r.score for r in records if r.id == records[1].id] == [0.9, pytest.approx(1.05)]
    assert (contest.best_score, budget.used, len({r.id for r in records})) == (1, 12, 12)


def test_candidates_take_turns_with_the_default_and_are_scored_against_the_baseline():
    ratios = itertools.chain([0.5], itertools.repeat(1.2))
    for _ in ("from nothing", "from the database"):
        fleet = Scripted(lambda _: Timing(next(ratios), 1e-3, 0, 0))
        with Database("a.db", create=True) as database:
            tasks, settings = tasks_of(product()), Settings.of(threads=1)
            (contest,) = open_contests(database, tasks, settings, seed=0)
            results = list(Trials(fleet, [contest], Budget.of(4, None)).run())
            with Outbox(database, {contest.machine: [entry_of(contest.task)]}) as outbox:
                for result in results:
                    outbox.add(*result)
        later = [(r.score, r.baseline_seconds) for _, r in results if r.departures]
        assert len(later) >= 3 and set(later) == {(0.6, 2e-3)}
        assert contest.pacer in ({}, contest.search.default.knobs)
        assert not contest.pacer_settings.strict


def test_a_task_is_left_at_its_roofline_or_when_it_no_longer_improves():
    flops = 2 * 40 * 64 * 96
    for peak, ending in [(flops / 0.99e-3, AT_ROOFLINE), (flops / 0.5e-3, CONVERGED)]:
        timing, budget = Timing(1, 1e-3, 0, 0, Peaks(peak, 1e12)), Budget(100, 1e9, patience=10)
        assert contest_after(lambda _, same=timing: same, budget)[0].ending == ending
        under_way = 6  # a batch, and the next that was chosen meanwhile
        assert budget.used <= under_way + (ending == CONVERGED) * budget.patience


def test_a_task_opens_again_when_the_peak_was_gauged_too_low():
    peaks = itertools.chain([0.99e-3], itertools.repeat(0.5e-3))

    def timing(_):
        return Timing(1, 1e-3, 0, 0, Peaks(2 * 40 * 64 * 96 / next(peaks), 1e12))

    assert contest_after(timing, Budget(100, 1e9, patience=10))[0].ending == CONVERGED


class Steady:
    def __init__(self, seconds):
        self.seconds, self.turns = seconds, 0

    def time(self, repeats):
        self.turns += 1
        return self.seconds


def test_a_clear_loser_is_dropped_after_three_turns(monkeypatch):
    monkeypatch.setattr(measure, "CROWDED", 1e9)
    loser, rival = Steady(0.03), Steady(0.02)
    assert [measure._in_turn(each, Steady(0.02), 1).score for each in (loser, rival)] == [1.5, 1]
    assert loser.turns == 3 < rival.turns


@pytest.mark.parametrize(
    ("pace", "waited", "said"), [(1.1, 0.01, []), (1, 0.5, ["is busy"]), (1.5, 0, ["drifting"])]
)
def test_an_unfit_machine_is_named_once(caplog, pace, waited, said):
    lookout = Lookout()
    with caplog.at_level(logging.WARNING, "tilewright"):
        for seconds in [1, *[pace] * 40]:
            lookout.note("task", seconds, waited)
    assert all(words in line for words, line in zip(said, caplog.messages, strict=True))


class Recording(list):
    """Workers whose jobs end one at a time. It notes which were busy together."""

    def __init__(self, count):
        super().__init__(range(count))
        self.busy, self.together = {}, []

    def start(self, worker, job, timeout):
        self.busy[worker] = job

    def finished(self, waits):
        self.together.append(sorted(self.busy.values()))
        return [self.busy.popitem()]


@pytest.mark.parametrize(("threads", "beside"), [(4, None), (3, 1), (1, 3)])
def test_only_cores_that_the_measurement_leaves_compile_meanwhile(threads, beside):
    workers = Recording(4)
    machine = ThisMachine(Settings.of(threads=threads), workers, cores=4)
    machine.start(Errand(["measure"], 1, timed=True))
    assert bool(machine.room(timed=False)) == bool(beside)
    if beside:
        machine.start(Errand(["compile"] * 6, 1))
        machine.collect()
        assert workers.together[0] == [*["compile"] * beside, "measure"]


@pytest.mark.parametrize(
    ("queued", "times"),
    [(0.5, ([4, 4, 0.9, 4, 4], [3, 3, 1, 3, 3])), (0, ([4, 4, 0.9], [1, 1, 1]))],
    ids=["another program", "a virtual machine's host"],
)
def test_on_a_busy_machine_the_least_disturbed_turns_decide(monkeypatch, queued, times):
    monkeypatch.setattr(measure, "Queueing", lambda: SimpleNamespace(share=queued))
    ours, theirs = map(itertools.cycle, times)
    runners = (SimpleNamespace(time=lambda _, each=each: next(each)) for each in (ours, theirs))
    assert measure._in_turn(*runners, 1).score == 0.9

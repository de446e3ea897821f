"""What the search knows before it measures, and what it learns from other tasks."""

import math
import statistics
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest

import tilewright as tw
from tests.database.records import record
from tests.kernels import tasks_of
from tests.networks import Net
from tilewright.compiler.building import schedule_task
from tilewright.compiler.choices import best_knobs
from tilewright.compiler.kin import entry_of, machine_of
from tilewright.database.store import Database
from tilewright.schedule.departures import departing, departures_of
from tilewright.schedule.knobs import replaying
from tilewright.schedule.strain import HOPELESS, strain_of
from tilewright.schedule.traits import distance
from tilewright.settings import Settings
from tilewright.tuner.candidates import resolve
from tilewright.tuner.forecast import Experience, Point, expected_gains
from tilewright.tuner.opening import open_contests
from tilewright.tuner.search import Search

AVX2 = Settings.of("x86-64-v3", threads=1)


def product(rows=40, depth=64, width=96):
    net = Net()
    return net.model(net.linear(net.input(rows, depth), depth, width))


def candidate_of(model, settings=AVX2, **knobs):
    chosen = {f"direct.{name}": value for name, value in knobs.items()}
    found = resolve(*tasks_of(model), settings, replaying(chosen))
    assert chosen.items() <= found.knobs.items()
    return found


def descent(seed):
    """A search's candidates and their scores, where the best needs two knobs changed."""
    search = Search(partial(resolve, *tasks_of(product()), AVX2), seed)
    while candidate := search.ask():
        knobs = candidate.knobs
        score = abs(math.log2(knobs["direct.unroll"] / 16)) + knobs["direct.row_parts"]
        search.tell(candidate, 1 + score)
        yield candidate, 1 + score


@pytest.mark.parametrize("seed", "01")
def test_the_search_starts_from_the_default_never_repeats_and_shuns_strain(seed):
    asked, default = [c for c, _ in islice(descent(seed), 60)], candidate_of(product())
    assert asked[0].fingerprint == default.fingerprint
    assert len({candidate.fingerprint for candidate in asked}) == 60
    assert max(c.strain.total for c in asked) <= HOPELESS**2 * default.strain.total


def test_most_searches_descend_to_the_best_in_a_few_trials():
    scores = [[score for _, score in islice(descent(seed), 8)] for seed in "012345678"]
    assert scores[0][0] > statistics.median(map(min, scores)) == 2


def test_a_costly_algorithm_waits_its_turn_unless_the_default_fails():
    net = Net()
    (task,) = tasks_of(net.model(net.conv(net.input(1, 64, 30, 30), 64, 64, 3, 3)))

    def algorithms(score):
        search = Search(partial(resolve, task, AVX2), "0")
        while candidate := search.ask():
            search.tell(candidate, score)
            yield candidate.algorithm

    direct, default = (resolve(task, AVX2, replaying(k)) for k in ({"algorithm": "direct"}, {}))
    assert direct.strain.total > HOPELESS * default.strain.total
    assert "direct" not in islice(algorithms(1), 20)
    assert "direct" in islice(algorithms(None), 2)


def test_strain_sees_spills_idle_lanes_uneven_shares_and_a_full_cache():
    usual = candidate_of(product(240, 512, 512))
    cramped = replace(AVX2, target=replace(AVX2.target, registers=8))
    schedule = schedule_task(*tasks_of(product(240, 512, 512)), {}, AVX2)
    assert strain_of(schedule, cramped).registers > 1.5 > usual.strain.registers
    assert candidate_of(product(width=9)).strain.lanes > 1.3 > usual.strain.lanes
    halves = {"row_parts": 2, "column_parts": 1}
    shares = [candidate_of(product(48), Settings.of("x86-64-v3", n), **halves) for n in (2, 8)]
    assert [round(each.strain.shares) for each in shares] == [1, 4]
    whole = candidate_of(product(2048, 2048, 2048), row_parts=1, column_parts=1, depth_parts=1)
    assert whole.strain.cache > candidate_of(product(2048, 2048, 2048)).strain.cache


def test_departures_carry_a_change_from_one_default_to_another():
    changed = departures_of({"algorithm": "a", "a.parts": 8}, {"algorithm": "a", "a.parts": 4})
    assert changed == {"parts": 2.0}
    choose = departing(changed)
    picks = choose("algorithm", "ab", "b"), choose("b.parts", [3, 7, 12], 3), choose("n", [1, 2], 1)
    assert picks == ("b", 7, 1)


def test_tasks_are_nearer_the_more_alike_their_sizes_and_never_across_rules():
    net = Net()
    models = product(), product(48), product(1000, 900), net.model(net.Relu(net.input(40, 96)))
    own, *others = (task.traits for model in models for task in tasks_of(model))
    near, far, never = (distance(own, other) for other in others)
    assert 0 == distance(own, own) < near < far < never == math.inf


def test_the_cost_model_expects_most_of_what_helped_here_or_nearby():
    points = [Point("direct", each) for each in ({}, {"a": True}, {"b": True})]
    lesson = Experience()
    for number, score in enumerate([1, 0.8, 1.2]):
        lesson.add(str(number), points[number], score)
    helped, hurt = expected_gains(points[1:], Experience(), [(0.8, lesson)])
    assert helped > 10 * hurt
    built_on = [Point("direct", {name: True, "c": True}) for name in "ab"]
    helped, hurt = expected_gains(built_on, lesson, [])
    assert helped > 10 * hurt
    easy, strained = expected_gains([Point("direct", {"c": 2.0}, s) for s in (0, 0.2)], lesson, [])
    assert easy > strained
    untried = [Point("direct", {name: 2.0}) for name in ("row_parts", "decode.group")]
    parts, detail = expected_gains(untried, Experience(), [])
    assert parts > detail


def taught(model, settings, **knobs):
    """A database in which these knobs beat the default of a model's one task."""
    (task,), database = tasks_of(model), Database("a.db", create=True)
    database.register(machine_of(settings), [entry_of(task)])
    for score, own in ((1, {}), (0.8, knobs)):
        c = candidate_of(model, settings, **own)
        fields = {"knobs": c.knobs, "fingerprint": c.fingerprint, "departures": c.departures}
        database.add(machine_of(settings), record(score, task=task.key, **fields))
    return database


@pytest.mark.parametrize(("rows", "threads"), [(48, 1), (40, 2)], ids=["similar", "other threads"])
def test_a_search_begins_with_its_default_and_then_a_relatives_winner(rows, threads):
    with taught(product(rows), Settings.of("x86-64-v3", threads), unroll=2) as database:
        (contest,) = open_contests(database, tasks_of(product()), AVX2, seed=0)
    first = contest.search.ask()
    contest.search.tell(first, 1)
    assert (first.departures, contest.search.ask().knobs["direct.unroll"]) == ({}, 2)


def test_a_build_borrows_from_close_kin_and_says_so():
    tasks = [task for rows in (40, 48, 4000) for task in tasks_of(product(rows))]
    tasks[1].name, tasks[2].name = "near", "far"
    with taught(product(), AVX2, unroll=2) as database:
        said = "borrow the knobs of a similar kernel: 'near'. The others get their defaults"
        with pytest.warns(tw.TilewrightWarning, match=said):
            knobs, tuned = best_knobs(database, tasks, AVX2, strict=False)
        with pytest.raises(tw.TilewrightError, match="no record for these kernels: 'near', 'far'"):
            best_knobs(database, tasks, AVX2, strict=True)
    assert {task: each["direct.unroll"] for task, each in knobs.items()} == dict.fromkeys(
        tasks[:2], 2
    )
    assert tuned == {tasks[0]}

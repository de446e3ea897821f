"""The order in which a search proposes schedules, and what it takes from the database."""

import math
import statistics
from functools import partial
from itertools import islice

import pytest

from tests.database.records import record
from tests.kernels import tasks_of
from tests.networks import Net
from tilewright.compiler.tasks.features import distance
from tilewright.database.store import Database
from tilewright.options.settings import Settings
from tilewright.schedule.knobs import replaying
from tilewright.tuner.search.candidates import resolve
from tilewright.tuner.search.deltas import applying, deltas_of
from tilewright.tuner.search.descent import Search
from tilewright.tuner.search.warm_start import start_tasks

AVX2 = Settings.of("x86-64-v3", threads=1)


def product(rows=40, depth=64, width=96):
    net = Net()
    return net.model(net.linear(net.input(rows, depth), depth, width))


def candidate_of(task, **knobs):
    chosen = {f"direct.{name}": value for name, value in knobs.items()}
    found = resolve(task, replaying(chosen))
    assert chosen.items() <= found.knobs.items()
    return found


def descent(seed):
    """A search's candidates and their scores, where the best needs two knobs changed."""
    search = Search(partial(resolve, *tasks_of(product(), AVX2)), seed)
    while candidate := search.ask():
        knobs = candidate.knobs
        score = abs(math.log2(knobs["direct.unroll"] / 16)) + knobs["direct.row_parts"]
        search.tell(candidate, 1 + score)
        yield candidate, 1 + score


@pytest.mark.parametrize("seed", "01")
def test_the_search_starts_from_the_default_and_goes_on_past_its_neighbours(seed):
    asked = [candidate for candidate, _ in islice(descent(seed), 80)]
    assert asked[0].deltas == {} and len(asked[1].deltas) == 1
    assert len({candidate.fingerprint for candidate in asked}) == 80


def test_most_searches_descend_to_the_best_in_a_few_dozen_trials():
    scores = [[score for _, score in islice(descent(seed), 30)] for seed in "01234"]
    assert scores[0][0] > statistics.median(map(min, scores)) == 2


def test_a_costly_algorithm_waits_its_turn_unless_the_default_fails():
    net = Net()
    (task,) = tasks_of(net.model(net.conv(net.input(1, 64, 30, 30), 64, 64, 3, 3)), AVX2)

    def algorithms(score):
        search = Search(partial(resolve, task), "0")
        while candidate := search.ask():
            search.tell(candidate, score)
            yield candidate.algorithm

    assert "direct" not in islice(algorithms(1), 12)
    assert "direct" in islice(algorithms(None), 2)


def test_deltas_carry_a_change_from_one_default_to_another():
    changed = deltas_of({"algorithm": "a", "a.parts": 8}, {"algorithm": "a", "a.parts": 4})
    assert changed == {"parts": 2.0}
    choose = applying(changed)
    picks = choose("algorithm", "ab", "b"), choose("b.parts", [3, 7, 12], 3), choose("n", [1, 2], 1)
    assert picks == ("b", 7, 1)


def test_tasks_are_nearer_the_more_alike_their_sizes_and_never_across_rules():
    net = Net()
    models = product(), product(48), product(1000, 900), net.model(net.Relu(net.input(40, 96)))
    own, *others = (task.features for model in models for task in tasks_of(model))
    near, far, never = (distance(own, other) for other in others)
    assert 0 == distance(own, own) < near < far < never == math.inf


def taught(task, **knobs):
    """A database in which these knobs beat a task's default."""
    database = Database("a.db", create=True)
    database.register(task.backend.machine, [task.entry])
    for score, own in ((1, {}), (0.8, knobs)):
        c = candidate_of(task, **own)
        fields = {"knobs": c.knobs, "fingerprint": c.fingerprint, "departures": c.deltas}
        database.add(task.backend.machine, record(score, task=task.key, **fields))
    return database


@pytest.mark.parametrize(("rows", "threads"), [(48, 1), (40, 2)], ids=["similar", "other threads"])
def test_a_search_begins_with_its_default_and_then_a_known_winner(rows, threads):
    with taught(*tasks_of(product(rows), Settings.of("x86-64-v3", threads)), unroll=16) as database:
        (state,) = start_tasks(database, tasks_of(product(), AVX2), seed=0)
    first = state.search.ask()
    state.search.tell(first, 1)
    assert (first.deltas, state.search.ask().knobs["direct.unroll"]) == ({}, 16)


@pytest.mark.parametrize("default", [0, 2048])
def test_a_count_can_change_to_and_from_zero(default):
    options = 0, 2048, 4096
    for value in options:
        choose = applying(deltas_of({"lead": value}, {"lead": default}))
        assert choose("lead", options, default) == value
    assert applying({"lead": 2.0})("lead", options, default) == 2 * default

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import tasks_of
from tests.networks import Net
from tilewright.database.records import Record, winner
from tilewright.tuner import finals


@pytest.fixture(scope="module")
def two_products():
    net = Net()
    model = net.model(net.linear(net.linear(net.input(40, 64), 64, 96), 96, 32))
    return tasks_of(model)[0], tw.build(tw.from_onnx(model))


@pytest.fixture
def settle(two_products, monkeypatch):
    """Holds the first product's finals. Each stage gives every team's times of the two calls."""
    task, model = two_products

    def settle(scores, *stages):
        turns = ([np.broadcast_to(team, (6, 2)) for team in stage] for stage in stages)
        monkeypatch.setattr(finals, "_take_turns", lambda *_: next(turns))
        entrants = [record(name, score) for name, score in scores.items()]
        return finals.hold_finals({task: entrants}, lambda _: model)

    return settle


def record(name, score, weight_bytes=100):
    own = {"score": score, "departures": {} if name == "default" else {"unroll": 2.0}}
    return Record("task", "contraction", 1, {}, name, True, weight_bytes, **own)


def test_the_default_and_those_near_the_best_are_finalists():
    lucky, steady, _, default = records = list(map(record, "abcd", (0.8, 0.82, 0.9, 1)))
    assert finals.finalists(records, default) == [default, lucky, steady]


def test_the_best_of_another_algorithm_is_a_finalist_from_further_behind():
    scores = [("strassen", 0.8), ("strassen", 0.81), ("direct", 0.9), ("direct", 0.91), ("far", 1)]
    first, second, rival, *_ = records = [
        Record("task", "contraction", 1, {"algorithm": name}, str(score), True, score=score)
        for name, score in scores
    ]
    assert finals.finalists(records, None) == [first, rival, second]


def test_the_model_itself_overrules_a_lucky_time(settle):
    scores = {"default": 1, "lucky": 0.8, "steady": 0.82}
    revised = settle(scores, [(10, 5), (12, 5), (9, 5)], [(10, 5), (9, 5)])
    assert winner([*revised, record("slow", 0.9)]).fingerprint == "steady"
    assert [r.score for r in revised] == pytest.approx([0.8 / 0.9 / 1.02, 0.8 * 12 / 9, 0.8])


def test_a_win_in_the_model_does_not_count_without_one_alone(settle):
    assert winner(settle({"default": 1, "new": 1.01}, [(10, 5), (9, 5)])).fingerprint == "default"


WINS, LATE_LOSS = (9, 5), [(9, 5)] * 4 + [(10.5, 5)] * 2


@pytest.mark.parametrize(
    ("heat", "final", "expected"),
    [
        (WINS, WINS, "new"),
        (WINS, (10.1, 5), "default"),
        (LATE_LOSS, WINS, "default"),
        (WINS, LATE_LOSS, "default"),
        (WINS, (9, 5.5), "new"),
        (WINS, (9, 6.5), "default"),  # the next call loses more than this one gains
    ],
)
def test_a_winner_must_save_the_model_time_throughout(settle, heat, final, expected):
    revised = settle({"default": 1, "new": 0.8}, [(10, 5), heat], [(10, 5), final])
    assert winner(revised).fingerprint == expected


def test_smaller_weights_win_no_tie_from_outside_the_finals():
    revised, light, far = [record("default", 0.8)], record("light", 0.805, 50), record("far", 0.9)
    assert winner([*revised, light]) is light
    near = record("near", 0.81)
    put_back, behind = finals.outsiders([light, near, far, record("default", 1)], revised)
    assert (put_back.id, behind.id) == (light.id, near.id) and put_back.score < behind.score
    assert winner([*revised, put_back]).fingerprint == "default"


def test_the_last_winner_holds_its_place_while_it_leads_the_default():
    new, last, default = records = [record("new", 0.8), record("last", 0.9), record("default", 1)]
    assert finals.finalists(records, default, last) == [last, default, new]
    retimed = replace(last, score=1.1)
    assert finals.finalists([new, default, retimed], default, last) == [default, retimed, new]


@pytest.mark.parametrize(("default", "expected"), [(LATE_LOSS, "last"), (WINS, "default")])
def test_only_a_clear_loss_undoes_an_earlier_gain(settle, default, expected):
    revised = settle({"last": 0.9, "default": 1}, *[[(10, 5), default]] * 2)
    assert winner(revised).fingerprint == expected

import numpy as np
import pytest

import tilewright as tw
from tests.database.records import MACHINE, TASK, filled
from tests.kernels import tasks_of
from tests.networks import Net
from tilewright.database.records import Record, winner
from tilewright.tuner.measure import validation
from tilewright.tuner.measure.validation import shortlist


@pytest.fixture(scope="module")
def two_products():
    net = Net()
    model = net.model(net.linear(net.linear(net.input(40, 64), 64, 96), 96, 32))
    return tasks_of(model)[0], tw.build(tw.from_onnx(model))


@pytest.fixture
def settle(two_products, monkeypatch):
    """Names the first product's winner. Each stage gives every build's times of the two calls."""
    task, model = two_products

    def settle(scores, *stages):
        times = (np.stack([np.broadcast_to(b, (6, 2)) for b in stage], axis=1) for stage in stages)
        monkeypatch.setattr(validation, "_time_calls", lambda *_: [next(times)])
        records = [record(name, score) for name, score in scores.items()]
        (best,) = validation.validate({task: records}, lambda _: model)
        assert best.score == scores[best.fingerprint]
        return best.fingerprint

    return settle


def record(name, score, weight_bytes=100):
    own = {"score": score, "departures": {} if name == "default" else {"unroll": 2.0}}
    return Record(TASK, "contraction", 1, {}, name, True, weight_bytes, **own)


def test_the_default_and_those_near_the_best_are_shortlisted():
    lucky, steady, _, default = records = list(map(record, "abcd", (0.8, 0.82, 0.9, 1)))
    assert shortlist(records, default, None) == [default, lucky, steady]


def test_the_best_of_another_algorithm_is_shortlisted_from_further_behind():
    scores = [("strassen", 0.8), ("strassen", 0.81), ("direct", 0.9), ("direct", 0.91), ("far", 1)]
    first, second, contender, *_ = records = [
        Record("task", "contraction", 1, {"algorithm": name}, str(score), True, score=score)
        for name, score in scores
    ]
    assert shortlist(records, None, None) == [first, contender, second]


def test_the_model_itself_overrules_a_lucky_time(settle):
    scores = {"default": 1, "lucky": 0.8, "steady": 0.82}
    assert settle(scores, [(10, 5), (12, 5), (9, 5)], [(10, 5), (9, 5)]) == "steady"


def test_a_win_in_the_model_does_not_count_without_one_alone(settle):
    assert settle({"default": 1, "new": 1.01}, [(10, 5), (9, 5)]) == "default"


WINS, LATE_LOSS = (9, 5), [(9, 5)] * 4 + [(10.5, 5)] * 2


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (WINS, WINS, "new"),
        (WINS, (10.1, 5), "default"),
        (LATE_LOSS, WINS, "default"),
        (WINS, LATE_LOSS, "default"),
        (WINS, (9, 5.5), "new"),
        (WINS, (9, 6.5), "default"),  # the next call loses more than this one gains
    ],
)
def test_a_winner_must_save_the_model_time_throughout(settle, first, second, expected):
    assert settle({"default": 1, "new": 0.8}, [(10, 5), first], [(10, 5), second]) == expected


def test_smaller_weights_win_no_tie_without_being_validated():
    default, light, far = record("default", 0.8), record("light", 0.805, 50), record("far", 0.9)
    with filled("a.db", default, light, far) as database:
        assert winner(database.best(TASK, MACHINE, 1, False)).id == light.id
        database.confirm(MACHINE, default, strict=False)
        stored = database.best(TASK, MACHINE, 1, False)
    assert winner(stored).id == default.id
    assert [(r.score, r.verdict) for r in stored] == [
        (0.8, "confirmed"),
        (0.805, "rejected"),
        (0.9, None),
    ]


def test_the_last_winner_holds_its_place_while_it_leads_the_default():
    new, last, default = records = [record("new", 0.8), record("last", 0.9), record("default", 1)]
    assert shortlist(records, default, last) == [last, default, new]
    slow = record("slow", 1.1)
    assert shortlist([new, default, slow], default, slow) == [default, slow, new]


@pytest.mark.parametrize(("default", "expected"), [(LATE_LOSS, "last"), (WINS, "default")])
def test_only_a_clear_loss_undoes_an_earlier_gain(settle, default, expected):
    assert settle({"last": 0.9, "default": 1}, *[[(10, 5), default]] * 2) == expected

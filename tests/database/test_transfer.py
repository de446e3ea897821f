import json
import re
from pathlib import Path

import pytest

import tilewright as tw
from tests.commands import result
from tests.database.records import MACHINE, TASK, filled, record
from tilewright.database.exports import read_export, write_export
from tilewright.database.pruning import prune
from tilewright.database.records import winner
from tilewright.database.store import Database
from tilewright.database.transfer import contents, merge_rows
from tilewright.database.validation import checked_contents


def exported(database, name="a.jsonl"):
    write_export(Path(name), contents(database))
    return Path(name).read_text()


def imported(database):
    return merge_rows(database, lambda: read_export(Path("a.jsonl")))


@pytest.fixture
def text():
    with filled("source.db", record(1.0), record(0.5), record(None, failure="wrong")) as source:
        return exported(source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_comes_back_whole_and_a_second_import_changes_nothing(place, text, encoding):
    Path("a.jsonl").write_text(text + "\n", encoding, newline="\r\n")
    with Database(place, create=True) as database:
        assert imported(database)["trials"] == 3
        assert not any(imported(database).values())
        assert exported(database, "b.jsonl") == text


def test_merging_takes_the_later_verdict_whichever_way_it_goes(place):
    shared, confirmed = record(1.0), record(3.0, fingerprint="c" * 32)
    with filled(place, shared, record(2.0)) as ours, filled("b.db", shared, confirmed) as theirs:
        theirs.confirm(MACHINE, confirmed, strict=False)
        assert merge_rows(theirs, lambda: checked_contents(ours))["trials"] == 1
        assert merge_rows(ours, lambda: checked_contents(theirs))["trials"] == 2
        assert not any(merge_rows(ours, lambda: checked_contents(theirs)).values())
        assert [(r.score, r.verdict) for r in ours.best(TASK, MACHINE, 1, False)] == [
            (1, "rejected"),
            (2, None),
            (3, "confirmed"),
        ]
        assert exported(ours) == exported(theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: json.dumps(row)[:-9], "not valid JSON"),
        (lambda row: json.dumps(row | {"knobs": {"tile": "6x2; ret void"}}), "knobs.tile"),
        (lambda row: json.dumps(row | {"knobs": {"unroll": -4}}), "knobs.unroll"),
        (lambda row: json.dumps(row | {"score": float("nan")}), "score"),
        (lambda row: json.dumps(row | {"task": "b" * 32}), "not among the tasks"),
        (lambda row: json.dumps(row | {"table": "users"}), "table"),
    ],
)
def test_a_damaged_line_is_named_and_nothing_is_imported(place, text, change, message):
    *good, last = text.splitlines()
    Path("a.jsonl").write_text("\n".join([*good, change(json.loads(last))]))
    with Database(place, create=True) as database:
        with pytest.raises(tw.TilewrightError, match=f"line {len(good) + 1}: .*{message}"):
            imported(database)
        assert list(contents(database)) == []


def test_an_export_of_the_first_format_is_imported_whole(text):
    first = re.sub(
        ',"(traits|departures|verdict)":null', "", text.replace('"version":3', '"version":1')
    )
    assert len(first) < len(text)
    Path("a.jsonl").write_text(first)
    with Database("a.db", create=True) as database:
        imported(database)
        assert exported(database) == text


def test_an_export_of_a_newer_format_says_so(text):
    Path("a.jsonl").write_text(text.replace('"version":6', '"version":7', 1))
    with pytest.raises(tw.TilewrightError, match="newer Tilewright"):
        list(read_export(Path("a.jsonl")))


def test_pruning_keeps_every_best_record(place):
    fast = [record(0.5 + n / 1000, strict=False, weight_bytes=900 - 200 * n) for n in range(5)]
    others = record(0.9), record(0.95), record(2.0, rule_version=0), record(None, failure="crash")

    def winners():
        return [winner(database.best(TASK, MACHINE, v, s)) for v in (0, 1) for s in (False, True)]

    with filled(place, *fast, *others) as database:
        before = winners()
        assert prune(database, keep=1) == 2
        assert winners() == before
        assert prune(database, keep=1) == 0


def test_records_travel_between_checkouts_and_knobs_are_checked_at_the_build(mlp_file, caplog):
    tw.tune(tw.from_onnx(mlp_file), trials=8)
    result("tilewright db prune --keep 1")
    result("tilewright db export a.jsonl")
    Path("other").mkdir()
    for name in ("a.jsonl", "mlp.onnx"):
        Path(name).rename(f"other/{name}")
    result("tilewright db import other/a.jsonl --db b.db")
    result("tilewright db merge b.db --db c.db")
    assert result("build --db c.db")["tuned"] == 3

    forged = Path("other/a.jsonl").read_text().replace('"direct.tile":"', '"direct.tile":"9')
    Path("a.jsonl").write_text(forged)
    with Database("d.db", create=True) as database:
        imported(database)
    with pytest.warns(tw.TilewrightWarning, match="They get their defaults"):
        tw.build(tw.from_onnx("other/mlp.onnx"), db="d.db")
    assert "offers no 'direct.tile=9" in caplog.text and "elete" not in caplog.text


def test_the_winner_is_found_and_kept_behind_any_number_of_rejected_trials(place):
    lucky = [record(0.5 + n / 100, fingerprint=f"{n:032}") for n in range(20)]
    with filled(place, *lucky, steady := record(0.9, fingerprint="c" * 32)) as database:
        database.confirm(MACHINE, steady, strict=False)
        for _ in ("before pruning", "after it"):
            assert winner(database.best(TASK, MACHINE, 1, False)).id == steady.id
            prune(database, keep=2)
        assert [r.score for r in database.best(TASK, MACHINE, 1, False)] == [0.5, 0.51, 0.9]

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import tilewright as tw
from tilewright.database import tables
from tilewright.database.records import Machine, ModelEntry, Record, winner
from tilewright.database.store import Database

MACHINE = Machine("cpu", "avx2", 2)


def record(score, **fields):
    return Record(
        **{
            "task": "t",
            "rule": "r",
            "rule_version": 1,
            "knobs": {"n": 1},
            "fingerprint": str(score),
            "strict": True,
            "score": score,
        }
        | fields
    )


def filled(*records, path="a.db"):
    database = Database(path, create=True)
    database.register(MACHINE, [("t", "name", "definition")])
    for each in records:
        database.add(MACHINE, each)
    return database


def test_the_migrations_make_the_schema_that_the_code_expects():
    with filled(), sa.create_engine("sqlite:///a.db").connect() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": tables.VERSION_TABLE}
        )
        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_only_working_records_of_this_rule_version_and_math_are_best():
    good, loose, stale = record(0.9), record(0.5, strict=False), record(0.1, rule_version=0)
    with filled(good, loose, stale, record(None, failure="crash")) as database:
        assert database.best("t", MACHINE, 1, strict=False) == [loose, good]
        assert database.best("t", MACHINE, 1, strict=True) == [good]
        assert database.best("t", MACHINE, None, strict=True) == [stale, good]
        assert database.best("t", Machine("cpu", "avx2", 1), 1, strict=False) == []
        assert database.fingerprints("t", MACHINE, 1) == {"0.9", "0.5", "None"}
        assert database.stats()["failures"] == {"crash": 1}


def test_a_tie_goes_to_the_smaller_weights():
    big, small, slow = (record(s, weight_bytes=n) for s, n in [(1, 400), (1.005, 100), (1.1, 10)])
    assert winner([slow, big, small]) is small
    assert winner([slow, big]) is big


def test_text_stays_text():
    entry = ModelEntry("'); DROP TABLE trials; --", "digest", {"dims": {'"%s': 1}})
    with filled(record(1), path="a ?#%20 é.db") as database:
        database.remember_model(entry)
        database.remember_model(entry)
        assert (database.models(), database.stats()["trials"]) == ([entry], 1)
    assert Path("a ?#%20 é.db").exists()


def test_writers_on_one_database_lose_nothing():
    def write(_):
        with filled(*(record(1) for _ in range(10))):
            pass

    write(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    with Database("sqlite:///a.db") as database:
        assert database.stats()["trials"] == 50


def execute(statement):
    connection = sqlite3.connect("a.db", isolation_level=None)
    connection.execute(statement)
    connection.close()


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda: Path("a.db").write_text("notes " * 100), "not a Tilewright database"),
        (lambda: execute("CREATE TABLE trials (patient TEXT)"), "not a Tilewright database"),
        (
            lambda: (filled(), execute("UPDATE tilewright_version SET version_num = '9999'")),
            "newer",
        ),
    ],
)
def test_another_file_is_refused_untouched(prepare, message):
    prepare()
    before = Path("a.db").read_bytes()
    with pytest.raises(tw.TilewrightError, match=message):
        Database("a.db", create=True)
    assert Path("a.db").read_bytes() == before


def test_only_tuning_creates_a_database():
    with pytest.raises(tw.TilewrightError, match=r"no database at a\.db"):
        Database("a.db")
    with pytest.raises(tw.TilewrightError, match="Check the path"):
        Database("no/such/folder/a.db", create=True)
    assert not list(Path().iterdir())


def test_a_password_is_not_repeated():
    with pytest.raises(tw.TilewrightError) as caught:
        Database("nosuchdialect://me:secret@localhost/db")
    assert "secret" not in str(caught.value)

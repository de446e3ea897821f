import sqlite3
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import tilewright as tw
from tests.database.records import MACHINE, TASK, filled, record
from tilewright.database import tables
from tilewright.database.records import Machine, ModelEntry, TaskEntry, winner
from tilewright.database.store import Database


def test_the_migrations_make_the_schema_that_the_code_expects(place):
    with filled(place) as database, database.transaction() as connection:
        options = {"version_table": tables.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_a_database_of_the_first_schema_is_upgraded_whole(place):
    with filled(place, old := record(0.5)) as database, database.transaction(True) as connection:
        for statement in (
            "ALTER TABLE tasks DROP COLUMN traits",
            "ALTER TABLE trials DROP COLUMN departures",
            "ALTER TABLE trials DROP COLUMN verdict",
            "DROP TABLE plans",
            "DROP TABLE measurements",
            f"UPDATE {tables.VERSION_TABLE} SET version_num = '0001'",
        ):
            connection.execute(sa.text(statement))
    with Database(place, create=True) as database:
        assert database.best(TASK, MACHINE, 1, strict=True) == [old]
        database.register(MACHINE, [TaskEntry(TASK, "name", "definition", {"rows": 3})])
        assert [task.traits for task in database.tasks()] == [{"rows": 3}]


def test_only_working_records_of_this_rule_version_and_math_are_best(place):
    good, loose, stale = record(0.9), record(0.5, strict=False), record(0.1, rule_version=0)
    crash = record(None, failure="crash")
    with filled(place, good, loose, stale, crash) as database:
        assert database.best(TASK, MACHINE, 1, strict=False) == [loose, good]
        assert database.best(TASK, MACHINE, 1, strict=True) == [good]
        assert database.best(TASK, MACHINE, None, strict=True) == [stale, good]
        assert database.best(TASK, Machine("cpu", "avx2", 1), 1, strict=False) == []
        tried = {each.fingerprint for each in (good, loose, crash)}
        assert database.fingerprints(TASK, MACHINE, 1) == tried
        assert database.stats()["failures"] == {"crash": 1}


def test_a_tie_goes_to_the_smaller_weights():
    big, small, slow = (record(s, weight_bytes=n) for s, n in [(1, 400), (1.005, 100), (1.1, 10)])
    assert winner([slow, big, small]) is small
    assert winner([slow, big]) is big


def test_text_stays_text(place):
    entry = ModelEntry("'); DROP TABLE trials; --", "digest", {"dims": {'"%s': 1}})
    with filled(place, record(1)) as database:
        database.remember_model(entry)
        database.remember_model(entry)
        assert (database.models(), database.stats()["trials"]) == ([entry], 1)


def test_a_path_is_not_taken_for_a_url():
    filled("a ?#%20 é.db").close()
    assert Path("a ?#%20 é.db").exists()


def test_a_newer_database_is_refused_untouched(place):
    with filled(place, record(1)) as database:
        newer = sa.text(f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
        database.transact(lambda connection: connection.execute(newer), writes=True)
        with pytest.raises(tw.TilewrightError, match="newer Tilewright"):
            Database(place, create=True)
        assert database.rows(sa.text(f"SELECT * FROM {tables.VERSION_TABLE}")) == [("9999",)]
        assert database.stats()["trials"] == 1


def foreign_table():
    connection = sqlite3.connect("a.db", isolation_level=None)
    connection.execute("CREATE TABLE trials (patient TEXT)")
    connection.close()


@pytest.mark.parametrize("prepare", [lambda: Path("a.db").write_text("notes " * 99), foreign_table])
def test_another_file_is_refused_untouched(prepare):
    prepare()
    before = Path("a.db").read_bytes()
    with pytest.raises(tw.TilewrightError, match="not a Tilewright database"):
        Database("a.db", create=True)
    assert Path("a.db").read_bytes() == before


def test_only_tuning_creates_a_database():
    with pytest.raises(tw.TilewrightError, match=r"no database at a\.db"):
        Database("a.db")
    with pytest.raises(tw.TilewrightError, match="Check the path"):
        Database("no/such/folder/a.db", create=True)
    assert not list(Path().iterdir())

"""What a database meets when a team shares it: crowds, outages, full disks and secrets."""

import ctypes
import logging
import resource
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa

import tilewright as tw
from tests import forking
from tests.commands import run, run_alone
from tests.database.postgres import PASSWORD
from tests.database.records import MACHINE, TASK, filled, record
from tests.programs import free_port
from tests.waiting import wait_until
from tilewright.database import connection, outbox
from tilewright.database.nights import Outcome, add_outcome, history
from tilewright.database.records import ModelEntry, TaskEntry
from tilewright.database.store import Database, insert_trial
from tilewright.database.tables import trials
from tilewright.database.transfer import merge_rows
from tilewright.database.validation import checked_contents

WRITER = """
import sys
from tests.database.records import filled, record
print(flush=True)
input()
filled(sys.argv[1], *(record(1) for _ in range(25)))
"""


def test_eight_writers_on_a_new_database_lose_no_trial(place):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command = [*forking.python(), "-c", WRITER, place]
    writers = [subprocess.Popen(command, **pipes) for _ in range(8)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:  # all at once
        writer.stdin.write(b"\n")
    assert [writer.wait() for writer in writers] == [0] * 8
    with Database(place) as database:
        assert database.stats()["trials"] == 200


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_a_writer_sees_what_the_one_before_it_did_whatever_the_servers_default(server, level):
    place, trial = server.new_database(), record(1)
    name = place.rpartition("/")[2]
    with psycopg.connect(place, autocommit=True) as admin, ThreadPoolExecutor(1) as pool:
        admin.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = '{level}'")
        with filled(place) as first, Database(place) as second:
            with first.transaction(writes=True) as writing:
                insert_trial(writing, MACHINE, trial)
                later = pool.submit(second.add, MACHINE, replace(trial, score=2.0))
                wait_until(lambda: admin.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
            later.result()
            assert [r.score for r in first.best(TASK, MACHINE, 1, False)] == [2]


@pytest.mark.parametrize(
    "form",
    [
        "127.0.0.1:{down},127.0.0.1:{up}/{name}?target_session_attrs=read-write",
        "[::1]:{down},127.0.0.1:{up},127.0.0.1:{down}/{name}",
        "/{name}?host=127.0.0.1:{down}&host=127.0.0.1:{up}",
        "/{name}?host=127.0.0.1,127.0.0.1&port={down},{up}",
    ],
)
def test_of_several_hosts_the_first_that_answers_is_used(server, form):
    place = server.new_database()
    rest = form.format(down=free_port(), up=server.port, name=place.rpartition("/")[2])
    with filled(f"postgresql://team:{PASSWORD}@{rest}", record(1)) as database:
        assert database.name == f"postgresql://team:***@{rest.partition('?')[0]}"
    with Database(place) as database:
        assert database.stats()["trials"] == 1


def test_a_server_with_no_encoding_keeps_any_text(server):
    place = server.new_database("ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    with filled(place, record(None, failure="error", detail="3×4")) as database:
        assert database.rows(sa.select(trials.c.detail)) == [("3×4",)]


def test_nul_and_lone_surrogates_in_a_failure_are_stored_spelled_out(place):
    text = "a\0b\udcff é"
    with filled(place, record(None, failure="crash", detail=text)) as database:
        database.register(MACHINE, [TaskEntry("b" * 32, text, text)])
        for _ in range(2):
            database.remember_model(ModelEntry("/m\udcff.onnx", "c" * 32, {}))
        assert database.rows(sa.select(trials.c.detail)) == [(r"a\x00b\udcff é",)]
        assert database.tasks()[1].name == r"a\x00b\udcff é"
        assert database.stats()["models"] == [r"/m\udcff.onnx"]


def test_a_night_keeps_the_text_of_its_problem(place):
    with filled(place) as database:
        add_outcome(database, Outcome("net", "/net.onnx", MACHINE, "failed", problem="a\0b\udcff"))
        assert [night.problem for night in history(database, "net", MACHINE)] == ["a\0b\udcff"]


def test_an_older_file_with_nul_in_a_failure_can_be_merged(place):
    with filled("old.db", record(None, failure="crash")) as old, filled(place) as database:
        with old.transaction(writes=True) as writing:
            writing.exec_driver_sql("UPDATE trials SET detail = ?", ("a\0b",))
        merge_rows(database, lambda: checked_contents(old))
        assert database.rows(sa.select(trials.c.detail)) == [(r"a\x00b",)]


def test_a_query_waits_for_a_server_that_comes_back(server):
    with filled(server.new_database(), record(1)) as database:
        server.stop()
        revival = threading.Timer(0.3, server.start)
        revival.start()
        assert database.stats()["trials"] == 1
        revival.join()


def test_trials_measured_during_an_outage_arrive_afterwards(server, caplog):
    caplog.set_level(logging.INFO, "tilewright")
    with filled(server.new_database()) as database:
        with outbox.Outbox(database, {MACHINE: [TaskEntry(TASK, "name", "definition")]}) as box:
            box.add(MACHINE, record(1))
            server.stop()
            box.add(MACHINE, record(2))
            box.add(MACHINE, record(3))
            server.start()
        assert [r.score for r in database.best(TASK, MACHINE, 1, False)] == [1, 2, 3]
    assert "trials wait in" in caplog.text
    assert PASSWORD not in caplog.text


def test_trials_outlast_an_outage_that_outlasts_the_run(server, monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    place = server.new_database()
    with filled(place) as database:
        box = outbox.Outbox(database, {MACHINE: [TaskEntry(TASK, "name", "definition")]})
        server.stop()
        with pytest.warns(match="db merge"), pytest.raises(tw.TilewrightError), box:
            box.add(MACHINE, record(1))
        server.start()
        (spare,) = tmp_path.glob("tilewright-unsaved-*.db")
        run(f"tilewright db merge {spare} --db {place}")
        assert database.stats()["trials"] == 1


def test_a_password_reaches_no_output(server, mlp_file):
    place = server.new_database()
    lines = "tune mlp.onnx --trials 3", "build", "tilewright report", "tilewright db export a.jsonl"
    said = [run(f"{line} --db {place}") for line in lines]
    assert not any(PASSWORD in done.stdout + done.stderr for done in said)
    for name in ("model.tw", "report.html", "a.jsonl"):
        assert PASSWORD.encode() not in Path(name).read_bytes()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:secret@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:{port}/db?password=secret",
        "postgresql://me:a@secret@127.0.0.1:{port}/db",
        "postgresql:/me:secret@127.0.0.1:{port}/db",
        "postgresql://me:secret@127.0.0.1:{port},127.0.0.1:{port}/db",
        "postgresql://me:1,secret/x@127.0.0.1:{port},127.0.0.1:{port}/db",
        "postgresql://me:a@secret,b@127.0.0.1:{port},127.0.0.1:{port}/db",
        "postgresql://me:secret,127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:{port},127.0.0.1:{port}/db?password=secret",
        "postgresql://127.0.0.1:{port}/db?password=a@secret",
        "postgresql://me:secret@/db?host=127.0.0.1,127.0.0.1&port={port}",
        "nosuchdialect://me:secret@127.0.0.1:{port}/db",
    ],
)
def test_a_password_is_not_repeated_in_an_error(url):
    with pytest.raises(tw.TilewrightError) as caught:
        Database(url.format(port=free_port()), create=True)
    assert "secret" not in str(caught.value)


def obey_permissions():
    """Root would write to a read-only file, so it gives that power up."""
    drop_capability, override_permissions = 24, 1
    ctypes.CDLL(None).prctl(drop_capability, override_permissions, 0, 0, 0)


def test_a_read_only_or_full_database_builds_but_does_not_tune(mlp_file):
    tw.tune(tw.from_onnx(mlp_file), trials=3, db="a.db")
    before = Path("a.db").read_bytes()

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "free space" in run_alone("tune mlp.onnx --db a.db", 1, preexec_fn=fill_disk).stderr
    Path("a.db").chmod(0o444)
    assert "writable" in run_alone("tune mlp.onnx --db a.db", 1, preexec_fn=obey_permissions).stderr
    assert "(3 tuned)" in run_alone("build --db a.db", preexec_fn=obey_permissions).stdout
    assert Path("a.db").read_bytes() == before

"""What a database meets when a team shares it: crowds, outages, full disks and secrets."""

import ctypes
import logging
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tilewright as tw
from tests.commands import run
from tests.database.postgres import PASSWORD
from tests.database.records import MACHINE, TASK, filled, record
from tests.programs import free_port
from tilewright.database import connection, outbox
from tilewright.database.records import TaskEntry
from tilewright.database.store import Database

WRITER = """
import sys
from tests.database.records import filled, record
print(flush=True)
input()
filled(sys.argv[1], *(record(1) for _ in range(25)))
"""


def test_eight_writers_on_a_new_database_lose_no_trial(place):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "env": env}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, place], **pipes) for _ in range(8)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:  # all at once
        writer.stdin.write(b"\n")
    assert [writer.wait() for writer in writers] == [0] * 8
    with Database(place) as database:
        assert database.stats()["trials"] == 200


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
    monkeypatch.setattr(connection, "PATIENCE", 0.1)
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

    assert "free space" in run("tune mlp.onnx --db a.db", 1, preexec_fn=fill_disk).stderr
    Path("a.db").chmod(0o444)
    assert "writable" in run("tune mlp.onnx --db a.db", 1, preexec_fn=obey_permissions).stderr
    assert "(3 tuned)" in run("build --db a.db", preexec_fn=obey_permissions).stdout
    assert Path("a.db").read_bytes() == before

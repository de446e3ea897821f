import hashlib

from tilewright.database.records import Machine, Record, TaskEntry
from tilewright.database.store import Database

MACHINE, TASK = Machine("cpu", "avx2", 2), "a" * 32


def record(score, **fields):
    fingerprint = hashlib.sha256(repr(score).encode()).hexdigest()
    schedule = {"knobs": {"n": 1}, "fingerprint": fingerprint, "strict": True}
    times = {"score": score, "seconds": score, "baseline_seconds": score and 1.0}
    return Record(**{"task": TASK, "rule": "r", "rule_version": 1} | schedule | times | fields)


def filled(place, *records):
    database = Database(place, create=True)
    database.register(MACHINE, [TaskEntry(TASK, "name", "definition")])
    for each in records:
        database.add(MACHINE, each)
    return database

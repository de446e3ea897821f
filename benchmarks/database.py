"""Times the queries of `build --from-db`, and the start of `tune`, among a million trials.

python -m benchmarks.database [DB]

A fifth of the trials are of the model's own tasks. DB must be new; the default is an SQLite file.
"""

import random
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import tilewright as tw
from benchmarks.models import MODELS
from tilewright.compiler.building import stored_knobs
from tilewright.compiler.compilation import Compilation
from tilewright.database.records import Machine, TaskEntry
from tilewright.database.store import Database, insert_new
from tilewright.database.tables import trials

TOTAL, OTHER_TASKS = 1_000_000, 400


def _fill(database: Database, own: list[str], machine: Machine) -> None:
    """Fill a database with slower copies of its real trials."""
    others = [uuid.uuid4().hex for _ in range(OTHER_TASKS)]
    database.register(machine, [TaskEntry(key, "other", "") for key in others])
    real = {key: asdict(database.best(key, machine, None, False)[0]) for key in own}
    for _ in range(TOTAL // 10_000):
        rows = []
        for _ in range(10_000):
            row, now = dict(real[random.choice(own)]), datetime.now(UTC)
            row["task"] = row["task"] if random.random() < 0.2 else random.choice(others)
            row |= {"id": uuid.uuid4().hex, "fingerprint": uuid.uuid4().hex, "target": machine.id}
            rows.append(row | {"score": random.uniform(2, 9), "measured_at": now, "scored_at": now})
        database.transact(partial(_insert, rows), writes=True)


def _insert(rows, connection) -> None:
    insert_new(connection, trials, *rows)


def _until_searching(*words: object) -> float:
    """Return the seconds from the launch of `tune` to its first line of progress."""
    start, tune = time.perf_counter(), Path(sys.executable).with_name("tune")
    with subprocess.Popen([tune, *map(str, words)], stderr=subprocess.PIPE, text=True) as tuner:
        next(line for line in tuner.stderr if "trial" in line)
        seconds = time.perf_counter() - start
        tuner.terminate()
        tuner.communicate()
    return seconds


def main(db: str) -> None:
    model = MODELS["mobilenetv2"]
    compilation = Compilation(model.imported())
    path, tasks = model.path(), compilation.tasks
    tw.tune(compilation.module, trials=len(tasks), db=db)
    with Database(db) as database:
        _fill(database, [task.key for task in tasks], tasks[0].backend.machine)
    start = time.perf_counter()
    stored_knobs(compilation, db, needs_records=True)
    print(f"build's queries for {len(tasks)} tasks: {time.perf_counter() - start:.2f} s")
    print(f"tune, until it searches: {_until_searching(path, '--db', db):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*sys.argv[1:] or [f"{folder}/a.db"])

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
from tilewright.compiler.choices import best_knobs
from tilewright.compiler.kin import machine_of
from tilewright.database.records import TaskEntry
from tilewright.database.store import Database, insert_new
from tilewright.database.tables import trials
from tilewright.settings import Settings
from tilewright.tasks import extract_tasks
from tilewright.transform.pipeline import optimize

TOTAL, OTHER_TASKS = 1_000_000, 400


def _fill(database: Database, own: list[str], settings: Settings) -> None:
    """With slower copies of real trials."""
    machine, others = machine_of(settings), [uuid.uuid4().hex for _ in range(OTHER_TASKS)]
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
    """From the launch of `tune` to its first line of progress."""
    start, tune = time.perf_counter(), Path(sys.executable).with_name("tune")
    with subprocess.Popen([tune, *map(str, words)], stderr=subprocess.PIPE, text=True) as tuner:
        next(line for line in tuner.stderr if "trial" in line)
        seconds = time.perf_counter() - start
        tuner.terminate()
        tuner.communicate()
    return seconds


def main(db: str) -> None:
    path, settings = MODELS["mobilenetv2"].path(), Settings.of()
    module = tw.from_onnx(path)
    tasks = extract_tasks(optimize(module))
    tw.tune(module, trials=len(tasks), db=db)
    with Database(db) as database:
        _fill(database, [task.key for task in tasks], settings)
    start = time.perf_counter()
    with Database(db) as database:
        best_knobs(database, tasks, settings, strict=True)
    print(f"build's queries for {len(tasks)} tasks: {time.perf_counter() - start:.2f} s")
    print(f"tune, until it searches: {_until_searching(path, '--db', db):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*sys.argv[1:] or [f"{folder}/a.db"])

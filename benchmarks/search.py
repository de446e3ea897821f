"""What a budget of trials buys on whole models, and how alike the runs come out.

    python -m benchmarks.search [NAME ...] [--parts repeat long transfer] [--folder DIR]

repeat    five runs of 500 trials from nothing, the last beside a busy process
long      the first of those, continued to 5,000 trials
transfer  100 trials of ResNet-50, on a database that knows ResNet-18 and MiniLM

A run that the folder holds already is not made again. Then all of a model's builds take turns.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tilewright as tw
from benchmarks.models import FOLDER, MODELS, dim_flags, example
from tilewright.bench.timing import latencies
from tilewright.compiler.compilation import Compilation
from tilewright.tuner.budget import Budget
from tilewright.tuner.tuning import Tuning

_EARLIER, _WARM_STARTED = ("resnet18", "minilm"), "resnet50"


def _tune(name: str, trials: int, db: Path) -> dict[str, object]:
    """Run `tune` as a user would, with an empty cache, and time it from outside."""
    model, program = MODELS[name], Path(sys.executable).with_name("tune")
    words = program, model.path(), *dim_flags(model.dims), "--trials", trials, "--db", db, "--json"
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TILEWRIGHT_CACHE": cache}
        done = subprocess.run(map(str, words), capture_output=True, text=True, check=True, env=env)
    notes = [line for line in done.stderr.splitlines() if line.startswith(("note", "warning"))]
    return json.loads(done.stdout) | {"wall": time.perf_counter() - start, "notes": notes}


@contextlib.contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _run(name: str, label: str, db: Path) -> dict[str, object]:
    if label == "5000":
        shutil.copyfile(db.with_name(f"{name}.run 1.db"), db)
        budget = Budget(4500, math.inf, patience=math.inf)
        Tuning(budget, db).run(Compilation(MODELS[name].imported()), times_the_model=False)
        return {"trials": 500 + budget.used, "wall": budget.elapsed}
    if label == "warm start":
        for earlier in _EARLIER:
            _tune(earlier, 500, db)
        return _tune(name, 100, db)
    with _busy_process() if label == "busy" else contextlib.nullcontext():
        return _tune(name, 500, db)


def _report(name: str, folder: Path, seconds: float) -> None:
    runs = {p.stem.partition(".")[2]: p for p in sorted(folder.glob(f"{name}.*.json"))}
    module = MODELS[name].imported()
    builds = {label: tw.build(module, db=path.with_suffix(".db")) for label, path in runs.items()}
    builds |= {label: tw.build(module) for label in ("untuned", "untuned again")}
    feeds = {info.name: example(info.name, tuple(info.shape)) for info in builds["untuned"].inputs}
    runners = {label: partial(model.run, feeds) for label, model in builds.items()}
    times = latencies(runners, seconds=seconds, pauses=False)
    print(f"\n| {name} | trials | seconds | ms | over untuned | kernels alone / model | notes |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for label, own in times.items():
        run = json.loads(runs[label].read_text()) if label in runs else {}
        sums = f"{run['kernels_ms'] / run['tuned_ms']:.3f}" if "tuned_ms" in run else ""
        cells = run.get("trials", 0), f"{run.get('wall', 0):.0f}", f"{1e3 * own:.3f}"
        ratio, notes = f"{own / times['untuned']:.3f}", " ".join(run.get("notes", ()))
        print("|", " | ".join(map(str, (label, *cells, ratio, sums, notes))), "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["mobilenetv2", "resnet50", "minilm"])
    parser.add_argument("--parts", nargs="*", default=["repeat", "long", "transfer"])
    parser.add_argument("--folder", type=Path, default=FOLDER / "search")
    parser.add_argument("--seconds", type=float, default=45, help="for the builds' turns")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        labels = {
            "repeat": ["run 1", "run 2", "run 3", "run 4", "busy"],
            "long": ["run 1", "5000"],
            "transfer": ["run 1", "warm start"] * (name == _WARM_STARTED),
        }
        for label in (label for part in args.parts for label in labels[part]):
            db = args.folder / f"{name}.{label}.db"
            if not db.with_suffix(".json").exists():
                db.unlink(missing_ok=True)
                db.with_suffix(".json").write_text(json.dumps(_run(name, label, db)))
        _report(name, args.folder, args.seconds)


if __name__ == "__main__":
    main()

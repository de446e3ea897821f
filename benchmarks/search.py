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
import shutil
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import tilewright as tw
from benchmarks.models import CACHE, MODELS, example
from tilewright.compiler.building import compile_task, stored_knobs
from tilewright.settings import Settings
from tilewright.tasks import extract_tasks
from tilewright.timing import in_lockstep
from tilewright.transform.pipeline import optimize
from tilewright.tuner.budget import Budget
from tilewright.tuner.measure import Bench, runner_of
from tilewright.tuner.opening import is_cold
from tilewright.tuner.sample import Sample
from tilewright.tuner.tuning import run_search

_TEACHERS, _PUPIL = ("resnet18", "minilm"), "resnet50"


def _module(name: str) -> tw.ir.IRModule:
    return tw.from_onnx(MODELS[name].path(), dims=MODELS[name].dims)


def _tune(name: str, trials: int, db: Path) -> dict[str, object]:
    """As a user would, and timed from outside."""
    dims = [f"--dim={dim}={size}" for dim, size in MODELS[name].dims.items()]
    program = Path(sys.executable).with_name("tune")
    words = program, MODELS[name].path(), *dims, "--trials", trials, "--db", db, "--json"
    start = time.perf_counter()
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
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
        fused, budget = optimize(_module(name)), Budget(4500, math.inf, patience=math.inf)
        run_search(fused, extract_tasks(fused), Settings.of(), budget, db)
        return {"trials": 500 + budget.used, "wall": budget.elapsed}
    if label == "taught":
        for teacher in _TEACHERS:
            _tune(teacher, 500, db)
        return _tune(name, 100, db)
    with _busy_process() if label == "busy" else contextlib.nullcontext():
        return _tune(name, 500, db)


def _kernels_over_model(name: str, db: Path, model: Callable[[], object]) -> float:
    """Each of a build's kernels is timed alone, as a trial is, and in turn with the whole."""
    settings, tasks = Settings.of(), extract_tasks(optimize(_module(name)))
    knobs, cold = stored_knobs(db, tasks, settings).knobs, is_cold(tasks, settings)
    alone = {
        task: runner_of(
            Bench(task.key, task.func, settings, cold),
            task.key,
            Sample.of(task.func),
            compile_task(task, knobs[task], settings),
        )
        for task in tasks
    }

    def ratio() -> float:
        kernels = sum(task.calls * [r.time(3), r.time(3)][-1] for task, r in alone.items())
        return kernels / timeit.repeat(model, number=1, repeat=3)[-1]

    return statistics.median(ratio() for _ in range(40))


def _report(name: str, folder: Path, seconds: float) -> None:
    runs = {p.stem.partition(".")[2]: p for p in sorted(folder.glob(f"{name}.*.json"))}
    module = _module(name)
    builds = {label: tw.build(module, db=path.with_suffix(".db")) for label, path in runs.items()}
    builds |= {label: tw.build(module) for label in ("untuned", "untuned again")}
    feeds = {info.name: example(info.name, tuple(info.shape)) for info in builds["untuned"].inputs}
    runners = {label: partial(model.run, feeds) for label, model in builds.items()}
    times = in_lockstep(runners, seconds)
    print(f"\n| {name} | trials | seconds | ms | over untuned | tune's kernels / model | notes |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for label, own in times.items():
        run = json.loads(runs[label].read_text()) if label in runs else {}
        sums = f"{run['kernels_ms'] / run['tuned_ms']:.3f}" if "tuned_ms" in run else ""
        cells = run.get("trials", 0), f"{run.get('wall', 0):.0f}", f"{1e3 * own:.3f}"
        ratio, notes = f"{own / times['untuned']:.3f}", " ".join(run.get("notes", ()))
        print("|", " | ".join(map(str, (label, *cells, ratio, sums, notes))), "|")
    ratio = _kernels_over_model(name, runs["run 1"].with_suffix(".db"), runners["run 1"])
    print(f"\nRun 1's kernels over its model, timed in turn: {ratio:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["mobilenetv2", "resnet50", "minilm"])
    parser.add_argument("--parts", nargs="*", default=["repeat", "long", "transfer"])
    parser.add_argument("--folder", type=Path, default=CACHE / "search")
    parser.add_argument("--seconds", type=float, default=45, help="for the builds' turns")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        labels = {
            "repeat": ["run 1", "run 2", "run 3", "run 4", "busy"],
            "long": ["run 1", "5000"],
            "transfer": ["run 1", "taught"] * (name == _PUPIL),
        }
        for label in (label for part in args.parts for label in labels[part]):
            db = args.folder / f"{name}.{label}.db"
            if not db.with_suffix(".json").exists():
                db.unlink(missing_ok=True)
                db.with_suffix(".json").write_text(json.dumps(_run(name, label, db)))
        _report(name, args.folder, args.seconds)


if __name__ == "__main__":
    main()

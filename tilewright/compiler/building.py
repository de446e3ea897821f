"""Defines `build`, which compiles a model with the best knobs that the database has."""

import contextlib
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.base.files import PathLike
from tilewright.base.target import level_of, resolve_target, target_name
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.plans import stored_curve, with_plan
from tilewright.compiler.precision import with_precision
from tilewright.compiler.sources import find_source
from tilewright.compiler.tasks.extraction import Task
from tilewright.compiler.tasks.records import NoRecords, best_knobs, recorded_knobs
from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.frontend.loading import import_model
from tilewright.frontend.onnx.opening import SampleShapes
from tilewright.ir import IRModule
from tilewright.ir.graph import Reading
from tilewright.options.config import Options, checked_budget, checked_measure
from tilewright.options.settings import Settings, target_names
from tilewright.runtime.artifact import Manifest
from tilewright.runtime.model import Model, artifact_of
from tilewright.schedule.knobs import Knobs

if TYPE_CHECKING:
    from tilewright.database.store import Database

_NARROWING = {"error", "measure", "precision"}
_log = logging.getLogger(__name__)


def build(
    module: IRModule,
    *,
    db: PathLike | None = None,
    threads: int | None = None,
    target: str | Sequence[str] = "host",
    math: str = "fast",
    strict: bool = False,
    place: Mapping[str, str] | None = None,
    error: float | None = None,
    measure: str | None = None,
    precision: str | None = None,
) -> Model:
    """Compile a module from the best records in `db`, or without one from analytic defaults.

    A kernel with no record for this many threads is a warning, or with `strict` an error.
    `place` puts nodes, by name or operator type, on "cpu" or "cuda". `error` picks the fastest
    stored plan within it, in the `measure` that was tuned for unless another is named. `precision`
    narrows the layers with no measure of the error.
    Given several targets, the build holds them all, and runs the best that the CPU can.
    """
    each = [
        Settings.of(_target_for(db, name), threads, math, place) for name in target_names(target)
    ]
    measure = checked_measure(measure, error)
    require_database(error := checked_budget(error, precision), db)
    fleet = [_as_asked(one, precision, error, measure, db) for one in for_targets(module, each)]
    return build_from(fleet, db, needs_records=strict)


def for_targets(module: IRModule, settings: Sequence[Settings]) -> list[Compilation]:
    """Return a compilation for each target's settings. The passes run once, for the first."""
    first = Compilation(module, settings[0])
    return [first, *map(first.retargeted, settings[1:])]


def require_database(error: float | None, db: PathLike | None) -> None:
    if error is not None and db is None:
        raise TilewrightError(
            "A build within an error needs the plan that `tune` stored. Add --from-db, or pass db=."
        )


def _as_asked(
    compilation: Compilation,
    precision: str | None,
    error: float | None,
    measure: str | None,
    db: PathLike | None,
) -> Compilation:
    if precision is not None:
        return with_precision(compilation, precision)
    if error is None or db is None:
        return compilation
    with _open(db) as database:
        return with_plan(compilation, database, error, measure)


def build_from(
    fleet: Sequence[Compilation], db: PathLike | None, needs_records: bool = False
) -> Model:
    """Build a model for all its targets. Only some of them need have records."""
    knobs, unknown = dict[Task, Knobs](), list[NoRecords]()
    fleet[0].warn_of_limits()
    for compilation in fleet if db else fleet[:1]:
        try:
            knobs |= stored_knobs(compilation, db, needs_records)
        except NoRecords as error:
            unknown.append(error)
    if unknown and (needs_records or (len(unknown) == len(fleet) and not _is_planned(fleet, db))):
        raise unknown[0]
    for problem in unknown:
        warnings.warn(f"{problem} Until then it gets defaults.", TilewrightWarning, stacklevel=3)
    return fleet[0].build(knobs, fleet[1:])


def _is_planned(fleet: Sequence[Compilation], db: PathLike | None) -> bool:
    """Return whether a model was tuned within an error, though perhaps only in other kernels."""
    if db is None or any(each.precision.budget is not None for each in fleet):
        return True
    with _open(db) as database:
        return any(stored_curve(each, database) for each in fleet)


def load_fleet(
    path: PathLike,
    options: Options,
    db: PathLike | None = None,
    samples: SampleShapes = lambda declared: (),
    frees_batch: bool = False,
) -> list[Compilation]:
    """Import a file for each target, at the sizes and the CPU level that `db` has records for."""
    names, last = (_target_for(db, name) for name in options.targets), last_tuned(path, db)
    settings = [options.model_copy(update={"target": name}).settings for name in names]
    fleet = for_targets(import_model(path, options, samples, last, frees_batch), settings)
    # Samples may have sized the last tuning's open dimensions, and a build is given none.
    sized = last and _sized_as(last, options, fleet[0].module)
    if db and sized and (share := _recorded_share(fleet, db)) < 1:
        with contextlib.suppress(TilewrightError):  # the file may have changed since
            other = for_targets(import_model(path, sized), settings)
            fleet = other if _recorded_share(other, db) > share else fleet
    asked = options.precision, options.error, options.measure, db
    return [_as_asked(compilation, *asked) for compilation in fleet]


def _sized_as(last: Options, options: Options, module: IRModule) -> Options | None:
    """Return the options with a tuning's sizes, unless they contradict it or already give them."""
    given = (options.shapes, last.shapes), (options.dims, last.dims)
    if any(tuned.get(name) != size for own, tuned in given for name, size in own.items()):
        return None
    if module.source is None or Options(**module.source.options).dims == last.dims:
        return None
    return Options(dims=last.dims).updated(options)


def _recorded_share(fleet: Sequence[Compilation], db: PathLike) -> float:
    tasks = [task for compilation in fleet for task in compilation.tasks]
    with _open(db) as database:
        return len(recorded_knobs(database, tasks)) / max(len(tasks), 1)


def last_tuned(path: PathLike, db: PathLike | None) -> Options | None:
    """Return the options that a file was last tuned with, if the database knows it."""
    if db is None:
        return None
    with _open(db) as database:
        known = {entry.path: entry.options for entry in database.models()}
    options = known.get(str(Path(path).expanduser().absolute()))
    return None if options is None else Options(**options)


def load_compilation(path: PathLike, options: Options, db: PathLike | None = None) -> Compilation:
    """Import a model's file for its first target."""
    return load_fleet(path, options.model_copy(update={"target": options.targets[0]}), db)[0]


def recall_fleet(path: Path | None, options: Options, db: PathLike) -> list[Compilation]:
    """Import a tuned model. Without a path, take the database's only model and its options."""
    with _open(db) as database:
        known = {entry.path: entry for entry in database.models()}
    if path is None:
        if len(known) != 1:
            held = "".join(f"\n  {name}" for name in known)
            raise TilewrightError(
                f"The database {database.name} knows {len(known)} model files. "
                f"Name the one to build: build MODEL --from-db{held}"
            )
        (only,) = known.values()
        path, last = Path(only.path), Options(**only.options)
    else:
        whole = last_tuned(path, db) or Options()
        last = Options(**whole.model_dump(include=_NARROWING, exclude_unset=True))
    if options.measure != last.measure and options.precision is None:
        checked_measure(options.measure, options.error)  # the stored error is in another
    options = last.updated(options)
    fleet = load_fleet(path, options, db)
    source = fleet[0].module.source
    if source and source.path in known and known[source.path].digest != source.digest:
        warnings.warn(
            f"{path} has changed since it was tuned. Its records serve the kernels that are the "
            "same; run `tune` for the rest.",
            TilewrightWarning,
            stacklevel=2,
        )
    return fleet


def with_source(model: Model, build: Path, given: Path | None = None) -> Model:
    """Return a model that was loaded from `build`, with the whole path of its source file."""
    artifact = artifact_of(model)

    def imported_digest(path: Path) -> str | None:
        source = import_model(path, _import_options(artifact.manifest)).source
        return source.digest if source else None

    path = given or find_source(artifact.manifest, [build.parent, Path()], imported_digest)
    first, *others = (
        replace(each, manifest=replace(each.manifest, source=str(path)))
        for each in artifact.targets
    )
    return Model(replace(first, others=tuple(others)), model.threads)


def _import_options(manifest: Manifest) -> Options:
    sizes = {key: value for key, value in (manifest.imported or {}).items() if key != "digest"}
    return Options(math="strict", **sizes)


def reading_of(manifest: Manifest) -> Reading:
    """Return how a build's outputs differ from its source file's."""
    options = _import_options(manifest)
    if manifest.source and (options.read or options.padding):
        return import_model(manifest.source, options).reading
    return Reading()


def reference_build(manifest: Manifest) -> Model:
    """Return the strict build of the file that a model was built from."""
    if manifest.source is None or manifest.imported is None:
        raise TilewrightError(
            "This build names no model file to compare with. Build it again from one."
        )
    compilation = load_compilation(manifest.source, _import_options(manifest))
    if (source := compilation.module.source) and source.digest != manifest.imported["digest"]:
        raise TilewrightError(f"{source.path} has changed since this build. Build it again.")
    return compilation.build({})


def stored_knobs(
    compilation: Compilation, db: PathLike | None, needs_records: bool = False
) -> dict[Task, Knobs]:
    if db is not None:
        with _open(db) as database:
            return best_knobs(database, compilation.tasks, compilation.settings, needs_records)
    if needs_records:
        raise TilewrightError("A strict build needs tuning records. Add --from-db, or pass db=.")
    _log.info("Using default schedules. For tuned ones, run `tune` and add --from-db.")
    return {}


def _open(db: PathLike) -> "Database":
    from tilewright.database.store import Database  # slow to import, and not every build needs it

    return Database(db)


def _target_for(db: PathLike | None, name: str) -> str:
    if db is None or name == "host":
        return name
    with _open(db) as database:
        return recorded_target(database, name)


def recorded_target(database: "Database", name: str) -> str:
    """Return the target `name`. If its CPU has records only at other levels, add the highest."""
    recorded = {machine.features for machine in database.machines() if machine.cpu == name}
    if not recorded or resolve_target(name).level in map(level_of, recorded):
        return name
    found = target_name(name, max(recorded, key=len), always_level=True)
    _log.info("Building for %s, which is what the database has records for.", found)
    return found

"""Finds the models that a database knows, and builds and profiles each."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pydantic

from tilewright.bench.inputs import sample_inputs
from tilewright.compiler.building import load_compilation, recorded_target
from tilewright.compiler.plans import with_plan
from tilewright.compiler.tasks.records import recorded_knobs
from tilewright.database.nights import histories
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.options.config import Options
from tilewright.report.page import Section
from tilewright.report.profile import profile_of, recipe

_log = logging.getLogger(__name__)


def sections_of(database: Database, model: Path | None, flags: Options) -> list[Section]:
    """Profile the named model, or else all. In the latter case, a failure is noted, not raised."""
    known = list(_known(database))
    if model is not None:
        path = model.expanduser().absolute()
        known = [each for each in known if Path(each.path).resolve() == path.resolve()]
        known = known or [Section(path.stem, str(path))]
        return [_profiled(each, database, flags) for each in known]
    if not known:
        raise TilewrightError(
            f"The database {database.name} knows no model file. Name one: report MODEL"
        )
    sections = []
    for section in known:
        try:
            sections.append(_profiled(section, database, flags))
        except TilewrightError as error:
            _log.info("%s: %s", section.name, error)
            sections.append(replace(section, problem=str(error)))
    return sections


def _known(database: Database) -> Iterator[Section]:
    """Yield the models of the nights, then those that were last tuned in some other way."""
    nightly = [Section.of(nights) for nights in histories(database)]
    yield from nightly
    covered = [(section.path, section.options) for section in nightly]
    for entry in database.models():
        if (entry.path, entry.options) not in covered:
            yield Section(Path(entry.path).stem, entry.path, entry.options)


def _profiled(section: Section, database: Database, flags: Options) -> Section:
    try:
        # A night's record may come from outside, and must not name code to run.
        stored = Options(**{**section.options, "plugins": []})
        stored = stored.updated(Options(target=recorded_target(database, stored.targets[0])))
        options = stored.updated(flags)
    except pydantic.ValidationError as error:
        raise TilewrightError(
            f"The database holds options for {section.path} that cannot be used. Tune it again."
        ) from error
    _log.info("Profiling %s.", section.name)
    compilation = load_compilation(section.path, options)
    if options.budget is not None:
        compilation = with_plan(compilation, database, options.budget, options.measure)
    try:
        compilation, runs_here = compilation.attached(), True
    except TilewrightError:
        runs_here = False
    knobs = recorded_knobs(database, compilation.tasks)
    running = None
    if runs_here:
        model = compilation.build(knobs)
        running = model, sample_inputs(model)
    profile = profile_of(database, compilation, knobs, running)
    # If the flags change the build, the stored nights no longer describe it.
    nights = section.nights if recipe(options) == recipe(stored) else ()
    return replace(section, options=recipe(options), nights=nights, profile=profile)

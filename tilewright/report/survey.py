"""`report`: finds the models that a database knows, and builds and profiles each."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pydantic

from tilewright.compiler.building import assemble
from tilewright.compiler.choices import best_records
from tilewright.compiler.kin import local_gpu
from tilewright.config import Options
from tilewright.database.nights import histories
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.frontend.loading import import_model
from tilewright.report.page import Section
from tilewright.report.portrait import portray, recipe
from tilewright.runtime.model import Model
from tilewright.target import missing_on_host
from tilewright.tasks import extract_tasks
from tilewright.timing import sample_inputs
from tilewright.transform.pipeline import optimize

_log = logging.getLogger(__name__)


def survey(database: Database, model: Path | None, flags: Options) -> list[Section]:
    """Of all models, one that can no longer be built keeps its history. A named one is an error."""
    known = list(_known(database))
    if model is not None:
        path = model.expanduser().absolute()
        known = [each for each in known if Path(each.path).resolve() == path.resolve()]
        return [
            _portrayed(each, database, flags) for each in known or [Section(path.stem, str(path))]
        ]
    if not known:
        raise TilewrightError(
            f"The database {database.name} knows no model file. Name one: report MODEL"
        )
    sections = []
    for section in known:
        try:
            sections.append(_portrayed(section, database, flags))
        except TilewrightError as error:
            _log.info("%s: %s", section.name, error)
            sections.append(replace(section, problem=str(error)))
    return sections


def _known(database: Database) -> Iterator[Section]:
    """The models of the nights, then those that were last tuned in some other way."""
    nightly = [Section.of(nights) for nights in histories(database)]
    yield from nightly
    covered = [(section.path, section.options) for section in nightly]
    for entry in database.models():
        if (entry.path, entry.options) not in covered:
            yield Section(Path(entry.path).stem, entry.path, entry.options)


def _portrayed(section: Section, database: Database, flags: Options) -> Section:
    try:
        # A night's record may come from outside, and must not name code to run.
        options = Options(**{**section.options, "plugins": []}).updated(flags)
    except pydantic.ValidationError as error:
        raise TilewrightError(
            f"The database holds options for {section.path} that cannot be used. Tune it again."
        ) from error
    settings = options.settings
    _log.info("Profiling %s.", section.name)
    fused = optimize(import_model(section.path, options), settings)
    tasks = extract_tasks(fused)
    found = best_records(database, tasks, settings)
    knobs = {task: record.knobs for task, (record, _) in found.items()}
    if gpus := [machine.features for task, (_, machine) in found.items() if task.on_gpu]:
        settings = settings.with_gpu_named(gpus[0])
    running = None
    lacks_gpu = settings.gpu and local_gpu(settings.gpu.cpu) is None
    if not (lacks_gpu or missing_on_host(settings.target.arch, settings.target.features)):
        model = Model(assemble(fused, tasks, knobs, settings).artifact())
        running = model, sample_inputs(model)
    portrait = portray(database, tasks, knobs, settings, running)
    # The nights say nothing of a build that the flags have made another.
    nights = section.nights if recipe(options) == section.options else ()
    return replace(section, options=recipe(options), nights=nights, portrait=portrait)

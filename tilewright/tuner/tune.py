"""Defines `tune`, which tunes a model's schedules and, given an error budget, its precision."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.base.files import PathLike
from tilewright.bench.measures import Metric
from tilewright.bench.samples import Given
from tilewright.compiler.building import for_targets
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.precision import with_precision
from tilewright.errors import TilewrightError
from tilewright.ir import IRModule
from tilewright.options.config import checked_budget, checked_measure
from tilewright.options.settings import Settings, target_names
from tilewright.tuner.budget import Budget
from tilewright.tuner.precision.planning import tune_within
from tilewright.tuner.result import TuneResult
from tilewright.tuner.tuning import Tuning


def tune(
    module: IRModule,
    *,
    trials: int | None = None,
    time: float | str | None = None,
    db: PathLike | None = None,
    threads: int | None = None,
    target: str | Sequence[str] = "host",
    math: str = "fast",
    seed: int | None = None,
    scheduler: str | None = None,
    place: Mapping[str, str] | None = None,
    inputs: Given | None = None,
    error: float | None = None,
    metric: Metric | None = None,
    measure: str | None = None,
    precision: str | None = None,
) -> TuneResult:
    """Measure `trials` more candidates (500 by default), or tune for a `time` such as "20m".

    Kernels are timed at the sizes and the padding of the samples in `inputs`. With `error`, also
    find each layer's fastest precision within that error on them. The error is in the `measure`
    "l2" (the default), "top1", "cosine" or "max", or by `metric(outputs, reference_outputs)`.
    Several targets are tuned in turn, and the result is the first one's.
    """
    settings = [Settings.of(name, threads, math, place) for name in target_names(target)]
    budget = Budget.of(trials, time)
    if metric is not None and not (callable(metric) and error is not None):
        raise TilewrightError("metric must be a function, and needs an error to stay within.")
    if metric is not None and measure is not None:
        raise TilewrightError("metric takes the place of a measure. Give only one.")
    measure, error = checked_measure(measure, error), checked_budget(error, precision)
    with budget.importing():
        fleet = for_targets(module, settings)
        fleet = [with_precision(each, precision) if precision else each for each in fleet]
    tuning = Tuning(budget, db, seed, scheduler)
    return tune_fleet(tuning, fleet, inputs, error, measure, metric)[0]


def tune_fleet(
    tuning: Tuning,
    fleet: Sequence[Compilation],
    inputs: Given | None,
    error: float | None,
    measure: str | None = None,
    metric: Metric | None = None,
) -> list[TuneResult]:
    """Tune a model for its targets in turn. Each gets all the trials, and a part of the time."""
    if len(fleet) == 1:
        return [tune_model(tuning, fleet[0], inputs, error, measure, metric)]
    for compilation in () if tuning.scheduler else fleet:
        compilation.attached()  # a target that cannot run here fails before any is tuned
    given = list(inputs) if isinstance(inputs, Iterator) else inputs
    tuning = replace(tuning, fleet=[each.settings.target_name for each in fleet])
    parts = (tuning.budget.part(len(fleet) - done) for done in range(len(fleet)))
    turns = ((replace(tuning, budget=part), each) for part, each in zip(parts, fleet, strict=True))
    return [tune_model(*turn, given, error, measure, metric) for turn in turns]


def tune_model(
    tuning: Tuning,
    compilation: Compilation,
    inputs: Given | None,
    error: float | None,
    measure: str | None = None,
    metric: Metric | None = None,
) -> TuneResult:
    if error is None:
        return tuning.timed_on(inputs, compilation).run(compilation)
    if inputs is None:
        raise TilewrightError(
            "An error is measured on samples. Give 24 or more with --inputs, or pass inputs=."
        )
    return tune_within(tuning, compilation, inputs, error, measure, metric)

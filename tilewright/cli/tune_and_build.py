"""Defines the commands `tune` and `build`."""

import decimal
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tilewright.base.units import format_duration, format_size
from tilewright.cli import options as opt
from tilewright.cli.info import describe_precision
from tilewright.cli.terminal import say, say_json, say_table
from tilewright.errors import one_line
from tilewright.options.config import Options
from tilewright.options.settings import Settings
from tilewright.runtime.model import artifact_of, manifest_of

if TYPE_CHECKING:
    from tilewright.tuner.tuning import TuneResult


@opt.with_options(*opt.SEARCH, *opt.MODEL)
def tune(options: Options, model: opt.ModelPath, json: opt.Json = False) -> None:
    """Search for fast schedules, and keep every trial. Running it again continues the search."""
    from tilewright.bench.samples import shapes_in
    from tilewright.cli.progress import watching
    from tilewright.compiler import building
    from tilewright.tuner.budget import Budget
    from tilewright.tuner.tune import tune_fleet
    from tilewright.tuner.tuning import Tuning

    budget = Budget.of(options.trials, options.time)
    fleet = building.load_fleet(model, options, None, shapes_in(options.inputs), frees_batch=True)
    with watching() as watch:
        tuning = Tuning(budget, options.db, options.seed, options.scheduler, watch)
        results = tune_fleet(tuning, fleet, options.inputs, options.budget)
    if json:
        each = {one.settings.target_name: asdict(r) for one, r in zip(fleet, results, strict=True)}
        return say_json(asdict(results[0]) | ({"targets": each} if len(each) > 1 else {}))
    for compilation, result in zip(fleet, results, strict=True):
        _say_result(result, compilation.settings)
    return None


def _say_result(result: "TuneResult", settings: Settings) -> None:
    say(
        f"{result.trials} trials ({result.failed} failed) on {result.tasks} tasks "
        f"in {format_duration(result.seconds)}.\n"
        f"The kernels, each timed alone during the search, sum to {result.kernels_ms:.3f} ms.\n"
        f"The whole model, timed just now on {settings.target_name} with {settings.threads} "
        f"thread(s): default {result.default_ms:.3f} ms, tuned {result.tuned_ms:.3f} ms "
        f"({result.default_ms / (result.tuned_ms or 1):.2f}×)."
    )
    return _say_curve(result) if result.curve else None


def _say_curve(result: "TuneResult") -> None:
    def row(point: dict[str, float]) -> list[str]:
        is_first, is_chosen = point is result.curve[0], point["ms"] == result.tuned_ms
        remarks = ["float32"] * is_first + ["what `build --from-db` gives"] * is_chosen
        speedup = f"{result.curve[0]['ms'] / point['ms']:.2f}×"
        return [_rounded_up(point["error"]), f"{point['ms']:.3f}", speedup, "; ".join(remarks)]

    say("\nEach plan's error has a margin for fresh inputs. `build --from-db --error E` picks one.")
    say_table((">error", ">ms", ">speed", ""), map(row, result.curve))


def _rounded_up(error: float) -> str:
    """Round an error up to two digits, so that `--error` with the result admits that plan."""
    return f"{float(decimal.Context(2, decimal.ROUND_CEILING).create_decimal(repr(error))):.2g}"


@opt.with_options(*opt.MODEL)
def build(
    options: Options,
    config: Path | None,
    model: Annotated[
        Path | None,
        typer.Argument(
            metavar="[MODEL]", help="An .onnx or a .pt2 file. Default: the database's only model."
        ),
    ] = None,
    from_db: opt.FromDb = False,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Fail unless every kernel has a record for these threads."),
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Default: model.tw, or libmodel.so."),
    ] = None,
    emit: Annotated[
        Literal["tw", "so"] | None,
        typer.Option(help="so writes a C library and its header. Default: by the suffix of -o."),
    ] = None,
    json: opt.Json = False,
) -> None:
    """Compile a model into one .tw file, or a C library."""
    from tilewright.compiler import building
    from tilewright.compiler.library.linking import Linker, header_of

    if database := opt.records(options, from_db):
        fleet = building.recall_fleet(model, options, database)
    elif model:
        building.require_database(options.budget, None)
        fleet = building.load_fleet(model, options)
    else:
        raise typer.BadParameter("Name a MODEL, or add --from-db.", param_hint="MODEL")
    is_library = emit == "so" if emit else output is not None and ".so" in output.suffixes
    output = output or Path("libmodel.so" if is_library else "model.tw")
    source = fleet[0].module.source
    read = source.path if source else None, database, config
    for written in [output, *[header_of(output)] * is_library]:
        opt.protect(written, *read, *options.plugins, options.inputs)
    linker = Linker(output, *(one.settings.target.arch for one in fleet)) if is_library else None
    built = building.build_from(fleet, database, strict)
    if linker:
        linker.write(artifact_of(built))
    else:
        built.save(output)

    manifest, size = manifest_of(built), output.stat().st_size
    manifests = [each.manifest for each in artifact_of(built).targets]
    are_tuned = [kernel.tuned for each in manifests for kernel in each.kernels]
    kernels, tuned, cpus = len(are_tuned), sum(are_tuned), ", ".join(m.cpu for m in manifests)
    if json:
        counts = {"kernels": kernels, "tuned": tuned, "missing": kernels - tuned, "bytes": size}
        narrowing = {"precisions": manifest.precisions, "error": manifest.error}
        return say_json({"output": str(output), **counts, **narrowing})
    on_gpu = sum(kernel.on_gpu for kernel in manifest.kernels)
    gpu = manifest.gpu
    shared = f"{on_gpu} of them for cuda:{gpu.target}, and the rest " if gpu else ""
    return say(
        f"Wrote {one_line(output)}: {format_size(size)}, {kernels} kernels ({tuned} tuned), "
        f"{shared}for {cpus} on {manifest.threads} thread(s).{describe_precision(manifest)}"
    )

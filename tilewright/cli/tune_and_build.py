"""Defines the commands `tune` and `build`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from tilewright.base.units import format_size
from tilewright.cli import options as opt
from tilewright.cli.info import describe_precision
from tilewright.cli.terminal import say, say_json
from tilewright.errors import one_line
from tilewright.options.config import Options, checked_measure
from tilewright.runtime.model import artifact_of, manifest_of


@opt.with_options(*opt.SEARCH, *opt.MODEL)
def tune(options: Options, model: opt.ModelPath, json: opt.Json = False) -> None:
    """Search for fast schedules, and keep every trial. Running it again continues the search."""
    from tilewright.tuner.budget import Budget

    budget = Budget.of(options.trials, options.time)  # the imports below count too

    from tilewright.bench.samples import shapes_in
    from tilewright.cli.progress import watching
    from tilewright.cli.tune_summary import say_summary
    from tilewright.compiler import building
    from tilewright.tuner.tune import tune_fleet
    from tilewright.tuner.tuning import Tuning

    if options.precision is None:
        checked_measure(options.measure, options.error)
    with watching() as watch:
        tuning = Tuning(budget, options.db, options.seed, options.scheduler, watch)
        tuning.show("importing the model")
        with budget.importing():
            samples = shapes_in(options.inputs)
            fleet = building.load_fleet(model, options, None, samples, frees_batch=True)
        results = tune_fleet(tuning, fleet, options.inputs, options.budget, options.measure)
    if json:
        each = {one.settings.target_name: asdict(r) for one, r in zip(fleet, results, strict=True)}
        return say_json(asdict(results[0]) | ({"targets": each} if len(each) > 1 else {}))
    for compilation, result in zip(fleet, results, strict=True):
        say_summary(result, compilation.settings)
    return None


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
        return say_json({"output": str(output), **counts, **narrowing, "measure": manifest.measure})
    on_gpu = sum(kernel.on_gpu for kernel in manifest.kernels)
    gpu = manifest.gpu
    shared = f"{on_gpu} of them for cuda:{gpu.target}, and the rest " if gpu else ""
    return say(
        f"Wrote {one_line(output)}: {format_size(size)}, {kernels} kernels ({tuned} tuned), "
        f"{shared}for {cpus} on {manifest.threads} thread(s).{describe_precision(manifest)}"
    )

"""The commands that make things: `tune` and `build`."""

import enum
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options as opt
from tilewright.cli.terminal import say, say_json
from tilewright.files import default_database
from tilewright.runtime.model import artifact_of, manifest_of
from tilewright.units import format_duration, format_size


class Emit(enum.StrEnum):
    tw = "tw"
    so = "so"


def tune(
    model: opt.ModelPath,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Candidates to measure. Default: 500.")
    ] = None,
    time: Annotated[str | None, typer.Option(metavar="20m", help="Search for this long.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Seed the search.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Measure on a Dask scheduler's workers.")
    ] = None,
    db: opt.Db = None,
    shape: opt.Shape = None,
    dim: opt.Dim = None,
    plugin: opt.Plugin = None,
    threads: opt.Threads = None,
    target: opt.Target = None,
    place: opt.Place = None,
    math: opt.MathMode = None,
    config: opt.Config = None,
    json: opt.Json = False,
) -> None:
    """Search for fast schedules, and keep every trial. Running it again continues the search."""
    from tilewright.cli.progress import watching
    from tilewright.tuner.budget import Budget
    from tilewright.tuner.tuning import run_tuning

    options = opt.gather(
        config,
        shape,
        dim,
        time,
        plugins=plugin,
        trials=trials,
        seed=seed,
        scheduler=scheduler,
        db=db,
        threads=threads,
        target=target,
        place=place,
        math=math,
    )
    settings, budget = options.settings, Budget.of(options.trials, options.time)
    module = opt.import_model(model, options)
    with watching() as watch:
        db = options.db or default_database()
        result = run_tuning(module, settings, budget, db, options.seed, watch, options.scheduler)
    if json:
        return say_json(asdict(result))
    where = settings.target_name if settings.gpu else f"{settings.threads} thread(s)"
    return say(
        f"{result.trials} trials ({result.failed} failed) on {result.tasks} tasks "
        f"in {format_duration(result.seconds)}.\n"
        f"Default {result.default_ms:.3f} ms, tuned {result.tuned_ms:.3f} ms "
        f"({result.default_ms / (result.tuned_ms or 1):.2f}×) on {where}."
    )


def build(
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
        Emit | None, typer.Option(help="so writes a C library and its header. Default: as -o ends.")
    ] = None,
    db: opt.Db = None,
    shape: opt.Shape = None,
    dim: opt.Dim = None,
    plugin: opt.Plugin = None,
    threads: opt.Threads = None,
    target: opt.Target = None,
    place: opt.Place = None,
    math: opt.MathMode = None,
    config: opt.Config = None,
    json: opt.Json = False,
) -> None:
    """Compile a model into one .tw file, or a C library."""
    from tilewright.compiler.library import Linker, header_of
    from tilewright.compiler.remembered import recall

    options = opt.gather(
        config,
        shape,
        dim,
        plugins=plugin,
        db=db,
        threads=threads,
        target=target,
        place=place,
        math=math,
    )
    if database := opt.records(options, from_db):
        module, options = recall(database, model, options)
    elif model:
        module = opt.import_model(model, options)
    else:
        raise typer.BadParameter("Name a MODEL, or add --from-db.", param_hint="MODEL")
    is_library = emit is Emit.so if emit else output is not None and ".so" in output.suffixes
    output = output or Path("libmodel.so" if is_library else "model.tw")
    for written in [output, *[header_of(output)] * is_library]:
        opt.protect(written, module.source.path if module.source else None, database, config)
    linker = Linker(output, options.settings.target.arch) if is_library else None
    built = opt.build_model(module, options, database, strict)
    if linker:
        linker.write(artifact_of(built))
    else:
        built.save(output)

    manifest, size = manifest_of(built), output.stat().st_size
    kernels, tuned = len(manifest.kernels), sum(kernel.tuned for kernel in manifest.kernels)
    if json:
        counts = {"kernels": kernels, "tuned": tuned, "missing": kernels - tuned, "bytes": size}
        return say_json({"output": str(output), **counts})
    on_gpu = sum(kernel.on_gpu for kernel in manifest.kernels)
    shared = (
        f"{on_gpu} of them for cuda:{manifest.gpu.target}, and the rest " if manifest.gpu else ""
    )
    return say(
        f"Wrote {output}: {format_size(size)}, {kernels} kernels ({tuned} tuned), "
        f"{shared}for {manifest.cpu} on {manifest.threads} thread(s)."
    )

"""Defines the commands `run` and `bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tilewright as tw
from tilewright.cli import options as opt
from tilewright.cli.terminal import say, say_json, say_table
from tilewright.errors import one_line
from tilewright.options.config import Options
from tilewright.runtime.artifact import is_artifact
from tilewright.runtime.model import manifest_of, with_state
from tilewright.runtime.npz import read_arrays, write_arrays

if TYPE_CHECKING:
    from tilewright.bench.kernels import KernelTimes
    from tilewright.bench.report import Latency

_INPUTS = typer.Option(metavar="FILE", help="An .npz with an array for each input.")
_SAMPLES = typer.Option(metavar="PATH", help="One .npz, or samples as `tune` takes them.")
_SOURCE = typer.Option(metavar="FILE", help="The model that a .tw file was built from.")


@opt.with_options("threads")
def run(
    options: Options,
    config: Path | None,
    model: Annotated[Path, typer.Argument(metavar="MODEL.tw")],
    inputs: Annotated[Path, _INPUTS],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE")] = Path("out.npz"),
    json: opt.Json = False,
) -> None:
    """Run a built model once."""
    opt.protect(output, model, inputs, config)
    loaded = tw.load(model, threads=options.threads)
    names = [info.name for info in loaded.outputs]
    results = dict(zip(names, loaded.run(with_state(loaded, read_arrays(inputs))), strict=True))
    write_arrays(output, results)
    shapes = {name: list(array.shape) for name, array in results.items()}
    if json:
        return say_json({"output": str(output), "shapes": shapes})
    listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    return say(one_line(f"Wrote {output}: {listing}"))


@opt.with_options(*opt.MODEL)
def bench(
    options: Options,
    config: Path | None,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, .pt2 or .tw file.")],
    against: Annotated[
        str, typer.Option(metavar="onnxruntime,openvino", help="Runtimes to time in turn.")
    ] = "",
    per_kernel: Annotated[bool, typer.Option("--per-kernel", help="Time each kernel too.")] = False,
    inputs: Annotated[Path | None, _SAMPLES] = None,
    source: Annotated[Path | None, _SOURCE] = None,
    from_db: opt.FromDb = False,
    json: opt.Json = False,
) -> None:
    """Measure a model's latency."""
    from tilewright.bench import report
    from tilewright.bench.inputs import sample_inputs
    from tilewright.bench.kernels import time_kernels
    from tilewright.bench.measures import errors_on, sensible_measures
    from tilewright.bench.runs import whole_feeds
    from tilewright.bench.samples import Samples, first_sample, holds_several, shapes_in
    from tilewright.cli.kernel_tables import say_kernels
    from tilewright.compiler import building
    from tilewright.frontend.loading import load_plugins

    if is_built := model.suffix == ".tw" or is_artifact(model):
        given = options.model_dump(exclude={"threads", "plugins", "inputs"})
        if from_db or given != opt.gather(config).model_dump(include=set(given)):
            raise typer.BadParameter("A built model is fixed: only --threads can change it.")
        built = tw.load(model, threads=options.threads)
    elif source:
        raise typer.BadParameter("Only a built model has a source.", param_hint="--source")
    else:
        db = opt.records(options, from_db)
        building.require_database(options.budget, db)
        built = building.build_from(building.load_fleet(model, options, db, shapes_in(inputs)), db)
    measures_error = inputs and (manifest_of(built).precisions or holds_several(inputs, built))
    if is_built and (against or measures_error):
        load_plugins(options)
        built = building.with_source(built, model, source)
    feeds = whole_feeds(built, first_sample(inputs, built)) if inputs else [sample_inputs(built)]
    reading = building.reading_of(manifest_of(built)) if against or measures_error else None
    timings: list[dict[str, Any]] = []
    for feed in feeds:
        latencies = report.compare(built, feed, against.replace(",", " ").split(), reading)
        timing: dict[str, Any] = {
            "ms": latencies[0].ms,
            "against": list(map(asdict, latencies[1:])),
        }
        if not json:
            if len(feeds) > 1:
                say("\nA step on its last token:" if timings else "The sample in one run:")
            headings = "runtime", ">ms", ">its time / ours", ">our error against it"
            say_table(headings, map(_latency_row, latencies))
        if per_kernel:
            timing |= _kernel_keys(times := time_kernels(built, feed))
            if not json:
                say_kernels(times, built.threads)
        timings.append(timing)
    result: dict[str, Any] = {"threads": built.threads, **timings[0]}
    result |= {"step": timings[1]} if len(timings) > 1 else {}
    if inputs and measures_error:
        with Samples(inputs, building.reference_build(manifest_of(built)), reading) as samples:
            count, names = (
                len(samples),
                sensible_measures(built.outputs, manifest_of(built).measure),
            )
            errors = {name: each.value for name, each in errors_on(built, samples, names).items()}
        result |= {"error": errors["l2"], "measures": errors, "samples": count}
        if not json:
            figures = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
            say(f"\nThe error against the strict build, on {count} samples: {figures}.")
    if json:
        say_json(result)


def _latency_row(latency: "Latency") -> list[str]:
    error = "" if latency.error is None else f"{latency.error:.1e}"
    return [latency.runtime, f"{latency.ms:.3f}", f"{latency.ratio:.2f}", error]


def _kernel_keys(times: "KernelTimes") -> dict[str, Any]:
    return {
        "kinds": list(map(asdict, times.kinds)),
        "kernels": list(map(asdict, times.kernels)),
        "peak_gflops": times.peaks.flops / 1e9,
        "peak_gbytes": times.peaks.bytes / 1e9,
        "instruction_peaks": {name: ops / 1e9 for name, ops in times.peaks.instructions.items()},
    }

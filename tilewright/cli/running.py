"""The commands that run a model: `run` and `bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.cli import options as opt
from tilewright.cli.terminal import say, say_json, say_table
from tilewright.runtime.artifact import is_artifact
from tilewright.runtime.npz import read_arrays, write_arrays

_INPUTS = typer.Option(metavar="FILE", help="An .npz with an array for each input.")


def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL.tw")],
    inputs: Annotated[Path, _INPUTS],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE")] = Path("out.npz"),
    threads: opt.Threads = None,
    config: opt.Config = None,
    json: opt.Json = False,
) -> None:
    """Run a built model once."""
    opt.protect(output, model, inputs, config)
    loaded = tw.load(model, threads=opt.gather(config, threads=threads).threads)
    names = [info.name for info in loaded.outputs]
    results = dict(zip(names, loaded.run(read_arrays(inputs)), strict=True))
    write_arrays(output, results)
    shapes = {name: list(array.shape) for name, array in results.items()}
    if json:
        return say_json({"output": str(output), "shapes": shapes})
    return say(f"Wrote {output}: {', '.join(f'{name} {shape}' for name, shape in shapes.items())}")


def bench(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, .pt2 or .tw file.")],
    against: Annotated[
        str, typer.Option(metavar="onnxruntime,openvino", help="Runtimes to time in turn.")
    ] = "",
    per_kernel: Annotated[bool, typer.Option("--per-kernel", help="Time each kernel too.")] = False,
    inputs: Annotated[Path | None, _INPUTS] = None,
    from_db: opt.FromDb = False,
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
    """Measure a model's latency."""
    from tilewright.bench import report
    from tilewright.timing import sample_inputs
    from tilewright.tuner import peaks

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
    if model.suffix == ".tw" or is_artifact(model):
        if any((from_db, db, shape, dim, target, place, math)):
            raise typer.BadParameter("A built model is fixed: only --threads can change it.")
        built = tw.load(model, threads=options.threads)
    else:
        built = opt.build_model(
            opt.import_model(model, options), options, opt.records(options, from_db)
        )
    feeds = read_arrays(inputs) if inputs else sample_inputs(built)
    latencies = report.compare(built, feeds, against.replace(",", " ").split())
    result: dict[str, Any] = {"threads": built.threads, "ms": latencies[0].ms}
    result["against"] = list(map(asdict, latencies[1:]))
    if not json:
        say_table(
            ("runtime", ">ms", ">its time / ours", ">our error against it"),
            (
                (
                    r.runtime,
                    f"{r.ms:.3f}",
                    f"{r.ratio:.2f}",
                    "" if r.error is None else f"{r.error:.1e}",
                )
                for r in latencies
            ),
        )
    if per_kernel:
        peak = peaks.measure_peaks(built.threads)
        kernels = report.per_kernel(built, feeds, peak)
        result |= {"peak_gflops": peak.flops / 1e9, "peak_gbytes": peak.bytes / 1e9}
        result["kernels"] = list(map(asdict, kernels))
        if not json:
            _say_kernels(result)
    if json:
        say_json(result)


def _say_kernels(result: dict[str, Any]) -> None:
    say(
        f"\nPeaks on {result['threads']} thread(s): {result['peak_gflops']:.0f} GFLOP/s, and "
        f"{result['peak_gbytes']:.0f} GB/s from memory. Fast algorithms and caches can pass them."
    )
    columns = {
        "kernel": "{name}",
        ">calls": "{calls}",
        ">ms": "{ms:.3f}",
        ">share": "{share:.1%}",
        ">GFLOP/s (of peak)": "{gflops:.1f} {of_flops}",
        ">GB/s (of peak)": "{gbytes:.1f} {of_bytes}",
        "shapes": "{signature}",
    }

    def row(kernel: dict[str, Any]) -> list[str]:
        shares = {f"of_{kind}": kernel[f"of_peak_{kind}"] for kind in ("flops", "bytes")}
        shown = {key: "  GPU" if part is None else f"{part:>5.0%}" for key, part in shares.items()}
        return [column.format(**kernel, **shown) for column in columns.values()]

    say_table(list(columns), map(row, result["kernels"]))

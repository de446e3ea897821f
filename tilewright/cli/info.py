"""Defines the command `info`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.base.target import host, level_of, missing_on_host
from tilewright.base.units import format_error, format_size
from tilewright.cli import options as opt
from tilewright.cli.terminal import say, say_json, say_table
from tilewright.errors import one_line, shell_line
from tilewright.options.config import Options
from tilewright.runtime.artifact import Manifest, TensorInfo, is_artifact, read_artifact

Facts = dict[str, Any]


@opt.with_options("plugins")
def info(
    options: Options,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .tw or an .onnx file.")],
    json: opt.Json = False,
) -> None:
    """Describe a built model, or say what an ONNX model needs."""
    if file.suffix == ".tw" or is_artifact(file):
        manifests = [each.manifest for each in read_artifact(file).targets]
        facts = _of_build(manifests) | {"bytes": file.stat().st_size}
        return say_json(facts) if json else _say_build(facts, manifests)
    facts = _of_onnx(file, options)
    return say_json(facts) if json else _say_onnx(facts)


def describe_precision(manifest: Manifest) -> str:
    """Return a line on the layers that were narrowed, or nothing if none were."""
    if not manifest.precisions:
        return ""
    layers = ", ".join(f"{count} in {name}" for name, count in manifest.precisions.items())
    if manifest.error is None:
        return f"\nNarrowed layers: {layers}. The error was not measured."
    kind = f"{one_line(manifest.measure)} error" if manifest.measure else "error"
    return f"\nNarrowed layers: {layers}. The {kind} was {format_error(manifest.error)} when tuned."


def _of_build(manifests: list[Manifest]) -> Facts:
    def target(own: Manifest) -> Facts:
        level = level_of(" ".join(own.features))
        needs = {"cpu": own.cpu, "arch": own.arch, "level": level, "features": own.features}
        return needs | {
            "extensions": own.extensions,
            "gpu": own.gpu and own.gpu.target,
            "runs_here": not missing_on_host(own.arch, tuple(own.features)),
            "kernels": len(own.kernels),
            "tuned": sum(kernel.tuned for kernel in own.kernels),
            "precisions": own.precisions,
            "error": own.error,
            "measure": own.measure,
        }

    first = manifests[0]
    ends: dict[str, Sequence[TensorInfo]]
    ends = {"inputs": first.fed, "outputs": first.returned, "state": first.state}
    hidden = {x.shape[x.batch_axis] for x in first.shared if x.batch_axis is not None}
    sizes_and_errors = "dims", "steps", "precisions", "error", "measure"
    how_built = "threads", "math", "source", "imported", "version"
    return (
        {"format": "tw"}
        | {key: list(map(asdict, infos)) for key, infos in ends.items()}
        | {key: getattr(first, key) for key in (*sizes_and_errors, *how_built)}
        | {"dims": {name: ends for name, ends in first.dims.items() if name not in hidden}}
        | {"targets": list(map(target, manifests))}
    )


def _of_onnx(path: Path, options: Options) -> Facts:
    from tilewright.frontend.loading import load_plugins
    from tilewright.frontend.onnx.opening import outline
    from tilewright.frontend.onnx.reader import ModelFile

    load_plugins(options)
    return {"format": "onnx"} | outline(ModelFile(path))


def _say_tensors(facts: Facts) -> None:
    def row(kind: str, end: Facts) -> list[str]:
        shape = "unknown" if end["shape"] is None else f"[{', '.join(map(str, end['shape']))}]"
        return [kind.removesuffix("s"), end["name"], end["dtype"], shape]

    kinds = "inputs", "outputs", "state"
    say_table(("", "name", "type", "shape"), (row(k, e) for k in kinds for e in facts.get(k, ())))


def _say_build(facts: Facts, manifests: list[Manifest]) -> None:
    _say_tensors(facts)
    for name, (low, high) in facts["dims"].items():
        step = f", in steps of {facts['steps'][name]}" if name in facts["steps"] else ""
        say(f"{one_line(name)} is free from {low} to {high}{step}.")
    for own, manifest in zip(facts["targets"], manifests, strict=True):
        needs = " and ".join([own["level"], *[f"a GPU of {own['gpu']}"] * bool(own["gpu"])])
        lacking = [name for name in own["extensions"] if name not in host().extensions]
        here = f"runs it without {', '.join(lacking)}, slowly" if lacking else "runs it"
        say(
            f"\nFor {own['cpu']} ({own['arch']}): {own['kernels']} kernels, {own['tuned']} tuned. "
            f"It needs {needs}, and uses {', '.join(own['extensions']) or 'no extension'}. "
            f"This CPU {here if own['runs_here'] else 'cannot run it'}."
            + (describe_precision(manifest) or "\nIts layers have the model's own precision.")
        )
    imported, by = facts["imported"] or {}, f" by Tilewright {facts['version']}"
    flags = [] if manifests[0].leaves_threads_open else [("--threads", str(facts["threads"]))]
    flags += [("--math", facts["math"])]
    flags += [
        ("--shape", f"{n}={'x'.join(map(str, s))}") for n, s in imported.get("shapes", {}).items()
    ]
    for name, size in imported.get("dims", {}).items():
        flags += [("--dim", f"{name}={':'.join(map(str, size)) if type(size) is list else size}")]
    flags += [("--state", "=".join(pair)) for pair in imported.get("state", {}).items()]
    flags += [("--read", text) for text in imported.get("read", ())]
    flags += [("--padding", imported["padding"])] if "padding" in imported else []
    say(
        f"\n{format_size(facts['bytes'])}, built{by * bool(facts['version'])} from "
        f"{one_line(facts['source'] or 'a model in memory')} with: {shell_line(flags)}"
    )


def _say_onnx(facts: Facts) -> None:
    _say_tensors(facts)
    opsets = ", ".join(f"{domain or 'ai.onnx'} {n}" for domain, n in facts["opsets"].items())
    say(f"\n{facts['nodes']} nodes. Opsets: {one_line(opsets)}.")
    say(f"Open dimensions: {', '.join(map(one_line, facts['open_dims'])) or 'none'}.")
    if facts["state_patterns"]:
        flags = (("--state", "=".join(pair)) for pair in facts["state_patterns"].items())
        say(f"It seems to have a state: {shell_line(flags)}")
    unsupported = facts["unsupported"]
    say("These operators are not supported:" if unsupported else "Every operator is supported.")
    for name, nodes in unsupported.items():
        say(f"  {one_line(name)} ({len(nodes)}×, first at {nodes[0]!r})")

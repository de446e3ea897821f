"""The commands that only look: `tasks` and `show`."""

import enum
from typing import Annotated

import typer

from tilewright.cli import options as opt
from tilewright.cli.terminal import plain, say_json, say_table

_NODES_SHOWN = 2


class Stage(enum.StrEnum):
    graph = "graph"
    fused = "fused"
    loops = "loops"
    llvm = "llvm"
    asm = "asm"


def tasks(
    model: opt.ModelPath,
    shape: opt.Shape = None,
    dim: opt.Dim = None,
    plugin: opt.Plugin = None,
    target: opt.Target = None,
    place: opt.Place = None,
    config: opt.Config = None,
    json: opt.Json = False,
) -> None:
    """List a model's distinct kernels, and the nodes that each came from."""
    from tilewright.tasks import extract_tasks
    from tilewright.transform.pipeline import optimize

    options = opt.gather(config, shape, dim, plugins=plugin, target=target, place=place)
    settings = options.settings
    found = extract_tasks(optimize(opt.import_model(model, options), settings))
    if json:
        keys = ("name", "key", "calls", "flops", "signature", "nodes")
        rows = [{"rule": t.rule.name} | {key: getattr(t, key) for key in keys} for t in found]
        return say_json({"tasks": rows})

    def abridged(nodes: list[str]) -> str:
        more = len(nodes) - _NODES_SHOWN
        return ", ".join(nodes[:_NODES_SHOWN]) + (f" and {more} more" if more > 0 else "")

    return say_table(
        ("task", "rule", ">calls", ">MFLOP", "shapes", "nodes"),
        (
            (t.name, t.rule.name, t.calls, f"{t.flops / 1e6:.2f}", t.signature, abridged(t.nodes))
            for t in found
        ),
    )


def show(
    model: opt.ModelPath,
    stage: Annotated[Stage, typer.Option(help="How far to compile.")] = Stage.fused,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this task.")] = None,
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
    """Print a model at some stage of its compilation."""
    from tilewright.compiler.listing import listing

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
    settings, module = options.settings, opt.import_model(model, options)
    text = listing(module, stage.value, task, settings, opt.records(options, from_db))
    if json:
        return say_json({"stage": stage.value, "text": text})
    return print(plain(text).plain, flush=True)  # too long for Rich to lay out quickly

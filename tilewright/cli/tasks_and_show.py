"""Defines the commands `tasks` and `show`."""

from typing import Annotated, Literal

import typer

from tilewright.cli import options as opt
from tilewright.cli.terminal import plain, say_json, say_table
from tilewright.errors import TilewrightError
from tilewright.options.config import Options

_NODES_SHOWN = 2  # more would fold the table's rows
Stage = Literal["graph", "fused", "loops", "llvm", "asm"]


@opt.with_options(*(field for field in opt.MODEL if field not in ("db", "error")))
def tasks(options: Options, model: opt.ModelPath, json: opt.Json = False) -> None:
    """List a model's distinct kernels, and the nodes that each came from."""
    from tilewright.compiler.building import load_compilation

    found = load_compilation(model, options).tasks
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


@opt.with_options(*opt.MODEL)
def show(
    options: Options,
    model: opt.ModelPath,
    stage: Annotated[Stage, typer.Option(help="How far to compile.")] = "fused",
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this task.")] = None,
    from_db: opt.FromDb = False,
    json: opt.Json = False,
) -> None:
    """Print a model at some stage of its compilation."""
    from tilewright.compiler.building import load_compilation
    from tilewright.compiler.listing import listing
    from tilewright.frontend.loading import import_model

    db = opt.records(options, from_db)
    if stage != "graph":
        text = listing(load_compilation(model, options, db), stage, task, db)
    elif task is None:
        text = str(import_model(model, options))
    else:
        raise TilewrightError("The imported graph has no tasks yet. Use --stage fused.")
    if json:
        return say_json({"stage": stage, "text": text})
    return print(plain(text).plain, flush=True)  # too long for Rich to lay out quickly

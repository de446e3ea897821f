"""Implements `torch.compile(module, backend="tilewright")`.

`graphs` specialises Dynamo's graph to each call, and `tracing` has AOTAutograd make it functional.
`partition` cuts that into the segments that we build and the operators that stay PyTorch's.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.base.files import default_database
from tilewright.compiler.building import build
from tilewright.compiler.tasks.records import NoRecords
from tilewright.errors import TilewrightError, TilewrightWarning, listed
from tilewright.ir import IRModule
from tilewright.runtime.model import Model
from tilewright.torch_backend.graphs import CompiledGraph
from tilewright.torch_backend.segments import Policy
from tilewright.tuner.tune import tune

_OPTIONS = ("db", "trials", "time", "threads", "math", "freeze")
_warned: set[tuple[int | None, str]] = set()  # Dynamo's frame number, and the warning's subject


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if unknown := sorted(set(options or {}) - set(_OPTIONS)):
        raise TilewrightError(f"There is no option {listed(unknown)}. Use {listed(_OPTIONS)}.")
    given = {name: value for name, value in (options or {}).items() if value}
    freeze = bool(given.pop("freeze", False))
    budget: dict[str, Any] = {name: given.pop(name) for name in ("trials", "time") if name in given}
    if budget:
        given.setdefault("db", default_database())
    policy = Policy(partial(_built, budget=budget, options=given), freeze, "db" in given)
    frame = getattr(graph.meta.get("dynamo_compile_id"), "frame_id", None)
    return CompiledGraph(graph, policy, partial(_warn_once, frame)).run


backend.reset = _warned.clear  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


def _warn_once(frame: int | None, subject: str, reason: str) -> None:
    if (frame, subject) not in _warned:
        warnings.warn(f"{subject} runs eagerly. {reason}", TilewrightWarning, stacklevel=2)
        _warned.add((frame, subject))


def _built(
    module: IRModule, target: str, budget: Mapping[str, Any], options: Mapping[str, Any]
) -> Model:
    options = {"threads": torch.get_num_threads(), "target": target, **options}
    if budget:
        tune(module, **budget, **options)
    try:
        return build(module, **options)
    except NoRecords as error:  # one piece of a model that graph breaks have cut up
        warnings.warn(
            f"{error} This graph gets default schedules.", TilewrightWarning, stacklevel=2
        )
        return build(module, **{name: value for name, value in options.items() if name != "db"})

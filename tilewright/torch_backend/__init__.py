"""Implements `torch.compile(module, backend="tilewright")`.

`graphs` finds the trace that serves a call, and `tracing` has AOTAutograd make a functional one.
`partition` cuts that into the segments that we build and the operators that stay PyTorch's.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.base.files import default_database
from tilewright.errors import TilewrightError, TilewrightWarning, listed
from tilewright.torch_backend.builds import Builder
from tilewright.torch_backend.graphs import CompiledGraph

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
    budget: dict[str, Any] = {name: given[name] for name in ("trials", "time") if name in given}
    db = given.get("db", default_database() if budget else None)
    builder = Builder(
        db, budget, given.get("threads"), given.get("math", "fast"), "freeze" in given
    )
    frame = getattr(graph.meta.get("dynamo_compile_id"), "frame_id", None)
    return CompiledGraph(graph, builder, partial(_warn_once, frame)).run


backend.reset = _warned.clear  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


def _warn_once(frame: int | None, subject: str, reason: str) -> None:
    if (frame, subject) not in _warned:
        warnings.warn(f"{subject} runs eagerly. {reason}", TilewrightWarning, stacklevel=2)
        _warned.add((frame, subject))

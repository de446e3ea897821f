"""This pass inlines into opaque stages the kernels that only prepare an input for them.

The pass takes whole kernels after fusion, so it changes no kernel that has a schedule.
"""

from collections import defaultdict

from tilewright.ir import expr
from tilewright.ir.expr import Buffer
from tilewright.ir.prim import AnyStage, Opaque, Stage, reads
from tilewright.transform.kernels.dataflow import Dataflow

_Kernel = list[AnyStage]
_MOST_NODES = 128  # keeps an expression quick to compile, however long the chain of maps
_MOST_REPEATED = 4  # instructions of a broadcast, which is enough to test the sign of an index


def inline_opaque_inputs(flow: Dataflow, kernels: list[_Kernel]) -> list[_Kernel]:
    """Inline a map that costs nothing to repeat, or whose readers need few of its elements."""
    results = set(flow.results.values())
    readers: defaultdict[Buffer, list[_Kernel]] = defaultdict(list)
    kept: list[_Kernel] = []
    for kernel in reversed(kernels):
        users = readers[result := kernel[-1].writes[0]]
        opaque = [user[0] for user in users if isinstance(user[0], Opaque)]
        stage = _as_one_map(kernel) if 0 < len(opaque) == len(users) else None
        if (
            stage is not None
            and result not in results
            and (_is_cheap(stage) or all(each.is_sparse for each in opaque))
        ):
            for user, each in zip(users, opaque, strict=True):
                user[0] = each.inline(stage)
        else:
            kept.append(kernel)
        # An inlined stage still counts as a reader, so what it read stays in memory.
        for buffer in {buffer for each in kernel for buffer in reads(each)}:
            readers[buffer].append(kernel)
    return kept[::-1]


def _as_one_map(kernel: _Kernel) -> Stage | None:
    """Return a kernel's stages as one, if all are maps and only the last checks an index."""
    maps = [s for s in kernel if isinstance(s, Stage) and s.is_plain and s.reduction is None]
    if len(maps) < len(kernel) or any(map(_checks, maps[:-1])):
        return None
    whole = maps.pop()
    for earlier in reversed(maps):
        whole = whole.inline(earlier)
        if len(expr.nodes(whole.value)) > _MOST_NODES:
            return None
    return whole


def _checks(stage: Stage) -> bool:
    return any(map(expr.children, stage.loads))


def _is_cheap(stage: Stage) -> bool:
    """Return whether a stage is a reshape, or gives one number or a broadcast with no check."""
    repeats = not set(stage.axes) <= set(expr.symbols(stage.value))
    is_broadcast = repeats and expr.cost(stage.value) <= _MOST_REPEATED
    return stage.is_reshape or ((is_broadcast or not stage.axes) and not _checks(stage))

"""Chooses the cases that each task is timed on. No kernel's key depends on them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.bench.samples import Feed
from tilewright.compiler.compilation import Compilation
from tilewright.errors import TilewrightError
from tilewright.ir import Symbol, Var
from tilewright.ir import index as ix
from tilewright.ir.graph import tensor_type
from tilewright.ir.sizes import sample_points, typical
from tilewright.tuner.measure.case import Case
from tilewright.tuner.measure.replay import Replay


@dataclass
class Usage:
    """Says how the samples use one task."""

    cases: list[Case] = field(default_factory=list)  # the typical sample's first
    calls: float = 0  # in a run, on average


def usages(compilation: Compilation, feeds: Sequence[Feed]) -> dict[str, Usage]:
    """Return the usage of each task that the feeds reach, by its key."""
    return _usages(Replay(compilation), feeds)


def unpadded_cases(compilation: Compilation) -> dict[str, list[Case]]:
    """Return the cases of the tasks that read computed tables, at the likely sizes with no padding.

    Drawn tables would not be those of a causal mask, nor agree with a number of rows.
    """
    replay, params = Replay(compilation), compilation.module.main.params
    if not replay.is_light:
        return {}
    free = ix.leaves(*(size for param in params for size in tensor_type(param).shape))
    try:
        found = _usages(replay, [_ones(params, point) for point in sample_points(free)])
    except TilewrightError:  # the model refuses such inputs
        return {}

    cases = {}
    for task in (task for task in compilation.tasks if task.key in found):
        first, *others = map(_varied, found[task.key].cases)
        # Inputs that are all alike may give other sizes than real ones do, as for `Unique`.
        if first.tables and first.sizes == tuple(map(typical, task.func.symbols)):
            cases[task.key] = [first, *others]
    return cases


def _varied(case: Case) -> Case:
    """Return a case without its tables of one value, since drawn ones make a better check."""
    return Case(case.sizes, {n: x for n, x in case.tables.items() if np.unique(x).size > 1})


def _ones(params: Sequence[Var], sizes: Mapping[Symbol, int]) -> Feed:
    kinds = {param.name: tensor_type(param) for param in params}
    return {
        name: np.broadcast_to(np.ones((), numpy_type(kind.dtype)), ix.concrete(kind.shape, sizes))
        for name, kind in kinds.items()
    }


def _usages(replay: Replay, feeds: Sequence[Feed]) -> dict[str, Usage]:
    found = defaultdict[str, Usage](Usage)
    for feed in feeds:
        for key, cases in replay.calls(feed).items():
            # The middle call stands for all, since sizes may grow from one to the next.
            case, usage = cases[len(cases) // 2], found[key]
            usage.calls += len(cases) / len(feeds)
            if all(_work(case) != _work(other) for other in usage.cases):
                usage.cases.append(case)
    return dict(found)


def _work(case: Case) -> object:
    return case.sizes, [int(table.sum()) for table in case.tables.values()]

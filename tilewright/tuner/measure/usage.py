"""Chooses the cases that each task is timed on. No kernel's key depends on them."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.bench.runs import Run
from tilewright.compiler.compilation import Compilation
from tilewright.errors import TilewrightError
from tilewright.ir import Symbol, TensorType
from tilewright.ir import index as ix
from tilewright.ir.graph import tensor_type
from tilewright.ir.sizes import sample_points, typical
from tilewright.tuner.measure.case import Case
from tilewright.tuner.measure.replay import Replay


@dataclass
class Usage:
    """Says how the samples use one task."""

    cases: list[Case] = field(default_factory=list)  # the typical sample's first
    calls: float = 0  # in a usual run, or for each token of a decoder


def usages(compilation: Compilation, runs: Sequence[Run]) -> dict[str, Usage]:
    """Return the usage of each task that the runs reach, by its key."""
    return _usages(Replay(compilation), runs)


def unpadded_cases(compilation: Compilation) -> dict[str, list[Case]]:
    """Return the cases of the tasks that read computed tables, at the likely sizes with no padding.

    Drawn tables would not be those of a causal mask, nor agree with a number of rows.
    """
    if not (replay := Replay(compilation)).is_light:
        return {}
    try:
        found = _usages(replay, _likely_runs(compilation))
    except TilewrightError:  # the model refuses such inputs
        return {}

    cases = {}
    for task in (task for task in compilation.tasks if task.key in found):
        first, *others = map(_varied, found[task.key].cases)
        # Inputs that are all alike may give other sizes than real ones do, as for `Unique`.
        if first.tables and first.sizes == tuple(map(typical, task.func.symbols)):
            cases[task.key] = [first, *others]
    return cases


def usual_keys(compilation: Compilation) -> set[str]:
    """Return the tasks that most runs are likely to call, when no samples tell.

    Those of a merged decoder are the ones that a step calls.
    """
    if any(tie.flag for tie in compilation.fused.state):
        with contextlib.suppress(TilewrightError):
            return set(usages(compilation, _likely_runs(compilation)[:1]))
    return {task.key for task in compilation.tasks if task.is_primary}


def _varied(case: Case) -> Case:
    """Return a case without its tables of one value, since drawn ones make a better check."""
    return Case(case.sizes, {n: x for n, x in case.tables.items() if np.unique(x).size > 1})


def _likely_runs(compilation: Compilation) -> list[Run]:
    """Return a run at each of the likely sizes, with inputs of ones."""
    kinds = {param.name: tensor_type(param) for param in compilation.module.main.params}

    def ones(kind: TensorType, sizes: Mapping[Symbol, int]) -> np.ndarray:
        return np.broadcast_to(np.ones((), numpy_type(kind.dtype)), ix.concrete(kind.shape, sizes))

    points = sample_points(ix.leaves(*(size for kind in kinds.values() for size in kind.shape)))
    return [Run({name: ones(kind, point) for name, kind in kinds.items()}) for point in points]


def _usages(replay: Replay, runs: Sequence[Run]) -> dict[str, Usage]:
    found = defaultdict[str, Usage](Usage)
    for run in runs:
        for key, cases in replay.calls(run).items():
            # The middle call stands for all, since sizes may grow from one to the next.
            case, usage = cases[len(cases) // 2], found[key]
            usage.calls += len(cases) * run.share
            if all(_work(case) != _work(other) for other in usage.cases):
                usage.cases.append(case)
    return dict(found)


def _work(case: Case) -> object:
    return case.sizes, [int(table.sum()) for table in case.tables.values()]

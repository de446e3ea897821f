"""Task features are a few sizes that tell how alike two kernels are, for the warm start."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import contraction, has_window
from tilewright.schedule.builder import innermost
from tilewright.schedule.cpu.simple import work

Features: TypeAlias = Mapping[str, int | str]  # the rule, and sizes

# How much a doubling of each size adds to the distance.
_WEIGHTS = {"rows": 0.7, "columns": 0.5, "depth": 0.5, "window": 1, "inputs": 0.3, "epilogue": 0.2}


def features_of(func: PrimFunc, rule: str) -> Features:
    """Return the features of a kernel's heaviest stage."""
    stage = max((s for s in func.stages if isinstance(s, Stage)), key=work, default=None)
    if stage is None:
        return {}
    form = contraction(stage)
    column = form.column if form else innermost(stage)
    taps = [axis.extent for axis in stage.reduce_axes]
    windowed = stage.reduction is not None and has_window(stage.reduction, stage.reduce_axes)
    sizes = {
        "rows": ix.product(axis.extent for axis in stage.axes if axis is not column),
        "columns": column.extent if column else 1,
        "depth": ix.product(taps),
        "window": ix.product(taps[:-1] if form else taps) if windowed else 1,
        "inputs": ix.total(ix.product(b.shape) for b in func.inputs if not b.constant),
        "epilogue": expr.cost(stage.value) + 1,
    }
    return {"rule": rule} | {name: max(typical(size), 1) for name, size in sizes.items()}


def distance(ours: Features, theirs: Features) -> float:
    """Return how unlike two kernels are. A quarter of the pixels with more channels is about 1."""
    pairs = [(ours.get(name), theirs.get(name), weight) for name, weight in _WEIGHTS.items()]
    gaps = [w * math.log2(a / b) for a, b, w in pairs if isinstance(a, int) and isinstance(b, int)]
    comparable = ours.get("rule") == theirs.get("rule") and len(gaps) == len(_WEIGHTS)
    return math.hypot(*gaps) / 2 if comparable else math.inf

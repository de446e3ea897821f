"""Hides the wait for memory behind the arithmetic of a large kernel that works row by row.

Of a softmax's passes over a row, the first waits for its loads and the last for its stores, while
the pass of exponentials touches only the cache. So that pass prefetches for the other two.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.index import Axis
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.structure import contraction
from tilewright.schedule.knobs import typical_points
from tilewright.schedule.plan import Nest

# These bounds were found by measurement.
_LARGE = 1 << 18  # elements, from which an input and an output no longer stay in the L2 cache
_COSTLY = 8  # instructions for each element
BLOCK_ELEMENTS = 512  # a block of rows should be no larger, if it can be


def costly_pass(stages: Sequence[Stage]) -> Stage | None:
    """Return the map of a large kernel that has the time to prefetch, if there is one."""
    *producers, root = stages
    if typical_points(root.axes) < _LARGE or not root.is_plain or any(map(contraction, stages)):
        return None
    maps = (s for s in producers if s.reduction is None and s.buffer.shape == root.buffer.shape)
    return next((s for s in maps if s.is_plain and expr.cost(s.value) >= _COSTLY), None)


def has_costly_pass(func: PrimFunc) -> bool:
    return costly_pass([stage for stage in func.stages if isinstance(stage, Stage)]) is not None


def prefetching(nest: Nest, func: PrimFunc, root: Stage, row: Axis, rows: int) -> Nest:
    """Make a costly pass prefetch the output of its block of rows, and the next block's inputs."""
    stage = nest.stage
    assert isinstance(stage, Stage)
    own = stage.store[root.store.index(row)]
    inputs = (e for e in stage.loads if e.buffer in func.inputs and e.indices == stage.store)
    ahead = (e.buffer[[ix.substitute(i, {own: own + rows}) for i in e.indices]] for e in inputs)
    return replace(nest, warm=(root.buffer[stage.store], *ahead))

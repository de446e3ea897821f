"""This module lets dynamic quantisation take its range from only the rows that are computed.

By its definition, that range covers the padding too, so every row would be needed. The analysis
does this only if the user has said that the padding is not read.
"""

from dataclasses import dataclass

from tilewright.ir import expr, te
from tilewright.ir.axes import is_permutation
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.prim import Stage
from tilewright.ops.quantized import extremes
from tilewright.transform.demand.flow import Compound, Flow, any_element, stage_over


@dataclass(frozen=True, eq=False)
class Extreme(Compound):
    """An extreme reduces whatever `source` holds, and needs no row of it. Zeros do not count."""

    rows: Stage  # the extreme of each row, as first defined
    total: Stage
    source: Buffer

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.total.buffer,)

    @property
    def loads(self) -> list[Load]:
        return [any_element(self.source)]

    def stages(self) -> list[Stage]:
        assert self.rows.reduction is not None and self.total.reduction is not None
        axes, at = te.grid(self.source.shape)
        term = expr.swap(self.rows.reduction.body, self.rows.loads[0], self.source[at])
        rows = stage_over(extremes.name, axes[:-1], te.reduce("peak", axes[-1:], term))
        down = [te.axis(axis.extent) for axis in rows.axes]
        whole = te.reduce("peak", down, rows.buffer[down])
        value = expr.swap(self.total.value, self.total.reduction, whole)
        return [rows, Stage(self.total.buffer, (), self.total.store, value)]


def loosen_ranges(flow: Flow) -> None:
    def takes_extreme(node: object) -> bool:
        if not (isinstance(node, Stage) and node.buffer.name == extremes.name):
            return False
        grid = *node.axes, *node.reduce_axes
        return (
            bool(node.reduce_axes) and len(node.loads) == 1 and is_permutation(node.loads[0], grid)
        )

    for key, total in list(flow.nodes.items()):
        if takes_extreme(total) and takes_extreme(rows := flow.nodes.get(total.loads[0].buffer)):
            assert isinstance(total, Stage) and isinstance(rows, Stage)
            flow.nodes[key] = Extreme(rows, total, rows.loads[0].buffer)
            del flow.nodes[rows.buffer]

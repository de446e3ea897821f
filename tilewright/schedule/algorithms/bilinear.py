"""A bilinear algorithm trades multiplications for additions.

Winograd and Strassen have one shape: encode tiles of the input, multiply each encoded point by
its own matrix of weights (encoded at build time), and decode the products into the output.

Encoding adds up values that the definition keeps apart. So each tile's values are measured first.
If a value could spoil an output that does not depend on it, the definition computes that tile.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.base.target import Target
from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import sampled, weighted_mean
from tilewright.ir.structure import Contraction, is_constant
from tilewright.schedule.builder import inlined, reindexed, substituted, sum_of_products

# With fewer rows than the larger of these bounds, a weight takes longer to fetch than to use.
_FEWEST_ROWS, _ROWS_PER_VECTOR_BYTE = 10, 5 / 16
_WORST_COST = 3  # a cap, since at the smallest sizes the direct method waits for its weights too


@dataclass(frozen=True)
class Pass:
    """A pass is one stage of a transform, over (tile or depth, small axes..., channel)."""

    stage: Stage
    rolled: tuple[Axis, ...] = ()  # the small axes that index no table, and so need no unrolling


@dataclass(frozen=True)
class Bilinear:
    prepare: Sequence[Stage]  # at build time. The last is the weights, (points..., depth, column)
    measure: Sequence[Stage]  # before encoding. The first reduces the input along the depth
    encode: Sequence[Pass]
    product: Stage  # over (tile, points..., column)
    judge: Sequence[Stage]  # before decoding. The last is 1 for each tile that is not to be decoded
    decode: Sequence[Pass]
    recover: Sequence[Pass]  # the plain weights, from the encoded ones
    direct: Stage  # the definition, over the axes of the last pass of decoding
    gather: Sequence[Stage] = ()  # before measuring: any copy of the input that tiles share

    def with_epilogue(
        self, original: Stage, position: Mapping[Axis, Dim], producers: Sequence[Stage]
    ) -> "Bilinear":
        """Give the decoded and the direct sums the original's epilogue and store, at `position`."""
        assert original.reduction is not None
        hole = Buffer("hole", (), original.reduction.dtype)
        value = inlined(expr.swap(original.value, original.reduction, hole[()]), producers)
        finish = reindexed(replace(original, value=value), self.direct.axes, position)
        *earlier, last = self.decode
        decoded, direct = (
            replace(finish, value=substituted(finish.value, {hole: sums.value}))
            for sums in (last.stage, self.direct)
        )
        return replace(self, decode=[*earlier, Pass(decoded, last.rolled)], direct=direct)


@dataclass(frozen=True)
class Algorithm:
    name: str
    cost: float  # the time expected, as a fraction of the direct method's
    rewrite: Callable[[], Bilinear]


def is_real_product(stage: Stage, form: Contraction) -> bool:
    """Return whether a contraction is a float32 sum of activations times weights."""
    plain = sum_of_products(stage) and form.left.dtype == "float32" and not form.batch
    weighted = is_constant(form.right) and not is_constant(form.left)
    # Tiles overhang, and only a store that has a dimension for each axis can clip them.
    return bool(plain and weighted and stage.is_plain)


def relative_cost(
    target: Target,
    stage: Stage,
    tiles: Dim,
    points: int,
    depth: int,
    columns: int,
    adding: float,
    pieces: int = 1,
) -> float:
    """Estimate the time as a fraction of the direct method's for the contraction `stage`.

    `adding` is the cost of encoding or decoding one point, which is multiplied in so many `pieces`.
    """
    direct = ix.product(axis.extent for axis in (*stage.axes, *stage.reduce_axes))
    rows_to_hide_weights = max(_FEWEST_ROWS, int(target.vector_bytes * _ROWS_PER_VECTOR_BYTE))

    def cost(direct: int, tiles: int) -> float:
        multiplying = max(tiles, rows_to_hide_weights) * points * pieces * depth * columns
        coding = tiles * points * (depth + columns) * adding
        return min((multiplying + coding) / max(direct, 1), _WORST_COST)

    return weighted_mean([cost(*sizes) for sizes in sampled(direct, tiles)])

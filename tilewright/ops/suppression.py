"""Non-maximum suppression finds the boxes that score high enough, drops overlaps and lists them."""

from collections.abc import Sequence

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import FALSE, TRUE, Expr, apply, select
from tilewright.ir.index import Dim
from tilewright.ir.script import Row, Script
from tilewright.ir.te import Tensor
from tilewright.ops.radix import Sorter, sort_key
from tilewright.ops.shapes import operator

_LANES = 8  # kept boxes that a candidate is compared with at once
_END = -1  # ends a list that does not fill its row


@operator
def candidates(scores: Tensor, lowest: Tensor) -> Tensor:
    """List the positions of the scores above `lowest`, for scores of shape [..., n, 1]."""
    (*batch, n, _), script = scores.shape, Script()
    result = te.placeholder([*batch, n], "int64", "candidates")
    with script.each_row(*batch) as at:
        count = script.variable(te.index(0))
        row = te.index(0), te.index(n), n
        with script.each_where(*row, lambda i: scores[(*at, i, 0)] > lowest[()]) as i:
            script.set(Row(result, at)[count], te.index(i))
            script.set(count, 1, "add")
        with script.when(count < te.index(n)):
            script.set(Row(result, at)[count], _END)
    return script.define([result])


@operator
def survivors(
    boxes: Tensor, scores: Tensor, listed: Tensor, most: Tensor, overlap: Tensor
) -> Tensor:
    """List the boxes that each row of scores keeps. Boxes are [..., n, 4], as opposite corners.

    Scores are [..., classes, n]. The boxes that `candidates` has listed are visited from the
    highest score down, until `most` are kept. A box is dropped if its intersection over union with
    a kept box is above `overlap`. Scores are sorted only as far as they are visited.
    """
    (*batch, n), script = scores.shape, Script()
    result = te.placeholder(scores.shape, "int64", "survivors")
    with script.each_row(*batch) as at:
        size, taken, ranked = (script.variable(te.index(0)) for _ in range(3))
        entry, kept = Row(listed, at)[size], _KeptBoxes(script, n, boxes.dtype)
        key = sort_key(Row(scores, at)[entry], descending=True)
        sorter = Sorter(script, n, key.dtype, n)
        with script.as_long_as(select(size < te.index(n), entry > _END, FALSE)):
            sorter.put(size, key, entry)
            script.set(size, 1, "add")
        sorter.begin(ranked, size)
        with script.as_long_as(apply("and", taken < size, kept.count < most[()])):
            with script.as_long_as(ranked <= taken):
                sorter.advance(ranked)
            place = script.variable(sorter.positions[taken])
            box = _box(script, [boxes[(*at[:-1], te.checked(place, n), j)] for j in range(4)])
            with script.when(kept.admits(box, overlap[()])):
                script.set(Row(result, at)[kept.count], place)
                kept.add(box)
            script.set(taken, 1, "add")
        with script.when(kept.count < te.index(n)):
            script.set(Row(result, at)[kept.count], _END)
    return script.define([result], is_sparse=True)


@operator
def listed_positions(lists: Tensor) -> Tensor:
    """Return how many positions `survivors` listed, and then each as an offset over all rows."""
    (*batch, n), script = lists.shape, Script()
    result = te.placeholder([ix.product(lists.shape) + 1], "int64", "positions")
    count = script.variable(te.index(0))
    with script.each(*batch) as at:
        i = script.variable(te.index(0))
        entry = Row(lists, at)[i]
        with script.as_long_as(select(i < te.index(n), entry > _END, FALSE)):
            script.set(count, 1, "add")
            script.set(Row(result)[count], entry + te.index(ix.flatten(at, batch) * n))
            script.set(i, 1, "add")
    script.set(result[0], count)
    return script.define([result])


class _KeptBoxes:
    def __init__(self, script: Script, most: Dim, dtype: str) -> None:
        self._script, self._room = script, most + _LANES
        self._arrays = [script.array(self._room, dtype, "kept") for _ in range(5)]  # see _box
        self.count = script.variable(te.index(0))

    def admits(self, box: Sequence[Expr], overlap: Expr) -> Expr:
        script = self._script
        stays, compared = script.variable(TRUE), script.variable(te.index(0))
        with script.as_long_as(apply("and", stays, compared < self.count)):
            with script.lanes(compared, _LANES, self._room) as i:
                ratio = _intersection_over_union(box, [array[i] for array in self._arrays])
                script.set(stays, apply("xor", ratio > overlap, True), "and")
            script.set(compared, _LANES, "add")
        return stays

    def add(self, box: Sequence[Expr]) -> None:
        """Keep a box. It fills a whole vector, so that `admits` never reads an unwritten lane."""
        with self._script.lanes(self.count, _LANES, self._room) as i:
            for array, number in zip(self._arrays, box, strict=True):
                self._script.set(array[i], number)
        self._script.set(self.count, 1, "add")


def _box(script: Script, corners: Sequence[Expr]) -> Sequence[Expr]:
    """Return a box's top, left, bottom, right and area."""
    a, b, c, d = map(script.variable, corners)
    sides = [apply(end, *pair) for end in ("min", "max") for pair in ((a, c), (b, d))]
    return [script.variable(number) for number in (*sides, _area(*sides))]


def _area(top: Expr, left: Expr, bottom: Expr, right: Expr) -> Expr:
    return apply("max", bottom - top, 0) * apply("max", right - left, 0)


def _intersection_over_union(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    shared = _area(*(apply("max" if j < 2 else "min", a[j], b[j]) for j in range(4)))
    return shared / (a[4] + b[4] - shared)

"""This module rewrites a contraction to read copies of its operands, in the multiplied types.

The right operand goes into panels. Weights of a narrower type are stored as they are, and a panel
is decoded just before its use. The left operand is read where it lies, unless it must be converted.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, Load, Op, Reduce, unwidened
from tilewright.ir.index import Axis, Dim
from tilewright.ir.matrix import Instruction
from tilewright.ir.prim import Stage, reads
from tilewright.ir.structure import Contraction, has_window, is_constant, is_packed
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import ScheduleBuilder, define, inlined, swapped
from tilewright.schedule.cpu import words
from tilewright.schedule.cpu.instructions import changes_sign, plane_counts, terms
from tilewright.schedule.layout import Layout


@dataclass(frozen=True)
class Operands:
    stage: Stage  # the contraction, which now reads the copies
    left: Sequence[Stage] = ()
    # The panels' dimensions are the batch, the reduction and the column. `at` indexes them.
    panels: Sequence[Stage] = ()
    decoded: Sequence[Stage] = ()
    at: tuple[Dim, ...] = ()


def has_narrow_weights(form: Contraction, instruction: Instruction | None) -> bool:
    """Return whether the weights take fewer bytes than the form in which they are multiplied."""
    wide = itemsize(form.right.dtype)
    if instruction:
        wide = itemsize(instruction.right) * plane_counts(form, instruction)[1]
    is_narrow = is_packed(form.right) or itemsize(unwidened(form.right).dtype) < wide
    return is_constant(form.right) and is_narrow


@dataclass(frozen=True)
class Packer:
    stage: Stage
    form: Contraction
    producers: Sequence[Stage]
    builder: ScheduleBuilder
    keeps_narrow: bool

    def for_vectors(self, packs_right: bool, decodes_panels: bool) -> Operands:
        """Return the operands of a product that multiplies one element by a vector."""
        form, stage, left = self.form, self.stage, []
        if unwidened(form.left) is not form.left:  # in the tile, a cast would outweigh the multiply
            grid, at, value = self._left_grid(self.stage.reduce_axes[-1], keeps_window=True)
            left = [define("widened", grid, self._inlined_once(value), at_run_time=True)]
            stage = swapped(stage, form.left, left[0].buffer[at])
        if not packs_right:
            return Operands(stage, left)
        axes = *self._right_grid(stage.reduce_axes), form.column
        right, panels, decoded = form.right, [], []
        if not (self.keeps_narrow and is_packed(right)):
            stored = unwidened(right) if self.keeps_narrow else right
            panels = [define("packed", axes, inlined(stored, self.producers))]
            right = expr.cast(panels[0].read, right.dtype)
        if self.keeps_narrow and decodes_panels:
            decoded = [define("decoded", axes, right, at_run_time=True)]
            right = decoded[0].read
        return Operands(swapped(stage, form.right, right), left, panels, decoded, axes)

    def for_instruction(self, instruction: Instruction) -> Operands:
        """Return the operands of a sum of `dot` terms, whose last axis the instruction covers."""
        form, total = self.form, self.stage.reduction
        assert total is not None
        *taps, depth = total.axes
        turn = Axis("turn", ix.ceil_div(depth.extent, instruction.depth))
        within = Axis("within", instruction.depth)
        word = Axis("word", turn.extent * instruction.words)
        number = turn * instruction.words + within // instruction.per_word
        is_in_place = self._is_in_place(instruction)
        # A word may hold any terms of the sum, if both operands agree. Terms that lie far apart can
        # be packed a whole vector at a time, with no shuffles, but headroom is about neighbours.
        in_order = is_in_place or instruction.needs_headroom
        apart, next_word = (1, instruction.per_word) if in_order else (word.extent, 1)

        def elements(operand: Expr) -> list[Expr]:
            places = (word * next_word + n * apart for n in range(instruction.per_word))
            each = ((expr.guard(depth.extent - 1 - k), {depth: k}) for k in places)
            return [expr.select(fits, expr.rewrite(operand, at), 0) for fits, at in each]

        # Leaving out the product of the low parts adds no bias if one side is rounded to nearest.
        count = terms(form, instruction)
        roundings = (words.BELOW, words.BELOW) if count == 4 else (words.DOWN, words.NEAREST)
        copies: list[Stage] = []
        lefts = [expr.rewrite(unwidened(form.left), {depth: turn * instruction.depth + within})]
        if not is_in_place and in_order and depth.high >= instruction.per_word:
            copy, at = self._unsigned_bytes(Axis("byte", turn.extent * instruction.depth))
            copies = [copy]
            lefts = [expr.rewrite(copy.buffer[at], {depth: turn * instruction.depth + within})]
        elif not is_in_place:
            # A fragment's rows must be evenly spaced, which pixels of several image rows are not.
            is_even = instruction.rows == 1 or self._has_even_rows()
            grid, at, value = self._left_grid(depth, is_even, depth_last=instruction.words > 1)
            value = unwidened(value)
            if plane_counts(form, instruction)[0] == 1:
                value = self._inlined_once(value)
            axes = [word if axis is depth else axis for axis in grid]
            planes = words.in_planes(elements(value), instruction.left, roundings[0])
            copies = [define("words", axes, plane, at_run_time=True) for plane in planes]
            at = [number if index is depth else index for index in at]
            lefts = [copy.buffer[at] for copy in copies]
            layout = self._with_spare_rows(at, instruction)
            self.builder.layouts |= {copy.buffer: layout for copy in copies}

        outer, own = self._right_grid(taps), inlined(unwidened(form.right), self.producers)
        axes, place = [*outer, word, form.column], (*outer, number, form.column)
        if self.keeps_narrow:
            panels = [define("packed", axes, words.word_of(elements(own)))]
            planes = words.decoded(panels[0].read, own.dtype, instruction.right, roundings[1])
            decoded = [define("decoded", axes, plane, at_run_time=True) for plane in planes]
        else:
            planes = words.in_planes(elements(own), instruction.right, roundings[1])
            panels, decoded = [define("packed", axes, plane) for plane in planes], []
        rights = [copy.buffer[place] for copy in decoded or panels]
        # In this order, each term reuses one operand of the term before it.
        pairs = [(lefts[0], e) for e in rights[::-1]] + [(lefts[-1], e) for e in rights]
        dots: list[Expr] = [Op("dot", pair, total.dtype) for pair in pairs[:count]]
        sums: Expr = Reduce("add", (*taps, turn, within), functools.reduce(Expr.__add__, dots))
        if changes_sign(form, instruction):
            sums += self._column_sums(128 if instruction.left == "int8" else -128)
        return Operands(swapped(self.stage, total, sums), copies, panels, decoded, place)

    def _unsigned_bytes(self, padded: Axis) -> tuple[Stage, list[Dim]]:
        """Return the left operand as unsigned bytes along a padded depth, and where it is read."""
        depth = self.stage.reduce_axes[-1]
        grid, at, value = self._left_grid(depth, keeps_window=True, depth_last=True)
        value = expr.rewrite(self._inlined_once(unwidened(value)), {depth: padded})
        value = expr.select(expr.guard(depth.extent - 1 - padded), value, 0)
        if value.dtype == "int8":
            value = expr.apply("xor", expr.bitcast(value, "uint8"), 128)
        return define("bytes", [*grid[:-1], padded], value, at_run_time=True), at

    def _is_in_place(self, instruction: Instruction) -> bool:
        left, depth = unwidened(self.form.left), self.stage.reduce_axes[-1]
        fits = instruction.rows == 1 and left.dtype == instruction.left
        is_whole = depth.extent % instruction.depth == 0
        return fits and is_whole and isinstance(left, Load) and ix.stride(left.offset, depth) == 1

    def _has_even_rows(self) -> bool:
        indices = (index for load in expr.loads(self.form.left) for index in load.indices)
        strides = (ix.stride(index, row) for index in indices for row in self.form.rows[-1:])
        return all(isinstance(stride, int) for stride in strides)

    def _inlined_once(self, value: Expr) -> Expr:
        """Inline the producer of an operand, unless something else reads it too."""
        inner = expr.loads(self.form.left)
        others = {load.buffer for load in self.stage.loads if load not in inner}
        others.update(buffer for stage in self.producers for buffer in reads(stage))
        return inlined(value, [stage for stage in self.producers if stage.buffer not in others])

    def _right_grid(self, summed: Sequence[Axis]) -> list[Axis]:
        used = expr.symbols(self.form.right)
        return [axis for axis in (*self.form.batch, *summed) if axis in used]

    def _left_grid(
        self, depth: Axis, keeps_window: bool, depth_last: bool = False
    ) -> tuple[list[Axis], list[Dim], Expr]:
        """Return the axes of a copy of the left operand, where it is read, and its value.

        With `keeps_window`, a convolution's copy has its source's dimensions, and so no repeats.
        """
        form, value, source = self.form, self.form.left, unwidened(self.form.left)
        order = *form.batch, *form.rows, *self.stage.reduce_axes
        places: dict[Axis, Dim] = {}
        if keeps_window and isinstance(source, Load) and has_window(source, self.stage.reduce_axes):
            indices = list(source.indices)
            with_depth = ix.leaves(*(index for index in indices if depth in ix.leaves(index)))
            if not set(with_depth) & set(form.rows):
                for d, extent in enumerate(source.buffer.shape):
                    if ix.leaves(indices[d]) and depth not in ix.leaves(indices[d]):
                        whole = Axis(f"i{d}", extent)
                        places[whole], indices[d] = indices[d], whole
                value = expr.swap(value, source, source.buffer[indices])
        used = (*expr.symbols(value), depth)
        places |= {axis: axis for axis in order if axis in used}
        loads = expr.loads(inlined(value, self.producers))
        contiguous = [a for a in places if any(ix.stride(e.offset, a) == 1 for e in loads)]
        last = depth if depth_last or depth in contiguous else next(reversed(contiguous), depth)
        grid = sorted(places, key=lambda axis: axis is last)
        return grid, [places[axis] for axis in grid], value

    def _with_spare_rows(self, at: Sequence[Dim], instruction: Instruction) -> Layout:
        """Return the layout of a left copy, with room for the last fragment to overhang."""
        strides = ((d, ix.stride(i, row)) for row in self.form.rows[-1:] for d, i in enumerate(at))
        spare = {d: (instruction.rows - 1) * k for d, k in strides if isinstance(k, int)}
        return replace(Layout.ordered(range(len(at))), spare=spare)

    def _column_sums(self, factor: int) -> Load:
        axes = *self._right_grid(()), self.form.column
        sums = define("sums", axes, Reduce("add", self.stage.reduce_axes, self.form.right) * factor)
        self.builder.pack(sums, Layout.dense(len(axes)))
        return sums.read

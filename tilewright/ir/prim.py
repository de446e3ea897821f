"""A `PrimFunc` says what a kernel computes, as a list of stages, and nothing about how."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Expr, Load, Reduce
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.text import as_text


@dataclass(frozen=True, eq=False)
class Stage:
    """A stage sets `buffer[store] = value` for every point of `axes`.

    The store is injective and clipped to the buffer. The value holds at most one reduction; what
    surrounds it is the epilogue.
    """

    buffer: Buffer
    axes: tuple[Axis, ...]
    store: tuple[Dim, ...]
    value: Expr

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.buffer,)

    @cached_property
    def loads(self) -> list[Load]:
        return expr.loads(self.value)

    @cached_property
    def reduction(self) -> Reduce | None:
        return next((e for e in expr.nodes(self.value) if isinstance(e, Reduce)), None)

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return self.reduction.axes if self.reduction is not None else ()

    @property
    def read(self) -> Load:
        """Return a load of the element that the stage stores, for a stage on the same axes."""
        return self.buffer[self.store]

    @cached_property
    def offset(self) -> Dim:
        return ix.flatten(self.store, self.buffer.shape)

    @property
    def is_reshape(self) -> bool:
        """A reshape copies elements to the offsets that they have in its source."""
        return isinstance(self.value, Load) and self.value.offset == self.offset

    @property
    def is_plain(self) -> bool:
        """A plain stage stores each dimension by an axis of its own, so that it can be inlined."""
        return all(
            i.extent == n if isinstance(i, Axis) else (i, n) == (0, 1)
            for i, n in zip(self.store, self.buffer.shape, strict=True)
        )

    def at(self, indices: tuple[Dim, ...]) -> Expr:
        """Return the value of one element of a plain stage."""
        pairs = zip(self.store, indices, strict=True)
        return expr.rewrite(self.value, {axis: i for axis, i in pairs if isinstance(axis, Axis)})

    def reindex(self, values: Mapping[Any, Dim]) -> Stage:
        """Return the stage over new axes. `values` gives each old axis in terms of the new."""
        new = ix.leaves(*(ix.substitute(axis, values) for axis in self.axes))
        axes = tuple(axis for axis in new if isinstance(axis, Axis))
        store = tuple(ix.substitute(i, values) for i in self.store)
        return Stage(self.buffer, axes, store, expr.rewrite(self.value, values))

    def map_loads(self, change: Callable[[Load], Expr]) -> Stage:
        return replace(self, value=expr.rewrite_loads(self.value, change))

    def inline(self, producer: Stage) -> Stage:
        return self.map_loads(producer._expand)

    def _expand(self, load: Load) -> Expr:
        return self.at(load.indices) if load.buffer is self.buffer else load


@dataclass(frozen=True, eq=False)
class Opaque:
    """An opaque stage runs an imperative body independently for each point. Fusion stops at it."""

    writes: tuple[Buffer, ...]
    axes: tuple[Axis, ...]
    body: loops.Body
    is_sparse: bool = False  # the body usually reads few elements of its inputs
    initial: Stage | None = None  # a map that fills the first result before the body updates it

    @cached_property
    def loads(self) -> list[Load]:
        return [*(self.initial.loads if self.initial else ()), *self.body_loads]

    @cached_property
    def body_loads(self) -> list[Load]:
        own = {s.buffer for s in loops.statements(self.body) if isinstance(s, loops.Alloc)}
        own.update(self.writes)
        return [e for e in expr.loads(*loops.expressions(self.body)) if e.buffer not in own]

    def map_loads(self, change: Callable[[Load], Expr]) -> Opaque:
        body = loops.map_expressions(self.body, lambda e: expr.rewrite_loads(e, change))
        return replace(self, body=body, initial=self.initial and self.initial.map_loads(change))

    def inline(self, producer: Stage) -> Opaque:
        return self.map_loads(producer._expand)


AnyStage: TypeAlias = Stage | Opaque


def _decoding(operand: Expr) -> int:
    """Return the cost of widening an operand or decoding a weight, which is not arithmetic."""
    is_weight = all(load.buffer.constant for load in expr.loads(operand))
    return expr.cost(operand) if is_weight else int(operand is not expr.unwidened(operand))


def reads(stage: AnyStage) -> list[Buffer]:
    buffers = dict.fromkeys(load.buffer for load in stage.loads)
    return [buffer for buffer in buffers if not isinstance(buffer, expr.Table)]


def rebind(stage: AnyStage, buffers: Mapping[Buffer, Buffer]) -> AnyStage:
    """Return the stage with its reads and writes moved to other buffers of the same shapes."""
    moved = stage.map_loads(lambda load: Load(buffers.get(load.buffer, load.buffer), load.indices))
    if isinstance(moved, Stage):
        return replace(moved, buffer=buffers.get(moved.buffer, moved.buffer))
    writes = tuple(buffers.get(buffer, buffer) for buffer in moved.writes)
    initial = moved.initial and replace(moved.initial, buffer=writes[0])
    return replace(moved, writes=writes, initial=initial)


@dataclass(frozen=True, eq=False, repr=False)
class PrimFunc:
    """A kernel lists its stages in order. A buffer that is no parameter is private to it."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    stages: tuple[AnyStage, ...]
    exact: bool = False  # admits no algorithm that rounds unlike the definition
    is_band: bool = False  # a kernel's form for one band of a free size
    shares_layout: bool = False  # other kernels read its weights, so their layout is fixed
    narrow: bool = False  # an attention that multiplies in int16, as `narrow_attention.py` defines

    @cached_property
    def nodes(self) -> list[Expr]:
        roots: list[Expr] = []
        for stage in self.stages:
            if isinstance(stage, Stage):
                roots.append(stage.value)
            else:
                roots += [stage.initial.value] if stage.initial else []
                roots += loops.expressions(stage.body)
        return expr.nodes(*roots)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """Return the free dimensions, in the order in which the kernel takes them at run time."""
        buffers = (*self.inputs, *(buffer for stage in self.stages for buffer in stage.writes))
        dims = [dim for buffer in buffers for dim in buffer.shape]
        for e in self.nodes:
            dims += [a.extent for a in e.axes] if isinstance(e, Reduce) else expr.indices_of(e)
        bound = {
            s.var
            for stage in self.stages
            if isinstance(stage, Opaque)
            for s in loops.statements(stage.body)
            if isinstance(s, loops.For | loops.Let)
        }
        free = (s for s in ix.leaves(*dims) if not isinstance(s, Axis | Checked))
        return tuple(s for s in free if s not in bound)

    @property
    def is_opaque(self) -> bool:
        """An opaque kernel has all its loops written out, which the evaluator is slow on."""
        return all(isinstance(stage, Opaque) for stage in self.stages)

    @cached_property
    def reusable(self) -> Buffer | None:
        """Return an input whose memory the output may take over, since it starts as a copy of it.

        A kernel that is given one address for both skips that copy.
        """
        stage, *others = self.stages
        copy, later = (stage, []) if isinstance(stage, Stage) else (stage.initial, stage.body_loads)
        if others or copy is None or not copy.is_reshape or self.outputs != (copy.buffer,):
            return None
        source = copy.loads[-1].buffer
        is_read_later = any(load.buffer is source for load in later)
        return source if source in self.inputs and not is_read_later else None

    @property
    def checks(self) -> list[Checked]:
        found = ix.leaves(*(index for e in self.nodes for index in expr.indices_of(e)))
        return [leaf for leaf in found if isinstance(leaf, Checked)]

    @property
    def flops(self) -> Dim:
        """Count the arithmetic operations in the definition, with a multiply-add as two."""
        counts: list[Dim] = []
        for stage in self.stages:
            each: Dim = 0
            if isinstance(stage, Stage) and stage.reduction is not None:
                terms = ix.product(axis.extent for axis in stage.reduce_axes)
                body = stage.reduction.body
                each = terms * (1 + expr.cost(body) - sum(map(_decoding, expr.children(body))))
            elif isinstance(stage, Stage) and not expr.is_movement(stage.value):
                each = expr.cost(stage.value)
            counts.append(ix.product(axis.extent for axis in stage.axes) * each)
        return ix.total(counts)

    def buffers_at(self, sizes: Mapping[Symbol, Dim]) -> dict[Buffer, Buffer]:
        """Map each of the kernel's buffers to a new one, whose shape has these sizes put in."""
        every = (*self.inputs, *(buffer for stage in self.stages for buffer in stage.writes))
        return {b: replace(b, shape=tuple(ix.substitute(n, sizes) for n in b.shape)) for b in every}

    def __repr__(self) -> str:
        return as_text(self)

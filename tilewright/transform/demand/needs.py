"""This module finds which rows of each buffer the outputs need, from the last stage to the first.

A need is a conjunction of terms, each a condition on a stage's axes that the run can evaluate
from the model's inputs. A read under a select, or by a factor that may be zero, gives a need. So do
the keys and values of a masked attention. A stage passes its own needs on to what it reads.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.axes import coordinates
from tilewright.ir.expr import TRUE, Buffer, Checked, Const, Expr, Load, Op, apply
from tilewright.ir.graph import Call, Intrinsic
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import is_in_bounds
from tilewright.transform.demand.flow import (
    Flow,
    Foreign,
    Kernel,
    any_element,
    free_axes,
    has_checks,
    key_of,
)
from tilewright.transform.demand.masks import END, MaskedAttention
from tilewright.transform.demand.ranges import Extreme
from tilewright.transform.demand.restriction import split_as_read


@dataclass(frozen=True, eq=False)
class Condition:
    """A condition holds at the points of its axes where `value` does, and nowhere outside them."""

    axes: tuple[Axis, ...]
    value: Expr
    kernel: Kernel | None = None  # where it was found, if it depends on data


@dataclass(frozen=True, eq=False)
class Attended:
    """This condition holds for the keys in the span of any query that an attention computes.

    Attentions with the same spans and needs share one, and `users` lists their results.
    """

    axes: tuple[Axis, ...]  # some of the attention's batch, and its key
    attention: MaskedAttention
    kernel: Kernel
    users: list[Buffer] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Picked:
    """This condition holds for a row that an index from data picks, in a read that is needed."""

    axes: tuple[Axis, ...]  # some of the reader's, and then the row
    is_picked: Expr
    need: "Need"  # of the reader
    kernel: Kernel


class Term(NamedTuple):
    """A term is a condition at some indices. An index of None stands for any value of its axis."""

    condition: Condition | Attended | Picked
    at: tuple[Dim | None, ...]

    @property
    def axes(self) -> list[Axis]:
        return [s for s in ix.leaves(*filter(None, self.at)) if isinstance(s, Axis)]


Need: TypeAlias = tuple[Term, ...]
Needs: TypeAlias = tuple[Need, ...]  # a row is needed if any of these holds
EVERYTHING: Needs = ((),)
_IS_ZERO = Condition((Axis("zero", 1),), TRUE)


class Read(NamedTuple):
    reader: Buffer
    load: Load
    needs: Needs  # in terms of the reader's axes


class Demand:
    """Holds the needs of every stage of a flow. `padding` is the mask that the user has named."""

    def __init__(self, flow: Flow, padding: Buffer | None) -> None:
        self.flow, self._padding = flow, padding
        self.reads = defaultdict[Buffer, list[Read]](list)
        self.stages: dict[Buffer, Stage] = {}  # with their axes split as their readers' are
        self.needs: dict[Buffer, Needs] = {}
        self._conditions: dict[object, Condition] = {}
        self._attended: dict[object, Attended] = {}
        self.maskers: set[Buffer] = set()  # the nodes in which a mask hides some rows
        self._picks: dict[object, Picked] = {}
        self.order = flow.in_order() or []
        for node in reversed(self.order):
            key = node.writes[0]
            if isinstance(node, Stage):
                self._read(key, self._settle(node).value, self.needs[key])
            elif isinstance(node, MaskedAttention):
                self._attention(node)
            elif not (isinstance(node, Extreme) or self._append(node)):
                self.reads_all(key, node.loads)

    def reads_all(self, reader: Buffer, loads: Sequence[Load]) -> None:
        for load in loads:
            whole = load.buffer[te.grid(load.buffer.shape)[1]]
            self.reads[load.buffer].append(Read(reader, whole, EVERYTHING))

    def _settle(self, stage: Stage, may_split: bool = True) -> Stage:
        """Gather the needs of a stage from its readers."""
        key, reads = stage.buffer, self.reads[stage.buffer]
        needs = EVERYTHING
        if key is not self.flow.result and any(read.needs != EVERYTHING for read in reads):
            stage = split_as_read(stage, [read.load for read in reads]) if may_split else stage
            found = {need: None for read in reads for need in self._at_source(stage, read)}
            needs = EVERYTHING if () in found else tuple(found)
        self.stages[key], self.needs[key] = stage, needs
        return stage

    def _at_source(self, stage: Stage, read: Read) -> Iterator[Need]:
        """Yield the needs of one read in terms of the axes of the stage that it reads."""
        values: dict[Axis, Dim] = {}
        fixed: list[Term] = []
        gathered: dict[Axis, Expr] = {}
        for axis, index in (coordinates(stage, read.load.indices) or {}).items():
            moving = [leaf for leaf in ix.leaves(index) if isinstance(leaf, Axis | Checked)]
            own = moving[0] if len(moving) == 1 else None
            if not moving:
                is_bound = not index or self.flow.sizes_known_to(stage) >= {*ix.leaves(index)}
                fixed += [Term(_IS_ZERO, (axis - index,))] * is_bound
            elif isinstance(own, Axis) and ix.stride(index, own) == 1:
                values.setdefault(own, axis - (index - own))
            elif isinstance(index, Checked):
                gathered[axis] = index.value

        def moved(index: Dim | None) -> Dim | None:
            axes = [leaf for leaf in ix.leaves(index or 0) if isinstance(leaf, Axis)]
            is_known = index and all(axis in values for axis in axes)
            return ix.substitute(index, values) if index and is_known else None

        for need in read.needs:
            terms = [term._replace(at=tuple(map(moved, term.at))) for term in need]
            for axis, value in gathered.items():
                if picked := self._picked(axis, value, need, read.reader, values):
                    terms = [Term(picked[0], (*map(moved, picked[1]), axis))]
            # Without its last axis, the tokens, a condition would ask for almost every row.
            yield tuple({term: None for term in (*terms, *fixed) if term.at[-1] is not None})

    def _picked(
        self, axis: Axis, index: Expr, need: Need, reader: Buffer, kept: Container[Axis]
    ) -> tuple[Picked, list[Axis]] | None:
        """Return the condition that a gather reads a row, and the reader's axes that it has."""
        if has_checks(index) or not all(map(is_in_bounds, expr.loads(index))):
            return None
        others = (a.extent for a in free_axes(index) if a not in kept)
        is_sparse = 2 * typical(ix.product(others)) <= typical(axis.extent)
        if not ((need or is_sparse) and self.flow.is_light(index)):
            return None
        used = list(dict.fromkeys((*(a for t in need for a in t.axes), *free_axes(index))))
        places = (te.index(at or 0) for term in need for at in term.at)
        shape = tuple(key_of(e, used) for e in (index, *places))
        key = shape, axis.extent, tuple(term.condition for term in need)
        row = Axis("row", axis.extent)
        is_picked = apply("eq", index, te.index(row))
        made = Picked((*used, row), is_picked, need, self.flow.kernels[reader])
        return self._picks.setdefault(key, made), used

    def _read(self, reader: Buffer, value: Expr, needs: Needs) -> None:
        seen = set[tuple[Expr, Needs]]()

        def visit(e: Expr, needs: Needs) -> None:
            if (e, needs) in seen:
                return
            seen.add((e, needs))
            if isinstance(e, Load):
                self.reads[e.buffer].append(Read(reader, e, needs))
            # An index is checked in every row that is computed, so it must be right in all.
            self.reads_all(reader, expr.loads(*e.checked_values))
            for inner, condition in parts_of(self.flow, e, needs == EVERYTHING):
                visit(inner, needs if condition is None else ((self._term(condition, reader),),))
                if condition is not None:
                    self.maskers.add(reader)

        visit(value, needs)

    def _term(self, value: Expr, reader: Buffer) -> Term:
        axes = tuple(free_axes(value))
        made = Condition(axes, value, self.flow.kernels[reader])
        return Term(self._conditions.setdefault(key_of(value, axes), made), axes)

    def _attention(self, node: MaskedAttention) -> None:
        parts, (key,) = node.parts, node.writes
        self._settle(parts.result, may_split=False)
        needs, span = self.needs[key], node.margins
        for value in (parts.queries, parts.result.value):
            self._read(key, value, needs)
        self.reads_all(key, expr.loads(*node.formulas))
        reached = EVERYTHING
        if self.flow.is_light(span) and (needs != EVERYTHING or self.flow.inputs_of(span)):
            used = {*free_axes(span), *(a for need in needs for term in need for a in term.axes)}
            axes = (*(axis for axis in parts.batch if axis in used), parts.key)
            made = Attended(axes, node, self.flow.kernels[key])
            places = tuple(axis in used for axis in parts.batch)
            form = key_of(span, (*axes, *parts.rows, END)), places, needs == EVERYTHING
            condition = self._attended.setdefault(form, made)
            condition.users.append(key)
            reached = ((Term(condition, axes),),)
        for value in (parts.keys, parts.values):
            self._read(key, value, reached)

    def _append(self, node: object) -> bool:
        """Pass the needs of a cache on to its new rows, of which later runs skip the padding."""
        call, mask = node.binding.node if isinstance(node, Foreign) else None, self._padding
        if not (mask and isinstance(call, Call) and call.op is Intrinsic.APPEND):
            return False
        assert isinstance(node, Foreign)
        (key,), (past, rows, *starts) = node.writes, map(self.flow.buffer_of, call.args)
        axes, at = te.grid(key.shape)
        whole = Stage(key, axes, at, rows[(at[0] - past.shape[0], *at[1:])])
        self._settle(whole, may_split=False)
        sizes = [size for size in mask.shape if size != 1]
        terms = (term for need in self.needs[key] for term in need if term.axes[-1:] == [at[0]])
        if not (term := next((t for t in terms if [a.extent for a in t.axes] == sizes), None)):
            return False
        place = iter(term.axes)
        is_token = expr.cast(mask[[0 if size == 1 else next(place) for size in mask.shape]], "bool")
        self.reads_all(key, list(map(any_element, starts)))
        self._read(key, whole.value, (*self.needs[key], (self._term(is_token, key),)))
        return True


def parts_of(flow: Flow, e: Expr, seeks: bool = True) -> Iterator[tuple[Expr, Expr | None]]:
    """Yield each operand of a node, with any condition on the inputs without which it is unused."""
    operands = e.args if isinstance(e, Op) else (e.body,) if isinstance(e, expr.Reduce) else ()
    name = e.name if seeks and isinstance(e, Op) else ""
    for n, operand in enumerate(operands):
        condition = None
        if name == "select" and n and _is_computed(flow, operand):
            is_taken = operands[0] if n == 1 else apply("xor", operands[0], TRUE)
            condition = _from_inputs(flow, is_taken)
        elif name == "mul" and _is_computed(flow, operand):
            condition = _where_not_zero(flow, operands[1 - n])
        yield operand, condition


def with_selects(flow: Flow, root: Expr) -> Expr:
    """Select what each masking factor multiplies, since zero times a skipped row may be NaN."""

    def selected(e: Expr) -> Expr:
        if not (isinstance(e, Op) and e.name == "mul"):
            return e
        each = (x if mask is None else te.select(mask, x, 0) for x, mask in parts_of(flow, e))
        return Op(e.name, tuple(each), e.dtype)

    return expr.rewrite(root, None, selected)


def _is_computed(flow: Flow, e: Expr) -> bool:
    """Return whether an operand reads a stage. A select around a gather only guards its index."""
    return any(load.buffer in flow.nodes and not load.checked_values for load in expr.loads(e))


def _where_not_zero(flow: Flow, factor: Expr, is_inlined: bool = False) -> Expr | None:
    match factor:
        case Op("mul", factors):
            each = (_where_not_zero(flow, part, is_inlined) for part in factors)
            return next((found for found in each if found is not None), None)
        case Op("div", (inner, _)) | Op("cast", (inner,)):
            return _where_not_zero(flow, inner, is_inlined)
        case Load() if not is_inlined:
            return _where_not_zero(flow, flow.inlined(factor), True)
    return None if isinstance(factor, Const) else _from_inputs(flow, expr.cast(factor, "bool"))


def _from_inputs(flow: Flow, condition: Expr) -> Expr | None:
    """Return a condition if a mask decides it: an input of few axes, and no activation."""
    if not 0 < len(free_axes(condition := flow.inlined(condition))) <= 2:
        return None
    is_unsafe = any(isinstance(e, expr.Reduce) for e in expr.nodes(condition))
    loads = expr.loads(condition)
    if is_unsafe or has_checks(condition) or not all(map(is_in_bounds, loads)):
        return None
    if any("float" in load.dtype and load.buffer in flow.nodes for load in loads):
        return None
    return condition if flow.is_light(condition) and flow.inputs_of(condition) else None

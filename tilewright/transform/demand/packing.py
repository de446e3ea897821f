"""This pass gathers the needed rows of all sequences into one matrix, and computes only those.

Stages whose rows have the same extents share one set of rows, which holds all that any of them
needs. A reader that is not packed finds zeros in the other rows. Attention keeps its sequences
apart: it reads the packed rows through a table, and skips the queries that are not among them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.axes import coordinates
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Axis, Shape
from tilewright.ir.prim import Stage
from tilewright.ir.script import as_index
from tilewright.ir.sizes import sampled, typical
from tilewright.ir.structure import contraction, has_window, is_constant, is_in_bounds
from tilewright.transform.demand.flow import Flow, Foreign, Kernel, Node, free_axes
from tilewright.transform.demand.masks import END, MaskedAttention
from tilewright.transform.demand.needs import EVERYTHING, Demand, parts_of, with_selects
from tilewright.transform.demand.ranges import Extreme
from tilewright.transform.demand.restriction import columns, element, reduced_loads, restricted
from tilewright.transform.demand.tables import Rows, extents_of, tabulate_rows

_FEWEST_ROWS = 9  # a product of fewer rows takes as long as reading its weights does
# Unasked, rows are packed only if so many multiply-adds follow for each element that is moved.
_LEAST_WORK = 128


class _Packed(NamedTuple):
    whole: Stage
    rows: Rows
    stage: Stage
    row: Axis  # takes the place of `rows`


def pack_rows(flow: Flow, padding: Buffer | None) -> tuple[Flow, Demand, set[Buffer]]:
    """Return the packed flow, the needs that were found, and the buffers that were packed."""
    edited = flow.copy()
    split = _split_masked_products(edited)
    demand = Demand(edited, padding)
    plan = _worthwhile(demand, _rows_to_pack(demand), is_asked=padding is not None)
    if not plan:
        return flow, demand, set()
    for inner, original in split.items():
        if inner not in plan:
            edited.add(original, flow.kernels[original.buffer])
    selected = {key: _with_selects(edited, edited.nodes[key]) for key in demand.maskers}
    edited.nodes.update(selected)
    _Rewriter(demand, plan).run()
    return (edited, demand, set(plan)) if edited.in_order() else (flow, demand, set())


def _with_selects(flow: Flow, node: Node) -> Node:
    if isinstance(node, MaskedAttention):
        return node.map_operands(partial(with_selects, flow))
    return replace(node, value=with_selects(flow, node.value)) if isinstance(node, Stage) else node


def weights_per_row(stage: Stage, rows: Rows) -> int:
    """Return the multiply-adds by weights in one row of a stage."""
    if not ((form := contraction(stage)) and is_constant(form.right)):
        return 0
    return typical(ix.product(a.extent for a in (*stage.axes, *stage.reduce_axes) if a not in rows))


def _split_masked_products(flow: Flow) -> dict[Buffer, Stage]:
    """Split each product from a mask in its epilogue. Return the stages by their new buffers."""

    def masked(e: Expr) -> Expr | None:
        for operand, condition in parts_of(flow, e):
            if any(isinstance(node, expr.Reduce) for node in expr.nodes(operand)):
                return masked(operand) if condition is None else operand
        return None

    split = {}
    for kernel, stages in flow.members().items():
        if any(weights_per_row(stage, ()) for stage in stages):
            for stage in stages:
                if stage.reduction is not None and (part := masked(stage.value)) is not None:
                    inner = replace(
                        stage, buffer=replace(stage.buffer, dtype=part.dtype), value=part
                    )
                    outer = replace(stage, value=expr.swap(stage.value, part, inner.read))
                    if outer.reduction is None:
                        flow.add(inner, kernel)
                        flow.add(outer, kernel.beside("unpack_rows"))
                        split[inner.buffer] = stage
    return split


def _rows_to_pack(demand: Demand) -> dict[Buffer, Rows]:
    """Choose the rows of each stage that has a reduction in its kernel, or a packed reader.

    A cache's new rows are packed too, so that it gets zeros for the others.
    """
    members, plan = demand.flow.members(), dict[Buffer, Rows]()
    for node in reversed(demand.order):
        key = node.writes[0]
        needs, peers = demand.needs.get(key, EVERYTHING), members[demand.flow.kernels[key]]
        if needs == EVERYTHING or not isinstance(node, Stage | MaskedAttention):
            continue
        stage, rows = demand.stages[key], max([(), *_rows_of_readers(demand, key, plan)], key=len)
        if isinstance(node, Stage):
            if not all(map(_works_by_rows, peers)):
                continue
            readers = (demand.flow.nodes[read.reader] for read in demand.reads[key])
            is_appended = any(isinstance(reader, Foreign) for reader in readers)
            if is_appended or any(peer.reduction is not None for peer in peers):
                terms = (term for need in needs for term in need if term.condition.kernel)
                each = (tuple(a for a in term.axes if a not in columns(stage)) for term in terms)
                rows = max([rows, *each], key=len)
        is_limited = all(any(set(term.axes) & set(rows) for term in need) for need in needs)
        whole = {node.parts.column} if isinstance(node, MaskedAttention) else columns(stage)
        if is_limited and whole.isdisjoint(rows):
            plan[key] = rows
    return plan


def _works_by_rows(stage: Stage) -> bool:
    if stage.reduction is None:
        return True
    form = contraction(stage)
    is_product = form is None or is_constant(form.right)
    return is_product and not has_window(stage.reduction, stage.reduce_axes)


def _rows_of_readers(demand: Demand, key: Buffer, plan: Mapping[Buffer, Rows]) -> Iterator[Rows]:
    for read in demand.reads[key]:
        if read.reader in plan and isinstance(demand.flow.nodes[read.reader], Stage):
            at = coordinates(demand.stages[key], read.load.indices) or {}
            own = {index: axis for axis, index in at.items()}
            rows = tuple(own[axis] for axis in plan[read.reader] if axis in own)
            if extents_of(rows) == extents_of(plan[read.reader]):
                yield rows


def _worthwhile(demand: Demand, plan: Mapping[Buffer, Rows], is_asked: bool) -> dict[Buffer, Rows]:
    """Keep the sets of rows whose products outweigh the copies into and out of the packed form."""

    def is_attention(key: Buffer) -> bool:
        return isinstance(demand.flow.nodes[key], MaskedAttention)

    work, moved = Counter[Shape](), Counter[Shape]()
    for key, rows in plan.items():
        stage, extents = demand.stages[key], extents_of(rows)
        work[extents] += weights_per_row(stage, rows)
        readers = [read.reader for read in demand.reads[key]]
        # Attention copies its operands anyway, but its result is gathered.
        if is_attention(key) or not all(each in plan or is_attention(each) for each in readers):
            moved[extents] += typical(ix.product(a.extent for a in stage.axes if a not in rows))

    def pays(extents: Shape) -> bool:
        least = 1 if is_asked else max(_LEAST_WORK * moved[extents], 1)
        return work[extents] >= least and max(sampled(ix.product(extents)))[0] >= _FEWEST_ROWS

    return {key: rows for key, rows in plan.items() if pays(extents_of(rows))}


class _Rewriter:
    def __init__(self, demand: Demand, plan: Mapping[Buffer, Rows]) -> None:
        self._demand, self._flow, self._plan = demand, demand.flow, plan
        by_extents = defaultdict[Shape, dict[Buffer, Rows]](dict)
        for key, rows in plan.items():
            by_extents[extents_of(rows)][key] = rows
        self._tables = {extents: tabulate_rows(demand, own) for extents, own in by_extents.items()}
        self._packed: dict[Buffer, _Packed] = {}

    def run(self) -> None:
        flow = self._flow
        for key in [node.writes[0] for node in self._demand.order]:
            node, rows = flow.nodes[key], self._plan.get(key)
            if isinstance(node, MaskedAttention):
                unpacked = partial(expr.rewrite_loads, replace=self._unpacked)
                flow.nodes[key] = self._cleared(self._skipping(node, rows).map_operands(unpacked))
            elif isinstance(node, Extreme) and node.source in self._packed:
                flow.nodes[key] = replace(node, source=self._packed[node.source].stage.buffer)
            elif rows:
                self._pack(self._demand.stages[key], rows, flow.kernels[key])
            elif isinstance(node, Stage) and any(e.buffer in self._packed for e in node.loads):
                flow.nodes[key] = self._unpacking(node, flow.kernels[key])

    def _unpacking(self, stage: Stage, kernel: Kernel) -> Stage:
        """Make a stage read packed rows. A reduction reads a copy, of all rows or of its few."""
        inside = {e.buffer for e in reduced_loads(stage)}

        def follow(load: Load) -> Expr:
            if load.buffer not in inside or load.buffer not in self._packed:
                return self._unpacked(load)
            axes = free_axes(load)
            is_few = typical(ix.product(extents_of(axes))) < typical(ix.product(load.buffer.shape))
            if is_few and is_in_bounds(load):
                return self._flow.tabulate(axes, self._unpacked(load), kernel.beside("unpack_rows"))
            return load

        return stage.map_loads(follow)

    def _pack(self, whole: Stage, rows: Rows, kernel: Kernel) -> None:
        tables = self._tables[extents_of(rows)]
        row = Axis("row", tables.count)
        places = dict(zip(rows, tables.place(row), strict=True))
        form = contraction(whole)
        multiplied = {load.buffer for load in expr.loads(form.left)} if form else set()

        def follow(load: Load) -> Load:
            if source := self._packed.get(load.buffer):
                at = coordinates(source.whole, load.indices) or {}
                if [at[a] for a in source.rows] == [*rows] and source.row.extent is row.extent:
                    return element(source.stage, at | {source.row: row})
            used = free_axes(load)
            is_operand = load.buffer in multiplied and not set(rows).isdisjoint(used)
            if not (is_operand and is_in_bounds(load)):
                return load
            # A product reads its left operand many times, so those rows are gathered first.
            inner = [axis for axis in used if axis not in rows]
            gathered = expr.rewrite(load, places)
            return self._flow.tabulate((row, *inner), gathered, kernel.beside("pack_rows"))

        first = min(rows, key=lambda axis: -typical(ix.stride(whole.offset, axis) or 0))
        axes = {axis: [row] if axis is first else [] for axis in rows}
        stage = restricted(whole.map_loads(follow), axes, places)
        self._packed[whole.buffer] = _Packed(whole, rows, stage, row)
        self._flow.add(stage, kernel)
        unpacked = replace(whole, value=self._unpacked(whole.read))
        self._flow.add(unpacked, kernel.beside("unpack_rows"))

    def _unpacked(self, load: Load) -> Expr:
        if (source := self._packed.get(load.buffer)) is None:
            return load
        tables, at = self._tables[extents_of(source.rows)], coordinates(source.whole, load.indices)
        assert at is not None
        number = tables.numbers[[at[axis] for axis in source.rows]]
        own = element(source.stage, at | {source.row: as_index(number, tables.count)})
        return te.select(number >= 0, own, 0)

    def _cleared(self, node: MaskedAttention) -> MaskedAttention:
        """Clear the keys and values that no query sees. Made of skipped rows, they may be NaN."""
        parts, kernel = node.parts, self._flow.kernels[node.writes[0]].beside("spans")
        least = self._flow.tabulate_over("min", parts.rows, node.margins, kernel)
        is_seen = replace(node, margins=least).span.holds(parts.key)

        def cleared(operand: Expr) -> Expr:
            sources = (self._flow.nodes.get(load.buffer) for load in expr.loads(operand))
            is_computed = any(isinstance(source, Stage | MaskedAttention) for source in sources)
            return te.select(is_seen, operand, 0) if is_computed else operand

        keys, values = map(cleared, (parts.keys, parts.values))
        return replace(node, parts=replace(parts, keys=keys, values=values))

    def _skipping(self, node: MaskedAttention, rows: Rows | None) -> MaskedAttention:
        """Give no keys to the queries that are not needed."""
        if not rows:
            return node
        parts, kernel = node.parts, self._flow.kernels[node.writes[0]]
        is_needed = self._tables[extents_of(rows)].numbers[rows] >= 0
        margins = te.select(is_needed, node.margins, te.index(parts.key.extent, "int32"))
        axes = *parts.batch, *parts.rows, END
        return replace(node, margins=self._flow.tabulate(axes, margins, kernel.beside("spans")))

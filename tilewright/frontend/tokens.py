"""Finds the axes of a model's outputs that run along the batch and the tokens of a mask.

An axis that is merely linked to the mask may be that of another text. So an output's axis counts
only if it is computed from the text that the mask applies to, and no other mask could claim it.
"""

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.frontend.emitter import dtype_of, shape_of
from tilewright.frontend.lineage import Lineage, Node, Place, Trace
from tilewright.ir import IRModule
from tilewright.ir import index as ix
from tilewright.ir.graph import Call, Value, Var
from tilewright.ir.index import Dim
from tilewright.ir.traverse import arguments, bindings
from tilewright.ops import movement


@dataclass(frozen=True)
class TokenAxis:
    axis: int
    batch: int | None  # the axis of the batch, unless the mask has just one row
    start: Dim  # the mask's column for the axis's first position


def token_axes(
    module: IRModule, mask: Var, outputs: Mapping[str, Value]
) -> Iterator[tuple[str, TokenAxis]]:
    """Yield each output's name with each of its axes that may end at the mask's last column."""
    rows, columns = shape_of(mask)
    for_all_items = {x for x in module.main.params if rows != 1 and shape_of(x)[:1] == (1,)}
    lineage = Lineage(module, for_all_items)
    seeds = {mask: Place.of(shape_of(mask), 1)}
    tokens = lineage.trace(seeds, columns)
    others = [param for param in module.main.params if param is not mask]
    if not any(param in tokens for param in others) and not _holds_ids(module, tokens):
        seeds |= _masked_inputs(module, lineage, mask)
        tokens = lineage.trace(seeds, columns)
    batches = lineage.trace({x: Place.of(shape_of(x), 0) for x in seeds}, rows)
    text = _Text(module, lineage, tokens, list(seeds), outputs.values())
    starts = {0, *(place.start for x in others for place in tokens.get(x, {}).values())}
    takes_one = any(shape_of(x) == (rows, 1) and "int" in dtype_of(x) for x in others)
    is_step = takes_one and (columns == 1 or _is_past(module, columns - 1))
    for name, x in outputs.items():
        shape = shape_of(x)
        whole = [d for d, start in _axes(batches, x) if start == 0 and _may_equal(shape[d], rows)]
        if rows != 1 and len(whole) != 1:
            continue
        found = [(d, start) for d, start in _axes(tokens, x) if start in starts and text.owns(x, d)]
        if is_step and len(shape) == 3 and shape[:2] == (rows, 1):  # one token leaves no trace
            found = [(1, columns - 1)]
        for d, start in found:
            if _may_equal(start + shape[d], columns) and d not in whole:
                yield name, TokenAxis(d, None if rows == 1 else whole[0], start)


class _Text:
    """Knows the inputs that make up a mask's text: those whose tokens meet the mask's."""

    def __init__(
        self,
        module: IRModule,
        lineage: Lineage,
        tokens: Trace,
        seeds: Sequence[Var],
        outputs: Iterable[Value],
    ) -> None:
        """`seeds` has the mask, and then its text if no index links the two."""
        self._inputs_of, self._mask = lineage.inputs_of, seeds[0]
        traced = {x for x in module.main.params if x in tokens and x in lineage.inputs_of}
        # An axis that begins inside the model belongs to the untraced inputs that it is made of.
        self._flows, self._made = dict[Var, set[Node]](), set[Node]()
        for (key, _), nodes in lineage.flows(tokens).items():
            inputs = lineage.inputs_of.get(key, frozenset())
            self._made |= set() if key in traced else nodes
            for x in inputs if key in traced else inputs - traced:
                self._flows.setdefault(x, set()).update(nodes)
        self._inputs = traced.intersection(seeds) if seeds[1:] else self._met_by(self._mask)
        self._is_ids = _holds_ids(module, self._keys(self._mask))
        # A cache ends where the new tokens begin, so it is not among their sources.
        places = [(x, place) for x in traced for place in tokens[x].values()]
        starts = {n for _, p in places for n in (p.start, shape_of(self._mask)[1] - p.extent)}
        self._caches = {x for x, place in places if place.start + place.extent in starts}
        # Another input of a mask's rank may be another text's ids. One that no output runs along
        # may be another mask.
        alike = {x for x in self._flows if len(shape_of(x)) == 2} - {self._mask}
        self._is_alone, results = alike <= self._inputs, set(outputs)
        self._rivals = [self._met_by(x) for x in alike & traced if not results & self._keys(x)]

    def owns(self, output: Value, axis: int) -> bool:
        """Return whether an output's axis runs along this text, and along no other."""
        node = output, Place.of(shape_of(output), axis).stride
        sources = {x for x, nodes in self._flows.items() if node in nodes}
        is_mixed = not (self._is_alone or sources <= self._inputs)
        if is_mixed or any(sources <= claimed for claimed in self._rivals):
            return False
        if self._mask in sources or self._is_ids:
            return self._mask in sources
        # A part of the text, such as its positions, may serve another sequence too.
        own = self._inputs - {self._mask}
        is_before_mask = self._inputs_of[output] <= own and node not in self._made
        return is_before_mask or own - self._caches <= sources

    def _met_by(self, mask: Var) -> set[Var]:
        return {x for x, nodes in self._flows.items() if not nodes.isdisjoint(self._flows[mask])}

    def _keys(self, x: Var) -> set[Hashable]:
        return {key for key, _ in self._flows[x]}


def _axes(trace: Trace, x: Value) -> list[tuple[int, Dim]]:
    """Return each axis of a tensor that runs along the traced one, and where on that it starts."""
    found = ((place.axis_in(shape_of(x)), place.start) for place in trace.get(x, {}).values())
    return [(axis, start) for axis, start in found if axis is not None]


def _may_equal(a: Dim, b: Dim) -> bool:
    return ix.lower(a - b) <= 0 <= ix.upper(a - b)


def _is_past(module: IRModule, size: Dim) -> bool:
    """Return whether some input could be a cache of this many tokens."""
    return any(size in shape[1:] for shape in map(shape_of, module.main.params) if len(shape) > 2)


def _holds_ids(module: IRModule, tokens: Container[Hashable]) -> bool:
    """Return whether the mask is looked up in a table, and so is the text itself."""
    calls = (b.node for b in bindings(module.main.body) if isinstance(b.node, Call))
    return any(call.op is movement.gather and call.args[1] in tokens for call in calls)


def _masked_inputs(module: IRModule, lineage: Lineage, mask: Var) -> dict[Var, Place]:
    """Return the inputs that a mask belongs to, where no index shows it.

    A model may only sum its mask, gather from it, or ignore it. The mask then belongs to those
    inputs of its shape whose tokens it meets first.
    """
    (rows, columns), alike = shape_of(mask), {}
    for x in (x for x in module.main.params if x is not mask and len(shape_of(x)) in (2, 3)):
        batch, tokens = shape_of(x)[:2]
        start = columns - tokens if _is_past(module, columns - tokens) else 0
        if _may_equal(batch, rows) and _may_equal(start + tokens, columns):
            alike[x] = Place.of(shape_of(x), 1, start)
    reached = {}  # the tensors that are computed from each input, token by token
    for x, place in alike.items():
        nodes = lineage.flows(lineage.trace({x: place}, columns))[x, place.stride]
        reached[x] = {key for key, _ in nodes}
    for binding in module.main.body.bindings:
        if mask in lineage.inputs_of.get(binding.var, ()):
            values = binding.var, *arguments(binding.node)
            if met := [x for x in alike if any(value in reached[x] for value in values)]:
                return {x: alike[x] for x in met}
    used = [x for x in alike if len(reached[x]) > 1]
    is_one_text = used and set.intersection(*(reached[x] for x in used))
    return {x: alike[x] for x in used} if is_one_text else {}

"""This pass gives each query of an attention the span of keys that its mask admits.

A mask is whatever the scores hold besides the dot products, however it is spelled. One pass over
it, which layers with the same mask share, finds the keys at each end of a row that lie far below
the row's highest. In a row whose keys are all masked alike, none does. The mask itself is computed
where it is used, so that no tensor has a row for each query and a column for each key.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir import Constant, expr, te
from tilewright.ir.attention import (
    DOT,
    LOWEST,
    POWER,
    POWERS,
    TOTAL,
    Attention,
    Span,
    attention_of,
    replaced,
)
from tilewright.ir.expr import Buffer, Const, Expr, Load, Op, apply
from tilewright.ir.index import Axis
from tilewright.ir.prim import Stage
from tilewright.ir.structure import is_in_bounds
from tilewright.transform.demand.flow import (
    Compound,
    Flow,
    Kernel,
    free_axes,
    has_checks,
    is_heavy,
    stage_over,
    with_own_axes,
)

# A key is masked if its bias lies more than this below its row's highest. The smallest penalty in
# common use is 10,000, and the weight of a score that is 104 below the highest is exactly zero.
_GAP = 9000.0
END = Axis("end", 2)
_PLACEHOLDERS = DOT, POWER, POWERS, TOTAL


@dataclass(frozen=True, eq=False)
class MaskedAttention(Compound):
    """A masked attention skips some keys at either end of each query's row."""

    parts: Attention
    margins: Load  # at `END`, it gives the keys to skip at the start for 0, and at the end for 1

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.parts.result.buffer,)

    @property
    def formulas(self) -> list[Expr]:
        """Return the expressions other than the operands and the epilogue."""
        weights = () if self.parts.weight is None else (self.parts.weight,)
        return [self.parts.score, self.parts.scale, *weights, self.margins]

    @cached_property
    def loads(self) -> list[Load]:
        parts = self.parts
        roots = parts.queries, parts.keys, parts.values, parts.result.value, *self.formulas
        return [load for load in expr.loads(*roots) if load.buffer not in _PLACEHOLDERS]

    @property
    def span(self) -> Span:
        # A schedule may then rely on the span lying among the keys, whatever its inputs hold.
        first, last = (apply("max", count, 0) for count in at_both_ends(self.margins))
        return Span(first, te.index(self.parts.key.extent, "int32") - last)

    def map_operands(self, change: Callable[[Expr], Expr]) -> "MaskedAttention":
        """Change the queries, the keys, the values and the epilogue."""
        parts = self.parts
        q, k, v, value = map(change, (parts.queries, parts.keys, parts.values, parts.result.value))
        result = replace(parts.result, value=value)
        return replace(self, parts=replace(parts, queries=q, keys=k, values=v, result=result))

    def stages(self) -> list[Stage]:
        parts, stages = self.parts, list[Stage]()
        rows, key = (*parts.batch, *parts.rows), parts.key

        def staged(name: str, axes: Sequence[Axis], value: Expr) -> Load:
            stages.append(stage_over(name, axes, value))
            return stages[-1].buffer[axes]

        def operand(name: str, value: Expr, *inner: Axis) -> Expr:
            used = free_axes(value)
            axes = [axis for axis in (*rows, *inner) if axis in used]
            return value if isinstance(value, Load) else staged(name, axes, value)

        queries = operand("queries", parts.queries, parts.depth)
        keys = operand("keys", parts.keys, key, parts.depth)
        values = operand("values", parts.values, key, parts.column)
        dots = staged("dots", (*rows, key), te.reduce("add", [parts.depth], queries * keys))
        score = self.span.limit_score(replaced(parts.score, DOT[()], dots), key)
        scores = staged("scores", (*rows, key), score)
        peak = staged("peak", rows, apply("max", te.reduce("peak", [key], scores), LOWEST))
        powers = staged("exp", (*rows, key), apply("decay", scores - peak))
        sums = te.reduce("add", [key], powers)
        scale = staged("scale", rows, replaced(parts.scale, POWERS[()], sums))
        weight = powers * scale
        if parts.weight is not None:
            weight = replaced(replaced(parts.weight, parts.scale, scale), POWER[()], powers)
        total = te.reduce("add", [key], staged("softmax", (*rows, key), weight) * values)
        value = replaced(parts.result.value, TOTAL[()], self.span.limit_total())
        value = expr.rewrite_loads(value, lambda e: total if e.buffer is TOTAL else e)
        return [*stages, with_own_axes(replace(parts.result, value=value))]


def at_both_ends(margins: Expr) -> list[Expr]:
    return [expr.rewrite(margins, {END: end}) for end in range(2)]


def find_spans(flow: Flow) -> None:
    inlined = set[Buffer]()
    for kernel, stages in flow.members().items():
        # Cut stages have left their places in the order.
        parts = attention_of(ordered := _sorted(stages), [ordered[-1].buffer])
        if parts is None or not parts.ignores_zeros:
            continue
        score = flow.inlined(parts.score)
        try:
            bias = _bias(score)
        except _NotABias:
            continue
        if bias is None or parts.key not in free_axes(bias) or not _may_mask(flow, bias):
            continue
        inlined.update(_buffers(parts.score) - _buffers(score))
        for stage in parts.earlier:
            flow.add(stage, kernel.beside(stage.buffer.name))
            inlined.add(stage.buffer)
        parts = replace(parts, earlier=(), score=_Hoister(flow, parts, kernel).visit(score))
        margins = _margins(flow, parts, kernel.beside("spans"))
        flow.add(MaskedAttention(parts, margins), kernel.beside("attention"))
    # Whatever else reads a mask, such as a search for empty rows, must not keep it in memory.
    for key, node in flow.nodes.items():
        if isinstance(node, Stage) and any(load.buffer in inlined for load in node.loads):
            written_out = node.map_loads(lambda e: flow.inlined(e) if e.buffer in inlined else e)
            flow.nodes[key] = node if is_heavy(node) or is_heavy(written_out) else written_out


def _buffers(e: Expr) -> set[Buffer]:
    return {load.buffer for load in expr.loads(e)}


def _sorted(stages: Sequence[Stage]) -> list[Stage]:
    """Return a kernel's stages, each after those that it reads."""
    own, done = {stage.buffer: stage for stage in stages}, dict[Stage, None]()

    def visit(stage: Stage) -> None:
        if stage not in done:
            for source in filter(None, (own.get(load.buffer) for load in stage.loads)):
                visit(source)
            done[stage] = None

    for stage in stages:
        visit(stage)
    return list(done)


class _NotABias(Exception):
    """A score is no sum of a mask and a function of the dot product."""


def _reads_dot(e: Expr) -> bool:
    return any(load.buffer is DOT for load in expr.loads(e))


def _bias(score: Expr) -> Expr | None:
    """Return what a score adds to the part that comes from its dot product, or None for nothing."""
    if not _reads_dot(score):
        return score
    if not isinstance(score, Op):
        return None
    pairs = [(arg, _bias(arg)) for arg in score.args]
    args = tuple(expr.const(0, arg.dtype) if bias is None else bias for arg, bias in pairs)
    name, first = score.name, score.args[0]
    if name in ("add", "sub", "min", "max") or (name == "select" and not _reads_dot(first)):
        return None if all(bias is None for _, bias in pairs) else Op(name, args, score.dtype)
    # Other operands only scale the dot product, but the sides of a select may replace it.
    inner = [bias for arg, bias in pairs if _reads_dot(arg) or name == "select"]
    if all(bias is None for bias in inner):
        return None
    is_scaling = name == "mul" or (name in ("div", "cast") and _reads_dot(first))
    if is_scaling and len(inner) == 1 and "float" in score.dtype:
        return Op(name, args, score.dtype)
    raise _NotABias


def _may_mask(flow: Flow, bias: Expr) -> bool:
    """Return whether a bias may be huge. One of positions alone is not worth a search for spans."""
    roots = [bias]
    for buffer in flow.ancestors(bias, is_heavy):
        node, value = flow.nodes.get(buffer), flow.values.get(buffer)
        if isinstance(node, Stage):
            roots += [] if is_heavy(node) else [node.value]
        elif "float" in buffer.dtype and not (isinstance(value, Constant) and _is_small(value)):
            return True
    floats = [e for e in expr.nodes(*roots) if "float" in e.dtype]
    has_log = any(isinstance(e, Op) and e.name == "log" for e in floats)
    return has_log or any(isinstance(e, Const) and abs(e.value) > _GAP for e in floats)


def _is_small(constant: Constant) -> bool:
    return not (abs(constant.data) > _GAP).any()


@dataclass(frozen=True)
class _Hoister:
    """Tabulates the parts of a score that many queries or many keys share, and the slow ones."""

    flow: Flow
    parts: Attention
    kernel: Kernel

    def visit(self, e: Expr) -> Expr:
        if not isinstance(e, Op) and not has_checks(e):
            return e
        parts, used = self.parts, free_axes(e)
        is_shared = parts.key not in used or set(parts.rows).isdisjoint(used)
        if expr.loads(e) and not _reads_dot(e) and (is_shared or not _is_cheap_itself(e)):
            axes = *parts.batch, *parts.rows, parts.key
            return self.flow.tabulate(axes, e, self.kernel.beside("mask"))
        if not isinstance(e, Op) or (e.name == "select" and _guards_reads(e)):
            return e
        return Op(e.name, tuple(map(self.visit, e.args)), e.dtype)


def _is_cheap_itself(e: Expr) -> bool:
    return isinstance(e, Op) and e.name not in expr.TRANSCENDENTAL


def _guards_reads(select: Op) -> bool:
    """Return whether a side of a select may be evaluated only where it is taken."""
    return not all(map(is_in_bounds, expr.loads(*select.args[1:])))


def _margins(flow: Flow, parts: Attention, kernel: Kernel) -> Load:
    """Tabulate how many keys each query can skip at the start of its row, and at the end."""
    bias, key = _bias(parts.score), parts.key
    assert bias is not None
    axes, count = (*parts.batch, *parts.rows), te.index(key.extent, "int32")
    top = flow.tabulate(axes, te.reduce("peak", [key], bias), kernel)
    position = te.index(key, "int32")
    distance = te.select(expr.guard(-END), position, count - 1 - position)
    term = te.select(bias < top - _GAP, count, distance)
    return flow.tabulate((*axes, END), te.reduce("min", [key], term), kernel)

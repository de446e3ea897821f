"""An attention is a layer too. Only fusion shows it, so these passes work on fused kernels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import BlockBuilder, IRModule, PrimFunc, expr
from tilewright.ir.expr import Buffer
from tilewright.ir.graph import Binding, Call, GlobalVar, If, Intrinsic, Value, Var, call_tir
from tilewright.ir.infer import result_type
from tilewright.ir.narrow_attention import can_gain, likely_shape, parts_of
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import sampled
from tilewright.ir.traverse import arguments, bindings, rewrite
from tilewright.ops import reductions
from tilewright.transform.graph.dead_code import remove_dead_code
from tilewright.transform.quantization.layers import DISTURBANCE, Layer, Use

VARIANT = "int16"  # bfloat16 is no faster on any CPU that has been timed, and errs 20 times as much
# Emits whether a run has selected a layer.
Selection = Callable[[BlockBuilder, "AttentionLayer"], Value]


@dataclass(eq=False)
class AttentionLayer(Layer, Use):
    """An attention layer is one call of an attention's kernel, and so is its own sole use."""

    node: str | None  # the model's node for its softmax
    repeat: int  # the number of earlier attentions that have this node too
    sizes: tuple[int, ...]  # its likely heads, queries, keys and depth

    @property
    def key(self) -> str:
        return f"attention.{self.position}"

    @property
    def uses(self) -> Sequence[Use]:
        return [self]

    @property
    def shape(self) -> str:
        return "×".join(map(str, self.sizes))

    @property
    def workload(self) -> object:
        return self.sizes

    def call_in(self, fused: IRModule) -> Var | None:
        """Return the result of the layer's kernel in any fused form of its model."""
        return next((each.var for each in _calls(fused, self.node)[self.repeat :]), None)


def _calls(fused: IRModule, node: str | None) -> list[Binding]:
    own = (each for each in bindings(fused.main.body) if node is None or node in each.origin)
    return [each for each in own if (func := fused.kernel(each.node)) and parts_of(func)]


def find_attentions(operators: IRModule, fused: IRModule) -> list[AttentionLayer]:
    """Return the attentions that could gain from a variant, given a model's operators too."""
    calls = ((each, each.node) for each in bindings(operators.main.body))
    own = (each for each, call in calls if isinstance(call, Call) and call.op is reductions.softmax)
    softmaxes, layers = {node for each in own for node in each.origin}, []
    steps = _of_steps(fused)
    for position, binding in enumerate(_calls(fused, None)):
        parts = (func := fused.kernel(binding.node)) and parts_of(func)
        if parts and can_gain(parts) and binding not in steps:
            node = next((node for node in binding.origin if node in softmaxes), None)
            name, repeat = node or f"attention {position + 1}", _calls(fused, node).index(binding)
            layers.append(AttentionLayer(name, position, node, repeat, likely_shape(parts)))
    return layers


def _of_steps(fused: IRModule) -> set[Binding]:
    """Return the branch of a merged decoder that takes its steps, each of one token as a rule."""
    is_merged = any(tie.flag for tie in fused.state)
    for node in (each.node for each in fused.main.body.bindings if is_merged):
        later = set(bindings(node.then)) if isinstance(node, If) else set()
        if any(isinstance(x.node, Call) and x.node.op is Intrinsic.APPEND for x in later):
            return later
    return set()


def narrow_attentions(
    fused: IRModule, layers: Sequence[AttentionLayer], selection: Selection | None = None
) -> IRModule:
    """Narrow some layers. With a `selection`, each is narrow only in the runs that select it."""

    def emit(builder: BlockBuilder, layer: AttentionLayer, call: Call, kernel: Call) -> Value:
        if selection is None:
            return builder.emit(kernel)
        forms = (builder.block(functools.partial(builder.emit, each)) for each in (kernel, call))
        return builder.emit(If(selection(builder, layer), *forms))

    return _replaced(fused, layers, lambda func: replace(func, narrow=True), emit)


def disturb_attentions(
    fused: IRModule, layers: Sequence[AttentionLayer], selection: Selection
) -> IRModule:
    """Disturb the scores of the selected layer. If those matter, its values do too."""

    def emit(builder: BlockBuilder, layer: AttentionLayer, _: Call, kernel: Call) -> Value:
        return builder.emit(replace(kernel, args=(*kernel.args, selection(builder, layer))))

    return _replaced(fused, layers, _disturbed, emit)


def _disturbed(func: PrimFunc) -> PrimFunc:
    """Return an attention with a further input, which says whether to scale its dot products."""
    parts, is_chosen = parts_of(func), Buffer("is_chosen", (), "bool")
    dots = next(stage for stage in func.stages if parts and parts.dots in stage.writes)
    assert parts and isinstance(dots, Stage) and dots.reduction is not None
    # A single query may have a form of its own, which stays in float32 and so shows no error.
    has_queries = expr.guard(max((a.extent for a in parts.rows), key=lambda n: max(sampled(n))) - 2)
    total, factor = dots.reduction, expr.select(has_queries & is_chosen[()], 1 + DISTURBANCE, 1)
    scaled = replace(dots, value=expr.swap(dots.value, total, total * factor))
    stages = tuple(scaled if stage is dots else stage for stage in func.stages)
    return replace(func, inputs=(*func.inputs, is_chosen), stages=stages)


def _replaced(
    fused: IRModule,
    layers: Sequence[AttentionLayer],
    change: Callable[[PrimFunc], PrimFunc],
    emit: Callable[[BlockBuilder, AttentionLayer, Call, Call], Value],
) -> IRModule:
    """Replace each layer by what `emit` makes of its call, and of a call of the changed kernel."""
    owners, changed = {x.call_in(fused): x for x in layers}, dict[PrimFunc, GlobalVar]()

    def rule(builder: BlockBuilder, binding: Binding) -> Value | None:
        if (layer := owners.get(binding.var)) is None:
            return None
        call, func = binding.node, fused.kernel(binding.node)
        assert isinstance(call, Call) and func
        if func not in changed:
            changed[func] = builder.add_func(change(func), "attention")
        kernel = call_tir(changed[func], arguments(call), result_type(func.outputs))
        return emit(builder, layer, call, kernel)

    if not layers:
        return fused
    return replace(fused, functions=remove_dead_code(rewrite(fused, rule)).functions)

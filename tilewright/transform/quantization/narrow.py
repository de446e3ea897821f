"""These passes replace layers by their variants.

To measure every layer's effect with one build, the tuner adds an input that selects the layer.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule, TensorType, Var
from tilewright.ir.graph import Binding, Call, If, Parameter, Value
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.transform.quantization.attention import (
    AttentionLayer,
    Selection,
    disturb_attentions,
    narrow_attentions,
)
from tilewright.transform.quantization.layers import DISTURBANCE, Layer, Use, WeightLayer
from tilewright.transform.quantization.variants import VARIANTS

SELECTOR = "the narrowed layer"


class Edited(NamedTuple):
    """An edited model has its layers of weights changed, and a pass that changes its attentions."""

    operators: IRModule
    after_fusion: Callable[[IRModule], IRModule]


def narrow(module: IRModule, variants: Mapping[Layer, str]) -> Edited:
    def emit(builder: BlockBuilder, call: Call, layer: WeightLayer, _: Var) -> Value:
        return VARIANTS[variants[layer]].emit(builder, call, layer)

    finish = partial(narrow_attentions, layers=_attentions(variants))
    return Edited(_replaced(module, variants, emit), finish)


def narrow_on_request(module: IRModule, layers: Sequence[Layer], variant: str) -> Edited:
    """Add a first input, which selects one of `layers` to narrow by its position, or is -1."""
    (module, selector), numbers = _with_selector(module), {x: n for n, x in enumerate(layers)}

    def emit(builder: BlockBuilder, call: Call, layer: WeightLayer, _: Var) -> Value:
        is_chosen = builder.emit(ew.equal(selector, Parameter(np.array(numbers[layer]))))
        narrowed = builder.block(lambda: VARIANTS[variant].emit(builder, call, layer))
        return builder.emit(If(is_chosen, narrowed, builder.block(lambda: builder.emit(call))))

    def finish(fused: IRModule) -> IRModule:
        return narrow_attentions(fused, _attentions(layers), _selection(fused, layers))

    return Edited(_replaced(module, layers, emit), finish)


def disturb_on_request(module: IRModule, layers: Sequence[Layer], uses: Sequence[Use]) -> Edited:
    """Add a first input, which selects one of `uses` to disturb by its position, or is -1."""
    (module, selector), numbers = _with_selector(module), {x: n for n, x in enumerate(uses)}

    def emit(builder: BlockBuilder, call: Call, layer: WeightLayer, result: Var) -> Value:
        shape = layer.columns, *[1] * len(layer.window)
        owners = [numbers[use] for use in layer.parts if use.result is result for _ in use.columns]
        is_chosen = builder.emit(ew.equal(selector, Parameter(np.reshape(owners, shape))))
        # Each column has a factor of its own, since a norm or an argmax would undo a common one.
        noise = np.random.default_rng(0).normal(1, DISTURBANCE, shape).astype("float32")
        factors = builder.emit(ew.where(is_chosen, Constant(noise), Constant(np.ones_like(noise))))
        return builder.emit(ew.multiply(builder.emit(call), factors))

    def finish(fused: IRModule) -> IRModule:
        return disturb_attentions(fused, _attentions(uses), _selection(fused, uses))

    return Edited(_replaced(module, layers, emit), finish)


def _attentions(layers: Iterable[Layer | Use]) -> list[AttentionLayer]:
    return [layer for layer in layers if isinstance(layer, AttentionLayer)]


def _with_selector(module: IRModule) -> tuple[IRModule, Var]:
    selector = Var(SELECTOR, TensorType((), "int64"))
    main = replace(module.main, params=(selector, *module.main.params))
    return replace(module, functions={**module.functions, "main": main}), selector


def _selection(fused: IRModule, choices: Sequence[Layer | Use]) -> Selection:
    def is_chosen(builder: BlockBuilder, layer: AttentionLayer) -> Value:
        number = Parameter(np.array(choices.index(layer)))
        return builder.emit_te(ew.equal.define, fused.main.params[0], number)

    return is_chosen


def _replaced(
    module: IRModule,
    layers: Iterable[Layer],
    emit: Callable[[BlockBuilder, Call, WeightLayer, Var], Value],
) -> IRModule:
    owners = {use.result: x for x in layers if isinstance(x, WeightLayer) for use in x.parts}

    def rule(builder: BlockBuilder, binding: Binding) -> Value | None:
        call, layer = binding.node, owners.get(binding.var)
        return emit(builder, call, layer, binding.var) if layer and isinstance(call, Call) else None

    return rewrite(module, rule) if owners else module

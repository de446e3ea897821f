"""These passes put variants in the place of layers: for good, or as an input of the model says."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule, TensorType, Var
from tilewright.ir.graph import Binding, Call, If, Parameter, Value
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.transform.layers import Layer
from tilewright.transform.variants import VARIANTS

SELECTOR = "the narrowed layer"


def narrow(module: IRModule, variants: Mapping[Layer, str]) -> IRModule:
    def emit(builder: BlockBuilder, call: Call, layer: Layer) -> Value:
        return _variant(builder, call, layer, variants[layer])

    return _replaced(module, list(variants), emit) if variants else module


def narrow_on_request(module: IRModule, layers: Sequence[Layer], variant: str) -> IRModule:
    """Add a first input: the position among `layers` of the one to narrow, or -1 for none."""
    selector, numbers = Var(SELECTOR, TensorType((), "int64")), {x: n for n, x in enumerate(layers)}

    def emit(builder: BlockBuilder, call: Call, layer: Layer) -> Value:
        is_chosen = builder.emit(ew.equal(selector, Parameter(np.array(numbers[layer]))))
        narrowed = builder.block(lambda: _variant(builder, call, layer, variant))
        return builder.emit(If(is_chosen, narrowed, builder.block(lambda: builder.emit(call))))

    main = replace(module.main, params=(selector, *module.main.params))
    return _replaced(replace(module, functions={**module.functions, "main": main}), layers, emit)


def _replaced(
    module: IRModule, layers: Sequence[Layer], emit: Callable[[BlockBuilder, Call, Layer], Value]
) -> IRModule:
    owners = {result: layer for layer in layers for result in layer.results}

    def rule(builder: BlockBuilder, binding: Binding) -> Value | None:
        call, layer = binding.node, owners.get(binding.var)
        return emit(builder, call, layer) if layer and isinstance(call, Call) else None

    return rewrite(module, rule)


def _variant(builder: BlockBuilder, call: Call, layer: Layer, name: str) -> Value:
    if name not in layer.prepared:
        layer.prepared[name] = list(map(Constant, VARIANTS[name].prepare(layer)))
    return VARIANTS[name].emit(builder, call, *layer.prepared[name])

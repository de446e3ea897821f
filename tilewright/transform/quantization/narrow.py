"""These passes replace layers by their variants.

To measure every layer's effect with one build, the tuner adds an input that selects the layer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule, TensorType, Var
from tilewright.ir.graph import Binding, Call, If, Parameter, Value
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.transform.quantization.layers import Layer, Use
from tilewright.transform.quantization.variants import VARIANTS

SELECTOR = "the narrowed layer"
_DISTURBANCE = 0.03  # of each element, which is about the error of the coarser variants


def narrow(module: IRModule, variants: Mapping[Layer, str]) -> IRModule:
    def emit(builder: BlockBuilder, call: Call, layer: Layer, _: Var) -> Value:
        return VARIANTS[variants[layer]].emit(builder, call, layer)

    return _replaced(module, list(variants), emit) if variants else module


def narrow_on_request(module: IRModule, layers: Sequence[Layer], variant: str) -> IRModule:
    """Add a first input, which selects one of `layers` to narrow by its position, or is -1."""
    (module, selector), numbers = _with_selector(module), {x: n for n, x in enumerate(layers)}

    def emit(builder: BlockBuilder, call: Call, layer: Layer, _: Var) -> Value:
        is_chosen = builder.emit(ew.equal(selector, Parameter(np.array(numbers[layer]))))
        narrowed = builder.block(lambda: VARIANTS[variant].emit(builder, call, layer))
        return builder.emit(If(is_chosen, narrowed, builder.block(lambda: builder.emit(call))))

    return _replaced(module, layers, emit)


def disturb_on_request(module: IRModule, layers: Sequence[Layer], uses: Sequence[Use]) -> IRModule:
    """Add a first input, which selects one of `uses` to disturb by its position, or is -1."""
    (module, selector), numbers = _with_selector(module), {x: n for n, x in enumerate(uses)}

    def emit(builder: BlockBuilder, call: Call, layer: Layer, result: Var) -> Value:
        shape = layer.columns, *[1] * len(layer.window)
        owners = [numbers[use] for use in layer.uses if use.result is result for _ in use.columns]
        is_chosen = builder.emit(ew.equal(selector, Parameter(np.reshape(owners, shape))))
        # Each column has a factor of its own, since a norm or an argmax would undo a common one.
        noise = np.random.default_rng(0).normal(1, _DISTURBANCE, shape).astype("float32")
        factors = builder.emit(ew.where(is_chosen, Constant(noise), Constant(np.ones_like(noise))))
        return builder.emit(ew.multiply(builder.emit(call), factors))

    return _replaced(module, layers, emit)


def _with_selector(module: IRModule) -> tuple[IRModule, Var]:
    selector = Var(SELECTOR, TensorType((), "int64"))
    main = replace(module.main, params=(selector, *module.main.params))
    return replace(module, functions={**module.functions, "main": main}), selector


def _replaced(
    module: IRModule,
    layers: Sequence[Layer],
    emit: Callable[[BlockBuilder, Call, Layer, Var], Value],
) -> IRModule:
    owners = {use.result: layer for layer in layers for use in layer.uses}

    def rule(builder: BlockBuilder, binding: Binding) -> Value | None:
        call, layer = binding.node, owners.get(binding.var)
        return emit(builder, call, layer, binding.var) if layer and isinstance(call, Call) else None

    return rewrite(module, rule)

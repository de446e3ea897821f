"""Recognises a decoder whose caller holds its cache, so that it is compiled for steps.

Such a model has no state: each run returns the cache, and the next one is fed it. Most of its runs
still have one new token for each item. A wrong guess costs only speed.
"""

from dataclasses import replace

from tilewright.ir import IRModule, Symbol
from tilewright.ir.graph import tensor_type
from tilewright.ir.sizes import LIKELY, nearest

_NOT_THE_TEXT = "mask", "encoder", "past"  # parts of the names of other inputs


def as_decoder(module: IRModule) -> IRModule:
    """Return the module with its `new_tokens`, if its outputs have the usual names of a cache."""
    main = module.main
    if not any(name.startswith("present") for name in main.output_names):
        return module
    texts = (p for p in main.params if not any(part in p.name for part in _NOT_THE_TEXT))
    shapes = (tensor_type(param).shape for param in texts)
    if (shape := next((shape for shape in shapes if len(shape) in (2, 3)), None)) is None:
        return module
    if isinstance(tokens := shape[1], Symbol):
        tokens.likely = nearest(LIKELY["new tokens"], tokens)
    return replace(module, new_tokens=(tokens,))

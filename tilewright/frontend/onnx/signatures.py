"""Explains, in the model's terms, why a node's arguments do not fit its translation."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from tilewright.errors import TilewrightError
from tilewright.frontend.onnx.node import Node, Translation
from tilewright.ir.graph import Value


def translated(
    translate: Translation, emit: Node, inputs: Sequence[Value | None], attributes: dict[str, Any]
) -> Value | list[Value]:
    """Call a translation. If it fails because the node does not fit it, say how."""
    try:
        return translate(emit, *inputs, **attributes)
    except (TypeError, AttributeError) as error:
        # An attribute that was forwarded to a helper is named only in the error's text.
        unknown = [name for name in attributes if f"keyword argument '{name}'" in str(error)]
        if unknown:
            problem = f"Its attribute {unknown[0]!r} is not supported"
        elif not (problem := _misfit(translate, inputs, attributes)):
            raise
        raise TilewrightError(f"{problem}. Check the model, or export it again.") from error


def _misfit(
    translate: Translation, inputs: Sequence[Value | None], attributes: Collection[str]
) -> str:
    _, *params = inspect.signature(translate).parameters.values()
    kinds = {param.kind for param in params}
    named = {p.name: p for p in params if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    places = [name for name, p in named.items() if p.kind is not p.KEYWORD_ONLY]
    if len(inputs) > len(places) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        return f"It has {len(inputs)} inputs, and can have at most {len(places)}"
    given = {*attributes, *(name for name, x in zip(places, inputs, strict=False) if x is not None)}
    for name, param in named.items():
        if name not in given and param.default is param.empty and "None" not in str(param):
            what = f"input {places.index(name)}" if name in places else f"attribute {name!r}"
            return f"It lacks its {what}"
    return ""

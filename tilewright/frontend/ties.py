"""Ties a model's outputs to its inputs, by patterns of their names."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.errors import TilewrightError, listed, nearest, shell_line
from tilewright.ir import IRModule, TensorType
from tilewright.ir import index as ix
from tilewright.ir.graph import Tie, tensor_type
from tilewright.ir.types import TupleType

# What exporters call a state on its way in, and on its way out.
_USUAL_PATTERNS = {
    "past_key_values.*": "present.*",
    "past_*": "present_*",
    "past*": "present*",
    "in_*": "out_*",
    "*_in": "*_out",
    "state": "stateN",
    "h": "hn",
    "c": "cn",
}
_log = logging.getLogger(__name__)


def with_ties(module: IRModule, patterns: Mapping[str, str] | None) -> IRModule:
    """Return the module with the state that `patterns` name. A `*` stands for any text."""
    if not patterns:
        return module
    inputs, outputs = _ends(module)
    tied = tied_inputs(patterns, list(inputs))
    ties: dict[str, str] = {}
    for pattern, target in patterns.items():
        if not (pairs := _matches(pattern, target, list(inputs))):
            raise TilewrightError(
                f"No input matches the state {pattern!r}.{nearest(pattern, inputs)} "
                f"The inputs are: {listed(inputs)}."
            )
        ties |= pairs
    for name, output in ties.items():
        if output not in outputs:
            raise TilewrightError(
                f"The state {name!r} is tied to {output!r}, which is no output."
                f"{nearest(output, outputs)} The outputs are: {listed(outputs)}."
            )
        if problem := _mismatch(inputs[name], outputs[output]):
            raise TilewrightError(
                f"The state {name!r} is {inputs[name]}, and {output!r} is {outputs[output]}. "
                + problem
            )
    if len(set(ties.values())) < len(ties):
        raise TilewrightError("Two states are tied to one output. Give each an output of its own.")
    state = tuple(Tie(name, ties[name]) for name in inputs if name in tied)
    source = module.source and replace(module.source, state=dict(patterns))
    return replace(module, state=state, source=source)


def tied_inputs(patterns: Mapping[str, str], inputs: Sequence[str]) -> set[str]:
    is_table = isinstance(patterns, Mapping)
    if not (is_table and all(isinstance(text, str) for pair in patterns.items() for text in pair)):
        raise TilewrightError('state maps inputs to outputs, as in {"past.*": "present.*"}.')
    return {name for pair in patterns.items() for name in _matches(*pair, inputs)}


def usual_patterns(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Return the patterns of a state that these names suggest."""
    found, tied = {}, set[str]()
    for pattern, target in _USUAL_PATTERNS.items():
        pairs = _matches(pattern, target, inputs)
        if pairs.keys() - tied and set(pairs.values()) <= set(outputs):
            found[pattern] = target
            tied.update(pairs)
    return found


def offer_state(module: IRModule) -> None:
    """Say how to keep a state, if the module has none and its names suggest one."""
    if not module.state and (patterns := usual_patterns(*map(list, _ends(module)))):
        _log.info(
            "This model seems to have a state. To keep it between runs, and a cache in place, "
            "add: %s",
            shell_line(("--state", "=".join(pair)) for pair in patterns.items()),
        )


def _ends(module: IRModule) -> tuple[dict[str, TensorType], dict[str, TensorType]]:
    main, kind = module.main, module.main.body.result.type
    kinds = kind.fields if isinstance(kind, TupleType) else (kind,)
    outputs = zip(main.output_names, kinds, strict=False)
    return (
        {param.name: tensor_type(param) for param in main.params},
        {name: kind for name, kind in outputs if isinstance(kind, TensorType)},
    )


def _matches(pattern: str, target: str, inputs: Sequence[str]) -> dict[str, str]:
    """Return the output that each matching input is tied to."""
    if pattern.count("*") != target.count("*"):
        raise TilewrightError(
            f"The state {pattern}={target} needs as many * on either side. "
            "Write it like 'past_key_values.*=present.*'."
        )
    form, (first, *pieces) = "(.*)".join(map(re.escape, pattern.split("*"))), target.split("*")
    found = filter(None, (re.fullmatch(form, name, re.DOTALL) for name in inputs))
    return {each[0]: first + "".join(map(str.__add__, each.groups(), pieces)) for each in found}


def _mismatch(given: TensorType, made: TensorType) -> str | None:
    """Return the remedy, if an output can never be the next run's input."""
    if given.dtype != made.dtype or len(given.shape) != len(made.shape):
        return "Tie it to an output of its own type and rank."
    pairs = zip(given.shape, made.shape, strict=True)
    if any(ix.lower(new) > ix.upper(old) or ix.upper(new) < ix.lower(old) for old, new in pairs):
        return "Give the dimension that grows a range, as in --dim past_sequence_length=0:2048."
    return None

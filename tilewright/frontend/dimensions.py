"""Turns the options for a model's named dimensions into sizes and symbols."""

from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np

from tilewright.errors import TilewrightError, listed, nearest
from tilewright.ir import Symbol, Var
from tilewright.ir import index as ix
from tilewright.ir.graph import tensor_type
from tilewright.ir.index import Dim
from tilewright.options.dims import Formula, Span, read_dim

# Exporters of decoders give these names to the length of the mask, which covers all tokens.
_USUAL_FORMULAS = dict.fromkeys(
    ("total_sequence_length", "past_sequence_length + 1"), "past_sequence_length + sequence_length"
)


def read_dims(dims: Mapping[str, object]) -> tuple[dict[str, Dim], dict[str, Formula]]:
    """Return the sizes of the independent dimensions, and the formulas of the derived ones."""
    sizes: dict[str, Dim] = {}
    formulas: dict[str, Formula] = {}
    for name, text in dims.items():
        try:
            meaning = read_dim(text)
        except TilewrightError as error:
            raise TilewrightError(f"The dimension {name!r}: {error}") from error
        match meaning:
            case Span(low, high) if low == high:
                sizes[name] = low
            case Span(low, high, likely, step):
                counts = low // step, high // step, [size // step for size in likely]
                sizes[name] = step * Symbol(name if step == 1 else f"{name}/{step}", *counts, step)
            case Formula():
                formulas[name] = meaning
    return sizes, formulas


def implied_formulas(names: Collection[str]) -> dict[str, Formula]:
    """Return the formulas that names imply. Exporters name a derived dimension by its formula."""
    parsed = ((name, Formula.parse(name)) for name in names if not name.isidentifier())
    usual = ((name, Formula.parse(text)) for name, text in _USUAL_FORMULAS.items() if name in names)
    found = (*parsed, *usual)
    return {name: f for name, f in found if f and f.names and set(f.names) <= set(names) - {name}}


def derive(formulas: Mapping[str, Formula], sizes: Mapping[str, Dim]) -> dict[str, Dim]:
    """Evaluate the formulas, each after any others that it uses."""
    known = dict(sizes)
    try:
        order = list(TopologicalSorter({n: f.names for n, f in formulas.items()}).static_order())
    except CycleError as error:
        raise TilewrightError(
            f"The dimensions {listed(error.args[1][1:])} follow only from each other. "
            "Give one of them a size or a range."
        ) from error
    for name in filter(formulas.__contains__, order):
        for other in (other for other in formulas[name].names if other not in known):
            usable = [n for n in {**sizes, **formulas} if n != name]
            raise TilewrightError(
                f"The formula for {name!r} uses {other!r}, which has no size or range."
                f"{nearest(other, usable)} It may use: {listed(usable)}."
            )
        try:
            known[name] = formulas[name].at(known)
        except ZeroDivisionError:
            known[name] = -1
        if ix.lower(known[name]) < 0:
            raise TilewrightError(f"The dimension {name!r} could be negative. Narrow the ranges.")
    return {name: known[name] for name in formulas}


def sizes_in(params: Sequence[Var], feed: Mapping[str, np.ndarray]) -> dict[Symbol, int]:
    """Return the value of each free dimension of some parameters, in a feed that fits them."""
    shapes = (zip(tensor_type(p).shape, feed[p.name].shape, strict=True) for p in params)
    return {s: n // s.step for pairs in shapes for dim, n in pairs if (s := ix.symbol_of(dim))}


def require_known(given: Collection[str], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise TilewrightError(
                f"The model has no {what} {name!r}.{nearest(name, known)} It has: {listed(known)}."
            )

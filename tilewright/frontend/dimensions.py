"""Turns what was said of a model's named dimensions into sizes and symbols."""

from collections.abc import Collection, Mapping

from tilewright.dims import Formula, Span, read_dim
from tilewright.errors import TilewrightError, listed, nearest
from tilewright.ir import Symbol
from tilewright.ir import index as ix
from tilewright.ir.index import Dim


def read_dims(dims: Mapping[str, object]) -> tuple[dict[str, Dim], dict[str, Formula]]:
    """Those that stand alone, and those that follow from others."""
    sizes: dict[str, Dim] = {}
    formulas: dict[str, Formula] = {}
    for name, said in dims.items():
        try:
            meaning = read_dim(said)
        except TilewrightError as error:
            raise TilewrightError(f"The dimension {name!r}: {error}") from error
        match meaning:
            case Span(low, high, likely):
                sizes[name] = low if low == high else Symbol(name, low, high, likely)
            case Formula():
                formulas[name] = meaning
    return sizes, formulas


def implied_formulas(names: Collection[str]) -> dict[str, Formula]:
    """Exporters name a dimension that follows from others by its formula."""
    parsed = ((name, Formula.parse(name)) for name in names if not name.isidentifier())
    return {name: f for name, f in parsed if f and f.names and set(f.names) <= set(names)}


def derive(formulas: Mapping[str, Formula], sizes: Mapping[str, Dim]) -> dict[str, Dim]:
    derived = {}
    for name, formula in formulas.items():
        for other in (other for other in formula.names if other not in sizes):
            raise TilewrightError(
                f"The formula for {name!r} uses {other!r}, which has no size or range."
                f"{nearest(other, sizes)} It may use: {listed(sizes)}."
            )
        try:
            derived[name] = formula.at(sizes)
        except ZeroDivisionError:
            derived[name] = -1
        if ix.lower(derived[name]) < 0:
            raise TilewrightError(f"The dimension {name!r} could be negative. Narrow the ranges.")
    return derived


def require_known(given: Collection[str], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise TilewrightError(
                f"The model has no {what} {name!r}.{nearest(name, known)} It has: {listed(known)}."
            )

"""Chooses sizes for the dimensions that a user has left open, and imports the model with them.

A range starts wide. The run-time checks of the import then show which sizes the model can take,
and it is imported again for just those, which also drops the checks.
"""

import itertools
import logging
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.errors import TilewrightError, listed, shell_line
from tilewright.ir import Constant, IRModule, Symbol
from tilewright.ir import index as ix
from tilewright.ir.graph import Block, Call, If, Intrinsic
from tilewright.ir.index import Dim
from tilewright.ir.sizes import LARGEST_BATCH, LIKELY
from tilewright.options.dims import Formula, Span

Choices = dict[str, Span | Formula]
Importer = Callable[[Mapping[str, str]], IRModule]

# Wide ranges, by what a dimension seems to count. Memory is taken only for the sizes that are met.
_BATCH, _TOKENS, _PAST = Span(1, 1024, LIKELY["batch"]), Span(1, 2048), Span(0, 2048)
_PIXELS, _FRAMES = Span(1, 4096, LIKELY["pixels"]), Span(1, 8192)
_SAMPLES = Span(1, 1 << 20, LIKELY["audio samples"])
_LOWS = (1, 8, 32, 128, 512, 2048)  # tried in turn, since a window needs a least size
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
_ROUNDS = 3  # of narrowing; fixing one size can reveal a limit on another
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenDim:
    places: Sequence[tuple[str, int]]  # each input that has the dimension, and its axis there
    rank: int  # of the first of those inputs
    is_float: bool
    is_past: bool = False  # the dimension seems to be the length of a cache
    is_state_batch: bool = False  # it is an unnamed dimension of a state that does not grow
    varies_by_run: bool = False  # it is the batch or the tokens of a model that keeps a cache
    is_in_state: bool = False  # some tensor of a state has it
    seen: Sequence[int] = ()  # its size in each sample

    @property
    def is_leading(self) -> bool:
        return any(axis == 0 for _, axis in self.places)

    @property
    def widest(self) -> Span:
        if self.is_leading and (self.rank > 1 or not self.is_float):
            return _BATCH if self.rank > 1 else _TOKENS
        if self.is_past or not self.is_float:
            return _PAST if self.is_past else _TOKENS
        return _SAMPLES if self.rank < 3 else _FRAMES if self.rank == 3 else _PIXELS


def import_with_choices(
    importer: Importer, dims: Mapping[str, OpenDim], widens: bool = False, frees_batch: bool = False
) -> IRModule:
    """Import a model for its samples' sizes or, without any, for wide ranges and a batch of 1.

    With `widens`, a dimension stays free even if the samples give it only one size. With
    `frees_batch`, a batch does so if it is 1 in all of them.
    """
    wide = {name: _first_choice(dim, widens, frees_batch) for name, dim in dims.items()}
    wide |= _ties(dims)
    module, choices = _first_import(importer, wide, dims)
    for name, dim in dims.items():
        if not dim.seen and choices[name] != wide[name]:
            module, choices = _lowered(importer, module, choices, name, wide[name])
    for _ in range(_ROUNDS):
        if (narrower := _narrowed(choices, _checks(module.main.body), dims)) == choices:
            break
        try:
            module, choices = importer(_texts(narrower)), narrower
        except TilewrightError:
            break
    if choices and not widens:
        origin = "from the samples" if any(dim.seen for dim in dims.values()) else "by default"
        note = "Open dimensions are set %s. To change one, give your own: %s"
        _log.info(note, origin, _flags(_texts(choices)))
    return module


def _first_choice(dim: OpenDim, widens: bool, frees_batch: bool) -> Span | Formula:
    wide = dim.widest
    if dim.varies_by_run:  # beams grow the batch, and a prompt says nothing of later runs
        wide = replace(wide, high=max(wide.high, 2 * max(dim.seen, default=0)))
        is_encoded = dim.seen and dim.is_in_state and not dim.is_leading
        return replace(wide, likely=(statistics.median_low(dim.seen),)) if is_encoded else wide
    if not dim.seen:
        return Span(1, 1) if dim.is_leading else wide
    low, high, usual = min(dim.seen), max(dim.seen), statistics.median_low(dim.seen)
    roomy = 1 << max(high - 1, 0).bit_length()
    if widens:
        # A large leading size counts rows or points, and is no batch that may soon be 1.
        is_telling = usual > (LARGEST_BATCH if wide is _BATCH else 0)
        likely = (usual,) if dim.is_float and is_telling else wide.likely
        return Span(min(wide.low, low), max(wide.high, 2 * roomy), likely)
    if frees_batch and wide is _BATCH and low == high == 1:
        return wide
    if low == high and not dim.is_past:
        return Span(low, high)
    if dim.is_past:
        return replace(wide, high=max(wide.high, roomy))
    return Span(min(low, 1), roomy, tuple(dict.fromkeys((usual, low, high))))


def _ties(dims: Mapping[str, OpenDim]) -> dict[str, Formula]:
    """Return formulas that equate unnamed dimensions with those of other inputs that look alike."""
    firsts: dict[object, str] = {}
    for name, dim in dims.items():
        (owner, axis), *_ = dim.places
        if dim.seen and name == f"{owner}.{axis}":
            firsts[name] = firsts.setdefault((axis, *dim.seen), name)
    for batch in [name for name, dim in dims.items() if dim.is_leading][:1]:
        alike = (
            n for n, dim in dims.items() if dim.is_state_batch and dim.seen == dims[batch].seen
        )
        firsts |= dict.fromkeys(alike, batch)
    return {name: Formula.equal_to(firsts[name]) for name in dims if firsts.get(name, name) != name}


def _first_import(
    importer: Importer, choices: Choices, dims: Mapping[str, OpenDim]
) -> tuple[IRModule, Choices]:
    errors, tried = [], []
    for attempt in _attempts(choices, dims):
        if attempt not in tried:
            tried.append(attempt)
            try:
                return importer(_texts(attempt)), attempt
            except TilewrightError as error:
                errors.append(error)
    # Without samples, the last attempt may have fixed a size that nobody asked for.
    free = [name for name in choices if _is_free(tried[-1 if dims[name].seen else 0][name])]
    if not free:
        raise errors[-1]
    raise TilewrightError(
        f"{errors[0]}\nThe open dimensions {listed(free)} were left free. If they are the cause, "
        f"give their sizes in place of N (in Python: dims=):\n  {_flags(dict.fromkeys(free, 'N'))}"
    ) from errors[0]


def _lowered(
    importer: Importer, module: IRModule, choices: Choices, name: str, wide: object
) -> tuple[IRModule, Choices]:
    """Find by bisection the least size of one dimension for which the model can be imported."""
    assert isinstance(wide, Span)
    failing = wide.low - 1
    while isinstance(span := choices[name], Span) and span.low - failing > 1:
        middle = (failing + span.low) // 2
        attempt = choices | {name: wide.within(middle, span.high)}
        try:
            module, choices = importer(_texts(attempt)), attempt
        except TilewrightError:
            failing = middle
    return module, choices


def _attempts(choices: Choices, dims: Mapping[str, OpenDim]) -> Iterator[Choices]:
    """Yield the choices, then with larger least sizes, and then with ever more of them fixed."""
    free = {name: span for name, span in choices.items() if isinstance(span, Span)}
    inner = [name for name in free if not (dims[name].is_leading or dims[name].is_past)]
    for low in _LOWS:
        least = {name: min(low, free[name].high, *dims[name].seen) for name in inner}
        choices = choices | {n: free[n].within(least[n], free[n].high) for n in inner}
        yield choices
    steady = {name: dims[name].seen[0] for name in free if len(set(dims[name].seen)) == 1}
    steady |= {name: 1 for name in free if dims[name].is_leading and not dims[name].seen}
    for kept in ((0, -1), (0, 1), (0,), ()):
        axes = {name: {axis % max(dims[name].rank, 1) for axis in kept} for name in steady}
        fixed = (name for name in steady if dims[name].places[0][1] not in axes[name])
        yield choices | {name: Span(steady[name], steady[name]) for name in fixed}


def _checks(block: Block) -> set[Dim]:
    """Return the sizes that every run requires to be zero."""
    found = set[Dim]()
    for binding in block.bindings:
        match binding.node:
            case Call(Intrinsic.BIND_DIM, (Constant(size),), {"symbol": Symbol(low=0, high=0)}):
                found.add(size.item())
            case If(_, then, otherwise):
                found |= _checks(then) & _checks(otherwise)
    return found


def _narrowed(choices: Choices, checks: set[Dim], dims: Mapping[str, OpenDim]) -> Choices:
    """Return the choices without sizes that fail a check, as far as the samples still fit."""
    result, order = dict(choices), list(choices)
    about: dict[tuple[Symbol, ...], list[Dim]] = {}
    for check in checks:
        if all(_is_free(choices.get(symbol.dimension)) for symbol in ix.leaves(check)):
            ordered = sorted(ix.leaves(check), key=lambda symbol: order.index(symbol.dimension))
            about.setdefault(tuple(ordered), []).append(check)
    for symbols, own in sorted(about.items(), key=lambda item: [s.name for s in item[0]]):
        names = [symbol.dimension for symbol in symbols]
        if len(names) == 1 and isinstance(span := result[names[0]], Span):
            narrow = _valid_span(span, symbols[0], own)
            result[names[0]] = narrow if all(map(narrow.holds, dims[names[0]].seen)) else span
        elif len(names) == 2 and dims[names[0]].seen == dims[names[1]].seen:
            result |= {names[1]: Formula.equal_to(names[0])} if _are_tied(symbols, own) else {}
    return result


def _valid_span(span: Span, symbol: Symbol, checks: Sequence[Dim]) -> Span:
    counts = np.arange(symbol.low, symbol.high + 1)
    passes = np.logical_and.reduce([ix.evaluate(check, {symbol: counts}) == 0 for check in checks])
    if not len(valid := counts[passes] * symbol.step):
        return span
    low, high = int(valid[0]), int(valid[-1])
    for step in (step for step in _STEPS if step % span.step == 0 and step <= high):
        multiples = np.arange(step, high + 1, step)
        failing = multiples[~np.isin(multiples, valid)]
        # Small sizes may pass by luck, and are dropped with the failing ones around them.
        first = int(failing[-1]) + step if len(failing) else low + -low % step
        if first <= max(low + step, high // 4) and first <= high:
            return replace(span, step=step).within(first, high)
    return span.within(low, high)


def _are_tied(symbols: Sequence[Symbol], checks: Sequence[Dim]) -> bool:
    """Return whether the checks pass only for equal sizes, leaving aside 1, which broadcasts."""
    first, second = symbols
    low = max(first.low, second.low, 2)
    sizes = range(low, min(first.high + 1, second.high + 1, low + 4))
    pairs = list(itertools.product(sizes, repeat=2))
    passes = (not any(ix.concrete(checks, {first: a, second: b})) for a, b in pairs)
    return len(pairs) > 1 and first.step == second.step and [a == b for a, b in pairs] == [*passes]


def _is_free(choice: object) -> bool:
    return isinstance(choice, Span) and choice.low < choice.high


def _texts(choices: Choices) -> dict[str, str]:
    return {name: str(choice) for name, choice in choices.items()}


def _flags(texts: Mapping[str, str]) -> str:
    return shell_line(("--dim", "=".join(pair)) for pair in texts.items())

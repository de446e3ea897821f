"""Imports tensors whose rank depends on the run, such as a squeezed free dimension.

A tensor of the IR has one rank. So a translation asks `decide` whether a size is 1, and `Walk`
imports the dependent nodes once for each answer. Each such copy is a path. Once all the paths give
tensors of the same shapes again, they are emitted as the branches of an `If`.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.frontend import sequences
from tilewright.frontend.emitter import NODE_REMEDY, Emitter, Found, dtype_of, rank_of, shape_of
from tilewright.frontend.flow import Values, open_block
from tilewright.frontend.sequences import TensorList
from tilewright.ir import Constant, Symbol, TensorType, Var
from tilewright.ir import index as ix
from tilewright.ir.folding import dimension_array
from tilewright.ir.graph import Binding, Call, Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import movement

N = TypeVar("N")
# A question asks whether a size is 0, or whether a scalar is true.
Question = ix.Index | Var
Names = ChainMap[Any, Any]

_MOST_PATHS = 32  # open at once, since each holds its own copy of the nodes
_TOO_MANY = "Too many ranks depend on the run. Name the axes of each Squeeze"


class Undecided(Exception):
    """Raised with a question that the current path has no answer to, so that `Walk` splits it."""


def decide(emit: Emitter, question: Dim | Var) -> bool:
    """Return the answer to a question on the current path, or raise `Undecided`."""
    if isinstance(question, Dim) and (question == 0 or _is_nonzero(question)):
        return question == 0
    if (known := answer(emit, question)) is None:
        raise Undecided(question)
    return known


def answer(emit: Emitter, question: Dim | Var) -> bool | None:
    """Return the answer to a question, if this path has one."""
    known: bool | None = emit.found.get(("answer", question))
    return known


def question_of(emit: Emitter, condition: Var) -> Dim | Var:
    """Return the question that a condition asks. Comparisons of the same sizes ask the same one."""
    match emit.builder.node_of(condition):
        case Call(movement.reshape, (Var() as inner,)):
            return question_of(emit, inner)
        case Call(ew.equal, sides):
            a, b = map(emit.settled, sides)
            if isinstance(a, Constant) and isinstance(b, Constant) and "int" in dtype_of(a):
                first, second = sorted((a.data.item(), b.data.item()), key=_is_fixed)
                gap: Dim = first - second
                return gap
    return condition


def squeezed(emit: Emitter, x: Value, axes: Iterable[int]) -> Value:
    """Drop each of `axes` whose size is 1."""
    return emit.squeeze(x, *(d for d in axes if decide(emit, shape_of(x)[d] - 1)))


def symbols_of(values: Iterable[object]) -> set[Symbol]:
    tensors = (x for x in values if isinstance(x, Value) and isinstance(x.type, TensorType))
    return set(ix.leaves(*(n for x in tensors for n in shape_of(x))))


@dataclass
class _Path:
    """Holds the nodes that were imported under one set of answers. A new question splits it."""

    names: Names  # the first map holds the values that were defined since the first split
    found: dict[object, Any]  # this path's scope of `Emitter.found`, which also holds the answers
    answers: dict[Question, bool] = field(default_factory=dict)
    bindings: list[Binding] = field(default_factory=list)
    question: Question | None = None
    arms: tuple["_Path", ...] = ()  # for yes, and for no
    problem: str = ""  # why a run that comes this way fails

    def ends(self) -> list["_Path"]:
        """Return the leaves below this path that have not failed. The all-"no" path comes last."""
        if self.problem:
            return []
        return [end for arm in self.arms for end in arm.ends()] if self.arms else [self]

    def split(self, question: Question) -> None:
        def arm(reply: bool) -> _Path:
            names = self.names.parents.new_child(dict(self.names.maps[0]))
            found = self.found | {("answer", question): reply}
            return _Path(names, found, self.answers | {question: reply})

        self.question, self.arms = question, (arm(True), arm(False))

    @property
    def is_usual(self) -> bool:
        """Return whether this is the path for ordinary inputs, on which no size is special."""
        return not any(self.answers.values()) and not any(map(_needs_data, self.answers))

    def extend(self, emit: Emitter, define: Callable[[], Mapping[Any, Any]]) -> list[Hashable]:
        """Add the bindings that `define` emits to this path, and return the names it defines."""
        block, defined = open_block(emit, define, self.found)
        self.bindings += block.bindings
        self.names.update(defined)
        return list(defined)

    def simplified(self, size: Dim) -> Dim:
        """Simplify a size, using the sizes that this path knows to be zero."""
        for zero in (q for q, reply in self.answers.items() if reply and isinstance(q, ix.Index)):
            terms, constant = ix.linear(zero)
            symbol = ix.leaves(zero)[0]
            if isinstance(gap := size - zero, int):
                return gap
            if terms.keys() == {symbol}:
                size = ix.substitute(size, {symbol: -constant // terms[symbol]})
        return size


@dataclass(frozen=True)
class Walk(Generic[N]):
    """Imports a graph's nodes in order, and splits into paths where a rank depends on the run."""

    emit: Emitter
    nodes: Sequence[N]
    outputs: Sequence[Hashable]
    reads: Callable[[N], Iterable[Hashable]]
    define: Callable[[N, Names], Mapping[Any, Any]]  # imports a node, and returns what it defines
    # For a subgraph, this returns the run-time sizes that the enclosing graph knows too.
    outside: Callable[[], Collection[Symbol]] | None = None
    # If set, an output whose rank varies is flattened, and ("shape", output) is defined too.
    free_ranks: bool = False

    def run(self, names: Names) -> None:
        """Import every node, and add the results that are still needed to `names`."""
        rest = iter(enumerate(self.nodes))
        for number, node in rest:
            if not self._try_import(node, names):
                self._run_paths(number, rest, names)

    def _try_import(self, node: N, names: Names) -> bool:
        """Import a node once for all the paths. Return False if it asks a question instead."""
        try:
            names.update(self.define(node, names))
        except Undecided:
            return False
        return True

    def _run_paths(self, first: int, rest: Iterator[tuple[int, N]], names: Names) -> None:
        """Import nodes on every path until the paths can be joined."""
        last_read = {name: n for n, node in enumerate(self.nodes) for name in self.reads(node)}
        last_read |= dict.fromkeys(self.outputs, len(self.nodes))
        root, origin = _Path(names.new_child(), {}), self.emit.builder.origin
        number, node = first, self.nodes[first]
        live: list[Hashable] = []
        while True:
            is_apart = number > first and not any(name in live for name in self.reads(node))
            if not (is_apart and self._try_import(node, names)):
                live += self._advance(root, node)
                origin = self.emit.builder.origin if number == first else origin
            live = [name for name in live if last_read.get(name, 0) > number]
            ends = root.ends()
            if len(ends) == 1 or all(_can_join(self.emit, ends, name) for name in live):
                break
            if (following := next(rest, None)) is None:
                live += self._unify_output_ranks(root, live)
                break
            number, node = following
        if live:
            self.emit.builder.origin = origin
            names.update(zip(live, _joined(self.emit, root, live), strict=True))

    def _advance(self, root: _Path, node: N) -> list[Hashable]:
        """Import a node on every path, and return the names that it defines."""
        waiting, defined = root.ends(), []
        while waiting:
            path = waiting.pop()
            try:
                defined = path.extend(self.emit, partial(self.define, node, path.names))
            except Undecided as undecided:
                path.split(undecided.args[0])
                if len(root.ends()) > _MOST_PATHS:
                    path.arms[0].problem = _TOO_MANY
                waiting += path.ends()
            except TilewrightError as error:
                path.problem = str(error).removesuffix(NODE_REMEDY).rstrip(". ")
                if path.is_usual or not root.ends():
                    raise
        return defined

    def _unify_output_ranks(self, root: _Path, live: Sequence[Hashable]) -> list[Hashable]:
        """Give each output one rank on all the paths. Return the names that this adds."""
        ends = root.ends()
        uneven = [name for name in live if len({_form(end.names[name]) for end in ends}) > 1]
        if not uneven:
            return []
        questions = list(dict.fromkeys(question for end in ends for question in end.answers))
        for question in (q for q in questions if self.outside and isinstance(q, ix.Index)):
            assert self.outside is not None
            if {s for s in question.leaves if isinstance(s, Found)} <= set(self.outside()):
                raise Undecided(question)
        if self.free_ranks:
            for end in ends:
                end.extend(self.emit, partial(self._flattened, end, uneven))
            return [("shape", name) for name in uneven]
        if any(isinstance(question, Var) for question in questions):
            kinds = dict.fromkeys(_shown(end.names[uneven[0]]) for end in ends)
            raise TilewrightError(
                f"The result {uneven[0]!r} is {' or '.join(kinds)}, as the branches before it "
                "differ in type or rank. Cast or reshape them to be alike."
            )
        for end in ends:
            for name in (n for n in uneven if _form(end.names[n]) != _form(ends[-1].names[n])):
                end.problem = (
                    f"The result {name!r} would be {_shown(end.names[name])}, but a build gives it "
                    f"one rank, that of {_shown(ends[-1].names[name])}. Name the axes to squeeze, "
                    "reshape the result, fix the size with --dim, or use InferenceSession"
                )
        return []

    def _flattened(self, path: _Path, outputs: Sequence[Hashable]) -> dict[Hashable, Value]:
        tensors = {name: path.names[name] for name in outputs}
        flat = {name: self.emit.reshape(x, [-1]) for name, x in tensors.items()}
        return flat | {("shape", name): shape_constant(x) for name, x in tensors.items()}


def shape_name(output: str) -> str:
    """Return the name of the extra output that holds the shape of a model's output."""
    return f"the shape of {output}"


def shape_constant(x: Value) -> Constant:
    return Constant(dimension_array(shape_of(x)))


def _can_join(emit: Emitter, ends: Sequence[_Path], name: Hashable) -> bool:
    """Return whether a value can be an `If`'s result without losing what later nodes may need."""
    values = [end.names[name] for end in ends]
    if any(type(x) is not Var for x in values):  # such as a constant, a size or a sequence
        return False
    if len(set(map(_form, values))) > 1 or any(emit.settled(x) is not x for x in values):
        return False
    columns = zip(*map(shape_of, values), strict=True)
    return all(_common_size(ends, c) is not None or not any(map(_is_fixed, c)) for c in columns)


def _common_size(ends: Sequence[_Path], sizes: Sequence[Dim]) -> Dim | None:
    """Return the size that equals `sizes[i]` on path `ends[i]` for every i, if there is one."""

    def serves(size: Dim) -> bool:
        pairs = zip(ends, sizes, strict=True)
        return all(end.simplified(size) == end.simplified(own) for end, own in pairs)

    return next(filter(serves, reversed(sizes)), None)


def _joined(emit: Emitter, root: _Path, live: Sequence[Hashable]) -> list[Any]:
    """Emit the paths as nested branches, and return the joined values of the `live` names."""
    ends, origin = root.ends(), emit.builder.origin

    def result(end: _Path, name: Hashable) -> Any:
        x = end.names[name]
        if len(ends) == 1 or isinstance(x, TensorList):
            return x
        if not isinstance(x, Value):
            return emit.number(x)
        columns = zip(*(shape_of(other.names[name]) for other in ends), strict=True)
        shared = [_common_size(ends, sizes) for sizes in columns]
        pairs = zip(shape_of(x), shared, strict=True)
        return emit.relabelled(x, [own if size is None else size for own, size in pairs])

    def emitted(path: _Path) -> Values:
        for binding in path.bindings:
            emit.builder.origin = binding.origin
            emit.builder.bind(binding.var, binding.node)
        emit.builder.origin = origin
        if path.question is None:
            return [result(path, name) for name in live]
        question, (yes, no) = path.question, path.arms
        if yes.ends() and no.ends():
            arms = partial(emitted, yes), partial(emitted, no)
            return sequences.branch(emit, _condition(emit, question), *arms)
        kept, failed = (yes, no) if yes.ends() else (no, yes)
        _require_answer(emit, question, kept is yes, _problem(failed))
        return emitted(kept)

    return emitted(root)


def _condition(emit: Emitter, question: Question) -> Value:
    if isinstance(question, Var):
        return question
    return emit(ew.equal(emit.number(question), emit.number(0)))


def _require_answer(emit: Emitter, question: Question, reply: bool, problem: str) -> None:
    if isinstance(question, Var):
        emit.check(emit(ew.equal(question, Constant(np.array(not reply)))), problem)
    else:  # checked as a size, so that the importer can narrow an open range to what passes
        is_zero = 1 - ix.minimum(ix.maximum(question, -question), 1)
        emit.check(question if reply else is_zero, problem)


def _problem(path: _Path) -> str:
    return path.problem or _problem(path.arms[-1])


def _form(x: object) -> object:
    """Return a value's element type and rank, which must be the same on all the paths."""
    if isinstance(x, TensorList):
        return frozenset(_form(part) for part in x.parts if isinstance(part, Value))
    return (dtype_of(x), rank_of(x)) if isinstance(x, Value) else None


def _shown(x: object) -> str:
    return str(x.type) if isinstance(x, Value) and not isinstance(x, TensorList) else "a sequence"


def _is_fixed(size: Dim) -> bool:
    return isinstance(size, int)


def _is_nonzero(size: Dim) -> bool:
    return ix.lower(size) > 0 or ix.upper(size) < 0


def _needs_data(question: Question) -> bool:
    return isinstance(question, Var) or any(isinstance(s, Found) for s in question.leaves)

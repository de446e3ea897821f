"""The printer writes every IR as text. With positional names, that text is what gets hashed."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tilewright.ir import expr, graph, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Expr
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.prim import AnyStage, PrimFunc, Stage
from tilewright.ir.text import as_text
from tilewright.ir.types import ANY_DEVICE, TensorType, Type

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}
_INFIX["and"] = "&"
Ranges = tuple[tuple[int, int, tuple[int, ...]], ...]
_MOST_SHOWN = 4  # a constant of more elements is abridged; module hashes depend on this number


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _indent(lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _register(fragment: loops.Fragment) -> str:
    return f"{fragment.role}{fragment.number}"


class Printer(dict[Any, str]):
    """A printer maps each thing that it prints to a distinct name."""

    def __init__(self, canonical: bool = False) -> None:
        self.canonical = canonical
        self._taken: Counter[str] = Counter()

    def __missing__(self, thing: Any) -> str:
        if isinstance(thing, Checked):
            return f"checked({self.expr(thing.value)}, {self.index(thing.extent)})"
        stem = "v" if self.canonical else re.sub(r"\W", "_", thing.name, flags=re.ASCII) or "v"
        self[thing] = f"{stem}.{self._taken[stem]}" if self._taken[stem] else stem
        self._taken[stem] += 1
        return self[thing]

    def index(self, *indices: Dim) -> str:
        return ", ".join(ix.text(index, self) for index in indices)

    def axes(self, axes: Sequence[Axis]) -> str:
        return ", ".join(f"{self[axis]} < {self.index(axis.extent)}" for axis in axes)

    def buffer(self, b: Buffer) -> str:
        proven = f" headroom{tuple(b.headroom)}" if b.headroom else ""
        return f"{self[b]}: {'const ' * b.constant}{b.dtype}[{self.index(*b.shape)}]{proven}"

    def symbols(self, symbols: Sequence[Symbol]) -> str:
        ranges = ", ".join(
            f"{self[s]} in {s.low}..{s.high}{f' at {list(s.likely)}' * bool(s.likely)}"
            for s in symbols
        )
        return f"[{ranges}]" if ranges else ""

    def expr(self, root: Expr) -> str:
        """Return an expression as text. A repeated part is named with `:=` at its first use."""
        numbers: dict[Expr, int] = {}
        distinct: dict[tuple[str, tuple[int, ...]], int] = {}
        for e in expr.nodes(root):
            below = expr.children(e) if isinstance(e, expr.Op | expr.Reduce) else ()
            key = self._template(e), tuple(numbers[child] for child in below)
            numbers[e] = distinct.setdefault(key, len(distinct))
        forms = list(distinct)
        uses = Counter(child for _, below in forms for child in below)
        named: dict[int, str] = {}

        def show(number: int) -> str:
            if number in named:
                return named[number]
            template, below = forms[number]
            shown = template.format(*map(show, below))
            if below and uses[number] > 1:
                named[number] = f"_{len(named)}"
                return f"({named[number]} := {shown})"
            return shown

        return show(numbers[root])

    def _template(self, e: Expr) -> str:
        match e:
            case expr.Const(value, dtype):
                return f"{value:.9g}f" if dtype == "float32" else f"{dtype}({value})"
            case expr.IndexValue(index):
                return f"int64({self.index(index)})"
            case expr.Guard(index):
                return f"({self.index(index)} >= 0)"
            case expr.Load(expr.Table() as table, indices) if self.canonical:
                return f"{table.dtype}{table.values.tolist()}[{self.index(*indices)}]"
            case expr.Load(buffer, indices):
                return f"{self[buffer]}[{self.index(*indices)}]"
            case expr.Reduce(combine, axes):
                return f"reduce_{combine}({self.axes(axes)}: {{}})"
        assert isinstance(e, expr.Op)
        if e.name in _INFIX:
            return f"({{}} {_INFIX[e.name]} {{}})"
        name = f"{e.name}_{e.dtype}" if e.name.endswith("cast") else e.name
        return f"{name}({', '.join('{}' for _ in e.args)})"

    def body(self, body: loops.Body) -> Iterator[str]:
        for s in body:
            match s:
                case loops.Store(target, value, combine):
                    sign = _INFIX.get(combine or "", combine or "")
                    yield f"{self.expr(target)} {sign}= {self.expr(value)}"
                case loops.Barrier():
                    yield "barrier"
                case loops.Prefetch(target):
                    yield f"prefetch {self.expr(target)}"
                case loops.Transpose(block, size):
                    yield f"transpose {size}x{size} {self.expr(block)}"
                case loops.FragmentZero(fragment):
                    yield f"{_register(fragment)} = 0"
                case loops.FragmentCopy(fragment, place, stride, is_store):
                    apart = f" by {self.index(stride)}" * (fragment.shape[0] > 1)
                    ends = _register(fragment), self.expr(place) + apart
                    yield " = ".join(ends[::-1] if is_store else ends)
                case loops.FragmentMultiply(total, left, right):
                    operands = f"{_register(left)}, {_register(right)}"
                    yield f"{_register(total)} += {total.instruction}({operands})"
                case loops.AsyncCopy(target, source, condition):
                    copied = f"copy_async({self.expr(source)} if {self.expr(condition)})"
                    yield f"{self.expr(target)} = {copied}"
                case loops.CommitCopies():
                    yield "commit_copies"
                case loops.AwaitCopies(pending):
                    yield f"await_copies({pending})"
                case loops.LoadMatrices(target, row, is_transposed):
                    name = "load_matrices" + "_transposed" * is_transposed
                    yield f"{self.expr(target)} = {name}({self.expr(row)})"
                case loops.WarpMultiply(instruction, target, operands):
                    shown = ", ".join(map(self.expr, operands))
                    yield f"{self.expr(target)} = {instruction}({shown})"
                case loops.Let(var, index, inner):
                    yield f"{self[var]} = {self.index(index)}"
                    yield from self.body(inner)
                case loops.Alloc(buffer, scope, inner):
                    yield f"{scope.value} {self.buffer(buffer)}"
                    yield from self.body(inner)
                case loops.For(var, extent, inner, kind):
                    yield f"for {self[var]} in {kind.value}({self.index(extent)}):"
                    yield from _indent(self.body(inner))
                case loops.While(condition, inner) | loops.If(condition, inner):
                    yield f"{type(s).__name__.lower()} {self.expr(condition)}:"
                    yield from _indent(self.body(inner))
                    if isinstance(s, loops.If) and s.otherwise:
                        yield from ["else:", *_indent(self.body(s.otherwise))]

    def stage(self, stage: AnyStage) -> Iterator[str]:
        if not isinstance(stage, Stage) and stage.initial:
            yield from self.stage(stage.initial)
        yield f"for {self.axes(stage.axes) or 'once'}:"
        if isinstance(stage, Stage):
            for axis in stage.reduce_axes:  # named now, so that numbering follows declaration
                self.index(axis)
            yield f"  {self[stage.buffer]}[{self.index(*stage.store)}] = {self.expr(stage.value)}"
        else:
            yield from _indent(self.body(stage.body))

    def prim_func(self, func: PrimFunc, name: str) -> Iterator[str]:
        symbols = self.symbols(func.symbols)
        inputs, outputs = (", ".join(map(self.buffer, b)) for b in (func.inputs, func.outputs))
        marks = "exact " * func.exact + "band " * func.is_band + "shared " * func.shares_layout
        marks += "int16 " * func.narrow
        yield f"{marks}prim {name}{symbols}({inputs}) -> ({outputs}):"
        for stage in func.stages:
            yield from (f"  {self.buffer(b)}" for b in stage.writes if b not in func.outputs)
            yield from _indent(self.stage(stage))

    def type(self, t: Type) -> str:
        if isinstance(t, TensorType):
            place = "" if t.device == ANY_DEVICE else f" @ {t.device}"
            return f"{t.dtype}[{self.index(*t.shape)}]{place}"
        return f"({', '.join(map(self.type, t.fields))})"

    def value(self, value: graph.Value) -> str:
        if isinstance(value, graph.Var):
            return f"%{self[value]}"
        if value.data.size <= _MOST_SHOWN or value.is_symbolic:
            return f"{self.type(value.type)}{self._attribute(value.data.ravel().tolist())}"
        contents = _digest(value.data.tobytes()) if self.canonical else "..."
        return f"{self.type(value.type)}({contents})"

    def _attribute(self, attribute: Any) -> str:
        if isinstance(attribute, tuple | list):
            return f"({', '.join(map(self._attribute, attribute))})"
        if isinstance(attribute, graph.GlobalVar):
            return f"@{self[attribute]}"
        return self.index(attribute) if isinstance(attribute, ix.Index) else str(attribute)

    def block(self, block: graph.Block) -> Iterator[str]:
        for binding in block.bindings:
            start = f"{self.value(binding.var)}: {self.type(binding.var.type)} ="
            match binding.node:
                case graph.Call(op, args, attrs):
                    shown = sorted(attrs.keys() - {"out_type"})
                    words = [*map(self.value, args)]
                    words += [f"{key}={self._attribute(attrs[key])}" for key in shown]
                    name = f"@{self[op]}" if isinstance(op, graph.GlobalVar) else op.name.lower()
                    yield f"{start} {name}({', '.join(words)})"
                case graph.Tuple(fields):
                    yield f"{start} ({', '.join(map(self.value, fields))})"
                case graph.TupleGetItem(value, index):
                    yield f"{start} {self.value(value)}[{index}]"
                case graph.If(condition, then, otherwise):
                    yield from [f"{start} if {self.value(condition)}:", *_indent(self.block(then))]
                    yield from ["else:", *_indent(self.block(otherwise))]
                case graph.While(state, initial, test, body):
                    yield f"{start} from {self.value(state)} = {self.value(initial)} while:"
                    yield from [*_indent(self.block(test)), "do:", *_indent(self.block(body))]
        yield f"return {self.value(block.result)}"

    def module(self, module: graph.IRModule) -> Iterator[str]:
        for name, f in module.functions.items():
            shown = f"@{self[graph.GlobalVar(name)]}"
            if isinstance(f, PrimFunc):
                yield from Printer(self.canonical).prim_func(f, shown)
            else:
                tensors = [p.type for p in f.params if isinstance(p.type, TensorType)]
                symbols = self.symbols(ix.leaves(*(dim for t in tensors for dim in t.shape)))
                params = ", ".join(f"{self.value(p)}: {self.type(p.type)}" for p in f.params)
                place = "" if f.device == ANY_DEVICE else f" @ {f.device}"
                yield f"def {shown}{symbols}({params}){place}:"
                yield from _indent(self.block(f.body))
            yield ""


@as_text.register
def format_prim_func(func: PrimFunc, name: str = "kernel") -> str:
    return "\n".join(Printer().prim_func(func, name))


@as_text.register
def format_module(module: graph.IRModule) -> str:
    return "\n".join(Printer().module(module))


def format_loops(func: loops.LoopFunc, name: str = "kernel") -> str:
    printer = Printer()
    params = ", ".join(map(printer.buffer, func.params))
    head = f"loops {name}{printer.symbols(func.symbols)}({params}):"
    return "\n".join([head, *_indent(printer.body(func.body))])


def hashes_at_ranges(func: PrimFunc, others: Iterable[Sequence[Symbol]]) -> Iterator[str]:
    """Yield the hash that a kernel would have with each list of symbols in place of its own."""
    text = "\n".join(Printer(canonical=True).prim_func(func, ""))
    own = Printer(canonical=True).symbols(func.symbols)
    for symbols in others:
        yield _digest(text.replace(own, Printer(canonical=True).symbols(symbols), 1).encode())


def ranges_in(definition: str) -> Ranges:
    """Return the bounds and the likely sizes of each symbol in a kernel's printed definition."""
    found = re.findall(r" in (-?\d+)\.\.(-?\d+)(?: at (\[.*?\]))?", definition.partition("\n")[0])
    return tuple((int(a), int(b), tuple(json.loads(likely or "[]"))) for a, b, likely in found)


def structural_hash(item: PrimFunc | graph.IRModule) -> str:
    """Return the SHA-256 of the canonical text, which has shapes, types and constness but no names.

    Stored records are keyed by this, so a change to the canonical text orphans them all.
    """
    printer = Printer(canonical=True)
    lines = printer.prim_func(item, "") if isinstance(item, PrimFunc) else printer.module(item)
    return _digest("\n".join(lines).encode())

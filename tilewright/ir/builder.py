"""Every binding is emitted through a `BlockBuilder`, which infers its type at once."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.base.deadline import check_deadline
from tilewright.errors import TilewrightError
from tilewright.ir import graph
from tilewright.ir.graph import Binding, Block, Function, GlobalVar, IRModule, Node, Value, Var
from tilewright.ir.infer import infer_type, instantiate, result_type
from tilewright.ir.prim import PrimFunc
from tilewright.ir.te import Definition
from tilewright.ir.types import ANY_DEVICE, TupleType, VirtualDevice, located


class BlockBuilder:
    """A block builder builds an `IRModule`, one binding at a time.

    builder = BlockBuilder()
    with builder.function("main", [x]):
        builder.output(builder.emit_te(definition, x))
    module = builder.module()
    """

    def __init__(self, module: IRModule | None = None) -> None:
        self._functions = dict(module.functions) if module else {}
        self._base = module or IRModule({})
        self._scopes: list[list[Binding]] = []
        self._output: tuple[Value, tuple[str, ...]] | None = None
        self._bound: dict[Value, Binding] = {}
        self._next_suffix: dict[str, int] = {}
        self.origin: tuple[str, ...] = ()  # given to each binding emitted
        self.device = ANY_DEVICE  # given to each binding whose type names no device
        self.operators = dict(module.operators) if module else {}

    @contextlib.contextmanager
    def function(
        self, name: str, params: Sequence[Var], device: VirtualDevice = ANY_DEVICE
    ) -> Iterator[GlobalVar]:
        """Define a graph function. The block must end by calling `output`."""
        self._output = None
        with self._scope() as bindings:
            yield GlobalVar(name)
        if self._output is None:
            raise TilewrightError(f"The function {name!r} has no result. Call output() in it.")
        result, names = self._output
        body = Block(tuple(bindings), result)
        self._functions[name] = Function(tuple(params), body, names, device)

    def output(self, result: Value | Sequence[Value], names: Sequence[str] = ()) -> None:
        value = self.emit(graph.Tuple(tuple(result))) if isinstance(result, Sequence) else result
        self._output = value, tuple(names)

    def block(self, build: Callable[[], Value]) -> Block:
        """Return what `build` emits and returns, as a branch or a loop body."""
        with self._scope() as bindings:
            result = build()
        return Block(tuple(bindings), result)

    def emit(self, node: Node, name: str = "v") -> Var:
        kind = infer_type(node, self._functions)
        is_alias = isinstance(node, graph.Tuple | graph.TupleGetItem)
        return self.bind(Var(name, kind if is_alias else located(kind, self.device)), node)

    def bind(self, var: Var, node: Node) -> Var:
        """Emit a node whose type is already known, such as one that a pass leaves unchanged."""
        check_deadline()  # every importer and pass comes here
        if not self._scopes:
            raise TilewrightError("Nothing can be emitted outside `with builder.function(...)`.")
        self._bound[var] = Binding(var, node, self.origin)
        self._scopes[-1].append(self._bound[var])
        return var

    def emit_te(self, define: Definition, *args: Value, **attrs: Any) -> Var:
        """Emit a `call_tir` of the `PrimFunc` that a tensor expression defines."""
        name = getattr(define, "__name__", "").strip("_<>") or "kernel"
        return self.emit_kernel(instantiate(define, args, attrs), args, name)

    def emit_kernel(self, func: PrimFunc, args: Sequence[Value], name: str) -> Var:
        return self.emit(graph.call_tir(self.add_func(func, name), args, result_type(func.outputs)))

    def fields(self, value: Value) -> list[Value]:
        """Return the fields of a tuple, or a list of one tensor."""
        if not isinstance(value.type, TupleType):
            return [value]
        if isinstance(node := self.node_of(value), graph.Tuple):
            return list(node.fields)
        return [self.emit(graph.TupleGetItem(value, i)) for i in range(len(value.type.fields))]

    def add_func(self, func: PrimFunc | Function, name: str) -> GlobalVar:
        """Add a function under `name`, or under a numbered variant if that is taken."""
        unique = name
        while unique in self._functions:
            self._next_suffix[name] = self._next_suffix.get(name, 0) + 1
            unique = f"{name}_{self._next_suffix[name]}"
        self._functions[unique] = func
        return GlobalVar(unique)

    def node_of(self, value: Value) -> Node | None:
        return self._bound[value].node if value in self._bound else None

    def origin_of(self, value: Value) -> tuple[str, ...]:
        return self._bound[value].origin if value in self._bound else ()

    def module(self, source: graph.Source | None = None) -> IRModule:
        base = self._base
        return IRModule(
            dict(self._functions),
            source or base.source,
            self.operators,
            state=base.state,
            padding=base.padding,
            new_tokens=base.new_tokens,
        )

    @contextlib.contextmanager
    def _scope(self) -> Iterator[list[Binding]]:
        self._scopes.append([])
        try:
            yield self._scopes[-1]
        finally:
            self._scopes.pop()

"""This pass gives every value a device, and adds a copy wherever one is read on another.

Aliases of one value, as through tuples and `on_device`, must share a device. A value and its
readers share one where their pins allow, and the rest get the default. Afterwards every variable's
type has its device, so running the pass again changes nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tilewright.ir import BlockBuilder, Constant, IRModule, Var, device_copy
from tilewright.ir.graph import (
    Binding,
    Block,
    Call,
    Function,
    GlobalVar,
    If,
    Intrinsic,
    Tuple,
    TupleGetItem,
    Value,
    While,
)
from tilewright.ir.prim import PrimFunc
from tilewright.ir.traverse import bindings, device_map, graph_functions, map_node
from tilewright.ir.types import ANY_DEVICE, HOST, TensorType, TupleType, Type, VirtualDevice
from tilewright.transform.devices.domains import Domain, Pin

# A value's home mirrors its type: a domain for a tensor, a list for a tuple, and None for a
# constant, which is stored wherever it is read.
_Home: TypeAlias = Any
_ON_HOST = "the host reads or supplies it"
# An obstacle function says what keeps a kernel off the accelerator, if anything does.
Obstacle: TypeAlias = Callable[[PrimFunc], str | None]


def plan_devices(
    module: IRModule,
    default: VirtualDevice = HOST,
    pins: Mapping[str, Sequence[Pin]] | None = None,
    obstacle: Obstacle = lambda func: None,
) -> IRModule:
    """Return the module with a device for each value. `pins` is keyed by the model's node names."""
    return _Placer(module, _Constraints(module, pins or {}, obstacle), default).module()


def mentions_devices(module: IRModule) -> bool:
    """Return whether a module names a device. If not, a build for the CPU needs no plan."""
    calls = (binding.node for binding in bindings(module.main.body))
    moves = any(isinstance(c, Call) and "device" in c.attrs for c in calls)
    return moves or any(device != ANY_DEVICE for device in device_map(module).values())


def _pairs(a: _Home, b: _Home) -> Iterator[tuple[Domain, Domain]]:
    if isinstance(a, list):
        for fields in zip(a, b, strict=True):
            yield from _pairs(*fields)
    elif a and b:
        yield a, b


def _alike(kind: Type, domain: Domain) -> _Home:
    return [_alike(f, domain) for f in kind.fields] if isinstance(kind, TupleType) else domain


def _host() -> Domain:
    domain = Domain()
    domain.pin(Pin(HOST, _ON_HOST, spreads=False))
    return domain


class _Constraints:
    def __init__(
        self, module: IRModule, pins: Mapping[str, Sequence[Pin]], obstacle: Obstacle
    ) -> None:
        self._module, self._pins, self._obstacle = module, pins, obstacle
        self._homes: dict[Value, _Home] = {}
        self._reads: list[tuple[_Home, _Home]] = []
        self._obstacles: list[tuple[Domain, str]] = []
        self.results: dict[str, _Home] = {}
        functions = graph_functions(module)
        for name, function in functions.items():
            self._declare(name, function)
        for name, function in functions.items():
            self._reads.append((self._block(function.body, function.device), self.results[name]))
        for domain, cause in self._obstacles:
            domain.pin(Pin(VirtualDevice("cpu"), f"no GPU rule covers {cause}", spreads=False))
        for param in functions["main"].params if "main" in functions else ():
            for domain, _ in _pairs(self._homes[param], self._homes[param]):
                if domain.device == ANY_DEVICE:
                    domain.join(_host())
        for source, reader in self._reads:
            for a, b in _pairs(source, reader):
                a.attract(b)

    def home(self, value: Value) -> _Home:
        return self._homes.get(value)

    def _declare(self, name: str, function: Function) -> None:
        for param in function.params:
            reason = f"the parameter {param.name!r} of {name}"
            self._homes[param] = self._fresh(param.type, function.device, reason)
        kind = function.body.result.type
        if function.device != ANY_DEVICE:
            self.results[name] = _alike(kind, domain := Domain())
            domain.pin(Pin(function.device, f"the function {name}"))
        else:
            self.results[name] = _alike(kind, _host()) if name == "main" else self._fresh(kind)

    def _fresh(self, kind: Type, scope: VirtualDevice = ANY_DEVICE, reason: str = "") -> _Home:
        """Return new domains for a type. If a reason is given, the type's devices become pins."""
        if isinstance(kind, TupleType):
            return [self._fresh(field, scope, reason) for field in kind.fields]
        domain = Domain(scope)
        if reason and kind.device != ANY_DEVICE:
            domain.pin(Pin(kind.device, reason))
        return domain

    def _block(self, block: Block, scope: VirtualDevice) -> _Home:
        for binding in block.bindings:
            self._homes[binding.var] = self._binding(binding, scope)
        return self.home(block.result)

    def _binding(self, binding: Binding, scope: VirtualDevice) -> _Home:
        node, kind = binding.node, binding.var.type
        match node:
            case Tuple(fields):
                return list(map(self.home, fields))
            case TupleGetItem(value, index):
                return self.home(value)[index]
        said = node.op.value if isinstance(node, Call) and isinstance(node.op, Intrinsic) else ""
        reason = f"{said or 'the type'} at {(*binding.origin, binding.var.name)[0]!r}"
        own, scope = self._fresh(kind, scope, reason), kind.device.filled(scope)
        match node:
            case If(condition, then, otherwise):
                self._reads += [(self._block(branch, scope), own) for branch in (then, otherwise)]
            case While(state, initial, condition, body):
                self._homes[state] = own[0]
                self._join(own[0], self._fresh(state.type, scope, f"the state {state.name!r}"))
                self._reads.append((self.home(initial), own[0]))
                self._block(condition, scope)
                self._reads.append((self._block(body, scope), own))
            case Call(Intrinsic.ON_DEVICE, (value,)):
                self._join(self.home(value), own)
            case Call(Intrinsic.DEVICE_COPY):
                pass
            case Call(Intrinsic.BIND_DIM | Intrinsic.DRAW_KEY):
                own.join(_host())
            case Call(GlobalVar(name), args):
                params = graph_functions(self._module)[name].params
                self._reads.append((list(map(self.home, args)), list(map(self.home, params))))
                self._join(self.results[name], own)
            case Call():
                self._kernel(binding, node, own, scope)
        return own

    def _kernel(self, binding: Binding, call: Call, own: _Home, scope: VirtualDevice) -> None:
        """Constrain a kernel to read and write on one device."""
        domain = Domain(scope)
        self._join(_alike(binding.var.type, domain), own)
        self._reads += [(self.home(arg), domain) for arg in call.args]
        for pin in (pin for name in binding.origin for pin in self._pins.get(name, ())):
            domain.pin(pin)
        if (func := self._module.kernel(call)) and (obstacle := self._obstacle(func)):
            self._obstacles.append((domain, obstacle))

    def _join(self, a: _Home, b: _Home) -> None:
        for ours, theirs in _pairs(a, b):
            ours.join(theirs)


class _Placer:
    """A placer emits the module again. It copies a value to a device once for all its readers."""

    def __init__(self, module: IRModule, solved: _Constraints, default: VirtualDevice) -> None:
        self._old, self._solved, self._default = module, solved, default
        self._builder = BlockBuilder(module)
        self._values: dict[Value, Value] = {}
        self._copies: dict[tuple[Value, VirtualDevice], Value] = {}

    def module(self) -> IRModule:
        for name, function in graph_functions(self._old).items():
            params = list(map(self._placed, function.params))
            with self._builder.function(name, params, function.device):
                result = self._block(function.body, self._solved.results[name])
                self._builder.output(result, function.output_names)
        new = self._builder.module()
        graphs = graph_functions(new)
        early = {name: replace(f, body=_copying_early(f.body)) for name, f in graphs.items()}
        return replace(new, functions={**new.functions, **early})

    def _device(self, domain: Domain) -> VirtualDevice:
        return domain.settled(self._default).completed()

    def _typed(self, kind: Type, home: _Home) -> Type:
        if isinstance(kind, TupleType):
            return TupleType(tuple(map(self._typed, kind.fields, home)))
        return replace(kind, device=self._device(home))

    def _placed(self, var: Var) -> Var:
        self._values[var] = new = Var(var.name, self._typed(var.type, self._solved.home(var)))
        return new

    def _read(self, value: Value, home: _Home) -> Value:
        return self._moved(self._values.get(value, value), home)

    def _moved(self, value: Value, home: _Home) -> Value:
        builder = self._builder
        if isinstance(value.type, TupleType):
            if self._is_at(value.type, home):
                return value
            return builder.emit(Tuple(tuple(map(self._moved, builder.fields(value), home))))
        if self._is_at(value.type, home):
            return value
        device = self._device(home)
        if (value, device) not in self._copies:
            self._copies[value, device] = builder.emit(device_copy(value, device), "copy")
        return self._copies[value, device]

    def _is_at(self, kind: Type, home: _Home) -> bool:
        if isinstance(kind, TensorType):
            return kind.device in (ANY_DEVICE, self._device(home))
        return all(map(self._is_at, kind.fields, home))

    def _block(self, block: Block, home: _Home) -> Value:
        """Emit a block, and return its result on the devices of `home`."""
        for binding in block.bindings:
            self._builder.origin = binding.origin
            self._values[binding.var] = self._binding(binding)
        if isinstance(block.result, Constant):
            return block.result
        return self._read(block.result, home)

    def _nested(self, block: Block, home: _Home) -> Block:
        visible, origin = dict(self._copies), self._builder.origin
        nested = self._builder.block(lambda: self._block(block, home))
        self._copies, self._builder.origin = visible, origin
        return nested

    def _binding(self, binding: Binding) -> Value:
        node, home, builder = binding.node, self._solved.home(binding.var), self._builder
        match node:
            case Tuple(fields):
                fields = tuple(self._values.get(field, field) for field in fields)
                return builder.emit(Tuple(fields), binding.var.name)
            case TupleGetItem(value, index):
                return builder.emit(TupleGetItem(self._values[value], index), binding.var.name)
            case Call(Intrinsic.ON_DEVICE | Intrinsic.DEVICE_COPY, (value,)):
                return self._read(value, home)
            case If(condition, then, otherwise):
                condition = self._read(condition, _host())
                node = If(condition, self._nested(then, home), self._nested(otherwise, home))
            case While(state, initial, condition, body, trips):
                initial, state = self._read(initial, home[0]), self._placed(state)
                blocks = self._nested(condition, _host()), self._nested(body, home)
                node = While(state, initial, *blocks, trips)
            case Call(GlobalVar(name), args):
                homes = map(self._solved.home, graph_functions(self._old)[name].params)
                node = replace(node, args=tuple(map(self._read, args, homes)))
            case Call(_, args):
                own = home[0] if isinstance(home, list) else home
                node = replace(node, args=tuple(self._read(arg, own) for arg in args))
        return builder.bind(self._placed(binding.var), node)


def _copying_early(block: Block) -> Block:
    """Move each copy up to its source, so that it does not separate kernels that could be fused."""
    own = {binding.var for binding in block.bindings}
    copies: defaultdict[Value | None, list[Binding]] = defaultdict(list)
    others = []
    for binding in block.bindings:
        match binding.node:
            case Call(Intrinsic.DEVICE_COPY, (source,)):
                copies[source if source in own else None].append(binding)
            case node:
                others.append(replace(binding, node=map_node(node, lambda v: v, _copying_early)))

    def with_copies(each: Sequence[Binding]) -> Iterator[Binding]:
        for binding in each:
            yield binding
            yield from with_copies(copies[binding.var])

    return Block(tuple(with_copies([*copies[None], *others])), block.result)

"""This module emits loops and expressions as LLVM instructions, already unrolled and vectorised."""

import contextlib
from dataclasses import replace
from functools import partial

from tilewright.codegen.fragments import Fragments
from tilewright.codegen.indices import Indices, fits_int32
from tilewright.codegen.memory import SPARE_LANES, Lanes, Memory
from tilewright.codegen.text import Function, Value, in_memory, scalar_type
from tilewright.codegen.warps import emit_for_warp
from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Const, Expr, Load, Op, Table
from tilewright.ir.loops import Body, Kind, Scope
from tilewright.ir.types import is_float


class Emitter:
    """An emitter writes statements into a function. It takes buffer N from `%bufferN`."""

    memory_type = Memory

    def __init__(self, code: Function, buffers: list[Buffer], body: Body) -> None:
        self.code, self._failed = code, code.alloca("i1")
        code.do(f"store i1 false, ptr {self._failed}")
        self.indices = Indices(code, self._checked)
        self.memory, self.math = self.memory_type(code, self.indices), self.indices.math
        self.memory.pointers.update((buffer, f"%buffer{n}") for n, buffer in enumerate(buffers))
        self.memory.read_only.update(set(buffers) - loops.stored_buffers(body))
        self.fragments = Fragments(self.memory, self.body)
        self.lanes = Lanes()
        self._values: dict[tuple[Expr, Lanes], Value] = {}
        self._enclosing: list[Lanes] = []

    def has_failed(self) -> Value:
        """Return whether an index from data has been out of range so far."""
        return Value(self.code.fresh(f"load i1, ptr {self._failed}"), "bool")

    def body(self, body: Body) -> None:
        for s in body:
            self._values = {}
            match s:
                case loops.Store():
                    self._store(s)
                case loops.For(kind=Kind.UNROLLED):
                    self._unrolled_loop(s)
                case loops.For(kind=Kind.VECTOR):
                    self._vector_loop(s)
                case loops.For():
                    extent = self.indices.resolve(s.extent)
                    end = self.indices.emit(extent).name
                    with self.code.count("0", end, ix.lower(extent) > 0) as counter:
                        self.indices.bind(s.var, Value(counter, "int64"))
                        self.body(s.body)
                case loops.Let(var, index, inner):
                    self.indices.bind(var, self._index(index))
                    self.body(inner)
                case loops.If():
                    self._branch(s)
                case loops.While(condition, inner):
                    with self.code.forever() as done:
                        stop = self._is(self.value(condition), False)
                        self.code.leave(stop.name, f"br label %{done}")
                        self.body(inner)
                case loops.Alloc(buffer, scope, inner):
                    self._allocate(buffer, scope)
                    self.body(inner)
                case loops.Barrier():
                    self.code.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", "i32 0")
                case loops.Prefetch(target, level):
                    self._prefetch(target, level)
                case loops.Transpose(block, size):
                    self.memory.transpose(block.buffer, self._offset(block), size)
                case _ if isinstance(s, loops.WarpStatement):
                    emit_for_warp(s, self.memory, self.value)
                case _:
                    self.fragments.statement(s)

    def _prefetch(self, target: Load, level: int) -> None:
        # A hint may point anywhere, so a bad index from data must not fail the run.
        before = self.has_failed() if target.checked_values else None
        place = self.memory.address(target.buffer, self._offset(target))
        if before:
            self.code.do(f"store {before}, ptr {self._failed}")
        to_read_data = "i32 0", f"i32 {4 - level}", "i32 1"  # LLVM counts locality the other way
        self.code.call("void", "llvm.prefetch.p0", f"ptr {place}", *to_read_data)

    def _allocate(self, buffer: Buffer, scope: Scope) -> None:
        """Give a buffer its place on the stack. Other scopes' buffers are placed already."""
        if scope is Scope.REGISTER and buffer not in self.memory.stacked:
            size = ix.upper(buffer.shape[0]) + SPARE_LANES
            kind = f"[{size} x {scalar_type(in_memory(buffer.dtype))}]"
            self.memory.pointers[buffer] = self.code.alloca(kind)
            self.memory.stacked.add(buffer)

    def value(self, e: Expr) -> Value:
        if (known := self._known(e)) is None:
            known = self._values[e, self.lanes] = self._compute(e)
        return known

    def _known(self, e: Expr) -> Value | None:
        """Return an earlier value of `e`. A load with a fill reuses none from outside."""
        scopes = [self.lanes, *(self._enclosing if self.lanes.fill is None else ())]
        return next(filter(None, (self._values.get((e, lanes)) for lanes in scopes)), None)

    def _index(self, index: ix.Dim) -> Value:
        return self.indices.emit(self.indices.resolve(index))

    def _offset(self, load: Load) -> ix.Dim:
        return self.indices.resolve(load.indices[0])

    def _unrolled_loop(self, loop: loops.For) -> None:
        extent = self.indices.resolve(loop.extent)
        with contextlib.ExitStack() as branches:
            for count in range(min(ix.upper(extent), loop.var.high + 1)):
                if count >= ix.lower(extent):
                    branches.enter_context(self.code.when(self._guard(extent - count - 1).name))
                self.indices.fixed[loop.var] = count
                self.body(loop.body)
        self.indices.fixed.pop(loop.var, None)

    def _vector_loop(self, loop: loops.For) -> None:
        extent, width = self.indices.resolve(loop.extent), loop.lanes
        numbers = Value.vector(range(width), "int64")
        self.indices.bind(loop.var, numbers)
        if isinstance(extent, int):
            self.lanes = Lanes(loop.var, width, extent)
        else:
            size = self.math.cast(self.indices.emit(extent), "int32")
            tail = self.math.apply("lt", Value.vector(range(width), "int32"), size)
            self.lanes = Lanes(loop.var, width, width, tail, size)
        if self.lanes.count > 0:
            self.body(loop.body)
        self.lanes = Lanes()

    def _branch(self, s: loops.If) -> None:
        condition, outer = self.value(s.condition), self.lanes
        for body, holds in ((s.body, True), (s.otherwise, False)):
            if not body or condition.number == (not holds):
                continue
            if condition.number is not None:
                self.body(body)
            elif condition.lanes:
                self.lanes = self.memory.restrict(outer, self._is(condition, holds))
                self.body(body)
                self.lanes = outer
            else:
                with self.code.when(condition.name, holds):
                    self.body(body)

    def _is(self, condition: Value, truth: bool) -> Value:
        return condition if truth else self.math.apply("xor", condition, Value.of(True, "bool"))

    def _store(self, s: loops.Store) -> None:
        buffer, offset = s.target.buffer, self._offset(s.target)
        if s.combine is None:
            value = self.value(s.value)
        elif self.lanes.lane is not None and not self.lanes.varies(offset):
            each = self.math.widen(self.value(s.value), self.lanes.width)
            total = self.math.across_lanes(s.combine, each)
            value = self.math.apply(s.combine, self.value(s.target), total)
        elif s.combine == "add" and isinstance(s.value, Op) and s.value.name == "mul":
            a, b = s.value.args
            factor = self._literal(a)
            if factor == 0:
                return
            if factor in (1, -1):
                combine = "add" if factor == 1 else "sub"
                value = self.math.apply(combine, self.value(s.target), self.value(b))
            elif is_float(a.dtype):
                value = self.math.apply("fma", *map(self.value, (a, b, s.target)))
            else:
                value = self.math.apply("add", self.value(s.target), self.value(s.value))
        else:
            value = self.math.apply(s.combine, self.value(s.target), self.value(s.value))
        checks = [s for s in ix.leaves(offset) if isinstance(s, Checked) and not s.is_clamped]
        if not checks or self.code.module.target.device != "cpu":
            self.memory.store(buffer, offset, value, self.lanes)
            return
        # A scatter may update a caller's tensor in place, so a bad index must not write at all.
        for index in checks:
            self._checked(index)
        with self.code.when(self.has_failed().name, holds=False):
            self.memory.store(buffer, offset, value, self.lanes)

    def _literal(self, e: Expr) -> float | None:
        """Return the entry of a table that `e` loads, if unrolling has fixed its index."""
        if isinstance(e, Load) and isinstance(e.buffer, Table):
            offset = self._offset(e)
            return e.buffer.values[offset].item() if isinstance(offset, int) else None
        return None

    def _compute(self, e: Expr) -> Value:
        match e:
            case Load(buffer):
                if (number := self._literal(e)) is not None:
                    return Value.of(number, e.dtype)
                lanes = self.lanes
                if lanes.fill is None and self._is_in_registers(e):
                    lanes = replace(lanes, uniform=None, varying=None)
                return self.memory.load(buffer, self._offset(e), lanes)
            case Const(number, dtype):
                return Value.of(number, dtype)
            case expr.IndexValue(index):
                return self._index(index)
            case expr.Guard(index):
                return self._guard(self.indices.resolve(index))
            case Op("select", (condition, then, otherwise)):
                return self._select(self.value(condition), then, otherwise)
            case Op("seldom", (condition, Op(name, arguments), usual)):
                rare, *values = map(self.value, (condition, usual, *arguments))
                if rare.lanes:  # idle lanes may hold anything
                    active = self.memory.mask(replace(self.lanes, uniform=None, varying=None))
                    rare = self.math.apply("and", rare, active)
                return self.math.seldom(partial(self.math.from_library, name), rare, *values)
            case Op("shuffle", (argument, Const(mask))):
                return self.math.exchange(self.value(argument), int(mask))
            case Op("cast", (expr.IndexValue(index),), "int32"):
                return self._narrow_index(self.indices.resolve(index))
            case Op("cast", (expr.IndexValue(index),), dtype) if is_float(dtype):
                return self.math.cast(self._narrowest(self.indices.resolve(index)), dtype)
            case Op("cast", (argument,), dtype):
                return self.math.cast(self.value(argument), dtype)
            case Op("bitcast", (argument,), dtype):
                return self.math.convert("bitcast", self.value(argument), dtype)
        assert isinstance(e, Op)
        args = [self.value(arg) for arg in e.args]
        if (e.name, e.dtype) == ("and", "bool"):
            for known, other in (args, args[::-1]):
                if known.number is not None:
                    return other if known.number else known
        return self.math.apply(e.name, *args)

    def _narrow_index(self, index: ix.Dim) -> Value:
        """Return an index as int32. A vector of them needs no lanes of 64 bits on the way."""
        lane = self.lanes.lane
        step = ix.stride(index, lane) if lane else None
        if lane and step is None:
            return self.indices.narrow(index)
        if not (lane and step and isinstance(step, int) and abs(step) * self.lanes.width < 2**31):
            return self.math.cast(self.indices.emit(index), "int32")
        first = self.math.cast(self.indices.emit(index - lane * step), "int32")
        steps = Value.vector(range(0, step * self.lanes.width, step), "int32")
        return self.math.apply("add", first, steps)

    def _narrowest(self, index: ix.Dim) -> Value:
        """Return an index, as int32 if it is a vector whose values fit."""
        is_narrow = self.lanes.varies(index) and fits_int32(index)
        return self._narrow_index(index) if is_narrow else self.indices.emit(index)

    def _guard(self, index: ix.Dim) -> Value:
        if ix.lower(index) >= 0 or ix.upper(index) < 0:
            return Value.of(ix.lower(index) >= 0, "bool")
        value = self._narrowest(index)
        return self.math.apply("le", Value.of(0, value.dtype), value)

    def _select(self, condition: Value, then: Expr, otherwise: Expr) -> Value:
        """Emit both sides of a select. Each reads and checks only where it is taken."""
        if condition.number is not None:
            return self.value(then if condition.number else otherwise)
        outer = self.lanes

        def side(e: Expr, truth: bool, fill: Const | None = None) -> Value:
            if fill is None and self._is_harmless(e):
                return self.value(e)
            self.lanes = self.memory.restrict(outer, self._is(condition, truth), fill)
            self._enclosing.append(outer)
            result, self.lanes = self.value(e), self._enclosing.pop()
            return result

        is_plain = outer.fill is None and isinstance(then, Load) and self._is_in_registers(then)
        if isinstance(otherwise, Const) and _is_padded_load(then, otherwise) and not is_plain:
            return side(then, True, otherwise)
        return self.math.select(condition, side(then, True), side(otherwise, False))

    def _is_harmless(self, e: Expr) -> bool:
        """Return whether `e` needs no guard, because all that it loads has been loaded already."""
        unread: dict[Expr, bool] = {}
        for n in expr.nodes(e):
            reads = isinstance(n, Load) or bool(n.checked_values)
            unread[n] = (reads or any(map(unread.get, expr.children(n)))) and self._known(n) is None
        return not unread[e]

    def _is_in_registers(self, load: Load) -> bool:
        """Return whether a load reads within an array on the stack, such as a tile's sums.

        To guard such a load would take the array's address, and so keep all of it in memory.
        """
        if load.buffer not in self.memory.stacked or load.checked_values:
            return False
        low, high = ix.bounds(self._offset(load))
        return low >= 0 and high < ix.upper(load.buffer.shape[0])

    def _checked(self, index: Checked) -> Value:
        lanes, enclosing = self.lanes, self._enclosing
        self.lanes = replace(lanes, fill=None)  # an index has no fill
        if lanes.varying and not lanes.varies(index):  # it is one number, which any lane may need
            is_needed = self.math.any(self.memory.mask(lanes))
            self.lanes = replace(self.lanes, uniform=is_needed, varying=None)
            self._enclosing = [outer for outer in enclosing if not outer.varying]
        value, self.lanes, self._enclosing = self.value(index.value), lanes, enclosing
        if index.is_clamped and ix.lower(index.extent) > 0:
            return value
        valid = self.math.instruction("icmp ult", value, self._index(index.extent))
        wrong = self.math.apply("and", self._is(valid, False), self.memory.mask(self.lanes))
        failed = self.math.apply("or", self.has_failed(), self.math.any(wrong))
        self.code.do(f"store {failed}, ptr {self._failed}")
        return self.math.select(valid, value, Value.of(0))


def _is_padded_load(e: Expr, fill: Const) -> bool:
    """Return whether `e` is a load, perhaps under more selects that give the same constant."""
    if isinstance(e, Op) and e.name == "select" and isinstance(other := e.args[2], Const):
        return other.value == fill.value and _is_padded_load(e.args[1], fill)
    return isinstance(e, Load) and not isinstance(e.buffer, Table)

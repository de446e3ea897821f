"""This module emits the statements on fragments: natively, or else by their portable definition."""

from collections.abc import Callable
from functools import partial, reduce

from tilewright.codegen.memory import Memory
from tilewright.codegen.text import Value, llvm_type, scalar_type
from tilewright.codegen.vector_math import expand_math
from tilewright.ir import loops
from tilewright.ir.expr import Buffer, Const
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.loops import Body, For, Fragment, Kind, Role, Store
from tilewright.ir.matrix import Instruction
from tilewright.ir.types import itemsize

_LLVM_HALVES = {"bfloat16": "bfloat", "float16": "half"}
_MOST_UNROLLED = 2  # the portable form keeps its loops over more rows or words than this
# AMX's configuration is 64 bytes: the palette, then each tile's bytes in a row, then its rows.
_PALETTE, _WIDTHS_AT, _HEIGHTS_AT = 1, 16, 48


class Fragments:
    """A fragment is a tile register, or else a stack array that LLVM turns into a vector."""

    def __init__(self, memory: Memory, emit: Callable[[Body], None]) -> None:
        self._memory, self._code, self._emit = memory, memory.code, emit
        self._arrays: dict[Fragment, Buffer] = {}

    def configure(self, body: Body) -> None:
        """Configure the tiles if the loops use them, since other libraries change them."""
        if instruction := self._tiled(body):
            settings = [_PALETTE] + [0] * 63
            for tile in range(instruction.tiles):
                settings[_WIDTHS_AT + 2 * tile] = 4 * instruction.columns
                settings[_HEIGHTS_AT + tile] = instruction.rows
            self._call("x86.ldtilecfg", f"ptr {self._code.module.constant(settings, 'uint8')}")

    def release(self, body: Body) -> None:
        """Give the tiles back, so that a switch of threads need not save them."""
        if self._tiled(body):
            self._call("x86.tilerelease")

    def statement(self, s: loops.FragmentStatement) -> None:
        instruction = s.fragment.instruction
        is_native = self._is_native(instruction)
        if is_native and instruction.tiles:
            return self._on_tiles(s)
        match s:
            case loops.FragmentZero(fragment):
                self._write(fragment, Value("zeroinitializer", fragment.dtype, fragment.size))
            case loops.FragmentCopy(fragment, _, _, is_store):
                if is_store and is_native and instruction.widening and instruction.is_for_codes:
                    self._write(fragment, self._widened(instruction, self._read(fragment)))
                self._copy(s)
            case loops.FragmentMultiply() if is_native and instruction.needs_headroom:
                self._multiply_bytes(s)
            case loops.FragmentMultiply() if is_native:
                self._multiply(s)
            case loops.FragmentMultiply():
                self._emit(self._definition(s))
        return None

    def _is_native(self, instruction: Instruction) -> bool:
        module = self._code.module
        if (feature := instruction.feature_of(module.target)) in module.target.extensions:
            module.extensions.add(str(feature))
        return feature is not None

    def _tiled(self, body: Body) -> Instruction | None:
        """Return the loops' matrix instruction, if it runs natively on tile registers."""
        found = loops.instruction_of(body)
        return found if found and found.tiles and self._is_native(found) else None

    def _call(self, intrinsic: str, *args: object) -> None:
        self._code.call("void", f"llvm.{intrinsic}", *args)

    def _result(self, like: Value, intrinsic: str, *args: object) -> Value:
        return like.named(self._code.call(like.type, f"llvm.{intrinsic}", *args))

    def _on_tiles(self, s: loops.FragmentStatement) -> None:
        tile = f"i8 {s.fragment.number}"
        match s:
            case loops.FragmentZero():
                self._call("x86.tilezero", tile)
            case loops.FragmentCopy(_, place, stride, is_store):
                indices = self._memory.indices
                row_bytes = indices.emit(indices.resolve(stride) * itemsize(place.dtype))
                name = "x86.tilestored64" if is_store else "x86.tileloadd64"
                self._address(s, s.fragment.shape[0] - 1)  # so that a checked kernel checks it
                self._call(name, tile, f"ptr {self._address(s, 0)}", row_bytes)
            case loops.FragmentMultiply(total, left, right):
                self._call(
                    total.instruction.intrinsic, tile, f"i8 {left.number}", f"i8 {right.number}"
                )

    def _address(self, s: loops.FragmentCopy, row: Dim) -> str:
        offset = self._memory.indices.resolve(s.place.indices[0] + row * s.stride)
        count = s.fragment.shape[1] * itemsize(s.fragment.dtype) // itemsize(s.place.dtype)
        self._memory.touch(pointer := self._memory.address(s.place.buffer, offset), count)
        return pointer

    def _array(self, fragment: Fragment) -> Buffer:
        if fragment not in self._arrays:
            buffer = self._arrays[fragment] = Buffer("fragment", (fragment.size,), fragment.dtype)
            kind = f"[{fragment.size} x {scalar_type(fragment.dtype)}]"
            self._memory.pointers[buffer] = self._code.alloca(kind)
        return self._arrays[fragment]

    def _read(self, fragment: Fragment, start: int = 0, count: int = 0) -> Value:
        """Return `count` elements of a fragment, or all of them."""
        count = count or fragment.size
        like = Value("", fragment.dtype, count if count > 1 else 0)
        pointer = self._memory.address(self._array(fragment), start)
        return like.named(self._code.fresh(f"load {like.type}, ptr {pointer}, align 4"))

    def _write(self, fragment: Fragment, value: Value) -> None:
        self._code.do(
            f"store {value}, ptr {self._memory.address(self._array(fragment), 0)}, align 4"
        )

    def _copy(self, s: loops.FragmentCopy) -> None:
        (rows, width), by_words = s.fragment.shape, s.fragment.instruction.needs_headroom
        # Words that are broadcast one by one must be loaded so, or else they would be shuffled.
        count = 1 if by_words and s.fragment.role is Role.LEFT else width
        kind = llvm_type(s.fragment.dtype, count if count > 1 else 0)

        def copy(row: Dim) -> None:
            both = self._address(s, row), self._memory.address(self._array(s.fragment), row * width)
            for at in range(0, width, count):
                ends = [self._code.element(each, "i32", at) for each in both]
                source, target = ends[::-1] if s.is_store else ends
                value = self._code.fresh(f"load {kind}, ptr {source}, align 1")
                self._code.do(f"store {kind} {value}, ptr {target}, align 1")

        if rows <= _MOST_UNROLLED or by_words:
            for number in range(rows):
                copy(number)
            return
        with self._code.count("0", str(rows), enters=True) as counter:
            self._memory.indices.bind(row := Symbol("row", 0, rows - 1), Value(counter, "int64"))
            copy(row)

    def _multiply(self, s: loops.FragmentMultiply) -> None:
        instruction, math, total = s.fragment.instruction, self._memory.math, self._read(s.fragment)
        element = _LLVM_HALVES.get(instruction.left) or scalar_type(instruction.left)
        kind = f"<{total.lanes * instruction.per_word} x {element}>"
        words = (math.widen(self._read(each), total.lanes) for each in (s.left, s.right))
        args = [f"{kind} {self._code.pure(f'bitcast {each} to {kind}')}" for each in words]
        if instruction.is_for_codes:  # the unsigned operand comes first
            args.reverse()
        sums = math.bitcast(total, "int16", 2 * total.lanes) if instruction.widening else total
        args = [str(total)] * instruction.accumulates + args
        result = self._result(sums, instruction.intrinsic, *args)
        result = result if instruction.accumulates else math.apply("add", sums, result)
        self._write(s.fragment, math.bitcast(result, total.dtype, total.lanes))

    def _multiply_bytes(self, s: loops.FragmentMultiply) -> None:
        """Multiply word by word, add the results in 16 bits, and widen their sum once."""
        instruction, math, total = s.fragment.instruction, self._memory.math, self._read(s.fragment)
        columns, halves = instruction.columns, Value("", "int16", 2 * instruction.columns)

        def product(word: int) -> Value:
            left = math.widen(self._read(s.left, word, 1), columns)
            right = self._read(s.right, word * columns, columns)
            args = (math.bitcast(each, "int8", 4 * columns) for each in (left, right))
            return self._result(halves, instruction.intrinsic, *args)

        sums = reduce(partial(math.apply, "add"), map(product, range(instruction.words)))
        self._write(s.fragment, math.apply("add", total, self._widened(instruction, sums)))

    def _widened(self, instruction: Instruction, sums: Value) -> Value:
        """Return the 32-bit sum of each pair of 16-bit ones."""
        math, total = self._memory.math, Value("", "int32", instruction.columns)
        halves = math.bitcast(sums, "int16", 2 * total.lanes)
        ones = math.widen(Value.of(1, "int16"), halves.lanes)
        return self._result(total, instruction.widening, halves, ones)

    def _definition(self, s: loops.FragmentMultiply) -> Body:
        instruction = s.fragment.instruction
        _, words, columns = instruction.shape
        i, w, j = (Symbol("i", 0, n - 1) for n in instruction.shape)
        total, left, right = map(self._array, (s.fragment, s.left, s.right))
        theirs = right[j * words + w if instruction.is_transposed else w * columns + j]
        products = expand_math(instruction.dot(left[i * words + w], theirs))
        # As in hardware, a row's products are summed before they join its total.
        row = Buffer("row", (columns,), total.dtype)

        def over(var: Symbol, *body: loops.Statement) -> For:
            if var is j:
                return For(j, columns, body, Kind.VECTOR, columns)
            is_short = var.high < _MOST_UNROLLED
            return For(var, var.high + 1, body, Kind.UNROLLED if is_short else Kind.SERIAL)

        phases = (
            over(j, Store(row[j], Const(0, row.dtype))),
            over(w, over(j, Store(row[j], products, "add"))),
            over(j, Store(total[i * columns + j], row[j], "add")),
        )
        return (loops.Alloc(row, loops.Scope.REGISTER, (over(i, *phases),)),)

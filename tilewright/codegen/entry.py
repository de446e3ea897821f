"""The model's entry point makes all its kernel calls in one native call.

    status tw_infer(pool, slots, tensors, dims, weights, clocks)

`slots` is the context: the arena, scratch memory, the address of a GPU's queue, then the tensors
whose sizes vary. The queue has slots for the GPU's memory in the same order. `tensors` has a
slot for each input, output and cache. `dims` has the free dimensions, and room for the sizes
that the run finds. The status is 0, or one more than the position of an error's message. `clocks`
may be null. Else it has two rows, each with a word for the start and one for each call. Word 0
holds the last reading. In the first row a call gains its nanoseconds, and in the second it counts.

A run that needs entropy asks the system itself, so no caller has to supply or guard any.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.codegen.indices import Indices
from tilewright.codegen.instructions import (
    Bind,
    Copy,
    Draw,
    Instruction,
    Jump,
    Label,
    Launch,
    Place,
    Require,
    Scatter,
    Tensor,
)
from tilewright.codegen.kernel import Scratch, load_dims
from tilewright.codegen.linkage import ARENA_SLOT, SCRATCH_SLOT, Linkage
from tilewright.codegen.text import Function, Module, Value
from tilewright.ir import index as ix
from tilewright.ir.graph import tensor_type
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.streams import KEY_STEP, Stream

ENTROPY_SOURCE = "getentropy"  # of the C library; it keeps no state that a fork could copy
_NO_ENTROPY = "The system gives no random numbers. Allow the process the getrandom system call."
_MOST_SCRATCH = 1 << 50  # more bytes than any machine has; the cap keeps a size from overflowing


class Callee(NamedTuple):
    symbol: str
    scratch: Scratch
    device: str


class Entry:
    def __init__(
        self,
        module: Module,
        symbols: Sequence[Symbol],
        place: Callable[[Tensor], Place],
        suffix: str,
    ) -> None:
        names = ["pool", "slots", "tensors", "dims", "weights", "clocks"]
        params = ", ".join(f"ptr %{name}" for name in names)
        # Optimising the entry gains nothing, and its time grows faster than the number of calls.
        self._code = Function(module, f"i32 @tw_infer{suffix}({params}) noinline optnone")
        self._positions = {symbol: n for n, symbol in enumerate(symbols)}
        self._place = place
        self._labels: dict[Label, str] = {}
        self._statuses: dict[str, int] = {}
        self._launches = 0

    def emit(
        self,
        instructions: Sequence[Instruction],
        devices: Mapping[str, tuple[type[Linkage], int]],
        kernels: Sequence[Callee],
    ) -> list[str]:
        """Write the function, and return the messages of its errors.

        `devices` has the linkage of each device in use, and the bytes of its arena.
        """
        code = self._code
        launches = [each for each in instructions if isinstance(each, Launch)]
        most = max((len(c.inputs) + len(c.outputs) for c in launches), default=0)
        self._buffers = code.alloca(f"[{most} x ptr]")
        self._own_dims = code.alloca(f"[{len(self._positions)} x i64]")
        self._kernels = kernels
        self._linkages = {device: kind(code, self._status) for device, (kind, _) in devices.items()}
        self._host, self._arenas = self._linkages["cpu"], dict[str, str]()
        for device, (_, size) in devices.items():
            self._reserve(Place("slots", ARENA_SLOT, device), Value.of(size))
            self._arenas[device] = self._pointer(Place("slots", ARENA_SLOT, device))
            fixed = [k.scratch for k in kernels if k.device == device and not k.scratch.symbols]
            shared = max((ix.upper(each.shared) for each in fixed), default=0)
            own = max((ix.upper(each.per_thread) for each in fixed), default=0)
            self._reserve_scratch(shared, own, device)
        self._keys = self._first_keys([s.stream for s in instructions if isinstance(s, Draw)])
        _emit_clock(code.module, len(launches) + 1)
        code.do("call void @tw_clock(ptr %clocks, i64 0)")
        for instruction in instructions:
            self._instruction(instruction)
        code.finish("ret i32 0")
        return list(self._statuses)

    def _first_keys(self, streams: Sequence[Stream]) -> dict[Stream, str]:
        """Return the address of each stream's next key, which starts as the first of this run."""
        code, entropy = self._code, ""
        if any(stream.seed is None for stream in streams):
            word = code.alloca("i64")
            status = code.call("i32", ENTROPY_SOURCE, f"ptr {word}", "i64 8", pure=False)
            self._host.fail_if(f"icmp ne i32 {status}, 0", _NO_ENTROPY)
            entropy = code.fresh(f"load i64, ptr {word}")
        keys = {stream: code.alloca("i64") for stream in dict.fromkeys(streams)}
        for stream, at in keys.items():
            added = entropy if stream.seed is None else 0
            first = code.fresh(f"add {Value.of(stream.start, 'uint64')}, {added}")
            code.do(f"store i64 {first}, ptr {at}")
        return keys

    def _instruction(self, instruction: Instruction) -> None:
        code = self._code
        match instruction:
            case Launch():
                self._launch(instruction)
            case Copy(source, target, at):
                size, kept = tensor_type(source).nbytes, self._size(at)
                self._reserve(self._place(target), self._size(at + size), kept.name)
                end = code.element(self._pointer(target), "i8", kept.name)
                route = self._place(source).device, self._place(target).device
                # The device's own linkage makes any copy to or from it.
                linkage = self._linkages[route[route[0] == "cpu"]]
                linkage.copy(route, end, self._pointer(source), self._size(size))
            case Scatter():
                self._scatter(instruction)
            case Bind(symbol, value, error):
                if isinstance(value, Dim):
                    found = self._size(value).name
                else:
                    found = code.fresh(f"load i64, ptr {self._pointer(value)}")
                if error:
                    above = code.fresh(f"sub i64 {found}, {symbol.low}")
                    self._host.fail_if(f"icmp ugt i64 {above}, {symbol.high - symbol.low}", error)
                code.do(f"store i64 {found}, ptr {self._dim(symbol)}")
            case Draw(stream, target):
                self._reserve(self._place(target), self._size(tensor_type(target).nbytes))
                key = code.fresh(f"load i64, ptr {self._keys[stream]}")
                code.do(f"store i64 {key}, ptr {self._pointer(target)}")
                following = code.fresh(f"add {Value.of(KEY_STEP, 'uint64')}, {key}")
                code.do(f"store i64 {following}, ptr {self._keys[stream]}")
            case Require(non_negative, error):
                self._host.fail_if(f"icmp slt {self._size(non_negative)}, 0", error)
            case Label():
                code.label(self._label(instruction))
            case Jump(to, ix.Index() as size):
                test = code.fresh(f"icmp ne {self._size(size)}, 0")
                code.leave(test, f"br label %{self._label(to)}")
            case Jump(to, unless):
                assert not isinstance(unless, ix.Index)
                flag = code.fresh(f"load i8, ptr {self._pointer(unless)}") if unless else 0
                code.leave(code.fresh(f"icmp eq i8 {flag}, 0"), f"br label %{self._label(to)}")

    def _scatter(self, step: Scatter) -> None:
        code, kind = self._code, tensor_type(step.source)
        count, items = map(self._size, kind.shape[:2])
        size = self._size(replace(kind, shape=kind.shape[2:]).nbytes)
        source, target, starts = map(self._pointer, (step.source, step.target, step.starts))
        with code.count("0", items.name) as item, code.count("0", count.name) as row:

            def place(base: str, number: str) -> str:
                flat = code.fresh(f"add i64 {code.fresh(f'mul {items}, {number}')}, {item}")
                return code.element(base, "i8", code.fresh(f"mul {size}, {flat}"))

            start = code.fresh(f"load i64, ptr {code.element(starts, 'i64', item)}")
            there = place(target, code.fresh(f"add i64 {start}, {row}"))
            self._host.copy(("cpu", "cpu"), there, place(source, row), size)

    def _launch(self, call: Launch) -> None:
        code, (kernel, needs, device) = self._code, self._kernels[call.kernel]
        for tensor in call.outputs:
            place, kept = self._place(tensor), "0"
            if call.reused is not None and self._place(call.reused) == place:
                kept = self._size(tensor_type(call.reused).nbytes).name
            self._reserve(place, self._size(tensor_type(tensor).nbytes), kept)
        for n, pointer in enumerate(map(self._pointer, (*call.inputs, *call.outputs))):
            at = code.fresh(f"getelementptr ptr, ptr {self._buffers}, i64 {n}")
            code.do(f"store ptr {pointer}, ptr {at}")
        for n, symbol in enumerate(call.symbols):
            at = code.fresh(f"getelementptr i64, ptr {self._own_dims}, i64 {n}")
            code.do(f"store {self._size(symbol)}, ptr {at}")
        if call.symbols:
            self._reserve_scratch(*needs.at(call.symbols), device)
        args = self._buffers, self._own_dims, self._pointer(Place("slots", SCRATCH_SLOT, device))
        self._linkages[device].call(kernel, [f"ptr {arg}" for arg in args], call.error)
        self._launches += 1
        code.do(f"call void @tw_clock(ptr %clocks, i64 {self._launches})")
        code.label(f"after{self._launches}")  # LLVM is slow on one long block

    def _reserve_scratch(self, shared: Dim, per_thread: Dim, device: str) -> None:
        if shared != 0 or per_thread != 0:
            code, most = self._code, self._size(ix.minimum(per_thread, _MOST_SCRATCH)).name
            own = code.fresh(f"mul i64 {code.fresh('load i64, ptr %pool')}, {most}")
            size = Value(code.fresh(f"add {self._size(shared)}, {own}"), "int64")
            self._reserve(Place("slots", SCRATCH_SLOT, device), size)

    def _label(self, label: Label) -> str:
        return self._labels.setdefault(label, f"label{len(self._labels)}")

    def _status(self, error: str) -> int:
        return self._statuses.setdefault(error, len(self._statuses) + 1)

    def _dim(self, symbol: Symbol) -> str:
        return self._code.element("%dims", "i64", self._positions[symbol])

    def _size(self, size: Dim) -> Value:
        indices = Indices(self._code)
        for symbol in ix.leaves(size):
            now = self._code.fresh(f"load i64, ptr {self._dim(symbol)}")
            indices.bind(symbol, Value(now, "int64"))
        return indices.emit(size)

    def _pointer(self, tensor: Tensor | Place) -> str:
        place = tensor if isinstance(tensor, Place) else self._place(tensor)
        linkage = self._linkages[place.device]
        if place.region in ("tensors", "slots"):
            return self._code.fresh(f"load ptr, ptr {linkage.slot(place)}")
        base = self._arenas[place.device] if place.region == "arena" else linkage.weights()
        return self._code.fresh(f"getelementptr i8, ptr {base}, i64 {place.at}")

    def _reserve(self, place: Place, size: Value, kept: str = "0") -> None:
        if place.region in ("tensors", "slots"):
            self._linkages[place.device].reserve(place, size, f"i64 {kept}")


def _emit_clock(module: Module, row: int) -> None:
    code = Function(module, "internal void @tw_clock(ptr %clocks, i64 %number) noinline")
    time = code.alloca("[2 x i64]")
    with code.when(code.pure("icmp ne ptr %clocks, null")):
        code.call("i32", "clock_gettime", "i32 0", f"ptr {time}", pure=False)
        own = code.element("%clocks", "i64", "%number")
        places = time, code.element(time, "i64", 1), "%clocks", own
        seconds, rest, before, total = (code.fresh(f"load i64, ptr {at}") for at in places)
        now = code.pure(f"add i64 {code.pure(f'mul i64 {seconds}, 1000000000')}, {rest}")
        passed = code.pure(f"sub i64 {now}, {before}")
        code.do(f"store i64 {code.pure(f'add i64 {total}, {passed}')}, ptr {own}")
        code.do(f"store i64 {now}, ptr %clocks")
        counter = code.element(own, "i64", row)
        count = code.fresh(f"load i64, ptr {counter}")
        code.do(f"store i64 {code.pure(f'add i64 {count}, 1')}, ptr {counter}")
    code.finish("ret void")


def emit_shapes(
    module: Module, symbols: Sequence[Symbol], dims: Sequence[Dim], suffix: str
) -> None:
    """Emit `tw_shapes(dims, sizes)`, which writes the value of each of these dimensions."""
    code = Function(module, f"void @tw_shapes{suffix}(ptr %dims, ptr %sizes)")
    indices = load_dims(Indices(code), symbols, "%dims")
    for n, dim in enumerate(dims):
        code.do(f"store {indices.emit(dim)}, ptr {code.element('%sizes', 'i64', n)}")
    code.finish("ret void")

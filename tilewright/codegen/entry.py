"""The model's entry point, which makes all its kernel calls in one native call.

    status tw_infer(pool, slots, tensors, dims, weights, clocks)

`slots` is the context: the arena, scratch memory, the address of a GPU's queue, then tensors of
other sizes. That queue has slots for the GPU's memory in the same order. `tensors` has a
slot for each input and then each output. `dims` has the free dimensions, and room for the sizes
that the run finds. The status is 0, or one more than the position of an error's message. Unless
`clocks` is null, its first word is spare and each later one gains the nanoseconds of one call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.codegen.indices import Indices
from tilewright.codegen.instructions import (
    Bind,
    Copy,
    Instruction,
    Jump,
    Label,
    Launch,
    Place,
    Require,
    Tensor,
)
from tilewright.codegen.kernel import Scratch, load_dims
from tilewright.codegen.ptx import SLOTS_AT, STATUS_AT, WEIGHTS_AT
from tilewright.codegen.text import Function, Module, Value
from tilewright.ir import index as ix
from tilewright.ir.graph import tensor_type
from tilewright.ir.index import Dim, Symbol

ROOM = "{ptr, i64}"
_ARENA, _SCRATCH, QUEUE_SLOT, FIRST_FREE_SLOT = range(4)
# Requests to a GPU's queue; those for copies by whether the source and the target are on it.
_WAIT, _COPIES = 0, {(False, True): 2, (True, False): 3, (True, True): 4}
NO_MEMORY = "There is not enough memory to run the model. Use smaller inputs."


class Callee(NamedTuple):
    symbol: str
    scratch: Scratch
    on_gpu: bool


class Entry:
    def __init__(
        self, module: Module, symbols: Sequence[Symbol], place: Callable[[Tensor], Place]
    ) -> None:
        names = ["pool", "slots", "tensors", "dims", "weights", "clocks"]
        params = ", ".join(f"ptr %{name}" for name in names)
        # Optimising this gains nothing, and takes time that grows faster than the number of calls.
        self._code = Function(module, f"i32 @tw_infer({params}) noinline optnone")
        self._positions = {symbol: n for n, symbol in enumerate(symbols)}
        self._place = place
        self._labels: dict[Label, str] = {}
        self._statuses: dict[str, int] = {}
        self._launches = 0

    def emit(
        self,
        instructions: Sequence[Instruction],
        arenas: Mapping[bool, int],
        kernels: Sequence[Callee],
    ) -> list[str]:
        """Writes the function, and returns the messages of its errors.

        `arenas` has the bytes of the host's, and under True those of the GPU's if it is used.
        """
        code = self._code
        launches = [each for each in instructions if isinstance(each, Launch)]
        most = max((len(c.inputs) + len(c.outputs) for c in launches), default=0)
        self._buffers = code.alloca(f"[{most} x ptr]")
        self._own_dims = code.alloca(f"[{len(self._positions)} x i64]")
        self._kernels = kernels
        self._queue = self._pointer(Place("slots", QUEUE_SLOT))
        self._arenas: dict[bool, str] = {}
        for on_gpu, size in arenas.items():
            self._reserve(Place("slots", _ARENA, on_gpu), Value.of(size))
            self._arenas[on_gpu] = self._pointer(Place("slots", _ARENA, on_gpu))
            fixed = [k.scratch for k in kernels if k.on_gpu == on_gpu and not k.scratch.symbols]
            shared = max((ix.upper(each.shared) for each in fixed), default=0)
            own = max((each.per_thread for each in fixed), default=0)
            self._reserve_scratch(shared, own, on_gpu)
        _emit_clock(code.module)
        code.do("call void @tw_clock(ptr %clocks, i64 0)")
        for instruction in instructions:
            self._instruction(instruction)
        code.finish("ret i32 0")
        return list(self._statuses)

    def _instruction(self, instruction: Instruction) -> None:
        code = self._code
        match instruction:
            case Launch():
                self._launch(instruction)
            case Copy(source, target, at):
                size, kept = tensor_type(source).nbytes, self._size(at)
                self._reserve(self._place(target), self._size(at + size), kept.name)
                end = code.element(self._pointer(target), "i8", kept.name)
                ends = f"ptr {end}", f"ptr {self._pointer(source)}"
                if request := _COPIES.get((self._place(source).on_gpu, self._place(target).on_gpu)):
                    addresses = (code.fresh(f"ptrtoint {each} to i64") for each in ends)
                    self._ask(request, *addresses, self._size(size).name)
                else:
                    code.call("void", "llvm.memcpy.p0.p0.i64", *ends, self._size(size), "i1 false")
            case Bind(symbol, value, error):
                if isinstance(value, Dim):
                    found = self._size(value).name
                else:
                    found = code.fresh(f"load i64, ptr {self._pointer(value)}")
                if error:
                    above = code.fresh(f"sub i64 {found}, {symbol.low}")
                    self._fail_if(f"icmp ugt i64 {above}, {symbol.high - symbol.low}", error)
                code.do(f"store i64 {found}, ptr {self._dim(symbol)}")
            case Require(non_negative, error):
                self._fail_if(f"icmp slt {self._size(non_negative)}, 0", error)
            case Label():
                code.label(self._label(instruction))
            case Jump(to, unless):
                flag = code.fresh(f"load i8, ptr {self._pointer(unless)}") if unless else 0
                code.leave(code.fresh(f"icmp eq i8 {flag}, 0"), f"br label %{self._label(to)}")

    def _launch(self, call: Launch) -> None:
        code, (kernel, needs, on_gpu) = self._code, self._kernels[call.kernel]
        for tensor in call.outputs:
            self._reserve(self._place(tensor), self._size(tensor_type(tensor).nbytes))
        for n, pointer in enumerate(map(self._pointer, (*call.inputs, *call.outputs))):
            at = code.fresh(f"getelementptr ptr, ptr {self._buffers}, i64 {n}")
            code.do(f"store ptr {pointer}, ptr {at}")
        for n, symbol in enumerate(call.symbols):
            at = code.fresh(f"getelementptr i64, ptr {self._own_dims}, i64 {n}")
            code.do(f"store {self._size(symbol)}, ptr {at}")
        if call.symbols:
            self._reserve_scratch(needs.shared_at(call.symbols), needs.per_thread, on_gpu)
        scratch = self._pointer(Place("slots", _SCRATCH, on_gpu))
        if on_gpu and call.error:  # it is found only when the host next waits for the GPU
            word = code.element(self._queue, "i64", STATUS_AT)
            code.do(f"store i64 {self._status(call.error)}, ptr {word}")
        args = self._queue if on_gpu else "%pool", self._buffers, self._own_dims, scratch
        status = code.call("i32", kernel, *(f"ptr {arg}" for arg in args), pure=False)
        if on_gpu:
            self._pass_on(status)
            with code.when(code.pure("icmp ne ptr %clocks, null")):
                self._ask(_WAIT, "0", "0", "0")
        elif call.error:
            self._fail_if(f"icmp ne i32 {status}, 0", call.error)
        self._launches += 1
        code.do(f"call void @tw_clock(ptr %clocks, i64 {self._launches})")
        code.label(f"after{self._launches}")  # LLVM is slow on one long block

    def _reserve_scratch(self, shared: Dim, per_thread: int, on_gpu: bool) -> None:
        if shared != 0 or per_thread:
            code, most = self._code, min(per_thread, 1 << 50)  # more than any machine has
            own = code.fresh(f"mul i64 {code.fresh('load i64, ptr %pool')}, {most}")
            size = Value(code.fresh(f"add {self._size(shared)}, {own}"), "int64")
            self._reserve(Place("slots", _SCRATCH, on_gpu), size)

    def _label(self, label: Label) -> str:
        return self._labels.setdefault(label, f"label{len(self._labels)}")

    def _fail_if(self, test: str, error: str) -> None:
        self._code.leave(self._code.fresh(test), f"ret i32 {self._status(error)}")

    def _status(self, error: str) -> int:
        return self._statuses.setdefault(error, len(self._statuses) + 1)

    def _ask(self, request: int, *words: str) -> None:
        args = f"ptr {self._queue}", *(f"i64 {word}" for word in (request, *words))
        self._pass_on(self._code.call("i32", "tw_queue_ask", *args, pure=False))

    def _pass_on(self, status: str) -> None:
        self._code.leave(self._code.fresh(f"icmp ne i32 {status}, 0"), f"ret i32 {status}")

    def _dim(self, symbol: Symbol) -> str:
        return self._code.element("%dims", "i64", self._positions[symbol])

    def _size(self, size: Dim) -> Value:
        indices = Indices(self._code)
        for symbol in ix.leaves(size):
            now = self._code.fresh(f"load i64, ptr {self._dim(symbol)}")
            indices.bind(symbol, Value(now, "int64"))
        return indices.emit(size)

    def _slot(self, place: Place) -> str:
        slots = f"%{place.region}"
        if place.on_gpu:
            slots = self._code.element(self._queue, "i64", SLOTS_AT)
        return self._code.fresh(f"getelementptr {ROOM}, ptr {slots}, i64 {place.at}")

    def _pointer(self, tensor: Tensor | Place) -> str:
        place = tensor if isinstance(tensor, Place) else self._place(tensor)
        if place.region in ("tensors", "slots"):
            return self._code.fresh(f"load ptr, ptr {self._slot(place)}")
        base = self._arenas[place.on_gpu] if place.region == "arena" else "%weights"
        if place.on_gpu and place.region == "weights":
            word = self._code.element(self._queue, "i64", WEIGHTS_AT)
            base = self._code.fresh(f"load ptr, ptr {word}")
        return self._code.fresh(f"getelementptr i8, ptr {base}, i64 {place.at}")

    def _reserve(self, place: Place, size: Value, kept: str = "0") -> None:
        if grow := {"slots": "tw_reserve", "tensors": "tw_supply"}.get(place.region):
            args = f"ptr {self._slot(place)}", size, f"i64 {kept}"
            if place.on_gpu:
                queue = f"ptr {self._queue}"
                self._pass_on(self._code.call("i32", "tw_queue_reserve", queue, *args, pure=False))
            else:
                done = self._code.call("i1", grow, *args, pure=False)
                self._fail_if(f"xor i1 {done}, true", NO_MEMORY)


def _emit_clock(module: Module) -> None:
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
    code.finish("ret void")


def emit_shapes(module: Module, symbols: Sequence[Symbol], dims: Sequence[Dim]) -> None:
    """`tw_shapes(dims, sizes)` writes the dimensions of all inputs and outputs, one by one."""
    code = Function(module, "void @tw_shapes(ptr %dims, ptr %sizes)")
    indices = load_dims(code, tuple(symbols), "%dims")
    for n, dim in enumerate(dims):
        code.do(f"store {indices.emit(dim)}, ptr {code.element('%sizes', 'i64', n)}")
    code.finish("ret void")

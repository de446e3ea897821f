"""A linkage is how a model's entry point reaches the memory and the kernels of one device."""

from collections.abc import Callable

from tilewright.codegen.instructions import Place
from tilewright.codegen.ptx import SLOTS_AT, STATUS_AT, WEIGHTS_AT
from tilewright.codegen.text import Function, Value

SLOT_TYPE = "{ptr, i64}"  # an address, and the bytes that it has room for
ARENA_SLOT, SCRATCH_SLOT, QUEUE_SLOT, FIRST_FREE_SLOT = range(4)
NO_MEMORY = "There is not enough memory to run the model. Use smaller inputs."
# Requests to a GPU's queue. A copy's request depends on its source and target devices.
_WAIT, _COPIES = 0, {("cpu", "cuda"): 2, ("cuda", "cpu"): 3, ("cuda", "cuda"): 4}


class Linkage:
    """The host's linkage uses memory and calls kernels directly. `status` numbers an error."""

    def __init__(self, code: Function, status: Callable[[str], int]) -> None:
        self._code, self._status = code, status

    def slot(self, place: Place) -> str:
        return self._code.fresh(f"getelementptr {SLOT_TYPE}, ptr %{place.region}, i64 {place.at}")

    def weights(self) -> str:
        return "%weights"

    def reserve(self, place: Place, size: Value, kept: str) -> None:
        """Make room in a slot, and keep its first `kept` bytes."""
        grow = "tw_reserve" if place.region == "slots" else "tw_supply"
        done = self._code.call("i1", grow, f"ptr {self.slot(place)}", size, kept, pure=False)
        self.fail_if(f"xor i1 {done}, true", NO_MEMORY)

    def copy(self, devices: tuple[str, str], target: str, source: str, size: Value) -> None:
        ends = f"ptr {target}", f"ptr {source}"
        self._code.call("void", "llvm.memcpy.p0.p0.i64", *ends, size, "i1 false")

    def call(self, kernel: str, args: list[str], error: str | None) -> None:
        status = self._code.call("i32", kernel, "ptr %pool", *args, pure=False)
        if error:
            self.fail_if(f"icmp ne i32 {status}, 0", error)

    def fail_if(self, test: str, error: str) -> None:
        self._code.leave(self._code.fresh(test), f"ret i32 {self._status(error)}")


class QueueLinkage(Linkage):
    """A GPU's linkage sends every request to its queue, which also has the slots of its memory."""

    def __init__(self, code: Function, status: Callable[[str], int]) -> None:
        super().__init__(code, status)
        self._queue = code.fresh(f"load ptr, ptr {super().slot(Place('slots', QUEUE_SLOT))}")

    def slot(self, place: Place) -> str:
        slots = self._word(SLOTS_AT)
        return self._code.fresh(f"getelementptr {SLOT_TYPE}, ptr {slots}, i64 {place.at}")

    def weights(self) -> str:
        return self._code.fresh(f"load ptr, ptr {self._word(WEIGHTS_AT)}")

    def reserve(self, place: Place, size: Value, kept: str) -> None:
        self._request("tw_queue_reserve", f"ptr {self.slot(place)}", str(size), kept)

    def copy(self, devices: tuple[str, str], target: str, source: str, size: Value) -> None:
        ends = (f"i64 {self._code.fresh(f'ptrtoint ptr {end} to i64')}" for end in (target, source))
        self._request("tw_queue_ask", f"i64 {_COPIES[devices]}", *ends, str(size))

    def call(self, kernel: str, args: list[str], error: str | None) -> None:
        if error:  # a failure is seen only when the host next waits for the GPU
            self._code.do(f"store i64 {self._status(error)}, ptr {self._word(STATUS_AT)}")
        self._request(kernel, *args)
        with self._code.when(self._code.pure("icmp ne ptr %clocks, null")):
            self._request("tw_queue_ask", f"i64 {_WAIT}", *["i64 0"] * 3)

    def _word(self, number: int) -> str:
        return self._code.element(self._queue, "i64", number)

    def _request(self, function: str, *args: str) -> None:
        status = self._code.call("i32", function, f"ptr {self._queue}", *args, pure=False)
        self._code.leave(self._code.fresh(f"icmp ne i32 {status}, 0"), f"ret i32 {status}")

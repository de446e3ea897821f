"""This module is the back end for NVIDIA GPUs."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.backend.interface import Backend, Call, DeviceMemory
from tilewright.backend.kernel import Kernel, Linked
from tilewright.base.target import Target, host
from tilewright.codegen.gpu_math import EXPANSIONS
from tilewright.codegen.kernel import Scratch
from tilewright.codegen.linkage import QUEUE_SLOT, QueueLinkage
from tilewright.codegen.ptx import emit_gpu_kernel
from tilewright.codegen.support import support_code
from tilewright.codegen.text import Module
from tilewright.database.records import Machine
from tilewright.errors import TilewrightError
from tilewright.ir import PrimFunc, expr
from tilewright.ir.loops import LoopFunc
from tilewright.ir.prim import Stage
from tilewright.ir.types import is_float
from tilewright.runtime.artifact import GpuInfo
from tilewright.runtime.cuda import UNTRIED, Memory, open_device
from tilewright.runtime.queue import Queue, Resident
from tilewright.schedule.gpu.plan import lower
from tilewright.schedule.gpu.rules import RULES

_ONLY_ON_THE_CPU = (expr.UNCOMMON_FUNCTIONS | {"rem"}) - EXPANSIONS.keys()
_EVENT_RESOLUTION = 1e-6  # seconds; a floor, so that no time comes out as 0


class CudaBackend(Backend):
    rules, linkage, is_synchronous = RULES, QueueLinkage, False
    caveat = UNTRIED
    lower = staticmethod(lower)

    def obstacle(self, func: PrimFunc) -> str | None:
        if not all(isinstance(stage, Stage) for stage in func.stages):
            return "a kernel that works in sequence, such as a sort or a scatter"
        for e in func.nodes:
            if isinstance(e, expr.Op) and is_float(e.dtype):
                precise = e.dtype == "float64" and e.name in expr.TRANSCENDENTAL - {"sqrt"}
                if precise or e.name in _ONLY_ON_THE_CPU:
                    return f"{e.name} of {e.dtype}"
        return None

    def emit(self, loops: LoopFunc, symbol: str) -> tuple[list[Module], Scratch]:
        own, device = Module(host()), Module(self.settings.target)
        return [own, device], emit_gpu_kernel(own, device, loops, symbol)

    def manifest_fields(self, kernels: Sequence[Kernel], memory: DeviceMemory) -> dict[str, Any]:
        code, checks = [k.device_code for k in kernels], any(k.may_fail for k in kernels)
        name, sizes, direct = self.settings.target.cpu, memory[:3], memory.direct
        return {"gpu": GpuInfo(name, code, *sizes, QUEUE_SLOT, checks, direct)}

    def attach(self) -> Target:
        """Return the target with this GPU's name, since records are kept for each model of GPU."""
        target = self.settings.target
        return replace(target, features=(open_device(target.cpu).label,))

    def runner(self, kernel: Kernel, call: Call) -> "_Runner":
        return _Runner(kernel, call, self.settings.target)

    @property
    def machine(self) -> Machine:
        return Machine(self.settings.target.cpu, " ".join(self.settings.target.features), 1)

    def serving(self, machines: Sequence[Machine]) -> list[Machine]:
        """Return the named GPU, or else every GPU of the architecture, the local model first."""
        own = self.machine
        alike = [m for m in machines if m.cpu == own.cpu and own.features in ("", m.features)]
        if len(alike) > 1:
            with contextlib.suppress(TilewrightError):
                alike.sort(key=lambda m: m.features not in self.attach().features)
        return alike


class _Runner:
    """A GPU's runner times a kernel's calls as one CUDA graph between two events."""

    def __init__(self, kernel: Kernel, call: Call, target: Target) -> None:
        arrays, outputs, dims, _ = call
        self._queue = Queue(Resident(target.cpu, [kernel.device_code], np.zeros(0, np.uint8)))
        self._linked = Linked(kernel, self._queue.address, support_code(host()))
        sizes = [*(array.nbytes for array in (*arrays, *outputs)), kernel.scratch.size(1, dims)]
        with self._queue.serving():
            self._memories = list(map(Memory, sizes))
        for position, array in enumerate((*arrays, *outputs)):
            self.write(position, array)
        *addresses, scratch = (memory.address for memory in self._memories)
        self._call, self.nbytes = self._linked.bind(addresses, dims, scratch), sum(sizes)
        self._outputs = [(a.copy(), addresses[n]) for n, a in enumerate(outputs, len(arrays))]

    def write(self, position: int, array: np.ndarray) -> None:
        dense, address = np.ascontiguousarray(array), self._memories[position].address
        with self._queue.serving():
            self._queue.stream.upload(address, dense.ctypes.data, dense.nbytes)

    def run(self) -> list[np.ndarray] | None:
        with self._queue.serving():
            failed = self._call() or self._queue.wait()
            for array, address in self._outputs:
                self._queue.stream.download(array.ctypes.data, address, array.nbytes)
        return None if failed else [array for array, _ in self._outputs]

    def time(self, repeats: int) -> float:
        with self._queue.serving():
            for _ in range(repeats):
                self._call()
            graph = self._queue.graph()
            return max(self._queue.stream.time(graph) if graph else 0, _EVENT_RESOLUTION) / repeats

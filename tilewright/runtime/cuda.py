"""Wraps NVIDIA's driver, through `cuda-bindings`. Every call to it is in this file."""

import contextlib
import functools
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import DeviceFault, TilewrightError

# Until `make gpu-check` has passed on a GPU.
UNTRIED = (
    "The CUDA target has never been timed, and its present code has run only on a simulator. "
    "Check a build's outputs against the CPU's."
)
DEFAULT_STREAM, PER_THREAD_STREAM = 1, 2  # handles that both the driver and DLPack reserve
_NO_GPU = "Use a machine with an NVIDIA GPU and its driver, or build with --target host."


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise TilewrightError(
            "Running on a GPU needs cuda-bindings. Install it: pip install 'tilewright[cuda]'"
        ) from error
    return driver


def _call(name: str, *args: object) -> Any:
    """Call the driver, check its status, and return its result if there is one."""
    status, *results = getattr(_driver(), name)(*args)
    if status == _driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise TilewrightError("The GPU is out of memory. Use smaller shapes, or free some of it.")
    if status:
        raise DeviceFault(
            f"The GPU failed with {status.name} in {name}. Restart the process. If it happens "
            "again with a current driver, this is a fault in Tilewright; please report it."
        )
    return results[0] if results else None


class Device:
    """Opens the first GPU that the process can see, in the context that PyTorch uses too."""

    def __init__(self) -> None:
        try:
            (status,) = _driver().cuInit(0)
        except (RuntimeError, OSError) as error:
            raise TilewrightError(f"There is no NVIDIA driver here. {_NO_GPU}") from error
        if status:
            raise TilewrightError(f"The driver finds no usable GPU ({status.name}). {_NO_GPU}")
        handle, attributes = _call("cuDeviceGet", 0), _driver().CUdevice_attribute
        self.name: str = _call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        major, minor = (
            _call("cuDeviceGetAttribute", attribute, handle)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: int = 10 * major + minor
        self._context = _call("cuDevicePrimaryCtxRetain", handle)

    @property
    def label(self) -> str:
        """Return the GPU's name in the form that records are keyed by."""
        return "-".join(re.findall("[a-z0-9]+", self.name.lower()))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the GPU's context current, which every other call to the driver needs."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _driver().cuCtxPopCurrent()


_device = functools.cache(Device)


def open_device(target: str) -> Device:
    """Return the GPU. Raise an error if it is older than the target, such as `sm_80`."""
    device = _device()
    if device.capability < int(target.removeprefix("sm_")):
        raise TilewrightError(
            f"The code is for cuda:{target}, and this GPU ({device.name}) is the older "
            f"sm_{device.capability}. Use an older --target, or a newer GPU."
        )
    return device


def current_device() -> contextlib.AbstractContextManager[None]:
    return _device().current()


def _owned(owner: object, release: str, handle: Any) -> Any:
    """Return a handle, and pass it to the driver's function `release` when its owner is gone."""
    weakref.finalize(owner, _release, release, handle).atexit = False
    return handle


def _release(name: str, handle: Any) -> None:
    with contextlib.suppress(TilewrightError), _device().current():  # it fails after a fault
        _call(name, handle)


class Memory:
    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(_owned(self, "cuMemFree", _call("cuMemAlloc", max(size, 1))))


class Function(NamedTuple):
    handle: Any
    shared_bytes: int  # the dynamic shared memory that a launch must ask for


class Code:
    """Loads PTX, which the driver compiles and keeps in a cache of its own on disk."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.launches: dict[int, Function] = {}
        limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for text in texts:
            image = np.frombuffer(bytearray(text.encode() + b"\0"), np.uint8)
            module = _owned(self, "cuModuleUnload", _call("cuModuleLoadData", image.ctypes.data))
            asked = dict(re.findall(r"(launch_[0-9a-f]+)_asks_(\d+)\[", text))
            for name, number in re.findall(r"\.entry (launch_(\w+))", text):
                handle = _call("cuModuleGetFunction", module, name.encode())
                if size := int(asked.get(name, 0)):
                    _call("cuFuncSetAttribute", handle, limit, size)
                self.launches[int(number, 16)] = Function(handle, size)


class Graph:
    """Chains launches, each given by its function, blocks, threads and words of arguments.

    It is built node by node. Capturing a stream would make other threads' waits for the GPU fail.
    """

    def __init__(self, launches: Iterable[tuple[Function, int, int, np.ndarray]]) -> None:
        graph, before = _call("cuGraphCreate", 0), list[Any]()
        try:
            for function, blocks, threads, words in launches:
                pointers = words.ctypes.data + 8 * np.arange(words.size, dtype=np.int64)
                node = _driver().CUDA_KERNEL_NODE_PARAMS()
                node.func, node.sharedMemBytes = function
                node.gridDimX, node.blockDimX = blocks, threads
                node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
                node.kernelParams = pointers.ctypes.data
                before = [_call("cuGraphAddKernelNode", graph, before, len(before), node)]
            self.handle = _owned(self, "cuGraphExecDestroy", _call("cuGraphInstantiate", graph, 0))
        finally:
            _call("cuGraphDestroy", graph)


class Event:
    """An event that happens when a stream has done all the work that it was given so far."""

    def __init__(self, stream: int) -> None:
        self.handle = _owned(self, "cuEventDestroy", _call("cuEventCreate", 0))
        _call("cuEventRecord", self.handle, stream)

    def hold_back(self, stream: int) -> None:
        """Make all later work of a stream wait for this event."""
        _call("cuStreamWaitEvent", stream, self.handle, 0)

    def has_happened(self) -> bool:
        return not _driver().cuEventQuery(self.handle)[0]


class Stream:
    def __init__(self) -> None:
        apart = int(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = int(_owned(self, "cuStreamDestroy", _call("cuStreamCreate", apart)))

    def wait(self) -> None:
        _call("cuStreamSynchronize", self.handle)

    def upload(self, target: int, source: int, size: int) -> None:
        """Copy to the GPU, and return once the host's memory is free to change."""
        if size:
            _call("cuMemcpyHtoDAsync", target, source, size, self.handle)
        self.wait()

    def download(self, target: int, source: int, size: int) -> None:
        if size:
            _call("cuMemcpyDtoHAsync", target, source, size, self.handle)
        self.wait()

    def copy(self, target: int, source: int, size: int) -> None:
        _call("cuMemcpyDtoDAsync", target, source, size, self.handle)

    def replay(self, graph: Graph) -> None:
        _call("cuGraphLaunch", graph.handle, self.handle)

    def time(self, graph: Graph) -> float:
        """Return the seconds of one replay, by the GPU's own clock."""
        start = Event(self.handle)
        self.replay(graph)
        end = Event(self.handle)
        _call("cuEventSynchronize", end.handle)
        return float(_call("cuEventElapsedTime", start.handle, end.handle)) / 1e3

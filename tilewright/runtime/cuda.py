"""NVIDIA's driver, through `cuda-bindings`. Every call to it is in this file."""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.errors import DeviceFault, TilewrightError

# Until `make gpu-check` has passed on a GPU.
UNTRIED = "The CUDA target passes its tests on an H100, but its speed has not been measured."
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
    """The bindings give a status, and then the result if there is one."""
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
    """The first GPU that the process can see. Its context is the one that PyTorch uses too."""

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
        """Its name, as records are keyed by it."""
        return "-".join(re.findall("[a-z0-9]+", self.name.lower()))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """All other calls are made within this."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _driver().cuCtxPopCurrent()


_device = functools.cache(Device)


def open_device(target: str) -> Device:
    """PTX for a target such as sm_80 runs on that GPU and on later ones."""
    device = _device()
    if device.capability < int(target.removeprefix("sm_")):
        raise TilewrightError(
            f"The code is for cuda:{target}, and this GPU ({device.name}) is the older "
            f"sm_{device.capability}. Use an older --target, or a newer GPU."
        )
    return device


def _owned(owner: object, release: str, handle: Any) -> Any:
    weakref.finalize(owner, _release, release, handle).atexit = False
    return handle


def _release(name: str, handle: Any) -> None:
    with contextlib.suppress(TilewrightError), _device().current():  # it fails after a fault
        _call(name, handle)


class Memory:
    def __init__(self, size: int) -> None:
        self.address = int(_owned(self, "cuMemFree", _call("cuMemAlloc", max(size, 1))))


class Code:
    """The driver compiles the PTX, and keeps the result in a cache of its own on disk."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.launches: dict[int, Any] = {}
        for text in texts:
            image = np.frombuffer(bytearray(text.encode() + b"\0"), np.uint8)
            module = _owned(self, "cuModuleUnload", _call("cuModuleLoadData", image.ctypes.data))
            for name, number in re.findall(r"\.entry (launch_(\w+))", text):
                self.launches[int(number, 16)] = _call("cuModuleGetFunction", module, name.encode())


class Graph:
    def __init__(self, recorded: Any) -> None:
        try:
            self.handle = _owned(
                self, "cuGraphExecDestroy", _call("cuGraphInstantiate", recorded, 0)
            )
        finally:
            _call("cuGraphDestroy", recorded)


class Stream:
    def __init__(self) -> None:
        apart = int(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._handle = _owned(self, "cuStreamDestroy", _call("cuStreamCreate", apart))
        self._events = [_owned(self, "cuEventDestroy", _call("cuEventCreate", 0)) for _ in range(2)]

    def wait(self) -> None:
        _call("cuStreamSynchronize", self._handle)

    def upload(self, target: int, source: int, size: int) -> None:
        """As `download`, it returns when the host's memory is free to change."""
        if size:
            _call("cuMemcpyHtoDAsync", target, source, size, self._handle)
        self.wait()

    def download(self, target: int, source: int, size: int) -> None:
        if size:
            _call("cuMemcpyDtoHAsync", target, source, size, self._handle)
        self.wait()

    def copy(self, target: int, source: int, size: int) -> None:
        _call("cuMemcpyDtoDAsync", target, source, size, self._handle)

    def launch(self, function: Any, blocks: int, threads: int, words: np.ndarray) -> None:
        pointers = words.ctypes.data + 8 * np.arange(words.size, dtype=np.int64)
        shape = blocks, 1, 1, threads, 1, 1
        _call("cuLaunchKernel", function, *shape, 0, self._handle, pointers.ctypes.data, 0)

    def record(self, launches: Callable[[], None]) -> Graph:
        """Relaxed, since the garbage collector may free another model's memory meanwhile."""
        mode = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call("cuStreamBeginCapture", self._handle, mode)
        try:
            launches()
        except BaseException:
            _driver().cuStreamEndCapture(self._handle)
            raise
        return Graph(_call("cuStreamEndCapture", self._handle))

    def replay(self, graph: Graph) -> None:
        _call("cuGraphLaunch", graph.handle, self._handle)

    def time(self, graph: Graph) -> float:
        """Seconds, by the GPU's own clock."""
        start, end = self._events
        _call("cuEventRecord", start, self._handle)
        self.replay(graph)
        _call("cuEventRecord", end, self._handle)
        _call("cuEventSynchronize", end)
        return float(_call("cuEventElapsedTime", start, end)) / 1e3

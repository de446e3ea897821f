"""The GPU that tests run on: the simulator, or under `make gpu-check` the real one."""

import ctypes
import functools
import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

from tests.programs import program
from tilewright.base.target import latest_gpu_target
from tilewright.runtime.cuda import open_device

IS_REAL = bool(os.environ.get("REAL_GPU"))
TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
_SOURCES = Path(__file__).with_name("simulator")
_BUILDS = Path(__file__).parents[2] / "build"


@functools.cache
def simulator():
    """Once it is loaded, it answers in this process to the driver's name."""
    text = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    library = _BUILDS / f"simulator-{hashlib.sha256(text).hexdigest()[:12]}" / "libcuda.so.1"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("lock")):
        if not library.exists():
            flags = "-std=c++20 -O2 -Wall -Werror -shared -fPIC -Wl,-soname,libcuda.so.1"
            files = "-I", TOOLKIT / "include", _SOURCES / "driver.cpp", "-o", library
            subprocess.run([program("g++"), *flags.split(), *files], check=True)
    loaded = ctypes.CDLL(str(library))
    loaded.simulated_tally.restype = ctypes.c_uint64
    return loaded


def tally(name):
    """Return one of the simulator's counts. A real GPU keeps none."""
    return 0 if IS_REAL else simulator().simulated_tally(name.encode())


def attach(monkeypatch):
    """For this process and its children. Gives the latest target that the GPU runs."""
    if not IS_REAL:
        monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(simulator()._name).parent), os.pathsep)
    return latest_gpu_target(open_device("sm_80").capability)

"""The CPU or GPU that code is built for, and the cores that this process may use.

Code uses the instructions of one level (such as x86-64-v3) and is only tuned for the named CPU,
so the features that a build needs are known exactly.
"""

import contextlib
import functools
import math
import os
import platform
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.errors import TilewrightError, nearest


@dataclass(frozen=True)
class _Level:
    arch: str
    cpu: str
    vector_bytes: int
    registers: int
    features: str
    members: str


_V2 = "sse2 cx16 popcnt sahf sse3 ssse3 sse4.1 sse4.2"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_LEVELS = (
    _Level(
        "x86_64", "x86-64-v4", 64, 32, _V4,
        "skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake "
        "sapphirerapids emeraldrapids graniterapids znver4 znver5",
    ),
    _Level(
        "x86_64", "x86-64-v3", 32, 16, _V3,
        "haswell broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake "
        "sierraforest znver1 znver2 znver3",
    ),
    _Level("x86_64", "x86-64-v2", 16, 16, _V2, "nehalem westmere sandybridge ivybridge goldmont"),
    _Level("x86_64", "x86-64", 16, 16, "sse2", ""),
    _Level(
        "aarch64", "generic", 16, 32, "neon",
        "neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 cortex-a53 cortex-a55 cortex-a72 "
        "cortex-a76 cortex-a78 cortex-x1 ampere1 apple-m1 apple-m2 apple-m3 apple-m4",
    ),
)  # fmt: skip
_NAMED = {name: level for level in _LEVELS for name in (level.cpu, *level.members.split())}
_CPUS = Path("/sys/devices/system/cpu")
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Target:
    arch: str
    cpu: str
    level: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    l2_bytes: int = 1 << 20
    l3_bytes: int = 32 << 20

    @property
    def triple(self) -> str:
        own = self.arch == _host_arch()
        return str(llvm.get_process_triple()) if own else f"{self.arch}-unknown-linux-gnu"


@dataclass(frozen=True)
class Gpu(Target):
    """`cpu` is its architecture, like sm_90. Once it is known, `features` has the GPU's name."""

    multiprocessors: int = 0  # of the largest GPU of the architecture
    block_threads: int = 512  # a block may have twice as many, but then too few registers
    block_registers: int = 1 << 16
    shared_bytes: int = 48 << 10  # that a block may have without asking the driver

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda"


_MULTIPROCESSORS = {"sm_80": 108, "sm_86": 84, "sm_89": 128, "sm_90": 132}
GPUS = {
    f"cuda:{name}": Gpu("nvptx64", name, name, (), 16, 255, multiprocessors=count)
    for name, count in _MULTIPROCESSORS.items()
}


def latest_gpu_target(capability: int) -> str:
    """That a GPU can run, as 90 stands for sm_90."""
    return max(name for name in GPUS if int(name.rpartition("_")[2]) <= capability)


def resolve_target(name: str = "host") -> Target:
    if name in ("host", host().cpu):
        return host()
    if name not in _NAMED:
        known = list(GPUS) if str(name).startswith(("cuda", "sm_")) else [*_NAMED, *GPUS]
        raise TilewrightError(
            f"There is no target {name!r}.{nearest(name, known)} "
            f"Use 'host' or one of: {', '.join(known)}."
        )
    return _target(_NAMED[name], name)


@functools.cache
def host() -> Target:
    for level in _LEVELS:
        if not missing_on_host(level.arch, tuple(level.features.split())):
            return _target(level, llvm.get_host_cpu_name(), **_cache_sizes())
    raise TilewrightError(f"{platform.machine()} CPUs are not supported. Use x86-64 or AArch64.")


def missing_on_host(arch: str, features: tuple[str, ...]) -> list[str]:
    """What this machine lacks to run code that needs these features."""
    if arch != _host_arch():
        return [arch]
    if arch == "aarch64":
        return []  # NEON is part of the architecture
    present = llvm.get_host_cpu_features()
    return [feature for feature in features if not present.get(feature)]


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return usable_cores()
    if not isinstance(threads, Integral) or not 1 <= threads <= _MOST_THREADS:
        raise TilewrightError(f"threads is {threads!r}. Give a number from 1 to {_MOST_THREADS}.")
    return int(threads)


def usable_cores() -> int:
    """Physical cores within this process's affinity and its cgroup's quota."""
    return max(1, math.floor(min(len(own_cores()), _cpu_quota())))


def own_cores() -> list[set[int]]:
    """The CPUs within this process's affinity, by physical core."""
    if not hasattr(os, "sched_getaffinity"):
        return [{n} for n in range(os.cpu_count() or 1)]
    cores: dict[str | int, set[int]] = {}
    for n in sorted(os.sched_getaffinity(0)):
        core = _read(_CPUS / f"cpu{n}/topology/thread_siblings_list") or n
        cores.setdefault(core, set()).add(n)
    return list(cores.values())


def _cpu_quota(root: Path = Path("/sys/fs/cgroup")) -> float:
    own = root / _read(Path("/proc/self/cgroup")).rpartition("0::/")[2]
    limits = [_read(folder / "cpu.max").split() for folder in (own, *own.parents)]
    limits.append([_read(root / f"cpu/cpu.cfs_{part}_us") for part in ("quota", "period")])
    quotas = (int(pair[0]) / int(pair[1]) for pair in limits if pair and pair[0].isdigit())
    return min(quotas, default=math.inf)


def _target(level: _Level, cpu: str, **caches: int) -> Target:
    features = tuple(level.features.split())
    return Target(
        level.arch, cpu, level.cpu, features, level.vector_bytes, level.registers, **caches
    )


def _host_arch() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for cache in _CPUS.glob("cpu0/cache/index*"):
        level, size = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if level in ("2", "3") and size.isdigit():
            sizes[f"l{level}_bytes"] = int(size) << 10
    return sizes


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""

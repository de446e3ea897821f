"""Reads from Linux the sizes of the caches, and the cores that this process may use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path

from tilewright.errors import TilewrightError

_CPUS = Path("/sys/devices/system/cpu")
# A line of mountinfo: the root within the hierarchy, the mount point, the kind and its options.
_CGROUP_MOUNT = re.compile(r"(?m)^\d+ \d+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$")
MOST_THREADS = 1024  # a larger number is taken for a mistake


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return usable_cores()
    if not isinstance(threads, Integral) or not 1 <= threads <= MOST_THREADS:
        raise TilewrightError(f"threads is {threads!r}. Give a number from 1 to {MOST_THREADS}.")
    return int(threads)


def usable_cores() -> int:
    """Count the physical cores within this process's affinity and its cgroup's quota."""
    return max(1, math.floor(min(len(own_cores()), _cpu_quota())))


def own_cores() -> list[set[int]]:
    """Return the CPUs within this process's affinity, by physical core."""
    cores: dict[str | int, set[int]] = {}
    for n in sorted(os.sched_getaffinity(0)):
        core = _read(_CPUS / f"cpu{n}/topology/thread_siblings_list") or n
        cores.setdefault(core, set()).add(n)
    return list(cores.values())


def _cpu_quota(proc: Path = Path("/proc/self")) -> float:
    """Return the CPUs' worth of time that the tightest cgroup round this process allows."""
    limits = (
        _read(folder / "cpu.max").split()  # version 2
        or [_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        for folder in _cgroups(proc)
    )
    quotas = (int(pair[0]) / int(pair[1]) for pair in limits if all(map(str.isdigit, pair)))
    return min(quotas, default=math.inf)


def _cgroups(proc: Path) -> Iterator[Path]:
    """Yield the folders of the cgroups that control this process's CPU time, ancestors included."""
    own: dict[str, Path] = {}  # by controller, which is empty in version 2
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):(.*)$", _read(proc / "cgroup")):
        own |= dict.fromkeys(controllers.split(","), Path(path))
    for *places, kind, options in _CGROUP_MOUNT.findall(_read(proc / "mountinfo")):
        root, mount = (Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), p)) for p in places)
        path = own.get("" if kind == "cgroup2" else "cpu")
        if path and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container's mount holds only what is beneath `root`, and may not show the way there.
            is_shown = path.is_relative_to(root) and ".." not in path.parts
            inner = path.relative_to(root) if is_shown else Path()
            yield from (mount / folder for folder in (inner, *inner.parents))


def cache_sizes() -> dict[str, int]:
    sizes = {}
    for cache in _CPUS.glob("cpu0/cache/index*"):
        level, size = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if level in ("2", "3") and size.isdigit():
            sizes[f"l{level}_bytes"] = int(size) << 10
    return sizes


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""

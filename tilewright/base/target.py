"""Describes the CPU or GPU that code is built for.

Code needs the instructions of one level (such as x86-64-v3), so the features that a build needs
are known exactly. It is tuned for the named CPU, and uses that CPU's extensions where it finds
them. A CPU's name stands for its usual level. With another, as when a hypervisor masks AVX-512,
the name is like `icelake-server@x86-64-v3`.
"""

import functools
import platform
from dataclasses import dataclass, replace
from typing import ClassVar

import llvmlite.binding as llvm

from tilewright.base.extensions import extensions_of, host_extensions
from tilewright.base.host import cache_sizes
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
# The members are all the CPUs of llvmlite's LLVM, since a host may report any. Even a 32-bit one
# can be a hypervisor's disguise.
_LEVELS = (
    _Level(
        "x86_64", "x86-64-v4", 64, 32, _V4,
        "skylake-avx512 skx cannonlake cascadelake cooperlake icelake-client icelake-server "
        "tigerlake rocketlake sapphirerapids emeraldrapids graniterapids graniterapids-d "
        "diamondrapids novalake znver4 znver5",
    ),
    _Level(
        "x86_64", "x86-64-v3", 32, 16, _V3,
        "haswell core-avx2 broadwell skylake alderlake raptorlake meteorlake arrowlake arrowlake-s "
        "lunarlake pantherlake wildcatlake gracemont sierraforest grandridge clearwaterforest "
        "knl knm bdver4 znver1 znver2 znver3",
    ),
    _Level(
        "x86_64", "x86-64-v2", 16, 16, _V2,
        "nehalem corei7 westmere sandybridge corei7-avx ivybridge core-avx-i silvermont slm "
        "goldmont goldmont-plus tremont btver2 bdver1 bdver2 bdver3",
    ),
    _Level(
        "x86_64", "x86-64", 16, 16, "sse2",
        "nocona core2 penryn bonnell atom k8 k8-sse3 opteron opteron-sse3 athlon64 athlon64-sse3 "
        "athlon-fx amdfam10 barcelona btver1 "
        "i386 i486 i586 i686 pentium pentium-mmx pentiumpro pentium2 pentium3 pentium3m pentium-m "
        "pentium4 pentium4m prescott yonah lakemont k6 k6-2 k6-3 geode athlon athlon-tbird "
        "athlon-4 athlon-xp athlon-mp c3 c3-2 winchip-c6 winchip2",
    ),
    _Level(
        "aarch64", "generic", 16, 32, "neon",
        "neoverse-e1 neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 "
        "neoverse-v3ae neoverse-512tvb c1-nano c1-pro c1-premium c1-ultra "
        "cortex-a34 cortex-a35 cortex-a53 cortex-a55 cortex-a57 cortex-a65 cortex-a65ae cortex-a72 "
        "cortex-a73 cortex-a75 cortex-a76 cortex-a76ae cortex-a77 cortex-a78 cortex-a78ae "
        "cortex-a78c cortex-a320 cortex-a510 cortex-a520 cortex-a520ae cortex-a710 cortex-a715 "
        "cortex-a720 cortex-a720ae cortex-a725 cortex-r82 cortex-r82ae cortex-x1 cortex-x1c "
        "cortex-x2 cortex-x3 cortex-x4 cortex-x925 ampere1 ampere1a ampere1b ampere1c "
        "cyclone apple-a7 apple-a8 apple-a9 apple-a10 apple-a11 apple-a12 apple-a13 apple-a14 "
        "apple-a15 apple-a16 apple-a17 apple-a18 apple-a19 apple-m1 apple-m2 apple-m3 apple-m4 "
        "apple-m5 apple-s4 apple-s5 apple-s6 apple-s7 apple-s8 apple-s9 apple-s10 "
        "a64fx fujitsu-monaka carmel grace gb10 olympus cobalt-100 exynos-m3 exynos-m4 exynos-m5 "
        "falkor kryo saphira oryon-1 thunderx thunderxt81 thunderxt83 thunderxt88 thunderx2t99 "
        "thunderx3t110 tsv110",
    ),
)  # fmt: skip
_NAMED = {name: level for level in _LEVELS for name in (level.cpu, *level.members.split())}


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
    extensions: tuple[str, ...] = ()

    device: ClassVar[str] = "cpu"
    index_bits: ClassVar[int] = 64  # the widest integers that it divides by itself
    aligns_vectors: ClassVar[bool] = False  # whether only an aligned vector moves at once

    @property
    def fma_rate(self) -> int:
        """Return the float32 multiply-adds in one cycle of a core, which starts two vectors."""
        return 2 * self.vector_bytes // 4

    @property
    def function_attributes(self) -> str:
        return f'"tune-cpu"="{self.cpu}" "probe-stack"="inline-asm"'

    @property
    def name(self) -> str:
        """Return the name that `--target` takes."""
        return target_name(self.cpu, " ".join(self.features))

    @property
    def triple(self) -> str:
        own = self.arch == _host_arch()
        return str(llvm.get_process_triple()) if own else f"{self.arch}-unknown-linux-gnu"


@dataclass(frozen=True)
class Gpu(Target):
    """Describes a GPU: `cpu` is its architecture, like sm_90, and `features` its name, if known."""

    multiprocessors: int = 0  # of the largest GPU of the architecture
    block_threads: int = 512  # a block may have twice as many, but then too few registers
    block_registers: int = 1 << 16
    shared_bytes: int = 48 << 10  # that a block may have without asking the driver
    most_shared_bytes: int = 99 << 10  # that it may ask for, also on the later GPUs that run it

    device, index_bits, aligns_vectors, function_attributes = "cuda", 32, True, ""
    fma_rate = 128  # of a multiprocessor

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda"


TENSOR_CORES = "mma.sync"
_MULTIPROCESSORS = {"sm_80": 108, "sm_86": 84, "sm_89": 128, "sm_90": 132}
GPUS = {
    f"cuda:{name}": Gpu(
        "nvptx64", name, name, (), 16, 255, extensions=(TENSOR_CORES,), multiprocessors=count
    )
    for name, count in _MULTIPROCESSORS.items()
}


def latest_gpu_target(capability: int) -> str:
    """Return the newest target that a GPU can run, given its capability, such as 90 for sm_90."""
    return max(name for name in GPUS if int(name.rpartition("_")[2]) <= capability)


def resolve_target(name: str = "host") -> Target:
    """Return the CPU target of a name. The name of the host's CPU gets the host's actual level."""
    own = host()
    if name in ("host", own.cpu, f"{own.cpu}@{own.level}"):
        # A level's name means no extensions, even if LLVM calls the host's CPU by that name.
        return replace(own, extensions=()) if name == own.level else own
    cpu, _, suffix = str(name).partition("@")
    if cpu not in _NAMED:
        known = list(GPUS) if cpu.startswith(("cuda", "sm_")) else [*_NAMED, *GPUS]
        raise TilewrightError(
            f"There is no target {name!r}.{nearest(cpu, known)} Use 'host', a CPU's name in LLVM "
            f"such as znver3, or one of: {', '.join([*_levels_of('generic'), *GPUS])}."
        )
    levels = _levels_of(cpu)
    if suffix and suffix not in levels:
        raise TilewrightError(
            f"There is no target {name!r}. After '{cpu}@', write one of: {', '.join(levels)}."
        )
    level = levels[suffix] if suffix else _NAMED[cpu]
    return _target(level, cpu, extensions_of(cpu, level.cpu))


def target_name(cpu: str, features: str, always_level: bool = False) -> str:
    """Return the name that `--target` takes for a CPU or GPU, as records describe it."""
    if f"cuda:{cpu}" in GPUS:
        return f"cuda:{cpu}"
    level = level_of(features)
    is_usual = cpu in _NAMED and level == _NAMED[cpu].cpu and not always_level
    return cpu if level is None or is_usual else f"{cpu}@{level}"


def level_of(features: str) -> str | None:
    """Return the highest level that these features include, whatever else is among them."""
    present = set(features.split())
    return next((each.cpu for each in _LEVELS if present.issuperset(each.features.split())), None)


def level_features(level: str) -> str:
    """Return the features that define a level. Databases hold this text, so it must not change."""
    return _NAMED[level].features


def _levels_of(cpu: str) -> dict[str, _Level]:
    """Return the levels that a CPU may have. LLVM's `generic` may be of either architecture."""
    return {each.cpu: each for each in _LEVELS if cpu == "generic" or each.arch == _NAMED[cpu].arch}


@functools.cache
def host() -> Target:
    for level in _LEVELS:
        if not missing_on_host(level.arch, tuple(level.features.split())):
            own = _target(level, llvm.get_host_cpu_name(), host_extensions(level.cpu))
            return replace(own, **cache_sizes())  # type: ignore[arg-type]
    raise TilewrightError(f"{platform.machine()} CPUs are not supported. Use x86-64 or AArch64.")


def missing_on_host(arch: str, features: tuple[str, ...]) -> list[str]:
    """Return what this machine lacks to run code that needs these features."""
    if arch != _host_arch():
        return [arch]
    if arch == "aarch64":
        return []  # NEON is part of the architecture
    present = llvm.get_host_cpu_features()
    return [feature for feature in features if not present.get(feature)]


def _target(level: _Level, cpu: str, extensions: tuple[str, ...]) -> Target:
    features, vectors = tuple(level.features.split()), (level.vector_bytes, level.registers)
    return Target(level.arch, cpu, level.cpu, features, *vectors, extensions=extensions)


def _host_arch() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)

"""Lists the CPU features beyond a level that a kernel may use, and finds those of this machine."""

import ctypes
import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

# Linux kills a process that touches a tile before this call has succeeded.
ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18
AT_HWCAP, AT_HWCAP2 = 16, 26


@dataclass(frozen=True)
class Extension:
    """Describes an extension: LLVM's name, the levels that it adds to, and the CPUs that have it.

    `bit` of `word` tells whether a CPU has it. On x86, `word` is a subleaf of CPUID leaf 7 and a
    register, from 0 for EAX. On Arm it is an entry of the auxiliary vector.
    """

    name: str
    levels: tuple[str, ...]
    word: tuple[int, ...]
    bit: int
    cpus: str

    @property
    def needs_permission(self) -> bool:
        return self.name.startswith("amx")


_V3, _V4, _ARM = ("x86-64-v3", "x86-64-v4"), ("x86-64-v4",), ("generic",)
_GRANITE = "graniterapids graniterapids-d diamondrapids"
_SAPPHIRE = f"sapphirerapids emeraldrapids {_GRANITE}"
_COOPER = f"cooperlake novalake znver4 znver5 {_SAPPHIRE}"
_ARMV86 = (
    "neoverse-v1 neoverse-v2 neoverse-v3 neoverse-v3ae neoverse-n2 neoverse-n3 neoverse-512tvb "
    "grace gb10 olympus cobalt-100 fujitsu-monaka oryon-1 ampere1 ampere1a ampere1b ampere1c "
    "cortex-a320 cortex-a510 cortex-a520 cortex-a520ae cortex-a710 cortex-a715 cortex-a720 "
    "cortex-a720ae cortex-a725 cortex-x2 cortex-x3 cortex-x4 cortex-x925 c1-nano c1-pro "
    "c1-premium c1-ultra apple-a15 apple-a16 apple-a17 apple-a18 apple-a19 apple-m2 apple-m3 "
    "apple-m4 apple-m5 apple-s9 apple-s10"
)
_LISTED = (
    Extension(
        "avx512vnni", _V4, (0, 2), 11,
        f"cascadelake icelake-client icelake-server tigerlake rocketlake {_COOPER}",
    ),
    Extension(
        "avxvnni", _V3, (1, 0), 4,
        "alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake wildcatlake "
        f"gracemont sierraforest grandridge clearwaterforest novalake znver5 {_SAPPHIRE}",
    ),
    Extension("avx512bf16", _V4, (1, 0), 5, _COOPER),
    Extension("amx-int8", _V4, (0, 3), 25, _SAPPHIRE),
    Extension("amx-bf16", _V4, (0, 3), 22, _SAPPHIRE),
    Extension("amx-fp16", _V4, (1, 0), 21, _GRANITE),
    Extension(
        "dotprod", _ARM, (AT_HWCAP,), 20,
        "neoverse-e1 neoverse-n1 cortex-a55 cortex-a65 cortex-a65ae cortex-a75 cortex-a76 "
        "cortex-a76ae cortex-a77 cortex-a78 cortex-a78ae cortex-a78c cortex-x1 cortex-x1c "
        "cortex-r82 cortex-r82ae saphira apple-s6 apple-s7 apple-s8 "
        f"apple-a13 apple-a14 apple-m1 exynos-m4 exynos-m5 tsv110 {_ARMV86}",
    ),
    Extension("i8mm", _ARM, (AT_HWCAP2,), 13, _ARMV86),
    Extension("bf16", _ARM, (AT_HWCAP2,), 14, _ARMV86),
)  # fmt: skip
EXTENSIONS = {extension.name: extension for extension in _LISTED}


def extensions_of(cpu: str, level: str) -> tuple[str, ...]:
    """Return the extensions of a named CPU at some level. A level's own name has none."""
    return tuple(e.name for e in _LISTED if level in e.levels and cpu in e.cpus.split())


@functools.cache
def host_extensions(level: str) -> tuple[str, ...]:
    """Return the extensions that this process may use, given its CPU's level."""
    return tuple(e.name for e in _LISTED if level in e.levels and _is_usable(e))


def _is_usable(extension: Extension) -> bool:
    if extension.levels != _ARM:
        is_present = bool(llvm.get_host_cpu_features().get(extension.name))
        return is_present and (not extension.needs_permission or request_tiles())
    # LLVM does not read these features on Arm.
    return bool(ctypes.CDLL(None).getauxval(*extension.word) >> extension.bit & 1)


def request_tiles() -> bool:
    """Ask the operating system to let this process use AMX, and return whether it agrees."""
    words = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))
    return not ctypes.CDLL(None).syscall(*words)


def flag_of(extension: str) -> str:
    """Return the symbol of the byte that a loader sets if a model may use this extension."""
    return f"tw_has_{extension.replace('-', '_')}"


def portable_warning(cpu: str, extension: str) -> str:
    return (
        f"The model was built for {cpu}, and this machine does not offer {extension}, so some "
        "kernels run in a much slower portable form. Build it here, or with this CPU's --target."
    )

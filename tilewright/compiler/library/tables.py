"""Writes the C definitions that describe a built model to `c/net.c`."""

import math
import re
from collections.abc import Iterable, Sequence

from tilewright.base.extensions import EXTENSIONS, flag_of, portable_warning
from tilewright.ir.types import itemsize
from tilewright.runtime.artifact import CacheInfo, Manifest, TensorInfo
from tilewright.runtime.choice import CPU_NUMBERS, choices

# The features that every C compiler can test for. A CPU that has them has the rest of their level.
_TESTED_FEATURES = re.compile(r"popcnt|s?sse.*|avx.*|bmi.*|fma")


def tables(manifests: Sequence[Manifest], prefix: str) -> str:
    """Return the definitions for a model, given its manifest for each target."""
    first = manifests[0]
    ends, free = [*first.inputs, *first.outputs], list(first.dims)

    def dim(size: int | str) -> str:
        if isinstance(size, int):
            return _braced(['""', size, size])
        return _braced([_string(size), *first.dims.get(size, (0, "INT64_MAX"))])

    def info(end: TensorInfo) -> str:
        names = _string(end.name), _string(end.dtype)
        sizes = itemsize(end.dtype), len(end.shape)
        return _braced([*names, *sizes, _braced(map(dim, end.shape))])

    def cache(own: CacheInfo) -> str:
        length, others = own.shape[own.axis], own.shape[: own.axis] + own.shape[own.axis + 1 :]
        fixed = math.prod((n for n in others if isinstance(n, int)), start=itemsize(own.dtype))
        dims = _braced([*(free.index(n) for n in others if isinstance(n, str)), -1])
        return _braced([fixed, list(first.lengths).index(str(length)), dims])

    positions = (
        _braced(free.index(size) if size in first.dims else -1 for size in end.shape)
        for end in ends
    )
    unforeseen = (int(n - len(first.inputs) in first.unforeseen) for n in range(len(ends)))
    lengths = (_braced([free.index(n), *first.dims[n], room]) for n, room in first.lengths.items())
    flags = sorted({flag_of(name) for manifest in manifests for name in manifest.extensions})
    offers = (
        _braced([f"&target{manifests[n].suffix}_", int(needs_extensions), _string(number)])
        for n, needs_extensions, needs_name in choices(manifests)
        for number in (CPU_NUMBERS[manifests[n].cpu].split() if needs_name else [""])
    )
    return f"""
#define MOST_THREADS {first.most_threads}
#define SLOTS {max(manifest.slots for manifest in manifests)}
#define DIMS {len(free) + max(len(manifest.found) for manifest in manifests)}
#define CARRIED {len(first.carried)}
#define CACHES {len(first.caches)}
#define LENGTHS {len(first.lengths)}
#define LARGE_SECTION {_string('"al"' if first.arch == "x86_64" else '"a"')}
static const {prefix}_info infos[] = {_braced(map(info, ends))};
static const int free_dim[][{prefix.upper()}_MAX_RANK] = {_braced(positions)};
static const int64_t steps[] = {_braced(first.steps.get(name, 1) for name in free)};
static const char unforeseen[] = {_braced(unforeseen)};
static const char is_set_once[] = {_braced(int(info.is_set_once) for info in first.carried)};
static const cache caches[] = {_braced([*map(cache, first.caches), "{0}"])};
static const length lengths[] = {_braced([*lengths, "{0}"])};
{"".join(f"extern char {flag};" for flag in flags)}
{"".join(map(_target_tables, manifests))}
static const choice choices[] = {_braced([*offers, "{0}"])};
"""


def _target_tables(manifest: Manifest) -> str:
    def lacks(feature: str) -> str:
        problem = (
            f"The model was built for {manifest.cpu}, and this CPU lacks {feature}. "
            "Build it with another --target."
        )
        return f'if (!__builtin_cpu_supports("{feature}")) return {_string(problem)};'

    def extension(name: str) -> str:
        row, warning = EXTENSIONS[name], _string(portable_warning(manifest.cpu, name))
        place = _braced(row.word), row.bit, int(row.needs_permission)
        return _braced([f"&{flag_of(name)}", *place, warning])

    own, tests = manifest.suffix, map(lacks, filter(_TESTED_FEATURES.fullmatch, manifest.features))
    lows = [low // manifest.steps.get(name, 1) for name, (low, _) in manifest.dims.items()]
    return f"""
infer_function tw_infer{own};
shapes_function tw_shapes{own};
static const char *lacking{own}(void) {{
    {"__builtin_cpu_init();" * (manifest.arch == "x86_64")} {" ".join(tests)} return NULL;
}}
static const int64_t first_dims{own}[DIMS + 1] = {_braced(lows + manifest.found)};
static const char *const errors{own}[] = {_braced(map(_string, manifest.errors))};
static const extension extensions{own}[] = {_braced([*map(extension, manifest.extensions), "{0}"])};
static const target target{own}_ = {{
    lacking{own}, extensions{own}, tw_infer{own}, tw_shapes{own}, first_dims{own}, errors{own}
}};
"""


def _string(text: str) -> str:
    data = text.encode(errors="replace")
    plain = (chr(b) if re.match(rb"[\w ,.:']", bytes([b])) else f"\\{b:03o}" for b in data)
    return f'"{"".join(plain)}"'


def _braced(items: Iterable[object]) -> str:
    """Return a C initialiser. An empty one holds a 0, since C has no empty arrays."""
    return f"{{{', '.join(map(str, items)) or 0}}}"

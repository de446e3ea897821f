"""Writes the C definitions that describe a built model to `c/net.c`."""

import re
from collections.abc import Iterable, Sequence

from tilewright.base.extensions import EXTENSIONS, flag_of, portable_warning
from tilewright.ir.types import itemsize
from tilewright.runtime.artifact import Manifest, MergedInfo, StateInfo, TensorInfo
from tilewright.runtime.caches import as_stored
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

    positions = (
        _braced(free.index(size) if size in first.dims else -1 for size in end.shape)
        for end in ends
    )
    unforeseen = (int(n - len(first.inputs) in first.unforeseen) for n in range(len(ends)))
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
#define LARGE_SECTION {_string('"al"' if first.arch == "x86_64" else '"a"')}
static const {prefix}_info infos[] = {_braced(map(info, ends))};
static const int free_dim[][{prefix.upper()}_MAX_RANK] = {_braced(positions)};
static const int64_t steps[] = {_braced(first.steps.get(name, 1) for name in free)};
static const char unforeseen[] = {_braced(unforeseen)};
{_state_tables(first)}
{"".join(f"extern char {flag};" for flag in flags)}
{"".join(map(_target_tables, manifests))}
static const choice choices[] = {_braced([*offers, "{0}"])};
"""


def _state_tables(manifest: Manifest) -> str:
    free, merged = list(manifest.dims), manifest.merged or MergedInfo("", False, [], [], [], [], {})
    names, batch = [info.name for info in manifest.inputs], manifest.batch
    fewest, most = manifest.dims[batch] if isinstance(batch, str) else (batch or 1, batch or 1)

    def size(dim: int | str) -> int:
        return dim if isinstance(dim, int) else -1 - free.index(dim)

    def cache(info: StateInfo) -> str:
        is_growing = info.shape[0] in manifest.lengths
        length = list(manifest.lengths).index(str(info.shape[0])) if is_growing else -1
        shape = itemsize(info.dtype), len(info.shape), _braced(map(size, info.shape))
        return _braced([*shape, length, _axis(info), int(info.role == "lengths")])

    def length(name: str) -> str:
        is_scattered = any(x.is_scattered and x.shape[x.axis] == name for x in manifest.caches)
        sizes = *manifest.dims[name], manifest.lengths[name]
        return _braced([free.index(name), *sizes, int(is_scattered)])

    caches = [*map(as_stored, manifest.caches), *merged.shared]
    firsts = (_braced([free.index(name), size(n)]) for name, n in merged.first_sizes.items())
    return f"""
#define CARRIED {len(manifest.carried)}
#define CACHES {len(manifest.caches)}
#define SHARED {len(merged.shared)}
#define LENGTHS {len(manifest.lengths)}
#define HAS_BATCH {int(batch is not None)}
#define BATCH ({size(batch or 1)})
#define FEWEST_ITEMS {fewest}
#define MOST_ITEMS {most}
#define FLAG ({names.index(merged.flag) if manifest.merged else -1})
#define FLAG_LATER {int(merged.flag_later)}
#define ENCODED {len(merged.encoded)}
static const char is_set_once[] = {_braced(int(info.is_set_once) for info in manifest.carried)};
static const int batch_axes[] = {_braced(map(_axis, manifest.carried))};
static const cache caches[] = {_braced([*map(cache, caches), "{0}"])};
static const length lengths[] = {_braced([*map(length, manifest.lengths), "{0}"])};
static const first_size first_sizes[] = {_braced([*firsts, "{-1, 0}"])};
static const char unread_first[] = {_braced(int(n in merged.unread_first) for n in names)};
static const char unread_later[] = {_braced(int(n in merged.unread_later) for n in names)};
static const int encoded[] = {_braced(map(names.index, merged.encoded))};
"""


def _axis(info: StateInfo) -> int:
    return -1 if info.batch_axis is None else info.batch_axis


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

"""A built model as a shared library and its header. The system's C compiler does the linking."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from tilewright.errors import TilewrightError
from tilewright.files import replacing
from tilewright.ir.types import itemsize
from tilewright.runtime.artifact import Artifact, Manifest, TensorInfo
from tilewright.target import host

_FUNCTIONS = ("create", "destroy", "error", "input", "input_count", "output", "output_count", "run")
# Those that every compiler can ask about. The rest of a level comes with them.
_TESTED_FEATURES = re.compile(r"popcnt|s?sse.*|avx.*|bmi.*|fma")
_LEAST_MAX_RANK = 8


def header_of(library: Path) -> Path:
    return library.with_name(library.name.partition(".so")[0] + ".h")


class Linker:
    """Made before the build, so that a bad name or a missing linker costs no time."""

    def __init__(self, library: Path, arch: str) -> None:
        self._library = library
        named = re.fullmatch(r"(?:lib)?([A-Za-z][\w.+-]*?)\.so[.\d]*", library.name, re.ASCII)
        if not named:
            raise TilewrightError(
                f"{library.name!r} gives no name for the library's symbols. Call it like libnet.so."
            )
        self._prefix = re.sub(r"\W", "_", named[1])
        self._command = _find_compiler(arch)

    def write(self, artifact: Artifact) -> None:
        if artifact.manifest.gpu:
            raise TilewrightError(
                "A C library cannot drive a GPU. Write a .tw file, or build for a CPU."
            )
        header = self._header(artifact.manifest)
        exports = " ".join(f"{self._prefix}_{name};" for name in _FUNCTIONS)
        objects = {f"{n}.o": code for n, code in enumerate(artifact.objects)}
        files: dict[str, bytes | memoryview] = {
            **objects,
            "weights.bin": artifact.weights.data,
            "net.h": header.encode(),
            "net.c": self._source("net.c").encode(),
            "model.inc": _tables(artifact.manifest, self._prefix).encode(),
            "exports": f"{{ global: {exports} local: *; }};".encode(),
        }
        with (
            replacing(self._library) as library,
            replacing(header_of(self._library)) as header_file,
            tempfile.TemporaryDirectory() as folder,
        ):
            for name, contents in files.items():
                Path(folder, name).write_bytes(contents)
            with self._link(Path(folder), list(objects)).open("rb") as linked:
                shutil.copyfileobj(linked, library)
            header_file.write(files["net.h"])

    def _link(self, folder: Path, objects: list[str]) -> Path:
        linking = f"-Wl,--version-script=exports,-z,defs,-soname,{self._library.name}"
        flags = ["-O2", "-fPIC", "-shared", linking, "-o", "linked", "net.c"]
        done = subprocess.run(
            [*self._command, *flags, *objects, "-pthread", "-lm"],
            cwd=folder,
            capture_output=True,
        )
        if done.returncode:
            raise TilewrightError(
                f"The linker, run through {shlex.join(self._command)}, failed:\n"
                f"{done.stderr.decode(errors='replace')[-2000:].strip()}\n"
                "Set $CC to a C compiler for the target's Linux, with its libc installed."
            )
        return folder / "linked"

    def _source(self, name: str) -> str:
        text = resources.files(__package__).joinpath("c", name).read_text()
        prefixes = {"net_": f"{self._prefix}_", "NET_": f"{self._prefix.upper()}_"}
        return re.sub(r"\b(net|NET)_", lambda found: prefixes[found[0]], text)

    def _header(self, manifest: Manifest) -> str:
        ends = {"input": manifest.inputs, "output": manifest.outputs}
        lines = [f"For {manifest.cpu} ({manifest.arch}), on {manifest.threads} thread(s)."]
        lines += [
            f"{kind} {n}: {info.name}, {info.dtype} [{', '.join(map(str, info.shape))}]"
            for kind, infos in ends.items()
            for n, info in enumerate(infos)
        ]
        ranks = (len(info.shape) for infos in ends.values() for info in infos)
        blanks = {
            "SUMMARY": "\n".join(f" * {_commented(line)}" for line in lines),
            "INPUT_COUNT": len(manifest.inputs),
            "OUTPUT_COUNT": len(manifest.outputs),
            "MAX_RANK": max(_LEAST_MAX_RANK, *ranks),
        }
        pattern = rf"\b({'|'.join(blanks)})$"
        return re.sub(pattern, lambda m: str(blanks[m[0]]), self._source("net.h"), flags=re.M)


def _find_compiler(arch: str) -> list[str]:
    cross = f"{arch}-linux-gnu-gcc"
    usual = ["cc", "gcc", "clang"] if arch == host().arch else [cross]
    said = shlex.split(os.environ.get("CC", ""))
    for program, *flags in [said] if said else ([name] for name in usual):
        if found := shutil.which(program):
            return [str(Path(found).absolute()), *flags]
    raise TilewrightError(
        f"--emit so needs a linker, which it runs through a C compiler, and this machine has no "
        f"{' or '.join(said[:1] or usual)}. Install one, or name it in $CC. A .tw file needs none."
    )


def _commented(text: str) -> str:
    """Text that can neither end a comment nor start one."""
    return re.sub(r"[^\w ,.:()\[\]+/*-]|(?<=\*)/|(?<=/)\*", "_", text, flags=re.ASCII)


def _string(text: str) -> str:
    data = text.encode(errors="replace")
    plain = (chr(b) if re.match(rb"[\w ,.:']", bytes([b])) else f"\\{b:03o}" for b in data)
    return f'"{"".join(plain)}"'


def _braced(items: Iterable[object]) -> str:
    """C has no empty arrays."""
    return f"{{{', '.join(map(str, items)) or 0}}}"


def _tables(manifest: Manifest, prefix: str) -> str:
    """What `net.c` knows of the model."""
    ends, free = [*manifest.inputs, *manifest.outputs], list(manifest.dims)

    def dim(size: int | str) -> str:
        if isinstance(size, int):
            return _braced(['""', size, size])
        return _braced([_string(size), *manifest.dims.get(size, (0, "INT64_MAX"))])

    def info(end: TensorInfo) -> str:
        names = _string(end.name), _string(end.dtype)
        sizes = itemsize(end.dtype), len(end.shape)
        return _braced([*names, *sizes, _braced(map(dim, end.shape))])

    def lacks(feature: str) -> str:
        problem = (
            f"The model was built for {manifest.cpu}, and this CPU lacks {feature}. "
            "Build it with another --target."
        )
        return f'if (!__builtin_cpu_supports("{feature}")) return {_string(problem)};'

    positions = (
        _braced(free.index(size) if size in manifest.dims else -1 for size in end.shape)
        for end in ends
    )
    first = len(manifest.inputs)
    unforeseen = (int(n - first in manifest.unforeseen) for n in range(len(ends)))
    is_x86 = manifest.arch == "x86_64"
    tests = map(lacks, filter(_TESTED_FEATURES.fullmatch, manifest.features))
    return f"""
#define THREADS {manifest.threads}
#define SLOTS {manifest.slots}
#define DIMS {len(free) + len(manifest.found)}
#define LARGE_SECTION {_string('"al"' if is_x86 else '"a"')}
static const char *lacking_feature(void) {{
    {"__builtin_cpu_init();" * is_x86} {" ".join(tests)} return NULL;
}}
static const {prefix}_info infos[] = {_braced(map(info, ends))};
static const int free_dim[][{prefix.upper()}_MAX_RANK] = {_braced(positions)};
static const int64_t found[DIMS + 1] = {_braced([0] * len(free) + manifest.found)};
static const char unforeseen[] = {_braced(unforeseen)};
static const char *const errors[] = {_braced(map(_string, manifest.errors))};
"""

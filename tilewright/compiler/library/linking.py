"""Writes a built model as a shared library and its header, linked by the system's C compiler."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from tilewright.base.files import replacing
from tilewright.base.target import host
from tilewright.compiler.library.tables import tables
from tilewright.errors import TilewrightError
from tilewright.runtime.artifact import Artifact, Manifest, TensorInfo

_SOURCES = "net.c", "cores.inc", "state.inc", "select.inc", "merged.inc"
_LEAST_MAX_RANK = 8  # so that the header's structs have one layout for nearly all models


def header_of(library: Path) -> Path:
    return library.parent / (library.name.partition(".so")[0] + ".h")


class Linker:
    """Links a C library. Make it before compiling, so that a bad name or no linker fails early."""

    def __init__(self, library: Path, arch: str, *others: str) -> None:
        if set(others) - {arch}:
            raise TilewrightError(
                "A C library holds code of one architecture. Write one for each, or a .tw file."
            )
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
        manifests = [each.manifest for each in artifact.targets]
        header = self._header(manifests)
        exports = " ".join(f"{name};" for name in re.findall(r"(?m)^\w.*?(\w+)\(.*[;,]$", header))
        # The support code of the least demanding target serves them all.
        support = min(artifact.targets, key=lambda each: len(each.manifest.features)).objects[-1]
        codes = dict.fromkeys(code for each in artifact.targets for code in each.objects[:-1])
        objects = {f"{n}.o": code for n, code in enumerate([*codes, support])}
        files: dict[str, bytes | memoryview] = {
            **objects,
            "weights.bin": artifact.weights.data,
            "net.h": header.encode(),
            **{name: self._source(name).encode() for name in _SOURCES},
            "model.inc": tables(manifests, self._prefix).encode(),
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

    def _header(self, manifests: list[Manifest]) -> str:
        manifest, cpus = manifests[0], ", ".join(each.cpu for each in manifests)
        ends: dict[str, Sequence[TensorInfo]]
        ends = {"input": manifest.fed, "output": manifest.returned, "state": manifest.state}
        lines = [f"For {cpus} ({manifest.arch}), scheduled for {manifest.threads} thread(s)."]
        lines += [
            f"{kind} {n}: {info.name}, {info.dtype} [{', '.join(map(str, info.shape))}]"
            for kind, infos in ends.items()
            for n, info in enumerate(infos)
        ]
        ranks = (len(info.shape) for infos in ends.values() for info in infos)
        blanks = {
            "SUMMARY": "\n".join(f" * {_commented(line)}" for line in lines),
            "INPUT_COUNT": len(manifest.fed),
            "OUTPUT_COUNT": len(manifest.returned),
            "STATE_COUNT": len(manifest.state),
            "MAX_RANK": max(_LEAST_MAX_RANK, *ranks),
        }
        pattern = rf"\b({'|'.join(blanks)})$"
        return re.sub(pattern, lambda m: str(blanks[m[0]]), self._source("net.h"), flags=re.M)


def _find_compiler(arch: str) -> list[str]:
    cross = f"{arch}-linux-gnu-gcc"
    usual = ["cc", "gcc", "clang"] if arch == host().arch else [cross]
    given = shlex.split(os.environ.get("CC", ""))
    for program, *flags in [given] if given else ([name] for name in usual):
        if found := shutil.which(program):
            return [str(Path(found).absolute()), *flags]
    raise TilewrightError(
        f"--emit so needs a linker, which it runs through a C compiler, and this machine has no "
        f"{' or '.join(given[:1] or usual)}. Install one, or name it in $CC. A .tw file needs none."
    )


def _commented(text: str) -> str:
    """Return the text, changed so that it can neither end a comment nor start one."""
    return re.sub(r"[^\w ,.:()\[\]+/*-]|(?<=\*)/|(?<=/)\*", "_", text, flags=re.ASCII)

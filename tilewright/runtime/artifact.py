"""A built model, and the `.tw` file that holds it.

The file is a header, a JSON manifest, object files, and the weights on a page boundary so that
they can be mapped. The header has a checksum of all the rest.
"""

import hashlib
import itertools
import json
import mmap
import struct
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.files import PathLike, replacing

FORMAT_VERSION = 2
_MAGIC = b"TILEWRIGHT\r\n"
# Magic, version; sizes of the manifest, the model's code, the support code and weights; checksum.
_HEADER = struct.Struct("<12sI4Q32s")
_PAGE = 1 << 16


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A dimension that is not fixed is given as text."""

    name: str
    dtype: str
    shape: list[int | str]


@dataclass(frozen=True)
class KernelInfo:
    name: str
    signature: str
    flops: int
    bytes: int  # read and written by one call, at least
    tuned: bool
    on_gpu: bool = False


@dataclass(frozen=True)
class GpuInfo:
    target: str
    code: list[str]  # PTX
    weights_at: int  # its weights follow the host's
    arena_bytes: int
    slots: int  # in its queue
    queue_slot: int  # the slot of a context that holds the queue's address
    checks: bool  # whether a kernel may fail


@dataclass(frozen=True)
class Manifest:
    source: str | None  # the path of the model that it was built from
    arch: str
    cpu: str
    features: list[str]
    threads: int
    math: str
    dims: dict[str, list[int]]  # the range of each free dimension, in the order the code takes them
    samples: list[dict[str, int]]  # the sizes to time it at, the most typical first
    found: list[int]  # the first value of each size that a run finds; these follow `dims`
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    unforeseen: list[int]  # the outputs whose shapes depend on data
    weight_bytes: int
    arena_bytes: int
    slots: int  # in a context
    kernels: list[KernelInfo]
    calls: list[int]  # the kernel of each call
    errors: list[str]  # what each status from 1 on means
    gpu: GpuInfo | None = None


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    objects: tuple[bytes, ...]  # the entry point, each kernel, and last the support code
    weights: np.ndarray  # bytes, in whole pages of 4 KiB

    def save(self, path: PathLike) -> None:
        *pieces, support = map(len, self.objects)
        manifest = json.dumps(asdict(self.manifest) | {"pieces": pieces}).encode()
        front = manifest + b"".join(self.objects)
        front += bytes(-(_HEADER.size + len(front)) % _PAGE)
        sizes = len(manifest), sum(pieces), support, self.weights.size
        with replacing(path) as file:
            file.write(
                _HEADER.pack(_MAGIC, FORMAT_VERSION, *sizes, _checksum(sizes, front, self.weights))
            )
            file.write(front)
            file.write(self.weights.data)


def is_artifact(path: PathLike) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def read_artifact(path: PathLike) -> Artifact:
    try:
        with Path(path).open("rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(_MAGIC):
                raise TilewrightError(f"{path} is not a built model. Make one with `build`.")
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    except OSError as error:
        raise TilewrightError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    _, version, *sizes, checksum = _HEADER.unpack(header)
    if version > FORMAT_VERSION:
        raise TilewrightError(
            f"{path} has format {version}, and this Tilewright reads up to {FORMAT_VERSION}. "
            "Upgrade Tilewright, or build the model again."
        )
    code_at, support_at, end = itertools.accumulate(sizes[:3])
    start, weights_size = _HEADER.size + end, sizes[3]
    start += -start % _PAGE
    damaged = TilewrightError(f"{path} is damaged or cut short. Copy or build it again.")
    if version < 1 or start + weights_size != len(data) or weights_size % 4096:
        raise damaged
    front, weights = data[_HEADER.size : start], np.frombuffer(data, np.uint8)[start:]
    if _checksum(tuple(sizes), front, weights) != checksum:
        raise damaged
    fields = json.loads(front[:code_at])
    for key, kind in (("inputs", TensorInfo), ("outputs", TensorInfo), ("kernels", KernelInfo)):
        fields[key] = [kind(**entry) for entry in fields[key]]
    fields["gpu"] = fields.get("gpu") and GpuInfo(**fields["gpu"])
    pieces = fields.pop("pieces", [support_at - code_at])  # format 1 has one object for them all
    cuts = itertools.pairwise([*itertools.accumulate([code_at, *pieces]), end])
    return Artifact(Manifest(**fields), tuple(front[a:b] for a, b in cuts), weights)


def _checksum(sizes: tuple[int, ...], front: bytes, weights: np.ndarray) -> bytes:
    """Weights enter as one sum for each page, which runs at the speed of memory."""
    sums = weights.view("<u8").reshape(-1, 512).sum(axis=1)
    return hashlib.sha256(struct.pack("<4Q", *sizes) + front + sums.tobytes()).digest()

"""Defines a built model, and the `.tw` file that holds it.

The file is a header, a JSON manifest, object files, and the weights on a page boundary. The header
has a checksum of all the rest. A file is read, not mapped: a mapping would follow later writes to
the file, and kill the process once the file was cut short.
"""

import enum
import hashlib
import itertools
import json
import os
import struct
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright.base.files import PathLike, reading, replacing
from tilewright.base.host import MOST_THREADS
from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.runtime.native import allocate

FORMAT_VERSION = 6
MAGIC = b"TILEWRIGHT\r\n"
# Magic, version; sizes of the manifest, the model's code, the support code and weights; checksum.
_HEADER = struct.Struct("<12sI4Q32s")
_PAGE = 1 << 16  # the largest page size of any supported system
CHECKSUM_BLOCK = 4096  # bytes of weights that enter the checksum as one sum
_ERRORS_AT_FIXED_SIZES = (  # as formats 1 to 3 word them
    "There is not enough memory",
    "An index is out of range",
    "What a loop gives on each turn",
)


@dataclass(frozen=True)
class TensorInfo:
    """Describes an input or output. A dimension that is not fixed is given as text."""

    name: str
    dtype: str
    shape: list[int | str]


@dataclass(frozen=True, kw_only=True)
class StateInfo(TensorInfo):
    """Describes a tensor of a state."""

    batch_axis: int | None = None
    role: str = ""  # "lengths" or "sources" if the compiler has added it, unseen by users


@dataclass(frozen=True, kw_only=True)
class CarriedInfo(StateInfo):
    """Describes a state that each run replaces as a whole."""

    is_set_once: bool  # a run that gives it no elements leaves it as it was


@dataclass(frozen=True, kw_only=True)
class CacheInfo(StateInfo):
    """Describes a state that each run appends to. It is stored with `axis` outermost."""

    axis: int
    is_scattered: bool = False  # each item's rows come first, and any padding follows them


@dataclass(frozen=True)
class MergedInfo:
    """Describes a merged decoder, which takes one branch on an empty state and another later."""

    flag: str  # the input by which callers may say which
    flag_later: bool  # its value in later runs
    unread_first: list[str]  # the inputs that may be left out of the first run
    unread_later: list[str]
    encoded: list[str]  # of the latter, those that hold the items which the state was started on
    # The first run writes these. They hold each source once, and their slots follow the caches'.
    shared: list[StateInfo]
    first_sizes: dict[str, int | str]  # the size that each of their free dimensions gets from it


class Kind(enum.StrEnum):
    """Names the kinds of kernels that a profile has totals for."""

    PRODUCT = "products"
    CONVOLUTION = "convolutions"
    ATTENTION = "attention"
    REDUCTION = "norms and reductions"
    ELEMENTWISE = "element-wise"
    MOVEMENT = "data movement"
    OTHER = "other"


@dataclass(frozen=True)
class Work:
    """Describes one call of a kernel, in formulas of the sizes `s0`, `s1`, ... that it is given."""

    kind: str
    shapes: list[list[str]]  # of its largest inputs, and last of its output
    flops: str  # if it sums products, only those that its schedule computes, as two each
    bytes: str  # read and written, at least
    weight_bytes: str
    is_float32: bool  # whether its products are summed in float32
    is_fast_algorithm: bool  # whether it runs Winograd or Strassen
    may_skip: bool  # whether masks or padding may spare it some of its products


@dataclass(frozen=True)
class KernelInfo:
    name: str
    signature: str
    flops: int  # of one call by its definition, at the likely sizes
    bytes: int  # read and written by such a call, at least
    tuned: bool
    on_gpu: bool = False
    node: str = ""  # the first of the model's own nodes that it computes
    instruction: str = ""  # the matrix instruction that it runs on
    work: Work | None = None  # from format 6 on


@dataclass(frozen=True)
class GpuInfo:
    target: str
    code: list[str]  # PTX
    weights_at: int  # its weights follow the host's
    arena_bytes: int
    slots: int  # in its queue
    queue_slot: int  # the slot of a context that holds the queue's address
    checks: bool  # whether a kernel may fail
    # The inputs and outputs, counted together, that the host only copies to or from the GPU.
    direct: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Manifest:
    source: str | None  # the model's path. A saved or pickled build has only its last part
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
    defaults: list[str] = field(default_factory=list)  # inputs that were compiled in as constants
    extensions: list[str] = field(default_factory=list)  # without one, portable code runs
    precisions: dict[str, int] = field(default_factory=dict)  # how many layers have each variant
    error: float | None = None  # of those, as measured on held-out samples
    measure: str | None = None  # of that error, unless it is by the user's own metric
    imported: dict[str, Any] | None = None  # the source's digest, and the shapes and dims given
    steps: dict[str, int] = field(default_factory=dict)  # the code takes such a dimension in steps
    carried: list[CarriedInfo] = field(default_factory=list)  # the last inputs and outputs
    caches: list[CacheInfo] = field(default_factory=list)  # their slots follow the outputs'
    metadata: dict[str, Any] = field(default_factory=dict)  # what its ONNX file said of itself
    version: str = ""  # of Tilewright
    suffix: str = ""  # of its entry points, which differs for each target in a file
    lengths: dict[str, int] = field(default_factory=dict)  # the caches' room along each that grows
    leaves_threads_open: bool = False  # `threads` was only the default of the machine that built it
    guards_remainders: bool = False  # the code of formats 1 to 3 may not, at free sizes
    merged: MergedInfo | None = None
    # For each call, the positions of its kernel's sizes among `dims` and `found`.
    call_sizes: list[list[int]] = field(default_factory=list)

    @property
    def most_threads(self) -> int:
        """Return the most threads that the build takes by default, however many cores there are."""
        return MOST_THREADS if self.leaves_threads_open else self.threads

    @property
    def may_run_stray_remainders(self) -> bool:
        """Return whether the build is of formats 1 to 3, and has free sizes or sizes from data."""
        # A loop's counters are among the sizes that a run finds, but only the others have errors.
        from_data = self.found and not all(
            e.startswith(_ERRORS_AT_FIXED_SIZES) for e in self.errors
        )
        return not self.guards_remainders and bool(self.dims or from_data)

    @property
    def shipped(self) -> "Manifest":
        """Return the manifest without the folders of the machine that built it."""
        return replace(self, source=self.source and Path(self.source).name)

    @property
    def fed(self) -> list[TensorInfo]:
        """Return the inputs that a caller gives. The others are parts of the state."""
        return self.inputs[: len(self.inputs) - len(self.carried)]

    @property
    def returned(self) -> list[TensorInfo]:
        return self.outputs[: len(self.outputs) - len(self.carried)]

    @property
    def least_sizes(self) -> dict[str, int]:
        return {name: low for name, (low, _) in self.dims.items()}

    @property
    def optional(self) -> set[str]:
        """Return the inputs that some runs do not need."""
        return {*self.merged.unread_first, *self.merged.unread_later} if self.merged else set()

    @property
    def shared(self) -> list[StateInfo]:
        return self.merged.shared if self.merged else []

    @property
    def batch(self) -> int | str | None:
        """Return the size of the state's batch, or the name of that dimension, if it has one."""
        each = (x for x in (*self.carried, *self.caches) if x.batch_axis is not None)
        return next((info.shape[info.batch_axis or 0] for info in each), None)

    @property
    def state(self) -> list[StateInfo]:
        """Return the tensors of the state as the model's file has them."""
        batch, shared = self.batch, list[StateInfo]()
        for info in self.shared:
            shape = [
                batch if d == info.batch_axis and batch else n for d, n in enumerate(info.shape)
            ]
            shared.append(replace(info, shape=shape))
        return [info for info in (*self.carried, *shared, *self.caches) if not info.role]


_LISTS = {
    "inputs": TensorInfo,
    "outputs": TensorInfo,
    "carried": CarriedInfo,
    "caches": CacheInfo,
}


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    objects: tuple[bytes, ...]  # the entry point, each kernel, and last the support code
    weights: np.ndarray  # bytes, in whole checksum blocks
    others: tuple["Artifact", ...] = ()  # the model for more targets, on the same weights

    @property
    def targets(self) -> list["Artifact"]:
        return [replace(self, others=()), *self.others]

    def __reduce__(self) -> tuple[Any, ...]:
        targets = [(each.manifest.shipped, each.objects) for each in self.targets]
        return _with_weights, (targets, self.weights)

    def save(self, path: PathLike) -> None:
        with replacing(path) as file:
            self.write(file)

    def write(self, file: BinaryIO) -> None:
        objects = [code for each in self.targets for code in each.objects]
        *pieces, support = map(len, objects)
        others = [asdict(t.manifest.shipped) | {"objects": len(t.objects)} for t in self.others]
        fields = asdict(self.manifest.shipped) | {"pieces": pieces, "others": others}
        manifest = json.dumps(fields).encode()
        front = manifest + b"".join(objects)
        front += bytes(-(_HEADER.size + len(front)) % _PAGE)
        sizes = len(manifest), sum(pieces), support, self.weights.size
        checksum = _checksum(sizes, front, self.weights)
        file.write(_HEADER.pack(MAGIC, FORMAT_VERSION, *sizes, checksum))
        file.write(front)
        file.write(self.weights.data)


def _joined(
    targets: Sequence[tuple[Manifest, tuple[bytes, ...]]], weights: np.ndarray, name: PathLike
) -> Artifact:
    """Join the targets of a stored build, and warn if their code may hold a known fault."""
    first, *others = (Artifact(*each, weights) for each in targets)
    if any(own.may_run_stray_remainders for own, _ in targets):
        warnings.warn(
            f"{name} has free sizes, and an earlier release built it. At some sizes, such a build "
            "gives wrong results or corrupts memory. Build it again.",
            TilewrightWarning,
            stacklevel=5,
        )
    return replace(first, others=tuple(others))


def _with_weights(
    targets: Sequence[tuple[Manifest, tuple[bytes, ...]]], weights: np.ndarray
) -> Artifact:
    """Return an artifact that has been through a pickle, with its weights aligned again."""
    (memory := allocate(weights.size))[:] = weights
    return _joined(targets, memory, "A pickled model")


def is_artifact(path: PathLike) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read_artifact(path: PathLike) -> Artifact:
    """Read and check a whole file. Nothing that happens to the file afterwards has any effect."""
    with reading(path), Path(path).open("rb") as file:
        return parse_artifact(file, path)


def parse_artifact(file: BufferedIOBase, path: PathLike) -> Artifact:
    sizes, front, weights = _read_parts(file, path)
    code_at, support_at, end = itertools.accumulate(sizes[:3])
    fields = json.loads(front[:code_at])
    pieces = fields.pop("pieces", [support_at - code_at])  # format 1 has one object for them all
    cuts = itertools.pairwise([*itertools.accumulate([code_at, *pieces]), end])
    objects, others = [front[a:b] for a, b in cuts], fields.pop("others", [])
    counts = [other.pop("objects") for other in others]
    each, counts = iter(objects), [len(objects) - sum(counts), *counts]
    pairs = zip(map(_manifest, [fields, *others]), counts, strict=True)
    return _joined([(own, tuple(itertools.islice(each, n))) for own, n in pairs], weights, path)


def _manifest(fields: dict[str, Any]) -> Manifest:
    lists = {key: [kind(**entry) for entry in fields.get(key, ())] for key, kind in _LISTS.items()}
    parsed: dict[str, Any] = {**lists, "gpu": fields.get("gpu") and GpuInfo(**fields["gpu"])}
    parsed["kernels"] = [
        KernelInfo(**each | {"work": each.get("work") and Work(**each["work"])})
        for each in fields["kernels"]
    ]
    if merged := fields.get("merged"):
        parsed["merged"] = MergedInfo(
            **merged | {"shared": [StateInfo(**x) for x in merged["shared"]]}
        )
    return Manifest(**fields | parsed)


def _damaged(path: PathLike) -> TilewrightError:
    return TilewrightError(f"{path} is damaged or cut short. Copy or build it again.")


def _read_header(file: BufferedIOBase, path: PathLike) -> tuple[list[int], bytes]:
    """Return the sizes of a file's parts, and its checksum."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise TilewrightError(f"{path} is not a built model. Make one with `build`.")
    _, version, *sizes, checksum = _HEADER.unpack(header)
    if version > FORMAT_VERSION:
        raise TilewrightError(
            f"{path} has format {version}, and this Tilewright reads up to {FORMAT_VERSION}. "
            "Upgrade Tilewright, or build the model again."
        )
    if version < 1:
        raise _damaged(path)
    return sizes, checksum


def _read_parts(file: BufferedIOBase, path: PathLike) -> tuple[list[int], bytes, np.ndarray]:
    """Return the header's sizes, all that lies between it and the weights, and the weights."""
    sizes, checksum = _read_header(file, path)
    start, weights_size = _HEADER.size + sum(sizes[:3]), sizes[3]
    start += -start % _PAGE
    if start + weights_size != file.seek(0, os.SEEK_END) or weights_size % CHECKSUM_BLOCK:
        raise _damaged(path)
    file.seek(_HEADER.size)
    front, weights = file.read(start - _HEADER.size), allocate(weights_size)
    # The checksum is of the copy, so it also finds a file that changed while it was being read.
    file.readinto(weights.data)
    if _checksum(tuple(sizes), front, weights) != checksum:
        raise _damaged(path)
    return sizes, front, weights


def _checksum(sizes: tuple[int, ...], front: bytes, weights: np.ndarray) -> bytes:
    """Return a file's checksum. Weights enter as a sum for each block, which is much quicker."""
    sums = weights.view("<u8").reshape(-1, CHECKSUM_BLOCK // 8).sum(axis=1)
    return hashlib.sha256(struct.pack("<4Q", *sizes) + front + sums.tobytes()).digest()

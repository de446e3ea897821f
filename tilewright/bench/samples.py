"""Reads a user's sample inputs, one at a time, so that memory does not grow with their number."""

import contextlib
import hashlib
import io
import itertools
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from tilewright.base.deadline import check_deadline
from tilewright.base.dtypes import numpy_type
from tilewright.base.files import PathLike
from tilewright.bench.inputs import typical_runs
from tilewright.bench.runs import Run, completed, last_feed, played, results, runs_of
from tilewright.bench.steps import Feed, split
from tilewright.errors import TilewrightError
from tilewright.ir.graph import Reading
from tilewright.ir.sizes import LIKELY
from tilewright.runtime import feeds
from tilewright.runtime.artifact import TensorInfo
from tilewright.runtime.model import Model, manifest_of
from tilewright.runtime.npz import members, native, opened, read_arrays, write_arrays

Given = PathLike | Iterable[Mapping[str, Any]]

# Timings weigh the first of their sizes by a half, and the others by a quarter each.
_QUANTILES = 1 / 2, 1 / 8, 7 / 8


class Samples:
    """Holds distinct, checked samples on disk, each with the results of a reference model.

    A sample is run when it is first asked for.
    """

    def __init__(self, given: Given, reference: Model, reading: Reading | None = None) -> None:
        self._reference, self._reading = reference, reading or Reading()
        self.outputs = reference.outputs
        self._folder = tempfile.TemporaryDirectory(prefix="tilewright-")
        self._places: list[str] = []  # each sample's name in errors
        self._names: list[list[str]] = []  # of the arrays that each was given with
        self._splits: dict[int, bool] = {}  # whether each was run as a first run and a step
        self._work: list[int] = []
        digests = dict[bytes, None]()
        for place, arrays in _each_for(given, reference):
            check_deadline()
            with _blaming(place):
                sample = checked(arrays, reference)
            digest = hashlib.sha256(repr([(n, x.shape) for n, x in sample.items()]).encode())
            for array in sample.values():
                digest.update(array.tobytes())
            if digest.digest() not in digests:
                digests[digest.digest()] = None
                self._write(f"inputs {len(self)}", sample.values())
                self._places.append(place)
                self._names.append(list(sample))
                self._work.append(sum(map(_work, sample.values())))
        self.digest = hashlib.sha256(b"".join(digests)).hexdigest()

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> tuple[list[Feed], list[np.ndarray]]:
        """Return the feeds of one sample's runs, and the reference's results."""
        model, sample = self._reference, self._inputs(number)
        if number not in self._splits:
            with _blaming(self._places[number]):
                feeds, expected = played(model, sample)
            self._write(f"results {number}", expected)
            self._splits[number] = len(feeds) > 1
            return feeds, expected
        infos = [*model.outputs, *manifest_of(model).state, *model.outputs]
        feeds = split(model, sample) if self._splits[number] else [sample]
        return feeds, self._read(f"results {number}", infos)

    def _inputs(self, number: int) -> Feed:
        names = self._names[number]
        infos = [info for info in _with_state(self._reference) if info.name in names]
        return dict(zip(names, self._read(f"inputs {number}", infos), strict=True))

    def _write(self, name: str, arrays: Iterable[np.ndarray]) -> None:
        write_arrays(Path(self._folder.name, name), {str(n): x for n, x in enumerate(arrays)})

    def _read(self, name: str, infos: Sequence[TensorInfo]) -> list[np.ndarray]:
        stored = zip(read_arrays(Path(self._folder.name, name)).values(), infos, strict=False)
        return [array.view(numpy_type(info.dtype)) for array, info in stored]

    def lightest_first(self, numbers: Iterable[int]) -> list[int]:
        return sorted(numbers, key=self._work.__getitem__)

    @property
    def typical(self) -> Feed:
        """Return the whole feed of the sample of median size. Of a decoder's, it is the step."""
        model, (feeds, _) = self._reference, self[self._at_quantile(_QUANTILES[0])]
        return completed(model, last_feed(model, feeds))

    def representative(self) -> list[Run]:
        """Return the runs of the median sample, and of a light and a heavy one if those differ.

        Single items say nothing of the batches that will be run, so a batch of copies joins them.
        A decoder's cache outgrows its samples, so a made-up step on a longer one joins those.
        """
        if not self:
            raise TilewrightError("There is no sample. Give .npz files, or feeds, one for each.")
        model, each = self._reference, list[list[Run]]()
        for number in {self._work[n]: n for n in map(self._at_quantile, _QUANTILES)}.values():
            with _blaming(self._places[number]):
                each.append(runs_of(model, played(model, self._inputs(number))[0]))
        if manifest_of(model).caches:
            others = [run for runs in each[1:] for run in runs if run.beams == 1]
            return each[0] + [replace(run, share=0) for run in others + typical_runs(model)]
        feeds = [runs[0].feed for runs in each]
        feeds += _batch_of_copies(model, feeds)
        return [Run(feed, 1 / len(feeds)) for feed in feeds]

    def _at_quantile(self, share: float) -> int:
        return int(np.argsort(self._work)[int(share * len(self))])

    def positions_read(self, feeds: Sequence[Feed]) -> list[np.ndarray | None]:
        """Return for each of a sample's results where it is read, or None if that is everywhere."""
        model, positions = self._reference, map(self._reading.positions, feeds)
        *earlier, last = ([each.get(info.name) for info in model.outputs] for each in positions)
        return [*last, *(None for _ in manifest_of(model).state), *next(iter(earlier), ())]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except TilewrightError as error:
        raise TilewrightError(f"{place} does not suit the model. {error}") from error


def _work(array: np.ndarray) -> int:
    """Count an input's elements. Of one that could be a mask, count only those that are not 0."""
    return int(np.count_nonzero(array)) if array.ndim == 2 else array.size


def _batch_of_copies(model: Model, feeds: Sequence[Feed]) -> list[Feed]:
    """Return one batch of the first feed's copies, if the batch is free and is 1 in all feeds."""
    manifest, leading = manifest_of(model), {x.shape[0] for x in model.inputs if len(x.shape) > 1}
    if manifest.state or len(leading) != 1 or (batch := str(leading.pop())) not in manifest.dims:
        return []
    names = [info.name for info in model.inputs if info.shape[:1] == [batch]]
    if any(len(feed[name]) != 1 for feed in feeds for name in names):
        return []
    count = min(max(LIKELY["batch"]), manifest.dims[batch][1])
    copies = feeds[0] | {name: np.repeat(feeds[0][name], count, 0) for name in names}
    with contextlib.suppress(TilewrightError):
        results(model, [copies])
        return [copies]
    return []


def _with_state(model: Model) -> list[TensorInfo]:
    return [*model.inputs, *manifest_of(model).state]


def checked(arrays: Mapping[str, Any], model: Model) -> Feed:
    """Return a sample's inputs in the model's order. Outputs that it may also hold are dropped.

    Any tensors of a state follow the inputs.
    """
    infos, manifest = _with_state(model), manifest_of(model)
    given = without_outputs(arrays, model)
    optional = manifest.optional | {info.name for info in manifest.state}
    values = feeds.by_position([info.name for info in infos], given, optional)
    pairs = zip(infos, values, strict=True)
    feed = {info.name: feeds.dense(info, x) for info, x in pairs if info.name in given}
    for name, array in feed.items():
        if "float" in array.dtype.name and np.isnan(array).any():
            raise TilewrightError(f"The input {name!r} holds NaN. Mend or drop that sample.")
    return feed


def without_outputs(arrays: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Return a sample without its outputs. With `read`, any unknown name is taken for one."""
    is_cut = "read" in (manifest_of(model).imported or {})
    outputs = set(arrays) if is_cut else {info.name for info in model.outputs}
    outputs -= {*(info.name for info in _with_state(model)), *manifest_of(model).defaults}
    return {name: value for name, value in arrays.items() if name not in outputs}


def first_sample(path: Path, model: Model) -> Feed:
    """Return a file's arrays if the model takes them as one feed, and else the first sample."""
    if not holds_several(path, model):
        return read_arrays(path)
    for _, arrays in _each_for(path, model):
        return checked(arrays, model)
    raise TilewrightError(f"{path} holds no sample. Put .npz files in it, one for each.")


def holds_several(path: Path, model: Model) -> bool:
    """Return whether a path is a folder of samples, or a file that is too large for one feed."""
    if path.is_dir():
        return True
    with contextlib.suppress(TilewrightError):
        results(model, [checked(read_arrays(path), model)])
        return False
    return len(list(itertools.islice(_each_for(path, model), 2))) > 1


def shapes_in(path: PathLike | None) -> Callable[[Mapping[str, Any]], Iterator[dict[str, Any]]]:
    """Return a call that yields each sample's shapes, given those that the model declares."""

    def shapes(declared: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        infos = [TensorInfo(name, "", shape) for name, shape in declared.items()]
        for _, feed in _each_feed(path, infos, ()) if path else ():
            fitting = (x for x in infos if x.name in feed and feed[x.name].ndim == len(x.shape))
            yield {info.name: feed[info.name].shape for info in fitting}

    return shapes


def _each_for(given: Given, model: Model) -> Iterator[tuple[str, Mapping[str, Any]]]:
    needed = {info.name for info in model.inputs} - manifest_of(model).optional
    return _each_feed(given, _with_state(model), needed)


def _each_feed(
    given: Given, inputs: Sequence[TensorInfo], needed: Collection[str]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each sample's name for error messages, and its arrays."""
    if not isinstance(given, str | Path) and not hasattr(given, "__fspath__"):
        yield from _each_given(given)
    elif (path := Path(str(given)).expanduser()).is_dir():
        files = (
            f for f in sorted(path.iterdir()) if f.suffix.lower() == ".npz" and f.name[0] != "."
        )
        yield from ((str(file), read_arrays(file)) for file in files)
    else:
        yield from _each_stacked(path, inputs, needed)


def _each_given(given: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    is_iterable = isinstance(given, Iterable) and not isinstance(given, Mapping)
    for number, feed in enumerate(given if is_iterable else [None], 1):
        if not isinstance(feed, Mapping):
            raise TilewrightError(
                "inputs must be a path, or dicts of arrays by name. Pass a list of those."
            )
        yield f"Sample {number}", feed


def _each_stacked(
    path: Path, inputs: Sequence[TensorInfo], needed: Collection[str]
) -> Iterator[tuple[str, Feed]]:
    """Yield the samples of one file. They are stacked along an extra axis, or along the batch."""
    with opened(path) as archive, contextlib.ExitStack() as stack:
        files = members(archive)
        known = {info.name: info for info in inputs if info.name in files}
        streams = {
            name: _Stacked(stack.enter_context(archive.open(files[name])), info)
            for name, info in known.items()
        }
        counts = {stream.count for stream in streams.values()}
        if any(name not in known for name in needed) or (
            counts <= {0, 1} and not any(s.has_own_axis for s in streams.values())
        ):
            yield str(path), read_arrays(path)
            return
        if len(counts) > 1:
            lengths = ", ".join(f"{name!r} {stream.count}" for name, stream in streams.items())
            raise TilewrightError(
                f"The arrays of {path} hold different numbers of samples: {lengths}. "
                "Stack equally many along the first axis of each."
            )
        for number in range(1, max(counts) + 1):
            yield f"Sample {number} of {path}", {name: s.read() for name, s in streams.items()}


class _Stacked:
    """Reads one array of a file in pieces along its first axis."""

    def __init__(self, file: IO[bytes], info: TensorInfo) -> None:
        npy, self._file = np.lib.format, file
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_by_column, self._dtype = read_header(file)
        self.has_own_axis = len(shape) == len(info.shape) + 1
        batch = info.shape[0] if info.shape and isinstance(info.shape[0], int) else 1
        if self.has_own_axis:
            self.count, self._shape = shape[0], shape[1:]
        elif shape and len(shape) == len(info.shape) and batch and shape[0] % batch == 0:
            self.count, self._shape = shape[0] // batch, (batch, *shape[1:])
        else:
            self.count, self._shape = 1, shape
        if is_by_column or self._dtype.hasobject:  # such an array cannot be read in pieces
            file.seek(0)
            self._file = io.BytesIO(npy.read_array(file).tobytes())

    def read(self) -> np.ndarray:
        data = self._file.read(math.prod(self._shape) * self._dtype.itemsize)
        return native(np.frombuffer(data, self._dtype).reshape(self._shape))

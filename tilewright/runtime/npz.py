"""Reads and writes named arrays in `.npz` files, with any names and without pickle."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from tilewright.base.files import PathLike, reading, replacing
from tilewright.errors import TilewrightError


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[zipfile.ZipFile]:
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise TilewrightError(
            f"{path} is not an .npz of numeric arrays ({error}). "
            "Write it with numpy.savez(path, input_name=array)."
        ) from error


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    with opened(path) as archive:
        each = members(archive).items()
        return {name: native(np.lib.format.read_array(archive.open(at))) for name, at in each}


def members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Map each array's name to its file, skipping folders and the metadata that macOS adds."""
    files = (
        name for name in archive.namelist() if not re.search(r"/$|(^|/)(\._|\.DS_Store)", name)
    )
    return {name.removesuffix(".npy"): name for name in files}


def native(array: np.ndarray) -> np.ndarray:
    """Return an array in this machine's byte order."""
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)

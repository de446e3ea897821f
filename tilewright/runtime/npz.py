"""Named arrays in `.npz` files. Nothing is ever unpickled, and any name will do."""

import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.files import PathLike, replacing


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except OSError as error:
        raise TilewrightError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise TilewrightError(
            f"{path} is not an .npz of numeric arrays ({error}). "
            "Write it with numpy.savez(path, input_name=array)."
        ) from error


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)

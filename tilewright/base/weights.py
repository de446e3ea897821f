"""Finds the files that hold a model's external weights, which must lie in its own folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from tilewright.base.files import reading
from tilewright.errors import TilewrightError


class WeightFiles(Protocol):
    def read(self, tensor: str, location: str, offset: int, size: int) -> np.ndarray:
        """Return a tensor's bytes, from the file that the model calls `location`."""


@dataclass(frozen=True)
class WeightFolder:
    path: Path
    blobs: Path | None = None  # where a download cache keeps the files that its links point to

    @staticmethod
    def beside(model: Path) -> "WeightFolder":
        return WeightFolder(model.parent, model.resolve().parent)

    def file(self, tensor: str, location: str) -> Path:
        file, folders = self.path / location, (self.path.resolve(), self.blobs)
        if not any(folder and file.resolve().is_relative_to(folder) for folder in folders):
            raise TilewrightError(
                f"The weights of {tensor!r} are at {str(file)!r}, outside the model's folder. "
                "Save the model with its weights beside it."
            )
        if not file.is_file():
            raise TilewrightError(f"The weights file {file} is missing. Copy it beside the model.")
        return file

    def read(self, tensor: str, location: str, offset: int, size: int) -> np.ndarray:
        file = self.file(tensor, location)
        with reading(f"the weights file {file}", "Check its permissions"):
            require_within(file, file.stat().st_size, tensor, offset, size)
            return np.fromfile(file, np.uint8, size, offset=offset)


def require_within(file: Path | str, length: int, tensor: str, offset: int, size: int) -> None:
    if min(size, offset) < 0 or offset + size > length:
        raise TilewrightError(
            f"The weights file {file} is too short for {tensor!r}. Download it again."
        )

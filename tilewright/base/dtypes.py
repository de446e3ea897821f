"""Lists the element types, by the names that NumPy gives them."""

from typing import Any

import numpy as np

from tilewright.errors import TilewrightError

FLOATS = ("float32", "float64")
# For storage alone: arithmetic on them is done in float32, and rounded.
HALVES = ("float16", "bfloat16")
BYTES = ("int8", "uint8")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *HALVES, *FLOATS, *INTEGERS)


def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401  (teaches NumPy the name; slow to import)
        except ModuleNotFoundError as error:
            raise TilewrightError("Tensors of bfloat16 need: pip install ml_dtypes") from error
    return np.dtype(dtype)

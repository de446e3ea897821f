"""Lists the element types, by the names that NumPy gives them."""

from typing import Any

import numpy as np

from tilewright.errors import TilewrightError

FLOATS = ("float32", "float64")
# These types are only stored. Arithmetic on them is done in float32, and then rounded.
HALVES = ("float16", "bfloat16")
BYTES = ("int8", "uint8")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *HALVES, *FLOATS, *INTEGERS)
# No kernel stores these types. Each is imported as the wider type that it maps to here.
NARROW = {
    **dict.fromkeys(("int2", "int4"), "int8"),
    **dict.fromkeys(("uint2", "uint4"), "uint8"),
    **dict.fromkeys(("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"), "float16"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz"), "float16"),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), "float16"),
    "float8_e8m0fnu": "float32",
}


def limits_of(dtype: str) -> Any:
    """Return the `iinfo` or `finfo` of a type, which may be a narrow one."""
    import ml_dtypes

    return (ml_dtypes.iinfo if "int" in dtype else ml_dtypes.finfo)(dtype)


def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401  (teaches NumPy the name; slow to import)
        except ModuleNotFoundError as error:
            raise TilewrightError("Tensors of bfloat16 need: pip install ml_dtypes") from error
    return np.dtype(dtype)

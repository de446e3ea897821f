"""Defines what a client of ONNX Runtime does, and checks that it does the same on Tilewright."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright.bench.peers import output_error
from tilewright.session.builds import SessionBuilds

# A library's whole call. It gives arrays, and then what must be equal, such as text or tokens.
Work = Callable[[], tuple[list[Any], Any]]


@dataclass(frozen=True)
class Client:
    load: Callable[[], Work]
    padding: str | None = None
    tolerance: float = 1e-4  # of the largest magnitude in each array


class Mismatch(Exception):
    """A library gave another result on Tilewright, or did not run on it."""


def checked_error(found: tuple, expected: tuple, tolerance: float) -> float:
    """Return the error of a result, or raise a `Mismatch`."""
    ours, theirs = ([np.asarray(x) for x in arrays] for arrays, _ in (found, expected))
    if found[1] != expected[1]:
        raise Mismatch(f"{found[1]!r:.300} is not {expected[1]!r:.300}")
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        raise Mismatch("the shapes differ")
    if not (theirs and all(x.any() and not np.isnan(x).any() for x in theirs)):
        raise Mismatch("ONNX Runtime's result is empty or NaN, so it proves nothing")
    if not (error := output_error(ours, theirs)) <= tolerance:
        raise Mismatch(f"the error is {error:.1e}, above {tolerance:.0e}")
    return error


@contextlib.contextmanager
def expecting_builds() -> Iterator[mock.Mock]:
    """Fail if a session stays on ONNX Runtime, or if none is ours. The mock counts the builds."""
    counted = mock.patch.object(
        SessionBuilds, "_build", autospec=True, side_effect=SessionBuilds._build
    )
    with warnings.catch_warnings(), counted as builds:
        warnings.filterwarnings("error", "(?s).*stays on ONNX Runtime", tw.TilewrightWarning)
        yield builds
    if not builds.called:
        raise Mismatch("no session ran on Tilewright")

"""Parses what the caller reads: an output's name, and indices into it as NumPy writes them."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from tilewright.errors import TilewrightError, listed, nearest

Item: TypeAlias = "int | slice[int | None, int | None, int | None]"
_INTEGER = r"\s*([+-]?[0-9]{1,18})\s*"
_BOUND = rf"(?:{_INTEGER}|\s*)"
_WHOLE = slice(None, None, None)


@dataclass(frozen=True)
class Cut:
    """A cut is the part of one output that is read. Without items, it is the whole output."""

    text: str
    items: tuple["Item | EllipsisType", ...] = ()

    def by_axis(self, shape: Sequence[object]) -> list[Item]:
        """Return an integer or a slice for each axis of the output. Free sizes are not checked."""
        given = [item for item in self.items if not isinstance(item, EllipsisType)]
        if len(given) > len(shape):
            raise TilewrightError(
                f"{self.text!r} has {len(given)} indices, but the output has {len(shape)} axes. "
                f"Give at most {len(shape)}."
            )
        at = self.items.index(...) if ... in self.items else len(given)
        items = [*given[:at], *[_WHOLE] * (len(shape) - len(given)), *given[at:]]
        for axis, (item, size) in enumerate(zip(items, shape, strict=True)):
            if isinstance(item, int) and isinstance(size, int) and not -size <= item < size:
                raise TilewrightError(
                    f"{self.text!r} has the index {item} on axis {axis}, whose size is at most "
                    f"{size}. Give an index within that."
                )
        return items

    def of(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array[self.items])


def read_texts(read: object) -> tuple[str, ...]:
    """Return what was given as `read`, which is None, one text or several."""
    given = () if read is None else [read] if isinstance(read, str) else read
    texts = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(text, str) for text in texts):
        raise TilewrightError(f'read is {read!r:.60}. Give a list such as ["logits[:, -1:]"].')
    return texts


def parse_cuts(texts: Iterable[str], outputs: Collection[str]) -> dict[str, Cut]:
    """Return the cut of each output that the texts name."""
    cuts: dict[str, Cut] = {}
    for text in texts:
        name, cut = _parsed(text, outputs)
        if name in cuts:
            raise TilewrightError(
                f"The output {name!r} is read twice, as {cuts[name].text!r} and as {text!r}. "
                "Give one cut that covers both."
            )
        cuts[name] = cut
    return cuts


def require_mask(name: object, inputs: Collection[str]) -> None:
    if not isinstance(name, str) or name not in inputs:
        raise TilewrightError(
            f"The model has no input {name!r} to mark the padding.{nearest(str(name), inputs)} "
            f"It takes: {listed(inputs)}."
        )


def require_mask_shape(name: str, shape: Sequence[object]) -> None:
    if len(shape) != 2:
        raise TilewrightError(
            f"The input {name!r} has the shape {list(shape)}, so it cannot mark the padding. "
            "Name an input of [batch, tokens]."
        )


def _parsed(text: str, outputs: Collection[str]) -> tuple[str, Cut]:
    """Split a text into a name and a cut. A name may itself end in brackets."""
    for name in (name for name in (text, text.strip()) if name in outputs):
        return name, Cut(text)
    head, bracket, tail = text.rpartition("[")
    name = head if head in outputs else head.strip()
    if bracket and name in outputs and tail.rstrip().endswith("]"):
        parts = tail.rstrip()[:-1].strip().removesuffix(",").split(",")
        items = tuple(_item(part, text) for part in parts)
        if items.count(...) > 1:
            raise TilewrightError(f"{text!r} has more than one '...'. Keep one of them.")
        return name, Cut(text, items)
    for name in (name for name in outputs if text.strip().startswith(f"{name}[")):
        raise TilewrightError(
            f"{text!r} is not a cut of {name!r}. Give one pair of brackets, as in '{name}[0, -1:]'."
        )
    name = head if bracket else text
    raise TilewrightError(
        f"The model has no output {name!r} to read.{nearest(name, outputs)} "
        f"It gives: {listed(outputs)}."
    )


def _item(part: str, text: str) -> "Item | EllipsisType":
    if part.strip() == "...":
        return ...
    if re.fullmatch(_INTEGER, part):
        return int(part)
    if not (found := re.fullmatch(f"{_BOUND}:{_BOUND}(?::{_BOUND})?", part)):
        raise TilewrightError(
            f"{text!r} has the index {part.strip()!r}. Give integers, slices such as -1: or 0:8:2, "
            "and '...'."
        )
    start, stop, step = (None if bound is None else int(bound) for bound in found.groups())
    if step == 0:
        raise TilewrightError(f"{text!r} has a slice whose step is 0. Give another step.")
    return slice(start, stop, step)

"""Splits a decoder's sample into the two kinds of run that generation makes.

The first run takes all the tokens but the last, and a step takes that one on the state that the
first run left. Inputs are cut by what their axes count, which the model's own shapes tell.
"""

import itertools
import sys
from collections.abc import Mapping

import numpy as np

from tilewright.runtime.artifact import TensorInfo
from tilewright.runtime.feeds import free_sizes
from tilewright.runtime.model import Model, lengths_at, manifest_of, shapes_at

Feed = dict[str, np.ndarray]
Axes = dict[str, list[int]]  # some axes of each input


def split(model: Model, sample: Feed) -> list[Feed]:
    """Return a sample's first run and its step. Only the first holds any of the state.

    The sample stays one run if the model has no cache or takes no single token, or if it is a
    step already. If an item has only one token, the step repeats each item's last one. Tokens
    that are too many for the first run take further runs before the step.
    """
    manifest = manifest_of(model)
    if not manifest.lengths:
        return [sample]
    sizes = sizes_of(model, sample)
    if (single := _at_one_token(model, sizes)) is None:
        return [sample]
    inputs = [info for info in model.inputs if info.name in sample]
    of_new, of_all = _token_axes(model, sizes, single)
    past, tokens = sizes[next(iter(manifest.lengths))], _growth(model, sizes)
    most = next((manifest.dims[n][1] for n in sizes if sizes[n] != single[n]), 1)
    # A build for single tokens has a fixed 1 where the sample has its tokens.
    for info in inputs if tokens == 1 else ():
        for axis, size in enumerate(sample[info.name].shape):
            if axis and info.shape[axis] == 1 < size:
                of_new[info.name].append(axis)
                tokens = size
    counts = (of_new, tokens), (of_all, past + tokens)
    agree = (
        sample[x.name].shape[d] == n for axes, n in counts for x in inputs for d in axes[x.name]
    )
    if (past and tokens == 1) or not (tokens and all(agree)):  # the run reports any wrong shape
        return [sample]

    masks = (x for x in inputs if (len(x.shape), of_all[x.name]) == (2, [1]))
    mask = next((x for x in masks if "float" not in x.dtype and sample[x.name].size), None)
    order = _order(sample[mask.name] if mask else np.ones((1, past + tokens)), past)

    def cut(info: TensorInfo, start: int, end: int) -> np.ndarray:
        array = sample[info.name]
        batch = info.shape.index(mask.shape[0]) if mask and mask.shape[0] in info.shape else None
        for axis in of_all[info.name]:
            array = _taken(array, order[:, :end], axis, batch)
        for axis in of_new[info.name]:
            array = _taken(array, order[:, start:end] - past, axis, batch)
        return array

    total, flag = order.shape[1], manifest.merged and manifest.merged.flag
    ends = *range(past, total - 1, most), total - 1, total
    first, *steps = (
        {info.name: cut(info, *span) for info in inputs if info.name != flag}
        for span in itertools.pairwise(ends)
    )
    return [sample | first, *steps]


def new_tokens(model: Model, feed: Feed) -> int:
    """Return how many rows a run on this feed appends to the model's cache."""
    return _growth(model, sizes_of(model, feed))


def sizes_of(model: Model, feed: Feed) -> dict[str, int]:
    """Return each free dimension's size in a feed. One that the feed lacks has its least size."""
    manifest = manifest_of(model)
    infos = [info for info in (*manifest.fed, *manifest.state) if info.name in feed]
    unlimited = dict.fromkeys(manifest.dims, (0, sys.maxsize))  # a run checks the ranges
    return manifest.least_sizes | free_sizes(
        unlimited, infos, [feed[info.name].shape for info in infos]
    )


def _growth(model: Model, sizes: Mapping[str, int]) -> int:
    return lengths_at(model, sizes)[0] - sizes[next(iter(manifest_of(model).lengths))]


def _at_one_token(model: Model, sizes: dict[str, int]) -> dict[str, int] | None:
    """Return the sizes with the new tokens' dimension at 1, or None if the model has no such."""
    manifest = manifest_of(model)
    free = (n for n, (low, _) in manifest.dims.items() if low <= 1 and n not in manifest.steps)
    attempts = sizes, *(sizes | {name: 1} for name in free)
    return next((each for each in attempts if _growth(model, each) == 1), None)


def _token_axes(model: Model, sizes: dict[str, int], single: dict[str, int]) -> tuple[Axes, Axes]:
    """Return the inputs' axes that count the new tokens, and those that count the past ones too."""
    manifest = manifest_of(model)
    later = single | dict(zip(manifest.lengths, lengths_at(model, single), strict=True))
    # A mask's length may have a range of its own, in place of a formula.
    of_state, total = {n for x in manifest.state for n in x.shape}, lengths_at(model, sizes)[0]
    loose = {n for n in sizes if n not in of_state and sizes[n] == single[n] == total > 1}
    of_new, of_all = Axes(), Axes()
    for info, *shapes in zip(
        model.inputs, *(shapes_at(model, at) for at in (sizes, single, later)), strict=False
    ):
        of_new[info.name], of_all[info.name] = [], []
        for axis, (dim, whole, one, grown) in enumerate(zip(info.shape, *shapes, strict=True)):
            if grown != one or dim in loose:
                of_all[info.name].append(axis)
            elif whole != one:
                of_new[info.name].append(axis)
    return of_new, of_all


def _order(mask: np.ndarray, past: int) -> np.ndarray:
    """Return, for each item, the columns of its first run and then the column of its step.

    The step takes an item's last real token, on whichever side the batch is padded.
    """
    columns = np.broadcast_to(np.arange(mask.shape[1]), mask.shape)
    lasts = np.maximum(np.where(mask != 0, columns, 0).max(axis=1, keepdims=True), past)
    if np.count_nonzero(mask[:, past:], axis=1).min() > 1:
        columns = columns[columns != lasts].reshape(len(mask), -1)
    return np.concatenate([columns, lasts], axis=1)


def _taken(array: np.ndarray, columns: np.ndarray, axis: int, batch: int | None) -> np.ndarray:
    """Take each item's own columns along an axis. With no batch, take those of the longest item."""
    if batch is None or array.shape[batch] != len(columns):
        return np.asarray(array.take(columns[columns[:, -1].argmax()], axis))
    items = zip(np.split(array, len(columns), batch), columns, strict=True)
    return np.concatenate([item.take(own, axis) for item, own in items], batch)

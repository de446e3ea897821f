"""Headroom is a proven bound on byte weights, under which `pmaddubsw` cannot saturate.

That instruction multiplies a word of four unsigned bytes by four weights, and adds each two
neighbouring products in 16 bits. The results for several words may be added in 16 bits too. Any
bytes are safe if, in each such sum, the positive weights add up to at most 128, and so do the
negative ones. Signed bytes are moved by 128 first, so they need the same bound. Bytes that a
kernel itself keeps to 7 bits admit 258.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewright.base.dtypes import BYTES
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, Headroom, Load, unwidened
from tilewright.ir.matrix import SUMMED_WORDS
from tilewright.ir.prim import Stage
from tilewright.ir.structure import contraction

LARGEST_BYTE = 255
_PER_WORD = 4


class ByteProduct(NamedTuple):
    left: Expr
    weights: Load
    dimension: int  # of the weights, along which the innermost axis of the sum runs


def most_weight(top: int) -> int:
    """Return the total of one sign that a 16-bit sum admits, if no byte is above `top`."""
    return np.iinfo("int16").max // max(top, 1)


def heaviest_sums(weights: np.ndarray, dimension: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each number of words, and the greatest total of one sign in its sums along an axis."""
    along = np.moveaxis(weights, dimension, 0)
    length = len(along) + -len(along) % (_PER_WORD * SUMMED_WORDS[-1])
    signs = np.zeros((2, length, *along.shape[1:]), np.result_type(weights, "int16"))
    signs[0, : len(along)] = along
    np.negative(signs[0], out=signs[1])
    np.maximum(signs, 0, out=signs)
    sums = (signs[:, 0::2] + signs[:, 1::2]).reshape(2, length // _PER_WORD, 2, *along.shape[1:])
    for words in SUMMED_WORDS:
        yield words, np.expand_dims(sums.max((0, 1, 2), initial=0), dimension)
        sums = sums[:, 0::2] + sums[:, 1::2] if words < SUMMED_WORDS[-1] else sums


def proven_words(weights: np.ndarray, dimension: int, top: int) -> int:
    """Return the most words whose products with bytes up to `top` always sum in 16 bits, or 0."""
    each = heaviest_sums(weights, dimension)
    return max((n for n, sums in each if sums.max(initial=0) <= most_weight(top)), default=0)


def largest_weight(headroom: Headroom) -> int:
    """Return the magnitude up to which any weights have this headroom."""
    return most_weight(LARGEST_BYTE) // (2 * headroom.words)


def byte_product(stage: Stage) -> ByteProduct | None:
    """Return the operands of a stage that multiplies bytes by int8 weights."""
    if not (form := contraction(stage)) or unwidened(form.left).dtype not in BYTES:
        return None
    load, depth = unwidened(form.right), stage.reduce_axes[-1]
    if not (isinstance(load, Load) and load.buffer.constant and load.dtype == "int8"):
        return None
    along = [d for d, index in enumerate(load.indices) if depth in ix.leaves(index)]
    return ByteProduct(unwidened(form.left), load, along[0]) if len(along) == 1 else None


def has_headroom(stage: Stage, words: int) -> bool:
    """Return whether a product may sum so many words of its depth in 16 bits."""
    if not (found := byte_product(stage)):
        return False
    (_, load, dimension), depth = found, stage.reduce_axes[-1]
    proven, start = load.buffer.headroom, load.indices[dimension] - depth
    # The sums must be those of the proof, so each run of the depth starts where one of them does.
    terms, constant = ix.linear(start)
    is_aligned = all(n % (_PER_WORD * words) == 0 for n in (*terms.values(), constant))
    is_proven = proven is not None and proven.dimension == dimension and proven.words >= words
    return is_proven and is_aligned and depth not in ix.leaves(start)

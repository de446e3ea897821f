"""This module moves lanes between vectors, for strided loads and for transposes."""

from collections.abc import Sequence

from tilewright.codegen.arithmetic import Arithmetic
from tilewright.codegen.text import Function, Value
from tilewright.ir.types import itemsize

_GROUP_BYTES = 16  # a shuffle that stays within groups of this size is one cheap instruction
# The feature and the intrinsic that permute so many lanes of 32 bits.
_PERMUTES = {8: ("avx2", "avx2.permd"), 16: ("avx512f", "avx512.permvar.si.512")}


def shuffled(code: Function, a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Return the lanes that `picks` numbers, counting through `a` and then through `b`."""
    order = Value.vector(tuple(picks), "int32")
    return Value(code.pure(f"shufflevector {a}, {b}, {order}"), a.dtype, len(picks))


def covering(offsets: Sequence[int], most: int) -> tuple[list[int], int]:
    """Return the starts and the width of the fewest vectors that hold elements at these offsets.

    No vector reaches outside the offsets' own span, so none reads outside their buffer.
    """
    end = max(offsets) + 1
    width, starts = min(most, 1 << (end - min(offsets)).bit_length() - 1), list[int]()
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + width:
            starts.append(min(offset, end - width))
    return starts, width


def picked(code: Function, vectors: dict[int, Value], offsets: Sequence[int]) -> Value:
    """Return the elements at some offsets, from vectors that are keyed by where they start."""
    lanes, result = len(offsets), None
    for start, vector in vectors.items():
        own = [offset - start for offset in offsets]
        held = [0 <= n < vector.lanes for n in own]
        part = shuffled(code, vector, vector, [n * has for n, has in zip(own, held, strict=True)])
        blend = [lane + lanes * has for lane, has in enumerate(held)]
        result = part if result is None else shuffled(code, result, part, blend)
    assert result is not None
    return result


def transposed(code: Function, rows: Sequence[Value]) -> list[Value]:
    """Return the columns of a square matrix, whose size is a power of two."""
    rows, size = list(rows), len(rows)
    group = min(_GROUP_BYTES // itemsize(rows[0].dtype), size)
    half = group // 2
    # Repeated interleaving transposes each square of one group's size.
    low = [n - n % group + n % group // 2 + n % 2 * size for n in range(size)]
    for _ in range(half.bit_length()):
        firsts = (n - n % group + n % group // 2 for n in range(size))
        rows = [
            shuffled(code, rows[first], rows[first + half], [lane + n % 2 * half for lane in low])
            for n, first in enumerate(firsts)
        ]
    # Then ever larger squares trade places across the diagonal.
    while group < size:
        low = [n - group + size if n & group else n for n in range(size)]
        rows = [
            shuffled(code, rows[n & ~group], rows[n | group], [lane + (n & group) for lane in low])
            for n in range(size)
        ]
        group *= 2
    return rows


def permuted(code: Function, vector: Value, picks: Value) -> Value:
    """Return the lanes that `picks` numbers at run time. The target must be able to."""
    name, math = _PERMUTES[vector.lanes][1], Arithmetic(code)
    words = math.bitcast(vector, "int32", vector.lanes)
    result = words.named(code.call(words.type, f"llvm.x86.{name}", words, picks))
    return math.bitcast(result, vector.dtype, vector.lanes)


def can_permute(code: Function, vector: Value) -> bool:
    has_form = itemsize(vector.dtype) == 4 and vector.lanes in _PERMUTES
    return has_form and _PERMUTES[vector.lanes][0] in code.module.target.features

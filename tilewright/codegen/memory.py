"""This module emits loads and stores in the cheapest form that stays within their buffers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.codegen import shuffles
from tilewright.codegen.indices import Indices, fits_int32
from tilewright.codegen.text import Function, Value, in_memory, scalar_type
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Const, Table, symbols
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.types import itemsize

SPARE_LANES = 16  # a stack buffer has room for one more vector


@dataclass(frozen=True)
class Lanes:
    """Says which lanes of a vector loop are active. Outside such a loop, `lane` is None."""

    lane: Symbol | None = None
    width: int = 0
    count: int = 0  # lanes from this number on are known to be idle
    tail: Value | None = None  # a run-time mask of the lanes within the extent; never empty
    size: Value | None = None  # the extent that gives `tail`
    uniform: Value | None = None  # a condition on all lanes alike
    varying: Value | None = None  # a condition for each lane
    fill: Const | None = None  # what a load must give where a condition fails

    def varies(self, index: Dim) -> bool:
        leaves = ix.leaves(index)
        return self.lane in (
            *leaves,
            *symbols(*(s.value for s in leaves if isinstance(s, Checked))),
        )


class Memory:
    def __init__(self, code: Function, indices: Indices) -> None:
        self.code, self.indices, self.math = code, indices, indices.math
        self.pointers: dict[Buffer, str] = {}
        self.padded: dict[Buffer, int] = {}  # see `LoopFunc.padded`
        self.stacked: set[Buffer] = set()  # on the stack, with spare lanes at the end
        self.read_only: set[Buffer] = set()
        # Kept only for a GPU, which moves a vector in one instruction only if it is aligned.
        self._alignments: dict[str, int] = {}

    def restrict(self, lanes: Lanes, condition: Value, fill: Const | None = None) -> Lanes:
        """Return the lanes in which a further condition holds."""
        if condition.lanes:
            return replace(lanes, varying=self._both(lanes.varying, condition), fill=fill)
        return replace(lanes, uniform=self._both(lanes.uniform, condition), fill=fill)

    def mask(self, lanes: Lanes) -> Value:
        mask = None
        if lanes.count < lanes.width:
            mask = Value.vector(tuple(n < lanes.count for n in range(lanes.width)), "bool")
        for condition in (lanes.tail, lanes.varying, lanes.uniform):
            mask = mask if condition is None else self._both(mask, condition)
        return self.math.widen(mask or Value.of(True, "bool"), lanes.width)

    def address(self, buffer: Buffer, offset: Dim) -> str:
        if isinstance(buffer, Table):
            self.pointers[buffer] = self.code.module.constant(buffer.values.tolist(), buffer.dtype)
        terms, constant = ix.linear(offset)
        kind, pointer = scalar_type(in_memory(buffer.dtype)), self.pointers[buffer]
        if terms:
            pointer = self.code.element(pointer, kind, self.indices.sum(terms).name)
        pointer = self.code.element(pointer, kind, constant)
        if (target := self.code.module.target).aligns_vectors:
            multiple = math.gcd(constant, *terms.values()) * itemsize(buffer.dtype)
            self._alignments[pointer] = math.gcd(multiple, target.vector_bytes)
        return pointer

    def touch(self, pointer: str, count: int) -> None:
        """Announce an access to `count` elements from an address on, for checked kernels."""

    def load(self, buffer: Buffer, offset: Dim, lanes: Lanes) -> Value:
        value = self._load(buffer, offset, lanes, in_memory(buffer.dtype))
        return self.math.cast(value, buffer.dtype)

    def store(self, buffer: Buffer, offset: Dim, value: Value, lanes: Lanes) -> None:
        """Emit a store. Uniform conditions are branches by now, so only `varying` masks it."""
        value = self.math.cast(value, in_memory(buffer.dtype))
        if lanes.lane is None or not (value.lanes or lanes.varies(offset)):
            self._write(value, self.address(buffer, offset))
            return
        value, dynamic = self.math.widen(value, lanes.width), lanes.tail or lanes.varying
        if (start := self._contiguous(offset, lanes)) is None:
            if dynamic or _is_checked(offset):
                self._masked("scatter", value, buffer, offset, lanes)
                return
            for n in range(lanes.count):
                place = self.address(buffer, ix.substitute(offset, {lanes.lane: n}))
                self._write(self.math.lane(value, n), place)
            return
        pointer = self.address(buffer, start)
        is_whole = self._is_padded(buffer, lanes) or not (dynamic or lanes.count < lanes.width)
        if is_whole and not lanes.varying:
            self._write(value, pointer)
        elif buffer in self.stacked:
            # Spare lanes are computed with too, and what a stack holds is often a slow denormal.
            size = (ix.upper(buffer.shape[0]) + SPARE_LANES) * itemsize(buffer.dtype)
            self.code.clear_on_entry(self.pointers[buffer], size)
            old = self._read(buffer, pointer, value)
            self._write(self.math.select(self.mask(lanes), value, old), pointer)
        elif not dynamic:
            self._write(self.math.shuffle(value, [*range(lanes.count)]), pointer)
        else:  # masked stores are very slow on some CPUs, so take them only when needed
            whole = self.math.all(self.mask(lanes))
            with self.code.when(whole.name):
                self._write(value, pointer)
            with self.code.when(whole.name, holds=False):
                self._masked("store", value, buffer, offset, lanes)

    def transpose(self, buffer: Buffer, offset: Dim, size: int) -> None:
        """Transpose a square of vectors in place."""
        like = Value("", in_memory(buffer.dtype), size)
        pointers = [self.address(buffer, offset + row * size) for row in range(size)]
        rows = [self._read(buffer, pointer, like) for pointer in pointers]
        for column, pointer in zip(shuffles.transposed(self.code, rows), pointers, strict=True):
            self._write(column, pointer)

    def _load(self, buffer: Buffer, offset: Dim, lanes: Lanes, dtype: str) -> Value:
        fill = Value.of(0 if lanes.fill is None else lanes.fill.value, dtype)

        def diverted(offset: Dim, condition: Value | None) -> str:
            pointer, fills = self.address(buffer, offset), [fill.number or 0] * (lanes.width or 1)
            return self._diverted(pointer, condition, fills, dtype) if condition else pointer

        if lanes.lane is None or not lanes.varies(offset):
            if not lanes.varying:
                return self._read(buffer, diverted(offset, lanes.uniform), fill)
            mask = self.mask(lanes)
            scalar = self._read(buffer, diverted(offset, self.math.any(mask)), fill)
            return self.math.select(mask, scalar, fill)
        wide = self.math.widen(fill, lanes.width)
        if (start := self._contiguous(offset, lanes)) is not None:
            has_padding = self._is_padded(buffer, lanes) or buffer in self.stacked
            # A vector of an odd size would be pieced together from several loads.
            is_odd = lanes.count.bit_count() > 1 and "avx512f" in self.code.module.target.features
            if lanes.varying or ((lanes.tail or is_odd) and not has_padding):
                return self._masked("load", wide, buffer, offset, lanes)
            pointer = diverted(start, lanes.uniform)
            if has_padding or lanes.count >= lanes.width:
                return self._read(buffer, pointer, wide)
            narrow = self._read(buffer, pointer, Value("", dtype, lanes.count))
            return self.math.shuffle(narrow, [min(n, lanes.count) for n in range(lanes.width)])
        if (place := _place_in_row(offset, lanes)) and shuffles.can_permute(self.code, wide):
            return self._nearby(wide, buffer, offset, place, lanes)
        if lanes.varying or _is_checked(offset):
            return self._masked("gather", wide, buffer, offset, lanes)
        places = [ix.substitute(offset, {lanes.lane: n}) for n in range(lanes.count)]
        offsets = [n for place in places if isinstance(n := place - places[0], int)]
        starts, width = shuffles.covering(offsets, lanes.width)
        aligned = [] if lanes.tail else _aligned_starts(buffer, places[0], offsets, lanes.width)
        # A load that spans two recent stores, as on the stack, waits until both are in the cache.
        if len(aligned) == 1 or (aligned and buffer in self.stacked):
            starts, width = aligned, lanes.width

        def vector_at(start: int) -> Value:
            if lanes.tail:
                wanted = [n - start for n in offsets]
                return self._load_some(buffer, places[0] + start, wanted, wide, lanes)
            pointer = diverted(places[0] + start, lanes.uniform)
            return self._read(buffer, pointer, Value("", dtype, width))

        if len(offsets) == lanes.count >= 2 * len(starts):  # a few vectors hold all the lanes
            vectors = {start: vector_at(start) for start in starts}
            return shuffles.picked(self.code, vectors, offsets + [0] * (lanes.width - lanes.count))
        if lanes.tail:
            return self._masked("gather", wide, buffer, offset, lanes)
        scalars = [self._read(buffer, diverted(place, lanes.uniform), fill) for place in places]
        return self.math.gather(scalars, lanes.width)

    def _load_some(
        self, buffer: Buffer, start: Dim, wanted: list[int], fill: Value, lanes: Lanes
    ) -> Value:
        """Load those elements of a vector that the lanes within a run-time extent want."""
        assert lanes.lane is not None and lanes.tail is not None
        owners = [wanted.index(n) if n in wanted else lanes.width for n in range(lanes.width)]
        own = replace(lanes, tail=self.math.shuffle(lanes.tail, owners))
        return self._masked("load", fill, buffer, start + lanes.lane, own)

    def _nearby(
        self, fill: Value, buffer: Buffer, offset: Dim, place: Checked, lanes: Lanes
    ) -> Value:
        """Gather from a row. Where one vector holds all the places, permute that instead."""
        math, width = self.math, Value.of(lanes.width, "int32")
        places = math.cast(self.indices.emit(place), "int32")
        room = math.cast(self.indices.emit(place.extent - lanes.width), "int32")
        first = math.apply("min", math.lane(places, 0), room)
        picks = math.select(
            self.mask(lanes), math.apply("sub", places, first), Value.of(0, "int32")
        )
        is_near = math.all(math.instruction("icmp ult", picks, width))
        is_near = self._both(is_near, math.apply("le", Value.of(0, "int32"), first))
        start, slot = Symbol("first", 0, place.high), self.code.alloca(fill.type)
        self.indices.bind(start, math.cast(first, "int64"))
        # Both branches need the offset's other indices from data, so those are emitted first.
        pointer = self.address(buffer, offset - place + start)
        with self.code.when(is_near.name):
            row = self._read(buffer, pointer, fill)
            self.code.do(f"store {shuffles.permuted(self.code, row, picks)}, ptr {slot}")
        with self.code.when(is_near.name, holds=False):
            self.code.do(f"store {self._masked('gather', fill, buffer, offset, lanes)}, ptr {slot}")
        return fill.named(self.code.fresh(f"load {fill.type}, ptr {slot}"))

    def _is_padded(self, buffer: Buffer, lanes: Lanes) -> bool:
        """Return whether the spare lanes of a vector may be read and overwritten."""
        return self.padded.get(buffer, 1) % lanes.width == 0

    def _diverted(self, pointer: str, condition: Value, fill: Sequence[float], dtype: str) -> str:
        """Select, with no branch, `pointer` if the condition holds and else a pointer to `fill`."""
        spare = self.code.module.constant(fill, dtype)
        either = self.code.pure(f"select {condition}, ptr {pointer}, ptr {spare}")
        self._alignments[either] = self._alignment(pointer, dtype)
        return either

    def _contiguous(self, offset: Dim, lanes: Lanes) -> Dim | None:
        """Return the offset of the first lane, if the others follow it directly."""
        assert lanes.lane is not None
        terms, constant = ix.linear(offset)
        start = ix.from_linear({**terms, lanes.lane: terms.get(lanes.lane, 0) - 1}, constant)
        return None if lanes.varies(start) else start

    def _both(self, a: Value | None, b: Value) -> Value:
        return b if a is None else self.math.instruction("and", a, b)

    def _read(self, buffer: Buffer, pointer: str, like: Value) -> Value:
        emit = self.code.pure if buffer in self.read_only else self.code.fresh
        # On a CPU an input may lie anywhere, as weights do in a file that is mapped into memory.
        is_anywhere = buffer in self.read_only and self.code.module.target.device == "cpu"
        alignment = 1 if is_anywhere else self._alignment(pointer, like.dtype)
        self.touch(pointer, like.lanes or 1)
        return like.named(emit(f"load {like.type}, ptr {pointer}, align {alignment}"))

    def _write(self, value: Value, pointer: str) -> None:
        self.touch(pointer, value.lanes or 1)
        self.code.do(f"store {value}, ptr {pointer}, align {self._alignment(pointer, value.dtype)}")

    def _alignment(self, pointer: str, dtype: str) -> int:
        return self._alignments.get(pointer) or itemsize(dtype)

    def _masked(self, verb: str, value: Value, buffer: Buffer, offset: Dim, lanes: Lanes) -> Value:
        """Emit a masked access. `value` is what to store, or what idle lanes load."""
        if (start := self._contiguous(offset, lanes)) is not None:
            place, pointer_type = f"ptr {(pointer := self.address(buffer, start))}", "p0"
            if verb == "store" and lanes.size and not lanes.varying and self._lacks_masks:
                self._store_first(value, pointer, lanes.size)
                return value
        else:
            pointers = self._addresses(buffer, offset, lanes)
            place, pointer_type = f"<{lanes.width} x ptr> {pointers}", f"v{lanes.width}p0"
        name, mask = f"llvm.masked.{verb}.{value.suffix}.{pointer_type}", self.mask(lanes)
        if verb in ("store", "scatter"):
            return value.named(self.code.call("void", name, value, place, mask))
        return value.named(self.code.call(value.type, name, place, mask, value, pure=False))

    @property
    def _lacks_masks(self) -> bool:
        """Return whether masked stores may be missing, or as slow as on Zen 3."""
        target = self.code.module.target
        return target.device == "cpu" and "avx512f" not in target.features

    @cached_property
    def _discarded(self) -> str:
        return self.code.alloca(f"[{SPARE_LANES} x i64]")

    def _store_first(self, value: Value, pointer: str, count: Value) -> None:
        """Store fewer lanes than all, in a piece for each bit of their count, with no branch."""
        math, zero = self.math, Value.of(0, count.dtype)
        count, kind = math.apply("max", count, zero), scalar_type(value.dtype)
        while half := value.lanes // 2:
            taken = math.instruction("and", count, Value.of(half, count.dtype))
            is_taken = math.apply("lt", zero, taken)
            low, high = (math.shuffle(value, [*range(n, n + half)]) for n in (0, half))
            place = self.code.pure(f"select {is_taken}, ptr {pointer}, ptr {self._discarded}")
            self.code.do(f"store {low}, ptr {place}, align {itemsize(value.dtype)}")
            value = math.select(is_taken, high, low)
            pointer = self.code.element(pointer, kind, math.cast(taken, "int64").name)

    def _addresses(self, buffer: Buffer, offset: Dim, lanes: Lanes) -> str:
        """Return each lane's address, from a shared base and offsets of 32 bits where those fit."""
        terms = {atom: k for atom, k in ix.linear(offset)[0].items() if lanes.varies(atom)}
        own = ix.from_linear(terms, 0)
        offsets = self.indices.narrow_sum(terms) if fits_int32(own) else self.indices.emit(own)
        kind, base = scalar_type(in_memory(buffer.dtype)), self.address(buffer, offset - own)
        offsets = self.math.widen(offsets, lanes.width)
        return self.code.pure(f"getelementptr {kind}, ptr {base}, {offsets}")


def _is_checked(offset: Dim) -> bool:
    return any(isinstance(leaf, Checked) for leaf in ix.leaves(offset))


def _place_in_row(offset: Dim, lanes: Lanes) -> Checked | None:
    """Return the clamped index by which alone the lanes of an unconditional load differ."""
    terms = {atom: k for atom, k in ix.linear(offset)[0].items() if lanes.varies(atom)}
    place = next(iter(terms), None)
    if not isinstance(place, Checked) or terms != {place: 1} or lanes.uniform or lanes.varying:
        return None
    return place if place.is_clamped and lanes.width <= place.high + 1 < 2**31 else None


def _aligned_starts(buffer: Buffer, base: Dim, offsets: list[int], width: int) -> list[int]:
    """Return the starts of the aligned vectors that hold some offsets from `base`, if known."""
    terms, first = ix.linear(base)
    if buffer.shape[0] % width != 0 or any(k % width for k in terms.values()):
        return []
    return sorted({offset - (first + offset) % width for offset in offsets})

"""This table lists the dot-product and matrix instructions of all targets. To add one, add a row.

Each computes `total[i, j] += Σ dot(left[i, w], right[w, j])` over a few 32-bit words `w`, which
each hold up to four elements. That definition is what a CPU without the instruction runs.
"""

import functools
from dataclasses import dataclass

from tilewright.base.dtypes import HALVES
from tilewright.base.target import TENSOR_CORES, Target
from tilewright.ir.expr import Expr, bitcast, cast
from tilewright.ir.types import itemsize

WORD = "uint32"
CODES_SUMMED = 32  # products of bytes and 4-bit codes that two sums of 16 bits can always hold
SUMMED_WORDS = 1, 2, 4  # of whole bytes in 16 bits, as far as the weights have the headroom


@dataclass(frozen=True, repr=False)
class Instruction:
    name: str  # stored in tuning records
    left: str
    right: str
    shape: tuple[int, int, int]  # rows, words and columns
    features: str  # CPU features that each provide it; the first gives the most registers
    intrinsic: str
    rate: int  # the multiply-adds that a common core or multiprocessor sustains in a cycle
    # Only an instruction that has run on real hardware or under QEMU may be a default.
    is_proven: bool = True
    accumulates: bool = True  # else it gives only the products, and an addition follows
    is_transposed: bool = False  # the right operand holds one column after another
    tiles: int = 0  # the number of tile registers, if the operands are in tiles and not vectors
    # If the products come as pairs of 16-bit sums, this intrinsic adds each pair. For 4-bit codes
    # that is done when a total is stored, and for whole bytes in each multiplication.
    widening: str = ""
    zen_rate: int = 0  # the rate on AMD's cores, if it differs

    @property
    def is_for_codes(self) -> bool:
        """Return whether the instruction serves only products by packed weights."""
        return self.right == "uint8" and not self.is_for_warps

    @property
    def needs_headroom(self) -> bool:
        """Return whether the weights must prove that the instruction's words sum in 16 bits."""
        return bool(self.widening) and not self.is_for_codes

    @property
    def is_for_warps(self) -> bool:
        """Return whether a GPU's warp runs the instruction, each thread holding a share."""
        return self.features == TENSOR_CORES

    @property
    def takes_codes(self) -> bool:
        """Return whether the instruction can multiply signed bytes by codes of up to 4 bits."""
        return self.left == "int8" and self.shape[:2] == (1, 1)

    @property
    def total(self) -> str:
        return "float32" if "float" in self.left else "int32"

    @property
    def is_exact(self) -> bool:
        """Only integer instructions are exact. Others flush denormals, or take split operands."""
        return self.total == "int32"

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def words(self) -> int:
        return self.shape[1]

    @property
    def columns(self) -> int:
        return self.shape[2]

    @property
    def per_word(self) -> int:
        return itemsize(WORD) // itemsize(self.left)

    @property
    def depth(self) -> int:
        return self.words * self.per_word

    def feature_of(self, target: Target) -> str | None:
        """Return the feature by which a target has this instruction, if it has it."""
        present = (*target.features, *target.extensions)
        return next((name for name in self.features.split() if name in present), None)

    def rate_on(self, target: Target) -> int:
        return self.zen_rate if self.zen_rate and target.cpu.startswith("znver") else self.rate

    def dot(self, left: Expr, right: Expr) -> Expr:
        """Return the sum of the products of the elements of two words."""
        products = (
            _element(left, n, self.left) * _element(right, n, self.right)
            for n in range(self.per_word)
        )
        return functools.reduce(Expr.__add__, products)

    def __repr__(self) -> str:
        return self.name


def _element(word: Expr, number: int, dtype: str) -> Expr:
    width = 8 * itemsize(dtype)
    if dtype in HALVES:
        bits = cast(word >> (number * width), "uint16")
        return cast(bitcast(bits, dtype), "float32")
    # Shift the element to the top bits and back down, which extends its sign if it has one.
    top = cast(word * 2 ** (32 - (number + 1) * width), WORD if dtype[0] == "u" else "int32")
    return cast(top >> (32 - width), "int32")


def _mma(name: str, left: str, right: str, intrinsic: str, rate: int) -> Instruction:
    form = left, right, (16, 8, 8), TENSOR_CORES, f"nvvm.mma.{intrinsic}", rate
    return Instruction(f"mma_{name}", *form, is_proven=False, is_transposed=True)


def _pmaddubsw(
    bits: int, features: str, intrinsic: str, widening: str, rate: int, byte_rates: tuple[int, ...]
) -> list[Instruction]:
    """Return the rows for one width: one for codes, and one for each count of summed words."""
    row, columns = functools.partial(_pmadd, widening=widening), bits // 32
    return [
        row(f"pmaddubsw_{bits}", _I8, _U8, (1, 1, columns), features, intrinsic, rate),
        *(
            row(f"pmaddubsw_x{n}_{bits}", _U8, _I8, (1, n, columns), features, intrinsic, own)
            for n, own in zip(SUMMED_WORDS, byte_rates, strict=True)
        ),
    ]


_I8, _U8, _I16, _BF16, _F16 = "int8", "uint8", "int16", "bfloat16", "float16"
_VNNI, _ANY_VNNI = "avx512vnni", "avx512vnni avxvnni"
_AVX512, _NEON, _TILE = "x86.avx512", "aarch64.neon", (16, 16, 16)
_pmadd = functools.partial(Instruction, accumulates=False)
_amx = functools.partial(Instruction, tiles=8, is_proven=False)
_ROWS = (
    _pmadd("pmaddwd_128", _I16, _I16, (1, 1, 4), "sse2", "x86.sse2.pmadd.wd", 12),
    _pmadd("pmaddwd_256", _I16, _I16, (1, 1, 8), "avx2", "x86.avx2.pmadd.wd", 24),
    _pmadd("pmaddwd_512", _I16, _I16, (1, 1, 16), "avx512bw", f"{_AVX512}.pmaddw.d.512", 32),
    *_pmaddubsw(128, "ssse3", "x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd", 24, (16, 20, 22)),
    *_pmaddubsw(256, "avx2", "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd", 48, (32, 40, 44)),
    *_pmaddubsw(512, "avx512bw", f"{_AVX512}.pmaddubs.w.512", f"{_AVX512}.pmaddw.d.512", 64,
                (43, 51, 57)),
    Instruction("vnni_int16_256", _I16, _I16, (1, 1, 8), _ANY_VNNI, f"{_AVX512}.vpdpwssd.256", 32),
    Instruction("vnni_int16_512", _I16, _I16, (1, 1, 16), _VNNI, f"{_AVX512}.vpdpwssd.512", 64),
    Instruction("vnni_int8_256", _U8, _I8, (1, 1, 8), _ANY_VNNI, f"{_AVX512}.vpdpbusd.256", 64),
    Instruction("vnni_int8_512", _U8, _I8, (1, 1, 16), _VNNI, f"{_AVX512}.vpdpbusd.512", 128),
    Instruction("vnni_codes_256", _I8, _U8, (1, 1, 8), _ANY_VNNI, f"{_AVX512}.vpdpbusd.256", 64),
    Instruction("vnni_codes_512", _I8, _U8, (1, 1, 16), _VNNI, f"{_AVX512}.vpdpbusd.512", 128),
    # Intel's is half as fast as FMA, and AMD's twice as fast.
    Instruction(
        "avx512_bfloat16", _BF16, _BF16, (1, 1, 16), "avx512bf16", "x86.avx512bf16.dpbf16ps.512",
        16, zen_rate=64,
    ),
    # Loads limit AMX to about half of its peak rates.
    _amx("amx_uint8", _U8, _I8, _TILE, "amx-int8", "x86.tdpbusd", 512),
    _amx("amx_int8", _I8, _I8, _TILE, "amx-int8", "x86.tdpbssd", 512),
    _amx("amx_bfloat16", _BF16, _BF16, _TILE, "amx-bf16", "x86.tdpbf16ps", 256),
    _amx("amx_float16", _F16, _F16, _TILE, "amx-fp16", "x86.tdpfp16ps", 256),
    Instruction("sdot", _I8, _I8, (1, 1, 4), "dotprod", f"{_NEON}.sdot.v4i32.v16i8", 32),
    Instruction(
        "smmla", _I8, _I8, (2, 2, 2), "i8mm", f"{_NEON}.smmla.v4i32.v16i8", 48, is_transposed=True
    ),
    Instruction("bfdot", _BF16, _BF16, (1, 1, 4), "bf16", f"{_NEON}.bfdot.v4f32.v8bf16", 16),
    _mma("tf32", "float32", "float32", "m16n8k8.row.col.tf32", 640),
    _mma("float16", _F16, _F16, "m16n8k16.row.col.f32.f32", 1280),
    _mma("bfloat16", _BF16, _BF16, "m16n8k16.row.col.bf16", 1280),
    _mma("int8", _I8, _I8, "m16n8k32.row.col.s8", 2560),
    _mma("uint8", _U8, _U8, "m16n8k32.row.col.u8", 2560),
    _mma("uint8_int8", _U8, _I8, "m16n8k32.row.col.u8.s8", 2560),
    _mma("int8_uint8", _I8, _U8, "m16n8k32.row.col.s8.u8", 2560),
)  # fmt: skip
INSTRUCTIONS = {row.name: row for row in _ROWS}


def needs_headroom(target: Target) -> bool:
    """Return whether all of a target's instructions for whole bytes need headroom."""
    rows = [row for row in _ROWS if row.right == _I8 and row.feature_of(target)]
    return bool(rows) and all(row.needs_headroom for row in rows)

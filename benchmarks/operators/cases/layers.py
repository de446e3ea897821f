"""Cases of products, attention, recurrent layers and Fourier transforms."""

import numpy as np

from benchmarks.operators.case import Case, constant, integers, normal, uniform, weight

TOKENS, HEADS = normal("1 t128 768"), normal("1 12 t256 64")
SQUARE, BIAS, ANGLES = weight("768 768"), weight("768"), constant(uniform("2048 32", -1, 1))
POSITIONS, QUERY, CACHE = integers("1 t256", 2048), normal("1 1 1024"), normal("1 4 p511 64")
NEW, NARROW = normal("1 1 256"), normal("1 t256 256")
GROUPS = {"num_heads": 16, "kv_num_heads": 4, "outputs": 3}


def _recurrent(name: str, gates: int, x: str, width: int, ways: int = 1, **others: int) -> Case:
    rows, depth = f"{ways} {gates * width}", x.split()[-1]
    w, r = (constant(normal(f"{rows} {n}", scale=int(n) ** -0.5)) for n in (depth, width))
    direction = "forward" if ways == 1 else "bidirectional"
    bias = weight(f"{ways} {2 * gates * width}")
    return Case(name, normal(x), w, r, bias, hidden_size=width, direction=direction, **others)


def _lengths(total: int) -> tuple[object, object]:
    """Return the inputs by which `GroupQueryAttention` learns its last position and its length."""
    return tuple(integers(s, n + 1, "int32", n) for s, n in (("1", total - 1), ("", total)))


CASES = [
    Case("MatMul", TOKENS, SQUARE),
    Case("MatMul/one_row", normal("1 2048"), weight("2048 2048")),
    Case("MatMul/scores", HEADS, normal("1 12 64 t256")),
    Case("MatMul/by_vector", normal("t4096 384"), normal("384")),
    Case("MatMul/4x4", normal("n10000 4 4"), normal("n10000 4 4")),
    Case("MatMul/points", normal("t100000 3"), weight("3 3")),
    Case("MatMul/long_depth", normal("16 t20000"), normal("t20000 16")),
    Case("MatMul/gram", normal("64 t4096"), normal("t4096 64")),
    Case("MatMul/one_column", normal("t10000 64"), weight("64 1")),
    Case("MatMul/float64", normal("t256 256", "float64"), weight("256 256", "float64")),
    Case("MatMul/int32", integers("t128 256", 100, "int32"), integers("256 256", 100, "int32")),
    Case("Gemm", normal("n64 768"), SQUARE, BIAS, transB=1),
    Case("Gemm/transposed", normal("512 n256"), normal("256 512"), transA=1, transB=1),
    Case("Gemm/search", normal("4 384"), normal("t20000 384"), transB=1),
    Case("Gemm/tiny", normal("n1 32"), weight("32 32"), weight("32")),
    Case("ms.FusedGemm", normal("n64 768"), SQUARE, BIAS, activation="Relu"),
    Case("ms.FusedMatMul", HEADS, HEADS, transB=1, alpha=0.125),
    Case("ms.TransposeMatMul", normal("1 12 t256 64"), HEADS, transA=1),
    Case("ms.CDist", normal("t512 128"), normal("s512 128"), metric="sqeuclidean"),
    Case("Einsum", HEADS, HEADS, equation="bhqd,bhkd->bhqk"),
    Case("Einsum/masks", normal("1 100 64"), normal("1 64 h64 w64"), equation="bqc,bchw->bqhw"),
    Case("Einsum/outer", normal("t2048"), normal("64"), equation="i,j->ij"),
    Case("Einsum/rows", TOKENS, TOKENS, equation="btd,btd->bt"),
    Case("Einsum/diagonal", normal("n64 t64 t64"), equation="bii->bi"),
    Case(
        "Einsum/bilinear",
        normal("n64 96"),
        weight("32 96 96"),
        normal("n64 96"),
        equation="bi,oij,bj->bo",
    ),
    Case("GroupedMatMul", normal("t64 256"), weight("8 256 256"), integers("t64 2", 8), version=29),
    Case("Attention", HEADS, HEADS, HEADS, version=23),
    Case("Attention/causal", HEADS, HEADS, HEADS, is_causal=1, version=23),
    Case("Attention/one_query", normal("1 16 1 64"), CACHE, CACHE, version=23),
    Case("ms.Attention", TOKENS, weight("768 2304"), weight("2304"), num_heads=12),
    Case("ms.MultiHeadAttention", TOKENS, TOKENS, TOKENS, num_heads=12),
    Case(
        "ms.MultiHeadAttention/cross", normal("1 t1024 320"), *[normal("1 77 320")] * 2, num_heads=8
    ),
    Case(
        "ms.GroupQueryAttention",
        *(normal("1 t256 1024"), NARROW, NARROW, None, None, *_lengths(256)),
        **GROUPS,
    ),
    Case("ms.GroupQueryAttention/step", QUERY, NEW, NEW, CACHE, CACHE, *_lengths(512), **GROUPS),
    Case(
        "LinearAttention",
        *[normal("1 t128 256", scale=0.1)] * 3,
        q_num_heads=4,
        kv_num_heads=4,
        update_rule="linear",
        outputs=2,
        version=27,
    ),
    Case("CausalConvWithState", normal("1 768 t256"), weight("768 1 4"), outputs=2, version=27),
    Case("RotaryEmbedding", HEADS, ANGLES, ANGLES, POSITIONS, version=23),
    Case(
        "RotaryEmbedding/interleaved", HEADS, ANGLES, ANGLES, POSITIONS, interleaved=1, version=23
    ),
    Case("ms.RotaryEmbedding", normal("1 t256 768"), POSITIONS, ANGLES, ANGLES),
    Case(
        "ms.EmbedLayerNormalization",
        *(integers("1 t128", n, "int32") for n in (8000, 2)),
        *(weight("8000 768"), weight("2048 768"), weight("2 768"), BIAS, BIAS),
        outputs=2,
    ),
    _recurrent("LSTM", 4, "t100 1 128", 256),
    _recurrent("LSTM/batch", 4, "t50 16 128", 128, ways=2),
    _recurrent("LSTM/narrow", 4, "t1000 1 16", 32),
    _recurrent("GRU", 3, "t100 1 128", 256),
    _recurrent("GRU/batch", 3, "t50 16 128", 128, ways=2, linear_before_reset=1),
    _recurrent("RNN", 1, "t100 4 128", 128),
    Case("DFT", normal("n4 4096 1"), onesided=1, tolerance=1e-3),
    Case("DFT/1000", normal("4 t1000 1"), onesided=1, tolerance=1e-3),
    Case("DFT/prime", normal("4 t1009 2"), tolerance=1e-3),
    Case("DFT/short", normal("n2048 32 2"), inverse=1),
    Case("DFT/columns", normal("1 256 w256 2"), None, 1),
    Case("STFT", normal("1 t160000 1"), 160, np.hanning(512), 512),
    Case("STFT/400", normal("1 t16000 1"), 160, np.hanning(400), 400, tolerance=1e-3),
    Case("STFT/2048", normal("1 t220500 1"), 512, np.hanning(2048), 2048),
]

"""Cases of the operators on 8-bit and packed numbers."""

import numpy as np

from benchmarks.operators.case import (
    Case,
    codes,
    constant,
    flags,
    image,
    integers,
    normal,
    uniform,
    weight,
)

SHAPE = "1 64 h56 w56"
CODING, WIDE = (0.02, np.uint8(128)), (0.05, np.uint8(120))  # a scale and a zero point
SIGNED = 0.002, np.int8(0)
X, TOKENS, FLOATS = image(codes(SHAPE)), codes("1 t128 768"), normal("1 t128 768")
SCALES, PADS = constant(uniform("64", 0.01, 0.03)), {"pads": [1] * 4}
SQUARE, FILTERS = (constant(codes(shape, "int8")) for shape in ("768 768", "64 64 3 3"))
NIBBLES = constant(codes("2048 64 16")), constant(uniform("2048 64", 0.001, 0.003))
BLOCKS = {"K": 2048, "N": 2048, "block_size": 32}

CASES = [
    Case("QuantizeLinear", image(SHAPE), *CODING),
    Case("QuantizeLinear/channels", normal(SHAPE), SCALES, np.zeros(64, np.int8)),
    Case("ms.QuantizeLinear", FLOATS, *CODING),
    Case("DequantizeLinear", X, *CODING),
    Case("DequantizeLinear/channels", codes(SHAPE, "int8"), SCALES),
    Case(
        "DequantizeLinear/blocks",
        *(codes("t512 1024", "int8"), uniform("t512 32", 0.01, 0.03)),
        block_size=32,
    ),
    Case("ms.DequantizeLinear", TOKENS, *CODING),
    Case("DynamicQuantizeLinear", FLOATS, outputs=3),
    Case("ConvInteger", codes(SHAPE), constant(codes("64 64 3 3")), CODING[1], **PADS),
    Case("QLinearConv", X, *CODING, FILTERS, *SIGNED, *WIDE, **PADS),
    Case(
        "QLinearConv/depthwise",
        *(X, *CODING, constant(codes("64 1 3 3", "int8")), *SIGNED, *CODING),
        group=64,
        **PADS,
    ),
    Case(
        "ms.QLinearConv",
        *(codes("1 h56 w56 64"), *CODING, FILTERS, *SIGNED, *WIDE),
        channels_last=1,
        **PADS,
    ),
    Case("MatMulInteger", TOKENS, SQUARE, CODING[1]),
    Case("QLinearMatMul", TOKENS, *CODING, SQUARE, *SIGNED, *WIDE),
    Case("ms.MatMulInteger16", codes("t128 256", "int16"), constant(codes("256 256", "int16"))),
    Case("ms.MatMulIntegerToFloat", TOKENS, SQUARE, CODING[0], SIGNED[0], CODING[1]),
    Case("ms.DynamicQuantizeMatMul", FLOATS, SQUARE, *SIGNED, tolerance=2e-3),
    Case("ms.QGemm", codes("n64 768"), *CODING, SQUARE, *SIGNED, None, *WIDE),
    Case("ms.MatMulNBits", normal("1 1 2048"), *NIBBLES, **BLOCKS),
    Case("ms.MatMulNBits/prompt", normal("1 t32 2048"), *NIBBLES, **BLOCKS),
    Case(
        "ms.MatMulNBits/in_int8",
        *(normal("1 1 2048"), *NIBBLES),
        accuracy_level=4,
        tolerance=2e-2,
        **BLOCKS,
    ),
    Case(
        "ms.MatMulBnb4",
        *(normal("1 t8 1024"), constant(codes("524288")), constant(uniform("16384", 0.01, 0.1))),
        K=1024,
        N=1024,
        block_size=64,
        quant_type=1,
    ),
    Case(
        "ms.GatherBlockQuantized",
        constant(codes("8000 384")),
        integers("1 t128", 8000),
        constant(uniform("8000 24", 0.01, 0.03)),
        block_size=32,
    ),
    Case("ms.QLinearAdd", X, *CODING, X, *CODING, *WIDE),
    Case("ms.QLinearMul", X, *CODING, X, *CODING, *WIDE),
    Case("ms.QLinearLeakyRelu", X, *CODING, *WIDE),
    Case("ms.QLinearSigmoid", X, *CODING, 1 / 256, np.uint8(0)),
    Case("ms.QLinearSoftmax", codes("12 t128 t128"), *WIDE, 1 / 256, np.uint8(0), opset=13),
    Case("ms.QLinearConcat", *WIDE, X, *CODING, X, *WIDE, axis=1),
    Case("ms.QLinearWhere", flags(SHAPE), codes(SHAPE), *CODING, codes(SHAPE), *WIDE, *WIDE),
    Case("ms.QLinearAveragePool", X, *CODING, *CODING, kernel_shape=[3, 3], **PADS),
    Case("ms.QLinearGlobalAveragePool", image(codes("1 1280 h7 w7")), *CODING, *CODING),
    Case("ms.NhwcMaxPool", codes("1 h112 w112 64"), kernel_shape=[3, 3], strides=[2, 2], **PADS),
    Case(
        "ms.QAttention",
        *(TOKENS, constant(codes("768 2304", "int8")), weight("2304"), 0.02, 0.0005),
        *(None, CODING[1], SIGNED[1]),
        num_heads=12,
    ),
    Case(
        "ms.QEmbedLayerNormalization",
        *(integers("1 t128", n, "int32") for n in (8000, 2)),
        *(constant(codes(shape)) for shape in ("8000 768", "2048 768", "2 768", "768", "768")),
        *(None, *[CODING[0]] * 5, *[CODING[1]] * 5),
        outputs=2,
    ),
    Case(
        "ms.DynamicQuantizeLSTM",
        normal("t100 1 128"),
        *(constant(codes(f"1 {depth} 1024", "int8")) for depth in (128, 256)),
        *(*[None] * 5, *([0.002], np.int8([0])) * 2),
        hidden_size=256,
        tolerance=2e-2,
    ),
]

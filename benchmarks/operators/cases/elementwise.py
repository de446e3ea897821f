"""Cases of the operators that compute each element by itself, and of those that make tensors."""

import numpy as np
from onnx import TensorProto, numpy_helper

from benchmarks.operators.case import (
    Case,
    Node,
    codes,
    constant,
    flags,
    image,
    integers,
    normal,
    uniform,
    weight,
)

SHAPE, TOKENS = "1 64 h56 w56", "1 t128 3072"
X, FLAGS, INTS = image(SHAPE), flags(SHAPE), integers(SHAPE, 1000, "int32")
POSITIVE, UNIT = image(uniform(SHAPE, 0.01, 10)), image(uniform(SHAPE, -0.99, 0.99))
DOUBLES, HALVES = uniform(SHAPE, 0.01, 5, "float64"), normal(SHAPE, "float16")
LENGTH = Node("Squeeze", Node("Shape", flags("t4096")))  # a size that is free in the form `free`

_UNARY = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf
    IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh
    ThresholdedRelu"""
_BINARY = "Add Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum"

CASES = [
    *(Case(op, X) for op in _UNARY.split()),
    *(Case(op, UNIT) for op in ("Acos", "Asin", "Atanh", "Tan")),
    *(Case(op, POSITIVE) for op in ("Log", "Reciprocal", "Sqrt")),
    *(Case(op, X, X) for op in _BINARY.split()),
    *(Case(op, FLAGS, FLAGS) for op in ("And", "Or", "Xor")),
    *(Case(op, INTS, INTS) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(Case(f"{op}/float64", DOUBLES) for op in ("Exp", "Log", "Sigmoid", "Sin", "Sqrt", "Tanh")),
    *(Case(op, POSITIVE, version=29) for op in ("Expm1", "Log1p")),
    Case("Acosh", image(uniform(SHAPE, 1.01, 10))),
    Case("Not", FLAGS),
    Case("BitwiseNot", INTS),
    Case("BitShift", codes(SHAPE), integers(SHAPE, 8, "uint8"), direction="RIGHT"),
    Case("BitCast", normal(SHAPE), to=TensorProto.INT32, version=26),
    Case("Add/channels", X, weight("64 1 1")),
    Case("Add/outer", normal("t512 1"), normal("1 s512")),
    Case("Add/float16", HALVES, HALVES),
    Case("Mul/rgb", normal("1 h480 w640 3"), weight("3")),
    Case("Mul/int64", integers(SHAPE, 1000), integers(SHAPE, 1000)),
    Case("Sum/of_6", *[X] * 6),
    Case("Div", X, POSITIVE),
    Case("Div/int64", integers(SHAPE, 10**6), integers(SHAPE, 100, low=1)),
    Case("Mod", integers(SHAPE, 10**6), 80),
    Case("Mod/float32", normal(SHAPE, scale=20), uniform(SHAPE, 1, 5), fmod=1),
    Case("Pow", POSITIVE, UNIT),
    Case("Pow/square", X, 2.0),
    Case("Pow/gamma", POSITIVE, 2.2),
    Case("Pow/float64", DOUBLES, DOUBLES),
    Case("PRelu", X, weight("64 1 1")),
    Case("Clip", X, 0.0, 6.0),
    Case("Where", FLAGS, X, X),
    Case("Where/mask", flags("1 1 t128 t128"), normal("1 12 t128 t128"), -100.0),
    Case("Dropout", X),
    Case("Swish", X, version=24),
    Case("Gelu/tanh", normal(TOKENS), approximate="tanh"),
    Case("SwiGLU", normal(TOKENS), normal(TOKENS), version=28),
    Case("GeGLU", normal(TOKENS), normal(TOKENS), version=29),
    Case("ms.Gelu", normal(TOKENS)),
    Case("ms.QuickGelu", normal(TOKENS)),
    Case("ms.BiasGelu", normal(TOKENS), weight("3072")),
    Case("ms.FastGelu", normal(TOKENS), weight("3072")),
    Case("Cast", X, to=TensorProto.FLOAT16),
    Case("Cast/from_float16", HALVES, to=TensorProto.FLOAT),
    Case("Cast/from_uint8", codes("1 3 h480 w640"), to=TensorProto.FLOAT),
    Case("Cast/to_int64", normal(SHAPE, scale=100), to=TensorProto.INT64),
    Case("CastLike", INTS, constant(normal("1"))),
    Case("Constant", value=numpy_helper.from_array(np.arange(4096, dtype=np.float32))),
    Case("ConstantOfShape", Node("Shape", normal(SHAPE))),
    Case("EyeLike", normal("t512 t512")),
    Case("Range", 0, LENGTH, 1),
    Case("ms.Range", 0, LENGTH, 1),
    *(Case(f"{name}Window", LENGTH) for name in ("Blackman", "Hamming", "Hann")),
    *(Case(op, shape=[1, 4, 64, 64], tolerance=None) for op in ("RandomNormal", "RandomUniform")),
    Case("RandomNormalLike", normal(SHAPE), tolerance=None),
    Case("RandomUniformLike", normal(SHAPE), tolerance=None),
    Case("Bernoulli", uniform(SHAPE, 0, 1), tolerance=None),
    Case("Multinomial", normal("n8 32000"), sample_size=512, tolerance=None),
]

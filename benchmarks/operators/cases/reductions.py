"""Cases of reductions, norms, losses, scans and sorts."""

import numpy as np

from benchmarks.operators.case import (
    Case,
    Tensor,
    constant,
    flags,
    image,
    integers,
    normal,
    uniform,
    weight,
)

SHAPE = "1 64 h56 w56"
X, TOKENS, LOGITS = image(SHAPE), normal("1 t128 768"), normal("n16 32000")
NEAR_ONE, SCALE, BIAS = uniform("t1000 256", 0.99, 1.01), weight("768"), weight("768")
CHANNELS, CLASSES = weight("64"), "1 21 h128 w128"
_REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"]


def _boxes(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    corners = random.random((*shape[:-1], 2))
    return np.concatenate([corners, corners + random.random(corners.shape) / 5], -1)


CASES = [
    *(Case(f"Reduce{kind}", TOKENS, [-1]) for kind in _REDUCTIONS),
    *(Case(f"Reduce{kind}/channels", X, [1]) for kind in ("L2", "LogSumExp", "Max", "Mean")),
    *(Case(f"Reduce{kind}/all", normal(SHAPE)) for kind in ("Max", "Sum")),
    *(Case(f"Reduce{kind}/columns", normal("t1024 s1024"), [0]) for kind in ("Min", "Sum")),
    *(Case(f"Reduce{kind}/rows_of_3", normal("t100000 3"), [1]) for kind in ("Max", "Sum")),
    Case("ReduceMean/pixels", X, [2, 3]),
    Case("ReduceMean/height", X, [2]),
    Case("ReduceMean/columns_of_3", normal("t100000 3"), [0]),
    Case("ReduceSum/int64", integers("n64 t512", 2), [1]),
    Case("ReduceMax/bool", flags("n256 t1024"), [1]),
    Case("ReduceLogSum", uniform("1 t128 768", 0, 1), [-1]),
    Case("ReduceProd", NEAR_ONE, [1]),
    *(Case(op, image("1 512 h28 w28")) for op in ("GlobalAveragePool", "GlobalMaxPool")),
    Case("GlobalAveragePool/7x7", image("1 2048 h7 w7")),
    Case("GlobalLpPool", X),
    Case("ArgMax", LOGITS, axis=1),
    Case("ArgMax/all", normal("t1000000")),
    Case("ArgMax/channels", image(CLASSES), axis=1),
    Case("ArgMax/rows_of_10", normal("t20000 10"), axis=1),
    Case("ArgMin", normal("t512 1024"), axis=1),
    Case("ArgMin/columns", normal("t512 1024"), axis=0, select_last_index=1),
    Case("Hardmax", normal("t512 1000")),
    Case("Softmax", normal("1 12 t128 t128")),
    Case("Softmax/vocabulary", LOGITS),
    Case("Softmax/channels", image(CLASSES), axis=1),
    Case("Softmax/rows_of_2", normal("t100000 2")),
    Case("Softmax/bins", normal("1 16 4 t8400"), axis=1),
    Case("Softmax/float64", normal("t128 1000", "float64")),
    Case("LogSoftmax", LOGITS),
    Case("LogSoftmax/channels", image(CLASSES), axis=1),
    Case("BatchNormalization", X, *[CHANNELS] * 3, constant(uniform("64", 0.5, 2))),
    Case("InstanceNormalization", X, CHANNELS, CHANNELS),
    Case("InstanceNormalization/1d", image("1 64 t8000"), CHANNELS, CHANNELS),
    Case("GroupNormalization", image("1 320 h32 w32"), *[weight("320")] * 2, num_groups=32),
    Case("GroupNormalization/one_group", X, CHANNELS, CHANNELS, num_groups=1),
    Case("LayerNormalization", TOKENS, SCALE, BIAS),
    Case("LayerNormalization/rows_of_24", normal("1 t12544 24"), *[weight("24")] * 2),
    Case("LayerNormalization/float16", normal("t128 768", "float16"), weight("768", "float16")),
    Case("RMSNormalization", TOKENS, SCALE, version=23),
    Case("SimplifiedLayerNormalization", TOKENS, SCALE),
    Case("ms.SkipLayerNormalization", TOKENS, TOKENS, SCALE, BIAS, BIAS),
    Case("ms.SkipSimplifiedLayerNormalization", TOKENS, TOKENS, SCALE),
    Case("LpNormalization", TOKENS),
    Case("LpNormalization/channels", X, axis=1),
    Case("MeanVarianceNormalization", X),
    Case("LRN", X, size=5),
    Case("NegativeLogLikelihoodLoss", normal("n512 1000"), integers("n512", 1000)),
    Case("SoftmaxCrossEntropyLoss", normal("n512 1000"), integers("n512", 1000)),
    Case("SoftmaxCrossEntropyLoss/pixels", normal(CLASSES), integers("1 h128 w128", 21)),
    Case("TopK", LOGITS, [50], outputs=2),
    Case("TopK/experts", normal("t2048 64"), [2], outputs=2),
    Case("TopK/anchors", normal("1 t25200"), [1000], outputs=2),
    Case("TopK/columns", normal("1000 t256"), [5], axis=0, outputs=2),
    Case("Unique", integers("t100000", 5000), outputs=4),
    Case("ms.Unique", integers("t100000", 5000, "float32"), outputs=3),
    Case("NonMaxSuppression", Tensor("1 t8400 4", _boxes), normal("1 80 t8400"), [100], 0.5, 2.5),
    Case("CumSum", normal("n256 t1024"), 1),
    Case("CumSum/first", normal("t2048 1024"), 0),
    Case("CumSum/tokens", normal("1 t1000 192"), 1, reverse=1, exclusive=1),
    Case("CumSum/height", X, 2),
    Case("CumSum/int64", integers("n32 t512", 2), 1),
    Case("CumProd", NEAR_ONE, 0, version=26),
    Case("LogCumSumExp", normal("n64 t256"), axis=1, version=29),
]

"""Cases of the operators that move, pick or write elements."""

import numpy as np

from benchmarks.operators.case import (
    Case,
    Node,
    Tensor,
    codes,
    flags,
    image,
    integers,
    normal,
    weight,
)

SHAPE, END = "1 64 h56 w56", 1 << 30
X, PLAIN, TOKENS = image(SHAPE), normal(SHAPE), normal("1 t128 768")
TABLE, ROWS = normal("10000 64"), normal("t5000 64")
DISTINCT = Tensor("t5000 1", lambda random, _: random.permutation(10000)[:5000, None], "int64")
SHUFFLED = Tensor("t512 512", lambda random, shape: random.random(shape).argsort(), "int64")


def _margins(width: int, rank: int = 2) -> list[int]:
    return [0, 0, *[width] * rank] * 2


CASES = [
    Case("Identity", X),
    Case("Reshape", X, [1, 64, -1]),
    Case("Flatten", PLAIN),
    Case("Squeeze", PLAIN, [0]),
    Case("Unsqueeze", X, [2]),
    Case("ms.ExpandDims", PLAIN, np.int32(0)),
    Case("Shape", PLAIN),
    Case("Size", PLAIN),
    Case("Transpose", normal("t2048 s2048")),
    Case("Transpose/heads", normal("1 t128 12 64"), perm=[0, 2, 1, 3]),
    Case("Transpose/keys", normal("1 t512 12 64"), perm=[0, 2, 3, 1]),
    Case("Transpose/to_nhwc", normal("1 128 h128 w128"), perm=[0, 2, 3, 1]),
    Case("Transpose/to_nchw", normal("1 h56 w56 96"), perm=[0, 3, 1, 2]),
    Case("Transpose/rgb", normal("1 h480 w640 3"), perm=[0, 3, 1, 2]),
    Case("Transpose/to_rgb_uint8", codes("1 3 h480 w640"), perm=[0, 2, 3, 1]),
    Case("Transpose/windows", normal("1 h8 7 w8 7 96"), perm=[0, 1, 3, 2, 4, 5]),
    Case("Transpose/anchors", normal("1 3 85 h80 w80"), perm=[0, 1, 3, 4, 2]),
    Case("Transpose/pixels", X, perm=[0, 1, 3, 2]),
    Case("DepthToSpace", X, blocksize=2),
    Case("DepthToSpace/to_rgb", image("1 48 h128 w128"), blocksize=4, mode="CRD"),
    Case("SpaceToDepth", image("1 16 112 112"), blocksize=2),
    Case("SpaceToDepth/rgb", normal("n1 3 416 416"), blocksize=2),
    Case("Concat", X, X, axis=1),
    Case("Concat/of_12", *[image("1 32 h28 w28")] * 12, axis=1),
    Case("Concat/cache", normal("1 12 t511 64"), normal("1 12 1 64"), axis=2),
    Case("Concat/last", *[normal("1 t8400 2")] * 2, normal("1 t8400 80"), axis=2),
    Case("Concat/stack", *[normal("h256 w256 1")] * 3, axis=2),
    Case("Concat/pairs", *[normal("1 32 t256 32 1")] * 2, axis=4),
    Case("Concat/40_numbers", *[normal("n1 1")] * 40, axis=1),
    Case("Split", X, axis=1, num_outputs=2, outputs=2),
    Case("Split/qkv", normal("1 t128 2304"), axis=2, num_outputs=3, outputs=3),
    Case("Split/boxes", normal("1 t25200 4"), axis=2, num_outputs=4, outputs=4),
    Case("Split/40_numbers", normal("n1 40"), axis=1, num_outputs=40, outputs=40),
    Case("Slice", X, [16], [48], [1]),
    Case("Slice/crop", X, [4, 4], [-4, -4], [2, 3]),
    Case("Slice/strided", image("1 3 h640 w640"), [0, 1], [END, END], [2, 3], [2, 2]),
    Case("Slice/bgr", codes("1 h480 w640 3"), [-1], [-END], [3], [-1]),
    Case("Slice/flip", X, [-1], [-END], [3], [-1]),
    Case("CenterCropPad", image("1 3 h256 w256"), [224, 224], axes=[2, 3]),
    Case("Expand", normal("1 1 1 t128"), [1, 12, 128, 1]),
    Case("Expand/last", normal("1 t4096 1"), [1, 1, 64]),
    Case("Tile", X, [1, 1, 2, 2]),
    Case("Tile/channels", image("1 1 h224 w224"), [1, 3, 1, 1]),
    Case("Tile/short_rows", normal("t8400 2"), [1, 16]),
    Case("Pad", X, _margins(2), 1.0, last=True),
    Case("Pad/reflect", X, _margins(3), mode="reflect", last=True),
    Case("Pad/reflect_1d", image("1 32 t64000"), _margins(9, 1), mode="reflect"),
    Case("Pad/edge", image("1 3 h480 w640"), _margins(8), mode="edge"),
    Case("Pad/wrap", X, _margins(2), mode="wrap"),
    Case("ms.Pad", PLAIN, _margins(2)),
    Case("Trilu", normal("12 t256 t256"), upper=0),
    Case("ms.Trilu", normal("t512 t512")),
    Case("OneHot", integers("t512", 1000), 1000, [0.0, 1.0]),
    Case("OneHot/pixels", integers("1 h128 w128", 21), 21, [0.0, 1.0], axis=1),
    Case("ReverseSequence", normal("t200 16 256"), integers("16", 200, low=100)),
    Case("NonZero", flags("h512 w512")),
    Case("Compress", normal("t8400 84"), flags("t8400"), axis=0),
    Case("Compress/flat", normal("t200000"), flags("t200000")),
    Case("Gather", weight("30000 384"), integers("1 t512", 30000)),
    Case("Gather/channels", X, np.arange(64).reshape(2, 32).T.ravel(), axis=1),
    Case("Gather/last", normal("n256 1024"), integers("t512", 1024), axis=1),
    Case("Gather/numbers", weight("256"), integers("h480 w640", 256)),
    Case("Gather/one_column", normal("1 t25200 85"), 4, axis=2),
    Case("GatherElements", normal("12 t256 512"), integers("12 t256 t256", 512), axis=2),
    Case("GatherElements/first", normal("1000 256"), integers("t512 256", 1000)),
    Case("GatherND", normal("128 128 64"), integers("t5000 2", 128)),
    Case("GatherND/numbers", normal("512 512"), integers("t100000 2", 512)),
    Case("ms.GatherND", TABLE, integers("t5000 1", 10000)),
    Case("ScatterND", TABLE, DISTINCT, ROWS),
    Case("ScatterND/add", TABLE, integers("t50000 1", 10000), normal("t50000 64"), reduction="add"),
    Case("ScatterElements", normal("t512 512"), SHUFFLED, normal("t512 512"), axis=1),
    Case("ScatterElements/add", TABLE, Node("Tile", DISTINCT, [1, 64]), ROWS, reduction="add"),
    Case("Scatter", normal("t512 512"), SHUFFLED, normal("t512 512"), axis=1, version=10),
    Case(
        "TensorScatter", normal("1 8 t1024 64"), normal("1 8 1 64"), integers("1", 256), version=24
    ),
    Case("Pack", integers("n512 1024", 16, "uint8"), bits=4, version=29),
    Case("Unpack", codes("n512 512"), 1024, bits=4, version=29),
]

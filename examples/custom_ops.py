"""Two operators that Tilewright has never seen. Each is fused, tuned and built with no schedule.

tune model.onnx --plugin examples/custom_ops.py     # for a model that uses them
python examples/custom_ops.py                       # each alone, as a function
"""

import numpy as np

import tilewright as tw
from tilewright.ir import Constant, te


@tw.register_op(onnx="example.L1Distance", torch="example::l1_distance")
def l1_distance(a, b):
    """Between every row of a and every row of b: a contraction that is not multiply-add."""
    k = te.axis(a.shape[1])
    shape = a.shape[0], b.shape[0]
    return te.compute(shape, lambda i, j: te.reduce("add", [k], abs(a[i, k] - b[j, k])))


def product(a, b):
    k = te.axis(a.shape[1])
    shape = a.shape[0], b.shape[1]
    return te.compute(shape, lambda i, j: te.reduce("add", [k], a[i, k] * b[k, j]))


@tw.register_op(onnx="example.GatedMLP", torch="example::gated_mlp")
def gated_mlp(x, gate, up, down, *, beta=1.0):
    g, u = product(x, gate), product(x, up)
    hidden = te.compute(g.shape, lambda *i: g[i] / (1 + te.apply("exp", -beta * g[i])) * u[i])
    return product(hidden, down)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x, y, w = (random.standard_normal((n, 256), np.float32) / 16 for n in (128, 500, 256))
    for define, args in ((l1_distance, (x, y)), (gated_mlp, (x, *[Constant(w)] * 3))):
        module = tw.from_te(define, *args)
        print(define.__name__, tw.tune(module, trials=30, db="custom.db"))
        function = tw.build(module, db="custom.db")
        print(function(*args[: len(function.inputs)])[0].shape)

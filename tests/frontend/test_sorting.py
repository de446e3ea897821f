"""TopK, Unique and NonMaxSuppression against plain NumPy, on each path of their sorts."""

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import tasks_of
from tests.networks import Net, assert_agrees, onnxruntime_outputs
from tilewright.base.dtypes import DTYPES, numpy_type
from tilewright.ir.evaluator import evaluate
from tilewright.ir.prim import Opaque


def orders(n, dtype="float32"):
    """Rows of n values: of every bit pattern, ordered, tied, and crowded at every scale."""
    random, kind = np.random.default_rng(n), numpy_type(dtype)
    anything = random.integers(256, size=n * kind.itemsize, dtype="uint8").view(kind)
    if "float" in dtype:
        extremes = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 1e-40, -1], "float64")
    elif dtype == "bool":
        anything, extremes = anything.view("uint8") > 127, np.array([False, True])
    else:
        extremes = np.array([np.iinfo(kind).min, np.iinfo(kind).max, 0, 1], kind)
    rising = anything[np.argsort(ranks(anything))]
    crowded = np.uint64(1) << random.integers(8 * kind.itemsize, size=n).astype("uint64")
    crowded = crowded.astype(f"uint{8 * kind.itemsize}")
    rows = [anything, rising, rising[::-1], anything[:1].repeat(n), random.choice(extremes, n)]
    rows += [random.integers(5, size=n), crowded > 1 if dtype == "bool" else crowded.view(kind)]
    return np.stack([row.astype(kind) for row in rows])


def ranks(x):
    """Integers that are ordered and tied as the values are, with every NaN highest."""
    with np.errstate(invalid="ignore"):
        plain = x.astype("float64") if "float" in x.dtype.name else x
    return np.unique(plain, return_inverse=True)[1].reshape(x.shape)


def top(x, k, largest=True, axis=-1):
    order = np.argsort(-ranks(x) if largest else ranks(x), axis, kind="stable")
    positions = order.take(range(k), axis)
    return np.take_along_axis(x, positions, axis), positions


def unique(x, in_order=True):
    _, firsts, owners, counts = np.unique(ranks(x), True, True, True, axis=0)
    order = np.arange(len(firsts)) if in_order else np.argsort(firsts)
    return x[firsts[order]], firsts[order], np.argsort(order)[owners.ravel()], counts[order]


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        with np.errstate(invalid="ignore"):
            a, b = (x.astype("float64") if "float" in x.dtype.name else x for x in (a, b))
        np.testing.assert_array_equal(a, b)


def built(net, *outputs, **options):
    return tw.build(tw.from_onnx(net.model(*outputs), **options), threads=2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_is_ranked_over_its_whole_range(dtype):
    net, x, largest = Net(), orders(3000, dtype), DTYPES.index(dtype) % 2
    outputs = net.TopK(net.input(*x.shape, dtype=dtype), [700], largest=largest, outputs=2)
    assert_same(built(net, *outputs)(x), top(x, 700, largest))


@pytest.mark.parametrize("largest", [0, 1])
def test_any_number_of_the_best_comes_in_order_from_rows_of_any_length(largest):
    net = Net()
    x, k = net.input("rows", "n"), net.input(1, dtype="int64")
    dims = {"rows": (1, 1000), "n": (1, 1 << 32)}
    model = built(net, *net.TopK(x, k, largest=largest, outputs=2), dims=dims)
    for n in (1, 2, 17, 25, 31, 32, 33, 100, 20011):
        x = np.tile(orders(n), (19 if n < 200 else 1, 1))  # more rows than there are tasks
        for k in {min(k, n) for k in (0, 1, 2, 16, 17, 40, n // 4, n // 4 + 1, n - 1, n)}:
            assert_same(model(x, np.array([k])), top(x, k, largest))
    with pytest.raises(tw.TilewrightError, match="elements among"):
        model(orders(5), np.array([6]))


def test_an_inner_axis_is_ranked():
    net, x = Net(), orders(5 * 90).reshape(7, 90, 5)
    given = net.input(*x.shape)
    outputs = (y for k in (3, 90) for y in net.TopK(given, [k], axis=1, outputs=2))
    assert_same(built(net, *outputs)(x), [*top(x, 3, axis=1), *top(x, 90, axis=1)])


@pytest.mark.parametrize(("dtype", "in_order"), [("float16", 1), ("int64", 0)])
def test_unique_finds_the_first_of_each_value(dtype, in_order):
    net = Net()
    outputs = net.Unique(net.input("n", dtype=dtype), sorted=in_order, outputs=4)
    model = built(net, *outputs, dims={"n": (1, 10**7)})
    for x in (*orders(1, dtype), *orders(40, dtype), *orders(5000, dtype)):
        assert_same(model(x), unique(x, in_order))


def test_unique_compares_rows_as_words():
    net, random = Net(), np.random.default_rng(0)
    outputs = net.Unique(net.input("n", "width"), axis=0, outputs=4)
    model = built(net, *outputs, dims={"n": (1, 10**4), "width": (0, 100)})
    for n, width in ((1, 3), (300, 1), (3000, 3), (500, 40)):
        x = random.choice(np.float32([0, -0.0, 1, np.nan]), (n, width))
        x[:, : width // 2] = x[0, : width // 2]  # the first columns decide nothing
        for each in (x, x[random.integers(n, size=n)], orders(n * width)[0].reshape(n, width)):
            assert_same(model(each), unique(each))
    assert model(np.zeros((3, 0), "float32"))[3].tolist() == [3]


def test_unique_takes_more_values_than_the_limit_on_other_sizes_from_data():
    net, n = Net(), 2**20 + 5
    model = built(net, net.Unique(net.input(n, dtype="int32")))
    x = np.arange(n, dtype="int32")
    assert_same(model(x[::-1]), [x])


def detections(batch, classes, n):
    """Boxes with their corners either way round, and scores with many ties."""
    random = np.random.default_rng(n)
    corners = random.random((batch, n, 2), "float32")
    others = corners + random.uniform(-0.3, 0.3, corners.shape).astype("float32")
    scores = random.integers(200, size=(batch, classes, n)).astype("float32") / 200
    return np.concatenate([corners, others], 2), scores


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_agrees_for_few_and_many_boxes(centred):
    net = Net()
    tensors = net.input("batch", "n", 4), net.input("batch", "classes", "n")
    most = net.input(1, name="most", dtype="int64")
    limits = net.input(1, name="overlap"), net.input(1, name="lowest")
    model = net.model(net.NonMaxSuppression(*tensors, most, *limits, center_point_box=centred))
    feeds = [
        {"x": abs(boxes), "y": scores, "most": np.array([most])}
        | {"overlap": np.float32([overlap]), "lowest": np.float32([lowest])}
        for boxes, scores in (detections(1, 1, 1), detections(3, 30, 9), detections(2, 2, 1500))
        for most, overlap in ((0, 0.5), (5, 0), (20, 0.3), (2**62, 0.6), (2**62, 1))
        for lowest in (-1, 0.5, 0.99, 2)
    ]
    assert_agrees(model, *feeds, dims={"batch": (1, 4), "classes": (1, 80), "n": (1, 10**5)})


def test_suppression_drops_a_nan_score_and_keeps_a_nan_box():
    net = Net()
    kept = net.NonMaxSuppression(net.input(1, 5, 4), net.input(1, 1, 5), [9], np.float32([0.5]))
    boxes = np.float32([[[0, 0, 1, 1]] * 4 + [[np.nan, 0, 1, 1]]])
    scores = np.float32([[[np.nan, -0.0, 0, -np.inf, -1]]])
    assert built(net, kept)(boxes, scores)[0].tolist() == [[0, 0, 1], [0, 0, 4]]


def sorts_of_every_kind(net, x, rows, boxes, scores):
    outputs = [*net.TopK(x, [3], outputs=2), *net.TopK(x, [18], largest=0, outputs=2)]
    outputs += net.Unique(rows, axis=0, sorted=0, outputs=4)
    return net.model(*outputs, net.NonMaxSuppression(boxes, scores, [12], np.float32([0.2])))


def test_the_evaluator_sorts_too():
    x, rows, boxes = orders(90)[[1]], orders(30)[4:6].T.copy(), detections(1, 1, 33)
    net = Net()
    inputs = (net.input(*a.shape, name=f"x{n}") for n, a in enumerate((x, rows, *boxes)))
    module = tw.from_onnx(sorts_of_every_kind(net, *inputs))
    alone = Net()
    kept = alone.model(alone.NonMaxSuppression(*boxes, [12], np.float32([0.2])))
    expected = [*top(x, 3), *top(x, 18, False), *unique(rows, False)]
    expected += onnxruntime_outputs(kept, {})
    assert_same(evaluate(module, x, rows, *boxes), expected)


def test_nothing_is_sorted_where_there_is_nothing():
    net = Net()
    shapes = (0, 20), (0, 2), (1, 0, 4), (1, 2, 0)
    inputs = (net.input(*shape, name=f"x{n}") for n, shape in enumerate(shapes))
    model = tw.build(tw.from_onnx(sorts_of_every_kind(net, *inputs)))
    found = model(*(np.zeros(shape, "float32") for shape in shapes))
    assert [y.shape for y in found] == [*[(0, 3)] * 2, *[(0, 18)] * 2, (0, 2), *[(0,)] * 3, (0, 3)]


def test_suppression_takes_as_few_boxes_as_a_filter_leaves():
    net, (boxes, scores) = Net(), detections(1, 2, 40)
    given, mask = (net.input(1, 40, 4), net.input(1, 2, 40)), net.input(40, dtype="bool")
    left = (net.Compress(x, mask, axis=axis) for axis, x in enumerate(given, 1))
    model = net.model(net.NonMaxSuppression(*left, [9], np.float32([0.2])))
    assert_agrees(model, *({"x": boxes, "y": scores, "z": np.arange(40) < n} for n in (0, 1, 35)))


def test_suppression_decodes_only_the_boxes_that_it_takes():
    net = Net()
    boxes, scores = net.Exp(net.input(1, 500, 4)), net.input(1, 8, 500)
    kept = net.NonMaxSuppression(boxes, scores, [9], np.float32([0.3]), center_point_box=1)
    assert_agrees(net.model(kept))
    ordinary = [
        t.func for t in tasks_of(net.model(kept)) if not isinstance(t.func.stages[0], Opaque)
    ]
    assert [len(func.outputs[0].shape) for func in ordinary] == [0, 2]  # the count and the result

"""Any sampled schedule, on awkward sizes, equals the definition and touches nothing else."""

import os
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.kernels import guarded_kernel, tasks_of
from tests.networks import Net
from tilewright.backend import backends_for
from tilewright.base.dtypes import numpy_type
from tilewright.ir import te
from tilewright.options.settings import Settings
from tilewright.schedule.rules import Structure, structure_of
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample

SEEDS = range(int(os.environ.get("SCHEDULE_SEEDS", "12")))


class Case(Net):
    """A network of random sizes, some of which may be left free."""

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.pick, self.dims = random.Random(seed).choice, {}
        self.is_free = seed % 4 == 3

    def size(self, *options):
        if not self.is_free:
            return self.pick(options)
        self.dims[f"n{len(self.dims)}"] = min(options), max(options) + 3
        return f"n{len(self.dims) - 1}"

    def activation(self, x):
        return self.pick([self.Identity, self.Relu, self.gelu, self.Sigmoid])(x)


def matmul(net):
    depth, width = net.pick([1, 3, 17, 64, 530]), net.pick([1, 5, 16, 37, 100])
    x = net.input(net.size(1, 3), net.size(1, 2, 7, 25, 50), depth)
    return net.activation(net.linear(x, depth, width))


def large_matmul(net):
    depth, width = net.pick([260, 514, 1030]), net.pick([257, 300, 384])
    rows = net.size(1, 2), net.size(49, 64, 75)
    x = net.input(*rows, depth)
    if net.pick([False, True]):  # a shuffle that the product cannot take into its indexing
        pairs = net.Reshape(
            net.Concat(net.Slice(x, [1], [depth], [2]), net.Slice(x, [0], [1], [2]), axis=2),
            [0, 0, 2, -1],
        )
        x = net.Reshape(net.Transpose(pairs, perm=[0, 1, 3, 2]), [0, 0, -1])
    return net.activation(net.Add(net.linear(x, depth, width), net.input(*rows, width)))


def batched_matmul(net):
    batch, rows, depth, width = (
        net.pick([1, 3]),
        net.size(1, 9, 40),
        net.size(1, 7, 33),
        net.size(2, 19, 48),
    )
    if net.pick([False, True]):
        right = net.Transpose(net.input(batch, width, depth), perm=[0, 2, 1])
    else:
        right = net.input(net.pick([1, batch]), depth, width)
    return net.MatMul(net.input(batch, rows, depth), right)


def thin_matmul(net):
    """A product with a short side or a deep sum, whose right operand lies either way."""
    long, short, depth = net.size(9, 70), net.pick([2, 3, 5]), net.size(40, 150, 700, 1300)
    rows, columns = net.pick([(long, short), (short, long), (long, 19)])
    x = net.input(net.pick([1, 2]), rows, depth)
    if isinstance(depth, int) and isinstance(columns, int) and net.pick([False, True]):
        return net.activation(net.linear(net.activation(x), depth, columns))
    if net.pick([False, True]):
        return net.MatMul(x, net.input(depth, columns))
    return net.activation(net.MatMul(x, net.Transpose(net.input(columns, depth))))


def convolution(net):
    groups, rank = net.pick([1, 1, 2, 6]), net.pick([1, 2, 2, 2, 3])
    channels, filters = groups * net.pick([1, 3, 4, 10]), groups * net.pick([1, 2, 4, 21])
    size, strides, dilations = (
        [net.pick(each) for _ in range(rank)] for each in ([1, 2, 3], [1, 1, 2], [1, 1, 2])
    )
    x = net.input(net.pick([1, 2]), channels, *(net.size(5, 8, 13) for _ in range(rank)))
    pads = [net.pick([0, 1, 2]) for _ in range(2 * rank)]
    x = net.conv(x, channels, channels, *[1] * rank) if net.pick([False, True]) else x
    return net.activation(
        net.conv(
            x,
            channels,
            filters,
            *size,
            group=groups,
            strides=strides,
            dilations=dilations,
            pads=pads,
        )
    )


def deep_convolution(net):
    """Its sums are long enough to be taken in blocks."""
    channels, size = net.pick([(67, 3), (130, 3), (135, 2)])
    x = net.input(net.pick([1, 2]), channels, net.size(5, 7), net.size(6, 9))
    window = {"pads": [net.pick([1, 2])] * 4, "strides": [net.pick([1, 2])] * 2}
    return net.conv(x, channels, net.pick([7, 70]), size, size, dilations=[2, 2], **window)


def winograd(net):
    channels, filters, rank = net.pick([33, 64]), net.pick([40, 67]), net.pick([1, 2, 2, 2])
    x = net.input(net.size(1, 2), *(net.size(13, 24, 31) for _ in range(rank)), channels)
    x = net.Transpose(x, perm=[0, rank + 1, *range(1, rank + 1)])
    size, pad = net.pick([3, 3, 5]), net.pick([0, 1, 2])
    window = {"pads": [pad] * 2 * rank, "strides": [net.pick([1, 1, 2])] * rank}
    window["dilations"] = [net.pick([1, 1, 2]) for _ in range(rank)]
    y = net.activation(net.conv(x, channels, filters, *[size] * rank, **window))
    return (
        net.Transpose(y, perm=[0, *range(2, rank + 2), 1]) if net.pick([False, True, True]) else y
    )


def long_filter(net):
    """A filter along one axis of a signal or an image, which may be wide, dilated or strided."""
    channels, taps = net.pick([33, 64]), net.pick([2, 3, 4, 5, 7, 8, 11, 11, 16, 23])
    stride, dilation = net.pick([(1, 1), (1, 1), (1, 2), (1, 3), (1, 5), (2, 1), (3, 1)])
    sides = [net.size(131, 200, 257), *net.pick([[], [], [3]])]
    order = net.pick([1, -1])

    def along(value, elsewhere):
        return [value, elsewhere][: len(sides)][::order]

    x = net.input(net.size(1, 2), *sides[::order], channels)
    x = net.Transpose(x, perm=[0, len(sides) + 1, *range(1, len(sides) + 1)])
    x = net.pick([net.Identity, net.Relu, net.Sin])(x)
    reach = dilation * (taps - 1)
    before, after = net.pick([(0, 0), (reach, 0), (reach // 2, reach // 2)])
    window = {"strides": along(stride, 1), "dilations": along(dilation, 1)}
    pads = along(before, 0) + along(after, 0)
    y = net.conv(x, channels, net.pick([40, 67]), *along(taps, 1), pads=pads, **window)
    return net.Transpose(net.activation(y), perm=[0, *range(2, len(sides) + 2), 1])


def single_filter(net):
    channels, rank, taps = net.pick([8, 21, 32, 150]), net.pick([1, 2]), net.pick([2, 3, 7])
    x = net.input(net.size(1, 2), *(net.size(7, 18) for _ in range(rank)), channels)
    x = net.activation(net.Transpose(x, perm=[0, rank + 1, *range(1, rank + 1)]))
    window = {"pads": [net.pick([0, 1, 3])] * 2 * rank, "strides": [net.pick([1, 2])] * rank}
    return net.activation(net.conv(x, channels, 1, *[taps] * rank, **window))


def stencil(net):
    channels, size, stride = net.pick([3, 8, 21, 40]), net.pick([2, 3, 5]), net.pick([1, 2])
    x = net.conv(
        net.input(net.pick([1, 2]), 2, net.size(7, 12), net.size(6, 15, 19)), 2, channels, 1, 1
    )
    window = {
        "kernel_shape": [size] * 2,
        "strides": [stride] * 2,
        "pads": [net.pick([0, 1]) for _ in range(4)],
    }
    pools = [
        net.MaxPool,
        net.AveragePool,
        lambda x, **w: net.conv(x, channels, channels, size, size, group=channels, **w),
    ]
    y = net.activation(net.pick(pools)(x, **window))
    return net.GlobalAveragePool(net.conv(y, channels, 11, 1, 1))


def windows(net):
    """A pool or a depthwise filter of any rank, whose input and output each have either layout."""
    channels, rank = net.pick([1, 3, 9, 21, 40]), net.pick([1, 2, 2, 2, 3])
    sides = [*[net.size(9, 14) for _ in range(rank - 1)], net.size(11, 19, 40)]
    x = net.input(net.pick([1, 2]), channels, *sides)
    if net.pick([False, True]):
        x = net.input(net.pick([1, 2]), *sides, channels)
        x = net.Transpose(x, perm=[0, rank + 1, *range(1, rank + 1)])
    size = [net.pick([1, 2, 3, 5, 9]) for _ in range(rank - 1)] + [net.pick([2, 3, 8, 19])]
    window = {"kernel_shape": size, "strides": [net.pick([1, 1, 2, 3]) for _ in size]}
    window["pads"] = [n // 2 for n in size] + [net.pick([n // 2, n // 3]) for n in size]

    def depthwise(x, **window):
        return net.conv(x, channels, channels, *size, group=channels, **window)

    y = net.activation(net.pick([net.MaxPool, net.AveragePool, depthwise])(x, **window))
    return net.Transpose(y, perm=[0, *range(2, rank + 2), 1]) if net.pick([False, True]) else y


def long_window(net):
    """A window that is long along one dimension, in either layout."""
    channels, taps = net.pick([1, 3, 21]), net.pick([7, 24, 25, 36, 61])
    sides, size = [net.size(64, 75), net.size(3, 10)], [taps, net.pick([1, 1, 2])]
    order = net.pick([1, -1])
    x = net.input(1, channels, *sides[::order])
    if net.pick([False, True]):
        x = net.Transpose(net.input(1, *sides[::order], channels), perm=[0, 3, 1, 2])
    window = {"kernel_shape": size[::order], "strides": [net.pick([1, 1, 2]), 1][::order]}
    window["pads"] = [net.pick([0, taps // 2]), 0][::order] * 2

    def depthwise(x, **window):
        return net.conv(x, channels, channels, *size[::order], group=channels, **window)

    y = net.pick([net.MaxPool, net.MaxPool, net.AveragePool, depthwise])(x, **window)
    return net.Transpose(y, perm=[0, 2, 3, 1]) if net.pick([False, True]) else y


def channels_first(net):
    """A convolution that is flipped, or that transposes its input or its result."""
    channels, rank = net.pick([1, 3, 17, 40]), net.pick([1, 2])
    size, stride = net.pick([1, 1, 3, 10]), net.pick([1, 1, 2, 5])
    sides = [*(net.size(5, 7) for _ in range(rank - 1)), net.size(50, 101, 270)]
    x = net.input(net.pick([1, 2]), channels, *sides)
    window = {"strides": [1, stride][-rank:], "pads": [net.pick([0, 1])] * 2 * rank}
    taps = [min(size, 3), size][-rank:]
    return net.activation(net.conv(x, channels, net.pick([5, 19, 40]), *taps, **window))


def transposes(net):
    dtype = net.pick(["float32", "float32", "uint8", "float64", "float16", "bool"])
    shape = [net.size(1, 3), net.size(5, 16, 37), net.pick([2, 3, 4, 8, 70])]
    shape = net.pick([shape, shape[::-1], [shape[0], shape[2], shape[1]]])
    order = net.pick([[0, 2, 1], [2, 1, 0], [1, 2, 0], [2, 0, 1]])
    x, other = (net.input(*each, dtype=dtype) for each in (shape, [shape[d] for d in order]))
    y = net.Transpose(x, perm=order)
    return net.pick(
        [
            lambda: y,
            lambda: net.Where(net.Equal(y, other), other, y),
            lambda: net.Concat(other, y, axis=net.pick([1, 2])),
            lambda: net.Concat(*(net.Unsqueeze(each, [3]) for each in (y, other)), axis=3),
            lambda: net.Pad(y, [0, 1, 2, 0, 0, 7], mode=net.pick(["constant", "reflect", "wrap"])),
            lambda: net.Slice(x, [1], [9999], [net.pick([1, 2])], [net.pick([2, 3, 7])]),
        ]
    )()


def rows(net):
    width = net.pick([3, 9, 33, 130])
    x = net.input(net.size(1, 3), net.size(1, 5, 70), width)
    return net.pick(
        [
            lambda: net.spelled_layer_norm(x, width),
            lambda: net.LayerNormalization(net.Add(x, net.weight(width)), net.weight(width)),
            lambda: net.Softmax(x, axis=net.pick([1, 2])),
            lambda: net.LogSoftmax(net.Transpose(x, perm=[0, 2, 1])),
            lambda: net.ReduceMax(x, net.pick([[0], [1, 2], [0, 2], [0, 1, 2]])),
            lambda: net.Concat(net.Sin(y := net.Mul(x, 2.0)), net.Cos(y), axis=2),
            lambda: net.Mul(net.CumSum(net.Relu(x), net.pick([1, 2])), x),
        ]
    )()


def attention(net):
    heads, depth, batch = net.pick([1, 3]), net.pick([5, 16, 40]), net.size(1, 2)
    queries, keys = net.size(1, 7, 29), net.size(2, 17, 50)
    q, k = net.input(batch, queries, heads * depth), net.input(batch, keys, heads * depth)
    mask = net.input(batch, 1, 1, keys) if net.pick([False, True]) else None
    return net.attention(
        q, k, net.Tanh(k), heads, depth, mask, net.pick(["scores", "query", "both"])
    )


def movement(net):
    width = net.pick([1, 6, 19, 3000])
    x = net.input(net.size(2, 5), net.size(3, 9), width)
    moved = net.pick(
        [
            lambda: net.Concat(x, net.Exp(x), net.Slice(x, [0], [1], [2]), axis=2),
            lambda: net.Pad(x, [0, 1, 2, 1, 0, 3], mode=net.pick(["constant", "edge"])),
            lambda: net.Transpose(x, perm=net.pick([[2, 0, 1], [1, 0, 2], [0, 2, 1]])),
            lambda: net.Slice(x, [-1], [-9999], [2], [-2]),
            lambda: net.Gather(x, net.input(11, dtype="int64"), axis=net.pick([0, 2])),
            lambda: net.Reshape(net.Transpose(x, perm=[1, 0, 2]), [-1]),
        ]
    )()
    return net.Mul(moved, 3.0)


def long_sum(net):
    """Its sums are taken in blocks, whichever rule they come to."""
    length, width = net.size(1030, 4200, 9001), net.pick([3, 16, 37])
    return net.pick(
        [
            lambda: net.ReduceMean(net.input(2, width, length), [2]),
            lambda: net.ReduceSum(net.input(length, 2, width), net.pick([[0], [0, 1], [0, 2]])),
            lambda: net.Softmax(net.input(3, length)),
            lambda: net.MatMul(net.input(net.pick([1, 13]), length), net.input(length, width)),
        ]
    )()


def integers(net):
    kind, other = (net.pick(["int8", "uint8"]) for _ in range(2))
    depth, width = net.pick([1, 7, 64, 301]), net.pick([1, 5, 37])
    zero, scale = np.array(net.pick([0, 3, 127]), kind), net.weight(width) ** 2 + 0.01

    def weights(*shape):
        return net.random.integers(0, 256, shape).astype(other)

    def rescaled(x):
        w, steps = weights(depth, width), np.zeros(width, other)
        return net.QLinearMatMul(x, 0.01, zero, w, scale, steps, 30.0, zero)

    def arithmetic(dtype):
        height = net.size(2, 9)
        x, y = (net.input(height, width, dtype=dtype) for _ in range(2))
        mixed = net.Max(net.Div(net.Mul(net.Abs(x), y), net.Sub(x, y)), net.Mod(y, x))
        return net.pick([net.ReduceSum, net.ReduceMax, net.ReduceMean])(mixed, [net.pick([0, 1])])

    def rows():
        return net.input(net.size(1, 7, 25), depth, dtype=kind)

    def image():
        return net.input(1, 6, net.size(5, 8), 7, dtype=kind)

    group = net.pick([1, 6])
    return net.pick(
        [
            lambda: net.MatMulInteger(rows(), weights(depth, width), zero),
            lambda: net.MatMulInteger(rows(), net.input(depth, width, dtype=other)),
            lambda: rescaled(rows()),
            lambda: net.ConvInteger(
                image(), weights(12, 6 // group, 3, 3), zero, group=group, pads=[1] * 4
            ),
            lambda: net.MaxPool(image(), kernel_shape=[3, 3], pads=[1] * 4),
            lambda: arithmetic(net.pick(["int8", "uint16", "int32", "int64"])),
        ]
    )()


def halves(net):
    kind = numpy_type(net.pick(["float16", "bfloat16"]))
    depth, width = net.pick([3, 17, 130]), net.pick([5, 16, 37])
    x = net.input(2, 3, net.size(2, 7, 25), depth, dtype=kind)

    def weight(*shape):
        return net.weight(*shape, fan_in=depth).astype(kind)

    return net.pick(
        [
            lambda: net.Relu(net.Add(net.MatMul(x, weight(depth, width)), weight(width))),
            lambda: net.Conv(x, weight(width, 3, 2, 3), pads=[1] * 4),
            lambda: net.LayerNormalization(x, weight(depth), weight(depth)),
            lambda: net.Softmax(x, axis=net.pick([2, 3])),
            lambda: net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2]))), x),
            lambda: net.AveragePool(net.Tanh(x), kernel_shape=[2, 2]),
        ]
    )()


def sampling(net):
    channels, sizes = net.pick([1, 3, 9, 20]), (net.size(2, 7, 18), net.size(3, 16, 35))
    if net.pick([False, True]):
        x = net.Transpose(net.input(2, *sizes, channels), perm=[0, 3, 1, 2])
    else:
        x = net.input(2, channels, *sizes)
    mode = net.pick(["nearest", "linear", "cubic"])
    scales = np.float32([1, 1, *(net.pick([0.5, 1.25, 2]) for _ in range(2))])
    bins = {"output_height": 2, "output_width": 7, "sampling_ratio": net.pick([1, 2])}
    y = net.pick(
        [
            lambda: net.Resize(x, "", scales, mode=mode),
            lambda: net.Resize(x, "", scales, mode="linear", antialias=1),
            lambda: net.GridSample(x, net.input(2, 5, net.size(1, 19), 2), mode="bilinear"),
            lambda: net.RoiAlign(x, net.input(3, 4), [0, 1, 0], **bins),
        ]
    )()
    return net.Transpose(y, perm=[0, 2, 3, 1]) if net.pick([False, True]) else net.Relu(y)


FAMILIES = (
    matmul,
    large_matmul,
    batched_matmul,
    thin_matmul,
    convolution,
    deep_convolution,
    winograd,
    long_filter,
    single_filter,
    stencil,
    windows,
    long_window,
    channels_first,
    transposes,
    rows,
    attention,
    movement,
    sampling,
    long_sum,
    integers,
    halves,
)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sampled_schedule_equals_the_definition(family, seed):
    net, pick = Case(seed), random.Random(seed).choice
    settings = Settings.of(threads=pick([1, 2, 3]))
    # The widths and register files of NEON and AVX-512, compiled for the host.
    if shape := pick([None, None, (16, 32), (64, 32)]):
        target = replace(settings.target, vector_bytes=shape[0], registers=shape[1])
        settings = replace(settings, target=target)
    model = net.model(family(net))
    for task in tasks_of(model, settings, dims=net.dims):
        domains = {}
        for attempt in range(3):
            space = task.schedule(
                lambda _, options, usual, n=attempt: pick(options) if n else usual
            )[1]
            for name, options in space.options.items():
                assert domains.setdefault(name, list(options)) == list(options), "Optuna needs this"
            sizes = {
                symbol: pick(range(symbol.low, symbol.high + 1)) for symbol in task.func.symbols
            }
            sample = Sample.of(task.func, sizes, seed)
            # Kernels as users get them are optimised, and so may go wrong in other ways.
            backend = replace(task.backend, settings=replace(settings, is_checked=attempt != 0))
            run = guarded_kernel(replace(task, backend=backend), space.chosen)
            for each in (sample, *sample.harder):
                found = run(each.inputs, each.unwritten_outputs(), each.dims)
                assert each.error(found) <= ERROR_BUDGET, f"{task.func}\n{space.chosen} {sizes}"


def test_a_copy_with_wider_vectors_than_its_panel_stays_in_it():
    """Vectors of 16 lanes fill a panel of 5 vectors of 8."""
    net, settings = Net(), Settings.of(threads=2)
    settings = settings.with_targets(replace(settings.target, vector_bytes=64, registers=32))
    x, w = net.input(3, 301, dtype="uint8"), net.input(301, 37, dtype="uint8")
    (task,) = tasks_of(net.model(net.MatMulInteger(x, w)), settings)
    if "pmaddwd_256" not in task.schedule()[1].options["algorithm"]:
        pytest.skip("it needs AVX2")
    run = guarded_kernel(task, {"algorithm": "pmaddwd_256", "pmaddwd_256.tile": "3x5"})
    sample = Sample.of(task.func)
    assert sample.error(run(sample.inputs, sample.unwritten_outputs())) <= ERROR_BUDGET


def test_padding_along_the_columns_of_a_panel_stays_in_it():
    """The copy's loop would be cut at the padding, in the middle of a vector."""
    net = Net()
    right = net.Pad(net.input(40, 50), [0, 1, 0, 1])
    (task,) = tasks_of(net.model(net.MatMul(net.input(48, 40), right)), Settings.of(threads=1))
    sample = Sample.of(task.func)
    found = guarded_kernel(task, {})(sample.inputs, sample.unwritten_outputs())
    assert sample.error(found) <= ERROR_BUDGET


@pytest.mark.parametrize("shape", [(7, 40_003), (3, 701, 131)])
def test_a_large_softmax_prefetches_past_its_last_row_and_reads_nothing_there(shape):
    net = Net()
    (task,) = tasks_of(net.model(net.Softmax(net.input(*shape))), Settings.of(threads=2))
    assert task.schedule()[1].chosen["prefetch"]
    sample = Sample.of(task.func)
    found = guarded_kernel(task, {})(sample.inputs, sample.unwritten_outputs())
    assert sample.error(found) <= ERROR_BUDGET


def test_a_distance_is_a_contraction_even_if_its_difference_is_written_twice():
    net = Net()
    model = net.model(net.CDist(net.input(21, 37), net.input(45, 37), domain="com.microsoft"))
    (task,) = tasks_of(model, Settings.of(threads=1))
    assert structure_of(task.func) is Structure.CONTRACTION
    sample = Sample.of(task.func)
    found = guarded_kernel(task, {})(sample.inputs, sample.unwritten_outputs())
    assert sample.error(found) <= ERROR_BUDGET


def test_a_scale_inside_a_squared_distance_stays_inside_the_sum():
    """The square is a product too, but no factor of an operand can be taken out of its sum."""

    def nearest(x, scale, y):
        k, n = te.axis(x.shape[1]), te.axis(y.shape[1])

        def distance(i, j):
            difference = x[i, k] * scale[i] - y[k, j]
            return te.reduce("add", [k], difference * difference)

        squares = te.compute((x.shape[0], y.shape[1]), distance)
        least = te.compute(x.shape[:1], lambda i: te.reduce("min", [n], squares[i, n]))
        return te.compute(squares.shape, lambda i, j: squares[i, j] - least[i])

    inputs = [te.placeholder(shape) for shape in ((6, 9), (6,), (9, 16))]
    func = te.prim_func(inputs, [nearest(*inputs)])
    task = SimpleNamespace(func=func, backend=backends_for(Settings.of(threads=1))["cpu"])
    sample = Sample.of(func)
    found = guarded_kernel(task, {})(sample.inputs, sample.unwritten_outputs())
    assert sample.error(found) <= ERROR_BUDGET

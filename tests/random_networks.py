"""Draws whole networks whose sizes are free: multiples, sums and products, and sizes from data."""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tests.networks import Net, feeds

_MOST_ELEMENTS = 150_000  # in any tensor, at the largest sizes


class Free(NamedTuple):
    """A size that is not fixed. Those with one name are equal."""

    name: str
    most: int
    step: int = 1


class Tensor(NamedTuple):
    name: str
    shape: tuple  # of four sizes

    def sized(self, name, **changes):
        """Another tensor of this shape, but for the axes `n`, `c`, `h` and `w` that are given."""
        return Tensor(name, tuple(map(changes.get, "nchw", self.shape)))


def most(size):
    return size.most if isinstance(size, Free) else size


def derived(function, *sizes, step=1):
    """The size that a function gives, which must not shrink as its arguments grow."""
    top = function(*map(most, sizes))
    if not any(isinstance(size, Free) for size in sizes):
        return top
    return Free(f"{[function(*[n] * len(sizes)) for n in range(5, 9)]}{sizes}", top, step)


def times(size, factor):
    return derived(lambda n: n * factor, size, step=getattr(size, "step", 1) * factor)


def strided(size, stride):
    return size if stride == 1 else derived(lambda n: -(-n // stride), size)


class RandomNetwork(Net):
    """`proto` is the model, `dims` and `state` are for `from_onnx`, and `feed` draws inputs."""

    def __init__(self, seed, has_state=False):
        super().__init__(18, seed)
        self.rng, self.ranges, self.state = random.Random(seed), {}, {}
        self.pick = self.rng.choice
        shape = [self.pick(sizes) for sizes in ([1, 2], [1, 3, 8, 20, 32], [1, 5], [4, 7, 16, 24])]
        for axis in {*self.pick([[0], [2], [2], [2], [3], [2, 3], [2, 3], [0, 2], [1, 2]])}:
            shape[axis] = self._free("nchw"[axis], axis)
        self.x = Tensor(self.input(*(getattr(n, "name", n) for n in shape)), tuple(shape))
        self.values = [self.x]
        outputs = self._keep_state() if has_state else []
        wanted = len(self.values) + self.rng.randint(2, 4)
        while len(self.values) < wanted:
            before = len(self.nodes), len(self.constants)
            made = self.pick(_OPERATORS)(self, self.pick(self.values[-2:] + self.values[-1:]))
            if made and math.prod(map(most, made.shape)) <= _MOST_ELEMENTS:
                self.values.append(made)
            else:
                del self.nodes[before[0] :], self.constants[before[1] :]
        results = dict.fromkeys([self.values[-1].name, self.pick(self.values[1:]).name])
        self.proto = self.model(*map(self.Identity, results), *outputs)
        self.dims = {name: f"{r.start}:{r[-1]}:{r.step}" for name, r in self.ranges.items()}
        if seed % 2:  # a size that is likely to be 1 or large has bands
            self.dims |= {n: f"1:{r[-1]}@1,{r[-1]}" for n, r in self.ranges.items() if r.step == 1}

    def _free(self, name, axis):
        step = 1 if axis == 0 else self.pick([1, 1, 2, 3, 4, 8, 16, 32])
        count = 3 if axis == 0 else self.rng.randint(2, max(40 // step, 3))
        self.ranges[name] = range(step, step * count + 1, step)
        return Free(name, step * count, step)

    def _keep_state(self):
        """Ties an input to an output: a cache along a free axis, or else a running sum."""
        x, axis = self.x, self.pick([a for a, n in enumerate(self.x.shape) if isinstance(n, Free)])
        shape = [getattr(n, "name", n) for n in x.shape]
        self.growing, self.state = shape[axis], {"past": "present"}
        if self.pick([True, True, False]):
            shape[axis], room = "p", 3 * most(x.shape[axis])
            self.ranges["p"] = range(room + 1)
            name = self.Concat(self.input(*shape, name="past"), self.Tanh(x.name), axis=axis)
            size = Free("total", room + most(x.shape[axis]))
        else:
            shape[axis] = size = 1
            name = self.Add(self.input(*shape, name="past"), self.ReduceMean(x.name, [axis]))
        self.nodes.append(helper.make_node("Identity", [name], ["present"]))
        self.values.append(x.sized(name, **{"nchw"[axis]: size}))
        return ["present"]

    def sizes(self):
        """The least sizes, the greatest and two others, in any order."""
        pickers = [min, max, self.pick, self.pick]
        self.rng.shuffle(pickers)
        each = [{name: pick(r) for name, r in self.ranges.items()} for pick in pickers]
        if self.state:  # a state keeps its other sizes from run to run
            each = [each[0] | {self.growing: sizes[self.growing], "p": 0} for sizes in each]
        return each

    def feed(self, sizes):
        return feeds(self.proto, self.rng.randrange(1 << 30), **sizes)


class RandomSteps(RandomNetwork):
    """Layers over items and tokens, which together make one row, a few or many."""

    def __init__(self, seed):
        Net.__init__(self, 18, seed)
        self.rng, self.state = random.Random(seed), {}
        self.pick, self.ranges = self.rng.choice, {"n": range(1, 19), "h": range(1, 19)}
        self.dims = {"n": "1:18@1,8", "h": "1:18@1,18"}
        shape = Free("n", 18), 1, Free("h", 18), self.pick([32, 64, 100])
        x = Tensor(self.input("n", 1, "h", shape[3]), shape)
        self.values = [x]
        for _ in range(2):
            x = self.pick([_rows, _elementwise, _items_and_tokens_swapped])(self, x) or x
            width = self.pick([37, 64, 96, 160])
            self.values.append(x := x.sized(self.linear(x.name, most(x.shape[3]), width), w=width))
        self.proto = self.model(_items_and_tokens_swapped(self, x).name if seed % 2 else x.name)

    def sizes(self):
        items, rows = self.rng.randint(1, 8), self.rng.randint(2, 16)
        splits = (1, 1), (rows, 1), (items, self.rng.randint(2, 16 // items)), (rows, 9)
        return [{"n": n, "h": h} for n, h in splits]


def _items_and_tokens_swapped(net, x):
    return x.sized(net.Transpose(x.name, perm=[2, 1, 0, 3]), n=x.shape[2], h=x.shape[0])


def _convolution(net, x):
    _, c, h, w = x.shape
    if isinstance(c, Free):
        return None
    group = net.pick([1, 1, c, math.gcd(c, 4)])
    filters = c if group > 1 else net.pick([5, 16, 32, 40])
    taps = net.pick([1, 3, 3, 3, 5, 9 if group == c else 1])
    strides = net.pick([(1, 1), (1, 1), (2, 2), (2, 1)])
    y = net.conv(x.name, c, filters, taps, taps, group=group, strides=strides, pads=[taps // 2] * 4)
    y = net.pick([net.Identity, net.Relu])(y)
    return x.sized(y, c=filters, h=strided(h, strides[0]), w=strided(w, strides[1]))


def _long_filter(net, x):
    """A wide or dilated filter along one stretched axis, after a sine, as in a vocoder."""
    n, c, h, w = x.shape
    stretch = min(_MOST_ELEMENTS // (56 * math.prod(map(most, (n, h, w)))), 12)
    if isinstance(c, Free) or stretch < 2:
        return None
    taps, dilation, order = net.pick([3, 5, 7, 11]), net.pick([1, 3, 5]), net.pick([1, -1])
    window = {"dilations": [dilation, 1][::order], "pads": [taps // 2 * dilation, 0][::order] * 2}
    down, across = [stretch, 1][::order]
    long = net.Resize(x.name, "", np.float32([1, 1, down, across]))
    wide = net.pick([net.Sin, net.Relu])(net.conv(long, c, 48, 1, 1))
    y = net.conv(wide, 48, 56, *[taps, 1][::order], **window)
    return x.sized(y, c=56, h=times(h, down), w=times(w, across))


def _transposed_convolution(net, x):
    _, c, h, w = x.shape
    if isinstance(c, Free):
        return None
    taps = net.pick([2, 3, 4])
    window = {"strides": [2, 2], "pads": [(taps - 1) // 2] * 4, "output_padding": [taps % 2] * 2}
    y = net.ConvTranspose(x.name, net.weight(c, 6, taps, taps, fan_in=c), **window)
    return x.sized(y, c=6, h=times(h, 2), w=times(w, 2))


def _group_norm(net, x):
    """A group norm as PyTorch exports it, with an activation and a filter after it."""
    _, c, _, _ = x.shape
    if isinstance(c, Free):
        return None
    groups, y = net.pick([1, 2, 8]), net.conv(x.name, c, 40, 1, 1)
    scales = net.pick([np.ones(groups, "f"), net.weight(groups)]), np.zeros(groups, "f")
    normal = net.InstanceNormalization(net.Reshape(y, [0, groups, -1]), *scales, epsilon=0.1)
    y = net.pick([net.Relu, net.Sigmoid])(net.Reshape(normal, net.Shape(y)))
    return x.sized(net.conv(y, 40, 32, 3, 3, pads=[1] * 4), c=32)


def _pool(net, x):
    stride, pool = net.pick([1, 2, 3]), net.pick([net.MaxPool, net.AveragePool])
    taps = net.pick([[3, 3], [3, 3], [7, 5], [1, 9]])
    y = pool(x.name, kernel_shape=taps, pads=[n // 2 for n in taps] * 2, strides=[stride] * 2)
    return x.sized(y, h=strided(x.shape[2], stride), w=strided(x.shape[3], stride))


def _upsampling(net, x):
    down, across = net.pick([(2, 2), (4, 1), (1, 3), (1, 8)])
    mode = net.pick(["nearest", "linear"])
    y = net.Resize(x.name, "", np.float32([1, 1, down, across]), mode=mode)
    return x.sized(y, h=times(x.shape[2], down), w=times(x.shape[3], across))


def _sampling(net, x):
    """Warps an image by a fixed grid, or pools regions of it."""
    if net.pick([False, True]):
        shape = net.Concat(net.Shape(x.name, end=1), [6, 17, 2], axis=0)
        form = {"mode": net.pick(["bilinear", "bicubic"])}
        form["padding_mode"] = net.pick(["zeros", "border", "reflection"])
        grid = net.Expand(net.weight(1, 6, 17, 2, fan_in=4), shape)
        return x.sized(net.GridSample(x.name, grid, **form), h=6, w=17)
    # The evaluator is slow on a number of samples that depends on data, so there are few.
    boxes = np.float32([[0.2, 0.1, 1.9, 0.9], [-0.3, -0.1, 3.4, 0.8]])
    form = {"output_height": 1, "output_width": 2, "sampling_ratio": net.pick([0, 2])}
    return x.sized(net.RoiAlign(x.name, boxes, [0, 0], **form), n=2, h=1, w=2)


def _skip_connection(net, x):
    factors = [math.gcd(getattr(size, "step", size), 4) for size in x.shape[2:]]
    small = net.MaxPool(x.name, kernel_shape=factors, strides=factors)
    return x.sized(net.Add(net.Resize(small, "", np.float32([1, 1, *factors])), x.name))


def _linear(net, x):
    if isinstance(depth := x.shape[3], Free):
        return None
    width = net.pick([3, 16, 37, 64])
    return x.sized(net.linear(x.name, depth, width), w=width)


def _wide_layers(net, x):
    """The second product is large enough for Strassen."""
    if isinstance(depth := x.shape[3], Free) or math.prod(map(most, x.shape[:3])) > 300:
        return None
    hidden, width = net.pick([384, 450]), net.pick([257, 400])
    return x.sized(net.linear(net.Relu(net.linear(x.name, depth, hidden)), hidden, width), w=width)


def _attention(net, x):
    alike = [v for v in net.values if (*v.shape[:2], v.shape[3]) == (*x.shape[:2], x.shape[3])]
    other = net.pick(alike)
    if math.prod(map(most, (*x.shape[:3], other.shape[2]))) > _MOST_ELEMENTS:
        return None
    keys = net.Transpose(net.Tanh(other.name), perm=[0, 1, 3, 2])
    scores = net.MatMul(net.Mul(net.Tanh(x.name), most(x.shape[3]) ** -0.5), keys)
    if net.pick([False, False, True]):
        return x.sized(scores, w=other.shape[2])
    return x.sized(net.MatMul(net.Softmax(scores), other.name))


def _rows(net, x):
    axis = net.pick([1, 2, 3, 3])
    return x.sized(
        net.pick(
            [
                lambda: net.Softmax(x.name, axis=axis),
                lambda: net.Add(x.name, net.ReduceMean(x.name, [axis])),
                lambda: net.Add(x.name, net.ReduceMax(x.name, [2, 3])),
                lambda: net.Tanh(net.Mul(net.CumSum(x.name, axis), 0.1)),
                lambda: net.Div(x.name, net.Add(net.ReduceL2(x.name, [axis]), 1.0)),
                lambda: _function(net, x.name),
            ]
        )()
    )


def _function(net, x):
    """One of the smooth functions that both types of float share."""
    if net.pick([False, True]):
        wide = net.pick([net.Sin, net.Tanh, net.Sigmoid])(net.Cast(x, to=TensorProto.DOUBLE))
        return net.Cast(wide, to=TensorProto.FLOAT)
    if net.pick([False, True]):
        return net.Pow(net.Add(net.Abs(x), 1.0), net.pick([-0.5, 0.75, net.Tanh(net.Neg(x))]))
    return net.pick([net.Atan, net.Asinh, net.Tan, net.Cosh])(net.Tanh(x))


def _reduction(net, x):
    axis, reduce = net.rng.randrange(4), net.pick([net.ReduceSum, net.ReduceMax, net.ReduceMean])
    return x.sized(reduce(net.Abs(x.name), [axis]), **{"nchw"[axis]: 1})


def _elementwise(net, x):
    def fits(other):
        return all(theirs in (1, own) for own, theirs in zip(x.shape, other.shape, strict=True))

    other = net.pick(list(filter(fits, net.values)))
    return x.sized(net.pick([net.Add, net.Mul, net.Max])(net.gelu(x.name), other.name))


def _fourier(net, x):
    """Each axis may be transformed. ONNX Runtime's own error grows too large on a long one."""
    axis, inverse = net.rng.randrange(4), net.pick([0, 1])
    if most(x.shape[axis]) > 130:
        return None
    spectrum = net.DFT(net.Unsqueeze(x.name, [4]), axis=axis, inverse=inverse)
    return x.sized(net.Mul(net.ReduceSum(spectrum, [4], keepdims=0), 1.0 if inverse else 0.2))


def _transpose(net, x):
    order = net.rng.sample(range(4), 4)
    return Tensor(net.Transpose(x.name, perm=order), tuple(x.shape[axis] for axis in order))


def _merge(net, x):
    """Two neighbouring sizes become their product."""
    axis = net.rng.randrange(3)
    merged = derived(lambda a, b: a * b, *x.shape[axis : axis + 2])
    sizes = net.Shape(x.name, end=axis), [1, -1], net.Shape(x.name, start=axis + 2)
    y = net.Reshape(x.name, net.Concat(*sizes, axis=0))
    return Tensor(y, (*x.shape[:axis], 1, merged, *x.shape[axis + 2 :]))


def _concatenation(net, x):
    axis = net.rng.randrange(4)

    def rest(value):
        return value.shape[:axis] + value.shape[axis + 1 :]

    other = net.pick([value for value in net.values if rest(value) == rest(x)])
    size = derived(lambda a, b: a + b, x.shape[axis], other.shape[axis])
    return x.sized(net.Concat(x.name, other.name, axis=axis), **{"nchw"[axis]: size})


def _movement(net, x):
    axis, count = net.rng.randrange(4), net.pick([2, 3, 4, 6])
    size, repeats = x.shape[axis], [count if a == axis else 1 for a in range(4)]
    y, size = net.pick(
        [
            lambda: (net.Tile(x.name, repeats), times(size, count)),
            lambda: (net.Slice(x.name, [0], [1 << 40], [axis], [count]), strided(size, count)),
            lambda: (net.Slice(x.name, [-1], [-1 << 40], [axis], [-1]), size),
            lambda: (net.Gather(x.name, [0, -1, 0], axis=axis), 3),
            lambda: (
                net.Pad(x.name, [count, 1], "", [axis], mode=net.pick(["constant", "edge"])),
                derived(lambda n: n + count + 1, size),
            ),
        ]
    )()
    return x.sized(y, **{"nchw"[axis]: size})


def _size_from_data(net, x):
    """Keeps some of an axis, as the signs of the input say. Rounding cannot change those."""
    axis = net.rng.randrange(4)
    size, length = x.shape[axis], net.Shape(x.name, start=axis, end=axis + 1)
    signs = net.Greater(net.Reshape(net.x.name, [-1]), 0.0)
    places = net.Mod(net.Range(0, net.Squeeze(length, [0]), 1), net.Size(signs))
    keep = net.Or(net.Gather(signs, places), net.Equal(places, 0))
    count = net.ReduceSum(net.Cast(keep, to=7))
    y = net.pick(
        [
            lambda: net.Compress(x.name, keep, axis=axis),
            lambda: net.Gather(x.name, net.Squeeze(net.NonZero(keep), [0]), axis=axis),
            lambda: net.Slice(x.name, [0], count, [axis]),
            lambda: net.TopK(x.name, count, axis=axis, outputs=2)[0],
        ]
    )()
    return x.sized(y, **{"nchw"[axis]: Free(y, most(size))})


def _scatter(net, x):
    """Writes the first slice along an axis over the last, once or on each turn of a loop."""
    axis, reduction = net.rng.randrange(4), net.pick(["none", "add", "max"])

    def scattered(value):
        part = net.Tanh(net.Slice(value, [0], [1], [axis]))
        places = net.Expand(-1, net.Shape(part))
        return net.ScatterElements(value, places, part, axis=axis, reduction=reduction)

    if net.pick([False, True]):
        return x.sized(scattered(x.name))
    body = net.graph(lambda _, going, value: (going, scattered(value)), "int64", "bool", "float32")
    return x.sized(net.Loop(2, np.array(True), x.name, body=body))


def _control_flow(net, x):
    if net.pick([False, True]):
        first = net.Greater(net.Gather(net.Reshape(net.x.name, [-1]), 0), 0.0)
        then, otherwise = (net.graph(lambda op=op: [op(x.name)]) for op in (net.Softmax, net.Tanh))
        return x.sized(net.If(first, then_branch=then, else_branch=otherwise))

    def turn(_, going, value):
        return going, net.Add(net.Softmax(value), x.name)

    body = net.graph(turn, "int64", "bool", "float32")
    return x.sized(net.Loop(3, np.array(True), x.name, body=body))


_OPERATORS = (
    *[_convolution, _linear, _attention] * 3,
    *[_pool, _rows, _merge, _concatenation, _movement, _size_from_data, _wide_layers] * 2,
    *[_long_filter] * 2,
    *[_transposed_convolution, _upsampling, _skip_connection, _reduction, _elementwise],
    *[_transpose, _scatter, _control_flow, _fourier, _sampling, _group_norm],
)

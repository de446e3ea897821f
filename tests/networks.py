"""Small ONNX models, written in a line or two each."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw
from tests.runtimes import session


class Net:
    """`net.Conv(x, w, pads=...)` adds a node. Arrays, lists and numbers become initializers."""

    def __init__(self, opset=18, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.serial = [], [], [], itertools.count()

    def input(self, *shape, name=None, dtype="float32"):
        name = name or "xyz"[len(self.inputs)]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def weight(self, *shape, fan_in=1):
        return (self.random.standard_normal(shape) / np.sqrt(fan_in)).astype("float32")

    def __getattr__(self, op):
        def add(*args, outputs=1, **attrs):
            name = f"{op}_{next(self.serial)}"
            results = [f"{name}:{n}" for n in range(outputs)]
            self.nodes.append(helper.make_node(op, map(self._name, args), results, name, **attrs))
            return results[0] if outputs == 1 else results

        return add

    def _name(self, arg):
        if isinstance(arg, str):
            return arg
        array = np.asarray(arg, "float32" if isinstance(arg, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def linear(self, x, depth, width):
        return self.Add(self.MatMul(x, self.weight(depth, width, fan_in=depth)), self.weight(width))

    def conv(self, x, channels, filters, *size, group=1, **attrs):
        depth = channels // group
        weight = self.weight(filters, depth, *size, fan_in=depth * np.prod(size))
        return self.Conv(x, weight, self.weight(filters), group=group, **attrs)

    def gelu(self, x):
        return self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, 2**0.5)), 1.0)), 0.5)

    def spelled_layer_norm(self, x, width, epsilon=1e-5):
        centred = self.Sub(x, self.ReduceMean(x, [-1]))
        spread = self.Sqrt(self.Add(self.ReduceMean(self.Pow(centred, 2.0), [-1]), epsilon))
        return self.Add(self.Mul(self.Div(centred, spread), self.weight(width)), self.weight(width))

    def attention(self, q, k, v, heads, depth, mask=None, scale="scores", dtype="float32"):
        def split(x, order):
            return self.Transpose(self.Reshape(x, [0, 0, heads, depth]), perm=order)

        factor = np.array(depth**-0.5, dtype)
        q = self.Mul(q, factor) if scale == "query" else q
        q, k, v = split(q, [0, 2, 1, 3]), split(k, [0, 2, 3, 1]), split(v, [0, 2, 1, 3])
        if scale == "both":
            q, k = self.Mul(q, factor**0.5), self.Mul(k, factor**0.5)
        scores = self.MatMul(q, k)
        scores = self.Div(scores, 1 / factor) if scale == "scores" else scores
        weights = self.Softmax(self.Add(scores, mask) if mask else scores, axis=-1)
        if scale == "both":
            weights = self.Where(self.IsNaN(weights), 0 * factor, weights)
        merged = self.Transpose(self.MatMul(weights, v), perm=[0, 2, 1, 3])
        return self.Reshape(merged, [0, 0, heads * depth])

    def graph(self, build, *kinds):
        """A subgraph. `build` gets its inputs, which are of these types, and sees outer values."""
        outer, self.nodes = self.nodes, []
        names = [f"in{next(self.serial)}" for _ in kinds]
        results = [onnx.ValueInfoProto(name=self.Identity(each)) for each in build(*names)]
        codes = (helper.np_dtype_to_tensor_dtype(np.dtype(kind)) for kind in kinds)
        shapes = ([] if kind in ("int64", "bool") else None for kind in kinds)
        inputs = list(map(helper.make_tensor_value_info, names, codes, shapes))
        body, self.nodes = self.nodes, outer
        return helper.make_graph(body, "body", inputs, results)

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=self._name(output)) for output in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.constants)
        domains = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        opsets = [helper.make_opsetid(*each) for each in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def mlp(rows=20):
    net = Net()
    hidden = net.Relu(net.linear(net.input(rows, 48), 48, 72))
    return net.model(net.Softmax(net.linear(hidden, 72, 10)))


def cnn(batch=1, size=30):
    net = Net()
    x = net.conv(net.input(batch, 3, size, size), 3, 20, 7, 7, strides=[2, 2], pads=[3] * 4)
    statistics = [net.weight(20) for _ in range(3)] + [abs(net.weight(20)) + 0.5]
    x = net.Relu(net.BatchNormalization(x, *statistics))
    x = net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    x = net.Relu(net.Add(net.conv(x, 20, 20, 3, 3, pads=[1] * 4), x))
    wide = net.Clip(net.conv(x, 20, 48, 1, 1), 0.0, 6.0)
    wide = net.conv(wide, 48, 48, 3, 3, group=48, strides=[2, 2], pads=[0, 0, 1, 1])
    x = net.Concat(
        net.conv(wide, 48, 13, 1, 1), net.conv(wide, 48, 48, 3, 3, group=12, pads=[1] * 4), axis=1
    )
    pooled = net.Flatten(net.GlobalAveragePool(x))
    return net.model(net.Gemm(pooled, net.weight(10, 61), net.weight(10), transB=1), x)


def encoder(batch=1, tokens=13, scale="scores", heads=3, depth=16):
    net, width = Net(), heads * depth
    ids = net.input(batch, tokens, name="ids", dtype="int64")
    keep = net.Cast(net.input(batch, tokens, name="mask", dtype="int64"), to=1)
    mask = net.Mul(net.Sub(1.0, net.Unsqueeze(keep, [1, 2])), -3.4e38)
    length = net.Unsqueeze(net.Gather(net.Shape(ids), 1), [0])
    x = net.Add(
        net.Gather(net.weight(50, width), ids), net.Slice(net.weight(64, width), [0], length)
    )
    x = net.spelled_layer_norm(x, width)
    mixed = net.attention(*(net.linear(x, width, width) for _ in "qkv"), heads, depth, mask, scale)
    x = net.Add(net.linear(mixed, width, width), x)
    x = net.LayerNormalization(x, net.weight(width), net.weight(width))
    return net.model(net.Add(net.linear(net.gelu(net.linear(x, width, 100)), 100, width), x))


def feeds(model, seed=0, **dims):
    random, result = np.random.default_rng(seed), {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [dims.get(d.dim_param, d.dim_value) for d in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if dtype.kind == "f":
            result[value.name] = np.asarray(random.standard_normal(shape), dtype)
        else:
            result[value.name] = random.integers(
                2 if value.name == "mask" else 50, size=shape
            ).astype(dtype)
    return result


def onnxruntime_outputs(model, inputs):
    return session(model, "ORT_ENABLE_ALL").run(None, inputs)


def assert_close(found, expected):
    """The error budget of a whole model."""
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        largest = np.abs(b[np.isfinite(b)].astype(float)).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * largest)


def assert_agrees(model, *inputs, **options):
    """One build against ONNX Runtime, on each set of inputs."""
    built = tw.build(tw.from_onnx(model, **options), threads=2)
    for given in inputs or [feeds(model)]:
        assert_close(built.run(given), onnxruntime_outputs(model, given))
    return built

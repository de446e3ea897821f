"""Feeds mutated files to the importer and the loader. Only `TilewrightError` may come of it.

python -m tests.fuzzing FIRST_SEED COUNT
"""

import contextlib
import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from tests.networks import Net
from tilewright.bench.inputs import sample_inputs
from tilewright.runtime.model import manifest_of

NUMBERS = -(2**63), -7, -2, -1, 0, 1, 2, 3, 5, 2**31, 2**40, 2**63 - 1


def specimen():
    """Little weight and much structure, so that mutations land where they matter."""
    net = Net()
    x = net.conv(
        net.input(1, 2, 4, 4), 2, 2, 2, 2, pads=[1, 1, 0, 0], strides=[1, 1], dilations=[1, 1]
    )
    x = net.MaxPool(
        net.Pad(x, [0, 0, 1, 0, 0, 0, 0, 1], mode="reflect"), kernel_shape=[2, 2], strides=[1, 1]
    )
    x = net.ConvTranspose(
        net.Resize(x, "", "", [1, 2, 2, 2]), net.weight(2, 1, 2, 2), strides=[2, 2]
    )
    x = net.Reshape(net.Transpose(net.Tile(x, [1, 2, 1, 1]), perm=[0, 2, 3, 1]), [-1, 4])
    a, b = net.Split(
        net.Gather(net.Slice(x, [1], [7], [0], [2]), [0, -1], axis=0), [1, 3], axis=1, outputs=2
    )
    body = net.graph(lambda turn, going, y: (going, net.Tanh(y)), "int64", "bool", "float32")
    x = net.Loop(2, True, net.Concat(b, net.Expand(a, [2, 2]), axis=-1), body=body)
    values, places = net.TopK(net.Softmax(net.linear(x, 5, 3), axis=1), [2], axis=-1, outputs=2)
    scattered = net.ScatterElements(x, places, values, axis=1)
    return net.model(
        net.ReduceMean(net.Unsqueeze(scattered, [0]), [1]), net.NonZero(net.CumSum(x, 0))
    )


def with_damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 8])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(data)


def with_damaged_graph(model, rng):
    graph = model.graph
    node, tensor = rng.choice(graph.node), rng.choice(graph.initializer)
    attribute = rng.choice(
        [a for n in graph.node for a in n.attribute if a.type in (a.INT, a.INTS)]
    )
    match rng.randrange(7):
        case 0:
            node.op_type = rng.choice(onnx.defs.get_all_schemas()).name
        case 1:
            node.input[rng.randrange(len(node.input))] = rng.choice(
                ["", tensor.name, *rng.choice(graph.node).output]
            )
        case 2 | 3 if attribute.ints:
            attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS)
        case 2:
            attribute.i = rng.choice(NUMBERS)
        case _:
            values = onnx.numpy_helper.to_array(tensor).copy()
            values.flat[rng.randrange(values.size)] = rng.choice(NUMBERS)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model.SerializeToString()


def try_model(seed, folder):
    """Return whether the mutated model was built, and not refused."""
    rng, model, path = random.Random(seed), specimen(), Path(folder, "m.onnx")
    path.write_bytes(
        with_damaged_graph(model, rng)
        if seed % 3
        else with_damaged_bytes(model.SerializeToString(), rng)
    )
    with contextlib.suppress(tw.TilewrightError), warnings.catch_warnings(action="ignore"):
        built = tw.build(tw.from_onnx(path), threads=1)
        manifest = manifest_of(built)
        is_quick = sum(k.flops + k.bytes for k in manifest.kernels) < 1e7
        if is_quick and all(
            t.raw_data != np.int64(n).tobytes()
            for t in onnx.load(path).graph.initializer
            for n in NUMBERS[-3:]
        ):
            built.run(sample_inputs(built))
        return True
    return False


def try_artifact(seed, data, folder):
    damaged, path = (
        with_damaged_bytes(data[:9000], random.Random(seed)) + data[9000:],
        Path(folder, "m.tw"),
    )
    path.write_bytes(damaged)
    with contextlib.suppress(tw.TilewrightError):
        tw.load(path)
        assert damaged == data


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        tw.build(tw.from_onnx(specimen())).save(f"{folder}/good.tw")
        for seed in range(first, first + count):
            print(seed, end=" ", flush=True)
            try_model(seed, folder)
            try_artifact(seed, Path(folder, "good.tw").read_bytes(), folder)

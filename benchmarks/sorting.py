"""TopK, Unique and NonMaxSuppression beside ONNX Runtime, timed in turn on one thread.

Each figure is our median time over theirs, so lower is better. Results must be equal.
`--all` adds more shapes and kinds of data, and words pick the rows whose names contain them.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilewright as tw

Feeds = dict[str, np.ndarray]
Case = tuple[onnx.ModelProto, Feeds]

_SECONDS = 1.0  # for each figure, unless a single round takes longer
_ORDERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "random": lambda x: x,
    "rising": np.sort,
    "falling": lambda x: np.sort(x)[..., ::-1].copy(),
    "constant": np.ones_like,
    "16 values": lambda x: np.floor(x * 16),
}


def _data(order: str, *shape: int) -> np.ndarray:
    return _ORDERS[order](np.random.default_rng(0).random(shape, np.float32))


def _case(op: str, feeds: Feeds, constants: Feeds, outputs: int, **attrs: int) -> Case:
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, [*feeds, *constants], results, **attrs)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def _top(n: int, order: str, k: int | None, row: int | None = None) -> Case:
    x = _data(order, n // (row or n), row or n)
    return _case("TopK", {"x": x}, {"k": np.array([k or x.shape[1]])}, 2)


def _unique(n: int, order: str, outputs: int = 4, width: int = 1, **attrs: int) -> Case:
    if width == 1:
        return _case("Unique", {"x": _data(order, n)}, {}, outputs, **attrs)
    return _case("Unique", {"x": _data(order, n // width, width)}, {}, outputs, axis=0, **attrs)


def _suppression(
    n: int, order: str, most: int, lowest: float, classes: int = 1, **attrs: int
) -> Case:
    random = np.random.default_rng(1)
    corners = random.random((1, n // classes, 2), np.float32)
    boxes = np.concatenate([corners, corners + random.random(corners.shape, np.float32) / 10], 2)
    limits = {"most": [most], "overlap": np.float32([0.5]), "lowest": np.float32([lowest])}
    feeds = {"boxes": boxes, "scores": _data(order, 1, classes, n // classes)}
    return _case(
        "NonMaxSuppression", feeds, {k: np.array(v) for k, v in limits.items()}, 1, **attrs
    )


def _cases(every: bool) -> Iterator[tuple[str, Callable[[int], Case]]]:
    for order in _ORDERS if every else ["random"]:
        top, unique, suppression = (partial(f, order=order) for f in (_top, _unique, _suppression))
        yield f"TopK, k = 10, {order}", partial(top, k=10)
        yield f"TopK, k = 1000, {order}", partial(top, k=1000)
        yield f"TopK, all, {order}", partial(top, k=None)
        yield f"TopK, 5 in rows of 100, {order}", partial(top, k=5, row=100)
        yield f"Unique, {order}", unique
        yield f"NonMaxSuppression, 100 of all, {order}", partial(suppression, most=100, lowest=0)
        few = partial(suppression, most=100, lowest=0.999, classes=80)
        yield f"NonMaxSuppression, 80 classes, 0.1% above, {order}", few
        if every:
            yield f"TopK, k = 1, {order}", partial(top, k=1)
            yield f"TopK, k = 20, {order}", partial(top, k=20)
            yield f"TopK, 50 in rows of 1000, {order}", partial(top, k=50, row=1000)
            yield f"TopK, all in rows of 10, {order}", partial(top, k=None, row=10)
            yield f"TopK, all in rows of 100, {order}", partial(top, k=None, row=100)
            yield f"Unique, values alone, {order}", partial(unique, outputs=1)
            yield f"Unique, unsorted, {order}", partial(unique, sorted=0)
            yield f"Unique, rows of 4, {order}", partial(unique, width=4)
            yield f"Unique, rows of 100, {order}", partial(unique, width=100)
            yield (
                f"NonMaxSuppression, 80 classes, centred, {order}",
                partial(few, center_point_box=1),
            )
            yield f"NonMaxSuppression, 0.1% above, {order}", partial(few, classes=1)
            many = partial(suppression, most=3000, lowest=0)
            yield f"NonMaxSuppression, 3000 of all, {order}", many


def _compare(model: onnx.ModelProto, feeds: Feeds, clock: Callable[[], float]) -> str:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    built = tw.build(tw.from_onnx(model), threads=1)
    runs = partial(built.run, feeds), partial(session.run, None, feeds)

    def timed(run: Callable[[], list[np.ndarray]]) -> tuple[float, list[np.ndarray]]:
        start = clock()
        results = run()
        return clock() - start, results

    first, (found, expected) = zip(*map(timed, runs), strict=True)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)
    del found, expected
    # A run of many seconds gains nothing from warm caches, and is not repeated.
    count = 0 if sum(first) > 5 * _SECONDS else min(max(int(_SECONDS / sum(first)), 3), 101)
    rounds = [[timed(run)[0] for run in runs] for _ in range(count)] or [list(first)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return f"{ours / theirs:.2f} ({1e3 * ours:.3g} ms)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--powers", type=int, nargs="+", default=[5, 6, 7], help="sizes, as 10^p")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    print("| Case |", " | ".join(f"10^{p}" for p in args.powers), "|")
    print("|---" * (1 + len(args.powers)) + "|")
    for name, make in _cases(args.all):
        if all(word in name for word in args.words):
            figures = (_compare(*make(10**p), clock) for p in args.powers)
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()

"""Kernels whose loads and stores run along different axes keep to whole vectors."""

import platform

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import guarded_kernel, tasks_of
from tests.networks import Net
from tilewright.backend import backends_for
from tilewright.codegen.kernel import plan_scratch
from tilewright.ir import expr, loops, te
from tilewright.ir import index as ix
from tilewright.options.settings import Settings
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample

SETTINGS = Settings.of("x86-64-v4", threads=1)


def widest_stride(func):
    """The longest way between neighbouring lanes, in any full vector that a kernel accesses."""
    backend = backends_for(SETTINGS)["cpu"]
    body = backend.lower(backend.schedule(func)[0]).body
    each = (s for s in loops.statements(body) if isinstance(s, loops.For))
    full = [s for s in each if s.kind is loops.Kind.VECTOR and s.extent == s.lanes]
    accesses = ((e, s.var) for s in full for e in expr.loads(*loops.expressions(s.body)))
    strides = (ix.stride(e.offset, lane) for e, lane in accesses if e.buffer.name != "block")
    return max(np.inf if stride is None else ix.upper(stride) for stride in strides)


def mixed(net):
    return net.conv(net.input(1, 32, 40, 48), 32, 32, 1, 1)


@pytest.mark.parametrize(
    "last",
    [
        lambda net: net.Transpose(net.input(70, 90)),
        lambda net: net.Add(net.Transpose(net.input(70, 90)), net.input(90, 70)),
        lambda net: net.Transpose(net.input(3, 900)),
        lambda net: net.Pad(net.input(4, 900), [0, 20, 0, 20], mode="reflect"),
        lambda net: net.MaxPool(mixed(net), kernel_shape=[5, 5], pads=[2] * 4),
        lambda net: net.conv(mixed(net), 32, 32, 7, 7, group=32),
        lambda net: net.conv(mixed(net), 32, 64, 1, 1),
        lambda net: net.conv(mixed(net), 32, 64, 3, 3),
        lambda net: net.conv(net.input(1, 1, 900), 1, 40, 51),
    ],
)
def test_vectors_are_contiguous(last):
    net = Net()
    assert widest_stride(tasks_of(net.model(last(net)), SETTINGS)[-1].func) in (1, 2, 3)


@pytest.mark.parametrize(
    ("algorithm", "per_block"), [("direct", False), ("direct", True), ("winograd2x2", False)]
)
def test_a_staged_epilogue_reads_a_producer_that_the_sum_has_inlined(algorithm, per_block):
    net = Net()
    padded = net.Pad(net.conv(net.input(1, 8, 9, 19), 8, 32, 1, 1), [0, 0, 3, 0, 0, 0, 0, 1])
    model = net.model(net.Add(padded, net.conv(net.Relu(padded), 32, 32, 3, 3, pads=[1] * 4)))
    task = tasks_of(model, Settings.of(threads=1))[-1]
    assert algorithm in task.schedule()[1].options["algorithm"]
    run = guarded_kernel(task, {"algorithm": algorithm, "direct.copy_per_block": per_block})
    sample = Sample.of(task.func)
    assert sample.error(run(sample.inputs, sample.unwritten_outputs())) <= ERROR_BUDGET


@pytest.mark.parametrize(
    "last",
    [
        lambda net, x: net.Add(y := net.Tanh(x), net.conv(net.Relu(y), 3, 3, 3, 3, pads=[1] * 4)),
        lambda net, x: net.ConvTranspose(x, net.weight(3, 3, 4, 4), strides=[2, 2], pads=[1] * 4),
    ],
)
def test_a_block_does_not_compute_all_of_a_producer(last):
    net, backend = Net(), backends_for(SETTINGS)["cpu"]
    model = net.model(last(net, net.input(1, 3, "h", "w")))
    for task in tasks_of(model, SETTINGS, dims={"h": (1, 16384), "w": (1, 16384)}):
        _, scratch = plan_scratch(backend.lower(task.schedule()[0]))
        assert ix.upper(scratch.per_thread) < 1 << 26


def test_winograd_does_not_compute_a_costly_image_for_each_tile():
    net = Net()
    x = net.Tanh(net.Transpose(net.input(1, 24, 24, 64), perm=[0, 3, 1, 2]))
    (task,) = tasks_of(net.model(net.conv(x, 64, 64, 3, 3, pads=[1] * 4)), SETTINGS)
    schedule, space = task.schedule()
    stages = (nest.stage for root in schedule.nests for nest in root.walk())
    bent = [s for s in stages if any(getattr(e, "name", "") == "tanh" for e in expr.nodes(s.value))]
    assert space.chosen["algorithm"].startswith("winograd") and len(bent) == 1


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_narrow_groups_that_are_channels_last_are_not_transposed(target):
    net = Net()
    x = net.Transpose(net.input(1, 56, 56, 128), perm=[0, 3, 1, 2])
    y = net.Transpose(net.conv(x, 128, 128, 3, 3, group=32, pads=[1] * 4), perm=[0, 2, 3, 1])
    (task,) = tasks_of(net.model(y), Settings.of(target, threads=1))
    assert not any(nest.transposed for root in task.schedule()[0].nests for nest in root.walk())


def test_a_window_of_the_users_own_is_taken_one_dimension_at_a_time():
    x, down, across = te.placeholder((64, 80)), te.axis(15), te.axis(15)

    def erosion(i, j):
        return te.reduce("min", [down, across], x[i + down, j + across])

    schedule = backends_for(SETTINGS)["cpu"].schedule(
        te.prim_func([x], [te.compute((50, 66), erosion)])
    )[0]
    taps = [[axis.extent for axis in n.stage.reduce_axes] for r in schedule.nests for n in r.walk()]
    assert taps == [[15], [15]]


@pytest.mark.parametrize(
    ("combine", "size", "taps"),
    [("min", 101, [11, 10]), ("add", 100, [10, 10]), ("add", 101, [101])],
)
def test_a_long_window_is_taken_in_runs_which_overlap_only_if_that_is_harmless(combine, size, taps):
    x, k = te.placeholder((999 + size,)), te.axis(size)
    func = te.prim_func([x], [te.compute((1000,), lambda i: te.reduce(combine, [k], x[i + k]))])
    schedule = backends_for(SETTINGS)["cpu"].schedule(func)[0]
    nests = (nest for root in schedule.nests for nest in root.walk())
    assert [axis.extent for nest in nests for axis in nest.stage.reduce_axes] == taps


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_a_row_of_any_length_is_stored_whole_on_a_cpu_without_masks(dtype):
    net, settings = Net(), Settings.of("x86-64-v2" if platform.machine() == "x86_64" else "host", 1)
    model = net.model(net.Slice(net.input(3, "n", dtype=dtype), [1], [99], [1]))
    (task,) = tasks_of(model, settings, dims={"n": (2, 40)})
    run = guarded_kernel(task, {})
    for n in range(2, 41):
        sample = Sample.of(task.func, dict.fromkeys(task.func.symbols, n))
        (found,) = run(sample.inputs, sample.unwritten_outputs(), sample.dims)
        np.testing.assert_array_equal(found.reshape(3, -1), sample.inputs[0].reshape(3, n)[:, 1:])


def test_an_axis_that_free_sizes_split_is_stored_with_no_test():
    net = Net()
    model = net.model(net.Tile(net.input("h", "w"), [2, 3]))
    (task,) = tasks_of(model, SETTINGS, dims={"h": (1, 99), "w": (1, 99)})
    assert not any(isinstance(s, loops.If) for s in loops.statements(task.lower({}).body))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_is_numpys_at_every_free_size(mode):
    net, widths = Net(19), [(0, 0), (2, 5), (19, 3)]
    pads = [n for side in zip(*widths, strict=True) for n in side]
    model = net.model(net.Pad(net.input(2, "h", "w"), pads, mode=mode))
    built = tw.build(tw.from_onnx(model, dims={"h": (1, 9), "w": (1, 70)}), threads=1)
    for size in [(1, 1), (2, 3), (3, 19), (6, 20), (9, 70), (1, 37)]:
        x = np.random.default_rng(0).standard_normal((2, *size), "f")
        np.testing.assert_array_equal(built(x)[0], np.pad(x, widths, mode))

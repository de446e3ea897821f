"""Tensors stay on the GPU between runs and libraries, in order with the caller's stream."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch

import tilewright as tw
from tests import networks
from tests.gpu.device import tally
from tests.networks import Net, feeds
from tilewright.base.dtypes import numpy_type
from tilewright.runtime import cuda, gpu_memory
from tilewright.runtime.dlpack import CudaTensor, imported
from tilewright.torch_backend.snapshots import GpuSnapshot

X = np.arange(32, dtype="float32").reshape(4, 8)


def empty(shape, dtype):
    with cuda.current_device():
        memory = cuda.Memory(math.prod(shape) * dtype.itemsize)
    return CudaTensor(shape, dtype, memory.address, memory)


def uploaded(array):
    tensor = empty(array.shape, array.dtype)
    with cuda.current_device():
        cuda.Stream().upload(tensor.address, array.ctypes.data, array.nbytes)
    return tensor


def downloaded(tensor):
    """As another library would, on a stream of its own."""
    with cuda.current_device():
        stream = cuda.Stream()
        view = imported("x", tensor, stream.handle)
        array = np.empty(view.shape, view.dtype)
        stream.download(array.ctypes.data, view.address, array.nbytes)
    return array


class Copied:
    """Another library's tensor. It exports a copy, and overwrites that once it is let go."""

    def __init__(self, array):
        self.copy, self.zeros, self.is_lent = uploaded(array), uploaded(0 * array), False

    def __dlpack_device__(self):
        return self.copy.__dlpack_device__()

    def __dlpack__(self, stream):
        view, self.is_lent = CudaTensor(X.shape, X.dtype, self.copy.address, None), True
        weakref.finalize(view, self._overwrite).atexit = False
        return view.__dlpack__(stream=stream)

    def _overwrite(self):
        self.is_lent = False
        with cuda.current_device():
            (stream := cuda.Stream()).copy(self.copy.address, self.zeros.address, X.nbytes)
            stream.wait()


@pytest.fixture
def stream(gpu):
    with cuda.current_device():
        yield cuda.Stream()


@pytest.mark.parametrize(
    "place", [{}, {"Softmax": "cpu", "Gather": "cpu"}, {"*": "cpu", "MatMul": "cuda"}]
)
def test_inputs_and_outputs_may_be_on_either_side(gpu, place):
    model = networks.encoder()
    built, inputs = tw.build(tw.from_onnx(model), target=gpu, place=place), feeds(model)
    there, expected = {k: uploaded(x) for k, x in inputs.items()}, built.run(inputs)
    np.testing.assert_equal(built.run(there), expected)
    for given in (inputs, there):
        np.testing.assert_equal(list(map(downloaded, built.run(given, device="cuda"))), expected)
    with pytest.raises(tw.TilewrightError, match="index is out of range"):
        built.run(there | {"ids": uploaded(inputs["ids"] + 50)}, device="cuda", stream=0)
    np.testing.assert_equal(built.run(there), expected)


def test_a_chain_of_runs_never_touches_the_host(simulated, doubling):
    x = doubling(uploaded(X), device="cuda")[0]
    before = tally("uploaded bytes"), tally("downloaded bytes")
    for _ in range(3):
        (x,) = doubling(x, device="cuda", stream=0)
    assert (tally("uploaded bytes"), tally("downloaded bytes")) == before
    np.testing.assert_equal(downloaded(x), 16 * X)


@pytest.mark.parametrize("place", [{}, {"Neg": "cpu"}], ids=["on the GPU", "through the host"])
def test_a_run_takes_its_turn_in_the_callers_stream(gpu, stream, place):
    net = Net()
    module = tw.from_onnx(net.model(net.Mul(net.Neg(net.input(4, 8)), -2.0)))
    built = tw.build(module, target=gpu, place=place)
    x, source, zeros, copy = map(uploaded, (0 * X, X, 0 * X, 0 * X))
    built(x, device="cuda")
    stream.copy(x.address, source.address, X.nbytes)
    (y,) = built(x, device="cuda", stream=stream.handle)
    stream.copy(x.address, zeros.address, X.nbytes)
    stream.copy(copy.address, y.address, X.nbytes)
    stream.wait()
    np.testing.assert_equal(downloaded(copy), 2 * X)


@pytest.mark.parametrize("way", ["no stream", "default stream", "own stream"])
def test_steady_runs_neither_allocate_nor_wait_for_the_whole_gpu(simulated, doubling, stream, way):
    handle = {"no stream": None, "default stream": 0, "own stream": stream.handle}[way]
    x, counts = uploaded(X), []
    gc.collect()  # what earlier tests left would be freed meanwhile
    for _ in range(12):
        (x,) = doubling(x, device="cuda", stream=handle)
        imported("x", x, handle or 1)
        counts.append((tally("allocations"), tally("device waits")))
    assert len(set(counts[2:])) == 1
    np.testing.assert_equal(downloaded(x), 2**12 * X)


def test_outputs_of_changing_sizes_share_memory_and_those_in_use_do_not(simulated):
    net = Net()
    module = tw.from_onnx(net.model(net.Neg(net.input("n"))), dims={"n": (1, 4096)})
    built, x = tw.build(module, target=simulated), np.arange(4096, dtype="float32")
    (kept,) = built(x, device="cuda")
    built(x + 1, device="cuda")
    before = tally("allocations")
    for n in (3000, 4000, 2500):
        assert built(x[:n] + 1, device="cuda")[0].shape == (n,)
    assert tally("allocations") == before
    np.testing.assert_equal(downloaded(kept), -x)


@pytest.mark.parametrize("reader", ["the caller's stream", "default stream", "another", "a model"])
def test_a_dropped_output_is_not_overwritten_while_a_stream_reads_it(doubling, gpu, stream, reader):
    x, other, copy, side = uploaded(X), uploaded(X + 1), uploaded(0 * X), cuda.Stream()
    second = tw.build(tw.from_onnx((net := Net()).model(net.Abs(net.input(4, 8)))), target=gpu)
    second(x, device="cuda")
    (y,) = doubling(x, device="cuda")
    handle = {"the caller's stream": stream.handle, "default stream": 1}.get(reader, side.handle)
    if reader == "a model":
        (copy,) = second(y, device="cuda", stream=handle)
    else:
        cuda._call("cuMemcpyDtoDAsync", copy.address, imported("y", y, handle).address, 128, handle)
    del y
    doubling(other, stream=stream.handle, device="cuda")
    stream.wait()
    cuda._call("cuStreamSynchronize", handle)
    np.testing.assert_equal(downloaded(copy), 2 * X)


def test_a_stream_that_read_an_output_may_be_gone_by_the_next_run(doubling):
    for n in range(8):
        np.testing.assert_equal(downloaded(doubling(X + n, device="cuda")[0]), 2 * (X + n))


def test_idle_outputs_are_freed_when_the_gpu_is_full(stream, monkeypatch):
    pool = gpu_memory.OutputPool(stream, outputs=1)
    idle = weakref.ref(pool.empty(None, (8,), X.dtype).owner)

    def scarce(size):
        if idle() is not None:
            raise tw.TilewrightError("The GPU is out of memory.")
        return cuda.Memory(size)

    monkeypatch.setattr(gpu_memory, "Memory", scarce)
    assert idle() is not None
    assert pool.empty(None, (1000,), X.dtype).owner.size >= 4000


def test_closing_a_model_frees_the_memory_of_dropped_outputs(doubling):
    (early,), (late,) = doubling(X, device="cuda"), doubling(X, device="cuda")
    memories = weakref.ref(early.owner), weakref.ref(late.owner)
    del early
    doubling.close()
    assert memories[0]() is None
    np.testing.assert_equal(downloaded(late), 2 * X)
    del late
    assert memories[1]() is None


@pytest.mark.parametrize("then", ["run again", "close"])
def test_an_input_is_held_until_its_run_has_ended(doubling, stream, then):
    first, second = Copied(X), Copied(X + 1)
    doubling(X, device="cuda")
    (y,), (z,) = (doubling(x, device="cuda", stream=stream.handle) for x in (first, second))
    if then == "close":
        doubling.close()
    else:
        stream.wait()
        doubling(X, device="cuda", stream=stream.handle)
    assert not first.is_lent and not second.is_lent
    np.testing.assert_equal([downloaded(y), downloaded(z)], [2 * X, 2 * X + 2])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3)])
def test_a_view_has_the_type_and_keeps_the_memory(gpu, dtype, shape):
    tensor = empty(shape, numpy_type(dtype))
    view, memory = imported("x", tensor, 1), weakref.ref(tensor.owner)
    assert (view.shape, view.dtype, view.address) == (shape, tensor.dtype, tensor.address)
    del tensor
    gc.collect()
    assert memory() is not None
    del view
    assert memory() is None


def test_mistakes_are_named(doubling):
    with pytest.raises(tw.TilewrightError, match="must be float32, but is float64"):
        doubling(uploaded(X.astype(float)))
    with pytest.raises(tw.TilewrightError, match="must have the shape"):
        doubling(uploaded(X[:2]))
    with pytest.raises(tw.TilewrightError, match="Give 'cpu' or 'cuda'"):
        doubling(X, device="gpu")
    on_cpu = tw.build(tw.from_onnx(networks.mlp()))
    with pytest.raises(tw.TilewrightError, match="need a build for a GPU"):
        on_cpu.run(feeds(networks.mlp()), device="cuda")
    with pytest.raises(tw.TilewrightError, match="array in main memory"):
        on_cpu(uploaded(X))


def test_the_snapshot_for_gpus_finds_the_weights_that_changed():
    weights = [torch.randn(3, 5).T, torch.zeros(()), torch.ones(7, dtype=torch.bfloat16)]
    snapshot = GpuSnapshot(weights)
    assert snapshot.changed(weights, 1) == []
    weights[0].data[4, 2], weights[2].data[0] = torch.nan, 2
    assert snapshot.changed(weights, 1) == [0, 2]

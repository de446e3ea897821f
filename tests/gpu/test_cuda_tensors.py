"""Tensors stay on the GPU between runs and libraries, in order with the caller's stream."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilewright as tw
from tests import networks
from tests.gpu.device import IS_REAL, tally
from tests.networks import Net, assert_close, feeds
from tilewright.base.dtypes import numpy_type
from tilewright.runtime import cuda
from tilewright.runtime.dlpack import CudaTensor, imported
from tilewright.torch_backend import backend
from tilewright.torch_backend.snapshots import GpuSnapshot

with_pytorch = pytest.mark.skipif(not IS_REAL, reason="PyTorch cannot use the simulator")


def uploaded(array):
    tensor = CudaTensor.empty(array.shape, array.dtype)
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


@pytest.fixture
def doubling(gpu):
    net = Net()
    return tw.build(tw.from_onnx(net.model(net.Mul(net.input(4, 8), 2.0))), target=gpu)


X = np.arange(32, dtype="float32").reshape(4, 8)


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


def test_a_run_takes_its_turn_in_the_callers_stream(doubling):
    x, source, zeros, copy = map(uploaded, (0 * X, X, 0 * X, 0 * X))
    doubling(x, device="cuda")
    with cuda.current_device():
        stream = cuda.Stream()
        stream.copy(x.address, source.address, X.nbytes)
        (y,) = doubling(x, device="cuda", stream=stream.handle)
        stream.copy(x.address, zeros.address, X.nbytes)
        stream.copy(copy.address, y.address, X.nbytes)
        stream.wait()
    np.testing.assert_equal(downloaded(copy), 2 * X)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3)])
def test_a_view_has_the_type_and_keeps_the_memory(gpu, dtype, shape):
    tensor = CudaTensor.empty(shape, numpy_type(dtype))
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


@with_pytorch
def test_pytorch_gives_and_takes_tensors_on_a_busy_stream(doubling):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x = (torch.from_numpy(X.T.copy()).cuda() + 1).T
        y = torch.from_dlpack(doubling(x, device="cuda", stream=stream)[0])
        x.zero_()
        np.testing.assert_equal(y.cpu().numpy(), 2 * (X + 1))


@with_pytorch
def test_other_threads_may_wait_for_the_gpu_while_graphs_are_made(gpu):
    model = networks.encoder(1, "tokens")
    built = tw.build(tw.from_onnx(model, dims={"tokens": (1, 64)}), target=gpu)
    with ThreadPoolExecutor(1) as pool:
        runs = pool.submit(lambda: [built.run(feeds(model, tokens=n)) for n in range(1, 65)])
        while not runs.done():
            torch.cuda.synchronize()
    assert_close(runs.result()[-1], networks.onnxruntime_outputs(model, feeds(model, tokens=64)))


@with_pytorch
@pytest.mark.parametrize("freeze", [False, True])
def test_torch_compile_follows_a_module_on_the_gpu(gpu, freeze, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layers = torch.nn.Conv1d(8, 8, 3, padding=1), torch.nn.BatchNorm1d(8)
    net = torch.nn.Sequential(*layers, torch.nn.TransformerEncoderLayer(32, 2, 64)).eval().cuda()
    torch.compiler.reset()
    compiled, x = (
        torch.compile(net, backend=backend, options={"freeze": freeze}),
        torch.randn(4, 8, 32).cuda(),
    )
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(compiled(x), net(x), rtol=1e-4, atol=1e-4)
            (net[0].weight if freeze else net[0].weight.data).mul_(2)

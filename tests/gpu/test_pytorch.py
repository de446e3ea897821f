"""PyTorch and a build share a real GPU: its tensors, its streams and `torch.compile`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilewright as tw
from tests import networks
from tests.gpu.device import IS_REAL
from tests.networks import assert_close, feeds
from tilewright.torch_backend import backend

pytestmark = pytest.mark.skipif(not IS_REAL, reason="PyTorch cannot use the simulator")
X = np.arange(32, dtype="float32").reshape(4, 8)


def test_a_strided_input_is_read_before_pytorch_uses_the_memory_of_its_copy_again(doubling):
    x, stream = torch.from_numpy(X.T.copy()).cuda().T, torch.cuda.Stream()
    doubling(x, device="cuda")
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
    (y,) = doubling(x, device="cuda", stream=stream)
    others = [torch.zeros(4, 8, device="cuda") for _ in range(4)]
    np.testing.assert_equal(torch.from_dlpack(y).cpu().numpy(), 2 * X)
    assert not any(map(torch.any, others))


def test_pytorch_gives_and_takes_tensors_on_a_busy_stream(doubling):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x = (torch.from_numpy(X.T.copy()).cuda() + 1).T
        y = torch.from_dlpack(doubling(x, device="cuda", stream=stream)[0])
        x.zero_()
        np.testing.assert_equal(y.cpu().numpy(), 2 * (X + 1))


def test_other_threads_may_wait_for_the_gpu_while_graphs_are_made(gpu):
    model = networks.encoder(1, "tokens")
    built = tw.build(tw.from_onnx(model, dims={"tokens": (1, 64)}), target=gpu)
    with ThreadPoolExecutor(1) as pool:
        runs = pool.submit(lambda: [built.run(feeds(model, tokens=n)) for n in range(1, 65)])
        while not runs.done():
            torch.cuda.synchronize()
    assert_close(runs.result()[-1], networks.onnxruntime_outputs(model, feeds(model, tokens=64)))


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

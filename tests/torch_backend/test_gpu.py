"""`torch.compile` builds for a GPU here, but PyTorch keeps its tensors on the CPU."""

import torch

from tests.gpu.device import attach
from tilewright.runtime.model import manifest_of
from tilewright.torch_backend import devices, segments


def test_one_build_for_a_gpu_serves_free_sizes(monkeypatch):
    def on_gpu(segment, *args):
        prepare(segment, *args)
        segment._is_on_gpu = True

    def run(model, inputs):
        models.add(model)
        return devices.run_on_cpu(model, inputs)

    def function(x, more):
        return layer(x).sum(1) * more

    models, prepare, gpu = set(), segments.Segment.__init__, attach(monkeypatch)
    monkeypatch.setattr(segments.Segment, "__init__", on_gpu)
    monkeypatch.setattr(segments, "gpu_target", lambda: gpu)
    monkeypatch.setattr(segments, "run_in_stream", run)
    torch.compiler.reset()
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    compiled = torch.compile(function, backend="tilewright", dynamic=True)
    for shape, more in ((3, 5, 8), 4), ((2, 9, 8), 6):
        with torch.no_grad():
            x = torch.randn(shape)
            torch.testing.assert_close(compiled(x, more), function(x, more), atol=1e-4, rtol=1e-4)
    (model,) = models
    assert manifest_of(model).gpu

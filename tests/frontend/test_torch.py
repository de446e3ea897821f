import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.commands import result, run
from tests.kernels import tasks_of
from tests.networks import Net, assert_close
from tilewright.compiler.compilation import Compilation


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function
        self.eval()


def assert_like_eager(built, module, *inputs):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
    assert_close(built(*inputs), [each.numpy() for each in expected])


def cnn():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout()
    )
    module[1].running_var += 2
    return module.append(nn.Flatten()).append(nn.Linear(8 * 36, 5)).eval()


@pytest.mark.parametrize(
    "form", [lambda m, x: m, lambda m, x: torch.fx.symbolic_trace(m), torch.export.export]
)
def test_a_module_a_graph_or_a_program_is_imported(form):
    module, inputs = cnn(), (torch.randn(2, 3, 8, 8),)
    assert_like_eager(tw.build(tw.from_torch(form(module, inputs), inputs)), module, *inputs)


def test_a_module_in_training_mode_gets_a_warning_and_is_left_so():
    module, x = cnn().train(), torch.randn(2, 3, 8, 8)
    with pytest.warns(tw.TilewrightWarning, match="training mode"):
        built = tw.build(tw.from_torch(module, (x,)))
    assert module[3].training
    assert_like_eager(built, module.eval(), x)


def test_nested_and_keyword_arguments_are_flattened_and_named():
    def forward(pair, *, extra, factor):
        total = pair[0].clone()
        total[:, 1].add_(pair[1])  # in place, through a view
        return {"total": total * factor, "more": (extra["z"] + 1, None)}

    a, b, z = torch.randn(3, 2), torch.randn(3), torch.arange(4)
    built = tw.build(tw.from_torch(Function(forward), ((a, b),), {"extra": {"z": z}, "factor": 3}))
    assert [info.name for info in built.inputs] == ["pair_0", "pair_1", "extra_z"]
    assert [info.name for info in built.outputs] == ["total", "more.0"]
    assert_close(
        built(a, b, z),
        [forward((a, b), extra={"z": z}, factor=3)["total"].numpy(), np.arange(1, 5)],
    )


def test_dynamic_shapes_become_free_dimensions():
    def forward(x, y):
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True) / x.shape[1] ** 0.5
        return x.reshape(-1, 8)[1:], y[::2] + torch.arange(x.shape[1])

    n, module = torch.export.Dim("n", max=40), Function(forward)
    shapes = {"x": {0: torch.export.Dim.DYNAMIC, 1: n}, "y": {0: 2 * n}}
    built = tw.build(
        tw.from_torch(module, (torch.randn(2, 5, 8), torch.randn(10)), dynamic_shapes=shapes)
    )
    assert built.inputs[0].shape == ["x.0", "x.1", 8]
    for batch, tokens in (1, 1), (3, 40):
        assert_like_eager(built, module, torch.randn(batch, tokens, 8), torch.randn(2 * tokens))


def test_cond_and_while_loop_run_natively():
    def forward(x):
        x = torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: x * weight, (x,))
        start = torch.tensor(0), x
        return torch.while_loop(lambda i, x: x.abs().sum() < 99, lambda i, x: (i + 1, x * 2), start)

    weight, module = torch.randn(4), Function(forward)
    built = tw.build(tw.from_torch(module, (torch.ones(4),)))
    for x in torch.ones(4), -torch.ones(4) / 9:
        assert_like_eager(built, module, x)


def test_unsupported_operators_are_all_named_with_their_lines():
    class Odd(nn.Module):
        def forward(self, x):
            y = torch.lgamma(x)
            return torch.special.i0e(y)

    with pytest.raises(
        tw.TilewrightError, match=r"(?s)lgamma.*test_torch.py:\d+: y = .*i0e.*return"
    ):
        tw.from_torch(Odd().eval(), (torch.ones(3),))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return x.mul_(2) + self.calls


def test_a_change_to_an_input_or_a_buffer_is_refused():
    with pytest.raises(tw.TilewrightError, match="changes 'calls', 'x' in place"):
        tw.from_torch(Counter().eval(), (torch.ones(3),))


def test_both_frontends_come_to_the_same_heavy_tasks():
    module = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GELU(), nn.Linear(8, 24)).eval()
    net = Net()
    model = net.model(
        net.linear(net.gelu(net.conv(net.input(1, 3, 8, 8), 3, 16, 3, 3, pads=[1] * 4)), 8, 24)
    )
    ours = Compilation(tw.from_torch(module, (torch.ones(1, 3, 8, 8),))).tasks
    assert [task.key for task in ours] == [task.key for task in tasks_of(model)]


def test_the_commands_take_a_pt2_file():
    module, x = nn.Linear(8, 4).eval(), torch.randn(5, 8)
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=shapes), "m.pt2")
    assert result("tune m.pt2 --trials 2 --dim input.0=1:9")["trials"] == 2
    run("build --from-db --strict")
    assert_like_eager(tw.load("model.tw"), module, x[:3])
    Path("bad.pt2").write_text("no archive")
    with pytest.raises(tw.TilewrightError, match="cannot be loaded"):
        tw.from_torch("bad.pt2")


def test_without_torch_the_error_names_the_extra_and_onnx_works(mlp_file):
    code = "import sys; sys.modules['torch'] = None; import tilewright as tw"
    code += "; tw.build(tw.from_onnx('mlp.onnx')); tw.from_torch('m.pt2')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'tilewright[torch]'" in done.stderr

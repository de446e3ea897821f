"""What PyTorch would refuse to run, a build refuses too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.frontend.test_torch import Function, assert_like_eager
from tilewright.runtime.model import manifest_of


@pytest.mark.parametrize(
    ("condition", "right", "wrong"),
    [
        (lambda h, w: h % 2 == 0, (6, 3), (5, 3)),
        (lambda h, w: h * w < 50, (7, 7), (5, 10)),
        (lambda h, w: torch.sym_min(h, 5) != w // 2 + 4, (6, 5), (9, 3)),
        (lambda h, w: h / w > 1.25, (9, 7), (5, 4)),
    ],
)
def test_sizes_that_take_another_path_than_the_traced_one_fail(condition, right, wrong):
    module = Function(lambda x: x * 2 if condition(*x.shape) else x * 3)
    free = [{0: Dim.AUTO, 1: Dim.AUTO}]
    built = tw.build(tw.from_torch(module, (torch.ones(8, 4),), dynamic_shapes=free))
    assert_like_eager(built, module, torch.ones(right))
    with pytest.raises(tw.TilewrightError, match=r"exported only for .*x\.shape\[0\]"):
        built(torch.ones(wrong))


class Nested(nn.Module):
    def forward(self, x, *rest, key=None):
        sizes = (each.shape[0] for each in (x["a"], rest[1], key[0]))
        return x["a"] * (2 if all(n % 3 for n in sizes) else 3)


def test_a_saved_programs_guards_find_their_inputs_however_those_are_passed():
    free, (a, b, c, d) = {0: Dim.AUTO}, (torch.ones(4) for _ in range(4))
    shapes = [{"a": free}, (None, free), [free]]
    program = torch.export.export(Nested(), ({"a": a}, b, c), {"key": [d]}, dynamic_shapes=shapes)
    torch.export.save(program, "m.pt2")
    built = tw.build(tw.from_torch("m.pt2"))
    assert built(a, b, torch.ones(5), d)[0].tolist() == [2] * 4
    for place in 0, 2, 3:
        with pytest.raises(tw.TilewrightError, match=f"only for {built.inputs[place].name}.shape"):
            built(*(torch.ones(6 if n == place else 4) for n in range(4)))


def test_guards_that_the_ranges_imply_cost_no_kernel():
    module = Function(lambda x, y: x + y if x.shape[0] < 9 else x)
    example = torch.ones(4), torch.ones(4)
    built = tw.build(tw.from_torch(module, example, dynamic_shapes=[{0: Dim.AUTO}] * 2))
    assert len(manifest_of(built).kernels) == 1


def checked(x, i):
    torch._check((n := i[1].item()) >= 0)
    torch._check(n <= 4)
    return x[:n] * 2


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (checked, "assertion of the model"),
        pytest.param(
            lambda x, i: F.one_hot(i, 4),
            "must be non-negative",
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="it exports no check"),
        ),
        (lambda x, i: F.embedding(i.int(), x), "out of range"),
        (lambda x, i: x.index_select(0, i), "out of range"),
        (lambda x, i: x.scatter(0, i[None], 9.0), "out of range"),
        (lambda x, i: F.cross_entropy(x.T, i), "out of range"),
    ],
)
def test_a_number_that_pytorch_refuses_fails_the_run(function, problem):
    module, x, i = Function(function), torch.arange(8.0).view(4, 2), torch.tensor([0, 3])
    built = tw.build(tw.from_torch(module, (x, i)))
    assert_like_eager(built, module, x, i)
    with pytest.raises(tw.TilewrightError, match=problem):
        built(x, torch.tensor([0, -1]))

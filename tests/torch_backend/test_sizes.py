"""Sizes and integers that Dynamo leaves symbolic stay free, so one build serves them all."""

import copy
import os
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tests.torch_backend.compiling import STRICT, compiled
from tilewright.compiler.compilation import Compilation
from tilewright.frontend.torch.node import TRANSLATIONS
from tilewright.torch_backend import segments
from tilewright.torch_backend.builds import Builder

pytestmark = STRICT


def test_one_build_serves_any_batch_and_length(builds):
    def attend(x, is_token):
        q, k, v = layer(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_token[:, None, None])
        return F.layer_norm(x + mixed.transpose(1, 2).flatten(2), [8])

    layer, ours = nn.Linear(8, 24), compiled(attend, dynamic=True)
    for batch, tokens in (3, 5), (2, 40), (9, 2), (4, 4):
        x, is_token = torch.randn(batch, tokens, 8), torch.rand(batch, tokens) < 0.7
        is_token[:, 0] = True
        assert_close(ours(x, is_token), attend(x, is_token))
    assert len(builds) == 1


def test_strides_of_arguments_and_results_follow_the_sizes(builds):
    def function(x):
        y = x * 2
        return (y + 1).mT, y.mean(0).expand(x.shape), (y - 1)[:, ::2], x[1:], y.numel() // 3

    ours = compiled(function, dynamic=True)
    for rows, columns, pitch in (5, 7, 9), (6, 9, 20), (12, 5, 6):
        x = torch.randn(rows, pitch)[:, :columns]
        assert_close(ours(x), function(x), check_stride=True)
    assert len(builds) == 1


def test_numbers_that_follow_from_sizes_need_no_more_builds(builds):
    def function(x, more):
        n = x.shape[0]
        return x[: int(n * 0.7)] / n**0.5, torch.ones(n + more, 2).cumsum(0)

    ours = compiled(function, dynamic=True)
    for n, more in (5, 2), (9, 7), (30, 3):
        assert_close(ours(x := torch.randn(n), more), function(x, more))
    assert len(builds) == 1


def test_what_tracing_assumes_of_a_size_is_checked(monkeypatch, builds):
    def by_parity(x):
        return x * (2 if x.shape[0] % 2 else 3)

    table = segments.decompositions() | {torch.ops.aten.sin.default: by_parity}
    monkeypatch.setattr(segments, "decompositions", lambda: table)
    ours = compiled(torch.sin, dynamic=True)
    assert [ours(torch.ones(n))[0] for n in (3, 4, 5, 6)] == [2, 3, 2, 3]
    assert len(builds) == 2


def test_a_size_beyond_the_first_range_gets_a_wider_one(builds):
    ours = compiled(torch.neg, dynamic=True)
    for n in 3, 2**20 + 1, 2**21, 7:
        assert_close(ours(x := torch.rand(n)), -x)
    assert len(builds) == 2


def test_an_operator_that_needs_fixed_sizes_is_built_for_each(monkeypatch, builds):
    monkeypatch.setitem(TRANSLATIONS, "tan", lambda emit, x: emit.tensor(int(x.type.shape[0])))
    ours = compiled(lambda x, k: x * k + x.tan(), dynamic=True)
    for n, k in (3, 4), (5, 4), (3, 6), (3, 7):
        assert ours(torch.ones(n), k).tolist() == [n + k] * n
    assert len(builds) == 2


def test_chunks_of_a_free_size_stay_free(builds):
    ours = compiled(lambda x: torch.mul(*x.chunk(2)), dynamic=True)
    for n in 4, 6, 10:
        assert_close(ours(x := torch.randn(n, 3)), x[: n // 2] * x[n // 2 :])
    assert len(builds) == 1


def test_pythons_integers_do_not_wrap():
    def function(x, seed):
        return x + (seed * 25214903917**2 + 11) % 1000003, x + seed**4 % 7

    ours, x = compiled(function, dynamic=True), torch.zeros(2, dtype=torch.int64)
    for seed in 5, 100_003, 1_700_000_001:
        assert_close(ours(x, seed), function(x, seed))


def test_a_view_of_a_changed_argument_keeps_its_offset():
    def step(cache, row, at):
        cache[at] = row
        return cache[: at + 1]

    ours, layers = compiled(step, dynamic=True), torch.zeros(2, 6)
    for at in 2, 3, 4:
        found = ours(layers[1], torch.tensor(at), at)
        assert (found.data_ptr(), found.shape, found[-1]) == (layers[1].data_ptr(), (at + 1,), at)


def test_a_tiny_first_call_does_not_decide_the_plan(builds):
    for shape in (3, 5), (3, 20_000):
        torch.compiler.reset()
        compiled(torch.exp, dynamic=True)(torch.ones(shape))
    likely = [[size.likely for size in module.main.params[0].type.shape] for module in builds]
    assert likely == [[(64,), (64,)], [(4,), (16384,)]]


def test_sizes_are_fixed_if_only_then_a_graph_compiles(monkeypatch, builds):
    def refusing(builder, request):
        if not isinstance(request.module().main.params[0].type.shape[0], int):
            raise tw.TilewrightError("Too wide.")
        return build(builder, request)

    build, ours = Builder.build, compiled(torch.cos, dynamic=True)
    monkeypatch.setattr(Builder, "build", refusing)
    for n in 3, 4, 3:
        assert_close(ours(x := torch.randn(n)), x.cos())
    assert len(builds) == 2


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_that_are_inputs_serve_few_rows_and_many(builds, transposed):
    def function(x):
        return F.layer_norm(x @ (first.T if transposed else first), [256]) @ second

    with torch.inference_mode(transposed):  # such weights are never packed
        first, second = (nn.Parameter(torch.randn(256, 256) / 16, False) for _ in "ab")
    ours = compiled(function, dynamic=True)
    for shape in (2, 3), (4, 12), (7, 7), (3, 50):
        assert_close(ours(x := torch.randn(*shape, 256)), function(x), atol=2e-5, rtol=1e-5)
    (module,) = builds
    # The products are not fused as those of attention are, and dot products are a form apart.
    products = [task for task in Compilation(module).tasks if "matmul" in task.name]
    assert len(products) == 1 + 2 * transposed


class Block(nn.Module):
    """Maps [batch, tokens, 8] to another such tensor, in a way that is drawn."""

    def __init__(self, choose):
        super().__init__()
        self.kind, self.number = choose.randrange(12), choose.randint(2, 4)
        self.linear, self.conv = nn.Linear(8, 8), nn.Conv1d(8, 8, 3, self.number - 1, 1)

    def forward(self, x, table, at):
        batch, tokens, _ = x.shape
        match self.kind:
            case 0:
                return F.gelu(self.linear(x.reshape(batch * tokens, 8))).view(batch, -1, 8)
            case 1:
                return self.conv(x.mT).mT
            case 2:
                heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
                mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
                return mixed.transpose(1, 2).flatten(2)
            case 3:
                return torch.cat([x, x[:, tokens // self.number :]], 1)
            case 4:
                return F.layer_norm(x.transpose(0, 1), [8]) / tokens
            case 5:
                return F.pad(x, (0, 0, at, self.number))
            case 6:
                return torch.lgamma(x.abs() + 1)  # it runs eagerly
            case 7:
                table[at : at + 2] = x[0, -1]
                return x + table[: at + 2].mean(0)
            case 8:
                before = table.sum(0)
                table.index_add_(0, torch.arange(batch) % 7, x.mean(1))
                return x * table[1] + before
            case 9:
                old = table * 2
                table.index_copy_(0, torch.full((1,), at), x[:1, 0])
                return x + (old * table).mean(0)
            case 10:
                return x.roll(at, 1) + torch.arange(tokens)[:, None] / tokens
        return x.softmax(1).repeat(1, self.number, 1)[:, ::2]


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODULE_SEEDS", "3"))))
def test_drawn_modules_agree_with_eager_mode_at_any_sizes(seed):
    def function(x, table, at):
        for block in blocks:
            x = block(x, table, at)
        return x

    warnings.filterwarnings("ignore", "The operator aten.lgamma")
    choose = random.Random(seed)
    blocks = [Block(choose) for _ in range(4)]
    ours, table = compiled(function, dynamic=True), torch.randn(23, 8)
    mine = copy.deepcopy(table)
    for _ in range(4):
        x, at = torch.randn(choose.randint(2, 7), choose.randint(9, 22), 8), choose.randint(2, 20)
        found, wanted = (ours(x, mine, at), mine), (function(x, table, at), table)
        assert_close(found, wanted, atol=1e-4, rtol=1e-4)

"""`torch.compile` against eager mode."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tests.commands import result
from tests.torch_backend.compiling import STRICT, compiled
from tilewright.compiler.compilation import Compilation
from tilewright.torch_backend import instances, segments

pytestmark = STRICT


def keys(module):
    return [task.key for task in Compilation(module).tasks]


def fused_step(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=0.5, fused=True).step()


def test_no_way_of_writing_a_weight_leaves_it_stale(builds):
    layer, x = nn.Linear(6, 3), torch.randn(2, 6)
    ours, array = compiled(layer), layer.weight.detach().numpy()
    sharer = torch.empty(0).set_(layer.weight.untyped_storage())
    writes = [
        lambda: None,
        lambda: array.__setitem__((2, 5), 7),
        lambda: fused_step(layer),
        lambda: layer.bias.data.add_(1),
        lambda: sharer.mul_(2),
        lambda: setattr(layer.weight, "data", torch.randn(3, 6)),
        lambda: setattr(layer, "bias", nn.Parameter(torch.randn(3))),
    ]
    for write in writes:
        write()
        assert_close(ours(x), layer(x))
    # Each weight that keeps changing becomes an input, and then needs no more builds.
    assert [len(module.main.params) for module in builds] == [1, 1, 2, 3]


def test_a_change_to_one_bit_anywhere_in_a_large_weight_is_seen():
    weight, x = nn.Parameter(torch.zeros(200_001)), torch.ones(1)
    for place in 65_535, 200_000:
        torch.compiler.reset()
        ours = compiled(lambda x: x * weight, options={"threads": 2})
        ours(x)
        weight.data[place] = -0.0
        assert ours(x)[place].signbit()


@pytest.mark.parametrize("freeze", [False, True])
def test_parameters_that_are_new_in_every_call_stop_causing_builds(builds, freeze):
    ours, x = compiled(lambda x, w: x * w, options={"freeze": freeze}), torch.randn(3)
    for factor in range(8):
        assert_close(ours(x, nn.Parameter(torch.full((3,), factor * 1.0))), x * factor)
    assert len(builds) == 3


def test_a_weight_for_few_rows_is_packed_only_when_frozen_and_a_table_never(builds):
    def tied(at):
        return F.linear(table(at), table.weight)

    table, at = nn.Embedding(5000, 16), torch.tensor([4, 4999])
    for options in {}, {"freeze": True}:
        ours = compiled(tied, options=options)
        assert_close(ours(at), tied(at))
    assert [len(module.main.params) for module in builds] == [3, 2]
    table.load_state_dict({"weight": torch.ones(5000, 16)})
    assert_close(ours(at), torch.full((2, 5000), 16.0))
    with pytest.raises(IndexError):
        ours(at + 1)


def test_large_weights_are_packed_only_for_many_rows_or_pixels(builds):
    net = nn.Sequential(nn.Conv2d(256, 256, 1), nn.Flatten(), nn.Linear(256 * 25, 16))
    x = torch.randn(1, 256, 5, 5)
    assert_close(compiled(net)(x), net(x))
    assert {param.type.shape for param in builds[0].main.params} == {x.shape, (16, 256 * 25)}


def test_the_kernels_are_those_of_from_torch_with_or_without_gradients(builds):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    class Net(nn.Sequential):
        def forward(self, x):
            return attend(super().forward(x))

    net = Net(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(6, 8), nn.LayerNorm(8)).eval()
    x = torch.randn(1, 3, 8, 8)
    with torch.enable_grad():
        assert_close(compiled(net)(x), net(x))
    assert keys(*builds) == keys(tw.from_torch(net, (x,)))


def test_changes_to_arguments_and_buffers_are_written_back():
    def function(counter, x):
        counter += 1
        return x.mul_(2)[1:], x + counter

    ours = compiled(function)
    for start in 2, 5:  # the offset into the storage differs, and Dynamo does not look at it
        mine, theirs = ((torch.zeros(1), torch.arange(9.0)[start : start + 3]) for _ in "ab")
        found = ours(*mine)
        assert_close((found, mine), (function(*theirs), theirs))
        assert found[0].data_ptr() == mine[1][1:].data_ptr()


def test_results_share_memory_as_in_eager_mode():
    def function(x):
        y = x + 1
        top, bottom = y.split(2)
        return y, bottom.t(), top.flatten(), x[:, 1], x.clone(), x + 1

    x = torch.randn(4, 3)
    mine, theirs = compiled(function)(x.clone()), function(x.clone())
    for n in range(len(mine)):
        mine[n].add_(n + 1), theirs[n].add_(n + 1)
        assert_close(mine, theirs, check_stride=True)


def test_results_and_arguments_can_still_be_resized():
    y = compiled(torch.neg)(x := torch.ones(2))
    assert y.resize_(50)[:2].tolist() == [-1, -1]
    assert x.resize_(50)[:2].tolist() == [1, 1]


def test_results_have_eager_strides():
    def function(x, w):
        y = x * 2
        return F.conv2d(x, w), y.sum(0).mT, y.mean(1, True).expand(2, 3, 5, 4), (y + 1)[..., ::2]

    args = torch.randn(2, 3, 5, 4).to(memory_format=torch.channels_last), torch.randn(4, 3, 1, 1)
    assert_close(compiled(function)(*args), function(*args), check_stride=True)


def test_as_strided_reads_the_storage_around_its_argument():
    def function(x):
        return x.as_strided((3,), (2,), 1) + 1

    ours, whole = compiled(function), torch.arange(9.0)
    with warnings.catch_warnings(action="ignore"):
        for start in 0, 3:
            assert ours(whole[start : start + 2]).tolist() == [2, 4, 6]


def test_arguments_may_overlap_though_their_storages_differ():
    def function(a, b):
        a.neg_()
        return a + b

    ours, memory = compiled(function), np.arange(8.0)
    assert ours(*map(torch.from_numpy, (memory[:3], memory[3:6]))).tolist() == [3, 3, 3]
    with pytest.warns(tw.TilewrightWarning, match="overlaps"):
        found = ours(*map(torch.from_numpy, (memory[3:6], memory[4:7])))
    assert found.tolist() == [-7, -9, 1]


@pytest.mark.parametrize(
    ("numbers", "most"), [([n / 7 for n in range(20)], 4), (range(20), 2), (range(0, -20, -1), 4)]
)
def test_a_number_that_keeps_changing_becomes_an_input(builds, numbers, most):
    def function(x, number):
        return x * (number + 2) - number

    ours, x = compiled(function), torch.randn(3)
    for number in numbers:
        assert_close(ours(x, number), function(x, number))
    assert len(builds) == most


def test_an_attention_scale_may_change():
    def function(x, scale):
        return F.scaled_dot_product_attention(x, x, x, scale=scale)

    ours, x = compiled(function), torch.randn(1, 1, 3, 4)
    for scale in 2.0, 0.3, -1.5:
        assert_close(ours(x, scale), function(x, scale))


def test_an_operator_that_we_lack_runs_eagerly_with_one_warning(builds):
    def function(x):
        y = torch.lgamma((x.exp() + 1).t())
        return torch.lgamma(y.t().view(-1) + 3) * 2

    ours = compiled(function)
    with pytest.warns(tw.TilewrightWarning, match="aten.lgamma runs eagerly") as caught:
        for x in torch.rand(2, 3), torch.rand(4, 3), torch.rand(7, 3):
            assert_close(ours(x), function(x))
    assert [each.category for each in caught].count(tw.TilewrightWarning) == 1
    assert len(builds) == 6


def test_complex_tensors_pass_into_and_out_of_a_build(builds):
    def function(x, turns):
        spectra = torch.stft(x, 8, window=torch.hann_window(8), return_complex=True) * turns.conj()
        return spectra, torch.istft(spectra, 8, window=torch.hann_window(8))

    x, turns = torch.randn(2, 30), torch.randn(5, 1, dtype=torch.complex64)
    assert_close(compiled(function)(x, turns), function(x, turns), check_stride=True)
    assert len(builds) == 1


def test_a_recurrent_layer_is_built_as_a_loop(builds):
    layer, x = nn.LSTM(3, 5, batch_first=True), torch.randn(2, 40, 3)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_close(compiled(layer)(x), layer(x), check_stride=True)
    assert 0 < sum(len(keys(module)) for module in builds) < 20


def test_unsupported_complex_operators_and_random_draws_are_pytorchs_own():
    def function(x):
        y = F.dropout(torch.fft.rfft(x + 1).tanh().abs() * 2) + torch.rand(1, 5, 3)
        return F.scaled_dot_product_attention(y, y, y, dropout_p=0.5)

    x = torch.randn(4)
    with pytest.warns(tw.TilewrightWarning), torch.random.fork_rng():
        found = compiled(function)(x)
    assert_close(found, function(x))


def test_an_assertion_on_data_is_checked():
    def function(x):
        torch._assert_async(x.sum() > 0, "not positive")
        return x + 1

    ours = compiled(function)
    assert ours(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="not positive"):
        ours(-torch.ones(2))


def test_a_check_on_a_size_from_data_is_kept():
    def function(x):
        torch._check((found := x.nonzero()).shape[0] > 1)
        return found.squeeze() * 2

    ours, x = compiled(function), torch.tensor([0.0, 1, 1])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(ours(x), function(x))
        with (
            pytest.raises(RuntimeError, match="assertion failed"),
            warnings.catch_warnings(action="ignore"),
        ):
            ours(1 - x)


def test_a_fault_of_our_own_is_named_so_and_the_graph_runs_eagerly(monkeypatch):
    monkeypatch.setattr(instances, "import_graph", lambda *_: [][0])
    with pytest.warns(tw.TilewrightWarning, match="eagerly. This is a fault in Tilewright"):
        assert_close(compiled(torch.cos)(x := torch.randn(3)), x.cos())


def test_a_stock_transformer_layer_is_compiled_whole(builds):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.inference_mode():
        assert_close(compiled(layer)(x), layer(x))
    assert len(builds) == 1


def test_threads_may_call_at_once_with_shapes_that_are_new():
    layer = nn.Linear(4, 3).requires_grad_(False)
    ours, inputs = compiled(layer, dynamic=True), [torch.randn(2 + n % 3, 4) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(ours, inputs)), list(map(layer, inputs)))


def test_a_thread_may_call_while_another_traces(monkeypatch):
    ours, x, found = compiled(torch.sin, dynamic=True), torch.randn(2), []
    call, decompositions = torch.no_grad()(ours), segments.decompositions
    ours(x)

    def sine(y):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(call, x).result())
        return NotImplemented

    table = decompositions() | {torch.ops.aten.sin.default: sine}
    monkeypatch.setattr(segments, "decompositions", lambda: table)
    ours(torch.randn(3, 3))
    assert_close(found, [x.sin()])


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_eager_modes(autocast):
    theirs = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    mine, x, gradients = copy.deepcopy(theirs), torch.randn(3, 4), []
    for net, forward in (theirs, theirs), (mine, compiled(mine)):
        net[0].weight.register_hook(lambda gradient: gradient * 2)
        with torch.enable_grad():
            with torch.autocast("cpu", enabled=autocast):
                y = forward(given := x.clone().requires_grad_())
            (slope,) = torch.autograd.grad(y.add_(1).sum(), given, create_graph=True)
            slope.square().sum().backward()
        gradients.append([slope, net[0].weight.grad, net[2].weight.grad])
    assert_close(*gradients, **{"atol": 2e-2, "rtol": 2e-2} if autocast else {})


def test_training_that_changes_buffers_runs_eagerly_and_once():
    theirs, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    mine = copy.deepcopy(theirs)
    with torch.enable_grad(), pytest.warns(tw.TilewrightWarning, match="needs gradients"):
        for forward in theirs, compiled(mine):
            forward(x).exp().sum().backward()
    assert_close((mine.state_dict(), mine.weight.grad), (theirs.state_dict(), theirs.weight.grad))


def test_options_fill_a_database_that_serves_a_frozen_model():
    net, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh()), torch.randn(4, 8)
    for options in {"trials": 2, "threads": 1}, {"freeze": True, "threads": 1}:
        assert_close(compiled(net, options={"db": "a.db", **options})(x), net(x))
    assert result("tilewright db stats --db a.db")["trials"] == 2
    with pytest.raises(Exception, match="no option 'frozen'"):
        compiled(net, options={"frozen": True})(x)


def test_a_run_that_fails_where_pytorch_does_not_is_done_eagerly(monkeypatch):
    def failing(*_):
        raise tw.TilewrightError("There is not enough memory.")

    monkeypatch.setattr(segments, "run_on_cpu", failing)
    with pytest.warns(tw.TilewrightWarning, match="A call runs eagerly. There is not enough"):
        assert_close(compiled(torch.cos)(x := torch.randn(3)), x.cos())

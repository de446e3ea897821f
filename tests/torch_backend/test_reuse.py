"""Builds share their packed weights, come from the cache, and update arguments in place."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tests.torch_backend.compiling import STRICT, compiled
from tilewright.compiler.reuse import weights
from tilewright.torch_backend import builds as building
from tilewright.torch_backend import devices, instances, repacking, snapshots

pytestmark = STRICT
FROZEN = {"freeze": True}


@pytest.fixture
def compilations(monkeypatch):
    made, compilation = [], building.Compilation
    monkeypatch.setattr(building, "Compilation", lambda *a: made.append(a) or compilation(*a))
    return made


def new_process():
    torch.compiler.reset()
    weights._held.clear()


def layer(seed):
    """Return a layer with a large weight. The seed keeps tests from finding each other's builds."""
    torch.manual_seed(seed)
    return nn.Linear(256, 256)


def test_graphs_for_few_rows_and_many_share_one_packed_copy(loaded):
    net = layer(1)
    ours = compiled(net, options=FROZEN)
    for shape in (1, 256), (70, 256), (2, 3, 256):
        assert_close(ours(x := torch.randn(shape)), net(x))
    assert len(loaded) == 3
    assert len({id(weight) for build in loaded for weight in build.weights}) == 1


def test_a_large_build_gives_up_its_own_layouts_for_a_second_graph(monkeypatch, loaded):
    monkeypatch.setattr(repacking, "_MOST_UNSHARED", 0)
    net = layer(2)
    ours = compiled(net, dynamic=False)
    for rows in 64, 30, 64:
        assert_close(ours(x := torch.randn(rows, 256)), net(x))
    assert [build.could_share for build in loaded] == [True, False, False]
    assert loaded[1].weights[0] is loaded[2].weights[0]
    copies = [copy for copy in snapshots._copies.values() if copy.size == net.weight.nbytes]
    assert sum(copy.tobytes() == net.weight.numpy().tobytes() for copy in copies) == 1


def test_weights_that_change_their_type_leave_the_old_build_behind(monkeypatch, loaded):
    monkeypatch.setattr(repacking, "_MOST_UNSHARED", 0)
    net, x = layer(3), torch.randn(64, 256)
    ours = compiled(net)
    for dtype in torch.float32, torch.float64, torch.float32:
        assert_close(ours.to(dtype)(x.to(dtype)), net(x.to(dtype)))
    assert [build.could_share for build in loaded] == [True] * 3


def test_packed_weights_go_with_their_last_build(builds, loaded):
    net, x = layer(4), torch.randn(1, 256)
    ours = compiled(net, options=FROZEN)
    ours(x)
    old = weakref.ref(loaded.pop().weights[0])
    net.weight.mul_(2)
    assert_close(ours(x), net(x))
    gc.collect()
    assert old() is None


def test_a_later_process_finds_the_build_unless_a_weight_or_a_number_differs(compilations):
    net = layer(5)

    def start(rows, factor=2.0):
        new_process()
        ours = compiled(lambda x: net(x) * factor, dynamic=True, options=FROZEN)
        assert_close(ours(x := torch.randn(rows, 256)), net(x) * factor)
        return len(compilations)

    assert [start(50), start(70)] == [1, 1]
    assert start(50, 3.0) == 2
    net.weight[-1, -1] += 1
    assert start(50) == 3
    net.bias[0] += 1
    assert [start(50), start(50)] == [4, 4]


def test_the_default_type_and_the_sign_of_a_nan_are_part_of_the_key():
    def function(x):
        return x > 2**24 + 0.5, torch.full((1,), nan, dtype=torch.float32).view(torch.int32) < x

    x = torch.tensor([2**24 + 1])
    for dtype, nan in (torch.float64, np.nan), (torch.float32, np.nan), (torch.float32, -np.nan):  # noqa: B007
        new_process()
        torch.set_default_dtype(dtype)
        try:
            assert_close(compiled(function)(x), function(x))
        finally:
            torch.set_default_dtype(torch.float32)


def test_a_damaged_or_missing_weight_in_the_cache_is_packed_again(monkeypatch, compilations):
    monkeypatch.setenv("TILEWRIGHT_CACHE", "cache")
    net, x = layer(6), torch.randn(1, 256)
    for harm in Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-4] + b"bad!"), id:
        new_process()
        assert_close(compiled(net, options=FROZEN)(x), net(x))
        (stored,) = Path("cache/builds").glob("*.copy")
        harm(stored)
    new_process()
    assert_close(compiled(net, options=FROZEN)(x), net(x))
    assert len(compilations) == 3


def test_a_build_whose_weights_changed_meanwhile_is_not_stored(monkeypatch):
    def key_then_write(instance, given):
        found = key(instance, given)
        net.bias.data.add_(1)
        return found

    net, x, key = layer(7), torch.randn(1, 256), instances.Instance.key
    bias, wanted = net.bias.clone(), net(x)
    with monkeypatch.context() as patch:
        patch.setattr(instances.Instance, "key", key_then_write)
        compiled(net)(x)
    new_process()
    net.bias.copy_(bias)
    assert_close(compiled(net)(x), wanted)


def test_new_records_replace_a_cached_build(compilations):
    net, x = nn.Linear(8, 24), torch.randn(4, 8)
    for options in {"trials": 2}, {}, {}:
        new_process()
        assert_close(compiled(net, options={"db": "a.db", "threads": 1, **options})(x), net(x))
    assert len(compilations) == 1
    Path("a.db").unlink()
    tw.tune(tw.from_torch(nn.Tanh().eval(), (x,)), db="a.db", trials=1, threads=1)
    new_process()
    with pytest.warns(tw.TilewrightWarning, match="default schedules"):
        compiled(net, options={"db": "a.db", "threads": 1})(x)


def test_a_registered_operator_that_changes_is_not_served_from_the_cache(monkeypatch):
    @torch.library.custom_op("reuse::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * 0

    scale.register_fake(torch.empty_like)
    monkeypatch.setattr("tilewright.frontend.custom.TORCH", {})
    for factor in 2, 3:
        new_process()
        define = lambda x, k=factor: tw.ir.te.compute(x.shape, lambda i: x[i] * k)  # noqa: E731
        tw.register_op(torch="reuse::scale")(define)
        assert compiled(lambda x: scale(x))(torch.ones(1)).item() == factor


def test_a_misaligned_weight_is_read_where_it_lies(monkeypatch, unchecked):
    memory, seen = bytearray(2) + torch.randn(256, 256).numpy().tobytes(), []
    weight = nn.Parameter(torch.frombuffer(memory, dtype=torch.float32, offset=2).view(256, 256))
    addresses = "tilewright.runtime.context.Context._addresses"
    found = tw.runtime.native.addresses
    monkeypatch.setattr(addresses, lambda _, arrays: seen.extend(found(arrays)) or found(arrays))
    x = torch.randn(1, 256)
    assert_close(compiled(lambda x: x @ weight)(x), x @ weight, atol=1e-4, rtol=1e-5)
    assert weight.data_ptr() in seen


def append(cache, at, row):
    return cache.index_copy_(1, at, row).sum(1)


def append_and_compare(cache, at, row):
    old = cache.clone()
    return (cache.index_copy_(1, at, row) * old.flip(1)).sum(1)


def append_after_a_check(cache, at, row):
    torch._assert_async(row.sum() < 100, "too large")
    return append(cache, at, row)


@pytest.mark.parametrize("function", [append, append_and_compare, append_after_a_check])
def test_a_cache_is_updated_in_place_if_nothing_needs_its_old_rows(loaded, function):
    ours, row = compiled(function), torch.randn(2, 1, 16)
    for whole in torch.randn(2, 5, 16), torch.randn(2, 5, 32):  # the second is strided
        mine, theirs = whole[..., :16], whole[..., :16].clone()
        for at in torch.tensor([[3], [0]]):
            version = mine._version
            assert_close((ours(mine, at, row), mine), (function(theirs, at, row), theirs))
            assert mine._version > version
    assert bool(loaded[0].in_place) == (function is append)


@pytest.mark.parametrize("width", [1, 16])
def test_a_bad_index_leaves_a_cache_as_it_was(loaded, width):
    cache = torch.zeros(2, 5, width)
    with pytest.raises(IndexError):
        compiled(append)(cache, torch.tensor([5]), torch.ones(2, 1, width))
    assert loaded[0].in_place and not cache.any()


def test_views_of_tensors_are_their_memory():
    for x in torch.arange(6).view(2, 3)[1], torch.ones(()), torch.ones(0, 3), torch.ones(2) > 0:
        np.testing.assert_array_equal(devices._view(x), x.numpy(), strict=True)
    assert devices._view(torch._efficientzerotensor(3)).tolist() == [0, 0, 0]

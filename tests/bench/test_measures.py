"""Each measure gives its definition's value, and its bound holds for fresh samples."""

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.bench import measures
from tilewright.bench.measures import Difference, errors_on, samples_needed, sensible_measures
from tilewright.bench.samples import Samples
from tilewright.runtime.artifact import TensorInfo

INF, NAMES = np.inf, ("top1", "cosine", "max")


@pytest.fixture(scope="module")
def pickers():
    """Two models that return the first and the second of their two inputs."""

    def picker(which):
        net = Net()
        both = net.input("rows", 3, name="theirs"), net.input("rows", 3, name="ours")
        return tw.build(tw.from_onnx(net.model(net.Identity(both[which])), dims={"rows": "1:64"}))

    return picker(0), picker(1)


def errors(pickers, *pairs):
    feeds = [{"ours": np.float32(ours), "theirs": np.float32(theirs)} for ours, theirs in pairs]
    with Samples(feeds, pickers[0]) as samples:
        return errors_on(pickers[1], samples, NAMES)


@pytest.mark.parametrize(
    ("ours", "theirs", "values"),
    [
        ([[3, 4, 0], [1, 0, 0]], [[4, 3, 0], [2, 0, 0]], (0.5, 0.04, 1)),
        ([[1, 2, 0]], [[2, 2, 0]], (0, 1 - 6 / 40**0.5, 1)),  # either of a tie is the largest
        ([[-3, -4, -INF]], [[-4, -3, -1e9]], (1, 0.04, 1)),  # the mask is left out
        ([[3, 4, 0], [-INF] * 3], [[4, 3, 0], [-INF] * 3], (1, 0.04, 1)),  # and so is a whole row
        ([[3, 4, 0]], [[3, 4, -INF]], (INF, INF, INF)),
        ([[3, 4, INF]], [[3, 4, 0]], (INF, INF, INF)),
        ([[0, 0, 0], [1, 0, 0]], [[0, 0, 0], [1, 0, 0]], (0, 0, 0)),
        ([[0, 0, 0]], [[1, 0, 0]], (0, 1, 1)),
        ([[3e30, 4e30, 0]], [[4e30, 3e30, 0]], (1, 0.04, 1e30)),
        ([[3e-30, 4e-30, 0]], [[4e-30, 3e-30, 0]], (1, 0.04, 1e-30)),
    ],
)
def test_the_values_of_the_measures(pickers, ours, theirs, values):
    found = errors(pickers, (ours, theirs))
    assert [found[name].value for name in NAMES] == pytest.approx(values, rel=1e-5, abs=0)


def test_top1_pools_rows_and_the_others_take_the_worst(pickers):
    same = np.tile([1, 0, 0], (7, 1))
    found = errors(pickers, ([[0, 2, 0]], [[1, 0, 0]]), (same, same))
    assert [found[name].value for name in NAMES] == [1 / 8, 1, 2]


def test_padding_counts_in_no_measure():
    def built(sign):
        net = Net()
        x, _ = net.input(1, 4, 3), net.input(1, 4, name="mask", dtype="int64")
        module = tw.from_onnx(net.model(net.Mul(x, sign)), padding="mask")
        return tw.build(module), module.reading

    x = np.float32([[[1, 2, 3], [1, 1, 1], [9, 0, 0], [9, 0, 0]]])
    with Samples([{"x": x, "mask": np.int64([[1, 1, 0, 0]])}], *built(1.0)) as samples:
        found = errors_on(built(-1.0)[0], samples, NAMES)
    assert [found[name].value for name in NAMES] == pytest.approx([0.5, 2, 6])


def top1(counts):
    return measures._estimate(
        [Difference(rows={(0, True): np.array(each)}) for each in counts], "top1"
    )


def test_no_change_in_few_rows_proves_little_and_the_needed_number_suffices():
    few = top1([(0, 1)] * 24)
    assert (few.value, few.bound) == (0, pytest.approx(4 / 28))
    assert (needed := samples_needed("top1", few, 24, 0.02)) == 196
    assert top1([(0, 1)] * (needed - 1)).bound > 0.02 >= top1([(0, 1)] * needed).bound - 1e-12
    assert [samples_needed("top1", few, 24, budget) for budget in (0, 0.2)] == [None, None]


def test_rows_that_change_together_count_as_fewer():
    apart, together = top1([(1, 20)] * 20), top1([(20, 20)] + [(0, 20)] * 19)
    assert (
        apart.value == together.value == 0.05 and 0.07 < apart.bound < 0.08 < 0.2 < together.bound
    )


@pytest.mark.parametrize("draw", ["standard_normal", "standard_exponential", "gumbel"])
def test_fresh_samples_seldom_pass_the_bound_of_a_worst_case(draw):
    values = np.abs(getattr(np.random.default_rng(0), draw)(size=(300, 64)))
    bounds = np.array([measures._worst_case(each[:24]) for each in values])
    fresh = values[:, 24:].max(1)
    assert np.mean(fresh > 1.15 * bounds) < 0.06 < 0.4 < np.mean(fresh > values[:, :24].max(1))
    assert np.median(bounds / fresh) < 2.5


@pytest.mark.parametrize(
    ("outputs", "sensible"),
    [
        ({"logits": ["b", 1000]}, "l2 top1 max"),
        ({"last_hidden_state": ["b", "n", 384]}, "l2 cosine max"),
        ({"logits": ["b", 1]}, "l2 max"),
        ({"y": [4, 10]}, "l2 top1 cosine max"),
        ({"y": [1, "samples"]}, "l2 cosine max"),
        ({"start_logits": ["b", "n"], "embedding": ["b", 8]}, "l2 top1 cosine max"),
    ],
)
def test_only_measures_that_make_sense_are_shown(outputs, sensible):
    infos = [TensorInfo(name, "float32", shape) for name, shape in outputs.items()]
    assert sensible_measures(infos) == sensible.split()


def test_an_output_of_lengths_neither_hides_the_others_nor_limits_a_budget():
    lengths, hidden = TensorInfo("lengths", "int64", [1]), TensorInfo("hidden", "float32", [9, 8])
    assert measures.judged_outputs([lengths, hidden], "top1") == [0, 1]
    assert "top1" in sensible_measures([lengths]) and "top1" not in sensible_measures(
        [lengths, hidden]
    )

    def bound(changed):
        rows = [
            {(0, False): np.array([n < changed, 1]), (1, True): np.array([0, 30])}
            for n in range(24)
        ]
        return measures._estimate([Difference(rows=each) for each in rows], "top1").bound

    assert bound(0) == pytest.approx(4 / 724) and bound(1) > 0.2


def test_top1_looks_at_scores_and_not_at_a_cache_beside_them():
    infos = [TensorInfo(name, "float32", [1, 8]) for name in ("present.0.key", "logits")]
    assert measures.judged_outputs(infos, "top1") == [1]
    assert measures.judged_outputs(infos[:1], "top1") == [0]
    with pytest.raises(tw.TilewrightError, match=r"top1 compares rows.*Use max or l2"):
        sensible_measures([TensorInfo("logits", "float32", ["b", 1])], "top1")

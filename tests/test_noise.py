"""Random operators draw afresh unless they have a seed, and such models can still be compared."""

import multiprocessing
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.compiler.test_library import emit, run_example
from tests.gpu.device import attach
from tests.networks import Net, assert_close, feeds
from tests.plans import l2_error
from tilewright.bench.draws import FIXED_ENTROPY, with_fixed_draws
from tilewright.bench.report import compare
from tilewright.bench.samples import Samples
from tilewright.ir import evaluate
from tilewright.nightly.night import run_night
from tilewright.nightly.plan import read_plan
from tilewright.options.config import Options


def built(model, **options):
    return tw.build(tw.from_onnx(model), threads=1, **options)


def distinct(rows):
    return len({row.tobytes() for row in rows})


def looped(**seed):
    """Gives six rows of noise: from two equal nodes, and from each turn of a loop in a loop."""
    net = Net()

    def repeated(rows):
        return net.Loop(2, "", body=net.graph(lambda _, going: (going, rows()), "int64", "bool"))

    pair = [net.RandomUniform(shape=[1, 8], **seed) for _ in "ab"]
    turns = repeated(lambda: repeated(lambda: net.RandomNormal(shape=[8], **seed)))
    return net.model(net.Concat(*pair, net.Reshape(turns, [4, 8]), axis=0))


def voice():
    """As in a model of speech, noise decides both the values and the length of an output."""
    net = Net()
    hidden = net.linear(net.input(8, 32), 32, 64)
    noisy = net.linear(net.Add(hidden, net.RandomNormalLike(hidden)), 64, 32)
    kept = net.Compress(net.Reshape(noisy, [-1]), net.Reshape(net.Greater(noisy, 0.0), [-1]))
    return net.model(kept, hidden)


def test_no_two_runs_nodes_turns_threads_or_processes_share_numbers():
    model = built(looped())
    draws = [model(), model(), pickle.loads(pickle.dumps(model))()]
    with ThreadPoolExecutor(3) as threads:
        draws += threads.map(lambda _: model(), range(6))
    forking = multiprocessing.get_context("fork")
    queue = forking.SimpleQueue()
    for _ in range(2):
        (child := forking.Process(target=lambda: queue.put(model()))).start()
        child.join()
        assert child.exitcode == 0
        draws.append(queue.get())
    draws += [evaluate(tw.from_onnx(looped())) for _ in range(2)]
    assert distinct(np.reshape(draws, (-1, 8))) == 6 * len(draws)


@pytest.mark.parametrize("seed", [0.0, 2.5])
def test_a_seed_repeats_every_run_but_not_every_turn(seed):
    model = built(looped(seed=seed))
    (first,), (second,) = model(), model()
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first[0], first[1])  # as in ONNX Runtime
    assert distinct(first) == 5
    assert_close([first], evaluate(tw.from_onnx(looped(seed=seed))))
    assert distinct([*first, *built(looped(seed=seed + 1))()[0]]) == 10


def test_a_seed_gives_the_same_numbers_whatever_the_sizes_and_the_other_nodes():
    net = Net()
    x = net.input("n")
    model = net.model(net.NonZero(net.RandomNormalLike(x)), net.RandomUniformLike(x, seed=7.0))
    for size in (3, (1, 40)):
        found = tw.build(tw.from_onnx(model, dims={"n": size}))(np.ones(3, "float32"))[1]
        np.testing.assert_allclose(found, [0.51593596, 0.40104312, 0.98932892], rtol=1e-6)


def test_a_c_library_draws_afresh_unless_it_has_a_seed():
    net = Net()
    model = net.model(net.RandomUniformLike(x := net.input(8)), net.RandomUniformLike(x, seed=1.0))
    emit(model)
    ours = built(model).run(inputs := feeds(model))
    fresh, seeded = zip(ours, run_example(inputs, ours), run_example(inputs, ours), strict=True)
    assert (distinct(fresh), distinct(seeded)) == (3, 1)


def test_a_gpu_draws_afresh_and_from_equal_entropy_what_the_evaluator_does(monkeypatch):
    model = built(looped(), target=attach(monkeypatch))
    assert distinct([*model()[0], *model()[0], *model()[0]]) == 18
    expected = evaluate(tw.from_onnx(looped()), entropy=FIXED_ENTROPY)
    assert_close(with_fixed_draws(model)(), expected)


def test_each_operator_has_its_distribution_and_is_independent_of_the_others():
    net, count, shares = Net(), 40_000, np.array([0.1, 0, 0.6, 0.3])
    with np.errstate(divide="ignore"):
        logits = np.log([shares, [1, 1, 1, 1]]).astype("float32") + np.float32([[0], [1e9]])
    model = net.model(
        net.RandomNormal(shape=[count], mean=2.0, scale=0.5),
        net.RandomUniform(shape=[count], low=-1.0, dtype=onnx.TensorProto.DOUBLE),
        net.RandomUniformLike(np.zeros(count, "float16")),
        net.Bernoulli(np.full(count, 0.1, "float32"), dtype=onnx.TensorProto.BOOL),
        net.Multinomial(logits, sample_size=count),
    )
    *outputs, picks = with_fixed_draws(built(model))()
    types = [x.dtype.name for x in (*outputs, picks)]
    assert types == ["float32", "float64", "float16", "bool", "int32"]
    rows = np.array(outputs, float)
    np.testing.assert_allclose(rows.mean(1), [2, 0, 0.5, 0.1], atol=0.01)
    np.testing.assert_allclose(rows.std(1), [0.5, 3**-0.5, 12**-0.5, 0.3], atol=0.01)
    np.testing.assert_allclose(np.corrcoef([*rows, *np.roll(rows, 1, 1)]), np.eye(8), atol=0.02)
    assert rows[2].max() < 1 and len(set(rows[1])) == count
    found = [np.bincount(row) / count for row in picks]
    np.testing.assert_allclose(found, [shares, [0.25] * 4], atol=0.01)


def test_a_class_is_drawn_only_if_it_has_a_chance_whatever_the_number_of_classes():
    net = Net()
    model = net.model(net.Multinomial(net.input(3, "n"), sample_size=300))
    drawn = tw.build(tw.from_onnx(model, dims={"n": (1, 99)}))
    for n in (1, 2, 3, 8, 37):
        logits = np.full((3, n), -np.inf, "float32")
        logits[0, ::3], logits[1, -1], logits[2], logits[2, n // 2] = 0, -5, 0, np.inf
        found = [set(row) for row in with_fixed_draws(drawn)(logits)[0]]
        assert found == [set(range(0, n, 3)), {n - 1}, {n // 2}]


def test_a_peer_is_compared_only_on_outputs_that_are_not_random():
    onnx.save(model := voice(), "m.onnx")
    _, peer = compare(built("m.onnx"), feeds(model), ["onnxruntime"])
    assert peer.error < 1e-5


def test_a_night_checks_a_random_model_against_the_evaluator():
    onnx.save(voice(), "m.onnx")
    Path("n.toml").write_text('trials = 1\nthreads = 1\n[[model]]\npath = "m.onnx"')
    (night,) = run_night(read_plan(Path("n.toml"), Options()), time.monotonic())["models"]
    assert (night["status"], night["reference"]) == ("published", "the NumPy evaluator")
    published, inputs = tw.load("out/m.tw"), feeds(voice())
    assert distinct(published.run(inputs)[0] for _ in "ab") == 2


def test_a_plans_error_is_that_of_its_precision_and_not_of_the_noise():
    net = Net()
    hidden = net.linear(net.input(8, 32), 32, 64)
    model = net.model(net.linear(net.Add(hidden, net.RandomNormalLike(hidden)), 64, 32))
    with Samples([feeds(model, seed) for seed in range(3)], built(model)) as samples:
        assert 0 < l2_error(built(model, precision="int8"), samples, range(3)).value < 0.05

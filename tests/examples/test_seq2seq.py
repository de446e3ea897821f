import itertools

import numpy as np
import pytest
from onnx import helper
from seq2seq import STATE, beam_search

import tilewright as tw
from tests.networks import Net

WORDS, WIDTH, STOP = 7, 8, 0
_RANDOM = np.random.default_rng(3)
TABLE, HEAD, MIXER = (
    _RANDOM.standard_normal(shape).astype("float32")
    for shape in ((WORDS, WIDTH), (WIDTH, WORDS), (WIDTH, WIDTH))
)
PROMPTS = _RANDOM.integers(1, WORDS, (6, 2))
TOPICS = _RANDOM.standard_normal((6, 1, WIDTH)).astype("float32")


@pytest.fixture(scope="module")
def decoder():
    """A decoder whose logits follow from all of its cache, and from a topic fed at each step."""
    net = Net()
    ids = net.input("batch", "tokens", name="input_ids", dtype="int64")
    past = net.input("batch", "past", WIDTH, name="past_key_values.0")
    topic = net.input("batch", 1, WIDTH, name="topic")
    present = net.Concat(past, net.Gather(TABLE, ids), axis=1)
    mixed = net.Sin(net.MatMul(net.Add(net.ReduceSum(present, [1]), topic), MIXER))
    outputs = {"logits": net.MatMul(mixed, HEAD), "present.0": present}
    net.nodes += [helper.make_node("Identity", [x], [name]) for name, x in outputs.items()]
    dims = {"batch": (1, 64), "tokens": (1, 2), "past": (0, 16)}
    return tw.build(tw.from_onnx(net.model(*outputs), dims=dims, state=STATE), threads=1)


def score(item, text, banned=(), banned_first=()):
    """The log-probability of a text, with every step computed from the start."""
    total = 0.0
    for n, token in enumerate(text):
        logits = np.sin((TABLE[[*PROMPTS[item], *text[:n]]].sum(0) + TOPICS[item, 0]) @ MIXER)
        odds = np.exp(np.float64(logits @ HEAD))
        odds[[*banned, *(() if n else banned_first)]] = 1e-300
        total += np.log(odds[token] / odds.sum())
    return total


def best(item, texts, **bans):
    text = max(texts, key=lambda text: score(item, text, **bans) / len(text))
    return [token for token in text if token != STOP]


def plain_search(item, beams, longest, **bans):
    live, ended = [()], []
    while len(ended) < beams:
        texts = [(*text, token) for text in live for token in range(WORDS)]
        texts.sort(key=lambda text: score(item, text, **bans), reverse=True)
        ended += [text for text in texts[:beams] if text[-1] == STOP or len(text) == longest]
        live = [text for text in texts if text[-1] != STOP][:beams]
    return best(item, ended, **bans)


def search(decoder, **options):
    return beam_search(decoder, {"input_ids": PROMPTS}, {"topic": TOPICS}, stop=STOP, **options)


@pytest.mark.parametrize("bans", [{}, {"banned": [3], "banned_first": [STOP, 5]}])
@pytest.mark.parametrize("beams", [1, 2, 3])
def test_a_batch_is_searched_as_each_input_is_alone_and_without_a_cache(decoder, beams, bans):
    expected = [plain_search(item, beams, 12, **bans) for item in range(len(PROMPTS))]
    assert len(set(map(len, expected))) > 2  # Inputs leave the batch at different steps.
    assert search(decoder, beams=beams, longest=12, **bans) == expected


def test_beams_for_all_first_tokens_find_the_best_pair_that_greed_misses(decoder):
    pairs = list(itertools.product(range(1, WORDS), repeat=2))
    expected = [best(item, pairs, banned=[STOP]) for item in range(len(PROMPTS))]
    assert search(decoder, beams=WORDS - 1, longest=2, banned=[STOP]) == expected
    assert search(decoder, beams=1, longest=2, banned=[STOP]) != expected

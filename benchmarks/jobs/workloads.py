"""The models and the tokenised batches of the jobs that run a model once for each batch.

The text is Python's language reference. A paragraph is any block of it that starts with a capital
and ends with a stop or a colon, whatever its length. A reranker's query is the topic's title.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.decoders import DECODERS, SMOLLM2, cut_to_last_logits
from benchmarks.models import MINILM, MODELS, MS_MARCO
from benchmarks.samples import Feed, blocks

Passage = tuple[str, str]  # a topic's title, and some of its text


@dataclass(frozen=True)
class Job:
    """A job is a model, the batches that it runs on, and what the user reads of its output."""

    repo: str
    path: Path
    batches: list[Feed]
    keywords: dict[str, Any] = field(default_factory=dict)  # of Tilewright's session
    cut: Path | None = None  # the file for engines that cannot be told what is read
    is_pooled: bool = False

    @property
    def share(self) -> float:
        """Return the share of the batches' positions that are tokens."""
        return float(np.concatenate([x["attention_mask"].ravel() for x in self.batches]).mean())

    @property
    def warm_up(self) -> Feed:
        return max(self.batches, key=lambda feed: feed["input_ids"].size)

    def answer(self, output: np.ndarray, feed: Feed) -> np.ndarray:
        """Return what the user wants of a batch's output, which for embeddings is a masked mean."""
        if not self.is_pooled:
            return output.copy()  # An engine may write the next output in its place.
        mask = feed["attention_mask"].astype(np.float32)
        # Unlike a matrix product, `einsum` wakes no pool of threads.
        return np.einsum("btc,bt->bc", output, mask / mask.sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class Encoder:
    """An encoder embeds passages, or scores each against a query."""

    name: str
    repo: str
    is_reranker: bool = False

    def encoded(self, passages: Sequence[Passage], most: int = 256) -> list[Any]:
        splitter = tokenizer(self.repo)
        splitter.enable_truncation(most)
        return [splitter.encode(*(pair if self.is_reranker else pair[1:])) for pair in passages]

    def job(self, encoded: Sequence[Any], size: int) -> Job:
        batches = [_padded(encoded[n : n + size]) for n in range(0, len(encoded), size)]
        job = partial(Job, self.repo, MODELS[self.name].path(), batches)
        return job() if self.is_reranker else job({"padding": "attention_mask"}, is_pooled=True)


def tokenizer(repo: str) -> Tokenizer:
    plain = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    plain.no_padding()
    plain.no_truncation()
    return plain


def _padded(encoded: Sequence[Any]) -> Feed:
    longest = max(map(len, encoded))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.int64([getattr(item, key) + [0] * (longest - len(item)) for item in encoded])
        for name, key in fields.items()
    }


def _title(topic: str) -> str:
    return topic.partition("\n")[0]


def passages() -> list[Passage]:
    """Return the distinct paragraphs, in the order of the text."""
    titles = {block: _title(topic) for topic in topics.values() for block in blocks(topic)}
    return [(title, text) for text, title in titles.items() if re.fullmatch(r"[A-Z].*[.:]", text)]


def sentences() -> list[Passage]:
    ends = re.compile(r"(?<=[.?!]) (?=[A-Z])")
    return [(title, sentence) for title, text in passages() for sentence in ends.split(text)]


def drawn(items: Sequence[Any], count: int) -> list[Any]:
    """Return a seeded random sample, since the whole text would take too long."""
    return [items[n] for n in np.random.default_rng(0).permutation(len(items))[:count]]


def _paragraphs(model: Encoder) -> Job:
    return model.job(model.encoded(drawn(passages(), 128)), 32)


def _sorted(model: Encoder) -> Job:
    return model.job(sorted(model.encoded(drawn(passages(), 128)), key=len), 32)


def _sentences(model: Encoder) -> Job:
    return model.job(drawn([x for x in model.encoded(sentences()) if 5 <= len(x) <= 30], 128), 64)


def _unpadded(model: Encoder) -> Job:
    openings = model.encoded([(_title(topic), topic) for topic in topics.values()], 128)
    return model.job(drawn([x for x in openings if len(x) == 128], 32), 32)


def prompt(name: str, tokens: int = 2000) -> Job:
    """Return the job of finding a decoder's last logits for a prompt, with nothing before it."""
    decoder = DECODERS[name]
    ids = tokenizer(SMOLLM2).encode("\n\n".join(text for _, text in passages())).ids[:tokens]
    feed = decoder.first_feed(np.int64([ids]))
    path = decoder.path()
    return Job(SMOLLM2, path, [feed], {"read": ["logits[:, -1:]"]}, cut_to_last_logits(path))


_ENCODERS = Encoder("minilm", MINILM), Encoder("reranker", MS_MARCO, is_reranker=True)
_KINDS = {
    "paragraphs": _paragraphs,
    "sorted": _sorted,
    "sentences": _sentences,
    "unpadded": _unpadded,
}
PROMPTS = {"prompt-plain": "smollm2-plain", "prompt-gqa": "smollm2-gqa"}
JOBS: dict[str, Callable[[], Job]] = {
    **{f"{e.name}-{kind}": partial(make, e) for e in _ENCODERS for kind, make in _KINDS.items()},
    **{name: partial(prompt, decoder) for name, decoder in PROMPTS.items()},
}

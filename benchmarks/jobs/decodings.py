"""The jobs that generate tokens: transcribing, translating, and continuing prompts.

Their text is that of the other jobs. The speech is a Piper voice that reads some of it aloud.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import seq2seq
import transcribe
import translate

from benchmarks.decoders import DECODERS, DISTILGPT2
from benchmarks.jobs.workloads import drawn, passages, sentences, tokenizer
from benchmarks.models import FOLDER
from benchmarks.samples import clip

Tokens = list[list[int]]  # of each input in a batch
NEW_TOKENS = 32  # that continue each prompt
_PROSE = re.compile(r"[A-Z][a-z]* [A-Za-z ,.-]+\.")  # with no code, which nobody would read aloud


@dataclass(frozen=True)
class Decoding:
    """A decoding is a way to generate tokens, the models that it needs, and its batches."""

    repo: str
    files: dict[Path, dict[str, Any]]  # each ONNX file, with the keywords of `tw.from_onnx`
    generate: Callable[..., Tokens]  # takes the job, a batch, and a model for each file
    batches: list[Any]
    beams: int = 1
    precision: str = "float32"
    config: dict[str, Any] = field(default_factory=dict)
    builds: tuple[Path, ...] = ()  # Tilewright's, for each file

    @property
    def warm_up(self) -> Any:
        return self.batches[0]

    def answer(self, tokens: Tokens, batch: Any) -> Tokens:
        return tokens


def _prose(texts: list[str], least: int, most: int, count: int) -> list[str]:
    return drawn([x for x in texts if _PROSE.fullmatch(x) and least <= len(x) <= most], count)


def _files(example: Any) -> dict[Path, dict[str, Any]]:
    seq2seq.export(example.REPO, folder := FOLDER / example.FOLDER.name)
    names = {"encoder_model": example.ENCODER, "decoder_model_merged": example.DECODER}
    return {folder / f"{name}.onnx": keywords for name, keywords in names.items()}


@cache
def _spectrograms() -> list[np.ndarray]:
    from transformers import WhisperFeatureExtractor

    texts = _prose([text for _, text in passages()], 180, 330, 3)
    sounds = (transcribe.read_audio(clip(str(n), text)) for n, text in enumerate(texts))
    extract = partial(WhisperFeatureExtractor(), sampling_rate=transcribe.RATE, return_tensors="np")
    return [np.ascontiguousarray(extract(sound).input_features) for sound in sounds]


def _transcribed(job: Decoding, features: np.ndarray, encoder: Any, decoder: Any) -> Tokens:
    (hidden,) = encoder.run({"input_features": features})
    return [transcribe.transcribe(decoder, hidden, job.config, "<|en|>", job.beams)]


def whisper(beams: int, precision: str = "float32") -> Decoding:
    files = _files(transcribe)
    config = json.loads(next(iter(files)).with_name("generation_config.json").read_text())
    return Decoding(transcribe.REPO, files, _transcribed, _spectrograms(), beams, precision, config)


def _translated(job: Decoding, batch: Tokens, encoder: Any, decoder: Any) -> Tokens:
    return translate.translate(encoder, decoder, batch, job.beams)


def _t5(count: int, size: int, beams: int, precision: str = "float32") -> Decoding:
    texts = sorted(_prose([text for _, text in sentences()], 30, 200, count), key=len)
    encode = tokenizer(translate.REPO).encode
    ids = [encode(f"translate English to German: {text}").ids for text in texts]
    batches = [ids[n : n + size] for n in range(0, count, size)]
    return Decoding(translate.REPO, _files(translate), _translated, batches, beams, precision)


def _continued(job: Decoding, prompts: Tokens, decoder: Any) -> Tokens:
    """Continue each prompt greedily. The batch is padded on the left."""
    width, state, found = max(map(len, prompts)), decoder.new_state(), []
    ids = np.int64([[0] * (width - len(x)) + x for x in prompts])
    mask = np.int64([np.arange(width + NEW_TOKENS) >= width - len(x) for x in prompts])
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
    for end in range(width, width + NEW_TOKENS):
        feed = {"input_ids": ids, "attention_mask": mask[:, :end].copy()}
        feed["position_ids"] = positions[:, end - ids.shape[1] : end].copy()
        found.append(ids := decoder.run(feed, state=state)[0].argmax(axis=-1))
    return np.hstack(found).tolist()


def _uneven_prompts() -> Decoding:
    """Return the job of continuing 8 prompts, whose lengths are spread evenly from 1 to 100."""
    encoded = tokenizer(DISTILGPT2).encode_batch([text for _, text in passages()])
    texts = drawn([x.ids for x in encoded if len(x) >= 100], 8)
    prompts = [ids[:n] for ids, n in zip(texts, np.linspace(1, 100, 8, dtype=int), strict=True)]
    dims = {"batch_size": (1, 16), "sequence_length": (1, 512), "past_sequence_length": (0, 512)}
    keywords = {"dims": dims, "state": seq2seq.STATE}
    keywords |= {"read": ["logits[:, -1:]"], "padding": "attention_mask"}
    files = {DECODERS["distilgpt2-plain"].path(): keywords}
    return Decoding(DISTILGPT2, files, _continued, [prompts])


_INPUTS = {
    "whisper": whisper,
    "t5-batches": partial(_t5, 32, translate.BATCH),
    "t5-singly": partial(_t5, 6, 1),
}
_SEARCHES = {"greedy": (1, "float32"), "beams": (4, "float32"), "beams-int8": (4, "int8")}
DECODINGS: dict[str, Callable[[], Decoding]] = {
    f"{name}-{search}": partial(make, *settings)
    for name, make in _INPUTS.items()
    for search, settings in _SEARCHES.items()
} | {"uneven-prompts": _uneven_prompts}

"""Real inputs for the benchmark models: English prose, speech and photographs.

    python -m benchmarks.samples NAME FOLDER [COUNT]

The prose is Python's language reference, which comes with Python. A Piper voice reads it aloud. The
photographs come with scikit-image. Fresh samples are from other topics and other photographs than
those for tuning.
"""

import itertools
import re
import sys
import wave
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.models import FOLDER, IMAGE, MINILM, MS_MARCO

Feed = dict[str, np.ndarray]
# The tokeniser, the tokens and the inputs of each model of text.
_TEXT = {
    "minilm": (MINILM, 128, ("attention_mask", "token_type_ids")),
    "bert": ("google-bert/bert-base-uncased", 128, ("attention_mask",)),
    "distilgpt2": ("distilbert/distilgpt2", 64, ("attention_mask",)),
    "reranker": (MS_MARCO, 128, ("attention_mask", "token_type_ids")),
}
# The mean and the spread by which each model of images wants its colours scaled.
_COLOURS = {"vit": (0.5, 0.5), "resnet50": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}
_PHOTOGRAPHS = (
    ("astronaut.png", "coffee.png", "motorcycle_left.png", "brick.png", "coins.png"),
    ("chelsea.png", "rocket.jpg", "camera.png", "grass.png", "ihc.png"),
)
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def blocks(text: str) -> list[str]:
    """Return the headings, paragraphs and examples of a topic, each on one line."""
    return [" ".join(block.split()) for block in re.split(r"\n\s*\n", text)]


def paragraphs(fresh: bool = False) -> list[str]:
    """Return distinct paragraphs of prose, in a seeded order."""
    parts = (block for text in topics.values() for block in blocks(text))
    prose = [p for p in dict.fromkeys(parts) if re.fullmatch(r"[A-Z][^=>|]{150,}\.", p)]
    half = prose[len(prose) // 2 :] if fresh else prose[: len(prose) // 2]
    return [half[n] for n in np.random.default_rng(0).permutation(len(half))]


def tokenizer(name: str) -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(_TEXT[name][0], "tokenizer.json"))


def _text(name: str, fresh: bool) -> Iterator[Feed]:
    (_, tokens, others), encoder = _TEXT[name], tokenizer(name)
    encoder.enable_truncation(tokens)
    encoder.enable_padding(length=tokens)
    texts = paragraphs(fresh)
    for first, second in zip(texts[::2], texts[1::2], strict=False):
        if name == "reranker":  # a paragraph's first words, with the rest of it and with another
            query, rest = " ".join(first.split()[:8]), " ".join(first.split()[4:])
            batch = encoder.encode_batch([(query, rest), (query, second)])
        else:
            batch = [encoder.encode(f"{first} {second}")]
        fields = {"input_ids": "ids"} | {key: key.removeprefix("token_") for key in others}
        yield {key: np.int64([getattr(each, own) for each in batch]) for key, own in fields.items()}


def piper_voice() -> tuple[Any, Any]:
    """Return an English voice, and the settings under which it always sounds the same."""
    from piper import PiperVoice, SynthesisConfig

    hf_hub_download(_VOICE[0], f"{_VOICE[1]}.json")
    voice = PiperVoice.load(hf_hub_download(*_VOICE))
    return voice, SynthesisConfig(noise_scale=0, noise_w_scale=0)


def spoken(name: str, text: str) -> np.ndarray:
    """Return the samples of `clip`, at about 16 kHz."""
    with wave.open(str(clip(name, text))) as file:
        audio, rate = np.frombuffer(file.readframes(-1), "int16") / 2**15, file.getframerate()
    places = np.arange(0, len(audio), rate / 16000)
    return np.interp(places, np.arange(len(audio)), audio).astype("float32")


def clip(name: str, text: str) -> Path:
    """Return a WAV file in which a text is read aloud. Making one needs `piper-tts`."""
    if not (path := FOLDER / "speech" / f"{name}.wav").exists():
        (voice, plain), draft = piper_voice(), path.with_suffix(".part")
        path.parent.mkdir(parents=True, exist_ok=True)
        with wave.open(str(draft), "wb") as file:
            voice.synthesize_wav(text, file, plain)
        draft.rename(path)
    return path


def _speech(name: str, fresh: bool) -> Iterator[Feed]:
    import soundfile
    import soxr
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor()
    for number, text in enumerate(paragraphs(fresh)):
        audio, rate = soundfile.read(clip(f"{'fresh' if fresh else 'sample'}-{number}", text))
        audio = soxr.resample(audio, rate, extract.sampling_rate)
        features = extract(audio, sampling_rate=extract.sampling_rate, return_tensors="np")
        yield {"input_features": np.ascontiguousarray(features.input_features)}


def _images(name: str, fresh: bool) -> Iterator[Feed]:
    from PIL import Image

    random, (mean, spread) = np.random.default_rng(0), map(np.float32, _COLOURS[name])
    for file in itertools.cycle(_PHOTOGRAPHS[fresh]):
        photograph = Image.open(str(resources.files("skimage") / "data" / file)).convert("RGB")
        side = int(min(photograph.size) * random.uniform(0.4, 1))
        left, top = (int(random.integers(n - side + 1)) for n in photograph.size)
        crop = photograph.resize(IMAGE[2:], box=(left, top, left + side, top + side))
        scaled = (np.float32(crop) / 255 - mean) / spread
        yield {"pixel_values": np.ascontiguousarray(scaled.transpose(2, 0, 1)[None])}


def samples(name: str, count: int, fresh: bool = False) -> list[Feed]:
    source = _text if name in _TEXT else _images if name in _COLOURS else _speech
    return list(itertools.islice(source(name, fresh), count))


if __name__ == "__main__":
    model, folder, *wanted = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, feed in enumerate(samples(model, int(*wanted or [24]))):
        np.savez(Path(folder, f"{number:03}.npz"), **feed)

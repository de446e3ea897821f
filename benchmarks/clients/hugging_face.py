"""The clients that go through Optimum: sentence-transformers, and `generate`."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.clients.work import Client, Work
from benchmarks.models import FOLDER, MINILM, MS_MARCO
from benchmarks.samples import paragraphs, spoken

_MASK = "attention_mask"


def _exported(name: str, load: Any) -> str:
    """Return the folder of a model's ONNX export, which `load` makes the first time."""
    if not (folder := FOLDER / "optimum" / Path(name).name).exists():
        load(name).save_pretrained(str(draft := folder.with_name(f"{folder.name}.part")))
        draft.rename(folder)
    return str(folder)


def _sentences(count: int) -> list[str]:
    return [text.split(". ")[0].removesuffix(".") + "." for text in paragraphs()[:count]]


def _encode(texts: Any) -> Work:
    from sentence_transformers import SentenceTransformer

    load = partial(SentenceTransformer, backend="onnx")
    model, given = load(_exported(MINILM, load)), texts()
    return lambda: ([model.encode(given)], None)


def _rerank() -> Work:
    from sentence_transformers import CrossEncoder

    load = partial(CrossEncoder, backend="onnx")
    model = load(_exported(MS_MARCO, load))
    pairs = [("How are names bound in a class?", text) for text in paragraphs()[:64]]
    return lambda: ([scores := model.predict(pairs)], int(scores.argmax()))


def _generating(kind: str, name: str, batches: list[Any], **settings: Any) -> Work:
    """The work gives each batch's tokens, and the scores of its last step."""
    import optimum.onnxruntime

    load = getattr(optimum.onnxruntime, kind).from_pretrained
    model = load(_exported(name, partial(load, export=True)))
    settings |= {"return_dict_in_generate": True, "output_logits": True}

    def generate() -> tuple[list[Any], Any]:
        results = [model.generate(**batch, **settings) for batch in batches]
        return [x.logits[-1] for x in results], [x.sequences.tolist() for x in results]

    return generate


def _text(kind: str, name: str, prefix: str, side: str, size: int, beams: int) -> Work:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [prefix + text for text in _sentences(max(size, 3))]
    parts = (texts[n : n + size] for n in range(0, len(texts), size))
    batches = [tokenizer(part, padding=True, return_tensors="pt") for part in parts]
    ends = {"max_new_tokens": 32, "pad_token_id": tokenizer.pad_token_id}
    return _generating(kind, name, batches, num_beams=beams, **ends)


def _whisper(beams: int) -> Work:
    from transformers import AutoFeatureExtractor

    extract = AutoFeatureExtractor.from_pretrained(name := "openai/whisper-tiny")
    audio = spoken("sample-0", paragraphs()[0])
    batch = extract(audio, sampling_rate=16000, return_tensors="pt")
    return _generating("ORTModelForSpeechSeq2Seq", name, [batch], num_beams=beams, language="en")


_TASK = "translate English to German: "
_t5 = partial(_text, "ORTModelForSeq2SeqLM", "google-t5/t5-small", _TASK, "right")
_gpt2 = partial(_text, "ORTModelForCausalLM", "distilbert/distilgpt2", "", "left")
CLIENTS = {
    "encode": Client(partial(_encode, lambda: paragraphs()[:128]), _MASK),
    "encode-sentences": Client(partial(_encode, partial(_sentences, 300)), _MASK),
    "encode-no-padding": Client(partial(_encode, lambda: paragraphs()[:128])),
    "rerank": Client(_rerank, _MASK),
    "t5": Client(partial(_t5, 1, 1)),
    "t5-beams": Client(partial(_t5, 1, 4)),
    "t5-batch": Client(partial(_t5, 8, 1), _MASK),
    "whisper": Client(partial(_whisper, 1)),
    "whisper-beams": Client(partial(_whisper, 4)),
    "distilgpt2": Client(partial(_gpt2, 1, 1)),
    "distilgpt2-beams": Client(partial(_gpt2, 1, 4)),
    "distilgpt2-batch": Client(partial(_gpt2, 8, 1), _MASK),
}

"""Runs published packages twice: as they are, and with our class in the place of ONNX Runtime's.

    pip install fastembed rapidocr-onnxruntime piper-tts silero-vad magika
    python -m benchmarks.clients [NAME ...]

Each client gives numbers and text. The text must be the same, and the numbers' error is printed.
"""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from huggingface_hub import hf_hub_download

import tilewright as tw
from benchmarks.samples import paragraphs
from tilewright.bench.peers import output_error
from tilewright.bench.timing import latencies

Work = Callable[[], tuple[Any, Any]]
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def fastembed() -> Work:
    from fastembed import TextEmbedding

    with tempfile.TemporaryDirectory() as folder:
        names = "config.json tokenizer.json tokenizer_config.json special_tokens_map.json"
        for name in ("onnx/model.onnx", *names.split()):
            shutil.copy(
                hf_hub_download("Xenova/all-MiniLM-L6-v2", name), Path(folder, Path(name).name)
            )
        model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder)
    return lambda: (list(model.embed(paragraphs()[:17], batch_size=5)), "")


def rapidocr() -> Work:
    from rapidocr_onnxruntime import RapidOCR

    reader, page = RapidOCR(), str(resources.files("skimage") / "data" / "page.png")

    def read() -> tuple[Any, Any]:
        lines = reader(page)[0]
        return [score for _, _, score in lines], [text for _, text, _ in lines]

    return read


def piper_voice() -> tuple[Any, Any]:
    """Return an English voice, and the settings under which it always sounds the same."""
    from piper import PiperVoice, SynthesisConfig

    hf_hub_download(_VOICE[0], f"{_VOICE[1]}.json")
    voice = PiperVoice.load(hf_hub_download(*_VOICE))
    return voice, SynthesisConfig(noise_scale=0, noise_w_scale=0)


def piper() -> Work:
    (voice, plain), text = piper_voice(), "The cache is kept in place. Is it?"
    return lambda: (
        np.concatenate([c.audio_float_array for c in voice.synthesize(text, plain)]),
        "",
    )


@cache
def _speech() -> np.ndarray:
    """Return two utterances with silence between, at about 16 kHz."""
    audio = piper()()[0]
    slower = np.interp(np.arange(0, len(audio), 22050 / 16000), np.arange(len(audio)), audio)
    return np.tile(np.pad(slower, 8000), 2).astype("float32")


def silero_vad() -> Work:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(_speech())
    return lambda: (model.audio_forward(audio, 16000).numpy(), get_speech_timestamps(audio, model))


def magika() -> Work:
    from magika import Magika

    model, root = Magika(), Path(__file__).parents[1]
    files = [root / name for name in ("Makefile", "README.md", "examples/run_model.c", __file__)]

    def identify() -> tuple[Any, Any]:
        found = model.identify_paths(files)
        return [each.score for each in found], [each.output.label for each in found]

    return identify


CLIENTS = {each.__name__: each for each in (fastembed, rapidocr, piper, silero_vad, magika)}


def _ours(client: Callable[[], Work]) -> Work:
    """Open a client with our class, wherever its modules have imported ONNX Runtime's."""
    import onnxruntime

    theirs, modules = onnxruntime.InferenceSession, list(sys.modules.values())
    holders = (m for m in modules if m and vars(m).get("InferenceSession") is theirs)
    patches = [
        mock.patch.object(module, "InferenceSession", tw.InferenceSession) for module in holders
    ]
    for patch in patches:
        patch.start()
    try:
        return client()
    finally:
        mock.patch.stopall()


def main(*names: str) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print("| Package | Same text | Error | First call | Speed after it |\n|---|---|--:|--:|--:|")
    for name in names or CLIENTS:
        expected, words = (theirs := CLIENTS[name]())()
        start = time.perf_counter()
        found, text = (ours := _ours(CLIENTS[name]))()
        first, times = time.perf_counter() - start, latencies({"ours": ours, "theirs": theirs}, 3)
        error, same = output_error([np.array(found)], [np.array(expected)]), text == words
        speed = times["theirs"] / times["ours"]
        print(f"| {name} | {same} | {error:.0e} | {first:.0f} s | {speed:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

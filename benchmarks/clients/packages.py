"""The clients that open ONNX Runtime's sessions themselves."""

import os
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.clients.stand_ins import stand_ins
from benchmarks.clients.work import Client, Work
from benchmarks.samples import paragraphs, piper_voice, spoken

_SPEECH = "The cache is kept in place. Is it?"


def photograph(name: str) -> str:
    return str(resources.files("skimage") / "data" / name)


def _fastembed() -> Work:
    from fastembed import TextEmbedding

    folder = str(stand_ins() / "minilm")
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder)
    return lambda: (list(model.embed(paragraphs()[:64])), None)


def _rapidocr() -> Work:
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()

    def read() -> tuple[list[Any], Any]:
        lines = reader(photograph("page.png"))[0]
        return [[score for _, _, score in lines]], [text for _, text, _ in lines]

    return read


def _piper() -> Work:
    voice, plain = piper_voice()
    return lambda: ([part.audio_float_array for part in voice.synthesize(_SPEECH, plain)], None)


def _silero_vad() -> Work:
    import torch

    threads = torch.get_num_threads()
    from silero_vad import get_speech_timestamps, load_silero_vad

    torch.set_num_threads(threads)  # which that import changes
    model = load_silero_vad(onnx=True)
    audio = torch.from_numpy(np.tile(np.pad(spoken("short", _SPEECH), 8000), 2))
    return lambda: ([model.audio_forward(audio, 16000)], get_speech_timestamps(audio, model))


def _magika() -> Work:
    from magika import Magika

    model, root = Magika(), Path(__file__).parents[2]
    files = [root / name for name in ("Makefile", "README.md", "examples/run_model.c", __file__)]

    def identify() -> tuple[list[Any], Any]:
        found = model.identify_paths(files)
        return [[each.score for each in found]], [each.output.label for each in found]

    return identify


def let_rembg_find_its_stand_in() -> None:
    os.environ.update(U2NET_HOME=str(stand_ins()), MODEL_CHECKSUM_DISABLED="1")


def _rembg() -> Work:
    import rembg
    from PIL import Image

    let_rembg_find_its_stand_in()
    session, image = rembg.new_session("u2netp"), Image.open(photograph("astronaut.png"))
    return lambda: ([rembg.remove(image, session=session)], None)


def _insightface() -> Work:
    import cv2
    from insightface.app import FaceAnalysis

    app, image = (
        FaceAnalysis("buffalo_l", root=stand_ins()),
        cv2.imread(photograph("astronaut.png")),
    )
    app.prepare(ctx_id=-1, det_size=(640, 640), det_thresh=0.6)

    def analyse() -> tuple[list[Any], Any]:
        faces = app.get(image, max_num=3)
        # A face's crop is rounded to bytes, so embeddings are compared on a fixed one.
        embedding = app.models["recognition"].get_feat(image[50:162, 170:282])
        return [embedding, *([face[key] for face in faces] for key in ("bbox", "kps"))], len(faces)

    return analyse


def _kokoro(file: str, compared: Callable[[np.ndarray], np.ndarray]) -> Work:
    from kokoro_onnx import Kokoro

    model = Kokoro(*(str(stand_ins() / name) for name in (file, "voices-v1.0.bin")))
    return lambda: ([compared(model.create(_SPEECH, voice="af_heart", trim=False)[0])], "")


CLIENTS = {
    "fastembed": Client(_fastembed, "attention_mask"),
    "rapidocr": Client(_rapidocr),
    "piper": Client(_piper, tolerance=2e-3),  # its flows and vocoder magnify rounding
    "silero-vad": Client(_silero_vad),
    "magika": Client(_magika),
    "rembg": Client(_rembg, tolerance=2 / 255),  # it rounds to bytes before and after it resizes
    "insightface": Client(_insightface),
    "kokoro": Client(partial(_kokoro, "kokoro-v1.0.onnx", np.isfinite)),
    # ONNX Runtime's own waveform moves by 1.4e-4 when its optimiser is off.
    "kokoro-plain": Client(partial(_kokoro, "kokoro-plain.onnx", np.asarray), tolerance=2e-3),
}

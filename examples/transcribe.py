"""Turns speech in a WAV file into text with Whisper-tiny, and prints a line for each 30 seconds.

    pip install "optimum-onnx[onnxruntime]" soundfile soxr
    python examples/transcribe.py FILE [--language en] [--beams 4] [--precision int8]

The first run has Optimum write the ONNX files, and builds them.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from seq2seq import MOST_BEAMS, STATE, beam_search, built, export

import tilewright as tw

REPO, FOLDER = "openai/whisper-tiny", Path("build/whisper-tiny")
RATE, PROMPT, LONGEST = 16_000, 4, 444  # samples in a second, and the tokens of a piece
ENCODER = {"dims": {"batch_size": 1}}
DIMS = {"batch_size": (1, MOST_BEAMS), "encoder_sequence_length": 1500}
DIMS |= {"decoder_sequence_length": (1, PROMPT), "past_decoder_sequence_length": (0, 448)}
DECODER = {"dims": DIMS, "state": STATE}
Config = dict[str, Any]  # the model's generation_config.json


def read_audio(path: Path) -> np.ndarray:
    """Return a file's sound as one channel at Whisper's rate."""
    try:
        with path.open("rb") as file:
            audio, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except soundfile.LibsndfileError as error:
        sys.exit(f"Cannot read {path} as sound: {error.error_string}")
    if not len(audio):
        sys.exit(f"{path} holds no sound.")
    if not np.isfinite(peak := np.abs(audio).max()):
        sys.exit(f"{path} is damaged: some of its samples are not finite.")
    return soxr.resample(audio.mean(axis=1) / max(peak, 1), rate, RATE)  # Floats may exceed 1.


def pieces(audio: np.ndarray) -> Iterator[np.ndarray]:
    """Cut sound into Whisper's 30 seconds at most, at the quietest moment of each last 10."""
    moment = RATE // 5
    while len(audio) > 30 * RATE:
        loudness = np.square(audio[20 * RATE : 30 * RATE]).reshape(-1, moment).sum(axis=1)
        piece, audio = np.split(audio, [20 * RATE + loudness.argmin() * moment + moment // 2])
        yield piece
    yield audio


def spoken_language(decoder: tw.Model, hidden: np.ndarray, config: Config) -> str | None:
    """Return the token of the language that Whisper hears, or None if it hears no speech."""
    start = np.int64([[config["decoder_start_token_id"]]])
    feed = {"input_ids": start, "encoder_hidden_states": hidden}
    logits = decoder.run(feed, state=decoder.new_state())[0].ravel()
    odds, no_speech = np.exp(logits - logits.max()), config["no_timestamps_token_id"] - 1
    if odds[no_speech] > 0.6 * odds.sum():
        return None
    return max(config["lang_to_id"], key=lambda name: logits[config["lang_to_id"][name]])


def prompt(config: Config, language: str) -> list[int]:
    start, task = config["decoder_start_token_id"], config["task_to_id"]["transcribe"]
    return [start, config["lang_to_id"][language], task, config["no_timestamps_token_id"]]


def transcribe(
    decoder: tw.Model, hidden: np.ndarray, config: Config, language: str, beams: int
) -> list[int]:
    """Return the tokens of the text in one encoded piece."""
    first = {"input_ids": np.int64([prompt(config, language)]), "encoder_hidden_states": hidden}
    stop = config["eos_token_id"]
    bans = {"banned": config["suppress_tokens"], "banned_first": config["begin_suppress_tokens"]}
    (tokens,) = beam_search(decoder, first, {}, beams=beams, stop=stop, longest=LONGEST, **bans)
    return [token for token in tokens if token < stop]  # The others are marks, such as times.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--language", help="a code such as en or de; default: detect it")
    parser.add_argument("--beams", type=int, choices=range(1, MOST_BEAMS + 1), default=4)
    parser.add_argument("--precision", choices=("float32", "int8"), default="float32")
    args = parser.parse_args()
    audio = read_audio(args.file)

    export(REPO, FOLDER)
    config = json.loads((FOLDER / "generation_config.json").read_text())
    if (asked := args.language and f"<|{args.language}|>") and asked not in config["lang_to_id"]:
        parser.error(f"Whisper has no language {args.language!r}. Give a code such as en or de.")
    encoder = built(FOLDER / "encoder_model.onnx", args.precision, **ENCODER)
    decoder = built(FOLDER / "decoder_model_merged.onnx", args.precision, **DECODER)
    from transformers import WhisperProcessor  # It takes seconds, so bad input is refused first.

    processor, start = WhisperProcessor.from_pretrained(FOLDER), 0.0
    for piece in pieces(audio):
        features = processor(piece, sampling_rate=RATE, return_tensors="np").input_features
        (hidden,) = encoder.run({"input_features": features})
        end = start + len(piece) / RATE
        if heard := spoken_language(decoder, hidden, config):
            tokens = transcribe(decoder, hidden, config, asked or heard, args.beams)
            print(processor.decode(tokens, clean_up_tokenization_spaces=False).strip(), flush=True)
        else:
            print(f"No speech from {start:.0f} s to {end:.0f} s.", file=sys.stderr)
        start = end


if __name__ == "__main__":
    main()

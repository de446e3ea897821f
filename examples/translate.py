"""Translates English with T5-small, and prints one line for each line that it reads.

    pip install "optimum-onnx[onnxruntime]"
    python examples/translate.py [FILE] [--to French] [--beams 4] [--precision int8]

The first run has Optimum write the ONNX files, and builds them.
"""

import argparse
import codecs
import io
import re
import sys
import textwrap
import unicodedata
from pathlib import Path

import numpy as np
from seq2seq import MOST_BEAMS, STATE, beam_search, built, export

import tilewright as tw

REPO, FOLDER = "google-t5/t5-small", Path("build/t5-small")
START, STOP, LONGEST = 0, 1, 512  # T5's own tokens, and the most in a text
BATCH, PIECE = 16, 400  # in sentences, and in characters
TEXT = {"encoder_sequence_length": (1, LONGEST)}
ENCODER = {"dims": TEXT | {"batch_size": (1, BATCH)}, "padding": "attention_mask"}
STEP = {"decoder_sequence_length": 1, "past_decoder_sequence_length": (0, LONGEST)}
DECODER = {"dims": TEXT | STEP | {"batch_size": (1, BATCH * MOST_BEAMS)}, "state": STATE}


def read_lines(data: bytes) -> list[str]:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return list(io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_wide else "utf-8-sig"))
    except UnicodeError:
        sys.exit("The input is not Unicode text. Save it as UTF-8.")


def sentences(line: str) -> list[str]:
    """Split a line into sentences of a bounded length, since T5 drops parts of a longer text."""
    line = " ".join(unicodedata.normalize("NFKC", line).split())
    parts = re.split(r"(?<=[a-z]{3}[.?!]) (?=[A-Z])", line)  # but not after "Mrs." or "e.g."
    return [piece for part in parts for piece in textwrap.wrap(part, PIECE)]


def translate(
    encoder: tw.Model, decoder: tw.Model, batch: list[list[int]], beams: int
) -> list[list[int]]:
    """Return the tokens of each translation."""
    width = max(map(len, batch))
    ids = np.int64([tokens + [0] * (width - len(tokens)) for tokens in batch])
    mask = np.int64([np.arange(width) < len(tokens) for tokens in batch])
    (hidden,) = encoder.run({"input_ids": ids, "attention_mask": mask})
    first = {"input_ids": np.full((len(batch), 1), START), "encoder_hidden_states": hidden}
    always = {"encoder_attention_mask": mask}
    return beam_search(decoder, first, always, beams=beams, stop=STOP, longest=LONGEST)


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", default="-", help="default: the standard input")
    parser.add_argument("--to", choices=("German", "French", "Romanian"), default="German")
    parser.add_argument("--beams", type=int, choices=range(1, MOST_BEAMS + 1), default=4)
    parser.add_argument("--precision", choices=("float32", "int8"), default="float32")
    args = parser.parse_args()
    try:
        data = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    except OSError as error:
        sys.exit(f"Cannot read {args.file}: {error.strerror}.")
    lines = [sentences(line) for line in read_lines(data)]

    export(REPO, FOLDER)
    encoder = built(FOLDER / "encoder_model.onnx", args.precision, **ENCODER)
    decoder = built(FOLDER / "decoder_model_merged.onnx", args.precision, **DECODER)
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    # Sentences of like lengths share a batch, so that they end at about the same step.
    texts, done = sorted(dict.fromkeys(text for line in lines for text in line), key=len), {}
    for batch in (texts[n : n + BATCH] for n in range(0, len(texts), BATCH)):
        ids = [tokenizer.encode(f"translate English to {args.to}: {text}").ids for text in batch]
        for text, tokens in zip(batch, translate(encoder, decoder, ids, args.beams), strict=True):
            # A character that T5 lacks, such as "Ä", shows as <unk> and does not just vanish.
            done[text] = tokenizer.decode(tokens, skip_special_tokens=False)
    for line in lines:
        print(*(done[text] for text in line))


if __name__ == "__main__":
    main()

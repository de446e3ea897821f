"""What `transcribe.py` and `translate.py` share: building an encoder-decoder, and a beam search."""

import heapq
import math
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw

Feed = dict[str, np.ndarray]
MOST_BEAMS = 16
STATE = {"past_key_values.*": "present.*"}


def export(repo: str, folder: Path) -> None:
    """Have Optimum write a model's ONNX files, unless the folder is there."""
    if folder.exists():
        return
    if not shutil.which("optimum-cli"):
        sys.exit(f'Exporting {repo} needs optimum-cli: pip install "optimum-onnx[onnxruntime]"')
    draft = folder.with_suffix(".part")  # An interrupted export must not look finished.
    command = "optimum-cli", "export", "onnx", "--model", repo, draft
    subprocess.run(command, check=True, stdout=sys.stderr)
    draft.rename(folder)


def built(file: Path, precision: str, **keywords: Any) -> tw.Model:
    """Return the build of an ONNX file, which is kept beside it for the next run."""
    if not (kept := file.with_suffix(f".{precision}.tw")).exists():
        print(f"Building {kept}", file=sys.stderr)
        tw.build(tw.from_onnx(file, **keywords), precision=precision).save(kept)
    return tw.load(kept)


class Beam(NamedTuple):
    score: float  # the sum of its tokens' log-probabilities
    tokens: list[int]
    row: int  # the item of the decoder's batch that gave its last token


def continuations(beam: Beam, row: int, logits: np.ndarray, beams: int) -> Iterator[Beam]:
    """Yield a beam with each next token, from the likeliest down. This overwrites the logits."""
    token = int(logits.argmax())
    peak = logits.item(token)
    # A lone beam has no rival, so its scores need no normalising.
    total = peak + math.log(np.exp(logits - peak).sum()) if beams > 1 else 0
    for _ in range(beams + 1):  # One of them may end the text.
        yield Beam(beam.score + logits.item(token) - total, [*beam.tokens, token], row)
        logits[token] = -np.inf
        token = int(logits.argmax())  # The few passes that are asked for beat a partition.


def beam_search(
    decoder: tw.Model,
    first: Feed,
    always: Feed,
    *,
    beams: int,
    stop: int,
    longest: int,
    banned: Sequence[int] = (),
    banned_first: Sequence[int] = (),
) -> list[list[int]]:
    """Return the best tokens for each input of a batch, by their mean log-probability.

    The first step is fed `first`, and every step `always`. Both have one item for each input.
    An input is finished once `beams` of its texts have ended with `stop`, which is not returned.
    """
    state, feed, banned = decoder.new_state(), first | always, np.int64(banned)
    live = {n: [Beam(0, [], n)] for n in range(len(first["input_ids"]))}
    ended: list[list[Beam]] = [[] for _ in live]
    for length in range(1, longest + 1):
        logits = decoder.run(feed, state=state)[0][:, -1]
        logits[:, banned if length > 1 else [*banned, *banned_first]] = -np.inf
        rows = enumerate(logits)
        for n, old in list(live.items()):
            choices = [continuations(beam, *next(rows), beams) for beam in old]
            ranked = heapq.merge(*choices, key=lambda x: -x.score)
            top = list(islice(ranked, beams))
            ended[n] += [x for x in top if x.tokens[-1] == stop or length == longest]
            live[n] = list(islice((x for x in chain(top, ranked) if x.tokens[-1] != stop), beams))
            if len(ended[n]) >= beams:
                del live[n]
        if not live:
            break
        batch = [beam for group in live.values() for beam in group]
        state.select([beam.row for beam in batch])  # It repeats, reorders and drops the caches.
        feed = {name: array[list(live)].repeat(beams, axis=0) for name, array in always.items()}
        feed["input_ids"] = np.int64([beam.tokens[-1:] for beam in batch])
    best = (max(group, key=lambda x: x.score / len(x.tokens)) for group in ended)
    return [[token for token in beam.tokens if token != stop] for beam in best]

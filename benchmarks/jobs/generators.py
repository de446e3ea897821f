"""Opens each engine on a decoding. An engine turns one batch into the tokens for each input."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import transcribe
import translate

import tilewright as tw
from benchmarks.decoders import cut_to_last_logits
from benchmarks.jobs import engines
from benchmarks.jobs.decodings import Decoding, Tokens
from benchmarks.jobs.workloads import tokenizer
from benchmarks.models import FOLDER
from benchmarks.samples import Feed

Engine = Callable[[Any], Tokens]


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return the folder of this run's builds. A kept build would not follow the checkout."""
    return tempfile.TemporaryDirectory(dir=FOLDER)


def with_builds(job: Decoding, threads: int) -> Decoding:
    """Return the job with Tilewright's saved builds, which jobs on the same files share."""
    builds = []
    for file, keywords in job.files.items():
        name = f"{file.parent.name}-{file.stem}-{job.precision}-{threads}.tw"
        if not (path := Path(_scratch().name, name)).exists():
            module = tw.from_onnx(file, **keywords)
            tw.build(module, threads=threads, precision=job.precision).save(path)
        builds.append(path)
    return replace(job, builds=tuple(builds))


def _engine(job: Decoding, models: Sequence[Any]) -> Engine:
    return lambda batch: job.generate(job, batch, *models)


def tilewright(job: Decoding, threads: int) -> Engine:
    return _engine(job, [tw.load(path, threads=threads) for path in job.builds])


@dataclass
class _Past:
    """The caches that ONNX Runtime's user keeps. Those of the encoder move only if they must."""

    arrays: Feed = field(default_factory=dict)
    owners: list[int] = field(default_factory=list)  # the input that each item belongs to

    def select(self, rows: list[int]) -> None:
        if rows == list(range(len(self.owners))):
            return
        before, self.owners = self.owners, [self.owners[row] for row in rows]
        for name, array in self.arrays.items():
            if ".encoder." not in name or self.owners != before:
                self.arrays[name] = array.take(rows, axis=0)


class _Sessions:
    """ONNX Runtime's sessions for a model's first step and its later ones, as one `tw.Model`."""

    new_state = _Past

    def __init__(self, *sessions: Any) -> None:
        self._steps = [(x, [output.name for output in x.get_outputs()]) for x in sessions]
        pasts = (x for x in sessions[0].get_inputs() if x.name.startswith("past_key_values"))
        self._pasts = {x.name: x.shape for x in pasts}

    def run(self, feed: Feed, state: _Past | None = None) -> list[np.ndarray]:
        if state is None:
            return self._steps[0][0].run(None, feed)
        session, names = self._steps[-1 if state.arrays else 0]
        if not state.arrays:
            state.owners = list(range(batch := len(feed["input_ids"])))
            for name, (_, heads, _, width) in self._pasts.items():
                state.arrays[name] = np.zeros((batch, heads, 0, width), np.float32)
        logits, *presents = session.run(names, feed | state.arrays)
        for name, array in zip(names[1:], presents, strict=True):
            state.arrays[name.replace("present", "past_key_values")] = array
        return [logits]


def onnxruntime(job: Decoding, threads: int) -> Engine:
    """Open ONNX Runtime in float32, with Optimum's two decoders in place of the merged one."""
    session, (first, *merged) = partial(engines.onnxruntime_session, threads=threads), job.files
    if not merged:
        return _engine(job, [_Sessions(session(cut_to_last_logits(first, keeps_cache=True)))])
    steps = (first.with_name(f"{name}_model.onnx") for name in ("decoder", "decoder_with_past"))
    return _engine(job, [_Sessions(session(first)), _Sessions(*map(session, steps))])


def _whisper(job: Decoding, model: Any, **options: Any) -> Engine:
    from ctranslate2 import StorageView

    prompts = [transcribe.prompt(job.config, "<|en|>")]
    options |= {"suppress_tokens": job.config["suppress_tokens"], "suppress_blank": True}
    generate = partial(model.generate, prompts=prompts, **options)
    return lambda features: generate(StorageView.from_array(features))[0].sequences_ids


def _t5(job: Decoding, model: Any, **options: Any) -> Engine:
    ids = tokenizer(job.repo).get_vocab()
    words = {number: word for word, number in ids.items()}
    options |= {"max_decoding_length": translate.LONGEST, "min_decoding_length": 0}

    def run(batch: Tokens) -> Tokens:
        found = model.translate_batch([[words[n] for n in tokens] for tokens in batch], **options)
        return [[ids[word] for word in each.hypotheses[0]] for each in found]

    return run


def ctranslate2(job: Decoding, threads: int) -> Engine:
    """Open CTranslate2 with its own search, which ends and ranks texts by the same rules."""
    import ctranslate2

    is_speech = job.repo == transcribe.REPO
    kind = ctranslate2.models.Whisper if is_speech else ctranslate2.Translator
    folder = str(engines.converted(job.repo))
    model = kind(folder, compute_type=job.precision, intra_threads=threads)
    options = {"beam_size": job.beams, "patience": 1, "length_penalty": 1}
    return (_whisper if is_speech else _t5)(job, model, **options)

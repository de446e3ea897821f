"""Generation on ONNX Runtime, with the state fed back by hand, to compare a `State` with."""

import numpy as np
import onnxruntime

from tests.decoders import WIDTH, WORDS


class Reference:
    """Keeps a decoder's past and its masks, and makes the feeds of each next run."""

    def __init__(self, source, lengths, sources=(), pads_left=True, seed=0):
        """Start on prompts of these lengths, and for a translator on encoded texts of `sources`."""
        self._session = onnxruntime.InferenceSession(source.SerializeToString())
        self._random, self._pads_left = np.random.default_rng(seed), pads_left
        self._names = [each.name for each in self._session.get_inputs()]
        self._prompt, self.mask = np.array(lengths), np.zeros((len(lengths), 0), np.int64)
        sizes = {"batch_size": len(lengths), "encoder_sequence_length": max(sources, default=0)}
        self.past = {
            each.name: np.zeros(
                [sizes.get(n, 0) if isinstance(n, str) else n for n in each.shape], "f"
            )
            for each in self._session.get_inputs()
            if each.name.startswith("past")
        }
        self.encoded = {}
        if len(sources):
            is_token = np.arange(max(sources)) < np.array(sources)[:, None]
            states = self._random.standard_normal((*is_token.shape, WIDTH), "float32")
            self.encoded["encoder_hidden_states"] = states
            self.encoded["encoder_attention_mask"] = is_token.astype(np.int64)

    @property
    def lengths(self):
        return self.mask.sum(axis=1).tolist()

    def run(self, tokens=1):
        """Return a run's feeds without the past, its logits, and the mask of its new tokens."""
        is_later, new = bool(self.mask.size), np.ones((len(self.mask), tokens), np.int64)
        if not is_later:
            new = (np.arange(self._prompt.max()) < self._prompt[:, None]).astype(np.int64)
            new = new[:, ::-1] if self._pads_left else new
        self.mask = np.hstack([self.mask, new])
        every = {
            "input_ids": self._random.integers(0, WORDS, new.shape),
            "attention_mask": self.mask,
        }
        every |= {"use_cache_branch": np.array([is_later]), **self.encoded}
        feeds = {name: every[name] for name in self._names if name in every}
        logits, *present = self._session.run(None, feeds | self.past)
        pairs = zip(self.past.items(), present, strict=True)
        self.past = {name: own if len(own) else old for (name, old), own in pairs}
        return feeds, logits, new == 1

    def select(self, rows):
        self.mask = self.mask[rows]
        self.past, self.encoded = (
            {k: x[rows] for k, x in d.items()} for d in (self.past, self.encoded)
        )

    def truncate(self, length):
        self.mask = self.mask[:, :length]
        self.past = {k: x if ".encoder." in k else x[:, :, :length] for k, x in self.past.items()}

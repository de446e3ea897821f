"""Generation on ONNX Runtime, with the state fed back by hand, to compare a `State` with."""

import pickle
import random

import numpy as np
import onnxruntime

from tests.decoders import DIMS, STATE, WORDS, decoder, translator
from tests.networks import assert_close

UNREAD = "use_cache_branch", "encoder_hidden_states"


class Reference:
    """Keeps a decoder's past and its masks, and makes the feeds of each next run."""

    def __init__(self, source, lengths, sources=(), pads_left=True, seed=0):
        """Start on prompts of these lengths, and for a translator on encoded texts of `sources`."""
        self._session = onnxruntime.InferenceSession(source.SerializeToString())
        self._random, self.pads_left = np.random.default_rng(seed), pads_left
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
            width = self._session.get_inputs()[self._names.index(UNREAD[1])].shape[-1]
            states = self._random.standard_normal((*is_token.shape, width), "float32")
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
            new = new[:, ::-1] if self.pads_left else new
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


def step(model, state, expected, tokens=1, leaves_out=UNREAD):
    """Run both, and compare the logits of the tokens. A model may return only the last ones."""
    feeds, logits, is_token = expected.run(tokens)
    absent = leaves_out if state.length else leaves_out[:1]
    (found,) = model.run({name: x for name, x in feeds.items() if name not in absent}, state)
    logits, is_token = (x[:, -found.shape[1] :] for x in (logits, is_token))
    assert_close([found[is_token]], [logits[is_token]])
    assert state.lengths == expected.lengths


def follow_a_history(model, expected, seed, turns, is_fixed=False):
    """Draw runs, selections, cuts and copies, and compare each run and the last state."""
    rng, state = random.Random(seed), model.new_state()
    step(model, state, expected)
    prompt = state.length
    for _ in range(turns):
        items, rows = len(state.lengths), None
        match rng.choice(
            ["beams", "beams", "cut", "copy", "pickle", *["resize", "repeat"] * (not is_fixed)]
        ):
            case "beams" | "resize" as kind:
                rows = rng.choices(range(items), k=items if kind == "beams" else rng.randint(1, 8))
            case "repeat" if items <= 4:
                rows = np.repeat(np.arange(items), rng.randint(2, 5))
            case "cut":
                state.truncate(length := max(state.length - rng.randrange(4), prompt))
                expected.truncate(length)
            case "copy":
                state, old = state.copy(), state
                old.select([0] * items)
            case "pickle":
                state = pickle.loads(pickle.dumps(state))
        for each in (state, expected) if rows is not None else ():
            each.select(rows)
        # ONNX Runtime takes several new tokens after a past only for one item of grouped attention.
        tokens = rng.choice([1, 1, 1, 3]) if expected.pads_left else 1
        step(model, state, expected, tokens, rng.choice([UNREAD, ()]))
    return state


class RandomDecoder:
    """Draws a decoder or a translator, what its caller says of it, and a batch to start it on."""

    def __init__(self, seed):
        rng = random.Random(seed)
        pick = self.pick = rng.choice
        form = pick(["plain", "merged", "grouped", "translator", "translator"])
        sizes = {
            "heads": pick([1, 2, 6]),
            "depth": pick([16, 32] if form == "grouped" else [8, 20, 64]),
        }
        sizes["trained_in"] = pick(["float32", "bfloat16", "float16"])
        items, self.is_fixed = rng.randint(1, 5), pick([False, False, True])
        self.dims, self.state = DIMS | {"batch_size": items if self.is_fixed else (1, 20)}, STATE
        self.options = {"read": pick([None, "logits[:, -1:]"]) if form != "grouped" else None}
        lengths, sources = [rng.randint(1, 70) for _ in range(items)], []
        if form == "translator":
            past = pick(["encoder_sequence_length", "encoder_sequence_length_out", "cached"])
            self.proto = translator(pick([False, True]), past, **sizes)
            self.dims["encoder_sequence_length"] = 1, 300  # checked kernels fill all their room
            lengths, sources = [rng.randint(1, 4)] * items, [rng.randint(1, 300) for _ in lengths]
        else:
            self.proto = decoder(form, pick([1, sizes["heads"]]), has_mask=True, **sizes)
            self.options["padding"] = pick([None, "attention_mask"])
        self.reference = Reference(self.proto, lengths, sources, form != "grouped", seed)

"""Draws small transformers for padded batches, with masks and heads in their usual spellings."""

import math
import random

import numpy as np
from onnx import helper

from tests.networks import Net

WORDS = 40
_LOWEST = float(np.finfo("float32").min)
SPELLINGS = ("product", "where", "added", "scaled", "log", "clamped")
PATTERNS = ("all", "causal", "window", "input")
HEADS = ("first", "two", "last", "last token", "mean", "weighted", "product", "max", "tokens")
PADDINGS = ("right", "left", "holes", "empty", "none")


def token_mask(rng, batch, tokens, padding):
    """Returns a mask in which every item has a token, except one item if `padding` is "empty"."""
    mask = np.arange(tokens) < rng.integers(1, tokens + 1, (batch, 1))
    if padding == "holes":
        mask = rng.permuted(mask, axis=1)
    mask[rng.integers(batch)] &= padding != "empty"
    return (mask[:, ::-1] if padding == "left" else mask) | (padding == "none")


class Transformer(Net):
    """`proto` takes `ids` and `mask`. Each choice that is not given is drawn."""

    def __init__(self, seed=0, **given):
        super().__init__(18, seed)
        self.rng, self.state = random.Random(seed), {}
        self.pick = self.rng.choice
        choices = {
            "batch": [1, 3, "batch", "batch"],
            "tokens": [9, 40, "tokens", "tokens"],
            "most": [20, 70, 70, 300],
            "mask_type": ["int64", "int64", "bool", "float32"],
            "spelling": SPELLINGS,
            "penalty": [-1e4, -1e12, _LOWEST, -math.inf],
            "pattern": ("all", *PATTERNS),
            "bias": [None, None, "table", "slopes"],
            "counts_positions": [False, True],
            "heads": [1, 2, 4],
            "shares_keys": [False, False, True],
            "depth": [8, 16, 20],
            "layers": [1, 2, 2, 3],
            "is_flat": [False, False, True],
            "mixer": [None] * 7 + ["mean"],
            "head": (*HEADS, "tokens", "tokens"),
        }
        vars(self).update({name: self.pick(each) for name, each in choices.items()} | given)
        # Added to a whole row, -1e4 leaves three digits of its scores, so two engines differ.
        if (
            self.penalty == -1e4
            and self.spelling not in ("where", "scaled")
            and "penalty" not in given
        ):
            self.penalty = -1e30
        self.width, free = self.heads * self.depth, {"batch": (1, 4), "tokens": (2, self.most)}
        self.dims = {name: free[name] for name in free if name in (self.batch, self.tokens)}
        self.ids = self.input(self.batch, self.tokens, name="ids", dtype="int64")
        mask = self.input(self.batch, self.tokens, name="mask", dtype=self.mask_type)
        self.keep, self.length = self.Cast(mask, to=1), self.Shape(self.ids, start=1)
        self.places = self.Range(0, self.Squeeze(self.length, [0]), 1)
        x, admitted = self._embedded(), self._admitted()
        for _ in range(self.layers):
            x = self._layer(x, admitted)
        self.nodes.append(helper.make_node("Identity", [self._head(x)], ["y"]))
        self.proto = self.model("y")

    def feed(self, padding=None, **sizes):
        sizes = {name: self.rng.randint(*ends) for name, ends in self.dims.items()} | sizes
        batch, tokens = (sizes.get(size, size) for size in (self.batch, self.tokens))
        mask = token_mask(self.random, batch, tokens, padding or self.pick(PADDINGS))
        inputs = {"ids": self.random.integers(WORDS, size=mask.shape), "mask": mask}
        if self.pattern == "input":
            ends = np.sort(self.random.integers(tokens + 1, size=(2, batch, 1, tokens, 1)), axis=0)
            inputs["seen"] = (ends[0] <= np.arange(tokens)) & (np.arange(tokens) < ends[1])
        return inputs | {"mask": mask.astype(self.mask_type)}

    def _embedded(self):
        places = self.places
        if self.counts_positions:
            places = self.Cast(self.Mul(self.CumSum(self.keep, 1), self.keep), to=7)
        words = self.Gather(self.weight(WORDS, self.width), self.ids)
        return self.Add(words, self.Gather(self.weight(self.most + 41, self.width), places))

    def _admitted(self):
        keys = self.Cast(self.Unsqueeze(self.keep, [1, 2]), to=9)
        if self.pattern == "input":
            shape = self.batch, 1, self.tokens, self.tokens
            return self.And(keys, self.input(*shape, name="seen", dtype="bool"))
        distance = self.Sub(self.Unsqueeze(self.places, [1]), self.places)
        if self.pattern == "window":
            return self.And(keys, self.Less(self.Abs(distance), self.pick([2, 7, 30])))
        if self.pattern == "causal" and self.pick([False, True]):
            ones = self.Expand(1.0, self.Concat(self.length, self.length, axis=0))
            return self.And(keys, self.Cast(self.Trilu(ones, upper=0), to=9))
        return (
            self.And(keys, self.GreaterOrEqual(distance, 0)) if self.pattern == "causal" else keys
        )

    def _masked(self, scores, admitted):
        keep, finite = self.Cast(admitted, to=1), max(self.penalty, _LOWEST)
        penalties = self.Mul(self.Sub(1.0, keep), finite)
        return {
            "product": lambda: self.Add(scores, penalties),
            "where": lambda: self.Where(admitted, scores, self.penalty),
            "added": lambda: self.Add(self.Where(admitted, 0.0, self.penalty), scores),
            "scaled": lambda: self.Add(self.Mul(scores, keep), penalties),
            "log": lambda: self.Add(scores, self.Log(keep)),
            "clamped": lambda: self.Max(self.Add(scores, penalties), _LOWEST),
        }[self.spelling]()

    def _biased(self, scores):
        if self.bias == "table":
            distance = self.Abs(self.Sub(self.Unsqueeze(self.places, [1]), self.places))
            table = self.Gather(self.weight(self.heads, 8), self.Min(distance, 7), axis=1)
            return self.Add(scores, table)
        if self.bias == "slopes":
            counted = self.Unsqueeze(self.CumSum(self.keep, 1), [1, 2])
            return self.Add(scores, self.Mul(counted, self.weight(self.heads, 1, 1) / 20))
        return scores

    def _attention(self, x, admitted):
        def by_head(heads, order):
            y = self.Reshape(self._linear(x, self.width, heads * self.depth), [0, 0, heads, -1])
            return self.Transpose(y, perm=order)

        shared = 1 if self.shares_keys else self.heads
        q, k = by_head(self.heads, [0, 2, 1, 3]), by_head(shared, [0, 2, 3, 1])
        scores = self._biased(self.Mul(self.MatMul(q, k), self.depth**-0.5))
        weights = self.Softmax(self._masked(scores, admitted))
        if self.penalty == -math.inf or self.spelling == "log" or self.pick([False, False, True]):
            weights = self.Where(self.IsNaN(weights), 0.0, weights)
        mixed = self.MatMul(weights, by_head(shared, [0, 2, 1, 3]))
        return self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, self.width])

    def _linear(self, x, depth, width):
        if not self.is_flat:
            return self.linear(x, depth, width)
        y = self.linear(self.Reshape(x, [-1, depth]), depth, width)
        return self.Reshape(y, self.Concat(self.Shape(self.ids), [width], axis=0))

    def _layer(self, x, admitted):
        width = self.width
        x = self.Add(self._linear(self._attention(x, admitted), width, width), x)
        x = self.LayerNormalization(x, self.weight(width), self.weight(width))
        if self.mixer:
            x = self.Sub(x, self.ReduceMean(x, [1]))
        hidden = self.gelu(self._linear(x, width, 4 * width))
        return self.Add(self._linear(hidden, 4 * width, width), x)

    def _head(self, x):
        keep = self.Unsqueeze(self.keep, [2])
        count = self.Max(self.ReduceSum(self.keep, [1]), 1.0)
        last = self.ArgMax(self.keep, axis=1, select_last_index=1)
        pooled = {
            "first": lambda: self.Gather(x, 0, axis=1),
            "two": lambda: self.Add(self.Gather(x, 0, axis=1), self.Gather(x, 1, axis=1)),
            "last": lambda: self.Slice(x, [-1], [1 << 40], [1]),
            "last token": lambda: self.GatherND(x, last, batch_dims=1),
            "mean": lambda: self.Div(self.ReduceSum(self.Mul(x, keep), [1], keepdims=0), count),
            "weighted": lambda: self.ReduceSum(
                self.Mul(x, self.Unsqueeze(self.Div(self.keep, count), [2])), [1]
            ),
            "product": lambda: self.MatMul(self.Unsqueeze(self.keep, [1]), x),
            "max": lambda: self.ReduceMax(self.Where(self.Cast(keep, to=9), x, -9.0), [1]),
            "tokens": lambda: x,
        }[self.head]()
        return self.linear(pooled, self.width, 24)

"""Computes a build's expected outputs, from a source that shares no pass or schedule with it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tilewright.bench.draws import FIXED_ENTROPY, with_fixed_draws
from tilewright.bench.inputs import sample_inputs
from tilewright.bench.peers import Feeds, open_peer, output_error
from tilewright.bench.reading import as_returned
from tilewright.bench.runs import whole_feeds
from tilewright.bench.samples import first_sample, without_outputs
from tilewright.errors import TilewrightError, listed
from tilewright.ir import IRModule, evaluate
from tilewright.ir.graph import Call, Intrinsic
from tilewright.ir.traverse import bindings
from tilewright.nightly.plan import Entry
from tilewright.runtime.model import Model


@dataclass(frozen=True)
class Reference:
    source: str
    feeds: Feeds
    outputs: list[np.ndarray]
    tolerance: float
    first: "Reference | None" = None  # of a decoder's whole sample, if this one is of its step

    @staticmethod
    def of(entry: Entry, module: IRModule, model: Model) -> "Reference":
        """Return the reference for an imported module. `model` names its inputs and outputs."""
        (whole, *step), recorded = _samples(entry.inputs, model)
        first = Reference._on(whole, recorded, entry, module, model)
        return (
            replace(Reference._on(step[0], [], entry, module, model), first=first)
            if step
            else first
        )

    @staticmethod
    def _on(
        feeds: Feeds, recorded: list[np.ndarray], entry: Entry, module: IRModule, model: Model
    ) -> "Reference":
        names, reading = [info.name for info in model.outputs], module.reading
        if recorded:
            try:
                outputs = as_returned(reading, feeds, dict(zip(names, recorded, strict=True)))
            except (IndexError, ValueError) as error:
                raise TilewrightError(
                    f"The outputs in {entry.inputs} do not have the shapes of the model's own. "
                    "Give them whole: they are cut for the check."
                ) from error
            return Reference("the sample outputs", feeds, outputs, entry.tolerance)
        if not _is_random(module):  # only the evaluator draws the numbers that a build does
            with contextlib.suppress(TilewrightError):  # it is not installed, or cannot run this
                outputs = open_peer("onnxruntime", entry.path, feeds, model.threads, names)()
                outputs = as_returned(reading, feeds, dict(zip(names, outputs, strict=True)))
                return Reference("ONNX Runtime", feeds, outputs, entry.tolerance)
        inputs = (feeds[info.name] for info in module.main.params)
        result = evaluate(module, *inputs, entropy=FIXED_ENTROPY)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if module.state:
            outputs = [outputs[module.main.output_names.index(name)] for name in names]
        return Reference("the NumPy evaluator", feeds, outputs, entry.tolerance)

    def check(self, model: Model) -> float:
        """Return the model's error, if that is within the tolerance. Integers must be exact."""
        errors = [self.first.check(model)] if self.first else []
        for info, found, expected in zip(
            model.outputs, with_fixed_draws(model).run(self.feeds), self.outputs, strict=True
        ):
            if found.shape != expected.shape:
                raise self._mismatch(info.name, f"its shape is {found.shape}, not {expected.shape}")
            if "float" not in found.dtype.name and not np.array_equal(found, expected):
                raise self._mismatch(info.name, f"{np.sum(found != expected)} integers differ")
            errors.append(error := output_error([found], [expected]))
            if not error <= self.tolerance:  # a NaN is no match
                raise self._mismatch(info.name, f"its error is {error:.2g}, over {self.tolerance}")
        return max(errors)

    def _mismatch(self, output: str, how: str) -> TilewrightError:
        return TilewrightError(
            f"The output {output!r} does not match {self.source}: {how}. "
            'Check the sample `inputs`, or try math = "strict".'
        )


def _is_random(module: IRModule) -> bool:
    nodes = (binding.node for binding in bindings(module.main.body))
    return any(isinstance(node, Call) and node.op is Intrinsic.DRAW_KEY for node in nodes)


def _samples(path: str | None, model: Model) -> tuple[Sequence[Feeds], list[np.ndarray]]:
    """Return the feed and any step of it, and the outputs if the file has those too."""
    if path is None:
        return [sample_inputs(model)], []
    arrays = first_sample(Path(path), model)
    names, sample = [info.name for info in model.outputs], without_outputs(arrays, model)
    try:
        feeds = whole_feeds(model, sample)
        model.run(feeds[0])
    except TilewrightError as error:
        raise TilewrightError(f"{path} does not suit the model. {error}") from error
    if (arrays.keys() - sample.keys()).isdisjoint(names):
        return feeds, []
    if missing := [name for name in names if name not in arrays]:
        raise TilewrightError(f"{path} lacks the outputs {listed(missing)}. Give all, or none.")
    return feeds, [arrays[name] for name in names]

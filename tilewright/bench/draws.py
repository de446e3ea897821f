"""Fixes a model's random numbers, so that two runs or two builds of it can be compared."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from tilewright.base.target import host
from tilewright.codegen import machine
from tilewright.codegen.entry import ENTROPY_SOURCE
from tilewright.codegen.text import Function, Module
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Model, artifact_of

FIXED_ENTROPY = 0
_twins = WeakKeyDictionary[Model, Model]()


def with_fixed_draws(model: Model) -> Model:
    """Return a model that draws what the evaluator does with `FIXED_ENTROPY`, in every run.

    It is the very same code, linked against a stand-in for the system's source of entropy.
    Builds of one module then draw alike, whatever their schedules and precisions.
    """
    whole = artifact_of(model)
    if ENTROPY_SOURCE.encode() not in whole.objects[0]:  # the entry point does not import it
        return model
    if model not in _twins:
        first, *others = map(_with_stand_in, whole.targets)
        _twins[model] = Model(replace(first, others=tuple(others)), model.threads)
    return _twins[model]


def _with_stand_in(artifact: Artifact) -> Artifact:
    module = Module(host())
    code = Function(module, f"weak i32 @{ENTROPY_SOURCE}(ptr %word, i64 %bytes)")
    code.do(f"store i64 {FIXED_ENTROPY}, ptr %word")
    code.finish("ret i32 0")
    return replace(artifact, objects=(*artifact.objects, machine.object_code(module)))

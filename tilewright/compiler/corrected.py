"""Finds the stored task that a corrected kernel has replaced, so that its records keep serving.

A record is keyed by its kernel's text, which a correction changes. These corrections leave a
kernel's parameters and loops as they were, so what was measured of it still holds. Quantised
kernels are another matter: those of the first release are gone, with the code that was measured.
So are the CPU's kernels for what a GPU now computes itself.
"""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.base.dtypes import BYTES, HALVES, INTEGERS
from tilewright.compiler.tasks import Task
from tilewright.database.records import Machine, Record
from tilewright.ir import PrimFunc
from tilewright.ir.expr import Op, Reduce, unwidened
from tilewright.ir.prim import Stage
from tilewright.ir.printer import format_prim_func
from tilewright.ir.structure import contraction, reduces_rows
from tilewright.schedule.knobs import replaying
from tilewright.schedule.rules import Structure

if TYPE_CHECKING:
    from tilewright.database.store import Database

_SHOWN_TYPE = re.compile(r": ((?:const )?\w+\[.*?\])")
_SHOWN_EXTENTS = re.compile(r"reduce_\w+\(\S+ < ([^:,]+)")
_HALF_WEIGHT = re.compile(r"const b?float16(?=\[[^]]*,)")
_BYTE_ACTIVATION = re.compile(r"(?<!const )\bu?int8\[|cast_u?int8")
_ONCE_ON_THE_CPU = re.compile(r"\b(sin|cos|tan|pow)\(|\bcumulative\b")
_LATER_FORM = re.compile(r"\b(fma|nearest)\(|const int8\[[^]]*,")


def former_records(database: "Database", task: Task, machine: Machine) -> list[Record]:
    """Return the best records of a stored task that has a corrected task's outline."""
    if not _is_corrected(task.func):
        return []

    def adapted(record: Record) -> Record:
        # A kernel with less arithmetic may offer fewer knobs.
        return replace(record, knobs=task.schedule(replaying(record.knobs))[1].chosen)

    own, stored = _outline(format_prim_func(task.func)), database.definitions(task.rule.name)
    keys = (key for key, definition in stored.items() if _outline(definition) == own)
    found = (
        database.best(key, machine, task.rule.version, task.backend.settings.is_strict)
        for key in keys
    )
    return list(map(adapted, next(filter(None, found), [])))


def was_replaced(database: "Database", task: Task, machine: Machine) -> bool:
    """Return whether a task was tuned only in the form that the first release gave it."""

    def ends(definition: str) -> tuple[list[str], bool]:
        result = _SHOWN_TYPE.findall(definition.partition("\n")[0])[-1:]
        return result, bool(_BYTE_ACTIVATION.search(definition))

    if task.device != "cpu" and _ONCE_ON_THE_CPU.search(format_prim_func(task.func)):
        on_cpu = (text for rule in Structure for text in database.definitions(rule).values())
        return any(map(_ONCE_ON_THE_CPU.search, on_cpu))
    if not any(e.dtype in BYTES for e in task.func.nodes):
        return False
    own, stored = ends(format_prim_func(task.func)), database.definitions(task.rule.name)
    former = (k for k, text in stored.items() if ends(text) == own and not _LATER_FORM.search(text))
    return any(database.best(key, machine, task.rule.version, False) for key in former)


def _is_corrected(func: PrimFunc) -> bool:
    """Return whether it has a masked softmax, half floats in rows or weights, or a widened sum."""
    stages = [stage for stage in func.stages if isinstance(stage, Stage)]
    types = {e.dtype for e in func.nodes}
    sums = {e.dtype for e in func.nodes if isinstance(e, Reduce) and e.combine == "add"}
    floored = (e.args[0] for e in func.nodes if isinstance(e, Op) and e.name == "max")
    return (
        any(isinstance(e, Reduce) and e.combine == "peak" for e in floored)
        or (any(map(reduces_rows, stages)) and not types.isdisjoint(HALVES))
        or any(
            unwidened(form.right).dtype in HALVES for form in filter(None, map(contraction, stages))
        )
        or (any("64" in dtype for dtype in sums) and func.outputs[0].dtype in INTEGERS)
    )


def _outline(definition: str) -> tuple[list[str], list[str]]:
    """Return the types of a printed kernel's parameters, and the extents of its reductions."""
    head, _, body = definition.partition("\n")
    head = _HALF_WEIGHT.sub("const float32", head)  # as the first release stored it
    return sorted(_SHOWN_TYPE.findall(head)), sorted(_SHOWN_EXTENTS.findall(body))

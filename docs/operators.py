"""Writes `operators.md` from the frontends' own tables: python docs/operators.py"""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import onnx
import torch

from tilewright.frontend.onnx import operators
from tilewright.frontend.onnx.functions import body_versions
from tilewright.frontend.torch import translator


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def _core_aten() -> dict[str, list[torch._ops.OpOverload]]:
    core: dict[str, list[torch._ops.OpOverload]] = {}
    for full in torch._C._dispatch_get_all_op_names():
        if full.startswith("aten::") and "backward" not in full:
            name, _, overload = full.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if torch.Tag.core in op.tags:
                core.setdefault(name, []).append(op)
    return core


def page() -> str:
    schemas = {s.name: s for s in onnx.defs.get_all_schemas() if not s.domain}
    direct = schemas.keys() & operators.TRANSLATIONS.keys()
    bodies = {name for name, schema in schemas.items() if body_versions(schema)} - direct
    fused = (name.rpartition(".")[2] for name in operators.TRANSLATIONS.keys() - direct)
    core = _core_aten()
    aten = core.keys() & translator.TRANSLATIONS.keys()
    return f"""# Supported operators

<!-- Written by operators.py. -->

A model with any other operator is refused, and the error names all of them at once. You can
[define your own](extending.md). [Importing models](importing.md) has the limits.

## ONNX

{len(direct | bodies)} of the {len(schemas)} standard operators, in opsets 7 to \
{operators.NEWEST_OPSET}.

### Translated directly

{_listed(direct)}

### Through their function bodies

{_listed(bodies)}

### ONNX Runtime's fusions

{_listed(fused)}

### Not supported

{_listed(schemas.keys() - direct - bodies)}

## PyTorch

{len(aten)} of Core ATen's {len(core)} forward operators, and whatever `torch.export`
decomposes into them.

### Core ATen

{_listed(aten)}

### Others that are translated directly

{_listed(translator.TRANSLATIONS.keys() - aten)}

### Not supported

{_listed(core.keys() - aten)}
"""


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())

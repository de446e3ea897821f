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

### ONNX Runtime's own

These are what its optimiser saves, up to `ORT_ENABLE_EXTENDED`, and what its quantiser writes in
its QOperator and dynamic forms, with its variants of standard operators. They have
all their attributes, inputs and outputs, unless noted.

{_listed(fused)}

- `Attention`, `QAttention` and `MultiHeadAttention` refuse `do_rotary`, masks of rank 4, masks of
  3 × batch + 2 lengths and offsets, and caches that are updated in place
  (`past_present_share_buffer`, `past_sequence_length`, `cache_indirection`).
- With `unidirectional`, query i sees the past and the new keys 0 to i, and a lone query sees every
  key. Given more new keys than queries, ONNX Runtime lets the last query see them all. Tilewright
  does not.
- `QGemm` takes both `y_scale` and `y_zero_point`, or neither. `MatMulIntegerToFloat` refuses an
  `a_zero_point` for each column.
- `DynamicQuantizeLSTM` rounds the hidden state of the whole batch at once, as ONNX Runtime does on
  one thread. Its products are computed in float32.
- `MatMulNBits`, `MatMulBnb4`, `GatherBlockQuantized` and `GroupQueryAttention` have
  [limits of their own](generation.md#limits).
- `QLinearAveragePool` ignores `ceil_mode` under `auto_pad=VALID`, as its specification does and
  ONNX Runtime does not.
- An 8-bit result that lies next to a tie may differ by 1 from ONNX Runtime's.

### Not supported

{_listed(schemas.keys() - direct - bodies)}

## PyTorch

{len(aten)} of Core ATen's {len(core)} forward operators, and whatever `torch.export`
decomposes into them. `torch.compile` runs any other [eagerly](pytorch.md#what-runs-eagerly).

### Core ATen

{_listed(aten)}

### Others that are translated directly

{_listed(translator.TRANSLATIONS.keys() - aten)}

### Not supported

{_listed(core.keys() - aten)}
"""


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())

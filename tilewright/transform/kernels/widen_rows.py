"""This pass keeps half floats in float32 inside a kernel that reduces rows.

Exporters spell norms and attention as several nodes. Rounded after each, a square or a score
overflows float16, though the result would fit. So only what leaves such a kernel is rounded.
"""

from dataclasses import replace

from tilewright.base.dtypes import HALVES
from tilewright.ir import IRModule, PrimFunc, expr
from tilewright.ir.expr import Buffer, Expr, Load, Op
from tilewright.ir.graph import Function
from tilewright.ir.prim import Stage
from tilewright.ir.structure import reduces_rows


def widen_rows(module: IRModule) -> IRModule:
    return replace(module, functions={name: _widened(f) for name, f in module.functions.items()})


def _widened(func: Function | PrimFunc) -> Function | PrimFunc:
    if not (isinstance(func, PrimFunc) and any(e.dtype in HALVES for e in func.nodes)):
        return func
    stages = [stage for stage in func.stages if isinstance(stage, Stage)]
    if len(stages) < len(func.stages) or not any(map(reduces_rows, stages)):
        return func
    private = (s.buffer for s in stages if s.buffer not in func.outputs)
    wide = {b: Buffer(b.name, b.shape, "float32") for b in private if b.dtype in HALVES}

    def unrounded(e: Expr) -> Expr:
        match e:
            case Load(buffer, indices) if buffer in wide:
                return expr.cast(wide[buffer][indices], buffer.dtype)
            case Op("cast", (half,), "float32") if half.dtype in HALVES:
                return _before_rounding(half)
        return e

    def rewritten(stage: Stage) -> Stage:
        value = expr.rewrite(stage.value, None, unrounded)
        if stage.buffer in wide:
            return replace(stage, buffer=wide[stage.buffer], value=_before_rounding(value))
        return replace(stage, value=value)

    return replace(func, stages=tuple(map(rewritten, stages)))


def _before_rounding(half: Expr) -> Expr:
    """Return a half float as float32: the value that it was rounded from, if there is one."""
    match half:
        case Op("cast", (value,)):
            return value
        case Op("select", (condition, then, otherwise)):
            return expr.select(condition, _before_rounding(then), _before_rounding(otherwise))
    return expr.cast(half, "float32")

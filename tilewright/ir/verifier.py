"""The verifier checks that a module is well formed: scopes, types and the bounds of accesses."""

from tilewright.errors import TilewrightError
from tilewright.ir import expr, traverse
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, Guard, Load, Op, Reduce
from tilewright.ir.graph import Block, Function, IRModule, Value, Var, While
from tilewright.ir.index import Axis, Dim
from tilewright.ir.infer import infer_type, same_type
from tilewright.ir.prim import PrimFunc, Stage, reads


def verify(module: IRModule) -> None:
    for name, function in module.functions.items():
        try:
            if isinstance(function, Function):
                _verify_block(function.body, set(function.params), module)
            else:
                verify_prim_func(function)
        except TilewrightError as error:
            raise TilewrightError(f"In {name}: {error}") from error


def _verify_block(block: Block, visible: set[Var], module: IRModule) -> None:
    def check(value: Value) -> None:
        if isinstance(value, Var) and value not in visible:
            raise TilewrightError(f"{value.name!r} is used outside its scope. Emit it first.")

    for binding in block.bindings:
        node = binding.node
        for value in traverse.arguments(node):
            check(value)
        for inner in traverse.blocks(node):
            state = {node.state} if isinstance(node, While) else set()
            _verify_block(inner, visible | state, module)
        if binding.var in visible:
            raise TilewrightError(f"{binding.var.name!r} is bound twice. Use a new variable.")
        inferred = infer_type(node, module.functions)
        if not same_type(inferred, binding.var.type):
            raise TilewrightError(
                f"{binding.var.name!r} is declared {binding.var.type} but is {inferred}."
            )
        visible.add(binding.var)
    check(block.result)


def verify_prim_func(func: PrimFunc) -> None:
    filled = set(func.inputs)
    for stage in func.stages:
        for buffer in reads(stage):
            if buffer not in filled:
                raise TilewrightError(f"{buffer.name} is read before any stage writes it.")
        for buffer in stage.writes:
            if buffer in filled:
                raise TilewrightError(f"{buffer.name} is written twice.")
            filled.add(buffer)
        if isinstance(stage, Stage):
            _verify_stage(stage)
    for buffer in set(func.outputs) - filled:
        raise TilewrightError(f"The output {buffer.name} is never written.")


def _verify_stage(stage: Stage) -> None:
    name = stage.buffer.name
    if stage.value.dtype != stage.buffer.dtype:
        raise TilewrightError(f"{name} is {stage.buffer.dtype} but gets {stage.value.dtype}.")
    if any(axis not in ix.leaves(*stage.store) for axis in stage.axes if axis.extent != 1):
        raise TilewrightError(f"{name} is stored many times at one place. Use a reduction.")
    if any(axis.extent == 0 for axis in (*stage.axes, *stage.reduce_axes)):
        return
    seen: set[tuple[Expr, tuple[Dim, ...], bool]] = set()
    is_stored = _guards(expr.inside(stage.store, stage.buffer.shape))

    def visit(e: Expr, facts: tuple[Dim, ...], reducing: bool) -> None:
        if (e, facts, reducing) in seen:
            return
        seen.add((e, facts, reducing))
        visible = stage.axes + stage.reduce_axes * reducing
        for leaf in ix.leaves(*expr.indices_of(e)):
            if isinstance(leaf, Axis) and leaf not in visible:
                raise TilewrightError(f"{name} uses the axis {leaf.name} outside its reduction.")
        if isinstance(e, Load):
            for edge in _guards(expr.inside(e.indices, e.buffer.shape)):
                gaps = (ix.assume(edge, facts), *(edge - fact for fact in facts))
                if not any(map(ix.non_negative, gaps)):
                    raise TilewrightError(
                        f"{name} may read {e.buffer!r} out of bounds, at {list(e.indices)}. "
                        "Guard the read with select(inside(...), ...), within any reduction."
                    )
        if isinstance(e, Op) and e.name == "select":
            condition, then, otherwise = e.args
            negated = (-1 - condition.index,) if isinstance(condition, Guard) else ()
            visit(condition, facts, reducing)
            visit(then, facts + _guards(condition), reducing)
            visit(otherwise, facts + negated, reducing)
        elif isinstance(e, Reduce):  # it is computed first, whatever a select around it takes
            visit(e.body, is_stored, True)
        else:
            for child in expr.children(e):
                visit(child, facts, reducing)

    visit(stage.value, is_stored, False)


def _guards(condition: Expr) -> tuple[Dim, ...]:
    """Return the indices that are not negative when a condition holds."""
    if isinstance(condition, Op) and condition.name == "and":
        return tuple(index for part in condition.args for index in _guards(part))
    if condition is expr.FALSE:
        return (-1,)
    return (condition.index,) if isinstance(condition, Guard) else ()

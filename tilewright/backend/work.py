"""Describes what one call of a kernel does, so that a profile can relate its time to the peaks.

All of it follows from the kernel's structure, whichever operator defined it.
"""

from collections.abc import Sequence

from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Const, Expr, Load, Op, Reduce
from tilewright.ir.index import Dim, Shape
from tilewright.ir.loops import LoopFunc
from tilewright.ir.prim import AnyStage, PrimFunc, Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import has_window, is_constant, sums_groups
from tilewright.ir.types import itemsize
from tilewright.runtime.artifact import Kind, Work
from tilewright.schedule.plan import AnySchedule, Nest, Schedule, Sweep


def work_of(schedule: AnySchedule, lowered: LoopFunc) -> Work:
    func = schedule.func
    names = {symbol: f"s{n}" for n, symbol in enumerate(func.symbols)}
    roots = schedule.nests if isinstance(schedule, Schedule) else ()
    nests = [nest for root in roots for nest in root.walk()]
    # Winograd and Strassen keep the definition only as a fallback.
    spare = [loop.fallback.nest for nest in nests for loop in nest.loops if loop.fallback]
    unused = {nest.stage for root in spare for nest in root.walk()}
    scheduled = _products(list({nest.stage: None for nest in nests if nest.stage not in unused}))
    products = _products(func.stages)
    counted = [max(scheduled, key=lambda s: typical(_terms(s)))] if spare else products
    total, weights = traffic_of(schedule, lowered)
    return Work(
        kind=_kind(func, products),
        shapes=[[ix.text(size, names) for size in shape] for shape in main_shapes(func)],
        flops=ix.text(2 * ix.total(map(_terms, counted)) if products else func.flops, names),
        bytes=ix.text(total, names),
        weight_bytes=ix.text(weights, names),
        is_float32=all(total.dtype == "float32" for total in _reductions(counted)),
        is_fast_algorithm=bool(spare),
        may_skip=any(map(_is_limited, roots))
        or any(map(_is_guarded, counted if spare else scheduled)),
    )


def main_shapes(func: PrimFunc) -> list[Shape]:
    """Return the shapes of a kernel's two main inputs, and then that of its first output.

    Those are the largest, but the operands of a reduction come before a bias or a residual.
    """
    summed = {load.buffer for load in expr.loads(*_reductions(func.stages))}
    ranked = sorted(func.inputs, key=lambda b: (b not in summed, -typical(ix.product(b.shape))))
    return [
        *(buffer.shape for buffer in func.inputs if buffer in ranked[:2]),
        func.outputs[0].shape,
    ]


def traffic_of(schedule: AnySchedule, lowered: LoopFunc) -> tuple[Dim, Dim]:
    """Return the bytes of all of a kernel's arguments, and those of its weights alone.

    A slice or a gather reads only the elements that it picks.
    """
    func, moved = schedule.func, dict[Buffer, Dim]()
    tables = {e.buffer for e in func.nodes if isinstance(e, Load) and expr.children(e)}
    sizes = [flat.shape[0] * itemsize(flat.dtype) for flat in lowered.params]
    for buffer, size in zip(schedule.parameters, sizes, strict=True):
        readers = [stage for stage in func.stages for load in stage.loads if load.buffer is buffer]
        maps = [stage for stage in readers if isinstance(stage, Stage) and not stage.reduce_axes]
        if buffer in func.inputs and len(maps) == len(readers):
            size = ix.minimum(size, ix.total(map(_terms, maps)) * itemsize(buffer.dtype))
        moved[buffer] = ix.minimum(size, sizes[-1]) if buffer in tables else size
    weights = (size for buffer, size in moved.items() if buffer.constant and buffer not in tables)
    return ix.total(moved.values()), ix.total(weights)


def _kind(func: PrimFunc, products: Sequence[Stage]) -> Kind:
    reductions = _reductions(func.stages)
    has_peak = any(total.combine in ("peak", "max") for total in reductions)
    has_powers = any(isinstance(e, Op) and e.name in ("exp", "decay") for e in func.nodes)
    if products and has_peak and has_powers:
        return Kind.ATTENTION
    if products:
        slides = any(has_window(stage.value, stage.reduce_axes) for stage in products)
        return Kind.CONVOLUTION if slides else Kind.PRODUCT
    if reductions:
        return Kind.REDUCTION
    if all(map(_only_moves, func.stages)):
        return Kind.MOVEMENT
    return Kind.ELEMENTWISE if all(isinstance(s, Stage) for s in func.stages) else Kind.OTHER


def _reductions(stages: Sequence[AnyStage]) -> list[Reduce]:
    return [s.reduction for s in stages if isinstance(s, Stage) and s.reduction is not None]


def _products(stages: Sequence[AnyStage]) -> list[Stage]:
    """Return the stages that sum products, but not one that only scales the sums of groups."""
    found = [stage for stage in stages if isinstance(stage, Stage) and _is_product(stage)]
    return [user for user in found if not any(sums_groups(stage, user) for stage in found)]


def _is_product(stage: Stage) -> bool:
    """Return whether a stage sums the products of two tensors, and uses an element many times."""
    if stage.reduction is None or stage.reduction.combine != "add" or is_constant(stage.value):
        return False
    term = stage.reduction.body
    while isinstance(term, Op) and term.name in ("select", "cast"):
        term = next((arg for arg in term.args[-2:] if not isinstance(arg, Const)), term.args[-1])
    if not (isinstance(term, Op) and term.name == "mul" and all(map(expr.loads, term.args))):
        return False
    left, right = (set(expr.symbols(factor)) for factor in term.args)
    is_shared = not (left ^ right).isdisjoint(stage.axes)
    return is_shared and not (left & right).isdisjoint(stage.reduce_axes)


def _terms(stage: Stage) -> Dim:
    return ix.product(axis.extent for axis in (*stage.axes, *stage.reduce_axes))


def _is_limited(part: Nest | Sweep) -> bool:
    """Return whether a mask may narrow some loop of a schedule."""
    return isinstance(part, Sweep) and (part.limit is not None or any(map(_is_limited, part.body)))


def _is_guarded(stage: Stage) -> bool:
    """Return whether some terms of a sum may be left out by their position, as padding is."""
    return any(isinstance(e, expr.Guard) for e in expr.nodes(*_reductions([stage])))


def _only_moves(stage: AnyStage) -> bool:
    if isinstance(stage, Stage):
        return _is_picked(stage.value)
    stores = (each for each in loops.statements(stage.body) if isinstance(each, loops.Store))
    return all(store.combine is None and _is_picked(store.value) for store in stores)


def _is_picked(value: Expr) -> bool:
    if isinstance(value, Op) and value.name == "select":
        return all(map(_is_picked, value.args[1:]))
    return isinstance(value, Load | Const)

"""This module chooses the axis of a stencil's vectors, and rewrites the stencil to suit it."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Load, Reduce
from tilewright.ir.index import Axis
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import is_constant, stride_of
from tilewright.schedule.builder import define, innermost, swapped
from tilewright.schedule.cpu.transposes import reordered
from tilewright.schedule.knobs import typical_points

# These costs, in operations on one vector, were found by measurement.
_TRANSPOSING = 5  # to copy a vector into another order
_PASS = 2  # to store a vector of partial results, and for the loops around that
_UNALIGNED = 1.25  # to load a vector that moves by one lane from tap to tap
_SHUFFLED = 8  # a vector of up to this stride costs as much as its stride; others, a load a lane
_LONG_WINDOW = 24  # from so many taps on, a window along one dimension is taken in two steps
_MARGIN = 0.85  # an axis other than that of the stores must cost less by this factor


def activations(stage: Stage) -> list[Load]:
    """Return the loads in a stage's reduction that are no weights, the largest first."""
    assert stage.reduction is not None
    loads = (e for e in expr.loads(stage.reduction.body) if not is_constant(e))
    return sorted(loads, key=lambda load: -typical(ix.product(load.buffer.shape)))


def taps_along(stage: Stage, axis: Axis) -> list[Axis]:
    """Return the reduction axes whose window moves with an axis, as `k` does in `x[2 * i + k]`."""
    moving = (i for load in activations(stage) for i in load.indices if ix.stride(i, axis))
    used = ix.leaves(*moving)
    return [tap for tap in stage.reduce_axes if tap in used]


def halo(stage: Stage, axis: Axis) -> int:
    """Return how many further outputs along an axis read the inputs of the first."""
    indices = (i for load in activations(stage) for i in load.indices if ix.stride(i, axis))
    ends = {tap: tap.extent - 1 for tap in stage.reduce_axes}

    def spanned(index: ix.Dim) -> int:
        reach = ix.total((ix.stride(index, tap) or 0) * end for tap, end in ends.items())
        return abs(typical(reach)) // max(abs(typical(ix.stride(index, axis) or 1)), 1)

    return max(map(spanned, indices), default=0)


def source_order(stage: Stage) -> list[Axis]:
    """Return a stage's axes as its main input has them in memory, the outermost first."""
    indices = next((load.indices for load in activations(stage)), ())

    def place(axis: Axis) -> tuple[int, int]:
        d = max((d for d, index in enumerate(indices) if axis in ix.leaves(index)), default=-1)
        return d, -abs(typical(ix.stride(indices[d], axis) or 0)) if indices else 0

    return sorted(stage.axes, key=place)


def vector_costs(stage: Stage, lanes: int) -> dict[Axis, float]:
    """Estimate, for each axis, the cost of a stencil with its vectors along that axis."""
    stored, loads = innermost(stage), activations(stage)
    if stored is None or any(load.checked_values for load in stage.loads):
        return dict.fromkeys(filter(None, [stored]), 1)

    def cost(axis: Axis) -> float:
        reading = sum(min(_load_costs(stage, load, axis, lanes)) for load in loads)
        if axis is stored:
            return reading * _MARGIN
        return reading + _TRANSPOSING / _filled(stored, lanes // 2)

    return {axis: cost(axis) for axis in stage.axes}


def _filled(axis: Axis, lanes: int) -> float:
    """Return the share of lanes that are used by vectors along an axis."""
    size = max(typical(axis.extent), 1)
    return size / (size + -size % lanes)


def _load_costs(stage: Stage, load: Load, vector: Axis, lanes: int) -> tuple[float, float]:
    """Estimate a load's cost for each vector of results: in place, and from a reordered copy."""
    terms = min(typical_points(stage.reduce_axes), _separated_terms(stage))

    def taps(stride: ix.Dim | None) -> float:
        step = 1 if stride is None else abs(typical(stride))  # lanes repeat, as in narrow groups
        each = max(step, 0.5) if step <= _SHUFFLED else lanes
        return terms * each * _UNALIGNED ** (halo(stage, vector) > 0) / _filled(vector, lanes)

    dims = _dimensions(load, vector)
    is_last = all(n == 1 for n in load.buffer.shape[dims[0] + 1 :]) if dims else True
    stride = stride_of(load, vector)
    in_place = taps(stride if is_last or stride is not None else lanes)
    if is_last or len(dims) > 1:
        return in_place, in_place
    size = typical(ix.product(load.buffer.shape)) / max(typical_points(stage.axes), 1)
    return in_place, taps(ix.stride(load.indices[dims[0]], vector)) + _TRANSPOSING * size


def _dimensions(load: Load, axis: Axis) -> list[int]:
    return [d for d, index in enumerate(load.indices) if axis in ix.leaves(index)]


def with_reordered_inputs(
    stage: Stage, producers: Sequence[Stage], vector: Axis, lanes: int
) -> list[Stage]:
    """Return a copy of each input that is better read with `vector` last, and then the stencil."""
    copies = []
    for load in activations(stage):
        in_place, copied = _load_costs(stage, load, vector, lanes)
        if copied < in_place and not load.checked_values:
            copy, stage = reordered(stage, load, _dimensions(load, vector)[0], producers)
            copies.append(copy)
    return [*copies, stage]


def _sliding_taps(stage: Stage) -> dict[Axis, tuple[int, Axis]]:
    """Return the dimension and the axis of each tap, if every term is a function of one element."""
    assert stage.reduction is not None
    loads, nodes = expr.loads(stage.reduction.body), expr.nodes(stage.reduction.body)
    if len(loads) != 1 or any(isinstance(e, expr.Guard | expr.IndexValue) for e in nodes):
        return {}
    found = {}
    for d, index in enumerate(loads[0].indices):
        used = [leaf for leaf in ix.leaves(index) if isinstance(leaf, Axis)]
        used.sort(key=lambda axis: axis in stage.axes)
        is_window = [axis in stage.axes for axis in used] == [False, True]
        if is_window and all(_dimensions(loads[0], axis) == [d] for axis in used):
            found[used[0]] = d, used[1]
    return found if len(found) == len(stage.reduce_axes) else {}


def _separable_taps(stage: Stage) -> dict[Axis, tuple[int, Axis]]:
    return _sliding_taps(stage) if len(stage.reduce_axes) > 1 else {}


def _separated_terms(stage: Stage) -> float:
    """Estimate the terms for each result, if the window is taken one dimension at a time."""
    terms, results = 0.0, 1.0
    for tap, (d, axis) in reversed(_separable_taps(stage).items()):
        terms += results * (typical(tap.extent) + _PASS * (terms > 0))
        results *= typical(activations(stage)[0].buffer.shape[d]) / max(typical(axis.extent), 1)
    return terms or typical_points(stage.reduce_axes)


def is_separable(stage: Stage) -> bool:
    return bool(_separable_taps(stage))


def gains_by_separation(stage: Stage, vector: Axis) -> bool:
    """Return whether a pass for each dimension beats one pass. It also spares most shuffles."""
    terms = typical_points(stage.reduce_axes)
    if taps_along(stage, vector):
        return sum(typical(tap.extent) for tap in stage.reduce_axes) + _PASS < terms
    return _separated_terms(stage) + _PASS < terms


def separated(stage: Stage) -> list[Stage]:
    """Return a stage for each dimension of a separable window, the outermost first."""
    if not (taps := _separable_taps(stage)):
        return [stage]
    total, (tap, (d, axis)) = stage.reduction, next(iter(taps.items()))
    assert total is not None
    (load,), own = expr.loads(total.body), Axis(axis.name, axis.extent)
    at = list(te.grid(load.buffer.shape)[1])
    at[d] = own
    source = load.buffer[[*at[:d], ix.substitute(load.indices[d], {axis: own}), *at[d + 1 :]]]
    value = Reduce(total.combine, (tap,), expr.swap(total.body, load, source))
    first = define("partial", [i for i in at if isinstance(i, Axis)], value, at_run_time=True)
    read = [axis if n == d else load.indices[n] for n, i in enumerate(at) if isinstance(i, Axis)]
    rest = tuple(other for other in total.axes if other is not tap)
    following = swapped(stage, total, replace(total, axes=rest, body=first.buffer[read]))
    return [first, *separated(following)]


def in_two_steps(stage: Stage) -> list[Stage]:
    """Split a long window along one dimension: first take short runs, and then a few of those.

    The runs of a maximum or a minimum may overlap, and those of a sum must divide the window.
    """
    total, taps = stage.reduction, _sliding_taps(stage)
    if len(taps) != 1 or total is None:
        return [stage]
    ((tap, (d, axis)),), (load,) = taps.items(), expr.loads(total.body)
    size, stride, dilation = tap.extent, *(ix.stride(load.indices[d], a) for a in (axis, tap))
    if not (isinstance(size, int) and isinstance(stride, int) and dilation == 1):
        return [stage]

    def run(count: int) -> int:
        return size - (count - 1) * (size // count)

    def cost(count: int) -> int:
        return abs(stride) * (run(count) + _PASS) + count

    may_overlap = total.combine in ("max", "min")
    counts = [n for n in range(2, size // 2) if may_overlap or size % n == 0]
    if size < _LONG_WINDOW or not counts or 2 * cost(count := min(counts, key=cost)) > size:
        return [stage]
    shape = list(load.buffer.shape)
    shape[d] = ix.maximum(shape[d] - run(count) + 1, 0)
    at, near, far = te.grid(shape)[1], te.axis(run(count)), te.axis(count)
    source = load.buffer[[*at[:d], at[d] + near, *at[d + 1 :]]]
    value = Reduce(total.combine, (near,), expr.swap(total.body, load, source))
    runs = define("runs", [i for i in at if isinstance(i, Axis)], value, at_run_time=True)
    read = (ix.substitute(i, {tap: far * (size // count)}) for i in load.indices)
    body = runs.buffer[[i for i, own in zip(read, at, strict=True) if isinstance(own, Axis)]]
    return [runs, swapped(stage, total, replace(total, axes=(far,), body=body))]

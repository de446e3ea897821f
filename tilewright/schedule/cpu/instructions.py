"""This module says which matrix instructions can take a contraction, and what each would cost.

A plane is an array in an instruction's element type, and an operand is the sum of its planes. Most
operands need one plane. Floats that are more precise than bfloat16 need two, a high and a low part.
"""

import math
from collections.abc import Mapping, Sequence

from tilewright.base.dtypes import BYTES
from tilewright.ir.expr import Expr, unwidened
from tilewright.ir.headroom import has_headroom
from tilewright.ir.matrix import INSTRUCTIONS, Instruction
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction, contraction, is_constant
from tilewright.ir.types import is_float
from tilewright.schedule.builder import sum_of_products
from tilewright.schedule.knobs import ALGORITHM, DIRECT, Space

# The cycles for one vector of terms, or of packing. These estimates only rank the options.
_FLOAT_TERM, _INTEGER_TERM, _PACKING = 0.5, 1.5, 1.5
_SLOWEST_OFFER = 2.5  # an instruction is offered up to this multiple of the default's cost


def planes(operand: Expr, dtype: str) -> int:
    """Return how many planes of some element type hold an operand, or 0 if none do."""
    own = unwidened(operand).dtype
    if own == dtype or (own in BYTES and dtype not in BYTES):
        return 1
    return 2 if dtype == "bfloat16" and own in ("float16", "float32") else 0


def changes_sign(form: Contraction, instruction: Instruction) -> bool:
    """Return whether the left bytes must be offset by 128, and the sums corrected for that."""
    return {unwidened(form.left).dtype, instruction.left} == set(BYTES) and is_constant(form.right)


def plane_counts(form: Contraction, instruction: Instruction) -> tuple[int, int]:
    left = changes_sign(form, instruction) or planes(form.left, instruction.left)
    return int(left), planes(form.right, instruction.right)


def terms(form: Contraction, instruction: Instruction) -> int:
    """Return how many products of planes replace one product. Low times low is usually left out.

    Operands in float16 keep that product, or else one result in fifty would round the other way.
    """
    left, right = plane_counts(form, instruction)
    are_halves = {unwidened(form.left).dtype, unwidened(form.right).dtype} == {"float16"}
    return left * right if are_halves else left + right - 1


def is_exact(algorithm: str) -> bool:
    """Return whether an algorithm rounds as the definition does, so that strict math admits it."""
    return algorithm == DIRECT or (algorithm in INSTRUCTIONS and INSTRUCTIONS[algorithm].is_exact)


def takes(instruction: Instruction, stage: Stage, space: Space, exact: bool) -> bool:
    """Return whether an instruction may compute a stage. `exact` rules out split operands."""
    form = sum_of_products(stage) if instruction.feature_of(space.target) else None
    if form is None or form.left.dtype != instruction.total or instruction.is_for_codes:
        return False
    if instruction.needs_headroom and not has_headroom(stage, instruction.words):
        return False
    counts = plane_counts(form, instruction)
    if not all(counts) or any(axis.extent == 0 for axis in stage.reduce_axes):
        return False
    outruns_fma = _outruns_fma(instruction, form, space)
    may_round = not space.settings.is_strict and (counts == (1, 1) or (outruns_fma and not exact))
    return instruction.is_exact or may_round


def instruction_costs(stages: Sequence[Stage], space: Space, exact: bool) -> dict[str, float]:
    """Return the time that each instruction would take, as a fraction of the direct method's."""
    products = {stage: form for stage in stages if (form := contraction(stage))}
    direct = sum(_cycles(*each, None, space) for each in products.items())
    costs = {}
    for name, row in INSTRUCTIONS.items():
        if taken := [stage for stage in products if takes(row, stage, space, exact)]:
            each = (_cycles(s, f, row if s in taken else None, space) for s, f in products.items())
            costs[name] = sum(each) / direct
    return costs


def usual_instruction(stage: Stage, space: Space, exact: bool) -> Instruction | None:
    """Return the fastest proven one-row instruction that takes a product without splitting it."""
    form = contraction(stage)
    assert form is not None
    plain = (row for row in INSTRUCTIONS.values() if row.is_proven and row.rows == 1)
    usable = (r for r in plain if takes(r, stage, space, exact) and terms(form, r) == 1)
    useful = (row for row in usable if row.is_exact or _outruns_fma(row, form, space))
    return max(useful, key=lambda row: row.rate_on(space.target), default=None)


def choose_algorithm(space: Space, costs: Mapping[str, float], shunned: Sequence[str] = ()) -> str:
    """Choose an algorithm, by default the cheapest that is proven and not `shunned`."""
    costs = {DIRECT: 1.0, **costs}
    ranked = sorted(costs, key=costs.__getitem__)
    proven = (name for name in ranked if name not in INSTRUCTIONS or INSTRUCTIONS[name].is_proven)
    default = next(name for name in proven if name not in shunned)
    slowest = _SLOWEST_OFFER * costs[default]
    offered = [name for name in ranked if name not in INSTRUCTIONS or costs[name] <= slowest]
    return space.choose(ALGORITHM, offered, default)


def _outruns_fma(instruction: Instruction, form: Contraction, space: Space) -> bool:
    return instruction.rate_on(space.target) / terms(form, instruction) > space.target.fma_rate


def _cycles(
    stage: Stage, form: Contraction, instruction: Instruction | None, space: Space
) -> float:
    """Estimate the cycles of a product, with its padding and its packing at run time."""
    size = {axis: max(typical(axis.extent), 1) for axis in (*stage.axes, *stage.reduce_axes)}
    *taps, depth = (size[axis] for axis in stage.reduce_axes)
    rows, columns = math.prod(size[axis] for axis in form.rows), size[form.column]
    batch, lanes = math.prod(size[axis] for axis in form.batch), space.float_lanes
    if instruction is None:
        each = _FLOAT_TERM if is_float(form.right.dtype) else _INTEGER_TERM
        return batch * rows * math.prod(taps) * depth * -(-columns // lanes) * each
    units = instruction.rows, instruction.depth, instruction.columns
    padded = math.prod(n + -n % unit for n, unit in zip((rows, depth, columns), units, strict=True))
    left, right = plane_counts(form, instruction)
    packed = depth * (rows * left + columns * right * (not is_constant(form.right)))
    products = math.prod(taps) * padded * terms(form, instruction)
    return batch * (products / instruction.rate_on(space.target) + packed / lanes * _PACKING)

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.ir import index as ix
from tilewright.ir.index import Axis, Symbol

SYMBOLS = Symbol("a", 0, 11), Symbol("b", -5, 6), Symbol("c", 1, 4)
STEPS = {
    "+": lambda x, y, n, c: x + y,
    "-": lambda x, y, n, c: x - y * n,
    "*": lambda x, y, n, c: x * y,
    "//": lambda x, y, n, c: (x + n) // n,
    "%": lambda x, y, n, c: (x * 2 + y) % n,
    "// c": lambda x, y, n, c: x // c,
    "min": lambda x, y, n, c: ix.minimum(x, y + n),
    "max": lambda x, y, n, c: ix.maximum(x, y),
}
programs = st.lists(
    st.tuples(
        st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9), st.integers(1, 12)
    ),
    max_size=7,
)


def run(program, values):
    values = list(values)
    for step, first, second, n in program:
        values.append(
            STEPS[step](
                values[-1 - first % len(values)], values[second % len(values)], n, values[2]
            )
        )
    return values[-1], values[-1] // values[2], values[-1] % values[2]


@settings(max_examples=400)
@given(programs, st.tuples(*(st.integers(s.low, s.high) for s in SYMBOLS)))
def test_simplifying_keeps_the_value_within_its_bounds(program, numbers):
    values = dict(zip(SYMBOLS, numbers, strict=True))
    for symbolic, expected in zip(run(program, SYMBOLS), run(program, numbers), strict=True):
        assert ix.evaluate(symbolic, values) == ix.substitute(symbolic, values) == expected
        assert ix.lower(symbolic) <= expected <= ix.upper(symbolic)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_flatten_undoes_unflatten_without_a_trace(shape):
    offset = Axis("i", math.prod(shape)) if math.prod(shape) > 1 else 0
    assert ix.flatten(ix.unflatten(offset, shape), shape) == offset


def test_division_by_a_free_dimension_vanishes():
    batch, length = Symbol("batch", 1, 8), Symbol("length", 1, 512)
    item, token = Axis("item", batch), Axis("token", length)
    assert ix.unflatten(item * length + token, (batch, length)) == (item, token)
    assert (batch * length * 384) // (length * 32) == batch * 12


def test_a_reshape_of_free_dimensions_keeps_its_offset_whatever_the_axes_become():
    n, d, h, w = (Symbol(name, 1, 99) for name in "ndhw")
    for new, old in [
        ((64 * h * w,), (1, 64, h, w)),
        ((n, 64, d * h * w), (n, 64, d, h, w)),
        ((n, 3 * h * w, 85), (n, 3, 85, h, w)),
    ]:
        axes = [Axis("i", extent) for extent in new]
        counters = {axis: Symbol("counter", 0, 1 << 40) for axis in axes}
        indices = [ix.substitute(i, counters) for i in ix.unflatten(ix.flatten(axes, new), old)]
        assert ix.flatten(indices, old) == ix.flatten(list(counters.values()), new)


def test_equal_expressions_print_alike():
    a, b, _ = SYMBOLS
    assert repr(b + 4 * a - 1) == repr(-1 + a * 4 + b) == "4*a + b - 1"

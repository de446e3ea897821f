"""The elementary functions, against the C library's in long doubles."""

import itertools
import math
import re
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.base.target import host
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.listing import listing
from tilewright.ir import BlockBuilder, TensorType, Var, te
from tilewright.ir.expr import TRANSCENDENTAL
from tilewright.ir.scalar import convert
from tilewright.options.settings import Settings

FLOATS = ["float32", "float64"]
UNARY = sorted(TRANSCENDENTAL - {"atan2", "pow", "decay", "sqrt"})
SHORT_IN_FLOAT32 = {"exp", "log", "erf", "tanh", "sin", "cos"}  # test_arithmetic.py has those
COUNT = 1500
# The references are rounded themselves where a long double is only a double.
ALLOWED = 2 if np.finfo(np.longdouble).nmant > 52 else 3


@pytest.fixture(params=["host", "x86-64"][: 2 if host().arch == "x86_64" else 1])
def target(request, unchecked):
    """The second target has no fused multiply-add, and no instruction that rounds."""
    return request.param


def module_of(function, *arrays):
    def mapped(*xs):
        return te.compute(xs[0].shape, lambda i: function(*(x[i] for x in xs)))

    builder = BlockBuilder()
    params = [Var(f"x{n}", TensorType(x.shape, x.dtype.name)) for n, x in enumerate(arrays)]
    with builder.function("main", params):
        builder.output(builder.emit_te(mapped, *params))
    return builder.module()


def computed(function, *arrays, target="host"):
    return tw.build(module_of(function, *arrays), target=target, threads=1)(*arrays)[0]


def applied(name, *arrays, target="host"):
    return computed(lambda *xs: te.apply(name, *xs), *arrays, target=target)


def exact(name, *arrays):
    if name == "erf":
        return np.vectorize(math.erf)(*arrays).astype(np.longdouble)
    with np.errstate(all="ignore"):
        return getattr(np, name)(*(x.astype(np.longdouble) for x in arrays))


def units_off(found, wanted):
    """Returns the error in the last place. Zeros, infinities and NaN must be the same."""
    with np.errstate(all="ignore"):
        rounded = wanted.astype(found.dtype)
        usual = np.isfinite(rounded) & (wanted != 0)
        np.testing.assert_array_equal(found[~usual], rounded[~usual])
        signed = ~np.isnan(rounded)
        np.testing.assert_array_equal(np.signbit(found[signed]), np.signbit(rounded[signed]))
        return np.where(usual, abs(found - wanted) / np.spacing(abs(rounded)), 0).max()


def edges(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1 - limits.epsneg, 1, 1 + limits.eps]
    sizes += [2, 2.5, 3, 2 / limits.eps - 1, 2 / limits.eps, limits.max, np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes)], dtype)


def any_floats(rng, dtype):
    """Draws bit patterns, which are floats of every size."""
    x = np.frombuffer(rng.bytes(COUNT * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(x), 0, x)


def arguments(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    small = np.exp(rng.uniform(np.log(limits.eps) - 5, 0, COUNT))
    overflow, underflow = np.log(limits.max), -np.log(limits.smallest_subnormal)
    ranges = (0, 1), (0, 2), (0, 8), (0, 50), (overflow - 2, underflow + 2)
    angles = np.exp2(rng.uniform(0, 47, COUNT))
    quarters = angles.round() * np.acos(np.longdouble(0))
    parts = [small, 1 - small, 1 + small, angles, quarters]
    parts += [*(rng.uniform(*r, COUNT) for r in ranges)]
    x = np.concatenate(parts).astype(dtype)
    return np.concatenate([x, -x, any_floats(rng, dtype), edges(dtype)])


def pairs(dtype, *more):
    rng = np.random.default_rng(0)
    every_edge = np.transpose(list(itertools.product(edges(dtype), repeat=2)))
    anything = any_floats(rng, dtype), any_floats(rng, dtype)
    with np.errstate(over="ignore"):
        parts = every_edge, anything, rng.normal(0, 3, (2, COUNT)), *more
        return np.concatenate(parts, axis=1).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_function_is_within_two_units_in_the_last_place(dtype, target):
    x = arguments(dtype)
    for name in UNARY:
        if dtype == "float64" or name not in SHORT_IN_FLOAT32:
            assert units_off(applied(name, x, target=target), exact(name, x)) <= ALLOWED, name
    y, x = pairs(dtype)
    assert units_off(applied("atan2", y, x, target=target), exact("atan2", y, x)) <= ALLOWED


def test_an_angle_that_is_nearest_to_a_zero_or_a_pole_loses_no_digits(target):
    """Continued fractions find such doubles. The C library, which takes larger ones, loses some."""
    half_pi = Fraction("1.5707963267948966192313216916397514420985846996875529")
    is_fused = target == "host" and not {"fma", "neon"}.isdisjoint(host().features)
    units = {2**power: Fraction(2) ** (power - 53) for power in range(1, 46 if is_fused else 24)}
    counts = [(half_pi / u).limit_denominator(size * 5 // 8).numerator for size, u in units.items()]
    x = np.multiply(counts, list(units.values())).astype(float)
    for name in "sin", "cos", "tan":
        assert units_off(applied(name, x, target=target), exact(name, x)) <= ALLOWED


def power_pairs(dtype):
    """Returns bases and exponents whose powers span the whole range of the type."""
    rng, limits = np.random.default_rng(1), np.finfo(dtype)
    spreads = limits.eps * 100, 0.01, 0.4, 3, 20
    bases = np.exp(np.concatenate([rng.uniform(-s, s, COUNT) for s in spreads]))
    logs = rng.uniform(-1.1, 1.1, bases.size) * np.log(limits.max)
    exponents = logs / np.maximum(abs(np.log(bases)), limits.eps)
    return pairs(dtype, (bases, exponents), (-bases, exponents.round()))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_power_is_accurate_and_is_exact_if_a_float_holds_it(dtype, target):
    whole = [(b, k) for b in range(-3000, 3000) for k in range(54 if abs(b) < 99 else 9)]
    whole = [(b, k, b**k) for b, k in whole if abs(b**k) < 2 << np.finfo(dtype).nmant]
    whole += [(b * b, 0.5, b) for b in range(3000)] + [(2, k, 2.0**k) for k in range(-149, 128)]
    *operands, powers = np.array(whole, dtype).T
    x, y = np.concatenate([operands, power_pairs(dtype)], axis=1)
    found = applied("pow", x, y, target=target)
    np.testing.assert_array_equal(found[: len(whole)], powers)
    assert units_off(found, exact("pow", x, y)) <= ALLOWED


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("k", [-2.5, -1, -0.5, 0, 0.5, 0.75, 1.5, 3, 63])
def test_a_constant_power_has_the_special_cases_of_any_other(dtype, k):
    x = arguments(dtype)
    found = computed(lambda x: te.apply("pow", x, k), x)
    assert units_off(found, exact("pow", x, np.array(k, dtype))) <= ALLOWED


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_remainder_is_exact(dtype, target):
    rng = np.random.default_rng(2)
    divisors = rng.normal(0, 1, 4 * COUNT).astype(dtype)
    multiples = divisors * np.exp2(rng.uniform(0, 60, divisors.size)).round()
    x, y = pairs(dtype, (multiples, divisors))
    assert units_off(applied("rem", x, y, target=target), exact("fmod", x, y)) == 0


@pytest.mark.parametrize("dtype", FLOATS)
def test_roundings_and_casts_to_integers_are_exact(dtype, target):
    x = np.concatenate([arguments(dtype), np.arange(-300, 300, 0.5, dtype)])
    for name, function in ("floor", "floor"), ("ceil", "ceil"), ("round", "rint"):
        assert units_off(applied(name, x, target=target), exact(function, x)) == 0
    for whole in "int8", "uint16", "int32", "uint32", "int64":
        found = computed(partial(te.cast, dtype=whole), x, target=target)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(found, convert(x, np.dtype(whole)))


def test_a_long_chain_of_functions_compiles():
    net, wanted = Net(), np.linspace(-1, 1, 5)
    x, chain = wanted, net.input(5, dtype="float64")
    for _ in range(40):
        wanted, chain = np.exp(-wanted), net.Exp(net.Neg(chain))
    np.testing.assert_allclose(tw.build(tw.from_onnx(net.model(chain)))(x)[0], wanted, 1e-15)


@pytest.mark.parametrize("cpu", ["x86-64", "neoverse-n1"])
def test_the_c_library_is_called_only_in_loops_for_rare_arguments(cpu, unchecked):
    def everything(x, y):
        binary = (te.apply(name, x, y) for name in ("pow", "atan2", "rem"))
        return sum(te.apply(name, x) for name in (*UNARY, "round")) + sum(binary)

    module = module_of(everything, *np.ones((2, 2)))
    text = listing(Compilation(module, Settings.of(cpu, 1)), "asm", None, None)
    called = re.findall(r"\s(?:callq|bl)\s+_?(?!tw_|cpu_|clock_|_)(\w+)", text)
    assert sorted(called) == ["cos", "fmod", "sin", "tan"]

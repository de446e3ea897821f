"""This module emits the operations of `ir.scalar` as LLVM instructions, on scalars or vectors."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright.codegen.text import Function, Value, llvm_type
from tilewright.ir.types import is_float, itemsize

_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER = ("add", "sub", "mul", "and", "or", "xor")
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs", "round": "roundeven"}
_INTRINSICS["exp2"] = "nvvm.ex2.approx.ftz"  # only a GPU's schedules use it
_ROUNDINGS = ("floor", "ceil", "round")


class Arithmetic:
    def __init__(self, code: Function) -> None:
        self.code = code

    def widen(self, value: Value, lanes: int) -> Value:
        """Return the value with a scalar broadcast to every lane."""
        if value.lanes == lanes:
            return value
        wide = Value(value.name, value.dtype, lanes)
        if value.number is not None:
            return wide.named(f"splat ({value})")
        first = self.code.pure(f"insertelement {wide.type} poison, {value}, i64 0")
        return self.code.once((first,), lambda: self.shuffle(wide.named(first), [0] * lanes))

    def shuffle(self, value: Value, picks: list[int]) -> Value:
        """Return the lanes that `picks` numbers. A number past the last lane gives zero."""
        order = Value.vector(tuple(picks), "int32")
        name = self.code.pure(f"shufflevector {value}, {value.type} zeroinitializer, {order}")
        return Value(name, value.dtype, len(picks))

    def lane(self, value: Value, lane: int | str) -> Value:
        if not value.lanes:
            return value
        return Value(self.code.pure(f"extractelement {value}, i64 {lane}"), value.dtype)

    def gather(self, scalars: list[Value], lanes: int) -> Value:
        wide = Value("zeroinitializer", scalars[0].dtype, lanes)
        for n, scalar in enumerate(scalars):
            wide = wide.named(self.code.pure(f"insertelement {wide}, {scalar}, i64 {n}"))
        return wide

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        lanes = max(condition.lanes, then.lanes, otherwise.lanes)
        args = ", ".join(str(self.widen(v, lanes)) for v in (condition, then, otherwise))
        return Value(self.code.pure(f"select {args}"), then.dtype, lanes)

    def instruction(self, name: str, a: Value, b: Value) -> Value:
        lanes = max(a.lanes, b.lanes)
        result = self.code.pure(f"{name} {self.widen(a, lanes)}, {self.widen(b, lanes).name}")
        return Value(result, "bool" if "cmp " in name else a.dtype, lanes)

    def intrinsic(self, name: str, *args: Value) -> Value:
        lanes = max(arg.lanes for arg in args)
        wide = [self.widen(arg, lanes) for arg in args]
        result = self.code.call(wide[0].type, f"llvm.{name}.{wide[0].suffix}", *wide)
        return wide[0].named(result)

    def apply(self, name: str, *args: Value) -> Value:
        return self._float(name, *args) if is_float(args[0].dtype) else self._integer(name, *args)

    def any(self, mask: Value) -> Value:
        return self._fold("or", mask)

    def all(self, mask: Value) -> Value:
        return self._fold("and", mask)

    def _fold(self, combine: str, mask: Value) -> Value:
        name = f"llvm.vector.reduce.{combine}.{mask.suffix}"
        return Value(self.code.call("i1", name, mask), "bool") if mask.lanes else mask

    def across_lanes(self, combine: str, value: Value) -> Value:
        is_extreme = combine in ("max", "min") and is_float(value.dtype)
        if not (is_extreme and value.lanes > 2 and self.code.module.target.arch != "aarch64"):
            return self._in_halves(partial(self.apply, combine), value)
        # One test of the whole vector for NaN is cheaper than a test at each step.
        has_nan = self.any(self.apply("isnan", value))
        extreme = self._in_halves(partial(self._picked, combine), value)
        return self.select(has_nan, Value.of(math.nan, value.dtype), extreme)

    def _in_halves(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        while value.lanes > 1:
            half = value.lanes // 2
            halves = (self.shuffle(value, [*range(start, start + half)]) for start in (0, half))
            value = combine(*halves)
        return self.lane(value, 0)

    def exchange(self, value: Value, mask: int) -> Value:
        """Return the value of the warp's thread whose number differs in the bits of `mask`."""
        name = f"llvm.nvvm.shfl.sync.bfly.{value.suffix}"
        args = "i32 -1", value, f"i32 {mask}", "i32 31"
        return value.named(self.code.call(value.type, name, *args, pure=False))

    def convert(self, instruction: str, value: Value, dtype: str) -> Value:
        name = self.code.pure(f"{instruction} {value} to {llvm_type(dtype, value.lanes)}")
        return Value(name, dtype, value.lanes)

    def bitcast(self, value: Value, dtype: str, lanes: int) -> Value:
        """Return the same bits as another number of lanes of another type."""
        return Value(self.code.pure(f"bitcast {value} to {llvm_type(dtype, lanes)}"), dtype, lanes)

    def cast(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        old, result = value.dtype, value._replace(dtype=dtype)
        if dtype == "bool":
            test = "fcmp une" if is_float(old) else "icmp ne"
            return self.instruction(test, value, Value.of(0, old))
        if "float16" in (old, dtype):
            return self._convert_half(value, dtype)
        if is_float(old) and is_float(dtype):
            return self.convert("fpext" if dtype == "float64" else "fptrunc", value, dtype)
        if is_float(dtype):
            return self.convert(f"{_sign(old)}itofp", value, dtype)
        if is_float(old):
            return self._saturate(value, dtype)
        if old == "bool" or itemsize(old) < itemsize(dtype):
            return self.convert("sext" if _sign(old) == "s" else "zext", value, dtype)
        return self.convert("trunc", value, dtype) if itemsize(old) > itemsize(dtype) else result

    def _convert_half(self, x: Value, dtype: str) -> Value:
        """Convert between float16 and float32, on a CPU that has instructions for it."""
        half, result = f"<{x.lanes} x half>" if x.lanes else "half", Value("", dtype, x.lanes)
        first, second = ("fptrunc", "bitcast") if dtype == "float16" else ("bitcast", "fpext")
        between = self.code.pure(f"{first} {x} to {half}")
        return result.named(self.code.pure(f"{second} {half} {between} to {result.type}"))

    def _saturate(self, x: Value, dtype: str) -> Value:
        """Cast a float to an integer with saturation. LLVM's intrinsic goes lane by lane on x86."""
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        if itemsize(dtype) < itemsize(x.dtype):  # the float holds both limits
            least, zero = Value.of(low, x.dtype), Value.of(0, x.dtype)
            number = self.select(self.apply("isnan", x), zero, x) if low else x
            above = self.select(self.apply("lt", least, number), number, least)
            within = self.apply("min", above, Value.of(high, x.dtype))
            whole = "uint32" if dtype == "uint32" else "int32"
            return self.cast(self.convert(f"fpto{_sign(whole)}i", within, whole), dtype)
        if x.lanes and dtype == "int64" and self._lacks("avx512dq"):  # only int32 is in vectors
            is_large = self.instruction("fcmp uge", self.apply("abs", x), Value.of(2**31, x.dtype))
            small = self.cast(self.convert("fptosi", x, "int32"), dtype)
            return self.seldom(partial(self._saturate_by_tests, x, dtype), is_large, small)
        return self._saturate_by_tests(x, dtype)

    def _saturate_by_tests(self, x: Value, dtype: str) -> Value:
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        result = self.convert(f"fpto{_sign(dtype)}i", x, dtype)
        for test, bound, limit in (("oge", high + 1, high), ("ole", low, low), ("uno", 0, 0)):
            beyond = self.instruction(f"fcmp {test}", x, Value.of(float(bound), x.dtype))
            result = self.select(beyond, Value.of(limit, dtype), result)
        return result

    def _float(self, name: str, *args: Value) -> Value:
        a, b = args[0], args[-1]
        if name in _FLOAT:
            return self.instruction(_FLOAT[name], a, b)
        if name in ("lt", "le", "eq", "isnan"):
            return self.instruction("fcmp uno" if name == "isnan" else f"fcmp o{name}", a, b)
        if name in ("max", "min", "peak"):
            return self._extreme(name, a, b)
        if name == "neg":
            return a.named(self.code.pure(f"fneg {a}"))
        if name in _ROUNDINGS and self._lacks("sse4.1"):
            return self._round_by_adding(name, a)
        return self.intrinsic(_INTRINSICS.get(name, name), *args)

    def _lacks(self, feature: str) -> bool:
        """Return whether the target is an x86 CPU without a feature."""
        target = self.code.module.target
        return target.arch == "x86_64" and feature not in target.features

    def _round_by_adding(self, name: str, x: Value) -> Value:
        """Round without an instruction for it, where LLVM would call the C library."""
        large = Value.of(2.0 ** np.finfo(x.dtype).nmant, x.dtype)  # from here on, all are whole
        rounder = self.intrinsic("copysign", large, x)
        whole = self.apply("sub", self.apply("add", x, rounder), rounder)
        if name != "round":
            step, pair = ("sub", (x, whole)) if name == "floor" else ("add", (whole, x))
            whole = self.apply(step, whole, self.cast(self.apply("lt", *pair), x.dtype))
        is_small = self.apply("lt", self.apply("abs", x), large)
        return self.select(is_small, self.intrinsic("copysign", whole, x), x)

    def seldom(
        self, rare: Callable[..., Value], condition: Value, usual: Value, *args: Value
    ) -> Value:
        """Select `rare(*args)` or `usual`. The first is computed only if some lane needs it."""
        # Spare lanes may be undefined, which a branch's condition must not be.
        condition = condition.named(self.code.pure(f"freeze {condition}"))
        slot = self.code.alloca(usual.type)
        self.code.do(f"store {usual}, ptr {slot}")
        with self.code.when(self.any(condition).name):
            self.code.do(f"store {self.select(condition, rare(*args), usual)}, ptr {slot}")
        return usual.named(self.code.fresh(f"load {usual.type}, ptr {slot}"))

    def from_library(self, name: str, *args: Value) -> Value:
        """Call the C library in a loop over the lanes. The calls stay off the fast path."""
        code, lanes, scalar = self.code, max(arg.lanes for arg in args), Value("", args[0].dtype)
        function = ("fmod" if name == "rem" else name) + "f" * (scalar.dtype == "float32")
        whole = Value("", scalar.dtype, lanes)
        slot = code.alloca(whole.type)
        with code.count("0", str(lanes or 1), enters=True) as lane:
            own = (self.lane(arg, lane) for arg in args)
            result = code.call(scalar.type, function, *own, pure=False, attributes=" cold")
            code.do(f"store {scalar.named(result)}, ptr {code.element(slot, scalar.type, lane)}")
        return whole.named(code.fresh(f"load {whole.type}, ptr {slot}, align 64"))

    def _shift(self, name: str, a: Value, b: Value) -> Value:
        """Shift by any amount, although LLVM's own shifts are undefined from the width on."""
        last = Value.of(8 * itemsize(a.dtype) - 1, a.dtype)
        amount = self.intrinsic("umin", b, last)
        if name == "shr" and _sign(a.dtype) == "s":
            return self.instruction("ashr", a, amount)
        shifted = self.instruction("shl" if name == "shl" else "lshr", a, amount)
        return self.select(self.instruction("icmp ule", b, last), shifted, Value.of(0, a.dtype))

    def _extreme(self, name: str, a: Value, b: Value) -> Value:
        """Return a max or min. x86's instruction passes on a NaN only from its second operand."""
        if self.code.module.target.arch == "aarch64":
            return self.intrinsic("minimum" if name == "min" else "maximum", a, b)
        if b.number is not None:
            a, b = b, a
        picked = self._picked(name, a, b)
        if name == "peak" or (a.number is not None and not math.isnan(a.number)):
            return picked
        return self.select(self._float("isnan", a), a, picked)

    def _picked(self, name: str, a: Value, b: Value) -> Value:
        """Return a max or min, or `b` if either is NaN."""
        test = "fcmp olt" if name == "min" else "fcmp ogt"
        return self.select(self.instruction(test, a, b), a, b)

    def _integer(self, name: str, *args: Value) -> Value:
        a, b, sign = args[0], args[-1], _sign(args[0].dtype)
        if name in _INTEGER:
            return self.instruction(name, a, b)
        if name in ("lt", "le", "eq"):
            return self.instruction("icmp eq" if name == "eq" else f"icmp {sign}{name}", a, b)
        if name in ("max", "min", "peak"):
            return self.intrinsic(sign + ("min" if name == "min" else "max"), a, b)
        if name in ("shl", "shr"):
            return self._shift(name, a, b)
        if name == "spread":
            wide = self.cast(self.bitcast(a, "int8", 2 * (a.lanes or 1)), "int16")
            return self.bitcast(wide, "uint32", a.lanes)
        if name == "isnan":
            return Value.of(False, "bool")
        zero = Value.of(0, a.dtype)
        if name == "neg":
            return self.instruction("sub", zero, a)
        if name == "abs":
            return self.select(self._integer("lt", a, zero), self._integer("neg", a), a)
        if name in _ROUNDINGS:
            return a
        # The hardware traps on a division by zero, and on the lowest integer by -1.
        by_zero = self._integer("eq", b, zero)
        never = Value.of(0, "bool")
        flips = self._integer("eq", b, Value.of(-1, a.dtype)) if sign == "s" else never
        divisor = self.select(self._integer("or", by_zero, flips), Value.of(1, a.dtype), b)
        is_vector = (a.lanes or b.lanes) and self.code.module.target.device == "cpu"
        if is_vector and b.number is None:
            quotient = self._vector_quotient(a, divisor)
            product = self.instruction("mul", quotient, divisor)
            result = self.instruction("sub", a, product) if name == "rem" else quotient
        else:
            result = self.instruction(sign + name, a, divisor)
        if name == "rem":
            return result
        return self.select(by_zero, zero, self.select(flips, self._integer("neg", a), result))

    def _vector_quotient(self, a: Value, b: Value) -> Value:
        """Divide integers as floats, since no CPU divides vectors of them.

        The quotient is exact if the float has a digit to spare, as it has for all but huge int64.
        """
        sign, wide = _sign(a.dtype), "float32" if itemsize(a.dtype) <= 2 else "float64"
        x, y = self.cast(a, wide), self.cast(b, wide)
        quotient = self.convert(f"fpto{sign}i", self.apply("div", x, y), a.dtype)
        if itemsize(a.dtype) < itemsize("int64"):
            return quotient
        is_huge = self.apply("le", Value.of(2.0**52, wide), self.apply("abs", x))
        return self.seldom(partial(self.instruction, f"{sign}div"), is_huge, quotient, a, b)


def _sign(dtype: str) -> str:
    return "s" if dtype.startswith("int") else "u"

"""Sequences whose length or shapes are known only at run time."""

import numpy as np
import onnx.parser
import pytest

import tilewright as tw
from tests.networks import assert_agrees
from tilewright.ir.graph import While
from tilewright.ir.types import TupleType

X = np.random.default_rng(0).standard_normal((5, 3)).astype("float32")
EMPTY, BEGUN = "s = SequenceEmpty ()", "top = Gather (x, zero)  s = SequenceConstruct (top, top)"
APPEND = "b = SequenceInsert (a, row)"
FIRST_ROWS = "next = Add (i, ones)  rows = Slice (x, zeros, next)  b = SequenceInsert (a, rows)"
STACK = "y = ConcatFromSequence <axis = 0, new_axis = 1> (grown)"
JOIN = "y = ConcatFromSequence <axis = 0> (grown)"


def model(body):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        main (float[n, 3] x, int64 turns) => (y)
        <int64 zero = {{0}}, int64 two = {{2}}, int64 last = {{-1}}, bool yes = {{1}},
         int64[1] zeros = {{0}}, int64[1] ones = {{1}}> {{ {body} }}""")


def looped(start, step, end, again="Identity (go)"):
    return model(f"""{start}
        grown = Loop (turns, yes, s) <body =
            turn (int64 i, bool go, seq(float[]) a) => (again, b) {{
            row = Gather (x, i)  {step}  again = {again} }}>
        {end}""")


def agrees(proto, *turns, n=5):
    return assert_agrees(proto, *({"x": X, "turns": np.array(k)} for k in turns), dims={"n": n})


@pytest.mark.parametrize(
    ("start", "step", "end"),
    [
        (EMPTY, APPEND, "y = ConcatFromSequence <axis = -1, new_axis = 1> (grown)"),
        (BEGUN, "r = Neg (row)  c = SequenceInsert (a, r)  b = SequenceInsert (c, row)", JOIN),
        (EMPTY, APPEND, "c = SequenceErase (grown, zero)  y = SequenceAt (c, last)"),
        (EMPTY, "b = SequenceInsert (a, row, zero)", STACK),
        (EMPTY, "k = SequenceLength (a)  b = SequenceInsert (a, row, k)", STACK),
        (BEGUN, "p = SequenceAt (a, last)  r = Add (p, row)  b = SequenceInsert (a, r)", STACK),
        (BEGUN, "c = SequenceErase (a, zero)  b = SequenceInsert (c, row, last)", STACK),
        (EMPTY, FIRST_ROWS, JOIN),
        (EMPTY, FIRST_ROWS, "k = Sub (turns, two)  y = SequenceAt (grown, k)"),
        (
            "s = SequenceConstruct (x)",
            "r = Unsqueeze (row, zeros)  b = SequenceInsert (a, r)",
            JOIN,
        ),
    ],
)
def test_a_loop_may_grow_read_and_edit_a_sequence(start, step, end):
    agrees(looped(start, step, end), 2, 5)


def test_a_loop_that_only_appends_carries_no_sequence_from_turn_to_turn():
    module = tw.from_onnx(looped(EMPTY, APPEND, STACK), dims={"n": 5})
    (loop,) = (b.node for b in module.main.body.bindings if isinstance(b.node, While))
    assert isinstance(loop.state.type, TupleType)
    assert [kind.shape for kind in loop.state.type.fields] == [(), ()]


def test_a_loop_that_ends_early_or_never_runs_gives_what_it_has():
    agrees(looped(BEGUN, APPEND, STACK, again="Less (i, two)"), 0, 5, n=(1, 9))
    agrees(looped(EMPTY, APPEND, "y = SequenceLength (grown)"), 0, 4)


def test_a_branch_in_a_loop_may_append():
    step = """k = Mod (i, two)  odd = Cast <to = 9> (k)
        b = If (odd) <then_branch = t () => (c) { c = SequenceInsert (a, row) },
                      else_branch = e () => (d) { d = Identity (a) }>"""
    agrees(looped(EMPTY, step, STACK), 2, 5)


def test_later_turns_may_read_a_sequence_that_began_empty():
    step = """later = Greater (i, zero)
        r = If (later) <then_branch = t () => (c) { p = SequenceAt (a, last)  c = Add (p, row) },
                        else_branch = e () => (d) { d = Identity (row) }>
        b = SequenceInsert (a, r)"""
    agrees(looped(EMPTY, step, STACK), 4)


@pytest.mark.parametrize("count", ["two", "i"])
def test_nested_loops_may_append_to_one_sequence(count):
    step = f"""b = Loop ({count}, yes, a) <body =
        inner (int64 j, bool on, seq(float[]) c) => (more, d) {{
        other = Gather (x, j)  r = Mul (row, other)  d = SequenceInsert (c, r)
        more = Identity (on) }}>"""
    agrees(looped(EMPTY, step, STACK), 2, 4)


@pytest.mark.parametrize("n", [5, (1, 9)])
def test_the_slices_of_a_tensor_can_be_read_by_turn_and_mapped(n):
    start = f"{EMPTY}  slices = SplitToSequence <keepdims = 0> (x)"
    agrees(looped(start, "r = SequenceAt (slices, i)  b = SequenceInsert (a, r)", STACK), 3, n=n)
    mapped = "grown = SequenceMap <body = f (float[] r) => (float[] t) { t = Tanh (r) }> (s)"
    agrees(model(f"s = SplitToSequence (x)  {mapped}  {JOIN}"), 1, n=n)


@pytest.mark.parametrize(
    ("step", "end", "turns", "message"),
    [
        (APPEND, STACK, 0, "empty sequence cannot be joined"),
        (FIRST_ROWS, STACK, 3, "differ in shape"),
        (APPEND, "y = SequenceAt (grown, two)", 2, "out of range"),
        (
            APPEND,
            "c = SequenceErase (grown, two)  y = SequenceLength (c)",
            2,
            "outside its sequence",
        ),
    ],
)
def test_a_sequence_that_does_not_fit_its_use_fails_the_run(step, end, turns, message):
    built = tw.build(tw.from_onnx(looped(EMPTY, step, end), dims={"n": 5}))
    with pytest.raises(tw.TilewrightError, match=message):
        built(X, np.array(turns))

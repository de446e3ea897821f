"""Functions and subgraphs: what each can see, and what is refused."""

import numpy as np
import onnx.parser
import pytest

import tilewright as tw

X = np.array([-2, 0.5, 3], "float32")


def model(body, *functions):
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "own": 1]>'
        f"main (float[3] x) => (float[3] y) {{ {body} }}"
        + "".join(f"\n{header} {function}" for function in functions)
    )


def run(*parts):
    return tw.build(tw.from_onnx(model(*parts)))(X)[0].tolist()


def test_attributes_pass_through_nested_calls_or_take_their_defaults():
    inner = "Inner <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"
    outer = "Outer <a> (x) => (y) { y = own.Inner <slope: float = @a> (x) }"
    assert run("y = own.Outer <a = 2.0> (x)", inner, outer) == [-4, 0.5, 3]
    assert run("y = own.Outer (x)", inner, outer) == [-1, 0.5, 3]


def test_an_argument_that_is_left_out_stays_left_out():
    limit = "Limit (x, low, high) => (y) { y = Clip (x, low, high) }"
    assert run('one = Constant <value_float = 1.0> () y = own.Limit (x, "", one)', limit) == [
        -2,
        0.5,
        1,
    ]


def test_a_function_does_not_see_its_callers_values():
    with pytest.raises(tw.TilewrightError, match="'x' is used, but nothing defines"):
        run("y = own.Peek (x)", "Peek (a) => (b) { b = Add (a, x) }")


def test_a_known_condition_picks_its_branch_which_sees_the_outer_values():
    body = """
        n = Size (x)  three = Constant <value_int = 3> ()  same = Equal (n, three)
        y = If (same) <
            then_branch = a () => (float[3] t) { t = Neg (x) },
            else_branch = b () => (float[3] e) { e = Abs (x) }>"""
    assert run(body) == [2, -0.5, -3]


def test_a_standard_operator_comes_through_its_function_body():
    wanted = X / (1 + abs(X))
    np.testing.assert_allclose(run("y = Softsign (x)"), wanted, rtol=1e-5)


def test_unsupported_operators_are_named_wherever_they_are():
    body = """
        y = If (x) <
            then_branch = a () => (float[3] t) { t = own.First (x) },
            else_branch = b () => (float[3] e) { e = own.Known (x) }>"""
    with pytest.raises(tw.TilewrightError, match=r"(?s)own\.First.*own\.Second"):
        run(body, "Known (a) => (b) { b = own.Second (a) }")


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(tw.TilewrightError, match="calls itself"):
        run("y = own.Again (x)", "Again (a) => (b) { b = own.Again (a) }")


def test_calls_that_multiply_beyond_the_limit_are_refused_at_once():
    twice = [f"F{n} (a) => (c) {{ b = own.F{n + 1} (a) c = own.F{n + 1} (b) }}" for n in range(30)]
    with pytest.raises(tw.TilewrightError, match="the limit is 1,000,000"):
        run("y = own.F0 (x)", *twice, "F30 (a) => (b) { b = Neg (a) }")


def test_nodes_may_come_in_any_order_in_graphs_branches_and_functions():
    twice = "Twice (a) => (c) { c = Add (b, b)  b = Identity (a) }"
    body = """
        y = If (negative) <
            then_branch = a () => (float[3] t) { t = Neg (u)  u = own.Twice (late) },
            else_branch = b () => (float[3] late) { }>
        negative = Less (least, zero)  least = ReduceMin <keepdims = 0> (x)
        zero = Constant <value_float = 0.0> ()  late = Abs (x)"""
    assert run(body, twice) == [-4, -1, -6]


def test_a_cycle_is_named_even_if_it_passes_through_a_branch():
    body = """
        yes = Constant <value = bool {1}> ()  y = Neg (z)
        z = If (yes) <then_branch = a () => (t) { t = Abs (y) }, else_branch = b () => (x) { }>"""
    with pytest.raises(tw.TilewrightError, match="has a cycle: 'y' needs 'z' needs 'y'"):
        run(body)

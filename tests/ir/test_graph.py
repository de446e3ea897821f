import numpy as np
import pytest

import tilewright as tw
from tests.kernels import tasks_of
from tests.networks import mlp
from tilewright.ir import (
    BlockBuilder,
    Constant,
    IRModule,
    Symbol,
    TensorType,
    Var,
    call_tir,
    evaluate,
    structural_hash,
    te,
    verify,
)
from tilewright.ir.graph import Binding, Block, Call, Function, If, Tuple, While, bind_dim
from tilewright.ops import elementwise as ew
from tilewright.ops import movement

X = np.arange(6, dtype="float32").reshape(2, 3)


def module_of(body, *types, names="xyz"):
    builder, params = BlockBuilder(), list(map(Var, names, types or [TensorType((2, 3))]))
    with builder.function("main", params):
        builder.output(body(builder, *params))
    return builder.module()


def distances(a, b):
    k = te.axis(a.shape[1])
    return te.compute(
        (a.shape[0], b.shape[0]), lambda i, j: te.reduce("add", [k], abs(a[i, k] - b[j, k]))
    )


def test_a_tensor_expression_is_built_like_any_operator():
    a, b = (np.random.default_rng(n).normal(size=(n, 19)).astype("float32") for n in (13, 37))
    module = module_of(
        lambda bb, x, y: bb.emit_te(distances, x, y), TensorType(a.shape), TensorType(b.shape)
    )
    expected = abs(a[:, None] - b).sum(axis=2)
    np.testing.assert_allclose(evaluate(module, a, b), expected, rtol=1e-6)
    np.testing.assert_allclose(tw.build(module)(a, b)[0], expected, rtol=1e-6)


def test_a_kernel_may_have_several_outputs():
    def both(x):
        doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2)
        return doubled, te.compute((3, 2), lambda j, i: doubled[i, j] + 1)

    def body(builder, x):
        first, second = builder.fields(builder.emit_te(both, x))
        return [second, builder.emit(ew.negative(first))]

    second, first = tw.build(module_of(body))(X)
    np.testing.assert_array_equal(first, -2 * X)
    np.testing.assert_array_equal(second, 2 * X.T + 1)


def test_graph_functions_can_be_called_more_than_once():
    builder, x, y = BlockBuilder(), Var("x", TensorType((2, 3))), Var("y", TensorType((2, 3)))
    with builder.function("square", [y]) as square:
        builder.output(builder.emit(ew.multiply(y, y)))
    with builder.function("main", [x]):
        builder.output(builder.emit(Call(square, (builder.emit(Call(square, (x,))),))))
    np.testing.assert_array_equal(evaluate(builder.module(), X), X**4)
    np.testing.assert_array_equal(tw.build(builder.module())(X)[0], X**4)


def number(value):
    return Constant(np.array(value, "float32"))


def both_ways(module, *inputs):
    """What the evaluator makes of a module, once a build has been seen to agree."""
    verify(module)
    expected = evaluate(module, *inputs)
    found = tw.build(module)(*inputs)
    np.testing.assert_equal(found, list(expected) if isinstance(expected, tuple) else [expected])
    return expected


def tripling(builder, x, limit):
    """Triples x while it is below the limit. Gives the result, and each value on the way."""
    state = Var("state", x.type)

    def turn():
        following = builder.emit(ew.multiply(state, number(3)))
        return builder.emit(Tuple((following, builder.emit(Tuple((state,))))))

    test = builder.block(lambda: builder.emit(ew.less(state, limit)))
    loop = While(state, x, test, builder.block(turn), Symbol("trips", 0, 5))
    last, stacks = builder.fields(builder.emit(loop))
    return [last, *builder.fields(stacks)]


def test_a_loop_runs_inside_a_branch():
    def body(builder, x):
        grown = builder.block(lambda: tripling(builder, x, number(100))[0])
        positive = builder.emit(ew.less(number(0), x))
        return builder.emit(If(positive, grown, builder.block(lambda: x)))

    module = module_of(body, TensorType(()))
    assert [both_ways(module, np.array(n, "float32")) for n in (2, -1)] == [162, -1]
    assert "while:" in repr(module)


def test_a_loop_stacks_its_rows_and_sees_outer_values():
    def body(builder, x):
        return tripling(builder, x, builder.emit(ew.add(number(98), abs_of(builder, x))))

    def abs_of(builder, x):
        return builder.emit_te(lambda t: te.compute((), lambda: abs(t[()])), x)

    module = module_of(body, TensorType(()))
    assert both_ways(module, np.array(2, "float32"))[1].tolist() == [2, 6, 18, 54]
    assert both_ways(module, np.array(np.inf, "float32"))[1].shape == (0,)
    with pytest.raises(tw.TilewrightError, match="more than 5 times"):
        tw.build(module)(np.array(1e-3, "float32"))


def test_a_size_can_come_from_data():
    size = Symbol("size", 0, 2)

    def body(builder, x, count):
        builder.emit(bind_dim(size, count))
        return builder.emit(movement.slice_(x, axis=0, start=0, size=size))

    module = module_of(body, TensorType((2, 3)), TensorType((), "int64"))
    for count in range(3):
        np.testing.assert_array_equal(both_ways(module, X, np.array(count)), X[:count])
    with pytest.raises(tw.TilewrightError, match="'size' is outside 0:2"):
        tw.build(module)(X, np.array(3))


def test_the_printout_is_readable():
    rows = Symbol("rows", 1, 9)
    module = module_of(lambda bb, x: bb.emit_te(distances, x, x), TensorType((rows, 3)))
    assert repr(module).splitlines()[:3] == [
        "prim @distances[rows in 1..9](x: float32[rows, 3], x.1: float32[rows, 3]) -> (t: float32[rows, rows]):",  # noqa: E501
        "  for i0 < rows, i1 < rows:",
        "    t[i0, i1] = reduce_add(k < 3: abs((x[i0, k] - x.1[i1, k])))",
    ]


def test_the_hash_ignores_names_and_nothing_else():
    def digest(shape=(2, 3), dtype="float32", op=ew.exp, names="x"):
        return structural_hash(
            module_of(lambda bb, x: bb.emit(op(x)), TensorType(shape, dtype), names=names)
        )

    assert digest() == digest(names="q")
    assert len({digest(), digest(shape=(3, 2)), digest(dtype="float64"), digest(op=ew.log)}) == 4


def test_task_keys_stay_what_stored_records_say():
    assert (
        tasks_of(mlp())[0].key == "7139e2a814778191e279bcf6297dd27068527c03f3060cee9872bcaeca63bf4a"
    )


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda x: te.compute((2, 3), lambda i, j: x[i, j + 1]), "out of bounds"),
        (lambda x: te.compute((2,), lambda i: x[i, te.axis(3)]), "outside its reduction"),
        (lambda x: te.compute((2,), lambda i: x[i]), "2 dimensions but got 1"),
        (lambda x: te.compute((2,), lambda i: x[i, 0] + te.cast(x[i, 1], "int32")), "mixes"),
        (lambda x: te.compute((2,), lambda i: x[i, 0] if x[i, 1] > 0 else x[i, 2]), "select"),
        (lambda x: te.compute((2,), lambda i: te.placeholder((2,))[i]), "not an input"),
    ],
)
def test_a_faulty_definition_is_refused(define, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.build(module_of(lambda builder, x: builder.emit_te(define, x)))


def test_call_tir_checks_its_types():
    a = te.placeholder((2, 3))
    func = te.prim_func([a], [distances(a, a)])
    with pytest.raises(
        tw.TilewrightError, match=r"must be float32\[2, 2\], but is float32\[2, 3\]"
    ):
        module_of(lambda bb, x: bb.emit(call_tir(bb.add_func(func, "f"), [x], x.type)))


def test_the_verifier_finds_a_variable_out_of_scope():
    x, stray, y = (Var(name, TensorType((2,))) for name in ("x", "stray", "y"))
    module = IRModule({"main": Function((x,), Block((Binding(y, ew.exp(stray)),), y))})
    with pytest.raises(tw.TilewrightError, match="'stray' is used outside its scope"):
        verify(module)

"""Tensors are updated in place where their old values are not needed, and nowhere else."""

import os
import random

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.networks import Net, assert_agrees, assert_close, feeds
from tilewright.codegen.instructions import Copy, Jump, Label, Launch
from tilewright.compiler.assembly.program import Program
from tilewright.compiler.compilation import Compilation
from tilewright.ir.graph import tensor_type
from tilewright.ir.index import upper
from tilewright.options.settings import Settings

SEEDS = range(int(os.environ.get("GRAPH_SEEDS", "16")))
STEP = "int64", "bool", "float32"
ROWS, WIDTH = 8, 20


def whole_writes(module):
    """Count the instructions that write more than a few rows: before the first loop, and later."""
    compilation = Compilation(module, Settings.of(threads=1))
    run = Program(compilation.fused, compilation.tasks, lambda _, inputs: inputs)
    counts = [0, 0]
    jumps = {s.to: n for n, s in enumerate(run.instructions) if isinstance(s, Jump)}
    tops = [
        n for n, s in enumerate(run.instructions) if isinstance(s, Label) and jumps.get(s, 0) > n
    ]
    for n, s in enumerate(run.instructions):
        if isinstance(s, Copy | Launch):
            source, target = (s.source, s.target) if isinstance(s, Copy) else (s.reused, *s.outputs)
            is_in_place = run.owners.get(source, source) is run.owners.get(target, target)
            is_large = upper(tensor_type(target).nbytes) >= 4 * ROWS * WIDTH
            counts[any(n > top for top in tops)] += is_large and not is_in_place
    return counts


def with_row(net, x, turn, row):
    return net.ScatterND(x, net.Reshape(turn, [1, 1]), row)


def row_of(net, x, turn):
    return net.Tanh(net.GatherND(x, net.Reshape(turn, [1, 1])))


def either(net, turn, then, otherwise):
    is_odd = net.Cast(net.Mod(turn, 2), to=9)
    branches = (net.graph(lambda side=side: [side()]) for side in (then, otherwise))
    return net.If(is_odd, **dict(zip(["then_branch", "else_branch"], branches, strict=True)))


def test_a_loop_copies_neither_what_it_scatters_into_nor_what_it_leaves():
    net = Net()
    x = net.input(ROWS, WIDTH)

    def step(turn, going, written, kept):
        def write():
            return with_row(net, written, turn, row_of(net, kept, turn))

        return going, either(net, turn, write, lambda: written), kept

    body = net.graph(step, *STEP, "float32")
    model = net.model(*net.Loop(ROWS, True, x, net.Relu(x), body=body, outputs=2))
    assert whole_writes(tw.from_onnx(model)) == [2, 0]
    given = feeds(model)
    assert_agrees(model, given, given)
    np.testing.assert_array_equal(given["x"], feeds(model)["x"])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_old_value_is_read_before_it_is_updated(dtype):
    net = Net()

    def step(turn, going, x):
        updated = with_row(net, x, turn, np.ones((1, WIDTH), dtype))
        return going, updated, net.Gather(updated, turn), net.Gather(x, turn)

    body = net.graph(step, *STEP[:2], dtype)
    x = net.input(2 * ROWS, WIDTH, dtype=dtype)
    model = net.model(*net.Loop(3, True, x, body=body, outputs=3))
    assert whole_writes(tw.from_onnx(model)) == [1, 0]
    assert_agrees(model)


@pytest.mark.parametrize(("shape", "writes"), [((1, 1, WIDTH), 0), ((2, 1, WIDTH), 2)])
def test_a_state_grows_in_place_along_its_outermost_axis(shape, writes):
    net = Net()
    x, count = net.input(*shape), net.input(dtype="int64")

    def step(turn, going, seen):
        return going, net.Concat(seen, net.Tanh(net.Gather(seen, [-1], axis=1)), x, axis=1)

    model = net.model(net.Neg(net.Loop(count, True, x, body=net.graph(step, *STEP))))
    assert whole_writes(tw.from_onnx(model))[1] == writes + 1  # with the negation
    # The longest run outgrows its memory several times.
    assert_agrees(model, *(feeds(model) | {"y": np.array(n)} for n in (3, 0, 1000, 1)))


def test_slices_that_pytorch_assigns_in_turn_are_written_in_place():
    class Recurrence(torch.nn.Module):
        def forward(self, x):
            out = x.relu()
            for t in range(1, ROWS):
                out[:, t] = torch.tanh(out[:, t - 1] + x[:, 0])
            out[:, torch.tensor([2, -1])] = x[:, :2]
            return out

    x = torch.randn(2, ROWS, WIDTH, generator=torch.manual_seed(0))
    module = tw.from_torch(Recurrence().eval(), (x,))
    assert sum(whole_writes(module)) <= 2
    assert_close(tw.build(module)(x.numpy()), [Recurrence()(x).numpy()])


@pytest.mark.parametrize("seed", SEEDS)
def test_no_value_is_overwritten_while_it_is_needed(seed):
    """Scatters, branches and loops take any earlier values, and loops shuffle what they carry."""
    net, pick = Net(seed=seed), random.Random(seed).choice

    def extended(values, turn, depth):
        values = list(values)
        for _ in range(3):
            values += pick([scatter, scatter, plain, branch, loop][: 5 if depth else 3])(
                values, turn, depth - 1
            )
        return values

    def recent(values):
        return pick(values[-2:] * 2 + values)

    def scatter(values, turn, depth):
        x, other = recent(values), recent(values)
        if pick([False, True, True]):
            return [with_row(net, x, turn, row_of(net, other, turn))]
        return [net.ScatterND(x, np.arange(ROWS)[::-1, None], other, reduction="add")]

    def plain(values, turn, depth):
        return [net.Tanh(net.Sub(recent(values), pick(values)))]

    def branch(values, turn, depth):
        return [either(net, turn, *[lambda: recent(extended(values, turn, depth))] * 2)]

    def loop(values, turn, depth):
        def step(turn, going, *state):
            made = extended([*values, *state], turn, depth)
            return going, *(pick([*state, recent(made), made[-1]]) for _ in state)

        body = net.graph(step, *STEP, "float32")
        return net.Loop(pick([0, 2, 3]), True, recent(values), recent(values), body=body, outputs=2)

    given = [net.input(ROWS, WIDTH), net.Identity(net.weight(ROWS, WIDTH))]
    values = extended(given, net.Mod(net.input(dtype="int64"), ROWS), depth=2)
    model = net.model(net.Identity(values[-1]), net.Identity(pick(values)))
    inputs = [feeds(model) | {"y": np.array(n)} for n in (1, 2)]
    assert_agrees(model, *inputs, *inputs)

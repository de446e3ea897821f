"""Recurrent layers on sequences of no steps."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.test_microsoft import Microsoft
from tests.networks import assert_close
from tests.runtimes import plain_outputs
from tilewright.ir import evaluate

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, direction, layout, steps=3, lengths=(3, 0, 1)):
    """A model and its inputs, which hold the same numbers in either layout."""
    net, ways, states = Microsoft(), 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
    x, *first = (
        net.fed(np.moveaxis(net.weight(*shape), 0, layout))
        for shape in [(steps, 3, 2), *[(ways, 3, 4)] * states]
    )
    weights = (net.weight(ways, 4 * GATES[op], depth) for depth in (2, 4))
    args = x, *weights, "", net.fed(np.int32(lengths)) if lengths else "", *first
    form = {"hidden_size": 4, "direction": direction, "layout": layout}
    model = net.model(*getattr(net, op)(*args, outputs=1 + states, **form))
    return model, net.given


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_a_sequence_of_length_zero_ends_in_zeros(op, direction):
    every, *last = expected = plain_outputs(*layer(op, direction, 0))
    by_batch = [np.moveaxis(every, 2, 0), *(np.moveaxis(state, 1, 0) for state in last)]
    for layout, wanted in enumerate([expected, by_batch]):
        model, given = layer(op, direction, layout)
        assert_close(evaluate(tw.from_onnx(model), *given.values()), wanted)


def test_an_input_of_no_steps_ends_in_zeros():
    model, given = layer("RNN", "forward", 0, steps=0, lengths=())
    assert_close(tw.build(tw.from_onnx(model)).run(given), plain_outputs(model, given))

"""Kernels have the names that users know, and still answer to those of their functions."""

import pytest

from tests import networks
from tests.kernels import tasks_of
from tests.networks import Net
from tilewright.compiler.tasks.extraction import find_task


def test_the_layers_of_a_cnn_and_of_an_encoder():
    assert " ".join(task.name for task in tasks_of(networks.cnn())) == (
        "conv2d_7x7+relu max_pool conv2d_3x3+add+relu conv2d_1x1+clip depthwise_conv2d_3x3 "
        "conv2d_1x1 conv2d_3x3 concat global_average_pool matmul"
    )
    assert " ".join(task.name for task in tasks_of(networks.encoder())) == (
        "layer_norm.1 matmul mask spans attention matmul+add.1 layer_norm.2 "
        "matmul+gelu matmul+add.2"
    )


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("silu", lambda net, x: net.Mul(x, net.Sigmoid(x))),
        ("sigmoid", lambda net, x: net.Sigmoid(x)),
        ("hard_swish", lambda net, x: net.HardSwish(x)),
        ("gelu", lambda net, x: net.Gelu(x, approximate="tanh")),
    ],
)
def test_an_activation_is_known_however_it_is_spelled(name, activation):
    net = Net(opset=20)
    (task,) = tasks_of(net.model(activation(net, net.linear(net.input(4, 8), 8, 8))))
    assert task.name == f"matmul+{name}"


def test_a_functions_name_finds_its_own_task():
    tasks = tasks_of(networks.mlp())
    assert [(task.name, task.function) for task in tasks] == [
        ("matmul+relu", "matmul"),
        ("matmul.1", "matmul_1"),
        ("softmax", "peak_scale"),
    ]
    assert all(find_task(tasks, t.name) is find_task(tasks, t.function) is t for t in tasks)

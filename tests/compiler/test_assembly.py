import numpy as np

import tilewright as tw
from tests.networks import Net
from tilewright.compiler.assemble import Assembly
from tilewright.compiler.building import compile_task
from tilewright.settings import Settings
from tilewright.tasks import extract_tasks
from tilewright.transform.pipeline import optimize


def test_builds_that_share_their_transformed_weights_hold_what_separate_ones_do():
    net, settings, sums = Net(), Settings.of(), {}
    x = net.input(1, 32, 24, 24)
    for _ in range(4):
        x = net.conv(x, 32, 32, 3, 3)
    fused = optimize(tw.from_onnx(net.model(x)))
    sizes = []
    for algorithm in ("winograd2x2", "winograd4x4", "winograd2x2"):
        knobs = {"algorithm": algorithm}
        kernels = {task: compile_task(task, knobs, settings) for task in extract_tasks(fused)}
        alone, shared = (
            Assembly(fused, kernels, settings, sums=s).artifact() for s in (None, sums)
        )
        assert np.array_equal(alone.weights, shared.weights)
        sizes.append(len(sums))
    assert sizes == [4, 8, 8]

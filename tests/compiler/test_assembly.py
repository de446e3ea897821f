import numpy as np

import tilewright as tw
from tests.networks import Net
from tilewright.compiler.assembly.assemble import Assembly
from tilewright.compiler.compilation import Compilation
from tilewright.options.settings import Settings


def test_builds_that_share_their_transformed_weights_hold_what_separate_ones_do():
    net, settings, sums = Net(), Settings.of(), {}
    x = net.input(1, 32, 24, 24)
    for _ in range(4):
        x = net.conv(x, 32, 32, 3, 3)
    compilation, sizes = Compilation(tw.from_onnx(net.model(x))), []
    for algorithm in ("winograd2x2", "winograd4x4", "winograd2x2"):
        knobs = {task: {"algorithm": algorithm} for task in compilation.tasks}
        parts = compilation.fused, compilation.tasks, knobs, settings
        alone, shared = (Assembly(*parts, each).artifact() for each in (None, sums))
        assert np.array_equal(alone.weights, shared.weights)
        sizes.append(len(sums))
    assert sizes == [4, 8, 8]

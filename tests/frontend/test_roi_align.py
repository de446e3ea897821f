import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net, assert_close, onnxruntime_outputs


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_nan_at_the_edge_spares_the_bins_that_lie_outside_the_image(mode):
    net, image = Net(), np.ones((1, 1, 7, 9), "float32")
    sizes = {"output_height": 3, "output_width": 3, "sampling_ratio": 2}
    region = np.float32([[5, 4, 14, 13]])
    model = net.model(net.RoiAlign(net.input(*image.shape), region, [0], mode=mode, **sizes))
    image[..., -1, -1] = np.nan
    (found,) = tw.build(tw.from_onnx(model))(image)
    (expected,) = onnxruntime_outputs(model, {"x": image})
    assert_close([found[..., 2, :]], [expected[..., 2, :]])
    assert np.isnan(found[0, 0, 0, 1])

"""ATen operators whose windows, groups or scales depend on free sizes."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.frontend.test_torch import Function
from tests.frontend.test_torch_resampling import FREE_IMAGE, assert_like_eager, image
from tilewright.ir import evaluate


def test_attention_is_scaled_by_the_depth_of_each_run():
    def function(x):
        return [F.scaled_dot_product_attention(x, x, x)]

    assert_like_eager(function, image(2, 3, 4), image(2, 5, 9), dynamic_shapes=FREE_IMAGE)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it exports a pooling for one parity only")
def test_a_window_that_may_not_fit_is_checked_by_the_run():
    def function(x):
        return [F.avg_pool2d(x, 2), F.max_pool2d(x, 2, ceil_mode=True)]

    assert_like_eager(function, image(2, 6, 8), image(2, 5, 9), dynamic_shapes=FREE_IMAGE)
    module = tw.from_torch(Function(function), (image(2, 6, 8),), dynamic_shapes=FREE_IMAGE)
    with pytest.raises(tw.TilewrightError, match="window of 2 does not fit"):
        evaluate(module, image(2, 1, 8).numpy())


def test_each_item_of_a_free_batch_is_correlated_with_its_own_template():
    def function(x):
        templates = x[:, :, :2, :3].reshape(-1, 1, 2, 3)
        return F.conv2d(x.reshape(1, -1, 5, 6), templates, groups=x.shape[0] * 2)

    batch = image(3, 2, 5, 6)[0]
    free = [{0: torch.export.Dim.DYNAMIC}]
    built = tw.build(tw.from_torch(Function(function), (batch,), dynamic_shapes=free))
    for x in batch, batch[:1]:
        torch.testing.assert_close(torch.from_numpy(built(x.numpy())[0]), function(x))
